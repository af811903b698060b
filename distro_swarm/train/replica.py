"""One peer's copy of the agreed weights, with its private momentum."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from ..ledger.changes import in_force
from ..ledger.deal import Hand
from ..ledger.standing import last_round
from ..optim import Compressor, Contribution, Layout, Recipe, apply_round, checksum
from ..optim.transfers import host_buffer
from ..protocol.errors import FormatError, UserError
from ..protocol.manifest import Manifest, Rules
from ..protocol.standing import Standing
from ..store.blobs import BlobSource, BlobStore
from .compute.memory_modes import ROOMY, MemoryMode
from .momentum import read_momentum, write_momentum
from .tensorfile import decode_tensors, encode_tensors

PINNED_ELEMENTS = 1 << 22  # PyTorch rounds a pinned block up to a power of two
# Between snapshots. A copy from a GPU is slow and a replay there is quick; on the host, both take as long.
MOST_ROUNDS_ON_GPU, MOST_ROUNDS_ON_HOST = 32, 4
PAYLOAD_SHARE = 1 / 3  # of a snapshot's size, that the payloads since it may take


class LocalUpdate(NamedTuple):
    payload: bytes
    tokens: int
    loss: float


def layout_of(manifest: Manifest, shapes: Mapping[str, tuple[int, ...]]) -> Layout:
    """Raises `FormatError` if these are not the run's weights."""
    try:
        layout = Layout(shapes, Recipe.from_wire(manifest.optimizer), shrinks=manifest.can_change)
    except UserError as error:
        raise FormatError(error.cause) from None
    if (layout.parameters, layout.payload_bytes) != (manifest.parameters, manifest.payload_bytes):
        raise FormatError(
            f"the manifest declares {manifest.parameters:,} parameters and updates of "
            f"{manifest.payload_bytes:,} bytes, but its model has {layout.parameters:,} "
            f"and {layout.payload_bytes:,}"
        )
    return layout


def rate_and_decay(
    recipe: Recipe, standing: Standing, round: int, rounds: int, updates: int
) -> tuple[float, float]:
    recipe = recipe.changed(standing.settings)
    return recipe.rate(round, rounds, updates, standing.schedule), recipe.weight_decay


class Replica:
    """The weights change only through `load_weights`, `apply` and `restore`.

    A second thread may call those while it holds `lock`, which is also held to read the weights for training.
    """

    def __init__(
        self,
        manifest: Manifest,
        blobs: BlobSource,
        parameters: Mapping[str, nn.Parameter],
        device: torch.device,
        mode: MemoryMode = ROOMY,
    ) -> None:
        self.mode, self.lock = mode, threading.Lock()
        self.manifest = manifest
        self.rounds = manifest.rules.rounds  # which the schedule spans; a host can extend a run
        self.device = device
        self.parameters = parameters
        self.weights: dict[str, Tensor] = {name: parameter.data for name, parameter in parameters.items()}
        self._blobs = blobs
        self.layout = layout_of(
            manifest, {name: tuple(weight.shape) for name, weight in self.weights.items()}
        )
        self.standing = Standing()  # with the host's changes
        self.payload_bytes: int | None = None  # of the next update, if it is not whole
        self.hand: Hand | None = None  # of the next update
        self._momentum_path: Path | None = None
        self._momentum_since = 0  # the round of the rollback that last reset it
        self._made_compressor: Compressor | None = None

    @property
    def compressor(self) -> Compressor:
        """Made on first use: exporting and verifying need no momentum."""
        if self._made_compressor is None:
            self._made_compressor = Compressor(
                self.layout,
                self.device,
                is_lean=self.mode.is_lean,
                in_host_memory=self.mode.is_offloaded,
            )
        return self._made_compressor

    @property
    def rules(self) -> Rules:
        return in_force(self.standing, self.manifest.rules)

    def prepare(self, standing: Standing, payload_bytes: int | None, hand: Hand | None) -> None:
        """For the next update."""
        self.standing, self.payload_bytes, self.hand = standing, payload_bytes, hand
        self.rounds = last_round(standing, self.manifest.rules)
        if standing.rolled_back_at != self._momentum_since:
            self._momentum_since = standing.rolled_back_at
            self.compressor.reset()
            if self._momentum_path:  # after a restart, the file may be from since that rollback
                self.load_momentum(self._momentum_path)

    @property
    def _momentum_stamp(self) -> bytes:
        return self.manifest.id + (self._momentum_since.to_bytes(8) if self._momentum_since else b"")

    @property
    def weights_device(self) -> torch.device:
        return self.weights[self.layout.regions[0].name].device

    def load_weights(self, blob: bytes) -> None:
        """After `BlobMissing` or `FormatError` the weights may be half written: load others."""
        decode_tensors(self._blobs.stream(blob), self.weights)

    def save_weights(self, store: BlobStore) -> bytes:
        return store.put(encode_tensors(self.weights))

    def checksum(self) -> bytes:
        return checksum(self.weights)

    def apply(self, round: int, contributions: Sequence[Contribution]) -> None:
        step = rate_and_decay(self.layout.recipe, self.standing, round, self.rounds, len(contributions))
        apply_round(self.layout, self.weights, contributions, *step)

    def held_out_loss(self) -> float | None:
        return None

    def losses_by_source(self, standing: Standing) -> dict[str, float]:
        return {}

    def is_snapshot_due(self, rounds: int, payload_bytes: int) -> bool:
        most = MOST_ROUNDS_ON_HOST if self.weights_device.type == "cpu" else MOST_ROUNDS_ON_GPU
        return rounds >= most or payload_bytes >= PAYLOAD_SHARE * 4 * self.layout.parameters

    def snapshot(self, spare: object = None) -> object:
        """A copy in host memory, written over a `spare` earlier one. A GPU is not waited for."""
        parts, device = self._parts(), self.weights_device
        copies = cast(list[Tensor], spare) or [host_buffer(part.shape, part.dtype, device) for part in parts]
        for copy, part in zip(copies, parts, strict=True):
            copy.copy_(part, non_blocking=part.is_cuda)
        return copies

    def restore(self, snapshot: object) -> None:
        for part, copy in zip(self._parts(), cast(list[Tensor], snapshot), strict=True):
            part.copy_(copy, non_blocking=part.is_cuda)

    def _parts(self) -> list[Tensor]:
        return [
            part
            for weight in self.weights.values()
            for part in (weight.view(-1).split(PINNED_ELEMENTS) if weight.is_contiguous() else [weight])
        ]

    def put_back(self, payload: bytes) -> None:
        self.compressor.put_back(payload)

    def save_momentum(self, path: Path) -> None:
        write_momentum(path, self._momentum_stamp, self.compressor.state_dict())

    def load_momentum(self, path: Path) -> None:
        """A file that is missing, damaged or from another run leaves the momentum as it is."""
        self._momentum_path = path
        if state := read_momentum(path, self._momentum_stamp):
            with suppress(ValueError):
                self.compressor.load_state_dict(state)

    def looked_ahead(self, slot: int, dtype: torch.dtype | None = None) -> Iterator[tuple[str, Tensor]]:
        """A guess of the weights after the round that is still travelling."""
        rate, _ = rate_and_decay(self.layout.recipe, self.standing, slot - 1, self.rounds, 1)
        return self.compressor.looked_ahead(self.weights, rate, dtype=dtype)
