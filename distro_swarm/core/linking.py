"""Which connections become links, what a new neighbour is told, and when a link is dropped."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from ..net.applicants import Applicants
from ..net.catch_up import Links, Trigger
from ..net.context import Context
from ..net.fetch.blobs import Downloads
from ..net.fetch.requests import Fetcher
from ..net.gossip.routing import Routing
from ..net.neighbours import Admit, Decline, Drop, Neighbour
from ..net.orders import OrderBook
from ..net.overlay import Overlay
from ..net.statuses import StatusBook, heartbeat_seconds
from ..protocol import messages
from ..protocol.admission import Pass
from ..protocol.identity import peer_id
from ..protocol.reports import Linked
from .admission import AdmissionControl

CROSSED_SECONDS = 5.0  # two links this close in time came from both sides dialling at once
STRANGER_PATIENCES = 4  # for which a stranger keeps its link, however many others want one

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Leave:
    """This node is not welcome in the run. The reason completes "This node …"."""

    reason: str


class Linking:
    def __init__(
        self,
        context: Context,
        overlay: Overlay,
        admission: AdmissionControl,
        applicants: Applicants,
        fetcher: Fetcher,
        downloads: Downloads,
        routing: Routing,
        statuses: StatusBook,
        orders: OrderBook,
        act: Callable[[Admit | Decline | Drop | Leave | Linked], None],
        on_lost: Callable[[bytes, float], None],
    ) -> None:
        self._manifest, self._me, self._ledger = context.manifest, context.identity.key, context.ledger
        self._neighbours, self._catch_up = context.neighbours, context.catch_up
        self._overlay, self._admission, self._applicants = overlay, admission, applicants
        self._fetcher, self._downloads, self._routing = fetcher, downloads, routing
        self._statuses, self._orders = statuses, orders
        self._act, self._on_lost = act, on_lost
        # By the founding rules, since a joiner must know them before it has the log.
        self._heartbeat_seconds = heartbeat_seconds(context.manifest.rules)
        self._silence_seconds = max(10.0, 3 * self._heartbeat_seconds)
        self._heartbeat_at = -float("inf")

    @property
    def _head(self) -> messages.Head:
        head = self._ledger.head
        return messages.Head(head.id, head.round, head.totals.weight, head.totals.updates)

    def announce_head(self) -> None:
        self._neighbours.broadcast(self._head)

    def send_heartbeat_if_due(self, now: float) -> None:
        if now >= self._heartbeat_at:
            self._heartbeat_at = now + self._heartbeat_seconds
            self.announce_head()

    def on_greeted(self, peer: bytes, outbound: bool, hello: messages.Hello, now: float) -> None:
        is_visit, old = hello.run is None, self._neighbours.by_key.get(peer)
        is_crossed = old and old.outbound != outbound and now - old.since < CROSSED_SECONDS
        reply: tuple[messages.Message, ...]
        if reason := self._admission.refusal(peer, hello.admission, is_visit=is_visit):
            _log.info("Refused a link to %s: it %s", peer_id(peer), reason)
            reply = (messages.Refused(reason),)
        elif is_visit:
            reply = (messages.Data(self._manifest.encode()), self._head, self._statuses.nearby())
        elif not (
            self._overlay.admits(peer, now) and (outbound or hello.admission or self._makes_room(peer, now))
        ):
            _log.info("Refused a link to %s: it is banned, or this node has no room", peer_id(peer))
            reply = (self._overlay.referrals(),)
        elif is_crossed and outbound != (self._me < peer):  # both sides keep the lower key's
            reply = ()
        else:
            self._act(Admit(peer))
            self._link(peer, outbound, hello.admission if self._manifest.rules.has_invitations else None, now)
            return
        self._act(Decline(peer, tuple(one.as_of(self._manifest.release) for one in reply)))
        if outbound:
            self._overlay.dial_ended(peer, now)

    def _makes_room(self, peer: bytes, now: float) -> bool:
        """Strangers have a few places. When those are taken, the one that came first gives way."""
        links, overlay = self._neighbours.by_key, self._overlay
        if peer in links or not overlay.is_stranger(peer) or overlay.surplus_strangers() < 0:
            return True
        since = now - STRANGER_PATIENCES * self._ledger.current.patience_seconds
        front = self._applicants.front
        for key, link in links.items():
            if link.since < since and not link.outbound and key not in front and overlay.is_stranger(key):
                self.drop(key, "another stranger takes its place", now)
                return True
        return False

    def _link(self, peer: bytes, outbound: bool, admission: Pass | None, now: float) -> None:
        self.on_link_down(peer, "a new connection replaces it", now)
        _log.info("Linked to %s (%s)", peer_id(peer), "outbound" if outbound else "inbound")
        if not self._neighbours.by_key:
            self._downloads.resume(now)
        self._neighbours.by_key[peer] = Neighbour(outbound, now, now, admission)
        self._fetcher.link_up(peer)
        self._neighbours.send(peer, self._head)
        self._neighbours.send(peer, messages.ASK_FEATURES)
        self._overlay.link_up(peer, now)
        if orders := self._orders.recent:
            self._neighbours.send(peer, messages.Orders(orders))
        self._routing.link_up(peer)
        self._report()

    def on_link_down(self, peer: bytes, reason: str, now: float, *, ban: bool = False) -> None:
        if neighbour := self._neighbours.by_key.pop(peer, None):
            _log.info("%s %s: %s", "Banned" if ban else "Dropped", peer_id(peer), reason)
            self._fetcher.link_down(peer)
            self._routing.link_down(peer)
            self._on_lost(peer, now)
            self._overlay.link_down(peer, now - neighbour.since, now, ban=ban)
            self._report()
            if not self._neighbours.by_key:
                self._catch_up.fire(Trigger.CUT_OFF, now)

    def drop(self, peer: bytes, reason: str, now: float, *, ban: bool = False) -> None:
        self.on_link_down(peer, reason, now, ban=ban)
        self._act(Drop(peer, reason, ban))

    def on_refused(self, peer: bytes, reason: str, now: float, *, is_seed: bool) -> None:
        self.drop(peer, f"it says that this node {reason}", now)
        if self._admission.is_turned_away(peer, is_seed=is_seed):
            self._act(Leave(reason))

    def on_hub_offer(self, peer: bytes) -> None:
        self._neighbours.by_key[peer].offers_hub = True
        self._consider_hub(peer)

    def _consider_hub(self, peer: bytes) -> None:
        """A stranger's offer waits until the run has admitted it."""
        link = self._neighbours.by_key[peer]
        if link.offers_hub and not self._overlay.is_stranger(peer):
            link.serves = True
            self._routing.on_hub(peer)

    def review(self, now: float) -> None:
        for peer, neighbour in list(self._neighbours.by_key.items()):
            if now - neighbour.heard_at > self._silence_seconds:
                self.drop(peer, "it went silent", now)
            elif now - self._fetcher.unanswered_since(peer, now) > 3 * self._silence_seconds:
                self.drop(peer, "it withholds what it announced", now, ban=True)
            else:
                self._consider_hub(peer)
        for key, reason in self._admission.review(now).items():
            if key != self._me:
                self.drop(key, f"it {reason}", now)
            elif self._catch_up.state.links is Links.SYNCED:
                self._act(Leave(reason))
        if surplus := self._overlay.surplus():
            self.drop(surplus, "a newer link takes its place", now)
        self._overlay.tick(now)

    def _report(self) -> None:
        self._act(Linked(sorted(map(peer_id, self._neighbours.by_key))))
