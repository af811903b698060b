"""One peer's copy of the agreed weights, with its private momentum."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
from ..protocol.limits import CHUNK_BYTES
from ..protocol.manifest import Manifest, Rules
from ..protocol.stages import WHOLE, payload_part, stage_files
from ..protocol.standing import Standing
from ..store.blobs import BlobSource, BlobStore
from .compute.memory_modes import ROOMY, MemoryMode
from .compute.spill import Spill
from .momentum import read_momentum, write_momentum
from .stages.compressor import StagedCompressor
from .tensorfile import decode_tensors, encode_tensors

PINNED_ELEMENTS = 1 << 22  # PyTorch rounds a pinned block up to a power of two
# Between snapshots. A copy from a GPU is slow and a replay there is quick; on the host, both take as long.
MOST_ROUNDS_ON_GPU, MOST_ROUNDS_ON_HOST = 32, 4
PAYLOAD_SHARE = 1 / 3  # of a snapshot's size, that the payloads since it may take


class LocalUpdate(NamedTuple):
    payload: bytes
    tokens: int
    loss: float


Shapes = Mapping[str, tuple[int, ...]]


def layout_of(manifest: Manifest, shapes: Shapes, stage: int = WHOLE) -> Layout:
    """Raises `FormatError` if these are not the run's weights, or that stage's."""
    try:
        layout = Layout(shapes, Recipe.from_wire(manifest.optimizer), shrinks=manifest.can_change)
    except UserError as error:
        raise FormatError(error.cause) from None
    declared = manifest.stages[stage - 1] if stage else manifest
    if (layout.parameters, layout.payload_bytes) != (declared.parameters, declared.payload_bytes):
        raise FormatError(
            f"the manifest declares {declared.parameters:,} parameters and updates of "
            f"{declared.payload_bytes:,} bytes, but its model has {layout.parameters:,} "
            f"and {layout.payload_bytes:,}"
        )
    return layout


def held_stages(manifest: Manifest, stage: int) -> list[int]:
    """The files in such a peer's weights. A run with no stages has one, for the whole model."""
    return [stage] if stage or not manifest.stages else list(range(1, len(manifest.stages) + 1))


def weight_files(
    manifest: Manifest, stage: int, chunks: Iterable[bytes]
) -> Iterator[tuple[int, Iterator[bytes]]]:
    numbers = held_stages(manifest, stage)
    stages = [manifest.stages[number - 1] for number in numbers if number]
    return zip(numbers, stage_files(iter(chunks), stages), strict=True)


def file_unit(manifest: Manifest) -> int:
    return CHUNK_BYTES if manifest.stages else 1


def shares_in(stage: int, contributions: Sequence[Contribution]) -> Sequence[Contribution]:
    if not stage:
        return contributions
    parts = (one._replace(payload=payload_part(one.payload, stage)) for one in contributions)
    return [one for one in parts if one.payload]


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
        *,
        stage: int = WHOLE,
        names_by_stage: Mapping[int, Iterable[str]] | None = None,
        spill: Spill | None = None,
    ) -> None:
        """In a run with stages, `names_by_stage` has the parameters of each one that it holds."""
        self.stage, self.spill = stage, spill
        self.mode, self.lock = mode, threading.Lock()
        self.manifest = manifest
        self.rounds = manifest.rules.rounds  # which the schedule spans; a host can extend a run
        self.device = device
        self.parameters = parameters
        self.weights: dict[str, Tensor] = {name: parameter.data for name, parameter in parameters.items()}
        self._blobs = blobs
        self._names = {
            number: list(names) for number, names in (names_by_stage or {WHOLE: self.weights}).items()
        }
        shapes = {name: tuple(weight.shape) for name, weight in self.weights.items()}
        self._layouts = {
            number: layout_of(manifest, {name: shapes[name] for name in names}, number)
            for number, names in self._names.items()
        }
        self.layout = self._layouts.get(stage) or Layout(shapes, Recipe.from_wire(manifest.optimizer))
        self.standing = Standing()  # with the host's changes
        self.payload_bytes: int | None = None  # of the next update, if it is not whole
        self.hand: Hand | None = None  # of the next update
        self.basis: int | None = None  # likewise
        self._momentum_path: Path | None = None
        self._momentum_since = 0  # the round of the rollback that last reset it
        self._made_compressor: Compressor | StagedCompressor | None = None

    @property
    def compressor(self) -> Compressor | StagedCompressor:
        """Made on first use: exporting and verifying need no momentum."""
        if self._made_compressor is None:
            mode, zeros = self.mode, self.spill.zeros if self.spill else None
            made = {
                stage: Compressor(
                    layout, self.device, is_lean=mode.is_lean, in_host_memory=mode.is_offloaded, zeros=zeros
                )
                for stage, layout in self._layouts.items()
            }
            self._made_compressor = made.get(WHOLE) or StagedCompressor(self.manifest, made)
        return self._made_compressor

    @property
    def rules(self) -> Rules:
        return in_force(self.standing, self.manifest.rules)

    def prepare(
        self, standing: Standing, payload_bytes: int | None, hand: Hand | None, basis: int | None = None
    ) -> None:
        """For the next update."""
        self.standing, self.payload_bytes, self.hand, self.basis = standing, payload_bytes, hand, basis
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
        for stage, file in weight_files(self.manifest, self.stage, self._blobs.stream(blob)):
            decode_tensors(file, self._weights_in(stage))

    def _weights_in(self, stage: int) -> dict[str, Tensor]:
        return {name: self.weights[name] for name in self._names[stage]}

    def encoded_weights(self) -> Iterator[bytes]:
        for stage in self._names:
            yield from encode_tensors(self._weights_in(stage), unit=file_unit(self.manifest))

    def save_weights(self, store: BlobStore) -> bytes:
        return store.put(self.encoded_weights())

    def checksum(self) -> bytes:
        return checksum(self.weights)

    def stage_checksums(self) -> tuple[bytes, ...]:
        return tuple(checksum(self._weights_in(stage)) for stage in self._names if stage != self.stage)

    def apply(self, round: int, contributions: Sequence[Contribution]) -> None:
        for stage, layout in self._layouts.items():
            shares = shares_in(stage, contributions)
            step = rate_and_decay(layout.recipe, self.standing, round, self.rounds, len(shares))
            apply_round(layout, self.weights, shares, *step)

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
        if state := read_momentum(path, self._momentum_stamp, self.spill):
            with suppress(ValueError):
                self.compressor.load_state_dict(state)

    def looked_ahead(self, slot: int, dtype: torch.dtype | None = None) -> Iterator[tuple[str, Tensor]]:
        """A guess of the weights after the round that is still travelling."""
        return self.compressor.looked_ahead(self.weights, self._rate_before(slot), dtype=dtype)

    def _rate_before(self, slot: int) -> float:
        return rate_and_decay(self.layout.recipe, self.standing, slot - 1, self.rounds, 1)[0]
