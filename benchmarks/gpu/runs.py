"""A run of any size that takes no time to found, and updates to go with it."""

import os
from unittest import mock

import numpy as np
import torch
from msgspec.structs import replace

from distro_swarm.optim import Layout, Recipe
from distro_swarm.store.blobs import BlobStore
from distro_swarm.train.learner import Learner
from distro_swarm.train.llama import PRESETS, Llama
from distro_swarm.train.prepare import build_manifest
from distro_swarm.train.runfile import load_run_file
from distro_swarm.train.runfile.rules import derive_rules
from distro_swarm.train.spec import LlamaSpec, TaskSpec


def found(folder, text):
    """A run on the source of Python's `os` module."""
    (folder / "run.toml").write_text(f"{text}\n[data]\npath = '{os.__file__}'\n")
    blobs = BlobStore(folder / "blobs")
    return build_manifest(load_run_file(folder / "run.toml"), blobs), blobs


def unweighted_run(folder, preset, round_seconds=60):
    """The preset's manifest, with no first weights. Its model reads bytes, whatever its vocabulary."""
    shape = PRESETS[preset]
    manifest, blobs = found(folder, f"[model]\npreset = 'tiny'\ncontext = {shape.context}")
    with torch.device("meta"):
        shapes = {name: tuple(one.shape) for name, one in Llama(shape).named_parameters()}
    layout, task = Layout(shapes, Recipe.from_wire(manifest.optimizer)), TaskSpec.of(manifest)
    return replace(
        manifest,
        rules=derive_rules(1000, 10**9, shape.context, {"round_seconds": round_seconds}),
        task=replace(task, model=LlamaSpec(shape)).to_wire(),
        parameters=layout.parameters,
        payload_bytes=layout.payload_bytes,
    ), blobs


def open_learner(run, device, **options):
    """Its weights repeat a block of random numbers, which is far quicker than drawing them all."""
    with mock.patch.multiple(torch.nn.init, kaiming_uniform_=mock.DEFAULT, normal_=mock.DEFAULT) as skipped:
        learner = Learner(*run, device, **options)
        for one in skipped.values():
            one.reset_mock()  # it would keep the tensors alive
    block = (0.02 * torch.randn(1_000_003)).to(next(iter(learner.weights.values())).device)
    for weight in learner.weights.values():
        for part in weight.view(-1).split(len(block)) if weight.ndim > 1 else ():
            part.copy_(block[: len(part)])
    return learner


def payloads(layout, count):
    """Full, with their entries spread at random."""
    made, random = [], np.random.default_rng(0)
    for _ in range(min(count, 4)):
        positions = np.unique(random.integers(layout.positions, size=layout.code.count * 99 // 100))
        entries = torch.from_numpy(2 * positions + random.integers(2, size=len(positions)))
        made.append(layout.code.encode(0, entries[: len(entries) - 2 * layout.code.surplus(entries)]))
    return [bytes([number % 256]) + made[number % 4][1:] for number in range(count)]
