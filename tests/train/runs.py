"""Builds a run in a folder and trains it in this process, with no network."""

import torch

from distro_swarm.optim import Contribution
from distro_swarm.store.blobs import BlobStore
from distro_swarm.train.learner import Learner
from distro_swarm.train.prepare import build_manifest
from distro_swarm.train.runfile import load_run_file

CPU = torch.device("cpu")
TEXT = " ".join(f"The number {n} is {'odd' if n % 2 else 'even'}." for n in range(300))
MINI_LLAMA = 'preset = "tiny"\nlayers = 1\nwidth = 32\nfeed_forward = 64\ncontext = 32'


def build(
    folder, model=MINI_LLAMA, data='path = "text.txt"', *, rounds=20, swarm="", optimizer="", compression=20
):
    folder.mkdir(exist_ok=True)
    (folder / "text.txt").write_text(TEXT)
    (folder / "run.toml").write_text(
        f"[run]\nrounds = {rounds}\n[model]\n{model}\n[data]\n{data}\n"
        f"[optimizer]\ncompression = {compression}\n{optimizer}\n[swarm]\nround_seconds = 600\n{swarm}"
    )
    blobs = BlobStore(folder / "blobs")
    return build_manifest(load_run_file(folder / "run.toml"), blobs), blobs


def opened(manifest, blobs, device=CPU, **options):
    learner = Learner(manifest, blobs, device, **options)
    learner.load_weights(manifest.weights)
    return learner


def compute(learner, slot=1, author=b"a", look_ahead=False):
    return learner.compute(author, slot, look_ahead=look_ahead, should_stop=lambda: False)


def train(*learners, rounds):
    for round in range(1, rounds + 1):
        updates = [compute(learner, round, bytes([number])) for number, learner in enumerate(learners)]
        for learner in learners:
            learner.apply(round, [Contribution(update.payload, update.tokens, 0) for update in updates])
