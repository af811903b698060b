"""Turns what an observer knows into the records that a dashboard serves."""

from collections.abc import Sequence
from contextlib import suppress
from statistics import median

from ...core.reporting import rate_at
from ...core.staging import holder_of
from ...core.view import View
from ...ledger.changes import sources_in
from ...ledger.deal import epochs_of, source_uses
from ...net.link_scheduler import LinkScheduler
from ...net.pipeline.balance import stage_speeds
from ...protocol.address import Address, decode_address
from ...protocol.errors import FormatError
from ...protocol.identity import peer_id
from ...protocol.manifest import Manifest
from ...protocol.records import Credit
from ...protocol.standing import REASONS, Bar
from ...protocol.status import Status
from ...train.installation import tool_commands
from ...train.spec import TaskSpec, UNetSpec
from .. import stats
from ..baseline import dense_bytes, gradient_bytes
from .admission import admission_of
from .history import PeerRecord
from .observer import Observer
from .orders import barred, plan_of
from .peers import Member, legible
from .reports import BY_SOURCE, SCORE, links_among, verdicts

CHART_POINTS = 512
RECENT_ROUNDS = 128
PACE_ROUNDS = 32  # the latest timed ones among the recent
COMPARED_ROUNDS = 16
PEER_ROUNDS = 48
MAX_LISTED = 2_048
LISTED_EVENTS = 100
NETWORK_LIMITED = 0.2


def join_command(view: View, own: Sequence[Address]) -> str | None:
    """Only ever through a bootstrap, whose address is meant to be public. A relay may be a volunteer."""
    options = [] if view.config.trains else list(own)
    for key in () if options else (*(seed.key for seed in view.config.seeds), *view.neighbours):
        contact = view.neighbours[key].contact if key in view.neighbours else None
        if contact and contact.role == "bootstrap":
            options += [seed for seed in view.config.seeds if seed.key == key]
            for text in contact.addresses:
                with suppress(FormatError):
                    options += [address for address in [decode_address(text)] if address.key == key]
    invite = " --invite TOKEN" * view.manifest.rules.invite_only
    return next((f"distro-peer join {address}{invite}" for address in options if not address.relay), None)


def _extras(manifest: Manifest) -> list[str]:
    """`hf` always, since it is small and an export is loaded with it."""
    extras = ["hf"]
    with suppress(FormatError):  # a bootstrap may serve a task that it cannot read
        spec = TaskSpec.of(manifest)
        extras += ["data"] * spec.private + ["diffusion"] * isinstance(spec.model, UNetSpec)
    return extras


def _reported(member: Member | None) -> stats.Reported:
    if member is None:
        return stats.Reported("", "")
    name, device, status = member.record.name, member.record.device, member.status
    if status is None:
        return stats.Reported(name, device)
    speed = round(status.tokens_per_second, 1) if member.is_online and status.role == "trainer" else None
    return stats.Reported(
        name, device, status.round, speed, status.sent, status.received, status.joules, status.stage or None
    )


def _exclusion(bar: Bar | None, credit: Credit | None) -> stats.Exclusion | None:
    return (
        stats.Exclusion(bar.round, bar.reason, REASONS[bar.reason], credit.forfeited if credit else 0)
        if bar
        else None
    )


def _peers(view: View, observer: Observer) -> dict[bytes, stats.Peer]:
    """By credit. Ties go by key, so that every node gives the same ranks."""
    members, credits = observer.roster.members, observer.credit.latest.credits
    statuses = [member.status for member in members.values() if member.status]
    replicas = verdicts(list(view.head.ancestry(COMPARED_ROUNDS)), statuses)
    ranked = sorted(credits, key=lambda key: (-credits[key].tokens, key))
    peers, bars = {}, barred(view)
    for rank, key in enumerate([*ranked, *sorted(members.keys() - credits.keys())], 1):
        member, credit = members.get(key), credits.get(key)
        peers[key] = stats.Peer(
            id=peer_id(key),
            role=member.record.role if member else "trainer",
            state=member.record.state if member else bars.get(key, "unknown"),
            online=member is not None and member.is_online,
            first_seen=round(member.record.first_seen) if member else None,
            last_seen=round(member.record.last_seen) if member else None,
            replica=replicas.get(key),
            credit=stats.Credited(rank, credit.tokens, credit.updates, credit.last_round) if credit else None,
            reported=_reported(member),
            excluded=_exclusion(view.head.standing.bar_on.get(key), credit),
        )
    return peers


