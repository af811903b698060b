"""Stats as Prometheus metrics. Sums over the chain are gauges, since a reorganisation can lower them."""

from collections.abc import Callable, Iterator
from typing import get_args

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from .stats import AllIn, Peer, Phase, Stats

METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_PEER_GAUGES: dict[str, tuple[str, Callable[[Peer], float | None]]] = {
    "online": ("Whether the peer is online", lambda peer: peer.online),
    "credited_tokens": ("Its tokens in the log", lambda peer: peer.credit.tokens if peer.credit else None),
    "last_round": (
        "Its latest round in the log",
        lambda peer: peer.credit.last_round if peer.credit else None,
    ),
    "tokens_per_second": ("Its speed (self-reported)", lambda peer: peer.reported.tokens_per_second),
}
_ALL_IN_GAUGES: dict[str, tuple[str, Callable[[AllIn], float | None]]] = {
    "ratio": ("Dense bf16 exchange over all bytes sent and received (self-reported)", lambda one: one.ratio),
    "sent_bytes": ("All that trainers sent in the window (self-reported)", lambda one: one.sent),
    "received_bytes": ("All that trainers received in the window (self-reported)", lambda one: one.received),
    "dense_bytes": ("One bf16 gradient each way for each trainer-round", lambda one: one.dense),
    "trainer_rounds": ("Each trainer's rounds in the window, summed", lambda one: one.trainer_rounds),
    "since_timestamp_seconds": ("The window's start: when this node first watched", lambda one: one.since),
}


def _run_gauges(stats: Stats) -> list[tuple[str, str, float | None]]:
    progress, swarm, traffic = stats.progress, stats.swarm, stats.traffic
    return [
        ("round", "The newest round in this node's log", progress.round),
        ("planned_rounds", "The round at which the run ends", stats.run.rounds),
        ("updates", "Updates in the log", progress.updates),
        ("tokens", "Tokens credited in the log", progress.tokens),
        ("loss", "Training loss in the newest round (self-reported)", progress.loss),
        ("held_out_loss", "Latest held-out loss (self-reported)", next(reversed(stats.held_out.value), None)),
        ("rate", "The newest round's step size", progress.rate),
        ("epochs", "Passes over the swarm's data", progress.epochs),
        ("tokens_per_second", "Credited tokens a second, lately", progress.tokens_per_second),
        ("round_seconds", "Mean duration of the latest rounds", progress.round_seconds),
        ("remaining_seconds", "Time left at that pace", progress.seconds_left),
        ("last_round_timestamp_seconds", "When this node's log last grew", progress.last_round_at),
        ("trainers", "Trainers online", swarm.trainers),
        ("bootstraps", "Bootstraps online", swarm.bootstraps),
        ("replicas_agreeing", "Replicas with the majority's checksum (self-reported)", swarm.agreeing),
        ("replicas_differing", "Replicas with another checksum (self-reported)", swarm.differing),
        ("update_bytes", "The most that one update carries", traffic.update),
        ("all_reduce_round_bytes", "What a trainer would send a round in a bf16 ring", traffic.all_reduce),
        ("update_ratio", "A bf16 gradient's size over one update's", traffic.update_ratio),
        ("trainer_round_sent_bytes", "What the median trainer sends a round (self-reported)", traffic.sent),
        *(
            (f"all_in_{name}", help_, read(traffic.all_in) if traffic.all_in else None)
            for name, (help_, read) in _ALL_IN_GAUGES.items()
        ),
    ]


def _labelled(name: str, help_: str, rows: list[tuple[dict[str, str], float | None]]) -> Metric:
    family = GaugeMetricFamily(f"distro_{name}", help_)
    for labels, value in rows:
        if value is not None:
            family.add_sample(family.name, labels, value)
    return family


class _Collector:
    def __init__(self, stats: Stats) -> None:
        self._stats = stats

    def collect(self) -> Iterator[Metric]:
        stats, node = self._stats, self._stats.node
        run = {"run": stats.run.id, "name": stats.run.name, "node": node.id, "role": node.role}
        yield _labelled("run_info", "The run, and the node that answers", [(run, 1)])
        phases = [({"phase": phase}, phase == stats.progress.phase) for phase in get_args(Phase)]
        yield _labelled("phase", "What the run is doing", list(phases))
        for name, help_, value in _run_gauges(stats):
            yield _labelled(name, help_, [({}, value)])
        yield _labelled("alert", "What is going wrong", [({"kind": one.kind}, 1) for one in stats.alerts])
        yield _labelled(
            "source_held_out_loss",
            "Latest held-out loss on one source (self-reported)",
            [({"source": name}, curve.value[-1]) for name, curve in stats.held_out_by_source.items()],
        )
        scores = stats.evaluation.scores if stats.evaluation else {}
        yield _labelled(
            "score",
            "Latest benchmark score (self-reported)",
            [({"task": name}, curve.value[-1]) for name, curve in scores.items()],
        )
        yield CounterMetricFamily("distro_reorgs", "Reorganisations seen", stats.progress.reorgs)
        yield CounterMetricFamily("distro_node_sent_bytes", "Sent by this node", node.sent)
        yield CounterMetricFamily("distro_node_received_bytes", "Received by this node", node.received)
        descriptions = [
            {"peer": peer.id, "name": peer.reported.name, "device": peer.reported.device, "role": peer.role}
            for peer in stats.peers
        ]
        yield _labelled(
            "peer_info", "A peer's description (self-reported)", [(one, 1) for one in descriptions]
        )
        for name, (help_, read) in _PEER_GAUGES.items():
            yield _labelled(f"peer_{name}", help_, [({"peer": peer.id}, read(peer)) for peer in stats.peers])


def render_metrics(stats: Stats) -> bytes:
    return generate_latest(_Collector(stats))
