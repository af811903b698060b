"""Several processes as one peer. The first runs the node, and tells the others what to do."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ...protocol.errors import UserError
from .device import pick_device

MOST_RANKS = 64
STEP_TIMEOUT = timedelta(minutes=10)
IDLE_TIMEOUT = timedelta(days=20)  # a peer may be paused for long
EXIT_SECONDS = 10


class Ranks:
    """The ranks of one peer trust each other: orders between them are pickled."""

    def __init__(self, device: torch.device, **rendezvous: Any) -> None:
        self.device = device
        self.use_device()
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo", timeout=STEP_TIMEOUT, **rendezvous
        )
        self.rank, self.count = dist.get_rank(), dist.get_world_size()
        self._orders = dist.new_group(backend="gloo", timeout=IDLE_TIMEOUT)

    def use_device(self) -> None:
        """Call it in each thread that computes."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

    def tell(self, *order: object) -> None:
        dist.broadcast_object_list([order], 0, self._orders)

    def hear(self) -> tuple[Any, ...]:
        heard: list[Any] = [None]
        dist.broadcast_object_list(heard, 0, self._orders)
        return tuple(heard[0])

    def sum(self, *values: float) -> list[float]:
        total = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(total, group=self._orders)
        return total.tolist()


@contextmanager
def explaining_lost_ranks() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise UserError(
            f"One of this peer's ranks has failed: {error!s:.200}",
            "Start the peer again. The swarm goes on without it meanwhile.",
        ) from None


def _devices(names: Sequence[str]) -> list[torch.device]:
    if len(names) > MOST_RANKS:
        raise UserError(f"--device names over {MOST_RANKS} devices.", "Name fewer.")
    devices = list(map(pick_device, names))
    kinds = {device.type for device in devices}
    if kinds != {"cpu"} and (kinds != {"cuda"} or len(set(devices)) < len(devices)):
        raise UserError("Those devices cannot form one peer.", "Name different GPUs, like cuda:0,cuda:1.")
    return devices


def _stop(process: "subprocess.Popen[bytes]") -> None:
    try:
        process.wait(EXIT_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def _spawn(devices: Sequence[torch.device], threads: int | None, stack: ExitStack) -> Ranks:
    store = (Path(stack.enter_context(tempfile.TemporaryDirectory())) / "ranks").as_uri()
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    for rank, device in enumerate(devices[1:], 1):
        arguments = map(str, (device, store, rank, len(devices), threads or 0))
        command = [sys.executable, "-m", f"{__package__}.rank_main", *arguments]
        # In its own session Ctrl-C misses it, and the first rank can finish its batch.
        stack.callback(_stop, subprocess.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True))
    return Ranks(devices[0], init_method=store, rank=0, world_size=len(devices))


@contextmanager
def devices_of_a_peer(option: str, threads: int | None) -> Iterator[tuple[torch.device, Ranks | None]]:
    """This process's device and, for a list of devices or under torchrun, its fellow ranks."""
    names = option.split(",")
    is_launched = dist.is_torchelastic_launched() and os.environ["WORLD_SIZE"] != "1"
    if len(names) == 1 and not is_launched:
        yield pick_device(option), None
        return
    with ExitStack() as stack:
        if is_launched:
            local = int(os.environ["LOCAL_RANK"])
            device = pick_device(names[local % len(names)])
            if device.type == "cuda" and len(names) == 1:
                device = pick_device(f"cuda:{local}")
            ranks = Ranks(device)
        else:
            ranks = _spawn(_devices(names), threads, stack)
        try:
            yield ranks.device, ranks
        finally:
            with suppress(RuntimeError):
                if ranks.rank == 0:
                    ranks.tell("exit")
