"""The momentum file: safetensors, with a version and a stamp that ties it to its run and its content."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from ..protocol.codec import digest
from ..protocol.errors import FormatError
from ..protocol.limits import MIB
from ..store.files import replacing
from .compute.spill import Spill
from .tensorfile import encode_tensors, read_tensors

MOMENTUM_VERSION = 1


def _labels(run: bytes, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    stamp = digest(run + b"".join(map(digest, encode_tensors(state))))
    return {
        "version": torch.tensor([MOMENTUM_VERSION], dtype=torch.uint8),
        "stamp": torch.tensor(list(stamp), dtype=torch.uint8),
    }


def write_momentum(path: Path, run: bytes, state: Mapping[str, Tensor]) -> None:
    with replacing(path) as file:
        file.writelines(encode_tensors({**state, **_labels(run, state)}))


def read_momentum(path: Path, run: bytes, spill: Spill | None = None) -> dict[str, Tensor] | None:
    """None if the file is missing, damaged, or of another run or version: a peer can do without it."""
    try:
        with path.open("rb") as file:
            state = read_tensors(
                iter(lambda: file.read(MIB), b""), path.stat().st_size, spill.zeros if spill else None
            )
    except (OSError, FormatError):
        return None
    labels = {name: state.pop(name, torch.zeros(0)).tolist() for name in ("version", "stamp")}
    return state if labels == {name: own.tolist() for name, own in _labels(run, state).items()} else None
