"""The buffers that training changes, such as batch-norm statistics. The log carries them."""

from collections.abc import Mapping
from contextlib import suppress

import torch
from torch import Tensor, nn

from ...protocol.errors import FormatError, UserError
from ...protocol.limits import KIB, MAX_BUFFER_BYTES
from ...store.home import Home
from ..tensorfile import encode_tensors, read_tensors


def decode_buffers(encoded: bytes, like: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """They are a peer's word, so those that do not fit the model are left out."""
    with suppress(FormatError):
        return {
            name: one.to(like[name].dtype)
            for name, one in read_tensors([encoded], len(encoded)).items()
            if name in like and one.shape == like[name].shape and one.isfinite().all()
        }
    return {}


def read_own_buffers(home: Home) -> bytes:
    """A run of release 0.1 cannot carry them, so there each peer keeps its own."""
    return home.buffers_path.read_bytes() if home.buffers_path.exists() else b""


class Buffers:
    def __init__(self, model: nn.Module) -> None:
        """The model must have the run's first buffers."""
        self._model, saved = model, model.state_dict(keep_vars=True)
        self._first = {name: one.detach().clone() for name, one in model.named_buffers() if name in saved}

    def _now(self) -> dict[str, Tensor]:
        return {name: one for name, one in self._model.named_buffers() if name in self._first}

    def encode(self) -> bytes:
        """In 16 bits if they would not fit otherwise."""
        changed = {name: one for name, one in self._now().items() if not one.equal(self._first[name])}
        narrow = {name: one.bfloat16() if one.is_floating_point() else one for name, one in changed.items()}
        for tensors in (changed, narrow):
            if len(encoded := b"".join(encode_tensors(tensors)) if tensors else b"") <= MAX_BUFFER_BYTES:
                return encoded
        raise UserError(
            f"Training changes {len(encoded) // KIB:,} KiB of this model's buffers, "
            f"and a swarm can agree on {MAX_BUFFER_BYTES // KIB} KiB.",
            "Register large ones that need not be saved with persistent=False.",
        )

    @torch.no_grad()
    def adopt(self, encoded: bytes) -> None:
        agreed = self._first | decode_buffers(encoded, self._first)
        for name, one in self._now().items():
            if one.shape == agreed[name].shape:
                one.copy_(agreed[name])
