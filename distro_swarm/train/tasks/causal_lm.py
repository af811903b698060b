"""Any transformers causal language model as a task, whole or through LoRA."""

import copy
import json
import logging
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...optim.transfers import is_out_of_memory
from ...protocol.errors import FormatError, UserError
from ...protocol.origin import REPOSITORY
from ..compute.spill import Spill
from ..data.tokenizer import Tokenizer
from ..installation import install_command
from ..parameters import fixed, trained
from ..requirements import require
from ..runfile import RunFile
from ..shapes_only import shapes_only
from ..spec import Lora, TransformersSpec
from .description import Facts, describe, inert, read_description, shapes_of, version_mismatch
from .hub import import_transformers, load_config, load_generation_config, load_model, load_tokenizer
from .language import LanguageObjective, text_encoder
from .objective import Draft, Encoder, ExportOptions, Opening

log = logging.getLogger(__name__)

DEFAULT_CONTEXT = 512
EXPORTED_FILE_BYTES = 2 * 10**9  # each is put together in memory


def _positions(config: Any) -> int | None:
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    return positions if isinstance(positions, int) and positions > 0 else None


def _blank_model(config: Any) -> Any:
    models = import_transformers("This run's model").AutoModelForCausalLM
    model = models.from_config(config, dtype=torch.float32, trust_remote_code=False)
    if model.device.type == "meta":
        model.tie_weights()  # transformers 5.0 leaves that out here, and would count tied weights twice
    return model


def count_parameters(name: str) -> int:
    """From the config alone."""
    config = load_config(name)
    try:
        with shapes_only():
            return sum(parameter.numel() for parameter in _blank_model(config).parameters())
    except ValueError:
        raise UserError(f"{name} is not a causal language model.", "Give its size as --parameters.") from None


def outline_causal_lm(run_file: RunFile, name: str) -> Draft:
    """Shapes only, so it needs no weights."""
    section = run_file.model
    config, context, _ = _text_settings(run_file, run_file.folder_or_name(name))
    lora = _lora(run_file)
    with shapes_only():
        model = _adapted(run_file, _blank_model(config), lora)
    return Draft(TransformersSpec(context, lora), model, {}, None, context, not section.from_scratch)


def _lora(run_file: RunFile) -> Lora | None:
    section, rank = run_file.model, run_file.model.lora_rank
    return Lora(rank, section.lora_alpha or rank, section.lora_targets) if rank else None


def _adapted(run_file: RunFile, model: Any, lora: Lora | None) -> Any:
    try:
        return _with_lora(model, lora)
    except ValueError as error:
        raise run_file.error(
            f"LoRA cannot adapt {list(run_file.model.lora_targets)}: {error!s:.200}",
            "Correct or remove lora_targets.",
        ) from None


def logits_of(model: Any, tokens: Tensor) -> Tensor:
    # A mask of ones, or some models would guess one from their padding token.
    logits: Tensor = model(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False).logits
    return logits


@torch.no_grad()
def _sees_ahead(model: Any) -> bool:
    """transformers also gives a language-model head to encoders such as BERT, which would copy the answer."""
    tokens = torch.tensor([[5, 6, 7], [5, 8, 9]]) % model.get_input_embeddings().weight.shape[0]
    first = logits_of(model.eval(), tokens)[:, 0]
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


def _copied(model: Any, dtype: torch.dtype, spill: Spill) -> Any:
    """On the host, and without the wrappers that an engine has put on its modules."""
    copies = {id(one): torch.nn.Parameter(spill.holding(one, dtype), False) for one in model.parameters()}
    wrappers = [vars(module)["forward"] for module in model.modules() if "forward" in vars(module)]
    copied = copy.deepcopy(model, copies | dict.fromkeys(map(id, wrappers), 0))
    for module in copied.modules():
        vars(module).pop("forward", None)
    return copied.to("cpu")


def _merged(adapted: Any, spill: Spill) -> Any:
    """A copy, because merging in place would round the frozen weights."""
    model = _copied(adapted, torch.float32, spill)
    ends = [model.get_input_embeddings(), model.get_output_embeddings()]
    embedding, head = (getattr(layer, "base_layer", layer) for layer in ends)
    is_tied = head is not None and head.weight is embedding.weight
    if is_tied and any(hasattr(layer, "base_layer") for layer in ends):
        # An adapter changed only one of the two uses of this matrix, so each now needs its own.
        head.weight = torch.nn.Parameter(head.weight.detach().clone(), requires_grad=False)
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return model.merge_and_unload()


def _text_settings(run_file: RunFile, name: str) -> tuple[Any, int, Tokenizer]:
    """The config, the context and the tokenizer."""
    section = run_file.model
    config = load_config(name)
    positions = _positions(config)
    context = section.context or min(positions or DEFAULT_CONTEXT, DEFAULT_CONTEXT)
    if positions and context > positions:
        raise run_file.error(f"{name} reads at most {positions} tokens at once.", "Lower [model] context.")
    tokenizer = load_tokenizer(run_file.folder_or_name(section.tokenizer) if section.tokenizer else name)
    return config, context, tokenizer


def preview_causal_lm(run_file: RunFile, name: str) -> Encoder:
    """Needs no weights."""
    config, context, tokenizer = _text_settings(run_file, run_file.folder_or_name(name))
    return text_encoder(tokenizer, max(tokenizer.size, config.get_text_config().vocab_size), context)


