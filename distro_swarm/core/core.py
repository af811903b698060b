"""A whole node as `handle(event, now) -> actions`. Real nodes and the simulator run this same object."""

import math
from dataclasses import dataclass
from random import Random

from ..ledger.ledger import Ledger, Refusal
from ..ledger.standing import goes_on
from ..ledger.tree import Switch
from ..net.chain_sync import ChainSync
from ..net.fetch.blobs import Downloads
from ..net.fetch.replies import answer, seals_after
from ..net.fetch.requests import BULK_STALL_SECONDS, Fetcher
from ..net.gossip.gossip import Gossip
from ..net.neighbours import Admit, Answer, Decline, Drop, LinkAction, Misbehaviour, Neighbour, Neighbours
from ..net.orders import OrderBook
from ..net.overlay import Overlay
from ..net.statuses import StatusBook
from ..protocol import messages
from ..protocol.admission import Pass
from ..protocol.errors import FormatError
from ..protocol.identity import Identity, peer_id
from ..protocol.limits import MAX_FRAME_BYTES, MAX_UNASKED_BYTES
from ..protocol.manifest import Manifest
from ..protocol.reports import Finished, Linked, Report
from ..store.blobs import BlobStore
from ..store.log import Log
from . import events, jobs
from .announcer import announce
from .config import Config
from .doorman import Doorman
from .gate import Gate
from .idleness import Idleness
from .journal import Journal
from .narrator import Narrator
from .replica.checkpoints import Checkpoints
from .replica.publisher import Publisher
from .replica.scheduler import Scheduler
from .replica.seeker import Seeker
from .replica.shard_cache import ShardCache


@dataclass(frozen=True)
class Leave:
    """This node is not welcome in the run. The reason completes "This node …"."""

    reason: str


Action = Leave | LinkAction | jobs.Job | jobs.WrapUp | Report | Switch

LINGER_SECONDS = 2.0  # a finished peer stays while others still fetch from it
MAX_LINGER_SECONDS = 600.0
CROSSED_SECONDS = 5.0  # two links this close in time came from both sides dialling at once


