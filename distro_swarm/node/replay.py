"""Rebuilds weights from a home's checkpoints and log, with no network. A node may be running in it."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch
from torch import nn

from ..core import jobs
from ..ledger.chain import Block, block_at, check_update
from ..ledger.credit import Credits, credited, credits_at
from ..ledger.deal import dealt
from ..protocol.errors import FormatError, UserError
from ..protocol.identity import peer_id
from ..protocol.manifest import Manifest
from ..protocol.records import Checkpoint
from ..protocol.standing import Standing
from ..store.blobs import BlobMissing, name_of
from ..store.home import Home, open_home
from ..store.issuer import issued_invitations
from ..store.kept import kept_checkpoints
from ..store.log import LogDamaged
from ..train.compute.device import pick_device
from ..train.compute.memory import DeviceMemory
from ..train.compute.memory_modes import ROOMY, STREAMED
from ..train.compute.spill import COMMAND_BUDGET, Spill
from ..train.data.sources import Progress, no_progress
from ..train.learner import Learner
from ..train.replica import Replica, layout_of, weight_files
from ..train.requirements import can_stream
from ..train.spec import LoopSpec, TaskSpec
from ..train.tensorfile import open_weights
from .stage_choice import noted_stage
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
class RollbackRow:
    round: int
    to: int
    confirmed: bool  # this home knows the weights of that round, and they are the ones that the order names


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
    orders: int
    rollbacks: list[RollbackRow]


class _Overtaken(Exception):
    """The log no longer starts early enough."""


class _Replay:
    def __init__(self, home: Home, manifest: Manifest, device: str) -> None:
        self.home, self.manifest, self.log = home, manifest, home.log
        self.last_round, self.device = 0, pick_device(device)
        self.replica: Replica | None = None
        fit_threads(manifest)

    def checkpoints(self) -> list[Checkpoint]:
        """Oldest first. Also notes the round that a replay will end at."""
        with self.log.transaction():
            self.log.refresh()
            kept = kept_checkpoints(self.log, self.home.blobs)
            self.last_round = self.log.last_whole_round()
        if not kept or kept[-1].round < self.log.root.round:
            raise BlobMissing(self.log.root.weights)
        return kept

    def _bare_replica(self, start: Checkpoint) -> Replica:
        """Tensors with no model around them, so that it needs no library or script."""
        tensors: dict[str, nn.Parameter] = {}
        names, spill = {}, Spill(self.home.folder)
        for stage, file in weight_files(self.manifest, start.stage, self.home.blobs.stream(start.weights)):
            shapes, _ = open_weights(file)
            layout_of(self.manifest, shapes, stage)  # before any memory is taken
            names[stage] = list(shapes)
            tensors |= {
                name: nn.Parameter(spill.zeros(shape, torch.float32).to(self.device))
                for name, shape in shapes.items()
            }
            deque(file if self.manifest.stages else (), maxlen=0)
        return Replica(
            self.manifest, self.home.blobs, tensors, self.device, stage=start.stage, names_by_stage=names
        )

    def positions(self, start: Checkpoint, last: int, progress: Progress) -> Iterator[jobs.Position]:
        """Yields each round once the weights are at it.

        Each round is read in a transaction of its own: a long one would keep the node's log from shrinking.
        """
        replica = self.replica = self.replica or self._bare_replica(start)
        replica.load_weights(start.weights)
        yield (at := jobs.Position(block_at(start), replica.checksum(), None, credits_at(start), start.deal))
        executor, rules = Executor(replica, self.home.blobs), self.manifest.rules
        while at.block.round < last:
            with self.log.transaction():
                if not self._is_on_chain(at.block) or at.block.round == self.log.last_round:
                    return  # the node has undone the rest
                block, job = jobs.next_round(at.block, self.log, rules, 0)
            outcome = executor.perform(
                jobs.Load(block.rollback.weights_of(start.stage)) if block.rollback else job
            )
            if isinstance(outcome, jobs.Unreadable):
                raise BlobMissing(outcome.blob)
            if isinstance(outcome, jobs.NotApplied) and self._is_on_chain(block):
                raise LogDamaged(outcome.reason)
            if not isinstance(outcome, jobs.Moved):
                return
            credits, deal = credited(at.credits, [block], rules), dealt(at.deal, block, self.manifest)
            yield (at := jobs.Position(block, outcome.state, None, credits, deal))
            progress("Replaying", block.round - start.round, last - start.round)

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

    def go_to(self, round_: int | None, progress: Progress, kept: list[Checkpoint]) -> jobs.Position:
        last = self.last_round if round_ is None else round_
        start = next((one for one in reversed(kept) if one.round <= last), None)
        if not start or last > self.last_round or start.round < min(last, self.log.root.round):
            first = next(one.round for one in kept if one.round >= self.log.root.round)
            earlier = "".join(f"{one.round}, " for one in kept if one.round < first)
            raise UserError(
                f"{self.home.folder} cannot give the weights of round {last:,}.",
                f"Choose one of the rounds {earlier}{first} to {self.last_round}.",
            )
        return deque(self.positions(start, last, progress), maxlen=1)[0]


@contextmanager
def _replaying(folder: Path, device: str) -> Iterator[_Replay]:
    with open_home(folder, writing=False) as home:
        assert home.manifest is not None
        try:
            yield _Replay(home, home.manifest, device)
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


def open_weights_at(
    home: Path,
    device: str,
    private_data: Path | None,
    round_: int | None,
    progress: Progress = no_progress,
    *,
    needs_model: bool = True,
) -> tuple[Replica, jobs.Position]:
    """A `Learner`, unless the model is in a script and is not needed. By default at the home's last round."""
    with _replaying(home, device) as replay:
        manifest, folder = replay.manifest, replay.home.folder
        if stage := noted_stage(replay.home)[0]:
            raise UserError(
                f"{folder} holds only stage {stage} of the model.",
                "Use a bootstrap's home, or make one with: distro-bootstrap host --join ADDR",
            )
        if needs_model or not isinstance(TaskSpec.of(manifest).model, LoopSpec):
            room = COMMAND_BUDGET if replay.device.type == "cpu" else DeviceMemory(replay.device).room() // 2
            is_large = can_stream(manifest) and 4 * manifest.parameters + manifest.asset_bytes > room
            replay.replica = Learner(
                manifest,
                replay.home.blobs,
                replay.device,
                private_data=private_data,
                mode=STREAMED if is_large else ROOMY,
                spill=Spill(folder),
            )
        at = replay.until_done(partial(replay.go_to, round_, progress))
        assert replay.replica is not None
        return replay.replica, at


