"""DisTrO as a `torch.optim.Optimizer`, alone or over a `torch.distributed` process group."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, overload

import torch
import torch.distributed as dist
from msgspec.structs import replace
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..protocol.errors import UserError
from .apply import apply_round
from .compressor import Compressor
from .contribution import Contribution, NonFiniteGradient
from .layout import Layout
from .recipe import Recipe


class DisTrO(torch.optim.Optimizer):
    """Each step compresses the gradients into a payload, then applies it.

    With a `process_group`, every rank builds the optimizer and steps together. The first rank's weights
    are copied to the others; from then on only payloads travel, and the weights stay identical. Do not
    wrap the model in `DistributedDataParallel`, which would all-reduce the gradients as well.

    Take gradients inside `looking_ahead`, or in `step`'s closure, to train as well as a swarm does.
    `damp` is for fine-tuning, together with `whiten=False`.

    Every argument but `process_group` can be set per parameter group, and schedulers may change `lr`.
    `payload_bytes` is the size of this rank's last update.
    """

    _is_ahead = False

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        compression: float = 857,
        whiten: bool = True,
        process_group: "dist.ProcessGroup | None" = None,
        *,
        weight_decay: float = 0.0,
        stateless: bool = False,
        damp: bool = False,
    ) -> None:
        self.process_group = process_group
        self.payload_bytes = 0
        self._compressors: list[Compressor] = []
        settings = {"compression": compression, "whiten": whiten, "stateless": stateless, "damp": damp}
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, **settings})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            self._compressors.append(_compressor_for(param_group))
        except UserError:
            self.param_groups.pop()
            raise
        if self.process_group is not None:
            first_rank = dist.get_global_rank(self.process_group, 0)
            for parameter in param_group["params"]:
                dist.broadcast(parameter.data, first_rank, self.process_group)

    @contextmanager
    def looking_ahead(self) -> Iterator[None]:
        """Lends the parameters a guess of where they are heading, for the forward and backward passes.

        It takes a second copy of the weights meanwhile. Their own values are untouched.
        """
        own: dict[Tensor, Tensor] = {}
        try:
            for group, compressor in zip(self.param_groups, self._compressors, strict=True):
                named = _named(group)
                for name, guess in compressor.looked_ahead(named, float(group["lr"])):
                    own[named[name]], named[name].data = named[name].data, guess
            self._is_ahead = True
            yield
        finally:
            self._is_ahead = False
            for parameter, data in own.items():
                parameter.data = data

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Alone, a gradient with NaN raises `NonFiniteGradient`. In a process group that rank abstains."""
        if self._is_ahead:
            raise UserError("A step inside looking_ahead() would be lost.", "Call step() after that block.")
        loss = None
        if closure:
            with self.looking_ahead(), torch.enable_grad():
                loss = closure()
        payloads = [self._compress(*pair) for pair in zip(self.param_groups, self._compressors, strict=True)]
        self.payload_bytes = sum(map(len, payloads))
        for group, compressor, payload in zip(self.param_groups, self._compressors, payloads, strict=True):
            weights = _named(group)
            contributions = [
                Contribution(each, 1, 0) for each in self._gather(payload, group["params"][0].device)
            ]
            apply_round(compressor.layout, weights, contributions, float(group["lr"]))
        return loss

    def state_dict(self) -> dict[str, Any]:
        """The momentum is private: in a process group, save one per rank."""
        return super().state_dict() | {"compressors": [each.state_dict() for each in self._compressors]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if "compressors" not in state_dict:
            raise UserError("This state is not from a DisTrO optimizer.", "Load only the model's weights.")
        super().load_state_dict(state_dict)
        self._compressors = [_compressor_for(group) for group in self.param_groups]
        for compressor, state in zip(self._compressors, state_dict["compressors"], strict=True):
            compressor.load_state_dict(state)

    def __getstate__(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("process_group", "payload_bytes", "_compressors")}
        return super().__getstate__() | own

    def _compress(self, group: dict[str, Any], compressor: Compressor) -> bytes:
        try:
            return compressor.compress(
                {name: p.grad for name, p in _named(group).items() if p.grad is not None}
            )
        except NonFiniteGradient:
            if self.process_group is None:
                raise
            return bytes(compressor.layout.payload_bytes)  # raising would leave the other ranks waiting

    def _gather(self, payload: bytes, device: torch.device) -> list[bytes]:
        if self.process_group is None:
            return [payload]
        own = torch.frombuffer(bytearray(payload), dtype=torch.uint8).to(device)
        everyone = [torch.empty_like(own) for _ in range(dist.get_world_size(self.process_group))]
        dist.all_gather(everyone, own, self.process_group)
        return [each.cpu().numpy().tobytes() for each in everyone]


def _named(group: dict[str, Any]) -> dict[str, Tensor]:
    return {f"parameter {index}": parameter for index, parameter in enumerate(group["params"])}


def _compressor_for(group: dict[str, Any]) -> Compressor:
    """Covers the parameters that require a gradient now."""
    trained = {name: p for name, p in _named(group).items() if p.requires_grad}
    if len({p.device for p in trained.values()}) > 1:
        raise UserError("A parameter group spans several devices.", "Make one group for each device.")
    if any(p.is_complex() for p in trained.values()):
        raise UserError("DisTrO cannot train complex parameters.", "Store them as pairs of real numbers.")
    settings = {name: group[name] for name in ("compression", "weight_decay", "whiten", "stateless")}
    recipe = Recipe.pretraining(lr=float(group["lr"]) or None, **settings)  # a warm-up may start at 0
    # Release 0.1's groups lack `damp`, and go on under its rule.
    recipe = replace(recipe, damp=group["damp"]) if "damp" in group else replace(recipe, follows_swarm=False)
    layout = Layout({name: tuple(p.shape) for name, p in trained.items()}, recipe, stretch=True)
    return Compressor(layout, next(iter(trained.values())).device)
