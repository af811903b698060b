"""Builds a run: a run file in, blobs and an unsigned manifest out."""

import math
import secrets
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import msgspec
import torch
from torch import nn

from ..optim import Layout, Recipe
from ..protocol.data import DataSource
from ..protocol.errors import FormatError, UserError
from ..protocol.limits import CHUNK_BYTES, GIB, MAX_BLOB_BYTES, MAX_PAYLOAD_BYTES, MAX_ROUNDS, MIB
from ..protocol.manifest import Manifest, Rules
from ..protocol.origin import Source
from ..protocol.release import THIS_RELEASE
from ..protocol.stages import LENGTH_BYTES, Stage
from ..store.blobs import BlobStore
from .compute.spill import Spill
from .data.downloads import CUT_SHORT, check_download
from .data.notes import warned
from .data.shards import encode_shard
from .data.sources import Progress, no_progress
from .origins import hub_sources, origin_of, seed_weights
from .parameters import count_layers, fixed, freeze, trained, weight_size
from .parts import LIVE_PARTS, make_source
from .run_data import note_idle_settings, plans_of, shared_held_out
from .runfile import RunFile
from .runfile.rules import with_checkpoints
from .spec import AssetName, TaskSpec
from .stages.cutting import names_by_stage
from .stages.founding import cut
from .stages.wire import most_bytes
from .tasks.catalog import draft_model, outline_model
from .tasks.objective import Draft
from .tensorfile import decode_tensors, encode_tensors

# Adapters are already a small share of a model; at the usual ratio their update would be a few bytes.
LORA_COMPRESSION = 100
LORA_WARMUP_ROUNDS = 4  # an adapter starts at zero, so its first steps do less harm
LORA_RATE, LORA_LAYERS = 0.09, 30  # so 0.003, and less for a deeper model
LORA_RELATIVE_RATE = 0.025  # at most, of the frozen weights' RMS
LEAST_STEP_SAMPLES = 2
LEAST_ROUNDS = 40  # of a run whose length is in epochs, if its data allows
_WEIGHT_FILES = ("model.safetensors", "unet/diffusion_pytorch_model.safetensors")


def build_manifest(run_file: RunFile, blobs: BlobStore, progress: Progress = no_progress) -> Manifest:
    data = run_file.data
    plans, held_out = plans_of(run_file), shared_held_out(run_file)
    _check_size(getattr(run_file.shape, "parameters", 0))

    progress("Building the model", 0, None)
    with Spill(blobs.folder.parent).building():
        draft = draft_model(run_file, [plan.source for plan in plans if not plan.urls], progress)
    if run_file.model.weights:
        _load_earlier_weights(run_file, run_file.resolve(run_file.model.weights), draft.model)
    layout, rules = _settle(run_file, draft)
    firsts, width = cut(run_file, draft, rules.stages) if rules.stages else ([], 0)
    progress("Building the model", 1, 1)

    assets = {name: blobs.put(content) for name, content in draft.assets.items()}
    sources: tuple[DataSource, ...] = ()
    with warned() as notes:
        if draft.encoder:
            sources = tuple(make_source(plan, draft.encoder, blobs, progress) for plan in plans)
            if held_out:
                assets["held_out"] = blobs.put(encode_shard(draft.encoder.first_shard(held_out)))
            elif len(sources) == 1 and sources[0].held_out:
                assets["held_out"] = sources[0].held_out
        note_idle_settings(run_file, notes)
    if run_file.run.epochs:
        rules = _for_epochs(run_file, rules, sources)
    spec = TaskSpec(
        model=draft.spec,
        assets=assets,
        private=data.private,
        column=data.column if data.private else None,
        token_type=data.token_type if data.private else None,
        freeze=run_file.model.freeze,
        evaluation=run_file.evaluation,
    )
    progress("Storing the weights", 0, None)
    manifest = assemble(
        run_file.name,
        rules,
        spec,
        layout.recipe,
        draft.model,
        blobs,
        sources,
        _sources(run_file, draft),
        firsts,
    )
    if firsts:
        manifest = msgspec.structs.replace(manifest, pass_bytes=most_bytes(draft.sample_tokens, width))
    progress("Storing the weights", 1, 1)
    return manifest


