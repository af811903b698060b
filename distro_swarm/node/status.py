"""Works out what a node says about itself."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from ..core.view import View
from ..ledger.standing import last_round
from ..net.link_scheduler import LinkScheduler
from ..protocol import reports
from ..protocol.changes import Evaluation
from ..protocol.identity import Identity
from ..protocol.limits import MAX_NAME_CHARS, MAX_SAMPLE_BYTES
from ..protocol.manifest import Rules
from ..protocol.status import LINK_PREFIX_BYTES, Activity, Status


@dataclass(frozen=True)
class Hardware:
    device: str = ""
    joules: Callable[[], float | None] = lambda: None
    kernels: Callable[[int], str | None] = lambda parameters: None  # by the model's size


class SelfReport:
    def __init__(self, rules: Rules, identity: Identity, traffic: LinkScheduler, hardware: Hardware) -> None:
        self._rules, self._identity, self._traffic, self._hardware = rules, identity, traffic, hardware
        self._count, self._patience = 0, rules.patience_seconds
        self._published: deque[tuple[float, int]] = deque(maxlen=32)
        self._held_out: reports.HeldOut | None = None
        self._evaluation: Evaluation | None = None

    def note(self, report: reports.Report) -> None:
        if isinstance(report, reports.Published):
            if not self._is_training():  # or the speed would count the time that it was idle
                self._published.clear()
            self._published.append((time.monotonic(), report.tokens))
        elif isinstance(report, reports.HeldOut):
            self._held_out = report
        elif isinstance(report, reports.Scored):
            samples = tuple(text.encode(errors="replace")[:MAX_SAMPLE_BYTES] for text in report.samples)
            self._evaluation = Evaluation(report.round, tuple(report.scores.items()), samples)

    def _is_training(self) -> bool:
        patience = self._patience
        return bool(self._published) and time.monotonic() - self._published[-1][0] < patience

    def _speed(self, view: View) -> float:
        if len(self._published) < 2 or not self._is_training() or view.head.standing.paused:
            return 0.0
        (first, _), *rest = self._published
        return sum(tokens for _, tokens in rest) / max(rest[-1][0] - first, 1e-3)

    def _activity(self, view: View) -> Activity:
        head = view.head
        if not view.config.trains:
            return "serving"
        if view.position is None or view.is_jumping:
            return "downloading"
        if head.round - view.position.block.round > 2:
            return "catching up"
        if view.is_training:
            return "training"
        if head.is_last(self._rules):
            return "finished"
        return "training" if self._is_training() and not head.standing.paused else "waiting"

    def status(self, view: View, activity: Activity | None = None) -> Status:
        contact, at = view.contact, view.position
        block = at.block if at else view.head
        self._count, self._patience = self._count + 1, view.rules.patience_seconds
        held_out = self._held_out if view.config.tells_held_out else None
        return self._identity.sign(
            Status(
                run=view.manifest.id,
                sequence=(contact.sequence, self._count),
                name=contact.name,
                role=contact.role,
                device=self._hardware.device[:MAX_NAME_CHARS],
                activity=activity or self._activity(view),
                round=block.round,
                seal=block.id,
                state=at.state if at else None,
                tokens_per_second=self._speed(view),
                sent=self._traffic.sent,
                received=self._traffic.received,
                joules=self._hardware.joules(),
                rounds=last_round(view.head.standing, self._rules),
                network_wait=view.network_wait,
                held_out=(held_out.round, held_out.loss) if held_out else None,
                links=b"".join(peer[:LINK_PREFIX_BYTES] for peer in list(view.neighbours)[:32]),
                by_source=tuple(held_out.sources.items()) if held_out else (),
                evaluation=self._evaluation,
                successor=view.successor,
                stage=view.config.stage,
                stage_speed=min(view.stage_speed, 1e30),
                may_move=view.config.may_move,
            ).as_of(view.manifest.release)
        )
