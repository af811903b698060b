"""Any transformers causal language model as a task, whole or through LoRA."""

import copy
import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...protocol.errors import FormatError, UserError
from ..data.tokenizer import Tokenizer
from ..extras import require
from ..parameters import fixed
from ..runfile import RunFile
from ..spec import Lora, TransformersSpec
from .hub import import_transformers, load_config, load_model, load_tokenizer
from .language import LanguageObjective, text_encoder
from .objective import Draft, Opening

DEFAULT_CONTEXT = 512
MAX_REPEATS = 1_024  # layers or experts; each costs memory even as a shape
# Through these a config can name code, a kernel or a model to download. So can any key that starts with "_".
_ACTIVE_KEYS = (
    "auto_map",
    "custom_",
    "implementation",
    "backbone",
    "quantization",
    "name_or_path",
    "transformers_",
)


def inert(value: Any) -> Any:
    """A config with only the keys that describe an architecture."""
    if isinstance(value, list):
        return [inert(item) for item in value]
    if not isinstance(value, dict):
        return value
    for key, item in value.items():
        if (
            type(item) is int
            and item > MAX_REPEATS
            and key.endswith(("layer", "layers", "experts", "blocks", "labels"))
        ):
            raise FormatError(f"the model's {key!r:.40} is over the limit of {MAX_REPEATS}")
        if key == "model_type" and "timm" in str(item):
            raise FormatError("the model wraps a timm model, which may download files")
    return {
        key: inert(item)
        for key, item in value.items()
        if not (key.startswith("_") or any(word in key for word in _ACTIVE_KEYS))
    }


def _positions(config: Any) -> int | None:
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    return positions if isinstance(positions, int) and positions > 0 else None


def _blank_model(config: Any) -> Any:
    models = import_transformers("This run's model").AutoModelForCausalLM
    return models.from_config(config, dtype=torch.float32, trust_remote_code=False)


def count_parameters(name: str) -> int:
    """From the config alone."""
    config = load_config(name)
    try:
        with torch.device("meta"):
            return sum(parameter.numel() for parameter in _blank_model(config).parameters())
    except ValueError:
        raise UserError(f"{name} is not a causal language model.", "Give its size as --parameters.") from None


@torch.no_grad()
def _sees_ahead(model: Any) -> bool:
    """transformers also gives a language-model head to encoders such as BERT, which would copy the answer."""
    tokens = torch.tensor([[5, 6, 7], [5, 8, 9]]) % model.get_input_embeddings().weight.shape[0]
    first = model.eval()(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False).logits[
        :, 0
    ]
    return bool((first[0] - first[1]).abs().max() > 16 * torch.finfo(first.dtype).eps * first.abs().max())


def _with_lora(model: Any, lora: Lora | None) -> Any:
    if lora is None:
        return model
    require("peft", "LoRA")
    import peft

    targets = list(lora.targets) or "all-linear"
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # it corrects that itself for GPT-2's layers
        return peft.get_peft_model(
            model,
            peft.LoraConfig(
                r=lora.rank, lora_alpha=lora.alpha, target_modules=targets, task_type="CAUSAL_LM"
            ),
        )


