"""Who is in the swarm, and who came and went. Nobody announces a crash, so silence has to tell."""

import heapq
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from ...core.view import View
from ...net.statuses import status_seconds
from ...protocol.status import Status
from ...protocol.text import printable
from ..stats import EventKind, PeerState
from .history import History, PeerRecord
from .orders import barred

MAX_MEMBERS = 8_192
FAREWELLS = ("left", "paused", "finished")
BARRED = ("revoked", "excluded")
OFFLINE = (*FAREWELLS, *BARRED, "gone", "unknown")
PREPARING = ("downloading", "catching up")
DEPARTURES: dict[PeerState, EventKind] = {
    "left": "left",
    "paused": "paused",
    "finished": "done",
    "gone": "gone",
    "revoked": "excluded",
    "excluded": "excluded",
}
PEERS_HEARD_EACH_TIME = 64  # a node asks only a few neighbours at once, so in a big swarm news is slower
FIRST_STATUSES = 8  # a node that is heard this soon after its start has its bytes counted from zero
SAVE_SECONDS = 300.0

legible = partial(printable, keep="\u200d", replacement="\ufffd")  # U+200D joins the parts of an emoji


@dataclass
class Member:
    record: PeerRecord
    heard_at: float  # monotonic, like the next
    linked_at: float = -math.inf
    is_awaited: bool = False  # it was online when this node last stopped, and has given no sign since
    status: Status | None = None
    was_gone: bool = False  # since that status; its state may not say so, if an update arrived first
    counted_to: int = 0  # rounds up to this one add nothing more to its totals

    @property
    def is_online(self) -> bool:
        return self.record.state not in OFFLINE

    def hear(self, status: Status, head: int) -> None:
        """Adds to its totals. Of a stretch that this node missed, neither the bytes nor the rounds count."""
        last, self.status, record = self.status, status, self.record
        was_gone, self.was_gone, count = self.was_gone, False, status.sequence[1]
        if not last or count < last.sequence[1] or status.sent < last.sent or status.received < last.received:
            if count <= FIRST_STATUSES:
                record.sent += status.sent
                record.received += status.received
        elif not was_gone:
            record.sent += status.sent - last.sent
            record.received += status.received - last.received
            if last.activity in ("training", "waiting") and status.activity not in PREPARING:
                reached = max(self.counted_to, min(status.round, head))
                record.rounds += reached - self.counted_to
                self.counted_to = reached
                return
        self.counted_to = max(status.round, head)  # rounds that it skips or replays save it nothing


