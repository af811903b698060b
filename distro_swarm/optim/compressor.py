"""A peer's private half of the optimizer: gradients in, payloads out."""

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .backend import CPU, backend_for
from .balancing import balance
from .basis import BASES, SEGMENT
from .coding import Code
from .contribution import NonFiniteGradient
from .damping import damp
from .groups import Segments, in_groups
from .interface import Backend
from .layout import Layout, Region
from .momentum import Momentum, Zeros
from .tails import Tails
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


class _Gradient(NamedTuple):
    tensor: Tensor  # contiguous
    line_energy: Tensor
    column_energy: Tensor
    claim: float  # parameters that count towards its share


class Compressor:
    def __init__(
        self,
        layout: Layout,
        device: torch.device | str,
        *,
        is_lean: bool = False,
        in_host_memory: bool = False,
        zeros: Zeros | None = None,
    ) -> None:
        """A lean one keeps 2 bytes per parameter, not 6: a bf16 momentum, and no recent gradients."""
        self.layout = layout
        lines = {region.name: region.lines for region in layout.regions if region.is_matrix}
        self._line_energy = torch.zeros(sum(lines.values()), dtype=torch.float32, device=device)
        self._histories = dict(zip(lines, self._line_energy.split([*lines.values()]), strict=False))
        self._device = self._line_energy.device  # with its index
        store = CPU if in_host_memory else self._device
        self._momentum = Momentum(
            layout, self._device, torch.bfloat16 if is_lean else torch.float32, store, zeros
        )
        self._recent = torch.zeros(0, dtype=torch.bfloat16, device=store)
        self._basis = torch.zeros(1, dtype=torch.uint8, device="cpu")  # of the next payload
        self._taken: dict[bytes, float] = {}  # by the payload's hash
        self._added: set[str] = set()  # the parameters that a call took in before it failed
        self.rearrange(is_lean=is_lean, in_host_memory=in_host_memory)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An optimizer that version 0.1 pickled whole has its momentum as a bare tensor."""
        vars(self).update({"_added": set()} | state)
        if isinstance(values := state["_momentum"], Tensor):
            self._device = self._line_energy.device
            self._momentum = Momentum(self.layout, self._device, values.dtype, values.device)
            self._momentum.values = values

    def rearrange(self, *, is_lean: bool, in_host_memory: bool) -> None:
        """Changes how the state is kept. If that runs out of memory, call it again with less."""
        layout, momentum = self.layout, self._momentum
        store, dtype = CPU if in_host_memory else self._device, torch.bfloat16 if is_lean else torch.float32
        recent = layout.positions * (layout.recipe.whiten and not (layout.recipe.stateless or is_lean))
        self._recent = self._recent[:recent].to(store, copy=len(self._recent) > recent)
        if (momentum.values.device, momentum.values.dtype) != (store, dtype):
            momentum.values = momentum.values.cpu()  # the device may have no room for both
            momentum.values = momentum.values.to(dtype).to(store)
        if len(self._recent) < recent:
            self._recent = torch.zeros(recent, dtype=torch.bfloat16, device=store)

    @torch.no_grad()
    def compress(
        self, grads: Mapping[str, Tensor], size: int | None = None, basis: int | None = None
    ) -> bytes:
        """Adds the gradients to the momentum and sends its largest coefficients.

        A missing gradient counts as zero. Only directions matter, so gradients need no clipping. After
        running out of memory, call it again: no parameter then takes its gradient in twice.
        A layout that shrinks can give a payload of a smaller `size`. The `basis` should change every time.
        """
        layout, momentum, basis = self.layout, self._momentum, int(self._basis) if basis is None else basis
        momentum.settle()
        code, tails = layout.code_of(size), Tails(layout, basis)
        with torch.autocast("cuda" if self._device.type == "cuda" else "cpu", enabled=False):
            try:
                found = self._accumulate(self._measured(grads), basis, tails, code.count)
            finally:
                momentum.staging.finish()
        entries, sizes = self._strongest_that_fit(code, *map(torch.cat, zip(*found, strict=True)))
        payload = code.encode(basis, entries)
        digest = hashlib.sha256(payload).digest()
        if len(entries) and not layout.recipe.stateless:
            self._taken[digest] = SENT_SHARE * tails.true_mean(sizes) / SEGMENT
            momentum.add_patterns(entries, basis, -self._taken[digest])
            if len(self._taken) > REMEMBERED_PAYLOADS:
                del self._taken[next(iter(self._taken))]
        self._basis.fill_(digest[0] % BASES)  # so peers and rounds differ, with no random generator
        self._added.clear()
        return payload

    def put_back(self, payload: bytes) -> None:
        """Returns a recent payload that no round took to the momentum. Other bytes are ignored."""
        taken = self._taken.pop(hashlib.sha256(payload).digest(), None)
        if taken and (entries := self.layout.entries_of(payload)) is not None:
            self._momentum.add_patterns(entries, payload[0], taken)

    @torch.no_grad()
    def look_ahead(self, weights: Mapping[str, Tensor], out: Mapping[str, Tensor], rate: float) -> None:
        """Writes to `out` a guess of where the weights are heading. Never use it as the agreed weights."""
        for _ in self.looked_ahead(weights, rate, out):
            pass

    @torch.no_grad()
    def looked_ahead(
        self,
        weights: Mapping[str, Tensor],
        rate: float,
        out: Mapping[str, Tensor] | None = None,
        dtype: torch.dtype | None = None,
    ) -> Iterator[tuple[str, Tensor]]:
        """The same guess, a tensor at a time: in `out`, or else on the device, and in `dtype` if given."""
        for name, guess in self._momentum.looked_ahead(weights, self._steps_ahead * rate, dtype):
            yield name, out[name].copy_(guess) if out else guess

    def guesser(
        self, weights: Mapping[str, Tensor], rate: float, dtype: torch.dtype
    ) -> Callable[[str], Tensor]:
        """The same guess again, for any one tensor by its name."""
        return torch.no_grad()(self._momentum.guesser(weights, self._steps_ahead * rate, dtype))

    @property
    def _steps_ahead(self) -> float:
        return LOOK_AHEAD if self.layout.recipe.whiten else UNWHITENED_LOOK_AHEAD

    def state_dict(self) -> dict[str, Tensor]:
        return {
            "momentum": self._momentum.values,
            "recent": self._recent,
            "line_energy": self._line_energy,
            "basis": self._basis,
        }

    def reset(self) -> None:
        """Forgets every gradient."""
        self.load_state_dict(
            {name: one.new_zeros(()).expand_as(one) for name, one in self.state_dict().items()}
        )

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        own = self.state_dict()
        if "recent" in state and 0 in (len(state["recent"]), len(self._recent)):
            state = {**state, "recent": self._recent}  # one side is lean
        if {name: t.shape for name, t in state.items()} != {name: t.shape for name, t in own.items()}:
            raise ValueError("the optimizer state is of another model or recipe")
        self._momentum.settle()
        for name, tensor in own.items():
            tensor.copy_(state[name])
        self._taken.clear()
        self._added.clear()

    @property
    def _backend(self) -> Backend:
        return backend_for(self._device, self.layout.parameters)

    def _talls(self, regions: Sequence[Region], tensors: Sequence[Tensor]) -> list[Tensor]:
        on_device = map(self._momentum.staging.on_device, tensors)
        return [region.tall(tensor) for region, tensor in zip(regions, on_device, strict=True)]

    def _measured(self, grads: Mapping[str, Tensor]) -> dict[str, _Gradient]:
        """The gradients that are not zero. It waits for the device once, however many there are."""
        regions = [region for region in self.layout.regions if region.name in grads]
        dense = {region.name: grads[region.name].to_dense().contiguous() for region in regions}
        energies: list[tuple[Region, Tensor, Tensor]] = []
        sums = []
        for group in in_groups(
            regions, self._momentum.group_elements, lambda region: dense[region.name].dtype
        ):
            lines, columns = self._backend.energies(
                self._talls(group, [dense[region.name] for region in group])
            )
            energies += zip(group, lines, columns, strict=True)
            sums.append(torch.stack([lines.sum(1), lines.sqrt().sum(1)], 1))
        measured = {}
        totals = torch.cat(sums).tolist() if sums else []
        for (region, lines, columns), (total, line_norms) in zip(energies, totals, strict=True):
            if not total <= ENERGY_RANGE[1]:
                raise NonFiniteGradient(f"the gradient of {region.name} holds NaN or is too large")
            if total >= ENERGY_RANGE[0]:
                # At RMS 1, the few rows of an embedding that a batch used would outbid everything else.
                claim = min(region.lines, ACTIVE_REACH * line_norms**2 / total) * region.width
                measured[region.name] = _Gradient(dense[region.name], lines, columns, claim)
        return measured

    def _accumulate(
        self, measured: dict[str, _Gradient], basis: int, tails: Tails, wanted: int
    ) -> list[tuple[Tensor, Tensor]]:
        """Adds the gradients to the momentum, and returns the candidates for the payload."""
        layout, momentum, found = self.layout, self._momentum, []
        claims = {s.name: measured[s.name].claim if s.name in measured else s.size for s in layout.regions}
        per_claim = MAX_SHARE * wanted / sum(claims.values())
        fresh = {name: grad for name, grad in measured.items() if name not in self._added}

        def kind(region: Region) -> object:
            return fresh[region.name].tensor.dtype if region.name in fresh else region.name in self._added

        for group in in_groups(layout.regions, momentum.group_elements, kind):
            segments, (whole, rest) = momentum.fetch(group), divmod(group[0].size, SEGMENT)
            peaks = self._add(
                segments, [fresh[region.name] for region in group if region.name in fresh], basis
            )
            if whole:
                counts = [int(per_claim * claims[region.name]) + SPARE_CANDIDATES for region in group]
                counts = [min(count, whole * SEGMENT) for count in counts]
                found.append(self._backend.candidates(segments, peaks[:, :whole], basis, counts))
            if rest:
                found.append(tails.candidates(segments))
        return found

    def _add(self, segments: Segments, grads: list[_Gradient], basis: int) -> Tensor:
        """Adds a group's gradients at RMS 1. The state changes only once nothing more needs memory."""
        regions, recipe = segments.regions, self.layout.recipe
        changes: list[tuple[list[Tensor], Tensor]] = []
        if grads:
            talls, lines, columns = self._scaled(regions, grads, changes)
        else:
            talls = [
                torch.zeros(regions[0].lines, regions[0].width, dtype=torch.float32, device=self._device)
            ]
            talls *= len(regions)
            lines, columns = (talls[0].new_zeros(len(regions), side) for side in talls[0].shape)
        decay = MOMENTUM_DECAY if recipe.whiten else UNWHITENED_DECAY
        is_repeat = regions[0].name in self._added
        peaks = self._backend.accumulate(segments, 1.0 if is_repeat else decay, talls, lines, columns, basis)
        self._momentum.store(segments)
        for targets, stack in changes:
            if targets[0].device == stack.device:
                torch._foreach_copy_(targets, stack.unbind())
            else:
                for target, source in zip(targets, stack, strict=True):
                    self._momentum.staging.copy(target, source)
        if not recipe.stateless:
            self._added.update(region.name for region in regions)
        return peaks

    def _scaled(
        self, regions: list[Region], grads: list[_Gradient], changes: list[tuple[list[Tensor], Tensor]]
    ) -> tuple[Sequence[Tensor], Tensor, Tensor]:
        """Matrices, and the factors of their lines and columns. Lists the state's `changes`, unmade."""
        recipe = self.layout.recipe
        talls: Sequence[Tensor] = self._talls(regions, [grad.tensor for grad in grads])
        line_energy = torch.stack([grad.line_energy for grad in grads])
        column_energy = torch.stack([grad.column_energy for grad in grads])
        if not regions[0].is_matrix:
            return talls, torch.ones_like(line_energy), column_energy.rsqrt() * math.sqrt(regions[0].size)
        if recipe.whiten:
            talls = whiten(self._smoothed(regions, talls, line_energy, changes)).unbind()
        elif recipe.damp:
            talls = damp(self._smoothed(regions, talls, line_energy, changes), line_energy).unbind()
        if recipe.whiten or recipe.damp:
            line_energy, column_energy = self._backend.energies(talls)
        histories = [self._histories[region.name] for region in regions]
        lines, columns, latest = balance(line_energy, column_energy, torch.stack(histories), recipe.whiten)
        changes.append((histories, latest))
        return talls, lines, columns

    def _smoothed(
        self,
        regions: list[Region],
        talls: Sequence[Tensor],
        line_energy: Tensor,
        changes: list[tuple[list[Tensor], Tensor]],
    ) -> Tensor:
        """A stack of the gradients at norm 1, or of the running means of those if they are kept."""
        stack = torch.stack(list(talls)).float().div_(line_energy.sum(1).sqrt_().view(-1, 1, 1))
        if len(self._recent):
            recents = [self._recent[region.start : region.start + region.size] for region in regions]
            means = torch.stack(list(map(self._momentum.staging.on_device, recents)))
            flat = stack.view(means.shape).mul_(1 - RECENT_DECAY).add_(means, alpha=RECENT_DECAY)
            changes.append((recents, means.copy_(flat)))
        return stack

    def _strongest_that_fit(self, code: Code, entries: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
        """Sorted. The coded length depends on the gaps, so it is known only after a first choice."""
        entries, sizes = self._backend.strongest(entries, sizes, min(code.count, int(sizes.count_nonzero())))
        if surplus := code.surplus(entries):
            return self._backend.strongest(entries, sizes, max(len(entries) - surplus, 1))
        return entries, sizes
