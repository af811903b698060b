"""From a run file, or from a manifest, to the right kind of task."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import Tensor, nn

from ...protocol.errors import FormatError
from ...protocol.limits import MIB
from ...protocol.manifest import Manifest
from ...store.blobs import BlobSource
from ..compute.device import has_bfloat16
from ..compute.spill import fill, weightless
from ..data.private import PrivateShards, own_source, run_settings_fixed
from ..data.sampling import Corpus
from ..data.shards import decode_shard, read_limited
from ..data.sources import Progress, Source, no_progress
from ..data.tokenizer import Tokenizer
from ..llama import Llama
from ..parameters import fixed, freeze
from ..presets import LlamaShape, UNetShape
from ..requirements import check_private_data, script_needed
from ..runfile import RunFile
from ..shapes_only import shapes_only
from ..spec import AssetName, LlamaSpec, PluginSpec, TaskSpec, TransformersSpec, UNetSpec
from ..tensorfile import decode_tensors
from .builtin import LlamaObjective, draft_llama
from .causal_lm import CausalLMObjective, draft_causal_lm, outline_causal_lm
from .diffusion import DiffusionObjective, draft_unet, picture_encoder
from .language import text_encoder
from .objective import Draft, Encoder, Objective, Opening
from .plugin import PluginObjective, draft_plugin

MAX_ASSET_BYTES = 128 * MIB  # a tokenizer or a config; frozen weights are streamed


def draft_model(run_file: RunFile, sources: Sequence[Source], progress: Progress) -> Draft:
    shape = run_file.shape
    if isinstance(shape, LlamaShape):
        return draft_llama(run_file, shape, sources, progress)
    if isinstance(shape, UNetShape):
        return draft_unet(shape)
    if run_file.model.name:
        return draft_causal_lm(run_file, run_file.model.name)
    return draft_plugin(run_file, str(run_file.model.task))


def outline_model(run_file: RunFile) -> Draft:
    """Enough to tell a run's sizes. It reads no data, and gives a large model no memory."""
    if isinstance(shape := run_file.shape, LlamaShape):
        with shapes_only():
            return Draft(LlamaSpec(shape), Llama(shape), {}, None, shape.context)
    if run_file.model.name:
        return outline_causal_lm(run_file, run_file.model.name)
    return draft_model(run_file, [], no_progress)


def open_objective(
    manifest: Manifest,
    blobs: BlobSource,
    device: torch.device,
    private_data: Path | None,
    private_cache: Path | None,
    progress: Progress,
    make: Callable[[nn.Module], Callable[[str, nn.Parameter], Tensor]] | None = None,
) -> Objective:
    """The run's model on `device`, with its frozen weights but not yet its trained ones.

    With `make`, a language model's parameters take no memory but the tensors that it gives them.
    """
    spec = TaskSpec.of(manifest)
    check_private_data(spec, private_data)

    def asset(name: AssetName) -> bytes:
        if name not in spec.assets:
            raise FormatError(f"the run has no {name}")
        return read_limited(blobs.stream(spec.assets[name]), MAX_ASSET_BYTES, f"the run's {name}")

    def corpus(encoder: Encoder) -> Corpus:
        held_out = decode_shard(blobs.stream(spec.assets["held_out"])) if "held_out" in spec.assets else None
        seconds = manifest.rules.round_seconds
        if private_data is None:
            return Corpus(blobs, manifest.shards, spec.extent, held_out, seconds, manifest.sources)
        store, source = PrivateShards(private_cache), own_source(spec, private_data)
        with run_settings_fixed(spec):
            own = store.prepared(
                manifest.id,
                source,
                lambda: encoder.write(source, store.put, progress, hold_out=held_out is None),
            )
        return Corpus(store, own.shards, own.extent, own.held_out if held_out is None else held_out, seconds)

    frozen = spec.assets.get("frozen")
    opening = Opening(
        asset, corpus, manifest.parameters + (sum(map(len, blobs.stream(frozen))) if frozen else 0)
    )
    objective: Objective
    match spec.model:
        case LlamaSpec():
            with weightless() if make else nullcontext():
                objective = LlamaObjective(spec.model, opening)
        case TransformersSpec():
            with weightless() if make else nullcontext():
                objective = CausalLMObjective(spec.model, opening)
        case UNetSpec():
            objective = DiffusionObjective(spec.model, opening)
        case PluginSpec():
            objective = PluginObjective(spec.model, spec.private, private_data)
        case _:
            raise script_needed()
    freeze(objective.model, spec.freeze)
    if make:
        fill(objective.model, make(objective.model))
    if frozen:
        decode_tensors(blobs.stream(frozen), fixed(objective.model))
    if isinstance(spec.model, TransformersSpec) and spec.model.lora and has_bfloat16(device) and not make:
        for tensor in fixed(objective.model).values():
            if tensor.ndim > 1 and tensor.is_floating_point():
                tensor.data = tensor.data.bfloat16()  # halves the memory; matrix products round them anyway
    objective.model.to(device)
    return objective


def encoder_of(manifest: Manifest, blobs: BlobSource) -> Encoder | None:
    """What makes more data for a run, without building its model."""
    spec = TaskSpec.of(manifest)
    if isinstance(spec.model, UNetSpec):
        return picture_encoder(spec.model.shape)
    if not isinstance(spec.model, LlamaSpec | TransformersSpec):
        return None
    tokenizer = Tokenizer.from_bytes(blobs.read(spec.assets["tokenizer"]))
    if isinstance(spec.model, LlamaSpec):
        return text_encoder(tokenizer, spec.model.shape.vocabulary, spec.model.shape.context)
    return text_encoder(tokenizer, tokenizer.size, spec.model.context)
