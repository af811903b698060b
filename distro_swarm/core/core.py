"""A whole node as `handle(event, now) -> actions`. Real nodes and the simulator run this same object."""

import logging
import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from random import Random
from types import MappingProxyType

from ..ledger.ledger import Ledger, Refusal
from ..ledger.standing import goes_on
from ..ledger.tree import Switch
from ..net.applicants import Applicants
from ..net.catch_up import CatchUp, Links
from ..net.chain_sync import ChainSync
from ..net.context import Context
from ..net.fetch.blobs import Downloads
from ..net.fetch.replies import Replies, seals_after
from ..net.fetch.requests import BULK_STALL_SECONDS, Fetcher
from ..net.gossip.gossip import Gossip
from ..net.gossip.routing import Routing
from ..net.neighbours import Answer, LinkAction, Misbehaviour, Neighbours
from ..net.orders import OrderBook
from ..net.overlay import Overlay
from ..net.pipeline import router
from ..net.statuses import StatusBook
from ..protocol import messages
from ..protocol.data import Deal
from ..protocol.errors import FormatError
from ..protocol.identity import Identity, peer_id
from ..protocol.limits import MIB
from ..protocol.manifest import Manifest
from ..protocol.packing import unpack_chunk
from ..protocol.records import Checkpoint
from ..protocol.reports import Finished, Report
from ..protocol.standing import Order
from ..store.blobs import BlobStore
from ..store.log import Log
from . import chores, events, jobs
from .admission import AdmissionControl
from .config import Config
from .linking import Leave, Linking
from .replica.archiver import Archiver
from .replica.checking import Checking
from .replica.checkpoints import Checkpoints
from .replica.log_budget import LogBudget, capacity_of
from .replica.publisher import Publisher
from .replica.rollbacks import Rollbacks
from .replica.scheduler import Scheduler
from .replica.shard_cache import ShardCache
from .replica.stage_views import StageViews
from .reporting import Idleness, Reporter
from .staging import Move, Staging
from .view import LinkView, View


@dataclass(frozen=True)
class WakeAt:
    """Asks for a `Tick` at this time, in place of any that was asked for before."""

    at: float


Action = (
    WakeAt | Leave | LinkAction | jobs.Job | jobs.WrapUp | chores.Chore | Report | Switch | router.Pass | Move
)

LINGER_SECONDS = 2.0  # a finished peer stays while others still fetch from it
MAX_LINGER_SECONDS = 600.0
HUB_CACHE_BYTES = 128 * MIB
SWEEP_SECONDS = 0.02

_log = logging.getLogger(__name__)


def _changes_nothing(event: events.Event) -> bool:
    """A request for data is only answered. A hub gets thousands a second."""
    return isinstance(event, events.Received) and isinstance(event.message, messages.Want)


