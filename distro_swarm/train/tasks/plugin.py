"""Your own task: a class that every peer has installed, and that the manifest names by entry point."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map_only

from ...optim.transfers import upload
from ...protocol.errors import UserError
from ..data.sampling import Draw
from ..data.sources import Source
from ..requirements import ENTRY_POINT_GROUP, find_task, installed_task, private_data_needed
from ..runfile import RunFile
from ..spec import PluginSpec
from .objective import Draft, Objective

CALIBRATION_BATCHES = 16
CALIBRATION_SAMPLES = 32

Batch = TypeVar("Batch")


class Task(ABC, Generic[Batch]):
    """A batch is a tensor, or a tuple, list or dict of them; the first one's length is the sample count.

    `settings` is the run file's [model.settings]. It reaches a peer from the network, so check it
    like any input. `data` is the peer's own `--data` in a private run, and otherwise None.
    """

    def __init__(self, settings: Mapping[str, Any], data: Path | None) -> None:
        self.settings, self.data = settings, data

    @abstractmethod
    def model(self) -> nn.Module:
        """A new model. Peers overwrite its weights with the run's."""

    @abstractmethod
    def batch(self, size: int, generator: torch.Generator) -> Batch:
        """`size` training samples, chosen with `generator`. They are moved to the device for you."""

    @abstractmethod
    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        """The mean over the batch."""

    def held_out(self) -> Iterable[Batch]:
        """The same batches every time, to measure the model on."""
        return ()


def _instantiate(entry: EntryPoint, settings: Mapping[str, Any], data: Path | None) -> Task[Any]:
    try:
        kind = entry.load()
    except (ImportError, AttributeError) as error:
        raise UserError(
            f"The task {entry.name!r} cannot be loaded: {error}.", "Reinstall its package."
        ) from None
    if not (isinstance(kind, type) and issubclass(kind, Task)):
        raise UserError(f"{entry.value} is not a task.", "Make it a subclass of distro_swarm.Task.")
    return kind(settings, data)


def draft_plugin(run_file: RunFile, name: str) -> Draft:
    installed = ", ".join(sorted(entry_points(group=ENTRY_POINT_GROUP).names)) or "none"
    entry = find_task(name, f"Install its package (docs/own-task.md). Installed tasks: {installed}.")
    try:
        settings = json.loads(json.dumps(run_file.model.settings, allow_nan=False))
    except (TypeError, ValueError):
        raise run_file.error("[model.settings] holds a date, a time or inf.", "Put it in quotes.") from None
    spec = PluginSpec(name, entry.dist.name if entry.dist else name, settings)
    return Draft(spec, _instantiate(entry, settings, None).model().float(), {}, None)


def _samples_in(batch: Any) -> int:
    return next((len(leaf) for leaf in tree_flatten(batch)[0] if isinstance(leaf, Tensor) and leaf.ndim), 1)


def _first(batches: Iterable[Any], samples: int | None) -> Iterator[Any]:
    seen = 0
    for batch in batches:
        yield batch
        seen += _samples_in(batch)
        if samples is not None and seen >= samples:
            return


def _norms(model: nn.Module, *, frozen: bool) -> list[Any]:
    """The layers that keep running statistics."""
    norms = (module for module in model.modules() if getattr(module, "track_running_stats", False))
    return [norm for norm in norms if frozen == any(not one.requires_grad for one in norm.parameters())]


class PluginObjective(Objective):
    """A token is one sample."""

    fewest_samples = 2  # batch norm refuses one

    def __init__(self, spec: PluginSpec, private: bool, data: Path | None) -> None:
        self._entry, self._settings = installed_task(spec), spec.settings
        self._task = _instantiate(self._entry, spec.settings, data)
        self._lacks_data = private and data is None
        self.model = self._task.model().float()

    def prepare_to_train(self) -> None:
        self.model.train()
        for norm in _norms(self.model, frozen=True):
            norm.eval()  # a frozen batch norm keeps the statistics it came with

    def batch(self, draw: Draw, numbers: range) -> Any:
        if self._lacks_data:
            raise private_data_needed()
        generator = torch.Generator().manual_seed(draw.number("batch", draw.slot, numbers.start))
        return self._task.batch(len(numbers), generator)

    def loss(self, batch: Any) -> tuple[Tensor, int]:
        samples = _samples_in(batch)
        moved = tree_map_only(Tensor, lambda tensor: upload(tensor, self.device), batch)
        return self._task.loss(self.model, moved) * samples, samples

    def held_out(self, samples: int | None) -> Iterator[Any]:
        return _first(() if self._lacks_data else self._task.held_out(), samples)

    def batches_in(self, source: Source, samples: int | None) -> Iterator[Any]:
        return _first(_instantiate(self._entry, self._settings, source.paths[0]).held_out(), samples)

    @torch.no_grad()
    def prepare_to_measure(self) -> None:
        """Batch-norm statistics are not in the updates, so they are measured afresh for these weights."""
        norms = _norms(self.model, frozen=False)
        self.model.eval()
        momenta = [norm.momentum for norm in norms]
        for norm in norms:
            norm.train().reset_running_stats()
        try:
            for number in range(CALIBRATION_BATCHES if norms else 0):
                for norm in norms:
                    norm.momentum = 1 / (number + 1)  # a plain average
                self.loss(self.batch(Draw(b"", b"", number), range(CALIBRATION_SAMPLES)))
        finally:
            for norm, momentum in zip(norms, momenta, strict=True):
                norm.eval().momentum = momentum
