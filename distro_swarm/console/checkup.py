"""The doctor's checks. Each gives a finding, or raises the `UserError` that a join would."""

import asyncio
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from ..core.config import Config
from ..node.resources.budget import disk_room, fit
from ..node.resources.hardware import device_name, flops_of, memory_room, room_for
from ..node.resources.planning import FASTEST_TOKENS_PER_SECOND
from ..node.resources.ways_to_train import Computer, ways_to_train
from ..optim.backend import use_kernels
from ..protocol.address import Address
from ..protocol.admission import Token
from ..protocol.errors import FormatError, UserError
from ..protocol.identity import Identity
from ..protocol.limits import GIB
from ..protocol.manifest import Manifest
from ..store.disk_errors import explaining_disk_errors
from ..train.compute.cards import first_card, remedy_for_unseen
from ..train.compute.device import pick_device
from ..train.compute.memory import DeviceMemory
from ..train.requirements import can_stream, check_can_train
from ..train.spec import TaskSpec
from ..transport.first_contact import enquire, temporary_transport
from .descriptions import describe_needs, describe_way
from .units import size

TRAINING_SHARE = 0.4  # of a device's speed at plain products


@dataclass(frozen=True)
class Finding:
    check: str
    verdict: Literal["ok", "warning", "failed"]
    message: str
    remedy: str = ""


class _Checkup:
    def __init__(
        self, seeds: Sequence[Address], device: str, home: Path, token: Token | None, upload: float
    ) -> None:
        self._token, self._upload = token, upload
        self._seeds, self._device_name = seeds, device
        self._home = home.expanduser().absolute()
        self._device = torch.device("cpu")
        self.manifest: Manifest | None = None

    def device(self) -> tuple[str, str]:
        self._device = device = pick_device(self._device_name)
        build = f"PyTorch {torch.__version__}"
        if device.type == "cpu" and self._device_name == "auto":
            if not (card := first_card()):
                return f"{build} finds no GPU, so training will use the CPU.", "That suits small models only."
            unused = f"The driver shows {card.name}, but {build} cannot use it.", remedy_for_unseen(card)
            if card.kind == "amd":  # it may be a processor's own graphics, which cannot train
                return unused
            raise UserError(*unused)
        return f"{device_name(device)} with {build}", ""

    def kernels(self) -> tuple[str, str]:
        started = time.monotonic()
        kernels = use_kernels(self._device)
        passed = (
            f"{kernels.name} passes the self-test on {self._device}, in {time.monotonic() - started:.1f} s"
        )
        return passed, kernels.fallback

    def memory(self) -> tuple[str, str]:
        (amount, source), free = memory_room(self._device, None), DeviceMemory(self._device).room()
        found = f"{source} {size(amount)}, of which {size(free)} is free"
        return found, "Only small runs will fit." if amount < 2 * GIB else ""

    def _disk_room(self) -> tuple[int, str]:
        if self._home.is_dir():
            return disk_room(self._home, None)
        return shutil.disk_usage(self._nearest_folder()).free, f"{self._home} has"

    def _nearest_folder(self) -> Path:
        return next(folder for folder in (self._home, *self._home.parents) if os.access(folder, os.F_OK))

    def disk(self) -> tuple[str, str]:
        with explaining_disk_errors(self._home), tempfile.TemporaryFile(dir=self._nearest_folder()):
            amount, source = self._disk_room()
        return (
            f"{source} {size(amount)} free",
            "Free some, or pass --home elsewhere." if amount < 2 * GIB else "",
        )

    def network(self) -> tuple[str, str]:
        async def start_a_daemon() -> None:
            async with temporary_transport(Identity()):
                pass

        if self._seeds:
            self.manifest, head, _ = asyncio.run(enquire(self._seeds, self._token))
            return (
                f"reached the run {self.manifest.name!r} at round {head.round:,}; no open port is needed",
                "",
            )
        asyncio.run(start_a_daemon())
        return "the network daemon starts; give an address to check that a run is in reach", ""

    def run(self) -> tuple[str, str]:
        assert self.manifest is not None
        room = room_for(self._device, None, self._disk_room())
        needs, _ = fit(self.manifest, Config(trains=True), room)
        try:
            if TaskSpec.of(self.manifest).private:
                return describe_needs(needs), "The run's data is private: join with --data and your own."
            check_can_train(self.manifest, None)
        except FormatError as error:
            raise UserError(
                f"This release cannot read the run: {error}.", "Install the host's release."
            ) from None
        return describe_needs(needs), ""

    def speed(self) -> tuple[str, str]:
        assert self.manifest is not None
        room, trained = room_for(self._device, None, self._disk_room()), self.manifest.parameters
        frozen = self.manifest.asset_bytes // 4
        speed = min(
            FASTEST_TOKENS_PER_SECOND, TRAINING_SHARE * flops_of(self._device) / (6 * (trained + frozen))
        )
        computer = Computer(
            room.memory, room.host_memory if room.is_gpu else room.memory, self._upload, speed
        )
        ways = ways_to_train(trained, frozen, len(self.manifest.stages), computer)
        return " ".join(map(describe_way, ways)), ""


def _finding(check: Callable[[], tuple[str, str]]) -> Finding:
    try:
        message, remedy = check()
    except UserError as error:
        return Finding(check.__name__, "failed", error.cause, error.remedy)
    return Finding(check.__name__, "warning" if remedy else "ok", message, remedy)


def examine(
    seeds: Sequence[Address], device: str, home: Path, token: Token | None = None, upload: float = 1.25e6
) -> Iterator[Finding]:
    checkup = _Checkup(seeds, device, home, token, upload)
    yield from map(_finding, (checkup.device, checkup.kernels, checkup.memory, checkup.disk, checkup.network))
    if checkup.manifest:
        yield _finding(checkup.run)
        if can_stream(checkup.manifest):
            yield _finding(checkup.speed)