def _for_epochs(run_file: RunFile, rules: Rules, sources: Sequence[DataSource]) -> Rules:
    """It fixes the size of a step, so that the length holds however many peers come."""
    if not sources or any(source.bookmark for source in sources):
        raise run_file.error("epochs needs data whose size the host knows.", "Give rounds in its place.")
    parts = [part for source in sources for part in source.parts]
    held = sum(part.tokens for part in parts)
    tokens, sample = (run_file.run.epochs or 1) * held, held // sum(part.samples for part in parts)
    usual = rules.token_cap * rules.min_peers
    step = rules.batch_tokens or max(LEAST_STEP_SAMPLES * sample, min(usual, int(tokens / LEAST_ROUNDS)), 1)
    rounds, cap = min(MAX_ROUNDS, math.ceil(tokens / step)), min(rules.token_cap, -(-step // rules.min_peers))
    return msgspec.structs.replace(rules, rounds=rounds, batch_tokens=step, token_cap=cap)


def _settle(run_file: RunFile, draft: Draft) -> tuple[Layout, Rules]:
    """Freezes what the run file says. It refuses settings that cannot work before any data is read."""
    for pattern in freeze(draft.model, run_file.model.freeze):
        example = next(iter(dict(draft.model.named_parameters())))
        raise run_file.error(
            f"freeze names {pattern!r}, which the model lacks.", f"Its names look like {example}."
        )
    if not trained(draft.model):
        raise run_file.error("every parameter is frozen.", "Shorten [model] freeze.")
    recipe = _recipe(run_file, draft)
    rules = run_file.rules(
        sum(parameter.numel() for parameter in draft.model.parameters()), draft.sample_tokens
    )
    return _layout(trained(draft.model), recipe), rules


def outline(run_file: RunFile) -> tuple[Layout, Rules, int]:
    """A run's trained parameters, its rules, and how many parameters it has in all, without building it."""
    draft = outline_model(run_file)
    layout, rules = _settle(run_file, draft)
    return layout, rules, sum(parameter.numel() for parameter in draft.model.parameters())


def assemble(
    name: str,
    rules: Rules,
    spec: TaskSpec,
    recipe: Recipe,
    model: nn.Module,
    blobs: BlobStore,
    data: tuple[DataSource, ...] = (),
    sources: Mapping[str, Source] | None = None,
    first_layers: Sequence[int] = (),
    parameters: Mapping[str, nn.Parameter] | None = None,
) -> Manifest:
    """Stores the model's weights, or only those `parameters`, and names them with the rest in a manifest."""
    tensors = parameters or trained(model)
    layout = _layout(tensors, recipe)
    assets: dict[AssetName, bytes] = dict(spec.assets)
    unit = CHUNK_BYTES if first_layers else 1
    names = names_by_stage(model, first_layers) if first_layers else [list(tensors)]
    files = [{name: tensors[name] for name in own} for own in names]
    pieces = partial(encode_tensors, dtype=torch.float32, unit=unit)
    weights = blobs.put(piece for file in files for piece in pieces(file))
    stages = []
    for first, file in zip(first_layers, files, strict=False):
        own = Layout({name: tuple(one.shape) for name, one in file.items()}, recipe)
        index = blobs.index(blob := blobs.put(pieces(file)))
        stages.append(
            Stage(first, blob, len(index.chunks) if index else 0, own.parameters, own.payload_bytes)
        )
    payload_bytes = sum(LENGTH_BYTES + stage.payload_bytes for stage in stages) or layout.payload_bytes
    blobs_made = [stage.weights for stage in stages] or [weights]
    origins = [
        origin_of(blob, file, torch.float32, sources or {})
        for blob, file in zip(blobs_made, files, strict=True)
    ]
    if frozen := fixed(model, tensors):
        assets["frozen"] = blobs.put(encode_tensors(frozen))
        origins.append(origin_of(assets["frozen"], frozen, None, sources or {}))
    return Manifest(
        name=name,
        nonce=secrets.token_bytes(32),
        rules=with_checkpoints(rules, layout.parameters, layout.payload_bytes),
        task=msgspec.structs.replace(spec, assets=assets).to_wire(),
        optimizer=recipe.to_wire(),
        parameters=layout.parameters,
        payload_bytes=payload_bytes,
        weights=weights,
        assets=tuple(assets.values()),
        shards=(),
        asset_bytes=blobs.size(assets.values()),
        shard_bytes=sum(one.parts[0].size * (LIVE_PARTS if one.bookmark else 1) for one in data),
        origins=tuple(filter(None, origins)),
        sources=data,
        stages=tuple(stages),
        release=THIS_RELEASE,
    )


def _sources(run_file: RunFile, draft: Draft) -> dict[str, Source]:
    """Only the weights of a task of one's own, or of an earlier run, cannot be had in another way."""
    section = run_file.model
    if section.weights or section.task:
        return {}
    if not draft.pretrained:
        return seed_weights(draft.model)
    return hub_sources(run_file.folder_or_name(str(section.name)), trained(draft.model) | fixed(draft.model))


def _recipe(run_file: RunFile, draft: Draft) -> Recipe:
    chosen = msgspec.to_builtins(run_file.optimizer)
    if run_file.model.lora_rank:
        chosen.setdefault("compression", LORA_COMPRESSION)
    layers = count_layers(draft.model)
    if draft.pretrained and run_file.model.lora_rank:
        size = weight_size(one for one in draft.model.parameters() if not one.requires_grad)
        chosen.setdefault("lr", min(LORA_RATE / max(layers, LORA_LAYERS), LORA_RELATIVE_RATE * size))
        return msgspec.structs.replace(Recipe.finetuning(**chosen), least_warmup=LORA_WARMUP_ROUNDS)
    if draft.pretrained:
        return Recipe.finetuning(**chosen, layers=layers, weight_size=weight_size(draft.model.parameters()))
    return Recipe.pretraining(**chosen)


def _layout(parameters: Mapping[str, nn.Parameter], recipe: Recipe) -> Layout:
    layout = Layout({name: tuple(parameter.shape) for name, parameter in parameters.items()}, recipe)
    _check_size(layout.parameters)
    if layout.payload_bytes > MAX_PAYLOAD_BYTES:
        raise UserError(f"An update would be over {MAX_PAYLOAD_BYTES // MIB} MiB.", "Raise the compression.")
    return layout


def _check_size(parameters: int) -> None:
    if 4 * parameters > MAX_BLOB_BYTES - MIB:
        raise UserError(
            f"{parameters:,} parameters are over the limit of {MAX_BLOB_BYTES // GIB} GiB of weights.",
            "Train a smaller model, freeze part of it, or use LoRA.",
        )


def _load_earlier_weights(run_file: RunFile, path: Path, model: nn.Module) -> None:
    candidates = [path / name for name in _WEIGHT_FILES] if path.is_dir() else [path]
    found = next(filter(Path.is_file, candidates), None)
    if found is None:
        raise run_file.error(
            f"there are no weights at {path}.", "Name a folder that `distro-peer export` wrote."
        )
    check_download(found)
    try:
        with found.open("rb") as file:
            decode_tensors(iter(lambda: file.read(MIB), b""), {**trained(model), **fixed(model)})
    except (OSError, FormatError) as error:
        raise run_file.error(
            f"{found} does not fit this model: {error}.",
            f"Use the [model] settings of the run that wrote it. {CUT_SHORT}",
        ) from None
