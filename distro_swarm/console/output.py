"""A node's reports as JSON lines, or as plain lines for a log file."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Protocol

import msgspec

from ..protocol import reports
from ..protocol.text import printable
from .descriptions import describe, describe_energy
from .pace import Pace, describe_loss
from .traffic import TrafficTally

ROUND_LINE_SECONDS = 2.0
PROGRESS_LINE_SECONDS = 5.0
ENERGY_LINE_SECONDS = 600.0


class Output(Protocol):
    def report(self, report: reports.Report) -> None: ...


class JsonLines:
    def report(self, report: reports.Report) -> None:
        print(json.dumps(msgspec.to_builtins(report)), flush=True)


class PlainLines:
    def __init__(self, trains: bool | None) -> None:
        self._trains = trains
        self._own = ""
        self._traffic = TrafficTally()
        self._pace = Pace()
        self._due: dict[str, float] = {}

    def _is_due(self, topic: str, seconds: float) -> bool:
        now = time.monotonic()
        if is_due := now >= self._due.get(topic, now):
            self._due[topic] = now + seconds
        return is_due

    def _line(self, report: reports.Report) -> str | None:
        match report:
            case reports.Energy() if self._is_due("energy", ENERGY_LINE_SECONDS):
                return describe_energy(report)
            case reports.Probation() | reports.Privacy() if not self._is_due("own", ROUND_LINE_SECONDS):
                return None
            case reports.Landed():
                self._own = f"; your last update was included in round {report.round:,}"
            case reports.Lost():
                self._own = f"; your last update was not included: {report.reason}"
            case reports.RoundDone() if report.round == report.rounds or self._is_due("", ROUND_LINE_SECONDS):
                traffic = "; ".join(
                    [*filter(None, [", ".join(self._pace.describe(report))]), *self._traffic.describe(report)]
                )
                return (
                    f"Round {report.round:,}/{report.rounds:,}: {describe_loss(report)}, "
                    f"{len(report.contributors)} contributing; {traffic}{self._own}"
                )
            case reports.Progress() if (
                self._is_due(report.label, PROGRESS_LINE_SECONDS) or report.done == report.total
            ):
                return printable(report.label) + (
                    f": {report.done / report.total:.0%}" if report.total else ""
                )
        return describe(report, self._trains)

    def report(self, report: reports.Report) -> None:
        self._traffic.note(report)
        if isinstance(report, reports.RoundDone):
            self._pace.note(report)
        if line := self._line(report):
            print(line, flush=True)


@contextmanager
def output_for(*, as_json: bool, trains: bool | None) -> Iterator[Output]:
    if as_json:
        yield JsonLines()
    elif sys.stdout.isatty():
        from .live import LiveView

        with closing(LiveView(trains)) as view:
            yield view
    else:
        yield PlainLines(trains)