class Roster:
    def __init__(
        self, view: View, history: History, tell: Callable[[EventKind, bytes], None], now: float
    ) -> None:
        self._history, self._tell = history, tell
        self._me = view.contact.author
        self._status_seconds = status_seconds(view.manifest.rules)
        self._changes: dict[bytes, PeerRecord | None] = {}
        self._saved_at = now
        self.members = {record.key: Member(record, -math.inf) for record in history.peers()}
        self._unsure_until = -math.inf
        bars = barred(view)
        for key, member in self.members.items():
            if key in view.head.standing.bar_on:
                member.record.state = bars[key]
            elif member.is_online or member.record.state == "unknown":
                member.record.state, member.heard_at, member.is_awaited = "unknown", now, True

    def _member(self, key: bytes, heard_at: float, wall: float) -> Member:
        if (member := self.members.get(key)) is None:
            record = PeerRecord(key, "", "", "trainer", "unknown", wall, wall)
            member = self.members[key] = Member(record, heard_at)
            if key != self._me:
                self._tell("joined", key)
        member.heard_at, member.is_awaited = max(member.heard_at, heard_at), False
        return member

    def saw_work(self, authors: Iterable[bytes], now: float, wall: float) -> None:
        for author in authors:
            self._member(author, now, wall)

    def was_frozen(self, now: float) -> None:
        self._unsure_until = now + 4 * self._status_seconds

    def _trainers(self) -> Iterable[Member]:
        return (member for member in self.members.values() if member.record.role == "trainer")

    def trainers_expected(self) -> int:
        """Those online, and those that were when this node last stopped."""
        return sum(
            one.is_online or (one.is_awaited and one.record.state == "unknown") for one in self._trainers()
        )

    def traffic_records(self) -> list[PeerRecord]:
        """Revoking a liar takes its numbers out."""
        return [one.record for one in self._trainers() if one.record.state not in BARRED]

    def trainers_at_work(self) -> int:
        return sum(one.is_online and one.record.state not in PREPARING for one in self._trainers())

    def look(self, view: View, now: float, wall: float) -> None:
        for key, sighting in view.statuses.items():
            if key not in self.members or self.members[key].status is not sighting.status:
                self._member(key, sighting.at, wall).hear(status := sighting.status, view.head.round)
                self._describe(
                    key, name=legible(status.name), device=legible(status.device), role=status.role
                )
        for key in (self._me, *view.neighbours):
            member = self._member(key, now, wall)
            member.linked_at = now
            contact = view.contact if key == self._me else view.neighbours[key].contact
            if member.status is None and contact:
                self._describe(key, name=legible(contact.name), role=contact.role)
        crowd = sum(member.is_online for member in self.members.values())
        news_seconds = self._status_seconds * max(1, crowd / PEERS_HEARD_EACH_TIME)
        bars = barred(view)
        for key, member in self.members.items():
            if not member.is_awaited and member.heard_at > -math.inf:
                member.record.last_seen = wall - (now - member.heard_at)
            self._move(member, bars.get(key) or self._state(view, member, now, news_seconds))
        self._forget_surplus()
        self.save(everyone=now - self._saved_at > SAVE_SECONDS, now=now)

    def _describe(self, key: bytes, **fields: str) -> None:
        record = self.members[key].record
        for name, value in fields.items():
            if getattr(record, name) != value:
                setattr(record, name, value)
                self._changes[key] = record

    def _state(self, view: View, member: Member, now: float, news_seconds: float) -> PeerState:
        status, rules, state = member.status, view.manifest.rules, member.record.state
        # An update can land after its author's farewell or death, so only a later one shows a return.
        if status and status.activity in FAREWELLS:
            sighting = view.statuses.get(status.author)
            if sighting is None or member.heard_at - sighting.at < view.rules.patience_seconds + news_seconds:
                return status.activity
            status = None
        has_just_unlinked = member.heard_at - member.linked_at < self._status_seconds
        limit = 2 * news_seconds if has_just_unlinked else max(4 * news_seconds, view.rules.patience_seconds)
        if now - member.heard_at > limit or (state in OFFLINE and member.heard_at < now - news_seconds):
            if state in (*FAREWELLS, "gone") or now - member.heard_at <= limit or now < self._unsure_until:
                return state
            return "finished" if view.head.is_last(rules) else "gone"
        if member.is_awaited:
            return "unknown"
        return status.activity if status else "connected" if member.linked_at == now else "training"

    def _move(self, member: Member, state: PeerState) -> None:
        record, was = member.record, member.record.state
        if state != was:
            record.state = state
            member.was_gone |= state == "gone"
            self._changes[record.key] = record
            if record.key == self._me:
                return
            if state in DEPARTURES:
                if was != "finished" or state in BARRED:  # a peer that has finished is expected to stop
                    self._tell(DEPARTURES[state], record.key)
            elif member.is_online and was in DEPARTURES:
                self._tell("returned", record.key)

    def _forget_surplus(self) -> None:
        surplus = max(0, len(self.members) - MAX_MEMBERS)
        for key in heapq.nsmallest(surplus, self.members, key=lambda key: self.members[key].record.last_seen):
            del self.members[key]
            self._changes[key] = None

    def save(self, *, everyone: bool, now: float) -> None:
        """Totals and times last seen change all the time, so they are written only now and then."""
        if everyone:
            self._saved_at = now
            self._changes |= {key: one.record for key, one in self.members.items() if one.is_online}
        self._history.save_peers(self._changes)
        self._changes = {}
