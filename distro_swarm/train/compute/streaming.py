"""Runs a model whose weights stay in host memory, and visit the device a layer at a time.

A *unit* is a layer, or any other module that has parameters of its own. Its weights are fetched when its
forward pass begins, and again when the backward pass needs them. Each gradient leaves for the host as soon as
it is whole. On a GPU the copies run on a stream of their own, one unit ahead of the compute.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ...optim.transfers import Staging
from ..parameters import lent
from ..tasks.objective import Objective
from .engine import Engine
from .spill import Spill

UNITS_HELD = 4  # the one in use, one on each side, and one's gradients

Source = Callable[[str], Tensor]  # a trained parameter's weights by name, on the device and in its type


class _Saved(NamedTuple):
    """What autograd keeps in place of a view of some weights."""

    unit: int
    name: str
    size: torch.Size
    stride: tuple[int, ...]
    offset: int


def _units(
    module: nn.Module, layers: Mapping[nn.Module, object]
) -> Iterator[tuple[nn.Module, list[nn.Parameter]]]:
    if parameters := list(module.parameters(recurse=module in layers)):
        yield module, parameters
    for child in () if module in layers else module.children():
        yield from _units(child, layers)


class StreamedEngine(Engine):
    def __init__(
        self,
        objective: Objective,
        device: torch.device,
        dtype: torch.dtype,
        on_peak: Callable[[], None],
        spill: Spill,
    ) -> None:
        super().__init__(objective, device, dtype, on_peak)
        model, self._spill, self._staging = objective.model, spill, Staging(device)
        names = {parameter: name for name, parameter in model.named_parameters()}
        self._host = {name: parameter.data for parameter, name in names.items()}
        self._units: list[dict[str, nn.Parameter]] = []
        for module, parameters in _units(model, self._forwards):
            module.forward = partial(self._forward, len(self._units), module.forward)
            if module in self._forwards:
                self._forwards[module] = module.forward
            self._units.append({names[parameter]: parameter for parameter in parameters})
        largest = max(sum(one.numel() for one in unit.values()) for unit in self._units)
        self.resident_bytes = UNITS_HELD * dtype.itemsize * largest
        self._source: Source = self.agreed
        self._fetched: dict[int, dict[str, Tensor]] = {}
        self._places: WeakKeyDictionary[torch.UntypedStorage, tuple[int, str]] = WeakKeyDictionary()
        self._direction, self._visited = 1, -1
        self._sums: dict[str, Tensor] = {}
        self._summed: set[str] = set()
        self._leaving: deque[tuple[str, Tensor, int]] = deque()  # gradients, with the visit that made each
        self._copies = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._visits, self._marks = 0, deque[torch.cuda.Event](maxlen=2)
        if device.type != "cpu":
            self._empty_the_model()
        for name, parameter in self.parameters.items():
            parameter.register_post_accumulate_grad_hook(partial(self._take_gradient, name))

    def _empty_the_model(self) -> None:
        """A parameter that is used outside its unit then gives NaN, and not a wrong gradient."""
        nothing = torch.full((), torch.nan, dtype=self.dtype, device=self.device)
        for parameter in self.objective.model.parameters():
            parameter.data = nothing.expand(parameter.shape)
        self.objective.model.to(self.device)

    def agreed(self, name: str) -> Tensor:
        return self._staging.on_device(self._host[name], self.dtype)

    @contextmanager
    def streaming(self, source: Source) -> Iterator[None]:
        """In place of `holding`."""
        self._source, self._fetched, self._visited = source, {}, -1
        try:
            yield
        finally:
            self._source, self._fetched, self._visited = self.agreed, {}, -1

    def _beside(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self._copies) if self._copies else nullcontext()

    def _fetch(self, unit: int) -> None:
        if unit not in self._fetched and 0 <= unit < len(self._units):
            with self._beside():
                self._fetched[unit] = {
                    name: (self._source if name in self.parameters else self.agreed)(name)
                    for name in self._units[unit]
                }

    def _visit(self, unit: int) -> dict[str, Tensor]:
        if unit != self._visited:
            self._visited, self._visits = unit, self._visits + 1
            self._fetched = {at: weights for at, weights in self._fetched.items() if at == unit}
            self._fetch(unit)
            for name, weight in self._fetched[unit].items():
                self._places[weight.untyped_storage()] = unit, name
            if self._copies:
                self._overlap(self._copies, unit)
        return self._fetched[unit]

    def _overlap(self, copies: torch.cuda.Stream, unit: int) -> None:
        """While the GPU computes the unit before, sends older gradients home and fetches the next."""
        compute = torch.cuda.current_stream(self.device)
        compute.wait_stream(copies)
        for weight in self._fetched[unit].values():
            weight.record_stream(compute)
        self._marks.append(mark := torch.cuda.Event())
        mark.record(compute)
        if len(self._marks) == 2:
            self._marks[0].synchronize()  # or the host would run ahead, and fill the card with layers
        self._send_home(self._visits - 2)
        self._fetch(unit + self._direction)

    def _forward(self, unit: int, forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        with lent(self._units[unit], self._visit(unit).items()):
            return forward(*arguments, **options)

    def _is_weight(self, storage: torch.UntypedStorage) -> bool:
        return storage in self._places

    def _pack(self, tensor: Tensor) -> Tensor | _Saved:
        if place := tensor.layout == torch.strided and self._places.get(tensor.untyped_storage()):
            return _Saved(*place, tensor.size(), tensor.stride(), int(tensor.storage_offset()))
        return tensor.detach()

    def _unpack(self, saved: Tensor | _Saved) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        return self._visit(saved.unit)[saved.name].as_strided(saved.size, saved.stride, saved.offset)

    def run(self, batches: Sequence[Any], factor: float | None) -> tuple[Tensor, int]:
        self._direction = 1
        with torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack):
            return super().run(batches, factor)

    def _backward(self, loss: Tensor) -> None:
        self._direction = -1
        super()._backward(loss)

    def _take_gradient(self, name: str, parameter: Tensor) -> None:
        assert parameter.grad is not None
        self._leaving.append((name, parameter.grad.to_dense(), self._visits))
        parameter.grad = None
        if not self._copies:
            self._send_home(self._visits)

    def _send_home(self, made_by: int) -> None:
        """The gradients of visits up to that one, which the device has finished."""
        while self._leaving and self._leaving[0][2] <= made_by:
            name, gradient, _ = self._leaving.popleft()
            if name not in self._sums:
                self._sums[name] = self._spill.zeros(gradient.shape, torch.bfloat16)
            total = self._sums[name]
            if not gradient.is_cpu:
                with self._beside():
                    gradient = self._staging.copy(torch.empty_like(total), gradient.contiguous())
                    self._staging.finish()
            (total.add_ if name in self._summed else total.copy_)(gradient)
            self._summed.add(name)

    def gradients(self) -> Mapping[str, Tensor]:
        if self._copies:
            torch.cuda.synchronize(self.device)
        self._send_home(self._visits)
        return {name: self._sums[name] for name in self.parameters if name in self._summed}

    def drop_gradients(self) -> None:
        self._leaving.clear()
        self._summed.clear()
        super().drop_gradients()
