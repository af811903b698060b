"""Runs a model's forward and backward passes on whichever weights it is given."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .parameters import Weights, lent, trained
from .precision import computing_in
from .tasks.objective import Objective


def blocks_of(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists of modules: a transformer's layers."""
    for child in module.children():
        if isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield child
        else:
            yield from blocks_of(child)


class Engine:
    """On one device, which also holds the agreed weights."""

    ranks = 1  # micro-batches that it takes at once

    def __init__(self, objective: Objective, device: torch.device, dtype: torch.dtype) -> None:
        self.objective, self.device, self.dtype = objective, device, dtype
        self.parameters = trained(objective.model)
        self._is_checkpointing = False

    def start_checkpointing(self) -> bool:
        """Recomputes each layer's activations in the backward pass. False if that saves nothing more."""
        blocks = [] if self._is_checkpointing else list(blocks_of(self.objective.model))
        self._is_checkpointing = True
        for block in blocks:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        return bool(blocks)

    def holding(self, weights: Weights) -> AbstractContextManager[None]:
        """Lends the model these weights. Gradients outlast the loan."""
        return lent(self.parameters, weights)

    def run(self, batches: Sequence[Any], factor: float | None) -> tuple[float, int]:
        """The summed loss and its tokens. With a `factor`, adds that multiple of its gradient."""
        (batch,) = batches
        with torch.set_grad_enabled(factor is not None), computing_in(self.dtype, self.device):
            loss, tokens = self.objective.loss(batch)
        if factor is not None:
            with computing_in(self.dtype, self.device, is_forward=False):
                (loss * factor).backward()
        return loss.item(), tokens

    def gradients(self) -> Mapping[str, Tensor]:
        return {name: one.grad.to_dense() for name, one in self.parameters.items() if one.grad is not None}

    def drop_gradients(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None


class OffloadedEngine(Engine):
    """The model has 16-bit weights, and only while it is lent some. The agreed ones stay in host memory."""

    def __init__(self, objective: Objective, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(objective, device, dtype)
        for parameter in objective.model.parameters():
            if parameter.requires_grad:
                parameter.data = torch.empty(0, dtype=dtype)
            elif parameter.is_floating_point():
                parameter.data = parameter.data.to(dtype)
        objective.model.to(device)
