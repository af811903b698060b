"""How many threads PyTorch gets."""

import torch

from ...protocol.manifest import Manifest
from ...train.spec import TaskSpec

SMALL_MODEL_PARAMETERS = 2_000_000  # more threads than one only slow these down


def fit_threads(manifest: Manifest, threads: int | None = None) -> None:
    """Call it in the thread that computes."""
    if threads or (
        manifest.parameters < SMALL_MODEL_PARAMETERS and not TaskSpec.of(manifest).assets.get("frozen")
    ):
        torch.set_num_threads(threads or 1)
