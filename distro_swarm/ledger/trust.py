"""What the log's authors say about weights: which checkpoints to believe, and whether to doubt one's own."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from ..protocol.manifest import Rules
from ..protocol.records import Checkpoint, Update
from ..protocol.standing import Standing
from .chain import Block
from .standing import bar_against
from .votes import Votes

REPAIR_ROUNDS = 8
MAX_DEAF_ROUNDS = 4_096


@dataclass
class Named:
    """A checkpoint and the updates that name it, one for each author."""

    round: int
    id: bytes
    witnesses: dict[bytes, Update] = field(default_factory=dict)


def trusted_checkpoints(
    blocks: Iterable[Block],
    rules: Rules,
    me: bytes = b"",
    mine: Mapping[int, bytes] | None = None,
    stage: int = 0,
) -> list[Named]:
    """Checkpoints that more than f others name in `blocks`: clear winners, newest first, then ties.

    A replica in doubt passes its own (`mine`, by round), which count as one vote. It gets only clear winners
    with two votes or more, since any one replica may be the corrupt one.
    """
    rounds: dict[int, dict[bytes, Named]] = defaultdict(dict)
    checkpointed, weights = [0], Votes(Standing(), rules)
    for block in blocks:
        weights = Votes(block.standing, rules)
        if block.is_checkpointed(rules):
            checkpointed.append(block.round)
        for update in block.updates:
            if update.author != me and update.stage == stage and (base := block.base_of(update)):
                at = max(base.last_due_checkpoint(rules), checkpointed[bisect(checkpointed, base.round) - 1])
                named = rounds[at].setdefault(update.checkpoint, Named(at, update.checkpoint))
                named.witnesses.setdefault(update.author, update)
    clear: list[Named] = []
    tied: list[Named] = []
    for at, names in sorted(rounds.items(), reverse=True):
        if own := (mine or {}).get(at):
            names.setdefault(own, Named(at, own))
        voters = {id_: [*one.witnesses, *[me] * (id_ == own)] for id_, one in names.items()}
        votes = sorted(((weights.of(keys), id_) for id_, keys in voters.items()), reverse=True)
        if votes[0][0] > weights.faults and len(voters[votes[0][1]]) > bool(mine):
            is_tie = len(votes) > 1 and votes[1][0] == votes[0][0]
            (tied if is_tie else clear).append(names[votes[0][1]])
    return clear if mine else clear + tied


def is_witnessed(
    checkpoint: Checkpoint, witnesses: Iterable[Update], rules: Rules, standing: Standing
) -> bool:
    """The updates must already have been checked. In an invite-only run, each invitation counts once."""
    naming = [
        update
        for update in witnesses
        if update.checkpoint == checkpoint.id and not bar_against(standing, update.author, update.admission)
    ]
    if rules.invite_only:
        return len({update.admission.author for update in naming if update.admission}) > rules.faults
    votes = Votes(standing, rules)
    invited = {update.admission.author for update in naming if update.admission}
    return votes.of(update.author for update in naming) > votes.faults or (
        len(invited) > 1 and not standing.workers
    )


class Comparison:
    """Compares this node's checksums, or its checkpoints' ids, with those that others' updates carry."""

    def __init__(
        self, rules: Rules, me: bytes, carried: Callable[[Update], bytes | None] = lambda update: update.state
    ) -> None:
        """`carried` gives None for an update that says nothing of what this node holds."""
        self._rules, self._me, self._carried = rules, me, carried
        self._deaf_rounds = rules.staleness
        self._states: dict[bytes, tuple[int, bytes]] = {}  # by seal: its round and this replica's checksum
        self._verdicts: dict[bytes, tuple[int, bool]] = {}  # by author: as of which round, whether it agreed
        self._dissent: dict[bytes, tuple[int, int]] = {}  # by author: since which round, and how many updates
        self._deaf_until, self._votes = -1, Votes(Standing(), rules)

    def record(self, block: Block, state: bytes) -> None:
        self._votes = Votes(block.standing, self._rules)
        for update in block.updates:
            at, own = self._states.get(update.base, (-1, b""))
            if update.author != self._me and at > self._deaf_until and self._carried(update):
                self._verdicts[update.author] = at, self._carried(update) == own
                since, count = self._dissent.pop(update.author, (at, 0))
                if self._carried(update) != own:
                    self._dissent[update.author] = since, count + 1
        self._states[block.id] = block.round, state
        oldest = block.round - self._rules.staleness
        self._states = {seal: entry for seal, entry in self._states.items() if entry[0] >= oldest}
        self._verdicts = {author: entry for author, entry in self._verdicts.items() if entry[0] >= oldest}

    def dissenters(self) -> list[bytes]:
        """Authors that have differed from most of the others for longer than a repair takes."""
        self._dissent = {author: entry for author, entry in self._dissent.items() if author in self._verdicts}
        if 2 * self._votes.of(self._dissent) >= self._votes.of(self._verdicts):
            return []
        return [
            author
            for author, (since, count) in self._dissent.items()
            if count >= REPAIR_ROUNDS
            and self._verdicts[author][0] - since >= self._rules.staleness + REPAIR_ROUNDS
        ]

    @property
    def is_outvoted(self) -> bool:
        """A tie counts: of two peers that disagree, both rebuild, and only the faulty one changes."""
        against = self._votes.of(author for author, (_, agreed) in self._verdicts.items() if not agreed)
        return against > max(self._votes.faults, self._votes.of(self._verdicts) - against)

    def restart(self, round_: int, *, was_right: bool) -> None:
        """Ignores checksums for a while, since their authors may be repairing too. Longer if it was right."""
        self._deaf_rounds = (
            min(2 * self._deaf_rounds, MAX_DEAF_ROUNDS) if was_right else self._rules.staleness
        )
        self._verdicts.clear()
        self._deaf_until = round_ + self._deaf_rounds
