"""A peer's private half of the optimizer: gradients in, payloads out."""

import hashlib
import math
from collections.abc import Mapping
from types import ModuleType

import torch
from torch import Tensor

from .backend import backend_for
from .basis import BASES, RUN
from .layout import Layout, Slot
from .whitening import whiten

MOMENTUM_DECAY = 0.99
SENT_SHARE = 0.7  # of a sent coefficient's size, taken out of the momentum
LOOK_AHEAD = 3.0  # steps
LINE_DECAY = 0.95
LINE_POWER = 0.25
LINE_FLOOR = 0.01
MAX_BUDGET_SHARE = 3  # a tensor gets at most this multiple of its share of a payload
REMEMBERED_PAYLOADS = 256


class NonFiniteGradient(ArithmeticError):
    """A gradient held NaN or infinity, or is too large to square. The momentum is as it was."""


class Compressor:
    def __init__(self, layout: Layout, device: torch.device | str) -> None:
        self.layout = layout
        self._device = torch.device(device)
        self._momentum = self._zeros(0 if layout.recipe.stateless else layout.positions // RUN, RUN)
        lines = {slot.name: slot.lines for slot in layout.slots if slot.is_matrix and layout.recipe.whiten}
        self._line_energy = self._zeros(sum(lines.values()))
        self._line_energies = dict(zip(lines, self._line_energy.split([*lines.values()]), strict=False))
        self._basis = torch.zeros(1, dtype=torch.uint8, device="cpu")  # of the next payload
        self._taken: dict[bytes, float] = {}  # by the payload's hash

    @torch.no_grad()
    def compress(self, grads: Mapping[str, Tensor]) -> bytes:
        """Adds the gradients to the momentum and sends its largest coefficients.

        A missing gradient counts as zero. Only directions matter, so gradients need no clipping.
        """
        layout = self.layout
        talls = [self._tall_gradient(slot, grads.get(slot.name)) for slot in layout.slots]
        norms = torch.stack([_norm(tall) for tall in talls]).cpu()
        if not norms.isfinite().all():
            name = layout.slots[int(norms.isfinite().byte().argmin())].name
            raise NonFiniteGradient(f"the gradient of {name} holds NaN or infinity")
        basis = int(self._basis)
        found = [
            self._accumulate(slot, tall, norm, basis)
            for slot, tall, norm in zip(layout.slots, talls, norms.tolist(), strict=True)
        ]
        positions, values = (torch.cat(parts) for parts in zip(*found, strict=True))
        entries, magnitudes = self._strongest_that_fit(positions << 1 | (values < 0), values.abs())
        payload = layout.code.encode(basis, entries)
        digest = hashlib.sha256(payload).digest()
        self._basis.fill_(digest[0] % BASES)  # so peers and rounds differ, with no random generator
        if len(entries) and not layout.recipe.stateless:
            taken = SENT_SHARE * float(magnitudes.mean()) / RUN
            self._backend.add_patterns(self._momentum, entries, basis, -taken)
            self._taken[digest] = taken
            if len(self._taken) > REMEMBERED_PAYLOADS:
                del self._taken[next(iter(self._taken))]
        return payload

    def put_back(self, payload: bytes) -> None:
        """Returns a recent payload that no round took to the momentum. Other bytes are ignored."""
        if taken := self._taken.pop(hashlib.sha256(payload).digest(), None):
            entries = self._backend.decode(self.layout.code, payload, self._device)
            self._backend.add_patterns(self._momentum, entries, payload[0], taken)

    @torch.no_grad()
    def look_ahead(self, weights: Mapping[str, Tensor], out: Mapping[str, Tensor], rate: float) -> None:
        """Writes to `out` a guess of where the weights are heading. Never use it as the agreed weights."""
        stride = (
            LOOK_AHEAD * rate * math.sqrt(self.layout.parameters) / _norm(self._momentum).clamp_min(1e-20)
        )
        for slot in self.layout.slots:
            target = out[slot.name].copy_(weights[slot.name])
            if not self.layout.recipe.stateless:
                heading = self._runs(slot).view(-1)[: slot.size].view(slot.lines, slot.width)
                heading = (heading.T if slot.transposed else heading).view(slot.shape)
                target.addcmul_(heading, stride, value=-slot.gain)

    def state_dict(self) -> dict[str, Tensor]:
        return {"momentum": self._momentum, "line_energy": self._line_energy, "basis": self._basis}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        own = self.state_dict()
        if {name: t.shape for name, t in state.items()} != {name: t.shape for name, t in own.items()}:
            raise ValueError("the optimizer state is of another model or recipe")
        for name, tensor in own.items():
            tensor.copy_(state[name])
        self._taken.clear()

    @property
    def _backend(self) -> ModuleType:
        return backend_for(self.layout, self._device)

    def _zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.float32, device=self._device)

    def _runs(self, slot: Slot) -> Tensor:
        if self.layout.recipe.stateless:
            return self._zeros((slot.end - slot.start) // RUN, RUN)
        return self._momentum[slot.start // RUN : slot.end // RUN]

    def _tall_gradient(self, slot: Slot, grad: Tensor | None) -> Tensor:
        return self._zeros(0) if grad is None else slot.tall(grad.to_dense()).to(self._device)

    def _accumulate(self, slot: Slot, tall: Tensor, norm: float, basis: int) -> tuple[Tensor, Tensor]:
        """Adds one gradient at RMS 1, and returns that tensor's candidates for the payload."""
        scale: float | Tensor = math.sqrt(slot.size) / norm if norm else 0.0
        if norm and slot.name in self._line_energies:
            tall = self._balance_lines(whiten(tall.float() / norm), self._line_energies[slot.name])
            scale = math.sqrt(slot.size) / _norm(tall)
        share = self.layout.code.count * slot.size // self.layout.parameters
        count = min(MAX_BUDGET_SHARE * share + 16, slot.end - slot.start)
        positions, values = self._backend.accumulate(
            self._runs(slot), MOMENTUM_DECAY, tall.float().reshape(-1), scale, basis, count
        )
        return positions + slot.start, values

    @staticmethod
    def _balance_lines(tall: Tensor, energy: Tensor) -> Tensor:
        """Lifts the neurons and tokens whose gradients have lately been weak."""
        latest = torch.linalg.vector_norm(tall, dim=1).square_()
        energy.lerp_(latest / latest.mean(), 1 - LINE_DECAY)
        return tall.mul_((energy / energy.mean() + LINE_FLOOR).pow_(-LINE_POWER)[:, None])

    def _strongest_that_fit(self, entries: Tensor, magnitudes: Tensor) -> tuple[Tensor, Tensor]:
        """Keeps the order. The coded length depends on the gaps, so it takes a few tries."""
        code = self.layout.code
        count = min(code.count, int(magnitudes.count_nonzero()))
        while True:
            kept = self._backend.largest(magnitudes, count)
            entries, magnitudes = entries[kept], magnitudes[kept]
            if not (surplus := code.surplus(entries)):
                return entries, magnitudes
            count = max(count - surplus, 1)


def _norm(tensor: Tensor) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(tensor, dtype=torch.promote_types(tensor.dtype, torch.float32))
    return norm.float()
