"""What can be concluded from peers' own word: whether replicas agree, the held-out loss, who is linked."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import median

from ...core.view import View
from ...ledger.chain import Block
from ...ledger.standing import last_round
from ...protocol.status import LINK_PREFIX_BYTES, Status
from ...store.log import Log
from ..stats import Verdict
from .chain import bounded
from .history import History

OPEN_HELD_OUT_ROUNDS = 8
MAX_LINKS = 4_096


def verdicts(blocks: Sequence[Block], statuses: Iterable[Status]) -> dict[bytes, Verdict]:
    """Each author's checksum against the others', at the newest of `blocks` (newest first) that two name.

    Where no checksum has a majority, all differ.
    """
    states: dict[bytes, dict[bytes, bytes]] = defaultdict(dict)  # by seal, then by author
    for block in reversed(blocks):
        for update in block.updates:
            states[update.base][update.author] = update.state
    for status in statuses:
        if status.state:
            states[status.seal][status.author] = status.state
    found: dict[bytes, Verdict] = {}
    for block in blocks:
        if len(named := states[block.id]) > 1:
            [(commonest, count)] = Counter(named.values()).most_common(1)
            majority = commonest if 2 * count > len(named) else None
            for author in named.keys() - found.keys():
                found[author] = "agrees" if named[author] == majority else "differs"
    return found


def links_among(positions: Mapping[bytes, int], statuses: Iterable[Status]) -> list[tuple[int, int]]:
    """Links that either end reports. If there are too many, those of the first statuses."""
    by_prefix = {key[:LINK_PREFIX_BYTES]: position for key, position in positions.items()}
    links: set[tuple[int, int]] = set()
    for status in statuses:
        if (one := positions.get(status.author)) is not None:
            for at in range(0, len(status.links), LINK_PREFIX_BYTES):
                other = by_prefix.get(status.links[at : at + LINK_PREFIX_BYTES], one)
                if other != one:
                    links.add((one, other) if one < other else (other, one))
        if len(links) >= MAX_LINKS:
            break
    return sorted(links)


class HeldOutPoll:
    """The median of what trainers measured at each checkpoint, so that one wrong figure does not show."""

    def __init__(self, log: Log, history: History) -> None:
        self._log, self._history = log, history
        self._losses: dict[int, dict[bytes, float]] = {}
        self._changed: set[int] = set()

    def note(self, view: View, author: bytes, round_: int, loss: float) -> None:
        rules, head = view.manifest.rules, view.head
        is_measured_there = round_ % rules.checkpoint_every == 0 or round_ == last_round(head.standing, rules)
        is_open = len(self._losses) < OPEN_HELD_OUT_ROUNDS or round_ >= min(self._losses)
        if is_measured_there and is_open and round_ <= head.round:
            self._losses.setdefault(round_, {})[author] = bounded(loss)
            self._changed.add(round_)
            if len(self._losses) > OPEN_HELD_OUT_ROUNDS:
                del self._losses[min(self._losses)]

    def hear(self, view: View, status: Status) -> None:
        if status.held_out and status.author not in self._losses.get(status.held_out[0], ()):
            round_, loss = status.held_out
            if round_ <= status.round and self._log.round_of(status.seal) == status.round:
                self.note(view, status.author, round_, loss)

    def undo_after(self, round_: int) -> None:
        self._losses = {at: losses for at, losses in self._losses.items() if at <= round_}

    def save(self) -> Iterator[tuple[int, float]]:
        changed, self._changed = self._changed, set()
        for round_ in sorted(changed & self._losses.keys()):
            loss = median(self._losses[round_].values())
            if self._history.add_held_out(round_, loss, len(self._losses[round_])):
                yield round_, loss
