"""Carries micro-batches through the stages and back. It has no clock, sockets or model.

A micro-batch picks its next peer at each stage, and its gradient returns the same way. Until then each peer
keeps what it received and sent on. So if the next peer dies or declines, this one sends the same bytes to
another. After a few tries it declines in turn, and the first stage drops the micro-batch.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from random import Random

from ...protocol.errors import FormatError
from ...protocol.limits import CHUNK_BYTES
from ...protocol.messages import Activations, PassKind

MOST_HELD, MOST_FROM_ONE = 64, 32  # micro-batches
TRIES = 3
LEAST_WINDOW = 3
DECLINED_SHARE = 0.1  # of the timeout: how long a peer that declined is left alone


@dataclass(frozen=True)
class Pass:
    """Work for the model. The first stage makes a micro-batch where `received` is empty."""

    id: bytes
    slot: int
    received: bytes = b""
    gradient: bytes = b""  # then it is a backward pass
    is_dropped: bool = False  # no gradient will come


@dataclass(frozen=True)
class Passed:
    id: bytes
    output: bytes | None  # None if what came was not fit to use
    slot: int = 0  # from the first stage, like the next
    made: bytes = b""  # its micro-batch, to be kept for the backward pass
    seconds: float = 0.0
    tokens: int = 0  # of a pass that has added to the gradient


@dataclass
class _Held:
    source: bytes | None
    slot: int
    received: bytes = b""
    output: bytes | None = None  # None while the model has yet to give it
    hop: bytes | None = None
    since: float = 0.0  # it has waited for a peer, or for that peer's answer
    first_sent: float = math.inf
    tries: int = 0
    is_working: bool = True


@dataclass
class _Link:
    arriving: tuple[bytes, PassKind] | None = None
    parts: list[bytes] = field(default_factory=list)
    declined_at: float = -math.inf


class Router:
    def __init__(
        self,
        stage: int,
        stages: int,
        most_bytes: int,
        random: Random,
        send: Callable[[bytes, Activations], None],
        work: Callable[[Pass], None],
    ) -> None:
        self._stage, self._stages, self._most_bytes = stage, stages, most_bytes
        self._random, self._send, self._work = random, send, work
        self._held: dict[bytes, _Held] = {}
        self._links: dict[bytes, _Link] = {}
        self._next: Mapping[bytes, float] = {}
        self._window, self._is_ready, self._timeout = 0, False, math.inf
        self._tokens = self._seconds = 0.0
        self._affordable = LEAST_WINDOW  # under way at once, without waiting so long that they time out

    @property
    def speed(self) -> float:
        """Tokens for each second of work, lately. It is 0 until known."""
        return self._tokens / self._seconds if self._tokens and self._seconds else 0.0

    def follow(
        self, next_stage: Mapping[bytes, float], window: int, patience: float, *, is_ready: bool
    ) -> None:
        """`next_stage` has its linked peers' speeds. A first stage keeps `window` micro-batches under way."""
        self._next, self._window, self._is_ready = next_stage, min(window, MOST_FROM_ONE), is_ready
        self._timeout = patience / 2 * (1 + (self._stages - self._stage) / 4)  # later stages give up first

    def advance(self, now: float) -> None:
        for id_, held in list(self._held.items()):
            if not held.is_working and now - held.since > self._timeout:
                self._affordable = max(LEAST_WINDOW, self._affordable // 2)
                self._failed(id_, held, now)
            if id_ in self._held and not (held.is_working or held.hop):
                self._route(id_, held, now)
        window = min(self._window, self._affordable)
        while self._stage == 1 and self._is_ready and self._next and len(self._held) < window:
            self._held[id_ := self._random.randbytes(16)] = _Held(None, 0)
            self._work(Pass(id_, 0))

    def _route(self, id_: bytes, held: _Held, now: float) -> None:
        busy, rest = Counter(one.hop for one in self._held.values()), DECLINED_SHARE * self._timeout
        free = [
            peer
            for peer in self._next
            if busy[peer] < MOST_FROM_ONE and now - self._links.setdefault(peer, _Link()).declined_at > rest
        ]
        if free:
            # By speed, and steeply against those that are behind, since their links may be the cause.
            odds = [self._next[peer] * (self._next[peer] / (1 + busy[peer])) ** 4 for peer in free]
            [held.hop], held.since = self._random.choices(free, odds), now
            held.first_sent = min(held.first_sent, now)
            self._transmit(held.hop, id_, "forward", held.slot, held.output or b"")

    def _transmit(self, peer: bytes, id_: bytes, kind: PassKind, slot: int, body: bytes = b"") -> None:
        for start in range(0, max(len(body), 1), CHUNK_BYTES):
            is_last = start + CHUNK_BYTES >= len(body)
            self._send(peer, Activations(id_, kind, slot, body[start : start + CHUNK_BYTES], is_last))

    def _failed(self, id_: bytes, held: _Held, now: float) -> None:
        if held.hop:
            self._links.setdefault(held.hop, _Link()).declined_at = now
        held.tries += 1 if held.hop else TRIES  # no peer was to be had
        held.hop, held.since = None, now
        if held.tries >= TRIES:
            self._give_up(id_)

    def _give_up(self, id_: bytes) -> None:
        held = self._held.pop(id_)
        if held.source:
            self._transmit(held.source, id_, "declined", held.slot)
        else:
            self._work(Pass(id_, held.slot, is_dropped=True))

    def link_down(self, peer: bytes, now: float) -> None:
        self._next = {key: speed for key, speed in self._next.items() if key != peer}
        for id_, held in list(self._held.items()):
            if held.hop == peer and not held.is_working:
                self._failed(id_, held, now)
        self._links.pop(peer, None)

    def receive(self, peer: bytes, message: Activations, now: float) -> None:
        """Raises `FormatError`."""
        link, id_ = self._links.setdefault(peer, _Link()), message.id
        if link.arriving != (id_, message.kind):
            link.arriving, link.parts = (id_, message.kind), []
        link.parts.append(message.body)
        if (
            len(link.parts) > -(-self._most_bytes // CHUNK_BYTES)
            or sum(map(len, link.parts)) > self._most_bytes
        ):
            raise FormatError("it sent more activations than a micro-batch has")
        if not message.is_last:
            return
        body, link.arriving, link.parts = b"".join(link.parts), None, []
        held = self._held.get(id_)
        if message.kind == "forward":
            self._take(peer, message, body)
        elif held and held.hop == peer and not held.is_working:
            if message.kind == "backward" and body:
                held.is_working = True
                self._work(Pass(id_, held.slot, held.received, body))
            else:
                self._failed(id_, held, now)

    def _take(self, peer: bytes, message: Activations, body: bytes) -> None:
        own = sum(held.source == peer for held in self._held.values())
        has_room = len(self._held) < MOST_HELD and own < MOST_FROM_ONE
        if self._stage > 1 and self._is_ready and has_room and body and message.id not in self._held:
            self._held[message.id] = _Held(peer, message.slot, body)
            self._work(Pass(message.id, message.slot, body))
        else:
            self._transmit(peer, message.id, "declined", message.slot)

    def on_passed(self, passed: Passed, now: float) -> None:
        held, kept = self._held[passed.id], 0.95 if passed.tokens else 1.0
        self._tokens, self._seconds = (
            kept * self._tokens + passed.tokens,
            kept * self._seconds + passed.seconds,
        )
        held.is_working, is_backward = False, held.hop is not None or self._stage == self._stages
        if passed.output is None:
            if held.hop:  # its gradient was bad, and another peer's may not be
                self._failed(passed.id, held, now)
            else:
                self._give_up(passed.id)
        elif is_backward:
            del self._held[passed.id]
            step = 1 if now - held.first_sent < self._timeout / 2 else -1
            self._affordable = max(LEAST_WINDOW, min(self._affordable + step, self._window))
            if held.source:
                self._transmit(held.source, passed.id, "backward", held.slot, passed.output)
        else:
            held.output, held.since = passed.output, now
            if not held.source:
                held.received, held.slot = passed.made, passed.slot