def draft_causal_lm(run_file: RunFile, name: str) -> Draft:
    section, name = run_file.model, run_file.folder_or_name(name)
    config, context, tokenizer = _text_settings(run_file, name)
    model = _blank_model(config) if section.from_scratch else load_model(name, config)
    with shapes_only():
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
    settings = model.config.to_dict()
    lora = _lora(run_file)
    model = _adapted(run_file, model, lora)
    adapted = [f".{key}" for key, layer in model.named_modules() if hasattr(layer, "base_layer")]
    for target in section.lora_targets:
        if not any(key.endswith(f".{target}") for key in adapted):
            log.warning("[model] lora_targets names %r, which the model lacks.", target)
    spec = TransformersSpec(context, lora)
    described = describe(
        settings, load_generation_config(name, config), model, "" if section.from_scratch else name
    )
    try:
        _checked_config(spec, *read_description(described), lambda parameters: None)
    except Exception as error:  # a model's constructor can fail in any way
        raise run_file.error(
            f"peers could not rebuild {name} from the settings that a swarm passes on: {error!s:.200}.",
            "Choose another model, or install this one as a task (docs/own-task.md).",
        ) from None
    return Draft(
        spec,
        model,
        {"config": described, "tokenizer": tokenizer.to_bytes()},
        text_encoder(tokenizer, vocabulary, context),
        context,
        pretrained=not section.from_scratch,
    )


def _upgrade() -> str:
    return install_command("--upgrade", "transformers")


def _checked_config(
    spec: TransformersSpec, fields: dict[str, Any], facts: Facts, check_size: Callable[[int], None]
) -> Any:
    """Tries it out without allocating any weights."""
    kinds, kind = import_transformers("This run's model").CONFIG_MAPPING, fields["model_type"]
    if kind not in kinds:
        raise version_mismatch(facts, ["transformers"], f"it does not know {kind!r:.40} models") or UserError(
            f"This release of transformers does not know the run's {kind!r:.40} model.",
            f"Run: {_upgrade()}",
        )
    config = kinds[kind].from_dict(fields)
    with shapes_only():
        model = _blank_model(copy.deepcopy(config))
        check_size(sum(parameter.numel() for parameter in model.parameters()))
        if facts.shapes and facts.shapes != shapes_of(_with_lora(model, spec.lora)):
            raise FormatError("the model that is built here has other parameters than the run's")
    if spec.context > (_positions(config) or spec.context):
        raise FormatError("the run's context is longer than its model's")
    return config


def _rebuild(spec: TransformersSpec, fields: dict[str, Any], facts: Facts, opening: Opening) -> Any:
    try:
        return _with_lora(_blank_model(_checked_config(spec, fields, facts, opening.check_size)), spec.lora)
    except Exception as error:  # a model's constructor can fail in any way on a config from a stranger
        if isinstance(error, UserError) or is_out_of_memory(error):
            raise
        is_worded = isinstance(error, FormatError)
        reason = str(error) if is_worded else f"the run's model cannot be built: {error!r:.200}"
        libraries = ["transformers", "peft"] if spec.lora else ["transformers"]
        if not facts.versions:
            reason += f" (if the host has a later transformers, run: {_upgrade()})"
        raise version_mismatch(facts, libraries, reason) or FormatError(reason) from None


class CausalLMObjective(LanguageObjective):
    model: Any

    def __init__(self, spec: TransformersSpec, opening: Opening) -> None:
        self._lora = spec.lora
        fields, facts = read_description(opening.asset("config"))
        model = _rebuild(spec, fields, facts, opening)
        vocabulary = model.get_input_embeddings().weight.shape[0]
        super().__init__(model, opening, vocabulary, spec.context)
        self._window = _positions(model.config) or spec.context
        self._generation, self._base_name = facts.generation, facts.name
        given = facts.generation.get("eos_token_id", model.generation_config.eos_token_id)
        listed = given if isinstance(given, list) else [given]
        stops = [one for one in listed if type(one) is int and 0 <= one < vocabulary]
        # Training may have taught it others: a new tokenizer's, or those of a chat template.
        self._stops = list(dict.fromkeys([*stops, self.tokenizer.end, *sorted(self._reply_ends)]))

    def logits(self, tokens: Tensor) -> Tensor:
        return logits_of(self.model, tokens)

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
            eos_token_id=[*stops, *self._stops],
            pad_token_id=self.tokenizer.end,
            forced_eos_token_id=None,
        )
        new = written[0, seen.shape[1] :].tolist()
        return [self.tokenizer.end if token in self._stops else token for token in new]

    def card_metadata(self, options: ExportOptions) -> dict[str, str]:
        base = options.base_model or self._base_name or ""
        library = {"library_name": "peft"} if options.lora == "adapter" else {}
        is_on_hub = re.match(REPOSITORY, base) and not Path(base).exists()
        return super().card_metadata(options) | library | ({"base_model": base} if is_on_hub else {})

    def _export_adapter(self, folder: Path, options: ExportOptions) -> None:
        self.model.active_peft_config.base_model_name_or_path = options.base_model or self._base_name
        state = {name: one.data.to(options.dtype) for name, one in trained(self.model).items()}
        self.model.save_pretrained(str(folder), save_embedding_layers=False, state_dict=state)

    def export(self, folder: Path, options: ExportOptions) -> None:
        model = self.model
        self.tokenizer.save(folder, self._window)
        if options.lora == "adapter":
            self._export_adapter(folder, options)
            return
        if self._lora:
            if options.lora != "merged":
                self._export_adapter(folder / "adapter", options)
            model = _merged(model, options.spill)
        if options.precision != "fp32":
            model = _copied(model, options.dtype, options.spill)
        model.save_pretrained(folder, max_shard_size=EXPORTED_FILE_BYTES)
        generation = self._generation or model.generation_config.to_diff_dict()
        stops = self._stops if len(self._stops) > 1 else self._stops[0]
        # Not through transformers, which refuses to save some settings that it loads.
        (folder / "generation_config.json").write_text(
            json.dumps(inert(generation) | {"eos_token_id": stops}, indent=2)
        )
