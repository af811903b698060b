"""What the training loop needs from any kind of task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from ...protocol.errors import FormatError, UserError
from ..compute.spill import Spill
from ..data.notes import note
from ..data.sampling import Corpus, Draw
from ..data.shards import Items, Sharded, write_shards
from ..data.sources import Progress, Source, no_progress
from ..data.tokenizer import Tokenizer
from ..parameters import fixed, trained
from ..spec import AssetName, ModelSpec
from ..tensorfile import encode_tensors


@dataclass(frozen=True)
class ExportOptions:
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    lora: Literal["adapter", "merged", "both"] | None = None
    base_model: str | None = None
    spill: Spill = field(default_factory=Spill)  # for copies of the weights

    @property
    def dtype(self) -> torch.dtype:
        return {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[self.precision]


def write_tensors(folder: Path, tensors: Mapping[str, Tensor], options: ExportOptions) -> None:
    narrowed = {name: options.dtype for name, one in tensors.items() if one.dtype == torch.float32}
    with (folder / "model.safetensors").open("wb") as file:
        file.writelines(encode_tensors(tensors, narrowed))


class Objective(ABC):
    """A model with its samples and its loss. A "token" is whatever the loss is summed over."""

    model: nn.Module
    encoder: "Encoder | None" = None  # if the swarm can hold its data
    sample_tokens = 1  # the most that one sample holds
    fewest_samples = 1  # in a micro-batch
    is_worth_compiling = False  # its layers are known to compile, and are large enough to gain
    picks: dict[int, Tensor]  # for a receipt, if it can give one; an engine collects and clears them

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

    def batches_of(self, items: Items, samples: int | None) -> Iterator[Any]:
        """As `held_out`, for one source's held-out shard."""
        return iter(())

    def export(self, folder: Path, options: ExportOptions) -> None:
        """With 16 bits it may round the model itself."""
        write_tensors(folder, {**trained(self.model), **fixed(self.model)}, options)

    def card_metadata(self, options: ExportOptions) -> dict[str, str]:
        """For the Hugging Face Hub."""
        return {}

    def prepare_to_train(self) -> None:
        self.model.train()

    def prepare_to_measure(self) -> None:
        """Called before evaluating and exporting."""
        self.model.eval()

    def quick_samples(self, parameters: int) -> int:
        """How many held-out samples to measure during a run."""
        return 1_024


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
    fewest: int  # items needed to train at all: those of one sample
    count: Callable[[Items], tuple[int, int]]  # a shard's samples, and the tokens that their loss covers
    tokenizer: Tokenizer | None = None  # None for pictures
    vocabulary: int = 0

    def first_shard(self, source: Source) -> Items:
        """As held-out data."""
        for block in self.blocks(source, only_first=True):
            if len(block) >= self.per_shard:
                what = f"Sources whose held-out data after {self.per_shard:,} tokens or pictures is left out"
                note(what, source)
            return block[: self.per_shard]
        raise UserError(f"The held-out data in {source} is empty.", "Fill it, or remove [data] held_out.")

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
