"""What can be concluded from peers' own word: whether replicas agree, losses and scores, who is linked."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from statistics import median

from ...core.view import View
from ...ledger.chain import Block
from ...ledger.changes import sources_in
from ...protocol.changes import Evaluation
from ...protocol.errors import FormatError
from ...protocol.status import LINK_PREFIX_BYTES, Status
from ...store.log import Log
from ...train.spec import EvaluationSpec, TaskSpec
from ..stats import Verdict
from .chain import bounded
from .history import History

HELD_OUT, BY_SOURCE, SCORE = "loss/held_out", "held_out/", "eval/"  # the names of curves, and how they start
OPEN_ROUNDS = 8
MAX_LINKS = 4_096


def verdicts(blocks: Sequence[Block], statuses: Iterable[Status]) -> dict[bytes, Verdict]:
    """Each author's checksum against the others', at the newest of `blocks` (newest first) that two name.

    Where no checksum has a majority, all differ.
    """
    states: dict[bytes, dict[int, dict[bytes, bytes]]] = defaultdict(lambda: defaultdict(dict))
    for block in reversed(blocks):  # by seal, stage and author
        for update in block.updates:
            for stage, state in ((update.stage, update.state), *enumerate(update.stage_states, 1)):
                states[update.base][stage][update.author] = state
    for status in statuses:
        if status.state:
            states[status.seal][status.stage][status.author] = status.state
    found: dict[bytes, Verdict] = {}
    for named in (named for block in blocks for named in states[block.id].values()):
        if len(named) > 1:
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


class Poll:
    """The median of what nodes measured in each round, so that one wrong figure does not show."""

    def __init__(self, view: View, log: Log, history: History) -> None:
        self._log, self._history = log, history
        self._values: dict[str, dict[int, dict[bytes, float]]] = defaultdict(
            dict
        )  # by curve, round and author
        self._changed: set[tuple[str, int]] = set()
        self.plan: EvaluationSpec | None = None
        self.samples: tuple[int, list[str]] | None = None
        with suppress(FormatError):  # a bootstrap may serve a task that it cannot read
            self.plan = TaskSpec.of(view.manifest).evaluation

    def _note(self, name: str, author: bytes, round_: int, value: float) -> None:
        rounds = self._values[name]
        is_open = len(rounds) < OPEN_ROUNDS or round_ >= min(rounds)
        if is_open and rounds.get(round_, {}).get(author) != bounded(value):
            rounds.setdefault(round_, {})[author] = bounded(value)
            self._changed.add((name, round_))
            if len(rounds) > OPEN_ROUNDS:
                del rounds[min(rounds)]

    def note_held_out(
        self, view: View, author: bytes, round_: int, loss: float, by_source: Mapping[str, float]
    ) -> None:
        at, rules = round_ - view.chain[0].round, view.manifest.rules
        if at < len(view.chain) and (
            view.chain[at].is_measured(rules) if at >= 0 else round_ % view.rules.checkpoint_every == 0
        ):
            self._note(HELD_OUT, author, round_, loss)
            for source in sources_in(view.head.standing, view.manifest):
                if source.name in by_source:
                    self._note(BY_SOURCE + source.name, author, round_, by_source[source.name])

    def _note_evaluation(self, view: View, author: bytes, evaluation: Evaluation) -> None:
        """Anyone can claim a score. Text is shown only from this node, or from one that the host named."""
        named = view.head.standing.settings.evaluator
        is_believed = author in (named, view.contact.author)
        if self.plan is None or evaluation.round > view.head.round or (named and not is_believed):
            return
        for task, score in evaluation.scores:
            if task in self.plan.task_names:
                self._note(SCORE + task, author, evaluation.round, score)
        if is_believed:
            self.samples = evaluation.round, [text.decode(errors="ignore") for text in evaluation.samples]

    def hear(self, view: View, status: Status) -> None:
        has_held_out = status.held_out and status.author not in self._values[HELD_OUT].get(
            status.held_out[0], ()
        )
        if (has_held_out or status.evaluation) and self._log.round_of(status.seal) == status.round:
            if status.held_out and status.held_out[0] <= status.round:
                self.note_held_out(view, status.author, *status.held_out, dict(status.by_source))
            if status.evaluation:
                self._note_evaluation(view, status.author, status.evaluation)

    def undo_after(self, round_: int) -> None:
        for name, rounds in self._values.items():
            self._values[name] = {at: values for at, values in rounds.items() if at <= round_}

    def save(self) -> Iterator[tuple[int, dict[str, float]]]:
        changed, self._changed = self._changed, set()
        for name, round_ in sorted(changed):
            if values := self._values[name].get(round_):
                value = median(values.values())
                if name != HELD_OUT:
                    self._history.add_point(name, round_, value)
                elif not self._history.add_held_out(round_, value, len(values)):
                    continue
                yield round_, {name: value}
