"""A node's reports as a live view, for a terminal."""

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from ..protocol import reports
from .bars import Bars
from .descriptions import describe, describe_energy
from .pace import Pace, describe_loss
from .traffic import TrafficTally


class LiveView:
    def __init__(self, trains: bool | None, console: Console | None = None) -> None:
        self._trains = trains
        self._console = console or Console(highlight=False)
        self._bars = Bars(self._console)
        self._neighbours = 0
        self._round: reports.RoundDone | None = None
        self._own = Text()
        self._energy, self._pace = "", Pace()
        self._standing = Text()  # its probation, or its privacy budget
        self._traffic = TrafficTally()
        self._live = Live(console=self._console, get_renderable=self._render, refresh_per_second=4)
        self._live.start()

    def _render(self) -> RenderableType:
        lines = [line for line in (self._own, self._standing) if line]
        if done := self._round:
            summary = (
                f"{describe_loss(done).capitalize()} · {len(done.contributors)} contributing · "
                f"{self._neighbours} linked"
            )
            pace = " · ".join(self._pace.describe(done)).capitalize()
            traffic = (line[0].upper() + line[1:] for line in self._traffic.describe(done))
            lines[:0] = map(Text, filter(None, (summary + self._energy, pace, *traffic)))
        return Group(self._bars.view, *lines)

    def report(self, report: reports.Report) -> None:
        self._traffic.note(report)
        match report:
            case reports.Linked():
                self._neighbours = len(report.peers)
            case reports.RoundDone():
                self._pace.note(report)
                self._round = report
                self._bars.show(
                    f"Round {report.round:,}/{report.rounds:,}", report.round, report.rounds, key="run"
                )
            case reports.Energy():
                self._energy = f" · {describe_energy(report)}"
            case reports.Landed():
                self._own = Text(f"Your last update was included in round {report.round:,}.", "green")
            case reports.Lost():
                self._own = Text(f"Your last update was not included: {report.reason}.", "yellow")
            case reports.Probation() | reports.Privacy():
                self._standing = Text(describe(report, self._trains) or "")
                return
            case reports.Published() if self._standing.plain.startswith("On probation"):
                self._standing = Text()
            case reports.Progress():
                self._bars.show(report.label, report.done, report.total)
        if line := describe(report, self._trains):
            style = "yellow" if isinstance(report, reports.Notice) else ""
            self._console.print(Text(line, style), soft_wrap=True)  # a wrapped address could not be copied

    def close(self) -> None:
        self._live.stop()
