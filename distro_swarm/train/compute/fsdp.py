"""A model split over a peer's ranks by FSDP2.

The shards are a working copy. The agreed weights and the momentum stay whole, in the first rank's host
memory, so the peer applies rounds and makes updates exactly as any other does.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import distribute_tensor

from ...protocol.manifest import Manifest
from ...store.blobs import BlobSource
from ..parameters import Weights, trained
from ..tasks.objective import Objective
from .engine import Engine, blocks_of
from .ranks import Ranks, explaining_lost_ranks


class Shard(Engine):
    """One rank's part. All ranks call each method together."""

    def __init__(self, objective: Objective, ranks: Ranks, dtype: torch.dtype) -> None:
        super().__init__(objective, ranks.device, dtype)
        ranks.use_device()
        self._ranks, model = ranks, objective.model
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter.data = parameter.data.to(dtype)
        self.set_checkpointing(True)
        mesh = init_device_mesh(ranks.device.type, (ranks.count,))
        self._units: list[Any] = [fully_shard(unit, mesh=mesh) for unit in (*blocks_of(model), model)]
        self.parameters = trained(model)

    @torch.no_grad()
    def take(self, name: str, whole: Tensor | None = None) -> None:
        """Only the first rank has the `whole` tensor."""
        parameter: Any = self.parameters[name]
        whole = torch.empty(parameter.shape, dtype=self.dtype, device=self.device) if whole is None else whole
        whole = whole.to(self.device, self.dtype)
        parameter.copy_(distribute_tensor(whole, parameter.device_mesh, parameter.placements))

    def step(self, batches: Sequence[Any], factor: float | None) -> tuple[float, int]:
        (self.objective.prepare_to_measure if factor is None else self.objective.prepare_to_train)()
        own = self._ranks.rank
        # A rank with no batch of its own must still take part in the gathers.
        is_spare = own >= len(batches)
        before = self.picks()
        loss, tokens = self.run([batches[own % len(batches)]], 0.0 if is_spare and factor else factor)
        if is_spare:
            self.objective.picks = before
        for unit in self._units:
            unit.reshard()
        summed, total = self._ranks.sum(*((0, 0) if is_spare else (float(loss), tokens)))
        return summed, int(total)

    def gather_picks(self) -> dict[int, Tensor]:
        gathered: list[Any] = [None] * self._ranks.count
        torch.distributed.all_gather_object(gathered, {at: one.cpu() for at, one in self.picks().items()})
        return {at: one for own in gathered for at, one in own.items()}

    def gather(self) -> dict[str, Tensor]:
        """In the first rank's host memory."""
        gathered = {}
        for name, parameter in self.parameters.items():
            grad: Any = parameter.grad
            if grad is not None:
                whole = grad.full_tensor()
                if self._ranks.rank == 0:
                    gathered[name] = whole.cpu()
        return gathered


class ShardedEngine(Engine):
    """The first rank's view: each call is passed on to the others, and made on its own shard."""

    def __init__(
        self, objective: Objective, ranks: Ranks, dtype: torch.dtype, manifest: Manifest, blobs: BlobSource
    ) -> None:
        super().__init__(objective, ranks.device, dtype)
        self._ranks, self.ranks = ranks, ranks.count
        with explaining_lost_ranks():
            for asset in manifest.assets:
                ranks.tell("asset")
                for chunk in blobs.stream(asset):
                    ranks.tell("chunk", chunk)
            ranks.tell("open", manifest.encode(), dtype)
            self._shard = Shard(objective, ranks, dtype)

    def _together(self, method: str, *arguments: object) -> Any:
        with explaining_lost_ranks():
            self._ranks.tell(method, *arguments)
            return getattr(self._shard, method)(*arguments)

    def set_checkpointing(self, is_on: bool) -> bool:
        return False  # it always does

    @contextmanager
    def holding(self, weights: Weights) -> Iterator[None]:
        for name, whole in weights:
            with explaining_lost_ranks():
                self._ranks.tell("take", name)
                self._shard.take(name, whole)
        yield

    def run(self, batches: Sequence[Any], factor: float | None) -> tuple[Tensor, int]:
        loss, tokens = self._together("step", batches, factor)
        return torch.tensor(loss), tokens

    def gradients(self) -> Mapping[str, Tensor]:
        gathered: dict[str, Tensor] = self._together("gather")
        return gathered

    def picks(self) -> dict[int, Tensor]:
        gathered: dict[int, Tensor] = self._together("gather_picks")
        return gathered

    def drop_gradients(self) -> None:
        self._together("drop_gradients")