def _progress(
    view: View, observer: Observer, recent: stats.Rounds, last_round: int, now: float
) -> stats.Progress:
    head, rules, phase = view.head, view.rules, observer.phase(view, now)
    pace = observer.history.pace(PACE_ROUNDS, 2 * rules.patience_seconds, after=head.round - RECENT_ROUNDS)
    seconds, speed = pace or (None, None)
    is_moving = phase == "training" and seconds is not None
    return stats.Progress(
        phase=phase,
        round=head.round,
        seal=head.id.hex(),
        credit_round=observer.credit.latest.round,
        updates=head.totals.updates,
        tokens=head.totals.tokens,
        loss=(recent.loss[-1] or None) if recent.loss else None,
        last_round_at=observer.last_round_at,
        round_seconds=seconds,
        tokens_per_second=speed if is_moving or phase == "finished" else None,
        seconds_left=(seconds or 0) * (last_round - head.round) if is_moving else None,
        reorgs=observer.reorgs,
        rate=rate_at(head, view.manifest) if head.round else None,
        epochs=epochs_of(view.deal, sources_in(head.standing, view.manifest)),
    )


def _all_in(records: list[PeerRecord], parameters: int, since: float) -> stats.AllIn:
    sent, received = round(sum(one.sent for one in records)), round(sum(one.received for one in records))
    rounds = sum(one.rounds for one in records)
    dense = dense_bytes(parameters, rounds)
    ratio = dense / (sent + received) if rounds and sent + received else None
    return stats.AllIn(since, rounds, sent, received, dense, ratio)


def _traffic(view: View, observer: Observer, recent: stats.Rounds) -> stats.Traffic:
    manifest, members = view.manifest, observer.roster.members.values()
    gradient = gradient_bytes(manifest.parameters)
    update = view.head.standing.settings.payload_bytes or manifest.payload_bytes
    ring = round(median(recent.trainers[-PACE_ROUNDS:])) if recent.trainers else 0
    records = observer.roster.traffic_records()
    measured = [one for one in records if one.rounds and one.state != "gone"]
    statuses = [one.status for one in members if one.is_online and one.status]
    waits = [status.network_wait for status in statuses if status.network_wait is not None]
    wait = round(median(waits), 3) if waits else None
    return stats.Traffic(
        network_wait=wait,
        limited_by=None if wait is None else "network" if wait > NETWORK_LIMITED else "compute",
        update=update,
        gradient=gradient,
        all_reduce=2 * (ring - 1) * gradient // ring if ring > 1 else None,
        sent=round(median(one.sent / one.rounds for one in measured)) if measured else None,
        received=round(median(one.received / one.rounds for one in measured)) if measured else None,
        update_ratio=gradient / update,
        all_in=_all_in(records, manifest.parameters, observer.traffic_since),
    )


def _evaluation(observer: Observer) -> stats.Evaluation | None:
    if (plan := observer.poll.plan) is None:
        return None
    round_, texts = observer.poll.samples or (None, [])
    samples = [stats.Sample(*pair) for pair in zip(plan.prompts, texts, strict=False)]
    return stats.Evaluation(observer.history.series(SCORE), round_, samples)


