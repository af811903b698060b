"""From a run file, or from a manifest, to the right kind of task."""

from pathlib import Path

import torch

from ...protocol.errors import FormatError, UserError
from ...protocol.limits import MIB
from ...protocol.manifest import Manifest
from ...store.blobs import BlobSource
from ..data.private import PrivateShards
from ..data.shards import decode_shard, read_limited
from ..data.sources import Progress, Source, no_progress
from ..parameters import fixed, freeze
from ..presets import LlamaShape, UNetShape
from ..runfile import RunFile
from ..spec import AssetName, LlamaSpec, PluginSpec, TaskSpec, TransformersSpec, UNetSpec
from ..tensorfile import decode_tensors
from .builtin import LlamaObjective, draft_llama
from .causal_lm import CausalLMObjective, draft_causal_lm
from .diffusion import DiffusionObjective, draft_unet
from .objective import Corpus, Draft, Encoder, Objective, Opening
from .plugin import PluginObjective, draft_plugin

MAX_ASSET_BYTES = 128 * MIB  # a tokenizer or a config; frozen weights are streamed


def draft_model(run_file: RunFile, source: Source | None, progress: Progress) -> Draft:
    shape = run_file.shape
    if isinstance(shape, LlamaShape):
        return draft_llama(run_file, shape, source, progress)
    if isinstance(shape, UNetShape):
        return draft_unet(shape)
    if run_file.model.name:
        return draft_causal_lm(run_file, run_file.model.name)
    return draft_plugin(run_file, str(run_file.model.task))


def open_objective(
    manifest: Manifest, blobs: BlobSource, device: torch.device, private_data: Path | None
) -> Objective:
    """The run's model on `device`, with its frozen weights but not yet its trained ones."""
    spec = TaskSpec.of(manifest)
    if private_data is not None:
        if not spec.private:
            raise UserError(
                "This run trains on the swarm's data, not on each peer's own.", "Leave out --data."
            )
        Source((private_data,)).files()  # a wrong path should not wait for the model

    def asset(name: AssetName) -> bytes:
        if name not in spec.assets:
            raise FormatError(f"the run has no {name}")
        return read_limited(blobs.stream(spec.assets[name]), MAX_ASSET_BYTES, f"the run's {name}")

    def corpus(encoder: Encoder) -> Corpus:
        held_out = decode_shard(blobs.stream(spec.assets["held_out"])) if "held_out" in spec.assets else None
        seconds = manifest.rules.round_seconds
        if private_data is None:
            return Corpus(blobs, manifest.shards, spec.extent, held_out, seconds)
        store = PrivateShards()
        source = Source((private_data,), column=spec.column, token_type=spec.token_type)
        own = encoder.write(source, store.put, no_progress, hold_out=held_out is None)
        return Corpus(store, own.shards, own.extent, own.held_out if held_out is None else held_out, seconds)

    frozen = spec.assets.get("frozen")
    opening = Opening(
        asset, corpus, manifest.parameters + (sum(map(len, blobs.stream(frozen))) if frozen else 0)
    )
    objective: Objective
    match spec.model:
        case LlamaSpec():
            objective = LlamaObjective(spec.model, opening)
        case TransformersSpec():
            objective = CausalLMObjective(spec.model, opening)
        case UNetSpec():
            objective = DiffusionObjective(spec.model, opening)
        case PluginSpec():
            objective = PluginObjective(spec.model, spec.private, private_data)
        case _:
            raise UserError(
                "This run's model lives in a Python script, not in the swarm.",
                "Get that script from the run's author, and run it with this address.",
            )
    freeze(objective.model, spec.freeze)
    if frozen:
        decode_tensors(blobs.stream(frozen), fixed(objective.model))
    objective.model.to(device)
    return objective
