"""A replica that takes its gradients from someone else's loop."""

import math
from collections.abc import Mapping
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from ...optim import NonFiniteGradient
from ...protocol.errors import FormatError, UserError
from ...protocol.manifest import Manifest
from ...store.blobs import BlobSource
from ..parameters import fixed, lent
from ..replica import LocalUpdate, Replica
from ..spec import LoopSpec, TaskSpec
from ..tensorfile import decode_tensors
from .buffers import Buffers
from .models import device_of


def check_is_loop(manifest: Manifest) -> None:
    if not isinstance(TaskSpec.of(manifest).model, LoopSpec):
        raise UserError("This run brings its own model and data.", "Join it with: distro-peer join ADDRESS")


class LoopReplica(Replica):
    """A token is one step of the loop."""

    def __init__(
        self, manifest: Manifest, blobs: BlobSource, model: nn.Module, parameters: Mapping[str, nn.Parameter]
    ) -> None:
        super().__init__(manifest, blobs, parameters, device_of(parameters))
        others = fixed(model, parameters)
        if frozen := TaskSpec.of(manifest).assets.get("frozen"):
            decode_tensors(blobs.stream(frozen), others)
        elif others:
            raise FormatError("the run's model has no frozen weights or buffers")
        self.buffers = Buffers(model)
        self._update = ExitStack()
        self._sums: dict[str, Tensor] = {}
        self._loss: Tensor | float = 0.0  # read once an update, since reading waits for the GPU
        self.steps = 0

    def begin(self, slot: int) -> None:
        self._update.enter_context(lent(self.parameters, self.looked_ahead(slot)))

    def take_gradients(self, loss: Tensor | float) -> None:
        for name, parameter in self.parameters.items():
            if parameter.device != self.device or parameter.dtype != torch.float32:
                raise UserError(
                    "The model has changed device or type.", "Move it before making the optimizer."
                )
            if parameter.grad is not None:
                gradient = parameter.grad.to_dense()
                self._sums[name] = self._sums[name].add_(gradient) if name in self._sums else gradient
        self._drop_gradients()
        self._loss, self.steps = self._loss + loss, self.steps + 1

    def end(self) -> LocalUpdate:
        """Raises `NonFiniteGradient`."""
        try:
            if not math.isfinite(loss := float(self._loss)):
                raise NonFiniteGradient("the loss is NaN or infinite")
            return LocalUpdate(
                self.compressor.compress(self._sums, size=self.payload_bytes, basis=self.basis),
                self.steps,
                loss / self.steps,
            )
        finally:
            self.abandon()

    def abandon(self) -> None:
        """Gives the model the agreed weights back."""
        self._update.close()
        self._drop_gradients()
        self._sums, self._loss, self.steps = {}, 0.0, 0

    def _drop_gradients(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None
