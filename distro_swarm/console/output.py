"""A node's reports as JSON lines, or as plain lines for a log file."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Protocol

import msgspec

from ..dashboard.baseline import dense_bytes, gradient_bytes
from ..protocol import reports
from ..protocol.text import printable
from .descriptions import describe, describe_energy
from .units import size

ROUND_LINE_SECONDS = 2.0
PROGRESS_LINE_SECONDS = 5.0
ENERGY_LINE_SECONDS = 600.0


class Output(Protocol):
    def report(self, report: reports.Report) -> None: ...


def compared(baseline: int, actual: int, less: str = "less", more: str = "more") -> str:
    factor = max(baseline / actual, actual / baseline)
    return f"{factor:,.{1 if factor < 10 else 0}f}× {less if actual <= baseline else more}"


class TrafficTally:
    """This node's traffic since it started, against dense gradients in the rounds since it began to train."""

    def __init__(self) -> None:
        self._run: reports.Joined | None = None
        self._has_trained = False
        self._newest = self._rounds = 0

    def note(self, report: reports.Report) -> None:
        match report:
            case reports.Joined():  # also after a pause, when the node's counters start again
                self._run, self._has_trained, self._rounds = report, False, 0
            case reports.Published():
                self._has_trained = True
            case reports.RoundDone() if report.round > self._newest:  # a round that is redone counts once
                self._newest = report.round
                self._rounds += self._has_trained

    def describe(self, done: reports.RoundDone) -> list[str]:
        text = f"sent {size(done.sent)}, received {size(done.received)}"
        if not (run := self._run):
            return [text]
        if self._rounds and (moved := done.sent + done.received):
            ratio = compared(dense_bytes(run.parameters, self._rounds), moved)
            text += f", in all {ratio} than dense bf16 over {self._rounds:,} round{'s' * (self._rounds > 1)}"
        update = compared(gradient_bytes(run.parameters), run.payload_bytes, "smaller", "larger")
        return [f"updates {update} than gradients", text]


class JsonLines:
    def report(self, report: reports.Report) -> None:
        print(json.dumps(msgspec.to_builtins(report)), flush=True)


class PlainLines:
    def __init__(self, trains: bool | None) -> None:
        self._trains = trains
        self._own = ""
        self._traffic = TrafficTally()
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
            case reports.Landed():
                self._own = f"; your last update was included in round {report.round:,}"
            case reports.Lost():
                self._own = f"; your last update was not included: {report.reason}"
            case reports.RoundDone() if report.round == report.rounds or self._is_due("", ROUND_LINE_SECONDS):
                traffic = "; ".join(self._traffic.describe(report))
                return (
                    f"Round {report.round:,}/{report.rounds:,}: loss {report.loss:.4f}, "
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
