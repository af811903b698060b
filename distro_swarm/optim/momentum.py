"""A peer's momentum, on its device or in host memory, and the look-ahead along it."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from .backend import backend_for
from .basis import SEGMENT
from .groups import Segments, in_groups
from .layout import Layout, Region
from .transfers import Staging, unless_out_of_memory, upload

ENTRIES_AT_ONCE = 1 << 18
CACHED_ELEMENTS = 1 << 19  # of a temporary that should stay in a CPU's cache
CPU_GROUP, LEAST_GPU_GROUP, MOST_GPU_GROUP = 1 << 20, 1 << 24, 1 << 27  # elements

Zeros = Callable[[Sequence[int], torch.dtype], Tensor]  # in host memory


class Momentum:
    """`values` is (segments, SEGMENT), and empty in a stateless recipe."""

    def __init__(
        self,
        layout: Layout,
        device: torch.device,
        dtype: torch.dtype,
        store: torch.device,
        zeros: Zeros | None = None,
    ) -> None:
        self._layout, self._device = layout, device
        segments = 0 if layout.recipe.stateless else layout.positions // SEGMENT
        shape = segments, SEGMENT
        self.values = zeros(shape, dtype) if zeros else torch.zeros(shape, dtype=dtype, device=store)
        self.staging = Staging(device)
        self._owed: deque[tuple[Tensor, int, float]] = deque()

    @property
    def is_away(self) -> bool:
        """In host memory, beside a GPU."""
        return self.values.device != self._device

    @property
    def group_elements(self) -> int:
        """A group's temporaries take about 12 bytes for each."""
        if self._device.type == "cpu":
            return CPU_GROUP
        most = MOST_GPU_GROUP // 4 if self.is_away else MOST_GPU_GROUP
        return min(max(self._layout.parameters // 8, LEAST_GPU_GROUP), most)

    def fetch(self, regions: list[Region]) -> Segments:
        """These regions' segments on the device. After changing them, call `store`."""
        if len(self.values) and not self.is_away:
            return self._own(regions)
        count = regions[0].segments
        copy = torch.zeros(len(regions) * count, SEGMENT, dtype=self.values.dtype, device=self._device)
        segments = Segments(regions, copy, list(range(0, len(copy), count)))
        if len(self.values):
            for target, source in zip(segments.parts(), self._own(regions).parts(), strict=True):
                self.staging.copy(target, source)
        return segments

    def store(self, segments: Segments) -> None:
        """It is whole after `staging.finish`."""
        if len(self.values) and self.is_away:
            for target, source in zip(self._own(segments.regions).parts(), segments.parts(), strict=True):
                self.staging.copy(target, source)

    def _own(self, regions: list[Region]) -> Segments:
        return Segments(regions, self.values, [region.start // SEGMENT for region in regions])

    def add_patterns(self, entries: Tensor, basis: int, amount: float) -> None:
        """What there is no memory for now is left to `settle`."""
        self._owed.extend((part, basis, amount) for part in entries.split(ENTRIES_AT_ONCE))
        with unless_out_of_memory():
            self.settle()

    def settle(self) -> None:
        while self._owed:
            backend_for(self.values.device, self._layout.parameters).add_patterns(self.values, *self._owed[0])
            self._owed.popleft()

    def looked_ahead(
        self, weights: Mapping[str, Tensor], distance: float, dtype: torch.dtype | None
    ) -> Iterator[tuple[str, Tensor]]:
        """Copies of the weights on the device, moved down the momentum by this RMS times their gain."""
        if not len(self.values):
            for region in self._layout.regions:
                yield region.name, self.staging.on_device(weights[region.name], dtype).clone()
            return
        stride = self._stride(distance)
        for regions in in_groups(
            self._layout.regions, self.group_elements, lambda one: weights[one.name].dtype
        ):
            sources = [weights[region.name].contiguous() for region in regions]
            yield from zip(
                (region.name for region in regions), self._moved(regions, sources, stride, dtype), strict=True
            )

    def guesser(
        self, weights: Mapping[str, Tensor], distance: float, dtype: torch.dtype
    ) -> Callable[[str], Tensor]:
        """The same copies, each whenever it is asked for by name."""
        if not len(self.values):
            return lambda name: self.staging.on_device(weights[name], dtype)
        stride, regions = self._stride(distance), {region.name: region for region in self._layout.regions}
        return lambda name: self._moved([regions[name]], [weights[name]], stride, dtype)[0]

    def _stride(self, distance: float) -> Tensor:
        return distance * math.sqrt(self._layout.parameters) / self._norm().clamp_min_(1e-20)

    def _norm(self) -> Tensor:
        # By segments: one fp32 norm over a billion numbers loses most of them to rounding. Only CUDA reads
        # bf16 without making a wide copy.
        parts = [self.values] if self.values.is_cuda else self.values.split(CACHED_ELEMENTS // SEGMENT)
        norms = (torch.linalg.vector_norm(part, dim=1, dtype=torch.float32) for part in parts)
        return torch.stack([norm.square_().sum() for norm in norms]).sum().sqrt_()

    def _moved(
        self, regions: list[Region], sources: Sequence[Tensor], stride: Tensor, dtype: torch.dtype | None
    ) -> list[Tensor]:
        outs = [torch.empty(one.shape, dtype=dtype or one.dtype, device=self._device) for one in sources]
        if self.values.device.type == sources[0].device.type == "cpu":
            for region, source, out in zip(regions, sources, outs, strict=True):
                self._move_on_host(region, source, out, float(stride))
            return outs
        if sources[0].device != self._device:
            sources = [self.staging.copy(out, source) for out, source in zip(outs, sources, strict=True)]
        backend = backend_for(self._device, self._layout.parameters)
        backend.look_ahead(self.fetch(regions), sources, outs, upload(stride, self._device))
        return outs

    def _move_on_host(self, region: Region, source: Tensor, out: Tensor, stride: float) -> None:
        """So that a GPU gets the result, in 16 bits, and not both of its terms."""
        heading = self.values.view(-1)[region.start :][: region.size].view(region.lines, region.width)
        heading = heading.T if region.transposed else heading
        rows = max(1, CACHED_ELEMENTS // heading.shape[1])
        blocks = (one.split(rows) for one in (out.view(heading.shape), source.view(heading.shape), heading))
        for target, weight, direction in zip(*blocks, strict=True):
            if region.transposed:  # PyTorch transposes quickly only within a small, dense block
                direction = direction.T.contiguous().T.contiguous()
            self.staging.copy(target, torch.add(weight, direction, alpha=-stride * region.gain))
