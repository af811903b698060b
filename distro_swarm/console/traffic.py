"""Compares a node's traffic with what dense gradients would take."""

from ..dashboard.baseline import dense_bytes, gradient_bytes
from ..protocol import reports
from .units import size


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
