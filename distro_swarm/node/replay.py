"""Rebuilds weights from a home's checkpoints and log, with no network. A node may be running in it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ..ledger.chain import Block, block_at, check_update, extend
from ..optim import Contribution
from ..protocol.errors import FormatError, UserError
from ..protocol.identity import peer_id
from ..protocol.manifest import Manifest
from ..protocol.records import Checkpoint
from ..store.blobs import BlobMissing
from ..store.home import Home, explaining_disk_errors
from ..train.device import pick_device
from ..train.learner import Learner
from .jobs import shares


@dataclass(frozen=True)
class Verified:
    start: int
    round: int
    seal: str
    state: str
    updates: int
    checkpoints: int  # of this home's, matched by the replay
    disagreeing: list[str]  # authors of updates whose checksum the replay does not give


class _Replay:
    def __init__(self, home: Home, manifest: Manifest, device: str, private_data: Path | None) -> None:
        self.home, self.manifest, self.log = home, manifest, home.log
        held = [kept.checkpoint for kept in self.log.checkpoints() if kept.whole]
        self.checkpoints = [
            checkpoint
            for checkpoint in dict.fromkeys([self.log.root, *held])
            if self.log.round_of(checkpoint.seal) == checkpoint.round and home.blobs.has(checkpoint.weights)
        ]
        if not self.checkpoints:
            raise BlobMissing(self.log.root.weights)
        self.learner = Learner(manifest, home.blobs, pick_device(device), private_data=private_data)

    def blocks(self, start: Checkpoint) -> Iterator[Block]:
        """Yields each block once the weights are at it."""
        rules = self.manifest.rules
        self.learner.load_weights(start.weights)
        yield (block := block_at(start))
        for round_ in range(start.round + 1, self.log.last_round + 1):
            block = extend(block, *self.log.read(round_), rules)
            block.forget_beyond(rules.staleness + 1)
            self.learner.apply(round_, [Contribution(*share) for share in shares(block, self.log, rules)])
            yield block


@contextmanager
def _replaying(folder: Path, device: str, private_data: Path | None = None) -> Iterator[_Replay]:
    home = Home(folder, writing=False)
    assert home.manifest is not None
    try:
        with explaining_disk_errors(home.folder), home.log.transaction():
            home.log.refresh()
            yield _Replay(home, home.manifest, device, private_data)
    except BlobMissing:
        raise UserError(
            f"{home.folder} does not hold all of the model's weights and files.",
            "Run the node again until it has caught up; it fetches what is missing or damaged.",
        ) from None
    except FormatError as error:
        raise UserError(
            f"The run in {home.folder} does not check out: {error}.",
            "Move log.db* out of that folder and join again: the node keeps its identity and fetches the rest.",
        ) from None
    finally:
        home.close()


def open_newest(home: Path, device: str = "cpu", private_data: Path | None = None) -> tuple[Learner, int]:
    """The weights at the last round in this home, and that round."""
    with _replaying(home, device, private_data) as replay:
        last = max(block.round for block in replay.blocks(replay.checkpoints[-1]))
        return replay.learner, last


def verify(home: Path, device: str, progress: Callable[[str, int, int | None], None]) -> Verified:
    """Replays from the oldest checkpoint, checking every signature, rule, payload and later checkpoint."""
    with _replaying(home, device) as replay:
        manifest, rules, learner = replay.manifest, replay.manifest.rules, replay.learner
        start, last = replay.checkpoints[0], replay.log.last_round
        later = {checkpoint.round: checkpoint for checkpoint in replay.checkpoints[1:]}
        states: dict[bytes, bytes] = {}
        disagreeing: set[bytes] = set()
        for block in replay.blocks(start):
            if block.seal and not block.seal.is_authentic:
                raise FormatError(f"the seal of round {block.round} has a wrong signature")
            for update in block.updates:
                check_update(update, manifest)
                if states.get(update.base, update.state) != update.state:
                    disagreeing.add(update.author)
            states = dict(list(states.items())[-rules.staleness :]) | {block.id: learner.checksum()}
            if checkpoint := later.get(block.round):
                learner.load_weights(checkpoint.weights)
                expected = block.checkpoint(manifest.id, rules, checkpoint.weights)
                if learner.checksum() != states[block.id] or checkpoint != expected:
                    raise FormatError(f"the checkpoint of round {block.round} is not what the log gives")
            progress("Replaying", block.round - start.round, last - start.round)
        return Verified(
            start=start.round,
            round=block.round,
            seal=block.id.hex(),
            state=states[block.id].hex(),
            updates=block.totals.updates - start.totals.updates,
            checkpoints=len(later),
            disagreeing=sorted(map(peer_id, disagreeing)),
        )
