"""Carries out the core's link actions on a real transport, and tells it what arrives."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, field

from ..core import events
from ..net.link_scheduler import OVERFLOW, LinkScheduler
from ..net.neighbours import Admit, Decline, Dial, Drop, LinkAction, Send
from ..protocol.address import Address, Endpoint
from ..protocol.errors import FormatError, VersionError
from ..protocol.identity import peer_id
from ..protocol.limits import PIECE_BYTES
from ..protocol.messages import Hello, Message
from ..protocol.reports import Notice, Report
from .dialling import dial
from .interface import Stream, Transport, Unreachable
from .link import CLOSED, Link, frame
from .listen import Placement

MAX_GREETINGS = 64
GREETINGS_PER_PEER = 2
VISIT_SECONDS = 60.0

_log = logging.getLogger(__name__)


@dataclass
class _Connection:
    link: Link
    has_mail: asyncio.Event = field(default_factory=asyncio.Event)
    last_messages: tuple[Message, ...] = ()  # if the core declines it


class Connections:
    """`dispatch` must carry out the core's actions, through `perform`, before it returns."""

    def __init__(
        self,
        hello: Hello,
        transport: Transport,
        placement: Placement,
        scheduler: LinkScheduler,
        dispatch: Callable[[events.Event], None],
        spawn: Callable[[Coroutine[object, object, None]], "asyncio.Task[None]"],
        report: Callable[[Report], None],
    ) -> None:
        self._hello, self._transport, self._placement = hello, transport, placement
        self._scheduler, self._dispatch, self._spawn, self._report = scheduler, dispatch, spawn, report
        self._by_peer: dict[bytes, _Connection] = {}
        self._greetings: Counter[bytes] = Counter()
        self._warned: set[bytes] = set()

    def perform(self, action: LinkAction) -> None:
        connection = self._by_peer.get(action.peer)
        match action:
            case Send(_, item) if connection:
                connection.link.schedule.push(item)
                connection.has_mail.set()
                if connection.link.schedule.has_overflowed:
                    connection.link.close()
            case Drop(peer) if connection:
                self._by_peer.pop(peer).link.close()
                self._spawn(self._transport.hang_up(peer))  # the connection may be as dead as the link
            case Dial():
                self._spawn(self._dial(action))
            case Admit(peer):
                if connection:
                    connection.link.close()
                self._by_peer[peer] = self._greeted
            case Decline(_, messages):
                self._greeted.last_messages = messages

    def _may_dial(self, address: Address, resolved: Endpoint) -> bool:
        return address in self._placement.seeds or self._placement.may_dial(resolved)

    async def _dial(self, action: Dial) -> None:
        try:
            stream = await dial(self._transport, action.peer, action.addresses, self._may_dial)
            if connection := await self._greet(stream, outbound=True):
                await self._read(connection)
                return
        except Unreachable as problem:
            _log.debug("Cannot reach %s: %s", peer_id(action.peer), problem)
        self._dispatch(events.DialEnded(action.peer))

    async def accept(self, stream: Stream) -> None:
        if self._greetings.total() >= MAX_GREETINGS or self._greetings[stream.peer] >= GREETINGS_PER_PEER:
            return
        self._greetings[stream.peer] += 1
        try:
            connection = await self._greet(stream, outbound=False)
        finally:
            self._greetings -= Counter([stream.peer])
        if connection:
            await self._spawn(self._read(connection))

    async def _greet(self, stream: Stream, *, outbound: bool) -> _Connection | None:
        link = Link(stream, self._scheduler)
        try:
            hello = await link.greet(self._hello)
            if hello.run in (self._hello.run, None):
                connection = self._greeted = _Connection(link)
                self._dispatch(events.Greeted(link.peer, outbound, hello))
                if self._by_peer.get(link.peer) is connection:
                    return connection
                await asyncio.wait_for(
                    link.write(b"".join(map(frame, connection.last_messages))), VISIT_SECONDS
                )
            else:
                self._warn(link.peer, "other_run", "now serves another run")
            await link.linger(1 if hello.run else VISIT_SECONDS)
        except VersionError as error:
            self._warn(link.peer, "incompatible", f"runs an incompatible release: {error}")
            await link.linger(1)
        except TimeoutError:
            await self._transport.hang_up(link.peer)
        except (FormatError, *CLOSED) as error:
            _log.debug("The greeting with %s failed: %s", peer_id(link.peer), type(error).__name__)
        link.close()
        return None

    def _warn(self, peer: bytes, kind: str, problem: str) -> None:
        """Only about addresses that the user gave; strangers must not fill the terminal."""
        if peer not in self._warned and any(seed.key == peer for seed in self._placement.seeds):
            self._warned.add(peer)
            self._report(Notice(kind, f"The node {peer_id(peer)} {problem}. Going on without it."))

    async def _read(self, connection: _Connection) -> None:
        link, peer, schedule = connection.link, connection.link.peer, connection.link.schedule
        ended, writing = events.LinkDown(peer), self._spawn(self._write(connection))
        try:
            while True:
                message = await link.receive(
                    lambda: schedule.frame_limit, lambda: self._dispatch(events.Receiving(peer))
                )
                if self._by_peer.get(peer) is not connection or schedule.has_overflowed:
                    break
                wait = schedule.book_message(message, time.monotonic())
                self._dispatch(events.Received(peer, message))
                if wait:
                    await asyncio.sleep(wait)
        except FormatError as error:
            ended = events.LinkDown(peer, True, str(error))
        except CLOSED:
            pass
        finally:
            writing.cancel()
            link.close()
        if self._by_peer.get(peer) is connection:
            del self._by_peer[peer]
            self._dispatch(events.LinkDown(peer, True, OVERFLOW) if schedule.has_overflowed else ended)

    async def _write(self, connection: _Connection) -> None:
        link, has_mail = connection.link, connection.has_mail
        with suppress(*CLOSED):
            while True:
                batch = bytearray()
                while len(batch) < PIECE_BYTES and (message := link.schedule.pop(time.monotonic())):
                    batch += frame(message)
                if batch:
                    await link.write(bytes(batch))
                    await asyncio.sleep(0)  # a fast reader must not keep the loop to itself
                else:
                    has_mail.clear()
                    with suppress(TimeoutError):
                        async with asyncio.timeout(link.schedule.retry_seconds):
                            await has_mail.wait()
        link.close()