def open_newest(
    home: Path, device: str = "cpu", private_data: Path | None = None, *, round_: int | None = None
) -> tuple[Learner, int]:
    """The model at the last round in this home, or at `round_`, and that round."""
    learner, at = open_weights_at(home, device, private_data, round_)
    assert isinstance(learner, Learner)
    learner.standing = at.block.standing
    return learner, at.block.round


def verify(home: Path, device: str, progress: Progress) -> Verified:
    """Replays from the oldest checkpoint, checking every signature, rule, payload and later checkpoint."""
    with _replaying(home, device) as replay:
        return replay.until_done(partial(_verify, replay, progress))


def _verify(replay: _Replay, progress: Progress, kept: list[Checkpoint]) -> Verified:
    manifest, rules = replay.manifest, replay.manifest.rules
    start, *rest = (one for one in kept if one.round >= replay.log.root.round)
    later = {checkpoint.round: checkpoint for checkpoint in rest}
    targets = {one.standing.rollback.round for one in rest if one.standing.rollback}
    weights_at = {one.round: one.weights for one in kept if one.round <= start.round}
    states: dict[bytes, bytes] = {}
    disagreeing: set[bytes] = set()
    rollbacks: list[RollbackRow] = []
    names = {one.key: one.name for one in issued_invitations(replay.home)}
    for at in replay.positions(start, replay.last_round, progress):
        block = at.block
        if block.seal and not block.seal.is_authentic:
            raise FormatError(f"the seal of round {block.round} has a wrong signature")
        for update in block.updates:
            check_update(update, manifest)
            if update.admission:
                names[update.admission.author] = update.admission.invitation.name
            if (own := update.state_of(start.stage)) and states.get(update.base, own) != own:
                disagreeing.add(update.author)
        states = dict(list(states.items())[-rules.staleness :]) | {block.id: at.state}
        if block.round in later or block.round in targets:
            assert replay.replica is not None
            weights_at[block.round] = name_of(replay.replica.encoded_weights())
        if (checkpoint := later.get(block.round)) and checkpoint != block.checkpoint(
            manifest.id, rules, weights_at[block.round], at.credits.values(), at.deal, start.stage
        ):
            raise FormatError(f"the checkpoint of round {block.round} is not what the log gives")
        if block.seal and (back := block.rollback):
            rollbacks.append(
                RollbackRow(
                    block.round, back.round, weights_at.get(back.round) == back.weights_of(start.stage)
                )
            )
    return Verified(
        start=start.round,
        round=block.round,
        seal=block.id.hex(),
        state=at.state.hex(),
        updates=block.totals.updates - start.totals.updates,
        checkpoints=sum(round_ <= block.round for round_ in later),
        disagreeing=sorted(map(peer_id, disagreeing)),
        credits=_rows(at.credits, block.standing, names),
        orders=block.standing.orders - start.standing.orders,
        rollbacks=rollbacks,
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
