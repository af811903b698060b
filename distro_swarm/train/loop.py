"""A run whose model, data and loss are in each peer's own script."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ..optim import NonFiniteGradient, Recipe
from ..protocol.errors import FormatError, UserError
from ..protocol.manifest import Manifest, Rules
from ..store.blobs import BlobSource
from .parameters import count_layers, fixed, lent, trained
from .replica import LocalUpdate, Replica
from .runfile.rules import derive_rules
from .spec import LoopSpec, TaskSpec
from .tensorfile import decode_tensors


def device_of(model: nn.Module) -> torch.device:
    if not isinstance(model, nn.Module):
        raise UserError("SwarmOptimizer takes the model itself.", "Pass model, not model.parameters().")
    kinds = {(parameter.device, parameter.dtype) for parameter in trained(model).values()}
    if len(kinds) != 1 or (kind := kinds.pop())[1] != torch.float32:
        raise UserError(
            "A swarm trains float32 parameters on one device, and this model has others, or none.",
            "Call model.float().to(device) first; torch.autocast still gives mixed precision.",
        )
    return kind[0]


def loop_settings(
    model: nn.Module, rounds: int, finetuning: bool, optimizer: Mapping[str, Any], swarm: Mapping[str, Any]
) -> tuple[Rules, Recipe]:
    if swarm.get("invite_only") or swarm.get("audits"):
        raise UserError("A SwarmOptimizer run has no invitations or audits.", "Make the model a task.")
    chosen = {key: value for key, value in optimizer.items() if value is not None}
    layers = count_layers(model)
    recipe = Recipe.finetuning(**chosen, layers=layers) if finetuning else Recipe.pretraining(**chosen)
    size = sum(parameter.numel() for parameter in model.parameters())
    try:
        return derive_rules(rounds, size, 1, {"token_cap": swarm.get("batch_tokens") or 1, **swarm}), recipe
    except (TypeError, ValueError) as error:
        raise UserError(
            f"A setting of the run is not valid: {error}.", "See [swarm] in docs/run-file.md."
        ) from None


def check_is_loop(manifest: Manifest) -> None:
    if not isinstance(TaskSpec.of(manifest).model, LoopSpec):
        raise UserError("This run brings its own model and data.", "Join it with: distro-peer join ADDRESS")


class LoopReplica(Replica):
    """Takes its gradients from someone else's loop. A token is one step of that loop."""

    def __init__(self, manifest: Manifest, blobs: BlobSource, model: nn.Module) -> None:
        super().__init__(manifest, blobs, trained(model), device_of(model))
        if frozen := TaskSpec.of(manifest).assets.get("frozen"):
            decode_tensors(blobs.stream(frozen), fixed(model))
        elif fixed(model):
            raise FormatError("the run's model has no frozen weights or buffers")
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
                self.compressor.compress(self._sums, size=self.payload_bytes), self.steps, loss / self.steps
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
