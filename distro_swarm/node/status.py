"""Works out what a node says about itself."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from ..core import jobs
from ..core.core import Core
from ..ledger.standing import last_round
from ..protocol import reports
from ..protocol.identity import Identity
from ..protocol.limits import MAX_NAME_CHARS
from ..protocol.status import LINK_PREFIX_BYTES, Activity, Status
from ..transport.bandwidth import Meter


@dataclass(frozen=True)
class Hardware:
    device: str = ""
    joules: Callable[[], float | None] = lambda: None
    kernels: Callable[[int], str | None] = lambda parameters: None  # by the model's size


class SelfReport:
    def __init__(self, core: Core, identity: Identity, meter: Meter, hardware: Hardware) -> None:
        self._core, self._identity, self._meter, self._hardware = core, identity, meter, hardware
        self._count = 0
        self._published: deque[tuple[float, int]] = deque(maxlen=32)
        self._held_out: tuple[int, float] | None = None

    def note(self, report: reports.Report) -> None:
        if isinstance(report, reports.Published):
            if not self._is_training():  # or the speed would count the time that it was idle
                self._published.clear()
            self._published.append((time.monotonic(), report.tokens))
        elif isinstance(report, reports.HeldOut):
            self._held_out = report.round, report.loss

    def _is_training(self) -> bool:
        patience = self._core.manifest.rules.patience_seconds
        return bool(self._published) and time.monotonic() - self._published[-1][0] < patience

    def _speed(self) -> float:
        if len(self._published) < 2 or not self._is_training() or self._core.ledger.head.standing.paused:
            return 0.0
        (first, _), *rest = self._published
        return sum(tokens for _, tokens in rest) / max(rest[-1][0] - first, 1e-3)

    def _activity(self) -> Activity:
        scheduler, head, rules = self._core.scheduler, self._core.ledger.head, self._core.manifest.rules
        if scheduler is None:
            return "serving"
        if scheduler.at is None or self._core.keeper.is_jumping(time.monotonic()):
            return "downloading"
        if head.round - scheduler.at.block.round > 2:
            return "catching up"
        if isinstance(scheduler.job, jobs.Train):
            return "training"
        if head.is_last(rules):
            return "finished"
        return "training" if self._is_training() and not head.standing.paused else "waiting"

    def status(self, activity: Activity | None = None) -> Status:
        core = self._core
        contact, at = core.overlay.contact, core.scheduler.at if core.scheduler else None
        block = at.block if at else core.ledger.head
        self._count += 1
        return self._identity.sign(
            Status(
                run=core.manifest.id,
                sequence=(contact.sequence, self._count),
                name=contact.name,
                role=contact.role,
                device=self._hardware.device[:MAX_NAME_CHARS],
                activity=activity or self._activity(),
                round=block.round,
                seal=block.id,
                state=at.state if at else None,
                tokens_per_second=self._speed(),
                sent=self._meter.sent,
                received=self._meter.received,
                joules=self._hardware.joules(),
                rounds=last_round(core.ledger.head.standing, core.manifest.rules),
                network_wait=core.idleness.share,
                held_out=self._held_out,
                links=b"".join(peer[:LINK_PREFIX_BYTES] for peer in list(core.neighbours.by_key)[:32]),
            )
        )
