"""Carries out the core's link actions on a real transport, and tells it what arrives."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field

from ..core import events
from ..core.core import Core
from ..net.neighbours import Dial, Drop, LinkAction, Send
from ..net.outbox import Outbox, Uplink
from ..net.rate_limit import RateLimit
from ..protocol.address import Address, Endpoint
from ..protocol.admission import Pass
from ..protocol.errors import FormatError, VersionError
from ..protocol.identity import peer_id
from ..protocol.limits import PIECE_BYTES
from ..protocol.messages import Data, Message, Refused
from ..protocol.reports import Notice, Report
from .bandwidth import Meter
from .dialling import dial
from .interface import Stream, Transport, Unreachable
from .link import CLOSED, Link, frame
from .listen import Placement

CROSSED_SECONDS = 5.0  # two links this close in time came from both sides dialling at once
YIELD_SECONDS = 0.05
MAX_GREETINGS = 64
GREETINGS_PER_PEER = 2


@dataclass
class _Line:
    link: Link
    outbound: bool
    outbox: Outbox
    has_overflowed: bool = False
    since: float = field(default_factory=time.monotonic)
    has_mail: asyncio.Event = field(default_factory=asyncio.Event)


class Connections:
    def __init__(
        self,
        core: Core,
        me: bytes,
        transport: Transport,
        placement: Placement,
        meter: Meter,
        dispatch: Callable[[events.Event], None],
        spawn: Callable[[Coroutine[object, object, None]], "asyncio.Task[None]"],
        report: Callable[[Report], None],
    ) -> None:
        self._core, self._me, self._transport, self._placement = core, me, transport, placement
        self._meter, self._dispatch, self._spawn, self._report = meter, dispatch, spawn, report
        self._lines: dict[bytes, _Line] = {}
        self._uplink = Uplink(time.monotonic)
        self._greetings: Counter[bytes] = Counter()
        self._warned: set[bytes] = set()

    def perform(self, action: LinkAction) -> None:
        match action:
            case Send(peer, item):
                if line := self._lines.get(peer):
                    line.outbox.push(item)
                    line.has_mail.set()
                    if line.outbox.is_overflowing:
                        line.link.close()
                        line.outbox = Outbox(self._core.answer)
                        line.has_overflowed = True
            case Dial():
                self._spawn(self._dial(action))
            case Drop(peer, _):
                if line := self._lines.pop(peer, None):
                    line.link.close()
                    self._spawn(self._transport.hang_up(peer))  # the connection may be as dead as the link

    def _may_dial(self, address: Address, resolved: Endpoint) -> bool:
        return address in self._placement.seeds or self._placement.may_dial(resolved)

    async def _dial(self, action: Dial) -> None:
        line = None
        try:
            stream = await dial(self._transport, action.peer, action.addresses, self._may_dial)
            line = await self._greet(Link(stream, self._meter), outbound=True)
        except Unreachable:
            pass
        if line is None:
            self._dispatch(events.DialEnded(action.peer))
        else:
            await self._talk(line)

    async def accept(self, stream: Stream) -> None:
        if self._greetings.total() >= MAX_GREETINGS or self._greetings[stream.peer] >= GREETINGS_PER_PEER:
            return
        self._greetings[stream.peer] += 1
        try:
            line = await self._greet(Link(stream, self._meter), outbound=False)
        finally:
            self._greetings -= Counter([stream.peer])
        if line:
            await self._spawn(self._talk(line))

    async def _greet(self, link: Link, *, outbound: bool) -> _Line | None:
        manifest, overlay = self._core.manifest, self._core.overlay
        try:
            hello = await link.greet(manifest.id, self._core.config.admission)
            is_visit = hello.run is None
            if not is_visit and hello.run != manifest.id:
                self._warn(link.peer, "other_run", "now serves another run")
            elif reason := self._core.gate.refusal(link.peer, hello.admission, is_visit=is_visit):
                await link.write(frame(Refused(reason)))
            elif is_visit:
                about: tuple[Message, ...] = (
                    Data(manifest.encode()),
                    self._core.head_message(),
                    self._core.statuses.nearby(),
                )
                await asyncio.wait_for(link.write(b"".join(map(frame, about))), 60)
            elif not overlay.admits(link.peer, time.monotonic()):
                await link.write(frame(overlay.referrals()))
            elif line := self._take(link, outbound, hello.admission if manifest.rules.invite_only else None):
                return line
            await link.linger(60 if is_visit else 1)
        except VersionError as error:
            self._warn(link.peer, "incompatible", f"runs an incompatible release: {error}")
            await link.linger(1)
        except TimeoutError:
            await self._transport.hang_up(link.peer)
        except (FormatError, *CLOSED):
            pass
        link.close()
        return None

    def _warn(self, peer: bytes, kind: str, problem: str) -> None:
        """Only about addresses that the user gave; strangers must not fill the terminal."""
        if peer not in self._warned and any(seed.key == peer for seed in self._placement.seeds):
            self._warned.add(peer)
            self._report(Notice(kind, f"The node {peer_id(peer)} {problem}. Going on without it."))

    def _take(self, link: Link, outbound: bool, admission: Pass | None) -> _Line | None:
        line = _Line(link, outbound, Outbox(self._core.answer, self._uplink))
        if old := self._lines.get(link.peer):
            is_crossed = old.outbound != outbound and line.since - old.since < CROSSED_SECONDS
            if is_crossed and outbound != (self._me < link.peer):  # both sides keep the lower key's
                return None
            old.link.close()
        self._lines[link.peer] = line
        self._dispatch(events.LinkUp(link.peer, outbound, admission))
        return line

    async def _talk(self, line: _Line) -> None:
        peer, misbehaved, allowance = line.link.peer, False, RateLimit()
        writing = self._spawn(self._write(line))
        try:
            while True:
                message = await line.link.receive(
                    lambda: self._core.frame_limit(peer), lambda: self._dispatch(events.Receiving(peer))
                )
                if self._lines.get(peer) is not line or line.has_overflowed:
                    break
                self._dispatch(events.Received(peer, message))
                if delay := allowance.delay_after(message, time.monotonic()):
                    await asyncio.sleep(delay)
        except FormatError:
            misbehaved = True
        except CLOSED:
            pass
        finally:
            writing.cancel()
            line.link.close()
        if self._lines.get(peer) is line:
            del self._lines[peer]
            self._dispatch(events.LinkDown(peer, misbehaved or line.has_overflowed))

    def _pace(self, line: _Line) -> float | None:
        holds_up_requests = line.outbox.has_messages and not line.link.is_downloading
        return None if holds_up_requests else self._core.upload_pace(line.link.peer)

    async def _write(self, line: _Line) -> None:
        while True:
            await line.has_mail.wait()
            batch = bytearray()
            while len(batch) < PIECE_BYTES and (message := line.outbox.pop()):
                batch += frame(message)
            if len(batch) < PIECE_BYTES:
                line.has_mail.clear()
                if line.outbox.has_blobs and not batch:
                    asyncio.get_running_loop().call_later(YIELD_SECONDS, line.has_mail.set)
                elif line.outbox.has_blobs:
                    line.has_mail.set()
            try:
                await line.link.write_paced(bytes(batch), lambda: self._pace(line))
            except CLOSED:
                line.link.close()
                return
            await asyncio.sleep(0)  # a fast reader must not keep the loop to itself
