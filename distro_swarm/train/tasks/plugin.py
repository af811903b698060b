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

from ...protocol.errors import UserError
from ..data.sampling import Draw
from ..parameters import fixed, trained
from ..runfile import RunFile
from ..spec import PluginSpec
from ..tensorfile import encode_tensors
from .objective import Draft, Objective, private_data_needed

ENTRY_POINT_GROUP = "distro_swarm.tasks"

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


def _find(name: str, remedy: str) -> EntryPoint:
    for entry in entry_points(group=ENTRY_POINT_GROUP, name=name):
        return entry
    raise UserError(f"The task {name!r} is not installed on this machine.", remedy)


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
    entry = _find(name, f"Install its package (docs/own-task.md). Installed tasks: {installed}.")
    try:
        settings = json.loads(json.dumps(run_file.model.settings, allow_nan=False))
    except (TypeError, ValueError):
        raise run_file.error("[model.settings] holds a date, a time or inf.", "Put it in quotes.") from None
    spec = PluginSpec(name, entry.dist.name if entry.dist else name, settings)
    return Draft(spec, _instantiate(entry, settings, None).model().float(), {}, None)


def _samples_in(batch: Any) -> int:
    return next((len(leaf) for leaf in tree_flatten(batch)[0] if isinstance(leaf, Tensor) and leaf.ndim), 1)


class PluginObjective(Objective):
    """A token is one sample."""

    def __init__(self, spec: PluginSpec, private: bool, data: Path | None) -> None:
        remedy = (
            f"It comes in the package {spec.package}. That is code: if you trust the run's author, "
            f"ask where to get it, then run: pip install {spec.package}"
        )
        self._task = _instantiate(_find(spec.entry_point, remedy), spec.settings, data)
        self._lacks_data = private and data is None
        self.model = self._task.model().float()

    def batch(self, draw: Draw, numbers: range) -> Any:
        if self._lacks_data:
            raise private_data_needed()
        generator = torch.Generator().manual_seed(draw.number("batch", draw.slot, numbers.start))
        return self._task.batch(len(numbers), generator)

    def loss(self, batch: Any) -> tuple[Tensor, int]:
        samples = _samples_in(batch)
        moved = tree_map_only(Tensor, lambda tensor: tensor.to(self.device), batch)
        return self._task.loss(self.model, moved) * samples, samples

    def held_out(self, samples: int | None) -> Iterator[Any]:
        seen = 0
        for batch in () if self._lacks_data else self._task.held_out():
            yield batch
            seen += _samples_in(batch)
            if samples is not None and seen >= samples:
                return

    def export(self, folder: Path) -> None:
        export_tensors(self.model, folder)


def export_tensors(model: nn.Module, folder: Path) -> None:
    with (folder / "model.safetensors").open("wb") as file:
        file.writelines(encode_tensors({**trained(model), **fixed(model)}))
