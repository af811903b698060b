"""A peer's private half of the optimizer: gradients in, payloads out."""

import hashlib
import math
from collections.abc import Mapping
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from .backend import backend_for
from .balancing import balance
from .basis import BASES, RUN
from .layout import Layout, Slot
from .whitening import whiten

MOMENTUM_DECAY = 0.99
RECENT_DECAY = 0.5  # whitening lifts noise too, so it does better on the last few gradients than on one
SENT_SHARE = 0.7  # of a sent coefficient's size, taken out of the momentum
LOOK_AHEAD = 3.0  # steps
UNWHITENED_LOOK_AHEAD = 0.2  # that momentum points down the steepest walls, so a long stride overshoots
MAX_SHARE = 3  # a tensor gets at most this multiple of its share of a payload
ACTIVE_REACH = 4  # and that share counts at most this multiple of its active lines
SPARE_CANDIDATES = 16  # so that a tensor with a share under one is heard too
ENERGY_RANGE = (1e-30, 1e36)  # sums of squares that fp32 handles; a smaller gradient counts as zero
REMEMBERED_PAYLOADS = 256


class NonFiniteGradient(ArithmeticError):
    """A gradient held NaN or infinity, or is too large to square. The momentum is as it was."""


class _Gradient(NamedTuple):
    tall: Tensor
    energies: tuple[Tensor, Tensor]  # of each line and each column
    norm: float
    claim: float  # parameters that count towards its share


class Compressor:
    def __init__(self, layout: Layout, device: torch.device | str) -> None:
        self.layout = layout
        self._device = torch.device(device)
        self._momentum = self._zeros(0 if layout.recipe.stateless else layout.positions // RUN, RUN)
        lines = {slot.name: slot.lines for slot in layout.slots if slot.is_matrix}
        self._line_energy = self._zeros(sum(lines.values()))
        self._histories = dict(zip(lines, self._line_energy.split([*lines.values()]), strict=False))
        smooths = layout.recipe.whiten and not layout.recipe.stateless
        self._recent = torch.zeros(layout.positions * smooths, dtype=torch.bfloat16, device=self._device)
        self._basis = torch.zeros(1, dtype=torch.uint8, device="cpu")  # of the next payload
        self._taken: dict[bytes, float] = {}  # by the payload's hash

    @torch.no_grad()
    def compress(self, grads: Mapping[str, Tensor]) -> bytes:
        """Adds the gradients to the momentum and sends its largest coefficients.

        A missing gradient counts as zero. Only directions matter, so gradients need no clipping.
        """
        layout = self.layout
        measured = self._measured(grads)
        claims = {s.name: measured[s.name].claim if s.name in measured else s.size for s in layout.slots}
        per_claim = MAX_SHARE * layout.code.count / sum(claims.values())
        basis = int(self._basis)
        with torch.autocast("cuda" if self._device.type == "cuda" else "cpu", enabled=False):
            found = [
                self._accumulate(slot, measured.get(slot.name), basis, int(per_claim * claims[slot.name]))
                for slot in layout.slots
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
        # By runs: one fp32 norm over a billion numbers loses most of them to rounding.
        norm = torch.linalg.vector_norm(self._momentum, dim=1).square_().sum().sqrt().clamp_min(1e-20)
        steps = LOOK_AHEAD if self.layout.recipe.whiten else UNWHITENED_LOOK_AHEAD
        stride = steps * rate * math.sqrt(self.layout.parameters) / norm
        for slot in self.layout.slots:
            target = out[slot.name].copy_(weights[slot.name])
            if not self.layout.recipe.stateless:
                heading = self._runs(slot).view(-1)[: slot.size].view(slot.lines, slot.width)
                heading = (heading.T if slot.transposed else heading).view(slot.shape)
                target.addcmul_(heading, stride, value=-slot.gain)

    def state_dict(self) -> dict[str, Tensor]:
        return {
            "momentum": self._momentum,
            "recent": self._recent,
            "line_energy": self._line_energy,
            "basis": self._basis,
        }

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

    def _measured(self, grads: Mapping[str, Tensor]) -> dict[str, _Gradient]:
        """The gradients that are not zero. It waits for the device once, however many there are."""
        slots = [slot for slot in self.layout.slots if slot.name in grads]
        talls = [slot.tall(grads[slot.name].to_dense()).to(self._device) for slot in slots]
        energies = [self._energies(tall) for tall in talls]
        sums = [torch.stack([lines.sum(), lines.sqrt().sum()]) for lines, _ in energies]
        measured = {}
        for index, (total, line_norms) in enumerate(torch.stack(sums).tolist() if sums else []):
            slot = slots[index]
            if not total <= ENERGY_RANGE[1]:
                raise NonFiniteGradient(f"the gradient of {slot.name} holds NaN or is too large")
            if total >= ENERGY_RANGE[0]:
                # At RMS 1, the few rows of an embedding that a batch used would outbid everything else.
                active_lines = line_norms**2 / total
                claim = min(slot.lines, ACTIVE_REACH * active_lines) * slot.width
                measured[slot.name] = _Gradient(talls[index], energies[index], math.sqrt(total), claim)
        return measured

    def _energies(self, tall: Tensor) -> tuple[Tensor, Tensor]:
        if tall.is_contiguous():
            lines, columns = self._backend.energies(tall.float())
        else:
            columns, lines = self._backend.energies(tall.T.float().contiguous())
        return lines, columns

    def _smoothed(self, slot: Slot, grad: _Gradient) -> Tensor:
        """The running mean of gradients of norm 1."""
        tall = grad.tall.float() / grad.norm
        if len(self._recent):
            recent = self._recent[slot.start : slot.start + slot.size].view(tall.shape)
            recent.copy_(tall.mul_(1 - RECENT_DECAY).add_(recent, alpha=RECENT_DECAY))
        return tall

    def _accumulate(
        self, slot: Slot, grad: _Gradient | None, basis: int, count: int
    ) -> tuple[Tensor, Tensor]:
        """Adds a gradient to the momentum at RMS 1, and returns that tensor's candidates for the payload."""
        if grad is None:
            tall, lines, columns = self._zeros(0, slot.width), self._zeros(0), self._zeros(slot.width)
        elif not slot.is_matrix:
            tall, lines = grad.tall, self._zeros(slot.lines) + 1
            columns = self._zeros(1) + math.sqrt(slot.size) / grad.norm
        else:
            tall = whiten(self._smoothed(slot, grad)) if self.layout.recipe.whiten else grad.tall
            energies = grad.energies if tall is grad.tall else self._energies(tall)
            lines, columns = balance(*energies, self._histories[slot.name], self.layout.recipe.whiten)
        count = min(count + SPARE_CANDIDATES, slot.end - slot.start)
        positions, values = self._backend.accumulate(
            self._runs(slot), MOMENTUM_DECAY, tall.float(), lines, columns, basis, count
        )
        return positions + slot.start, values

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
