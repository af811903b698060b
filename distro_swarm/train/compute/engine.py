"""Runs a model's forward and backward passes on whichever weights it is given."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..parameters import Weights, lent, trained
from ..tasks.objective import Objective
from .precision import compute_type, computing_in


def blocks_of(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists of modules: a transformer's layers."""
    for child in module.children():
        if isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield child
        else:
            yield from blocks_of(child)


class _Needed(Exception):
    """The forward pass takes a gradient of its own."""


class Engine:
    """On one device."""

    ranks = 1  # micro-batches that it takes at once

    def __init__(
        self,
        objective: Objective,
        device: torch.device,
        dtype: torch.dtype,
        on_peak: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_peak` is called while the most activations are held."""
        self.objective, self.device, self.dtype = objective, device, dtype
        self.parameters = trained(objective.model)
        self.is_checkpointing, objective.picks = False, {}
        self._on_peak = on_peak
        self._forwards = {block: block.forward for block in blocks_of(objective.model)}
        self._frozen = {one: one.dtype for one in objective.model.parameters() if not one.requires_grad}

    def arrange(self, weights: Mapping[str, Tensor] | None) -> None:
        """With the agreed `weights`, the model rests on those. Without, it has 16 bits, and rests on none."""
        self.dtype = compute_type(self.device, must_be_small=weights is None)
        nothing = torch.empty(0, dtype=self.dtype, device=self.device)
        for name, parameter in self.parameters.items():
            parameter.data = nothing if weights is None else weights[name]
        for parameter, dtype in self._frozen.items():
            if parameter.is_floating_point():
                parameter.data = parameter.data.to(self.dtype if weights is None else dtype)
        self.objective.model.to(self.device)

    def set_checkpointing(self, is_on: bool) -> bool:
        """Whether the backward pass computes each layer's activations again. False if that is no change."""
        if is_on == self.is_checkpointing or not self._forwards:
            return False
        self.is_checkpointing = is_on
        self._install_forwards()
        return True

    def compile(self) -> None:
        """Layer by layer, so that one compilation serves them all."""
        torch._dynamo.config.suppress_errors = True  # a layer that will not compile runs as it is
        self._forwards = {block: torch.compile(forward) for block, forward in self._forwards.items()}
        self._install_forwards()

    def _install_forwards(self) -> None:
        for block, forward in self._forwards.items():
            block.forward = (
                partial(checkpoint, forward, use_reentrant=False) if self.is_checkpointing else forward
            )

    def activation_bytes(self, batch: Any) -> int:
        """What a forward pass keeps for the backward pass, measured without keeping it."""
        seen, total = WeakSet(weight.untyped_storage() for weight in self.objective.model.parameters()), 0

        def count(tensor: Tensor) -> None:
            nonlocal total
            if tensor.layout == torch.strided and (storage := tensor.untyped_storage()) not in seen:
                seen.add(storage)
                total += storage.nbytes() * (not self._is_weight(storage))

        def refuse(_: None) -> Tensor:
            raise _Needed

        counting = torch.autograd.graph.saved_tensors_hooks(count, refuse)
        with computing_in(self.dtype, self.device), suppress(_Needed), torch.enable_grad(), counting:
            self.objective.loss(batch)
        return total

    def _is_weight(self, storage: torch.UntypedStorage) -> bool:
        """Other than the parameters' own."""
        return False

    def holding(self, weights: Weights) -> AbstractContextManager[None]:
        """Lends the model these weights. Gradients outlast the loan."""
        return lent(self.parameters, weights)

    def run(self, batches: Sequence[Any], factor: float | None) -> tuple[Tensor, int]:
        """The summed loss, not waited for, and its tokens. A `factor` adds that multiple of its gradient."""
        (batch,) = batches
        with torch.set_grad_enabled(factor is not None), computing_in(self.dtype, self.device):
            loss, tokens = self.objective.loss(batch)
        self._on_peak()
        if factor is not None:
            with computing_in(self.dtype, self.device, is_forward=False):
                self._backward(loss * factor)
        return loss.detach().float(), tokens

    def _backward(self, loss: Tensor) -> None:
        loss.backward()

    def gradients(self) -> Mapping[str, Tensor]:
        return {name: one.grad.to_dense() for name, one in self.parameters.items() if one.grad is not None}

    def picks(self) -> dict[int, Tensor]:
        """The values for a receipt, by each micro-batch's first sample."""
        return dict(self.objective.picks)

    def drop_gradients(self) -> None:
        self.objective.picks = {}
        for parameter in self.parameters.values():
            parameter.grad = None