class Core:
    """Call `handle` for each event, and with a `Tick` at `wake_at`. Its only I/O is the log and the blobs."""

    def __init__(
        self,
        manifest: Manifest,
        identity: Identity,
        log: Log,
        blobs: BlobStore,
        config: Config,
        random: Random,
        now: float,
    ) -> None:
        self.manifest, self.config, self.log, self._blobs = manifest, config, log, blobs
        self._rules = rules = manifest.rules
        self._actions: list[Action] = []
        self.ledger = ledger = Ledger(manifest, identity, log.recent_chain(rules), now)
        for update in log.pending():
            ledger.hold(update, now)
        self.neighbours = links = Neighbours(self._actions.append)
        self._fetcher = fetcher = Fetcher(links, stall_seconds=min(max(rules.grace_seconds, 0.25), 5.0))
        self.downloads = Downloads(blobs, fetcher, max(rules.patience_seconds, 2 * BULK_STALL_SECONDS))
        self._gossip = gossip = Gossip(
            manifest, identity.key, ledger, log, links, fetcher, offers_hub=config.hub
        )
        self.keeper = keeper = Checkpoints(
            manifest,
            identity.key,
            ledger,
            log,
            blobs,
            fetcher,
            self.downloads,
            lambda checkpoint, now: self._sync.anchor_at(checkpoint, now),
            now,
            max_leases=config.leases,
        )
        blobs.sweep(sparing=(*keeper.blobs_in_use, *manifest.assets, *manifest.shards))
        self._shard_cache = shard_cache = ShardCache(manifest, config, blobs, self.downloads, random, now)
        seeds = frozenset(seed.key for seed in config.seeds)
        self._sync: ChainSync = ChainSync(
            manifest, ledger, links, gossip, keeper, trusted=seeds, wants_history=not config.trains
        )
        self.overlay = Overlay(
            manifest.id,
            identity,
            log,
            links,
            random,
            name=config.name,
            role="trainer" if config.trains else "bootstrap",
            seeds=config.seeds,
            seeks_hubs=gossip.uses_hubs,
            now=now,
        )
        self.statuses = StatusBook(manifest.id, identity.key, links, random)
        self.orders = OrderBook(manifest, log, links)
        self.gate = Gate(manifest, ledger, self.orders, links)
        self._doorman = Doorman(rules, self.gate, links, identity.key, config.admission)
        self._me, self._seeds = identity.key, seeds
        self.scheduler = None
        if config.trains:
            act = self._actions.append
            author = Publisher(manifest, identity, config.admission, ledger, gossip, links, self.orders, act)
            self.scheduler = Scheduler(
                manifest, identity.key, ledger, log, keeper, shard_cache, author, act, config
            )
        self.idleness = Idleness(rules.round_seconds)
        self._seeker = Seeker(ledger, keeper, is_archive=not config.trains, now=now)
        self._journal = Journal(rules, self._actions.append)
        self._narrator = Narrator(ledger, self.downloads, links, self._actions.append)
        self._tick_seconds = min(max(rules.grace_seconds / 2, 0.1), 1.0)
        self._heartbeat_seconds = min(max(rules.patience_seconds / 3, 1.0), 10.0)
        self._silence_seconds = max(10.0, 3 * self._heartbeat_seconds)
        self.wake_at = self._tick_at = self._chores_at = self._heartbeat_at = now
        self._is_synced, self._alone_since = False, now
        self._served_at = -math.inf
        self._finished_at: bytes | None = None

    def answer(self, id_: bytes) -> messages.Message:
        if part := self._gossip.streamed(id_):
            return messages.Data(part)
        return answer(id_, self.log, self._blobs)

    def upload_pace(self, peer: bytes) -> float | None:
        return self._gossip.upload_pace(peer)

    def frame_limit(self, peer: bytes) -> int:
        is_linked = peer in self.neighbours.by_key
        may_be_large = is_linked and (self._fetcher.awaits_blob(peer) or self._sync.has_asked_for_offer(peer))
        return MAX_FRAME_BYTES if may_be_large else MAX_UNASKED_BYTES

    def handle(self, event: events.Event, now: float) -> list[Action]:
        self._take(event, now)
        if now >= self._tick_at:
            self._tick(now)
        self._agree(now)
        self.wake_at = min(self._tick_at, at if (at := self.ledger.seal_time(now)) > now else math.inf)
        if self.scheduler:
            expected = self._sync.expected_round(now) or 0
            may_train = (
                self._is_synced and expected <= self.ledger.head.round + 2 and not self._doorman.own_objection
            )
            self.wake_at = min(self.wake_at, self.scheduler.advance(now, may_train=may_train))
            is_waiting = self.scheduler.job is None and self._gossip.is_exchanging
            self.idleness.note(is_waiting if may_train and self.scheduler.at else None, now)
        self.wake_at = min(self.wake_at, self._gossip.flush(now))
        self._fetcher.flush(now)
        actions = self._actions.copy()
        self._actions.clear()
        return actions

    def _take(self, event: events.Event, now: float) -> None:
        match event:
            case events.Received(peer, message):
                if neighbour := self.neighbours.by_key.get(peer):
                    neighbour.heard_at = now
                    try:
                        self._receive(peer, message, now)
                    except FormatError as error:
                        self._drop(peer, str(error), now, ban=True)
            case events.Receiving(peer):
                if neighbour := self.neighbours.by_key.get(peer):
                    neighbour.heard_at = now
                    if self._fetcher.is_slowly_receiving(peer, now):
                        self.downloads.resume(now)
            case events.Tick():
                pass
            case events.Greeted(peer, outbound, hello):
                self._greeted(peer, outbound, hello, now)
            case events.LinkUp(peer, outbound, admission):
                self._link_up(peer, outbound, admission, now)
            case events.LinkDown(peer, misbehaved, _):
                self._link_down(peer, now, ban=misbehaved)
            case events.DialEnded(peer):
                self.overlay.dial_ended(peer, now)
            case events.Reachable(addresses):
                self.overlay.set_addresses(addresses)
            case events.Discovered(contacts):
                self.overlay.learn(contacts, now)
            case events.Ordered(orders):
                self.orders.learn(orders, self.ledger.head.standing)
            case events.ShardsNeeded(blobs):
                self._shard_cache.need(blobs, now)
            case _:
                assert self.scheduler is not None
                self.scheduler.on_outcome(event, now)

    def _receive(self, peer: bytes, message: messages.Message, now: float) -> None:
        match message:
            case messages.Have(ids):
                self._gossip.on_have(peer, ids, now)
            case messages.Fresh():
                self._gossip.on_fresh(peer, message, now)
            case messages.Hub():
                self._gossip.on_hub(peer)
            case messages.Head():
                self.neighbours.by_key[peer].head = message
                self._doorman.refusers.clear()
            case messages.Want(_, blob):
                self._served_at = now
                if blob:
                    self.keeper.lease(blob, now)
                self.neighbours.send(peer, Answer(message, self.answer))
            case messages.Data():
                self._fetcher.on_data(peer, message, now)
            case messages.Missing(id_):
                self._fetcher.on_missing(peer, id_, now)
            case messages.GetSeals(known):
                self.neighbours.send(peer, seals_after(known, self.log))
            case messages.Seals(seals):
                self._sync.on_seals(peer, seals, now)
            case messages.GetCheckpoint():
                self.neighbours.send(peer, self.keeper.offer(now))
            case messages.Offer():
                self._sync.on_offer(peer, message, now)
            case messages.Orders(orders):
                self.orders.learn(orders, self.ledger.head.standing)
            case messages.Refused(reason):
                self._drop(peer, f"it says that this node {reason}", now)
                if self._doorman.is_turned_away(peer, is_seed=peer in self._seeds):
                    self._actions.append(Leave(reason))
            case messages.GetStatuses():
                self.neighbours.send(peer, self.statuses.nearby())
            case messages.Statuses(statuses):
                self.statuses.learn(statuses, peer, now)
            case messages.Contacts(contacts):
                self.overlay.on_contacts(peer, contacts, now)

    def head_message(self) -> messages.Head:
        head = self.ledger.head
        return messages.Head(head.id, head.round, head.totals.weight, head.totals.updates)

    def _greeted(self, peer: bytes, outbound: bool, hello: messages.Hello, now: float) -> None:
        is_visit, old = hello.run is None, self.neighbours.by_key.get(peer)
        is_crossed = old and old.outbound != outbound and now - old.since < CROSSED_SECONDS
        reply: tuple[messages.Message, ...]
        if reason := self.gate.refusal(peer, hello.admission, is_visit=is_visit):
            reply = (messages.Refused(reason),)
        elif is_visit:
            reply = (messages.Data(self.manifest.encode()), self.head_message(), self.statuses.nearby())
        elif not self.overlay.admits(peer, now):
            reply = (self.overlay.referrals(),)
        elif is_crossed and outbound != (self._me < peer):  # both sides keep the lower key's
            reply = ()
        else:
            self._actions.append(Admit(peer))
            self._link_up(peer, outbound, hello.admission if self._rules.invite_only else None, now)
            return
        self._actions.append(Decline(peer, reply))
        if outbound:
            self.overlay.dial_ended(peer, now)

    def _link_up(self, peer: bytes, outbound: bool, admission: Pass | None, now: float) -> None:
        self._link_down(peer, now)
        if not self.neighbours.by_key:
            self.downloads.resume(now)
        self.neighbours.by_key[peer] = Neighbour(outbound, now, now, admission)
        self._fetcher.link_up(peer)
        self.neighbours.send(peer, self.head_message())
        if self._gossip.is_hub:
            self.neighbours.send(peer, messages.Hub())
        self.overlay.link_up(peer, now)
        if (orders := self.orders.message).orders:
            self.neighbours.send(peer, orders)
        self._gossip.announce(self.ledger.pool.pending, [peer])
        self._actions.append(Linked(sorted(map(peer_id, self.neighbours.by_key))))

    def _link_down(self, peer: bytes, now: float, *, ban: bool = False) -> None:
        if neighbour := self.neighbours.by_key.pop(peer, None):
            self._fetcher.link_down(peer)
            self._gossip.hubs.link_down(peer)
            self._sync.link_down(peer)
            self.overlay.link_down(peer, now - neighbour.since, now, ban=ban)
            self._actions.append(Linked(sorted(map(peer_id, self.neighbours.by_key))))
            if not self.neighbours.by_key:  # more likely this node's fault than everyone else's
                self._is_synced, self._alone_since = False, now
                if self.scheduler:
                    self.scheduler.author.own.note_cut_off()

    def _drop(self, peer: bytes, reason: str, now: float, *, ban: bool = False) -> None:
        self._link_down(peer, now, ban=ban)
        self._actions.append(Drop(peer, reason))

    def _agree(self, now: float) -> None:
        before = self.ledger.head
        while True:
            try:
                self._sync.advance(now)
            except Misbehaviour as error:
                self._drop(error.peer, str(error), now, ban=True)
                continue
            expected = self._sync.expected_round(now)
            if not self._is_synced and (expected or 0) <= self.ledger.head.round + 2:
                waited = now - self._alone_since >= self._rules.patience_seconds
                self._is_synced = waited or bool(self.neighbours.heads())
            decisions = self.ledger.decide(now, may_seal=self._is_synced and expected is None)
            for decision in decisions:
                self._follow(decision)
            if not (decisions and isinstance(decisions[-1], Switch)):
                break
        if self.ledger.head is not before:
            self.neighbours.broadcast(self.head_message())
            if self.ledger.head.standing is not before.standing:
                self._actions += announce(before.standing, self.ledger.head, self._rules)

    def _follow(self, decision: Switch | Refusal) -> None:
        pending = self.ledger.pool.pending
        if isinstance(decision, Refusal):
            left_out = [update.id for update in decision.omitted]
        else:
            self.log.follow(decision, self.ledger.pool.updates)
            self._actions.append(decision)
            recent = decision.undone[: self._rules.staleness]
            left_out = [update.id for block in recent for update in block.updates if update.id in pending]
            if self.scheduler:
                self.scheduler.author.own.follow(decision)
            else:
                self._journal.went_to(decision.start.round)
                for block in decision.added:
                    self._journal.applied(block, None)
        self._gossip.announce(left_out, self.neighbours.by_key)

    def _tick(self, now: float) -> None:
        self._tick_at = now + self._tick_seconds
        self._fetcher.tick(now)
        self._gossip.tick(now)
        self.downloads.tick(now)
        self._sync.tick(now)
        if now >= self._heartbeat_at:
            self._heartbeat_at = now + self._heartbeat_seconds
            self.neighbours.broadcast(self.head_message())
        self._seeker.tick(
            self._position(), has_sources=self._is_synced and bool(self.neighbours.by_key), now=now
        )
        self._narrator.tick(self.keeper.downloading, self._shard_cache.lacking_assets, self._position(), now)
        self._finish(now)
        if now >= self._chores_at:
            self._chores_at = now + 2 * self._tick_seconds
            self._tend_links(now)
            self._tidy(now)

    def _position(self) -> int | None:
        return self.scheduler.at.block.round if self.scheduler and self.scheduler.at else None

    def _tend_links(self, now: float) -> None:
        for peer, neighbour in list(self.neighbours.by_key.items()):
            if now - neighbour.heard_at > self._silence_seconds:
                self._drop(peer, "it went silent", now)
            elif now - self._fetcher.unanswered_since(peer, now) > 3 * self._silence_seconds:
                self._drop(peer, "it withholds what it announced", now, ban=True)
        self._doorman.tick(now, lambda key, reason: self._expel(key, reason, now))
        if surplus := self.overlay.surplus():
            self._drop(surplus, "a newer link takes its place", now)
        self.overlay.tick(now)

    def _expel(self, key: bytes, reason: str, now: float) -> None:
        if key != self._me:
            self._drop(key, f"it {reason}", now)
        elif self._is_synced:
            self._actions.append(Leave(reason))

    def _tidy(self, now: float) -> None:
        self._gossip.forget_hopeless()
        if self._blobs.has_met_damage:
            self._blobs.has_met_damage = False
            self.keeper.check_disk()
            self._shard_cache.check_disk(now)
            self._narrator.tell_of_damage()
        if not (self.scheduler and isinstance(self.scheduler.job, jobs.Save | jobs.Load)):
            self.keeper.collect(self.config.log_budget, now)
        dropped = self.ledger.prune(
            now,
            floor=self.log.root.round,
            last_slot=self._gossip.last_slot,
            cursors=self._sync.cursors,
            awaited=self._sync.awaited,
        )
        if dropped:
            self.log.discard_pending(dropped)
        if self._position() is not None or not self.scheduler:
            self._shard_cache.mirror(now)

    def _finish(self, now: float) -> None:
        ledger, scheduler = self.ledger, self.scheduler
        if self._finished_at == ledger.head.id or not ledger.is_finished(now):
            return
        standing = ledger.head.standing
        if goes_on(standing, self.orders.unapplied(standing), ledger.head.round + 1, self._rules):
            return
        is_serving = now - self._served_at < LINGER_SECONDS and now - ledger.head_since < MAX_LINGER_SECONDS
        if self._sync.expected_round(now) is None and (
            not scheduler or (scheduler.is_at_rest and not is_serving)
        ):
            self._finished_at = ledger.head.id
            self._actions.append(
                Finished(ledger.head.round, scheduler.at.state.hex() if scheduler and scheduler.at else None)
            )
