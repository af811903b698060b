"""A node's reports in words."""

from typing import TYPE_CHECKING

from ..protocol import reports
from ..protocol.text import printable
from .units import size

if TYPE_CHECKING:
    from ..node.resources.ways_to_train import WayToTrain


def describe_way(way: "WayToTrain") -> str:
    name = {"whole": "The whole model", "streamed": "Streaming", "stage": "One stage (--stage auto)"}[way.way]
    if not way.tokens_per_second:
        return f"{name} does not fit."
    mode = f" in the {way.mode} mode" if way.way != "streamed" else ""
    needed = f" Full speed takes {8 * way.upload_needed / 1e6:,.0f} Mbit/s." if way.limit == "upload" else ""
    speed = f"about {way.tokens_per_second:,.0f} tokens a second"
    return f"{name}{mode} gives {speed}, limited by {way.limit}.{needed}"


def describe_needs(needs: reports.Needs) -> str:
    hourly = needs.round_bytes_per_peer * 3600 / needs.round_seconds
    return (
        f"It needs at least {size(needs.memory)} of memory and {size(needs.disk)} of disk, "
        f"a first download of up to {size(needs.download)} with the log, "
        f"and then {size(hourly)} or more an hour for each peer in the run."
    )


def describe_energy(energy: reports.Energy) -> str:
    return f"{energy.joules / 3.6e6:.3f} kWh used"


def describe(report: reports.Report, trains: bool | None) -> str | None:
    """The reports that deserve a line of their own. `trains` is None for the demo, which sums up itself."""
    match report:
        case reports.Listening():
            lines = [f"{'Others can join through this peer' if trains else 'Peers join with'}:"]
            lines.append(f"  distro-peer join {report.address}")
            return "\n".join([*lines, *([f"Dashboard: {report.dashboard}"] if report.dashboard else [])])
        case reports.Joined():
            return (
                f"Run {printable(report.name)} ({report.run[:8]}): {report.parameters:,} parameters, "
                f"{report.rounds:,} rounds, updates of {size(report.payload_bytes)}."
                f"{f' This peer holds stage {report.stage}.' if report.stage else ''}"
            )
        case reports.Needs():
            return describe_needs(report)
        case reports.HeldOut():
            each = ", ".join(f"{name} {loss:.4f}" for name, loss in report.sources.items())
            return f"Round {report.round:,}: held-out loss {report.loss:.4f}" + (each and f" ({each})")
        case reports.Scored():
            scores = ", ".join(f"{task} {score:.4f}" for task, score in report.scores.items())
            samples = (f"  | {printable(text)}" for text in report.samples)
            return "\n".join([f"Round {report.round:,}: evaluated{scores and f'; {scores}'}", *samples])
        case reports.Excluded():
            return f"Round {report.round:,}: {report.peer_id} is out of the run: {report.message}."
        case reports.Probation():
            work = f"{report.shown} of {report.needed} rounds of work shown"
            return f"On probation: {work}, and {report.approval:.0%} of the approval that it needs."
        case reports.Privacy():
            return f"Privacy spent: epsilon {report.spent:.3f} of {report.epsilon:g}, delta {report.delta:g}."
        case reports.Admitted():
            return f"Round {report.round:,}: {report.peer_id} is admitted, and its updates now count."
        case reports.Notice():
            return printable(report.message)
        case reports.Finished() if trains is None:
            return None
        case reports.Finished(state=None):
            return (
                f"The run finished at round {report.round:,}. This node goes on serving it; Ctrl-C stops it."
            )
        case reports.Finished(state=str(state)):
            return (
                f"Finished at round {report.round:,} with weights {state[:16]}. "
                "Next, with the same --home: distro-peer export DIR"
            )
    return None