class Core:
    """Its only I/O is the log, the blobs and `logging`.

    A node that is back from a pause passes the `reported_round` of its last view, so that it reports the
    rounds that it replays as undone. A host passes the `orders` that it has signed meanwhile, so that the
    data which they name is kept.
    """

    def __init__(
        self,
        manifest: Manifest,
        identity: Identity,
        log: Log,
        blobs: BlobStore,
        config: Config,
        random: Random,
        now: float,
        reported_round: int = -1,
        orders: Iterable[Order] = (),
    ) -> None:
        self._manifest, self._config, self._log, self._blobs = manifest, config, log, blobs
        self._rules = rules = manifest.rules
        self._actions: list[Action] = []
        act = self._actions.append
        self._me = identity.key
        self._catch_up = catch_up = CatchUp(now, trains=config.trains)
        self._ledger = ledger = Ledger(manifest, identity, log.recent_chain(rules), now)
        for update in log.pending():
            ledger.hold(update, now)
        self._neighbours = links = Neighbours(act, manifest.release)
        self._fetcher = fetcher = Fetcher(links, stall_seconds=0)
        with_origin = filter(
            manifest.origins_of, {manifest.weights, *(origin.blob for origin in manifest.origins)}
        )
        self._downloads = downloads = Downloads(
            blobs, fetcher, 0, with_origin, lambda blob: act(chores.Recreate(blob))
        )
        context = Context(manifest, identity, log, blobs, random, ledger, links, catch_up, act)
        self._replies = replies = Replies(log, blobs, HUB_CACHE_BYTES if config.hub else 0)
        self._routing = routing = Routing(context, fetcher, replies, offers_hub=config.hub)
        self._gossip = gossip = Gossip(context, fetcher, routing, replies, capacity_of(manifest, config))
        self._budget = budget = LogBudget(context, config)
        self._checkpoints = checkpoints = Checkpoints(
            context,
            config,
            fetcher,
            downloads,
            budget,
            StageViews(manifest, blobs, replies.derived),
            self._jumped,
            now,
        )
        self._statuses, self._orders = StatusBook(context), OrderBook(context)
        self._orders.learn(orders, ledger.head.standing)
        self._rollbacks = rollbacks = Rollbacks(context, checkpoints, downloads, self._orders, act)
        checkpoints.pinned = lambda: rollbacks.pinned
        self._shard_cache = shard_cache = ShardCache(context, config, downloads, self._orders, act, now)
        blobs.sweep(sparing=(*checkpoints.blobs_in_use, *rollbacks.pinned, *shard_cache.blobs_in_use))
        self._seeds = frozenset(seed.key for seed in config.seeds)
        self._sync = ChainSync(context, gossip, checkpoints, trusted=self._seeds)
        self._overlay = Overlay(context, config.name, config.seeds, now, trains=config.trains)
        self._applicants = Applicants(context)
        self._admission = AdmissionControl(context, config.admission, self._orders)
        self._linking = Linking(
            context,
            self._overlay,
            self._admission,
            self._applicants,
            fetcher,
            downloads,
            routing,
            self._statuses,
            self._orders,
            act,
            self._lost,
        )
        self._reporter = reporter = Reporter(context, downloads, reported_round)
        self._staging = Staging(context, config, self._overlay, act) if config.stage else None
        self._scheduler = None
        self._archiver = None if config.trains else Archiver(context, checkpoints, rollbacks, act)
        if config.trains:
            checking = Checking(context, self._applicants)
            publisher = Publisher(context, config, gossip, self._orders, rollbacks, checking, act)
            self._scheduler = Scheduler(
                context, config, checkpoints, shard_cache, rollbacks, publisher, reporter, act
            )
        self._idleness = Idleness(ledger.current.round_seconds)
        self._follow_rules()
        self._now = self._tick_at = self._tidy_at = now
        self._wake_at, self._served_at = math.inf, -math.inf
        self._finished_at: bytes | None = None

    def _follow_rules(self) -> None:
        rules = self._ledger.current
        self._tick_seconds = min(max(rules.grace_seconds / 2, 0.1), 1.0)
        self._fetcher.set_stall_seconds(min(max(rules.grace_seconds, 0.25), 5.0))
        self._downloads.stall_seconds = max(rules.patience_seconds, 2 * BULK_STALL_SECONDS)

    def handle(self, event: events.Event, now: float) -> list[Action]:
        """`now` is a monotonic clock's. The actions are to be performed in order."""
        self._now = now
        self._take(event, now)
        if now >= self._tick_at:
            self._tick(now)
        elif _changes_nothing(event):
            return self._take_actions()
        expected = self._agree(now)
        wake_at = min(self._tick_at, at if (at := self._ledger.seal_time(now)) > now else math.inf)
        if scheduler := self._scheduler:
            may_train = self._is_synced and self._sync.is_close(expected) and self._admission.is_welcome
            wake_at = min(wake_at, scheduler.advance(now, may_train=may_train))
            is_waiting = scheduler.job is None and self._gossip.is_exchanging
            self._idleness.note(is_waiting if may_train and scheduler.at else None, now)
        elif self._archiver:
            wake_at = min(wake_at, self._archiver.advance(now))
        if self._staging:
            self._staging.router.advance(now)
        wake_at = min(wake_at, self._gossip.flush(now))
        self._fetcher.flush(now, awaits_server=self._overlay.awaits_bootstrap)
        if wake_at < self._wake_at:
            self._wake_at = wake_at
            self._actions.append(WakeAt(wake_at))
        return self._take_actions()

    def _take_actions(self) -> list[Action]:
        actions = self._actions.copy()
        self._actions.clear()
        return actions

    def view(self) -> View:
        scheduler, downloads, now = self._scheduler, self._downloads, self._now
        links = {
            key: LinkView(link.outbound, link.since, link.head, self._overlay.contact_of(key))
            for key, link in self._neighbours.by_key.items()
        }
        return View(
            manifest=self._manifest,
            config=self._config,
            contact=self._overlay.contact,
            catch_up=self._catch_up.state,
            chain=tuple(self._ledger.tree.chain),
            position=scheduler.at if scheduler else None,
            is_training=scheduler is not None and isinstance(scheduler.job, jobs.Train),
            is_jumping=self._checkpoints.is_jumping(now),
            checkpoints=self._checkpoints.whole,
            stalled=frozenset(blob for blob in downloads.by_blob if downloads.is_stalled(blob, now)),
            neighbours=MappingProxyType(links),
            statuses=MappingProxyType(self._statuses.latest.copy()),
            orders=self._orders.recent,
            pending_orders=self._orders.unapplied(self._ledger.head.standing),
            network_wait=self._idleness.share,
            reported_round=self._reporter.reported_round,
            deal=self._deal,
            newest_checkpoint=self._checkpoints.newest,
            alerts=self._reporter.alerts,
            successor=self._orders.successor,
            applicants=tuple(self._applicants.queue),
            stage_speed=self._staging.router.speed if self._staging else 0.0,
            awaits_rollback=self._rollbacks.is_stalled(now),
        )

    @property
    def _deal(self) -> Deal:
        """As of the replica's round, or as far as a bootstrap has read its log."""
        if self._scheduler and self._scheduler.at:
            return self._scheduler.at.deal
        return (self._archiver and self._archiver.deal) or self._log.root.deal

    @property
    def _is_synced(self) -> bool:
        return self._catch_up.state.links is Links.SYNCED

    def _take(self, event: events.Event, now: float) -> None:
        match event:
            case events.Received(peer, message):
                if neighbour := self._neighbours.by_key.get(peer):
                    neighbour.heard_at = now
                    try:
                        self._receive(peer, message, now)
                    except FormatError as error:
                        self._linking.drop(peer, str(error), now, ban=True)
            case events.Receiving(peer):
                if neighbour := self._neighbours.by_key.get(peer):
                    neighbour.heard_at = now
                    if self._fetcher.is_slowly_receiving(peer, now):
                        self._downloads.resume(now)
            case events.Tick():
                self._wake_at = math.inf
            case events.Greeted(peer, outbound, hello):
                self._linking.on_greeted(peer, outbound, hello, now)
            case events.LinkDown(peer, misbehaved, reason):
                self._linking.on_link_down(peer, reason, now, ban=misbehaved)
            case events.DialEnded(peer):
                self._overlay.dial_ended(peer, now)
            case events.Reachable(addresses):
                self._overlay.set_addresses(addresses)
            case events.Discovered(contacts):
                for contact in contacts:
                    with suppress(FormatError):  # anyone can write to the DHT
                        self._overlay.learn([contact], now)
            case events.Ordered(orders):
                self._orders.learn(orders, self._ledger.head.standing)
            case events.ShardsNeeded(blobs):
                self._shard_cache.need(blobs, now)
            case events.OwnStatus(status, asks_others):
                self._statuses.share(status, now, asks_others=asks_others)
            case chores.Recreated(blob):
                self._downloads.on_recreated(blob, now)
            case chores.GotShard():
                self._shard_cache.on_got(event, now)
            case chores.Replayed(is_for_rollback=True):
                self._rollbacks.is_replaying = False
            case chores.Replayed():
                assert self._archiver is not None
                self._archiver.on_replayed(event, now)
            case router.Passed():
                assert self._staging is not None
                self._staging.router.on_passed(event, now)
            case chores.Synced():
                assert self._scheduler is not None
                self._scheduler.publisher.on_synced(now)
            case _:
                assert self._scheduler is not None and not isinstance(event, events.Input)
                self._scheduler.on_outcome(event, now)

    def _receive(self, peer: bytes, message: messages.Message, now: float) -> None:
        match message:
            case messages.Have(ids):
                self._gossip.on_have(peer, ids, now)
            case messages.Fresh():
                self._gossip.on_fresh(peer, message, now)
            case messages.Applying(trial) if self._rules.by_work:
                self._applicants.learn(trial, peer)
            case messages.Hub():
                self._linking.on_hub_offer(peer)
            case messages.Subscribe(is_on):
                self._routing.streams.on_subscribe(peer, is_on=is_on)
            case messages.Streamed():
                self._gossip.on_streamed(peer, message, now)
            case messages.Head():
                self._neighbours.by_key[peer].head = message
                self._admission.refusers.clear()
            case messages.Want(_, blob):
                self._served_at = now
                if blob:
                    self._checkpoints.lease(blob, now)
                packs = blob and self._neighbours.by_key[peer].knows("packed")
                self._neighbours.send(
                    peer, Answer(message, self._replies.packed if packs else self._replies.plain)
                )
            case messages.Packed(body):
                self._receive(peer, messages.Data(unpack_chunk(body)), now)
            case messages.Data():
                if self._fetcher.on_data(peer, message, now):
                    self._downloads.note_delivery(peer, now)
            case messages.Missing(id_):
                if blob := self._fetcher.on_missing(peer, id_, now):
                    self._downloads.note_missing(peer, blob)
            case messages.GetSeals(known):
                self._neighbours.send(peer, seals_after(known, self._log))
            case messages.Seals(seals):
                self._sync.on_seals(peer, seals, now)
            case messages.GetCheckpoint(stage):
                self._neighbours.send(peer, self._checkpoints.offer(stage, now))
            case messages.Activations() if self._staging:
                self._staging.router.receive(peer, message, now)
            case messages.Offer():
                self._sync.on_offer(peer, message, now)
            case messages.Orders(()):  # ASK_FEATURES
                self._neighbours.send(peer, messages.FEATURES)
            case messages.Features():
                self._neighbours.by_key[peer].features = message
            case messages.Orders(orders):
                self._orders.learn(orders, self._ledger.head.standing)
            case messages.Refused(reason):
                self._linking.on_refused(peer, reason, now, is_seed=peer in self._seeds)
            case messages.GetStatuses():
                self._neighbours.send(peer, self._statuses.nearby())
            case messages.Statuses(statuses):
                self._statuses.learn(statuses, peer, now)
            case messages.Contacts(contacts):
                self._overlay.on_contacts(peer, contacts, now)
            case messages.Unknown():
                _log.debug("Skipped a message of an unknown kind from %s", peer_id(peer))

    def _jumped(self, checkpoint: Checkpoint, now: float) -> None:
        self._sync.jumped_to(checkpoint, now)

    def _lost(self, peer: bytes, now: float) -> None:
        self._sync.forget(peer)
        if self._staging:
            self._staging.router.link_down(peer, now)
        if self._scheduler and not self._neighbours.by_key:
            self._scheduler.publisher.own.note_cut_off()

    def _agree(self, now: float) -> int | None:
        """Returns the last round of a better chain that is on its way, if one is."""
        before = self._ledger.head
        while True:
            try:
                expected = self._sync.advance(now)
            except Misbehaviour as error:
                self._linking.drop(error.peer, str(error), now, ban=True)
                continue
            decisions = self._ledger.decide(now, may_seal=self._is_synced and expected is None)
            for decision in decisions:
                self._follow(decision)
            if not (decisions and isinstance(decisions[-1], Switch)):
                break
        if self._ledger.head is not before:
            self._linking.announce_head()
            self._applicants.follow()
            if self._ledger.head.standing is not before.standing:
                self._follow_rules()
                self._shard_cache.follow(now)
                self._reporter.standing_changed(before.standing)
        return expected

    def _follow(self, decision: Switch | Refusal) -> None:
        pending = self._ledger.pool.pending
        if isinstance(decision, Refusal):
            left_out = [update.id for update in decision.omitted]
            why = f"it omits {len(left_out)} updates" if left_out else "too few of its updates are on time"
            _log.info("Refused a better chain at round %d: %s", decision.tip.round, why)
        else:
            _log.log(
                logging.INFO if decision.undone or decision.reason == "stranded" else logging.DEBUG,
                "Switched to a chain of %d rounds that branches at round %d, undoing %d: %s",
                self._ledger.head.round,
                decision.start.round,
                len(decision.undone),
                decision.reason,
            )
            self._log.follow(decision, self._ledger.pool.updates)
            self._actions.append(decision)
            recent = decision.undone[: self._rules.staleness]
            left_out = [update.id for block in recent for update in block.updates if update.id in pending]
            if self._scheduler:
                self._scheduler.publisher.own.follow(decision)
            else:
                self._reporter.went_to(decision.start.round)
                for block in decision.added:
                    self._reporter.applied(block, None, self._deal)
        self._routing.announce(left_out, self._neighbours.by_key)

    def _tick(self, now: float) -> None:
        self._tick_at = now + (SWEEP_SECONDS if self._log.sweep() else self._tick_seconds)
        self._fetcher.tick(now)
        self._gossip.tick(now)
        self._downloads.tick(now)
        self._sync.tick(now)
        self._linking.send_heartbeat_if_due(now)
        position, checkpoints = self._position(), self._checkpoints
        checkpoints.tick(position, now, is_stuck=self._rollbacks.is_stalled(now))
        self._rollbacks.tick(now)
        weights = checkpoints.downloading or self._rollbacks.downloading
        self._reporter.waiting(weights, self._shard_cache.lacking_assets, position, now)
        self._reporter.watch((one.round for one in checkpoints.whole), now, tells=not self._scheduler)
        if self._staging:
            is_near = (
                position is not None and self._ledger.head.round - position <= self._rules.staleness // 2
            )
            self._staging.tick(self._statuses.latest, now, is_ready=is_near and self._is_synced)
        self._finish(now)
        if now >= self._tidy_at:
            self._tidy_at = now + 2 * self._tick_seconds
            self._linking.review(now)
            self._tidy(now)

    def _position(self) -> int | None:
        return self._scheduler.at.block.round if self._scheduler and self._scheduler.at else None

    def _tidy(self, now: float) -> None:
        self._gossip.forget_hopeless()
        if self._blobs.has_met_damage:
            self._blobs.has_met_damage = False
            self._checkpoints.check_disk()
            self._shard_cache.check_disk(now)
            self._reporter.found_damage()
        is_saving = self._scheduler and isinstance(self._scheduler.job, jobs.Save | jobs.Load)
        is_replaying = self._rollbacks.is_replaying or (self._archiver and self._archiver.is_replaying)
        if not (is_saving or self._downloads.recreating or is_replaying):
            self._checkpoints.collect(now)
        dropped = self._ledger.prune(
            now,
            floor=self._log.root.round,
            last_slot=self._gossip.last_slot,
            cursors=self._sync.cursors,
            awaited=self._sync.awaited,
            is_short=self._budget.is_short,
        )
        if dropped:
            self._log.discard_pending(dropped)
        self._shard_cache.follow(now)
        if self._position() is not None or not self._scheduler:
            self._shard_cache.mirror(now)

    def _finish(self, now: float) -> None:
        ledger, scheduler = self._ledger, self._scheduler
        if self._finished_at == ledger.head.id or not ledger.is_finished(now):
            return
        standing = ledger.head.standing
        if goes_on(standing, self._orders.unapplied(standing), ledger.head.round + 1, self._rules):
            return
        is_serving = now - self._served_at < LINGER_SECONDS and now - ledger.head_since < MAX_LINGER_SECONDS
        if self._sync.expected_round(now) is None and (
            not scheduler or (scheduler.is_at_rest and not is_serving)
        ):
            self._finished_at = ledger.head.id
            state = scheduler.at.state.hex() if scheduler and scheduler.at else None
            self._actions.append(Finished(ledger.head.round, state))
