"""Rebuilds weights from a home's checkpoints and log, with no network. A node may be running in it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from ..core import jobs
from ..ledger.chain import Block, block_at, check_update
from ..ledger.credit import Credits, credited, credits_at
from ..protocol.codec import digest
from ..protocol.errors import FormatError, UserError
from ..protocol.identity import peer_id
from ..protocol.manifest import Manifest
from ..protocol.records import Checkpoint
from ..protocol.standing import Standing
from ..store.blobs import BlobMissing, BlobStore
from ..store.home import Home, open_home
from ..store.issuer import issued_invitations
from ..store.log import LogDamaged
from ..train.compute.device import pick_device
from ..train.learner import Learner
from .worker.executor import Executor
from .worker.threads import fit_threads

TRIES = 3

T = TypeVar("T")


@dataclass(frozen=True)
class CreditRow:
    peer_id: str
    invitation: str  # its name, if this home knows it
    tokens: int
    updates: int
    last_round: int
    forfeited_tokens: int
    excluded: str  # the reason


@dataclass(frozen=True)
class Verified:
    start: int
    round: int
    seal: str
    state: str
    updates: int
    checkpoints: int  # of this home's, matched by the replay
    disagreeing: list[str]  # authors of updates whose checksum the replay does not give
    credits: list[CreditRow]  # the most tokens first


class _Overtaken(Exception):
    """The log no longer starts early enough."""


class _Namer(BlobStore):
    """Works out a blob's name without storing it."""

    def __init__(self) -> None:
        super().__init__(Path())

    def put_chunk(self, data: bytes) -> bytes:
        return digest(data)


class _Replay:
    def __init__(self, home: Home, manifest: Manifest, device: str, private_data: Path | None) -> None:
        self.home, self.manifest, self.log = home, manifest, home.log
        self.last_round = 0
        fit_threads(manifest)
        self.learner = Learner(manifest, home.blobs, pick_device(device), private_data=private_data)

    def checkpoints(self) -> list[Checkpoint]:
        """Those on the log's chain, oldest first. Also notes the round that a replay will end at."""
        with self.log.transaction():
            self.log.refresh()
            held = [kept.checkpoint for kept in self.log.checkpoints() if kept.whole]
            on_chain = [one for one in (self.log.root, *held) if self.log.round_of(one.seal) == one.round]
            self.last_round = self.log.last_whole_round()
        if not (usable := [one for one in dict.fromkeys(on_chain) if self.home.blobs.has(one.weights)]):
            raise BlobMissing(self.log.root.weights)
        return usable

    def blocks(self, start: Checkpoint) -> Iterator[tuple[Block, bytes]]:
        """Yields each block once the weights are at it, with their checksum.

        Each round is read in a transaction of its own: a long one would keep the node's log from shrinking.
        """
        self.learner.load_weights(start.weights)
        yield (block := block_at(start)), self.learner.checksum()
        executor = Executor(self.learner, self.home.blobs)
        while block.round < self.last_round:
            with self.log.transaction():
                if not self._is_on_chain(block) or block.round == self.log.last_round:
                    return  # the node has undone the rest
                block, job = jobs.next_round(block, self.log, self.manifest.rules, 0)
            outcome = executor.perform(job)
            if isinstance(outcome, jobs.Moved):
                yield block, outcome.state
            elif isinstance(outcome, jobs.NotApplied) and self._is_on_chain(block):
                raise LogDamaged(outcome.reason)
            else:
                return

    def _is_on_chain(self, block: Block) -> bool:
        self.log.refresh()
        if block.round < self.log.root.round:
            raise _Overtaken
        return self.log.round_of(block.id) is not None

    def until_done(self, replay: Callable[[list[Checkpoint]], T]) -> T:
        """A running node may let go of a checkpoint, or cut its log, just as they are read."""
        for _ in range(TRIES - 1):
            with suppress(BlobMissing, _Overtaken):
                return replay(self.checkpoints())
        return replay(self.checkpoints())


