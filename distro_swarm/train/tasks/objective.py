"""What the training loop needs from any kind of task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from ...protocol.errors import FormatError, UserError
from ...store.blobs import BlobSource
from ..data.sampling import Draw, Sampler
from ..data.shards import Items, Sharded, write_shards
from ..data.sources import Progress, Source, no_progress
from ..requirements import private_data_needed
from ..spec import AssetName, Extent, ModelSpec

T = TypeVar("T")


class Objective(ABC):
    """A model with its samples and its loss. A "token" is whatever the loss is summed over."""

    model: nn.Module
    sample_tokens = 1  # the most that one sample holds
    fewest_samples = 1  # in a micro-batch
    is_worth_compiling = False  # its layers are known to compile, and are large enough to gain

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @abstractmethod
    def batch(self, draw: Draw, numbers: range) -> Any:
        """Those samples of a slot."""

    @abstractmethod
    def loss(self, batch: Any) -> tuple[Tensor, int]:
        """The summed loss, and how many tokens it covers (at least one)."""

    @abstractmethod
    def held_out(self, samples: int | None) -> Iterator[Any]:
        """The same batches every time, with at most about `samples` samples."""

    @abstractmethod
    def batches_in(self, source: Source, samples: int | None) -> Iterator[Any]:
        """Every sample in other data, once; or about `samples` of those in its first shard."""

    @abstractmethod
    def export(self, folder: Path) -> None: ...

    def prepare_to_train(self) -> None:
        self.model.train()

    def prepare_to_measure(self) -> None:
        """Called before evaluating and exporting."""
        self.model.eval()

    def quick_samples(self, parameters: int) -> int:
        """How many held-out samples to measure during a run."""
        return 1_024


@dataclass(frozen=True)
class Corpus:
    """A peer's data: the swarm's shards or its private ones. No extent means no training data."""

    blobs: BlobSource
    shards: tuple[bytes, ...]
    extent: Extent | None
    held_out: Items | None
    round_seconds: float


class Samples(Generic[T]):
    """A corpus's training samples, opened as one kind of data."""

    def __init__(self, corpus: Corpus, open_shard: Callable[[Items], T], sample_items: int) -> None:
        self._sampler = corpus.extent and Sampler(
            corpus.blobs,
            corpus.shards,
            corpus.extent,
            open_shard,
            sample_items=sample_items,
            round_seconds=corpus.round_seconds,
        )

    def pick(self, draw: Draw, numbers: range) -> list[tuple[T, int]]:
        if not self._sampler:
            raise private_data_needed()
        return [self._sampler.sample(draw, number) for number in numbers]


def spread(available: int, wanted: int | None, batch: int) -> Iterator[list[int]]:
    """Batches of up to `wanted` indices in all, evenly spaced over those available."""
    count = min(available, wanted or available)
    for start in range(0, count, batch):
        yield [index * available // count for index in range(start, min(start + batch, count))]


@dataclass(frozen=True)
class Encoder:
    """Turns a user's files into (record number, items) pieces."""

    pieces: Callable[[Source, Progress], Iterator[tuple[int, Items]]]
    per_shard: int
    fewest: int  # items needed to train at all

    def blocks(self, source: Source, *, only_first: bool) -> Iterator[Items]:
        """The items, about a shard at a time. No conversation is split."""
        parts, size = [], 0
        for _, items in self.pieces(source, no_progress):
            parts.append(items)
            if (size := size + len(items)) >= self.per_shard:
                yield np.concatenate(parts)
                if only_first:
                    return
                parts, size = [], 0
        if size:
            yield np.concatenate(parts)

    def write(
        self, source: Source, put: Callable[[bytes], bytes], progress: Progress, *, hold_out: bool
    ) -> Sharded:
        sharded = write_shards(self.pieces(source, progress), put, self.per_shard, hold_out=hold_out)
        if sharded is None:
            raise UserError(f"There is nothing to train on in {source}.", "Name data that is not empty.")
        if sharded.extent.items < self.fewest:
            raise UserError(
                f"{source} gives {sharded.extent.items} training tokens, and a sample takes {self.fewest}.",
                "Use more data, or a shorter [model] context.",
            )
        return sharded


@dataclass(frozen=True)
class Draft:
    """A new run's model, before anything is stored."""

    spec: ModelSpec
    model: nn.Module
    assets: dict[AssetName, bytes]
    encoder: Encoder | None
    sample_tokens: int = 1
    pretrained: bool = False


@dataclass(frozen=True)
class Opening:
    """What a peer has for opening a run's model."""

    asset: Callable[[AssetName], bytes]
    corpus: Callable[[Encoder], Corpus]
    parameters: int  # the most that the run's weights can fill

    def check_size(self, parameters: int) -> None:
        """Call it before allocating: a few bytes of manifest could ask for terabytes."""
        if parameters > self.parameters:
            raise FormatError(f"the run's model has {parameters:,} parameters, more than its weights hold")
