"""A peer's private half of the optimizer: gradients in, payloads out."""

import hashlib
import math
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from .backend import backend_for
from .balancing import balance
from .basis import BASES, RUN
from .damping import damp
from .layout import Layout, Slot
from .whitening import whiten

MOMENTUM_DECAY = 0.99
UNWHITENED_DECAY = 0.95  # steep directions soon turn round, so old gradients overshoot
RECENT_DECAY = 0.5  # whitening lifts noise too, so it does better on the last few gradients than on one
SENT_SHARE = 0.7  # of a sent coefficient's size, taken out of the momentum
LOOK_AHEAD = 3.0  # steps
UNWHITENED_LOOK_AHEAD = 0.9  # that momentum points down the steepest walls, so a long stride overshoots
MAX_SHARE = 3  # a tensor gets at most this multiple of its share of a payload
ACTIVE_REACH = 4  # and that share counts at most this multiple of its active lines
SPARE_CANDIDATES = 16  # so that a tensor with a share under one is heard too
ENERGY_RANGE = (1e-30, 1e36)  # sums of squares that fp32 handles; a smaller gradient counts as zero
REMEMBERED_PAYLOADS = 256
ENTRIES_AT_ONCE = RUNS_AT_ONCE = 1 << 18


class NonFiniteGradient(ArithmeticError):
    """A gradient held NaN or infinity, or is too large to square. The momentum is as it was."""


class _Gradient(NamedTuple):
    tall: Tensor
    energies: tuple[Tensor, Tensor]  # of each line and each column
    norm: float
    claim: float  # parameters that count towards its share


class Compressor:
    def __init__(
        self,
        layout: Layout,
        device: torch.device | str,
        *,
        is_lean: bool = False,
        in_host_memory: bool = False,
    ) -> None:
        """A lean one keeps 2 bytes per parameter, not 6: a bf16 momentum, and no recent gradients."""
        self.layout = layout
        self._device = torch.device(device)
        store = torch.device("cpu") if in_host_memory else self._device
        shape = (0 if layout.recipe.stateless else layout.positions // RUN, RUN)
        self._momentum = torch.zeros(shape, dtype=torch.bfloat16 if is_lean else torch.float32, device=store)
        lines = {slot.name: slot.lines for slot in layout.slots if slot.is_matrix}
        self._line_energy = self._zeros(sum(lines.values()))
        self._histories = dict(zip(lines, self._line_energy.split([*lines.values()]), strict=False))
        smooths = layout.recipe.whiten and not (layout.recipe.stateless or is_lean)
        self._recent = torch.zeros(layout.positions * smooths, dtype=torch.bfloat16, device=store)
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
            self._add_patterns(entries, basis, -taken)
            self._taken[digest] = taken
            if len(self._taken) > REMEMBERED_PAYLOADS:
                del self._taken[next(iter(self._taken))]
        return payload

    def put_back(self, payload: bytes) -> None:
        """Returns a recent payload that no round took to the momentum. Other bytes are ignored."""
        if taken := self._taken.pop(hashlib.sha256(payload).digest(), None):
            entries = self._backend.decode(self.layout.code, payload, self._device)
            self._add_patterns(entries, payload[0], taken)

    def _add_patterns(self, entries: Tensor, basis: int, amount: float) -> None:
        momentum = self._momentum
        if momentum.dtype == torch.float32 and momentum.device == entries.device:
            self._backend.add_patterns(momentum, entries, basis, amount)
            return
        for part in entries.split(ENTRIES_AT_ONCE):
            runs, places = (part // (2 * RUN)).unique_consecutive(return_inverse=True)
            runs = runs.to(momentum.device)
            touched = momentum[runs].to(self._device, torch.float32)
            self._backend.add_patterns(touched, places * 2 * RUN + part % (2 * RUN), basis, amount)
            momentum[runs] = touched.to(momentum)

    @torch.no_grad()
    def look_ahead(self, weights: Mapping[str, Tensor], out: Mapping[str, Tensor], rate: float) -> None:
        """Writes to `out` a guess of where the weights are heading. Never use it as the agreed weights."""
        for _ in self.looked_ahead(weights, rate, out):
            pass

    def looked_ahead(
        self, weights: Mapping[str, Tensor], rate: float, out: Mapping[str, Tensor] | None = None
    ) -> Iterator[tuple[str, Tensor]]:
        """The same guess, a tensor at a time."""
        # By runs: one fp32 norm over a billion numbers loses most of them to rounding.
        parts = self._momentum.split(RUNS_AT_ONCE)
        energy = torch.stack([part.float().norm(dim=1).square_().sum() for part in parts]).sum()
        norm = energy.sqrt().clamp_min(1e-20)
        steps = LOOK_AHEAD if self.layout.recipe.whiten else UNWHITENED_LOOK_AHEAD
        stride = steps * rate * math.sqrt(self.layout.parameters) / norm
        for slot in self.layout.slots:
            source = weights[slot.name]
            target = out[slot.name].copy_(source) if out else source.to(self._device, copy=True)
            if not self.layout.recipe.stateless:
                heading = self._runs(slot).view(-1)[: slot.size].view(slot.lines, slot.width)
                heading = (heading.T if slot.transposed else heading).view(slot.shape)
                target.addcmul_(heading.to(target.device), stride.to(target.device), value=-slot.gain)
            yield slot.name, target

    def state_dict(self) -> dict[str, Tensor]:
        return {
            "momentum": self._momentum,
            "recent": self._recent,
            "line_energy": self._line_energy,
            "basis": self._basis,
        }

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        own = self.state_dict()
        if "recent" in state and 0 in (len(state["recent"]), len(self._recent)):
            state = {**state, "recent": self._recent}  # one side is lean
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
        talls = [slot.tall(grads[slot.name].to_dense()) for slot in slots]
        energies = [self._energies(tall.to(self._device)) for tall in talls]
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

    def _evened_out(self, slot: Slot, grad: _Gradient) -> Tensor:
        if self.layout.recipe.whiten:
            return whiten(self._smoothed(slot, grad))
        return damp(self._smoothed(slot, grad), grad.energies[0]) if self.layout.recipe.damp else grad.tall

    def _smoothed(self, slot: Slot, grad: _Gradient) -> Tensor:
        """A copy of the gradient at norm 1, or the running mean of those if one is kept."""
        tall = grad.tall.to(self._device, torch.float32, copy=True).div_(grad.norm)
        if len(self._recent):
            recent = self._recent[slot.start : slot.start + slot.size].view(tall.shape)
            recent.copy_(tall.mul_(1 - RECENT_DECAY).add_(recent.to(self._device), alpha=RECENT_DECAY))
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
            tall = self._evened_out(slot, grad)
            energies = grad.energies if tall is grad.tall else self._energies(tall)
            lines, columns = balance(*energies, self._histories[slot.name], self.layout.recipe.whiten)
        count = min(count + SPARE_CANDIDATES, slot.end - slot.start)
        stored = self._runs(slot)
        runs, tall = stored.to(self._device, torch.float32), tall.to(self._device, torch.float32)
        decay = MOMENTUM_DECAY if self.layout.recipe.whiten else UNWHITENED_DECAY
        positions, values = self._backend.accumulate(runs, decay, tall, lines, columns, basis, count)
        if runs is not stored:
            stored.copy_(runs)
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
