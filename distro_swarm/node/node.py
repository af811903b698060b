"""A real node: the core, given a transport, a monotonic clock and a worker."""

import asyncio
import logging
import random
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress

import msgspec

from ..net.introduction import Introduction
from ..net.link import Meter
from ..net.neighbours import Dial, Drop, Send
from ..net.overlay import DEGREE
from ..net.placement import Placement
from ..net.transport import Stream, Transport
from ..protocol import reports
from ..protocol.address import Address
from ..protocol.errors import FormatError, UserError, VersionError
from ..protocol.limits import MAX_CONTACTS_PER_MESSAGE
from ..protocol.manifest import Manifest
from ..store.home import Home
from . import events, jobs
from .core import Core
from .profile import Profile
from .switchboard import Switchboard
from .worker import SwarmBlobs, Worker

DEFAULT_WAIT_SECONDS = 90
DISCOVERY_SECONDS = 120.0

_log = logging.getLogger(__name__)


class Node:
    """`run` returns when a trainer has finished, or after `stop`. A node with no worker is a bootstrap."""

    def __init__(
        self,
        home: Home,
        profile: Profile,
        placement: Placement,
        transport: Transport,
        worker: Worker | None,
        report: Callable[[reports.Report], None],
        wait_seconds: float = DEFAULT_WAIT_SECONDS,
    ) -> None:
        self.home, self._profile, self._placement = home, profile, placement
        self._transport, self._worker, self._report = transport, worker, report
        self._introduction = Introduction(profile.seeds, wait_seconds, report)
        self._identity = home.identity()
        self.meter = Meter()
        self.addresses: list[Address] = []
        self._switchboard: Switchboard | None = None
        self._blobs: SwarmBlobs | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = 0.0
        self._ended = asyncio.Event()
        self._error: BaseException | None = None

    def stop(self) -> None:
        """Call it on the node's loop."""
        self._ended.set()

    async def run(self) -> None:
        self._loop = asyncio.get_running_loop()
        # hivemind leaves tasks behind when its daemon dies; this node's own report through `_spawn`.
        self._loop.set_exception_handler(lambda _, context: _log.debug("%s", context))
        self._spawn(self._start())
        try:
            await self._ended.wait()
        finally:
            await self._shut_down()
        if isinstance(self._error, FormatError):
            is_newer = isinstance(self._error, VersionError)
            remedy = "Install the same release as the host." if is_newer else "Tell the run's host."
            raise UserError(f"This node cannot take part in the run: {self._error}.", remedy) from None
        if self._error:
            raise self._error

    async def _shut_down(self) -> None:
        self._ended.set()
        if self._timer:
            self._timer.cancel()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._transport.close()
        if self._worker and self._blobs:
            self._blobs.closed.set()
            await asyncio.to_thread(self._worker.close)

    def _fail(self, error: BaseException) -> None:
        if not self._ended.is_set():
            self._error = error
            self._ended.set()

    def _spawn(self, work: Coroutine[object, object, None]) -> "asyncio.Task[None]":
        def on_done(task: "asyncio.Task[None]") -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self._fail(error)

        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(on_done)
        return task

    async def _accept(self, stream: Stream) -> None:
        if self._switchboard and not self._ended.is_set():
            await self._switchboard.accept(stream)

    async def _find_run(self) -> Manifest:
        home, introduction = self.home, self._introduction
        if home.manifest is None:
            await introduction.wait_for_a_listener()
        await self._transport.start(self._accept)
        if home.manifest is None:
            home.adopt(await introduction.manifest(self._transport, self.meter))
        elif self._profile.seeds and (found := await introduction.manifest_if_reachable(self._transport, self.meter)):
            home.adopt(found)  # refuses another run
        assert home.manifest is not None
        return home.manifest

    async def _start(self) -> None:
        manifest, home = await self._find_run(), self.home
        self.core = core = Core(
            manifest, self._identity, home.log, home.blobs, self._profile, random.Random(), time.monotonic()
        )
        self._switchboard = Switchboard(
            core,
            self._identity.key,
            self._transport,
            self._placement,
            self.meter,
            self.dispatch,
            self._spawn,
            self._report,
        )
        if self._worker:
            self._blobs = SwarmBlobs(
                manifest,
                home.blobs,
                lambda shards: self.post(events.ShardsNeeded(shards)),
                lambda blob: core.downloads.is_stalled(blob, time.monotonic()),
            )
            self._worker.start(manifest, self._blobs, self.post)
        self.addresses = await self._find_addresses()
        texts = list(map(str, self.addresses))
        self._report(reports.Listening(texts[0], self._identity.peer_id, None, texts))
        rounds = manifest.rules.rounds
        self._report(
            reports.Joined(manifest.id.hex(), manifest.name, rounds, manifest.parameters, manifest.payload_bytes)
        )
        self.dispatch(events.Reachable(tuple(self.addresses)))
        for duty in (self._follow_addresses, self._discover, self._revive_transport):
            self._spawn(duty())

    def post(self, event: events.Event | reports.Report | BaseException) -> None:
        """`dispatch`, from any thread."""
        with suppress(RuntimeError):  # the loop has closed
            if isinstance(event, BaseException):
                self._loop.call_soon_threadsafe(self._fail, event)
            elif isinstance(event, reports.Report):
                self._loop.call_soon_threadsafe(self._report, event)
            else:
                self._loop.call_soon_threadsafe(self.dispatch, event)

    def dispatch(self, event: events.Event) -> None:
        if self._ended.is_set():
            return
        assert self._switchboard is not None
        try:
            for action in self.core.handle(event, time.monotonic()):
                if isinstance(action, Send | Dial | Drop):
                    self._switchboard.perform(action)
                elif isinstance(action, reports.Report):
                    self._pass_on(action)
                elif self._worker and isinstance(action, jobs.WrapUp):
                    self._worker.wrap_up()
                elif self._worker and not isinstance(action, jobs.WrapUp):
                    self._worker.submit(action)
        except Exception as error:
            self._fail(error)
        if self._timer is None or self.core.wake_at < self._timer_at:
            if self._timer:
                self._timer.cancel()
            self._timer_at = self.core.wake_at
            self._timer = self._loop.call_later(max(0.001, self._timer_at - time.monotonic()), self._wake)

    def _wake(self) -> None:
        self._timer = None
        self.dispatch(events.Tick())

    def _pass_on(self, report: reports.Report) -> None:
        if isinstance(report, reports.RoundDone):
            report = msgspec.structs.replace(report, sent=self.meter.sent, received=self.meter.received)
        self._report(report)
        if isinstance(report, reports.Finished) and self._worker:
            self.stop()

    async def _find_addresses(self) -> list[Address]:
        own = [Address(endpoint, self._identity.key) for endpoint in self._placement.endpoints()]
        return self._placement.ranked([*own, *await self._transport.addresses()])

    async def _follow_addresses(self) -> None:
        """A relay or a mapped port comes soon after the start; a laptop changes networks at any time."""
        seconds = 1.0
        while True:
            await asyncio.sleep(seconds := min(seconds * 1.3, 15.0))
            if (addresses := await self._find_addresses()) and set(addresses) != set(self.addresses):
                if addresses[0] != self.addresses[0]:
                    self._report(reports.Notice("address", f"Others can now join through {addresses[0]}"))
                self.addresses = addresses
                self.dispatch(events.Reachable(tuple(addresses)))

    async def _discover(self) -> None:
        seconds = 0.0
        while True:
            await asyncio.sleep(seconds)
            seconds = min(3 * seconds + 5, DISCOVERY_SECONDS)
            peers = list(self.core.neighbours.by_key)
            random.shuffle(peers)
            with suppress(TimeoutError):
                async with asyncio.timeout(DISCOVERY_SECONDS):
                    found = await self._transport.discover(
                        self.core.overlay.contact, peers, search=len(peers) < DEGREE
                    )
                self.dispatch(
                    events.Discovered(tuple(random.sample(found, min(len(found), MAX_CONTACTS_PER_MESSAGE))))
                )

    async def _revive_transport(self) -> None:
        while True:
            await self._transport.failure()
            await asyncio.sleep(0.5)  # Ctrl-C reaches the daemon too, and this node may be about to stop
            self._report(reports.Notice("daemon_restarted", "The network daemon died. Starting a new one."))
            await self._transport.close()
            await self._transport.start(self._accept)