def draft_causal_lm(run_file: RunFile, name: str) -> Draft:
    section, name = run_file.model, run_file.folder_or_name(name)
    config = load_config(name)
    positions = _positions(config)
    context = section.context or min(positions or DEFAULT_CONTEXT, DEFAULT_CONTEXT)
    if positions and context > positions:
        raise run_file.error(f"{name} reads at most {positions} tokens at once.", "Lower [model] context.")
    tokenizer = load_tokenizer(run_file.folder_or_name(section.tokenizer) if section.tokenizer else name)
    model = _blank_model(config) if section.from_scratch else load_model(name, config)
    with torch.device("meta"):
        kept_fixed = fixed(_blank_model(copy.deepcopy(config)))
    for key, parameter in model.named_parameters():
        parameter.requires_grad_(key not in kept_fixed)  # loading thaws what the architecture keeps fixed
    vocabulary = model.get_input_embeddings().weight.shape[0]
    if tokenizer.size > vocabulary:
        raise run_file.error(
            f"the tokenizer has {tokenizer.size:,} tokens, and the model {vocabulary:,}.",
            "Use the model's own.",
        )
    if _sees_ahead(model):
        raise run_file.error(
            f"{name} sees the tokens after the one it predicts, so it is not a causal language model.",
            "Choose a decoder, such as a GPT-2, Llama or Qwen.",
        )
    described = json.dumps(inert(json.loads(json.dumps(model.config.to_dict())))).encode()
    rank = section.lora_rank
    lora = Lora(rank, section.lora_alpha or rank, section.lora_targets) if rank else None
    try:
        model = _with_lora(model, lora)
    except ValueError as error:
        raise run_file.error(
            f"LoRA cannot adapt {list(section.lora_targets)}: {error!s:.200}",
            "Correct or remove lora_targets.",
        ) from None
    return Draft(
        TransformersSpec(context, lora),
        model,
        {"config": described, "tokenizer": tokenizer.to_bytes()},
        text_encoder(tokenizer, vocabulary, context),
        context,
        pretrained=not section.from_scratch,
    )


def _rebuild(spec: TransformersSpec, opening: Opening) -> Any:
    transformers = import_transformers("This run's model")
    try:
        fields = inert(json.loads(opening.asset("config")))
        kind = fields["model_type"]
        if kind not in transformers.CONFIG_MAPPING:
            raise UserError(
                f"This release of transformers does not know the run's {kind!r:.40} model.",
                "Run: pip install --upgrade transformers",
            )
        config = transformers.CONFIG_MAPPING[kind].from_dict(fields)
        with torch.device("meta"):
            opening.check_size(sum(parameter.numel() for parameter in _blank_model(config).parameters()))
        if spec.context > (_positions(config) or spec.context):
            raise FormatError("the run's context is longer than its model's")
        return _with_lora(_blank_model(config), spec.lora)
    except (UserError, FormatError, MemoryError):
        raise
    except Exception as error:  # a model's constructor can fail in any way on a config from a stranger
        raise FormatError(f"the run's model cannot be built: {error!r:.200}") from None


class CausalLMObjective(LanguageObjective):
    model: Any

    def __init__(self, spec: TransformersSpec, opening: Opening) -> None:
        self._lora = spec.lora
        model = _rebuild(spec, opening)
        tokenizer = Tokenizer.from_bytes(opening.asset("tokenizer"))
        vocabulary = model.get_input_embeddings().weight.shape[0]
        corpus = opening.corpus(text_encoder(tokenizer, vocabulary, spec.context))
        super().__init__(model, tokenizer, vocabulary, spec.context, corpus)
        self._window = _positions(model.config) or spec.context

    def logits(self, tokens: Tensor) -> Tensor:
        # A mask of ones, or some models would guess one from their padding token.
        logits: Tensor = self.model(
            input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False
        ).logits
        return logits

    def following(
        self, tokens: list[int], most: int, choose: Callable[[Tensor], int], stops: frozenset[int]
    ) -> list[int]:
        """Through the model's own `generate`, which knows its kind of cache."""

        def only_the_choice(_: Tensor, logits: Tensor) -> Tensor:
            scores = torch.full_like(logits, -torch.inf)
            scores[0, choose(logits[0])] = 0
            return scores

        room = max(self._window - len(tokens), min(most, self._window // 2))
        seen = torch.tensor([tokens[room - self._window :]], device=self.device)
        written = self.model.generate(
            input_ids=seen,
            attention_mask=torch.ones_like(seen),
            logits_processor=[only_the_choice],
            max_new_tokens=min(most, room),
            do_sample=False,
            num_beams=1,
            eos_token_id=list(stops),
            pad_token_id=self.tokenizer.end,
            forced_eos_token_id=None,
        )
        return list(written[0, seen.shape[1] :].tolist())

    def export(self, folder: Path) -> None:
        model = self.model
        if self._lora:
            model.save_pretrained(str(folder / "adapter"), save_embedding_layers=False)
            model = copy.deepcopy(model).merge_and_unload()  # merging in place would round the frozen weights
        model.save_pretrained(folder)
        self.tokenizer.save(folder, self._window)
