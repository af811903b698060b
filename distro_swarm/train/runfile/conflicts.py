"""Settings that are each valid, but not together."""

import difflib

from ..presets import PRESET_NAMES, PRESETS, UNET_PRESETS, LlamaShape, UNetShape
from .settings import RunFile

_MODEL_KEYS = {
    "a Llama preset": {"preset", "weights", "freeze", "tokenizer", *LlamaShape.__struct_fields__},
    "a UNet preset": {"preset", "weights", "freeze", *UNetShape.__struct_fields__},
    "a Hugging Face model": {
        *("name", "freeze", "tokenizer", "context", "from_scratch"),
        *("lora_rank", "lora_alpha", "lora_targets"),
    },
    "your own task": {"task", "weights", "freeze", "settings"},
}


def check_model(run_file: RunFile, keys: set[str]) -> None:
    model = run_file.model
    if len(keys & {"preset", "name", "task"}) != 1:
        raise run_file.error(
            "[model] needs exactly one of preset, name and task.", 'For a first run, use preset = "tiny".'
        )
    if model.preset is not None and model.preset not in PRESET_NAMES:
        close = difflib.get_close_matches(model.preset, PRESET_NAMES, n=1)
        raise run_file.error(
            f"there is no preset {model.preset!r}.",
            f"Did you mean {close[0]}?" if close else f"Use one of: {', '.join(PRESET_NAMES)}.",
        )
    if model.preset:
        kind = "a Llama preset" if model.preset in PRESETS else "a UNet preset"
    else:
        kind = "a Hugging Face model" if model.name else "your own task"
    if model.name and model.weights:
        raise run_file.error(
            "[model] weights does not apply to a Hugging Face model.", "Give the exported folder as its name."
        )
    for key in sorted(keys - _MODEL_KEYS[kind]):
        raise run_file.error(f"[model] {key} does not apply to {kind}.", "Remove it.")
    if model.lora_rank is None and keys & {"lora_alpha", "lora_targets"}:
        raise run_file.error("[model] has LoRA settings but no lora_rank.", "Add lora_rank = 16.")
    if model.lora_rank and model.from_scratch:
        raise run_file.error("LoRA adapts trained weights, and from_scratch has none.", "Remove one of them.")


def check_data(run_file: RunFile) -> None:
    data = run_file.data
    if bool(data.path) + bool(data.dataset) + data.private > 1:
        raise run_file.error(
            "[data] takes only one of path, dataset and private = true.", "Remove the others."
        )
    if not data.dataset and (data.subset or data.split != "train"):
        raise run_file.error("[data] subset and split apply only to a dataset.", "Remove them.")
    if data.prompt_column and data.private:
        raise run_file.error(
            "[data] prompt_column does not reach the peers of a private run.",
            "Remove it and column, and have peers name their columns prompt and completion.",
        )
    if data.prompt_column and not data.column:
        raise run_file.error("[data] has prompt_column but no column.", "Name the replies as column.")
    if run_file.model.task and (data.path or data.dataset or data.held_out):
        raise run_file.error(
            "your own task finds its own data, so [data] cannot name any.",
            "Use private = true, and each peer's --data is handed to the task.",
        )
    if run_file.model.preset in UNET_PRESETS and not (data.path or data.private):
        raise run_file.error(
            "a UNet needs images.", "Set [data] path (init's --data) to a folder of pictures."
        )
    try:
        "".encode(data.encoding or "utf-8").decode(data.encoding or "utf-8")
    except (LookupError, ValueError):
        raise run_file.error(
            f"[data] encoding {data.encoding!r} is not known.", 'Use a name such as "cp1252" or "shift_jis".'
        ) from None