@contextmanager
def _replaying(folder: Path, device: str, private_data: Path | None = None) -> Iterator[_Replay]:
    with open_home(folder, writing=False) as home:
        assert home.manifest is not None
        try:
            yield _Replay(home, home.manifest, device, private_data)
        except BlobMissing:
            raise UserError(
                f"{home.folder} does not hold all of the model's weights and files.",
                "Run the node again until it has caught up; it fetches what is missing or damaged. "
                "A host that is given its run file also rebuilds the data and the first weights.",
            ) from None
        except _Overtaken:
            raise UserError(
                f"The node in {home.folder} keeps cutting its log before the replay gets there.",
                "Stop that node for the time, or choose a faster --device.",
            ) from None
        except FormatError as error:
            raise UserError(
                f"The run in {home.folder} does not check out: {error}.",
                "Move log.db* and checkpoints/ out of that folder, and join again by another node's address. "
                "The node keeps its keys, and writes the weights that it had to rescued/.",
            ) from None


def open_newest(home: Path, device: str = "cpu", private_data: Path | None = None) -> tuple[Learner, int]:
    """The weights at the last round in this home, and that round."""
    with _replaying(home, device, private_data) as replay:
        rounds = replay.until_done(lambda usable: [block.round for block, _ in replay.blocks(usable[-1])])
        return replay.learner, rounds[-1]


def verify(home: Path, device: str, progress: Callable[[str, int, int | None], None]) -> Verified:
    """Replays from the oldest checkpoint, checking every signature, rule, payload and later checkpoint."""
    with _replaying(home, device) as replay:
        return replay.until_done(partial(_verify, replay, progress))


def _verify(
    replay: _Replay, progress: Callable[[str, int, int | None], None], checkpoints: list[Checkpoint]
) -> Verified:
    manifest, rules, learner = replay.manifest, replay.manifest.rules, replay.learner
    start, last = checkpoints[0], replay.last_round
    later = {checkpoint.round: checkpoint for checkpoint in checkpoints[1:]}
    states: dict[bytes, bytes] = {}
    disagreeing: set[bytes] = set()
    credits = credits_at(start)
    names = {one.key: one.name for one in issued_invitations(replay.home)}
    for block, state in replay.blocks(start):
        if block.seal and not block.seal.is_authentic:
            raise FormatError(f"the seal of round {block.round} has a wrong signature")
        for update in block.updates:
            check_update(update, manifest)
            if update.admission:
                names[update.admission.author] = update.admission.invitation.name
            if states.get(update.base, update.state) != update.state:
                disagreeing.add(update.author)
        states = dict(list(states.items())[-rules.staleness :]) | {block.id: state}
        credits = credited(credits, [block], rules)
        if checkpoint := later.get(block.round):
            weights = learner.save_weights(_Namer())
            if checkpoint != block.checkpoint(manifest.id, rules, weights, credits.values()):
                raise FormatError(f"the checkpoint of round {block.round} is not what the log gives")
        progress("Replaying", block.round - start.round, last - start.round)
    return Verified(
        start=start.round,
        round=block.round,
        seal=block.id.hex(),
        state=states[block.id].hex(),
        updates=block.totals.updates - start.totals.updates,
        checkpoints=sum(at <= block.round for at in later),
        disagreeing=sorted(map(peer_id, disagreeing)),
        credits=_rows(credits, block.standing, names),
    )


def _rows(credits: Credits, standing: Standing, names: dict[bytes, str]) -> list[CreditRow]:
    invited = {holder: names.get(invitation, "") for invitation, holder in standing.members}
    return [
        CreditRow(
            peer_id(one.author),
            invited.get(one.author, ""),
            one.tokens,
            one.updates,
            one.last_round,
            one.forfeited,
            bar.reason if (bar := standing.bar_on.get(one.author)) else "",
        )
        for one in sorted(credits.values(), key=lambda one: (-one.tokens, one.author))
    ]
