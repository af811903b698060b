"""What a run needs of a machine, whether this one has it, and how to share out what is left."""

import math
import shutil
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from msgspec import structs

from ...core.config import Config
from ...core.replica.checkpoints import NEWEST_KEPT
from ...core.replica.log_budget import history_bytes
from ...protocol.errors import UserError
from ...protocol.limits import MAX_RECEIPT_SAMPLES, MIB
from ...protocol.manifest import Manifest, Rules
from ...protocol.payload_sizes import fitting_size
from ...protocol.reports import Needs
from ...protocol.work import SAMPLE_BYTES
from ...store.log import stored_bytes
from ...train.compute.memory_modes import OFFLOADED, STREAMED, MemoryMode, mode_for
from ...train.requirements import can_stream

PROCESS_BYTES = 500 * MIB  # Python, torch and the network daemon
MIN_SHARD_BYTES = 128 * MIB
USUAL_PEERS, MANY_PEERS = 8, 32
LEAST_UPDATES = 256
RECORD_BYTES = 500
SMALL_FILES_BYTES = 9 * MIB  # SQLite's write-ahead file, and the diagnostic log


@dataclass(frozen=True)
class Room:
    """What a node may use, and the words for where each limit comes from."""

    memory: int
    memory_source: str
    disk: int
    disk_source: str
    is_gpu: bool = False
    host_memory: int = sys.maxsize  # beside a GPU


def disk_used(folder: Path) -> int:
    used = 0
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):  # a running node may have let it go
            used += path.stat().st_size * path.is_file()
    return used


def disk_room(home: Path, max_disk: int | None) -> tuple[int, str]:
    free = shutil.disk_usage(home).free + disk_used(home)
    return (max_disk, "--max-disk allows") if max_disk and max_disk < free else (free, f"{home} has")


def _least_log(manifest: Manifest) -> int:
    """A larger swarm fits too, since the node then writes checkpoints more often."""
    rounds = min(manifest.rules.rounds, manifest.rules.checkpoint_every)
    return max(LEAST_UPDATES, 3 * rounds * USUAL_PEERS) * stored_bytes(manifest.payload_bytes)


def record_bytes(rules: Rules, tokens: float) -> int:
    """Of an update for so many tokens, with its receipt but without its payload."""
    samples = math.ceil(tokens / rules.receipt_tokens) if rules.receipt_tokens else 0
    return RECORD_BYTES + SAMPLE_BYTES * min(samples, MAX_RECEIPT_SAMPLES)


def log_to_join(manifest: Manifest, peers: int = MANY_PEERS) -> int:
    """The most that lies between two checkpoints."""
    rules = manifest.rules
    updates = min(rules.rounds, rules.checkpoint_every) * peers
    size = fitting_size(manifest.payload_bytes, rules.round_payloads, peers)
    return min(updates, rules.checkpoint_updates or updates) * (size + record_bytes(rules, rules.token_cap))


def held_by(manifest: Manifest, stage: int) -> Manifest:
    """For sizes only: the run as if its model were that stage, which is never streamed."""
    return structs.replace(manifest, parameters=manifest.parameters_in(stage), task={}) if stage else manifest


