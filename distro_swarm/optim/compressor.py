"""A peer's private half of the optimizer: gradients in, payloads out."""

from collections.abc import Mapping

import torch
from torch import Tensor

from .layout import Layout
from .transform import transform
from .whitening import whiten


class NonFiniteGradient(ArithmeticError):
    """A gradient held NaN or infinity. The momentum is as it was."""


class Compressor:
    def __init__(self, layout: Layout, device: torch.device | str) -> None:
        self.layout = layout
        self._momentum = torch.zeros(layout.parameters, device=device)
        self._sent: dict[bytes, tuple[Tensor, Tensor]] = {}

    @torch.no_grad()
    def compress(self, grads: Mapping[str, Tensor]) -> bytes:
        layout, momentum = self.layout, self._momentum
        if not all(grad.isfinite().all() for grad in grads.values()):
            raise NonFiniteGradient("a gradient holds NaN or infinity")
        momentum.mul_(0.0 if layout.recipe.stateless else 0.98)
        for slot in layout.slots:
            if slot.name in grads:
                grad = grads[slot.name].to(momentum).reshape(slot.rows, slot.columns)
                if layout.recipe.whiten and slot.rows > 1:
                    grad = whiten(grad)
                grad = grad * (slot.size**0.5 / (grad.norm() + 1e-20))
                momentum[slot.start : slot.start + slot.size] += transform(grad, False).view(-1)
        positions = momentum.abs().topk(layout.code.count, sorted=False).indices.sort().values
        taken = 0.3 * momentum[positions]
        momentum[positions] -= taken
        payload = layout.code.encode(positions.cpu().numpy(), (taken < 0).cpu().numpy())
        self._sent[payload] = positions, taken
        if len(self._sent) > 64:
            del self._sent[next(iter(self._sent))]
        return payload

    def put_back(self, payload: bytes) -> None:
        if payload in self._sent:
            self._momentum.index_add_(0, *self._sent.pop(payload))

    @torch.no_grad()
    def look_ahead(self, weights: Mapping[str, Tensor], out: Mapping[str, Tensor], rate: float) -> None:
        for slot in self.layout.slots:
            momentum = self._momentum[slot.start : slot.start + slot.size].view(slot.rows, slot.columns)
            step = transform(momentum, True).sign_().view(slot.shape)
            out[slot.name].copy_(weights[slot.name] - rate * step)

    def state_dict(self) -> dict[str, Tensor]:
        return {"momentum": self._momentum}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self._momentum.copy_(state["momentum"])
