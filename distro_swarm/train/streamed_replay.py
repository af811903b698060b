"""Applies rounds to a checkpoint as it streams from disk to disk, needing no model and little memory.

Each part of the weights takes all the rounds before the next part is read, so a pass reads and writes the
weights once, however many rounds it has.
"""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import cast

import torch

from ..optim import Contribution, Layout
from ..optim.apply import step_of
from ..optim.layout import Region
from ..protocol.manifest import Manifest
from ..protocol.stages import WHOLE
from ..protocol.standing import Standing
from .replica import file_unit, layout_of, rate_and_decay, shares_in, weight_files
from .tensorfile import encode_header, encode_values, open_weights

PART_ELEMENTS = 1 << 23

Round = tuple[int, int, Sequence[Contribution], Standing]  # the numbers are its own and the run's last


def mapped(path: Path, size: int) -> bytes:
    """A file that the system may drop from memory and read again. Unlike `mmap`, it keeps no file open."""
    return cast(bytes, torch.from_file(str(path), shared=False, size=size, dtype=torch.uint8).numpy().data)


def replayed(
    manifest: Manifest, checkpoint: Iterable[bytes], rounds: Iterable[Round], stage: int = WHOLE
) -> Iterator[bytes]:
    """The checkpoint after those rounds, in pieces. Raises `FormatError` if this one does not fit the run."""
    rounds = list(rounds)
    for number, file in weight_files(manifest, stage, checkpoint):
        yield from _replayed_file(manifest, file, rounds, number)


def _replayed_file(
    manifest: Manifest, file: Iterable[bytes], rounds: Iterable[Round], stage: int
) -> Iterator[bytes]:
    shapes, read = open_weights(file)
    layout, steps = layout_of(manifest, shapes, stage), []
    for number, length, contributions, standing in rounds:
        shares = shares_in(stage, contributions)
        steps.append(
            step_of(layout, shares, *rate_and_decay(layout.recipe, standing, number, length, len(shares)))
        )
    yield encode_header(((name, torch.float32, shape) for name, shape in shapes.items()), file_unit(manifest))
    for regions in _batches(layout):
        parts = [(region, read(region.size).view(region.shape)) for region in regions]
        for step in filter(None, steps):
            step.make(parts)
        for _, weights in parts:
            yield from encode_values(weights)


def _batches(layout: Layout) -> Iterator[list[Region]]:
    batch: list[Region] = []
    for part in (part for region in layout.regions for part in region.parts(PART_ELEMENTS)):
        if batch and part.end - batch[0].start > PART_ELEMENTS:
            yield batch
            batch = []
        batch.append(part)
    yield batch