def _streaming_memory(manifest: Manifest) -> int:
    return int(STREAMED.device_bytes * (manifest.parameters + manifest.asset_bytes // 4))


def streaming_budget(manifest: Manifest, host_memory: int, *, is_gpu: bool) -> int:
    """How much of the model stays in ordinary memory. The rest is in mapped files."""
    working = PROCESS_BYTES + _streaming_memory(manifest)
    return max(0, host_memory - (2 if is_gpu else 4) * working)


def needs_of(manifest: Manifest, *, trains: bool, is_gpu: bool = False) -> Needs:
    """Lower bounds. Activations come on top, but the micro-batch shrinks to fit what is left."""
    weights = 4 * manifest.parameters
    data = min(manifest.shard_bytes, MIN_SHARD_BYTES) if trains else manifest.shard_bytes
    in_memory = int(OFFLOADED.bytes_on(is_gpu=is_gpu) * manifest.parameters) + manifest.asset_bytes
    in_memory = _streaming_memory(manifest) if can_stream(manifest) else in_memory
    on_disk = NEWEST_KEPT + 2 + 2 * trains  # the oldest, and one being written; momentum and its replacement
    return Needs(
        memory=trains * in_memory + (0 if is_gpu else PROCESS_BYTES),
        disk=on_disk * weights + manifest.asset_bytes + data + _least_log(manifest) + SMALL_FILES_BYTES,
        download=weights + manifest.asset_bytes + data + log_to_join(manifest),
        round_bytes_per_peer=manifest.payload_bytes + record_bytes(manifest.rules, manifest.rules.token_cap),
        round_seconds=manifest.rules.round_seconds,
    )


def usual_disk(manifest: Manifest, peers: int, *, trains: bool) -> int:
    """What a node comes to use where nothing limits it, without the data."""
    rules = manifest.rules
    per_update = stored_bytes(fitting_size(manifest.payload_bytes, rules.round_payloads, peers))
    between = min(rules.checkpoint_updates or sys.maxsize, rules.checkpoint_every * peers) * per_update
    log = max(history_bytes(4 * manifest.parameters, trains=trains), NEWEST_KEPT * between)
    least = needs_of(manifest, trains=trains).disk
    return max(least, least - _least_log(manifest) + min(log, rules.rounds * peers * per_update))


def choose_mode(manifest: Manifest, memory: int, *, is_gpu: bool, may_stream: bool = False) -> MemoryMode:
    spare = memory - manifest.asset_bytes - (0 if is_gpu else PROCESS_BYTES)
    return mode_for(manifest.parameters, spare, is_gpu=is_gpu, can_stream=may_stream)


def mode_in(manifest: Manifest, room: Room) -> MemoryMode:
    return choose_mode(manifest, room.memory, is_gpu=room.is_gpu, may_stream=can_stream(manifest))


def _mapped_bytes(manifest: Manifest, room: Room) -> int:
    if not mode_in(manifest, room).is_streamed:
        return 0
    budget = streaming_budget(manifest, room.host_memory if room.is_gpu else room.memory, is_gpu=room.is_gpu)
    return max(0, STREAMED.host_bytes * manifest.parameters + manifest.asset_bytes - budget)


def _undo_bytes(manifest: Manifest, room: Room) -> int:
    mode, weights = mode_in(manifest, room), 4 * manifest.parameters
    used = mode.host_bytes if room.is_gpu or mode.is_streamed else int(mode.bytes_on(is_gpu=False))
    host = room.host_memory if room.is_gpu else room.memory
    spare = host - used * manifest.parameters - manifest.asset_bytes - PROCESS_BYTES
    spare -= weights // 3 * room.is_gpu  # the payloads since the copy
    if mode.is_split:
        return spare // 2 if spare >= 2 * weights else 0
    if spare < 0:
        return 0
    return weights + spare // 2


def fit(manifest: Manifest, config: Config, room: Room) -> tuple[Needs, Config]:
    """Raises `UserError` if the run cannot fit."""
    manifest = held_by(manifest, config.stage)
    needs, weights = needs_of(manifest, trains=config.trains, is_gpu=room.is_gpu), 4 * manifest.parameters
    needs = structs.replace(needs, disk=needs.disk + config.trains * _mapped_bytes(manifest, room))
    if needs.memory > room.memory:
        raise UserError(
            f"This run needs {needs.memory / 1e9:.2f} GB of memory, "
            f"and {room.memory_source} {room.memory / 1e9:.2f} GB.",
            "Use a larger --device or --max-memory, or only serve: distro-bootstrap host --join ADDR",
        )
    beside = OFFLOADED.host_bytes * manifest.parameters + PROCESS_BYTES
    mode = mode_in(manifest, room)
    if room.is_gpu and mode.is_split and not mode.is_streamed and beside > room.host_memory:
        raise UserError(
            f"Beside this GPU the run needs {beside / 1e9:.2f} GB of host memory, "
            f"and this machine has {room.host_memory / 1e9:.2f} GB.",
            "Use a larger GPU, or help as a bootstrap: distro-bootstrap host --join ADDR",
        )
    if needs.disk > room.disk:
        raise UserError(
            f"This run needs {needs.disk / 1e9:.3f} GB of disk, "
            f"and {room.disk_source} {room.disk / 1e9:.3f} GB.",
            "Free some space, raise --max-disk, or pass --home on a larger disk.",
        )
    quarter = (room.disk - needs.disk) // 4
    slots = quarter // weights
    # A bootstrap has no cache of shards, so that quarter is for old checkpoints and for added data.
    spare = min(2 if config.trains else config.spare_checkpoints, slots // 2)
    return needs, replace(
        config,
        log_limit=2 * quarter + _least_log(manifest),
        shard_bytes=min(config.shard_bytes, MIN_SHARD_BYTES + quarter),
        leases=min(config.leases, slots - spare * config.trains),
        spare_checkpoints=spare,
        archived_data_bytes=manifest.shard_bytes + quarter - spare * weights,
        applies_while_training=room.is_gpu and not (mode.is_streamed or config.stage),
        undo_bytes=_undo_bytes(manifest, room),
    )