def _stages(view: View, statuses: Sequence[Status]) -> list[stats.Stage]:
    stages = view.manifest.stages
    heard = {status.author: holder_of(status, len(stages)) for status in statuses}
    holders = {key: one for key, one in heard.items() if one and one.is_ready}
    speeds, is_measured = stage_speeds(holders, len(stages)), any(one.speed for one in holders.values())
    return [
        stats.Stage(
            stage.first_layer,
            stage.parameters,
            sum(one.stage == number for one in holders.values()),
            round(speed, 1) if is_measured else None,
            speed == min(speeds) < max(speeds),
        )
        for number, (stage, speed) in enumerate(zip(stages, speeds, strict=True), 1)
    ]


class Snapshot:
    """`stats` is of one moment, and safe to hand to another thread."""

    def __init__(
        self,
        view: View,
        observer: Observer,
        traffic: LinkScheduler,
        addresses: Sequence[Address],
        now: float,
        source: str | None = None,
    ) -> None:
        self._view, self._observer, self._peers = view, observer, _peers(view, observer)
        history, members = observer.history, observer.roster.members
        manifest, me, peers = view.manifest, view.contact, self._peers.values()
        wanted = set(sorted(self._peers, key=lambda key: not self._peers[key].online)[:MAX_LISTED])
        listed = [key for key in self._peers if key in wanted]
        online = {key: position for position, key in enumerate(listed) if self._peers[key].online}
        statuses = [
            status for key in (me.author, *online) if key in members and (status := members[key].status)
        ]
        recent = history.rounds(RECENT_ROUNDS, after=view.head.round - RECENT_ROUNDS)
        plan = plan_of(view)
        self.stats = stats.Stats(
            at=observer.wall(),
            node=stats.NodeInfo(
                peer_id(me.author), legible(me.name), me.role, traffic.sent, traffic.received
            ),
            run=stats.RunInfo(
                manifest.id.hex(),
                legible(manifest.name),
                plan.rounds,
                manifest.parameters,
                manifest.rules.min_peers,
                join_command(view, addresses),
                install=tool_commands(source, _extras(manifest)) if source else {},
                round_needs=manifest.rules.faults + 1,
                ended=plan.ended,
                planned=plan.planned,
                pending=plan.pending,
            ),
            progress=_progress(view, observer, recent, plan.rounds, now),
            traffic=_traffic(view, observer, recent),
            swarm=stats.Swarm(
                trainers=sum(peer.online and peer.role == "trainer" for peer in peers),
                bootstraps=sum(peer.online and peer.role == "bootstrap" for peer in peers),
                known=len(peers),
                agreeing=sum(peer.replica == "agrees" for peer in peers),
                differing=sum(peer.replica == "differs" for peer in peers),
            ),
            peers=[self._peers[key] for key in listed],
            links=links_among(online, statuses),
            events=history.events(LISTED_EVENTS),
            history=history.rounds(CHART_POINTS),
            recent=recent,
            held_out=history.held_out(),
            held_out_by_source=history.series(BY_SOURCE),
            data=[
                stats.DataSource(*use)
                for use in source_uses(view.deal, sources_in(view.head.standing, manifest))
            ],
            evaluation=_evaluation(observer),
            admission=admission_of(view),
            stages=_stages(view, statuses),
            alerts=[stats.Alert(*alert) for alert in view.alerts],
        )

    def detail(self, key: bytes) -> stats.PeerDetail | None:
        if (peer := self._peers.get(key)) is None:
            return None
        view, history, tally = self._view, self._observer.history, self._observer.credit.latest
        curve = history.credit_of(key)
        if key in tally.credits and tally.round > max(curve.round, default=0):
            curve = stats.Curve([*curve.round, tally.round], [*curve.value, tally.credits[key].tokens])
        blocks = [block for block in view.head.ancestry(PEER_ROUNDS) if block.updates][::-1]
        tokens: list[float] = [
            sum(
                block.tokens_of(update, view.manifest.rules)
                for update in block.updates
                if update.author == key
            )
            for block in blocks
        ]
        return stats.PeerDetail(
            peer=peer,
            credit=curve,
            recent=stats.Curve([block.round for block in blocks], tokens),
            events=history.events(LISTED_EVENTS, peer.id),
        )
