"""Settings that are each valid, but not together."""

import difflib
from collections.abc import Callable

from ...protocol.errors import UserError
from ..presets import PRESET_NAMES, PRESETS, UNET_PRESETS, LlamaShape, UNetShape
from .settings import DEFAULT_ROUNDS, RunFile, SourceSection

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


def check_source(data: SourceSection, section: str, error: Callable[[str, str], UserError]) -> None:
    if bool(data.path) + bool(data.dataset) + bool(data.url) + getattr(data, "private", False) > 1:
        raise error(
            f"{section} takes only one of path, dataset, url and private = true.", "Remove the others."
        )
    if not data.dataset and (data.subset or data.split != "train"):
        raise error(f"{section} subset and split apply only to a dataset.", "Remove them.")
    if data.prompt_column and not data.column:
        raise error(f"{section} has prompt_column but no column.", "Name the replies as column.")
    if data.part_tokens and not data.is_streamed:
        raise error(f"{section} part_tokens applies only to a stream.", "Add stream = true, or remove it.")
    try:
        "".encode(data.encoding or "utf-8").decode(data.encoding or "utf-8")
    except (LookupError, ValueError):
        raise error(
            f"{section} encoding {data.encoding!r} is not known.",
            'Use a name such as "cp1252" or "shift_jis".',
        ) from None


def _check_sources(run_file: RunFile) -> None:
    data, sources = run_file.data, run_file.sources
    if sources and (data.path or data.dataset or data.url or data.private):
        raise run_file.error(
            "[data] names data of its own beside its named sources.", "Move that to a [data.NAME] section."
        )
    if not any(one.weight for one in (sources.values() or [data])):
        raise run_file.error("no source of data has any weight.", "Give one a weight above 0.")
    if data.is_streamed and (data.private or run_file.model.task):
        raise run_file.error("[data] stream and url are for data that the swarm holds.", "Remove them.")
    for name, source in sources.items():
        if not (source.path or source.dataset or source.url):
            raise run_file.error(f"[data.{name}] names no data.", "Give it a path, a dataset or a url.")
        check_source(source, f"[data.{name}]", run_file.error)


def _check_stages(run_file: RunFile) -> None:
    model, stages = run_file.model, run_file.swarm.get("stages")
    if stages == 1:
        raise run_file.error("one stage is the whole model.", "Use at least 2, or leave out stages.")
    if stages and run_file.data.private:
        raise run_file.error(
            "stages pass activations and tokens to other peers, so the data would not stay private.",
            "Leave out stages; peers with small cards then stream the model.",
        )
    if stages and (model.task or model.preset in UNET_PRESETS or model.lora_rank or model.freeze):
        raise run_file.error("stages are for language models that train every weight.", "Leave out stages.")


def _check_admission(run_file: RunFile) -> None:
    swarm = run_file.swarm
    admission = swarm.get("admission")
    if admission and swarm.get("invite_only", admission == "invite") != (admission == "invite"):
        raise run_file.error("invite_only and admission contradict each other.", "Leave out invite_only.")
    if (admission == "work" or swarm.get("receipts")) and not run_file.can_check:
        raise run_file.error(
            "peers can check each other's work only for a language model on shared data, with no stages.",
            'Use admission = "invite", and leave out receipts.',
        )
    for key in ("audits", "receipts") if admission == "work" else ():
        if swarm.get(key) is False:
            raise run_file.error(f'admission = "work" needs {key}.', f"Leave out {key}.")
    if admission == "work" and swarm.get("faults"):
        raise run_file.error(
            'admission = "work" tolerates a third of the work, and counts no peers.', "Leave out faults."
        )


def check_data(run_file: RunFile) -> None:
    data = run_file.data
    _check_sources(run_file)
    _check_stages(run_file)
    _check_admission(run_file)
    if run_file.run.epochs and run_file.run.rounds != DEFAULT_ROUNDS:
        raise run_file.error("rounds and epochs both give the run's length.", "Leave one out.")
    if run_file.evaluation and (run_file.model.task or run_file.model.preset in UNET_PRESETS):
        raise run_file.error("[evaluation] is for language models.", "Remove it.")
    if data.prompt_column and data.private:
        raise run_file.error(
            "[data] prompt_column does not reach the peers of a private run.",
            "Remove it and column, and have peers name their columns prompt and completion.",
        )
    if not run_file.sources:
        check_source(data, "[data]", run_file.error)
    if run_file.model.task and (data.path or data.dataset or data.held_out or run_file.sources):
        raise run_file.error(
            "your own task finds its own data, so [data] cannot name any.",
            "Use private = true, and each peer's --data is handed to the task.",
        )
    if run_file.model.preset in UNET_PRESETS and not (data.path or data.private or run_file.sources):
        raise run_file.error(
            "a UNet needs images.", "Set [data] path (init's --data) to a folder of pictures."
        )
