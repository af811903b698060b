"""Carries out the core's link actions on a real transport, and tells it what arrives."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Coroutine

from ..core import events
from ..net.link_scheduler import OVERFLOW, LinkScheduler
from ..net.neighbours import Admit, Decline, Dial, Drop, LinkAction, Send
from ..protocol.address import Address, Endpoint
from ..protocol.errors import FormatError, VersionError
from ..protocol.identity import peer_id
from ..protocol.messages import Hello
from ..protocol.reports import Notice, Report
from .dialling import dial
from .interface import Stream, Transport, Unreachable
from .link import CLOSED, Link, frame
from .listen import Placement

MAX_GREETINGS = 64
GREETINGS_PER_PEER = 2
VISIT_SECONDS = 60.0

_log = logging.getLogger(__name__)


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
        self._links: dict[bytes, Link] = {}
        self._greetings: Counter[bytes] = Counter()
        self._warned: set[bytes] = set()

    def perform(self, action: LinkAction) -> None:
        link = self._links.get(action.peer)
        match action:
            case Send(_, item) if link:
                link.send(item)
            case Drop(peer) if link:
                self._links.pop(peer).close()
                self._spawn(self._transport.hang_up(peer))  # the connection may be as dead as the link
            case Dial():
                self._spawn(self._dial(action))
            case Admit(peer):
                if link:
                    link.close()
                self._links[peer] = self._greeted
            case Decline(_, messages):
                self._last_frames = b"".join(map(frame, messages))

    def _may_dial(self, address: Address, resolved: Endpoint) -> bool:
        return address in self._placement.seeds or self._placement.may_dial(resolved)

    async def _dial(self, action: Dial) -> None:
        try:
            stream = await dial(self._transport, action.peer, action.addresses, self._may_dial)
            if link := await self._greet(stream, outbound=True):
                await self._read(link)
                return
        except Unreachable as problem:
            _log.debug("Cannot reach %s: %s", peer_id(action.peer), problem)
        self._dispatch(events.DialEnded(action.peer))

    async def accept(self, stream: Stream) -> None:
        if self._greetings.total() >= MAX_GREETINGS or self._greetings[stream.peer] >= GREETINGS_PER_PEER:
            return
        self._greetings[stream.peer] += 1
        try:
            link = await self._greet(stream, outbound=False)
        finally:
            self._greetings -= Counter([stream.peer])
        if link:
            await self._spawn(self._read(link))

    async def _greet(self, stream: Stream, *, outbound: bool) -> Link | None:
        link = Link(stream, self._scheduler)
        try:
            hello = await link.greet(self._hello)
            if hello.run in (self._hello.run, None):
                self._greeted, self._last_frames = link, b""
                self._dispatch(events.Greeted(link.peer, outbound, hello))
                if self._links.get(link.peer) is link:
                    return link
                await asyncio.wait_for(link.write(self._last_frames), VISIT_SECONDS)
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

    async def _read(self, link: Link) -> None:
        peer, ended, sending = link.peer, events.LinkDown(link.peer), self._spawn(link.keep_sending())
        try:
            while True:
                message = await link.receive(lambda: self._dispatch(events.Receiving(peer)))
                if self._links.get(peer) is not link or link.schedule.has_overflowed:
                    break
                self._dispatch(events.Received(peer, message))
        except FormatError as error:
            ended = events.LinkDown(peer, True, str(error))
        except CLOSED:
            pass
        finally:
            sending.cancel()
            link.close()
        if self._links.get(peer) is link:
            del self._links[peer]
            self._dispatch(events.LinkDown(peer, True, OVERFLOW) if link.schedule.has_overflowed else ended)
