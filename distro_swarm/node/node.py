"""A real node: the core, given a transport, a monotonic clock and a worker."""

import asyncio
import dataclasses
import logging
import random
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Protocol

import msgspec

from ..core import events, jobs
from ..core.config import Config
from ..core.core import Core, Leave
from ..ledger.standing import last_round
from ..ledger.tree import Switch
from ..net.neighbours import LinkAction
from ..net.statuses import status_seconds
from ..protocol import reports
from ..protocol.address import Address
from ..protocol.errors import FormatError, UserError, VersionError
from ..protocol.manifest import Manifest
from ..protocol.messages import GetStatuses, Statuses
from ..protocol.status import Activity
from ..store.home import Home
from ..store.issuer import issued_orders, not_applied, verdicts
from ..transport.bandwidth import Meter
from ..transport.connections import Connections
from ..transport.discovery import Discovery
from ..transport.first_contact import FirstContact, turned_away
from ..transport.interface import Stream, Transport
from ..transport.listen import Placement
from .resources.budget import Room, fit
from .status import Hardware, SelfReport
from .worker.interface import SwarmBlobs, Worker

DEFAULT_WAIT_SECONDS = 90
FAREWELL_SECONDS = 0.1
ORDER_SECONDS = 0.5
ASKED_FOR_STATUSES = 4

_log = logging.getLogger(__name__)


class Watcher(Protocol):
    """Follows a node on its loop, so it must be quick."""

    async def start(self, node: "Node") -> str | None:
        """Called once the node has its core. Returns the URL of its dashboard, if it serves one."""

    def on_switch(self, switch: Switch) -> None:
        """The head has changed, and the log holds the change."""

    def on_report(self, report: reports.Report) -> None: ...

    async def close(self) -> None:
        """Called even if `start` was not."""


class Node:
    """`run` returns when a trainer has finished, or after `stop`. A node with no worker is a bootstrap."""

    def __init__(
        self,
        home: Home,
        config: Config,
        placement: Placement,
        transport: Transport,
        worker: Worker | None,
        report: Callable[[reports.Report], None],
        wait_seconds: float = DEFAULT_WAIT_SECONDS,
    ) -> None:
        self.hardware = Hardware()
        self.watchers: list[Watcher] = []
        self.find_room: Callable[[], Room] | None = None  # without it, the config is taken as it is
        self.home, self._config, self._placement = home, config, placement
        self._transport, self._worker, self._report = transport, worker, report
        self._introduction = FirstContact(config.seeds, wait_seconds, report, config.admission)
        self._identity = home.identity()
        self.meter = Meter()
        self._reach = Discovery(self._identity.key, placement, transport, self.dispatch, report)
        self._connections: Connections | None = None
        self._blobs: SwarmBlobs | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = 0.0
        self._ended = asyncio.Event()
        self._has_said_farewell = False
        self._error: BaseException | None = None

    @property
    def addresses(self) -> list[Address]:
        """The one that most others can reach comes first."""
        return self._reach.addresses

    def stop(self, farewell: Activity = "left") -> None:
        """Call it on the node's loop."""
        if self._connections and not (self._ended.is_set() or self._has_said_farewell):
            self._has_said_farewell = True
            self._tell_status(farewell)
            self._loop.call_later(FAREWELL_SECONDS, self._ended.set)
        elif not self._has_said_farewell:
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
        for watcher in self.watchers:
            await watcher.close()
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
        if self._connections and not self._ended.is_set():
            await self._connections.accept(stream)

    async def _find_run(self) -> Manifest:
        home, introduction = self.home, self._introduction
        if home.manifest is None:
            await introduction.wait_for_a_listener()
        await self._transport.start(self._accept)
        if home.manifest is None:
            home.adopt((await introduction.about(self._transport, self.meter)).manifest)
        elif self._config.seeds and (
            found := await introduction.about_if_reachable(self._transport, self.meter)
        ):
            home.adopt(found.manifest)  # refuses another run
        assert home.manifest is not None
        return home.manifest

    async def _start(self) -> None:
        manifest, home = await self._find_run(), self.home
        for notice in home.take_notices():
            self._report(notice)
        needs, config = None, self._config
        if not manifest.rules.invite_only:
            config = dataclasses.replace(config, admission=None)
        elif config.admission:
            home.log.set_fact("pass", config.admission.encode())
        if self.find_room:
            needs, config = fit(manifest, config, self.find_room())
        self.core = core = Core(
            manifest,
            self._identity,
            home.log,
            home.blobs,
            config,
            random.Random(),
            time.monotonic(),
        )
        self._self_report = SelfReport(core, self._identity, self.meter, self.hardware)
        core.statuses.note(self._self_report.status(), time.monotonic())
        self._reach.addresses = await self._reach.find_addresses()
        dashboard = next(filter(None, [await watcher.start(self) for watcher in self.watchers]), None)
        self._connections = Connections(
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
        texts = list(map(str, self.addresses))
        self._report(reports.Listening(texts[0], self._identity.peer_id, dashboard, texts))
        rounds = last_round(core.ledger.head.standing, manifest.rules)
        sizes, kernels = (manifest.parameters, manifest.payload_bytes), self.hardware.kernels
        self._report(reports.Joined(manifest.id.hex(), manifest.name, rounds, *sizes, kernels(sizes[0])))
        if needs:
            self._report(needs)
        self.dispatch(events.Reachable(tuple(self.addresses)))
        self._spawn(self._reach.follow_addresses())
        self._spawn(self._reach.discover(core))
        self._spawn(self._reach.revive_transport(self._accept))
        self._spawn(self._share_status())
        self._spawn(self._pass_on_orders(core.ledger.head.standing.orders))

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
        assert self._connections is not None
        try:
            for action in self.core.handle(event, time.monotonic()):
                if isinstance(action, LinkAction):
                    self._connections.perform(action)
                elif isinstance(action, reports.Report):
                    self._pass_on(action)
                elif isinstance(action, Leave):
                    self._fail(turned_away(action.reason))
                elif isinstance(action, Switch):
                    for watcher in self.watchers:
                        watcher.on_switch(action)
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
        self._self_report.note(report)
        for watcher in self.watchers:
            watcher.on_report(report)
        self._report(report)
        if isinstance(report, reports.Finished) and self._worker:
            self._loop.call_soon(self.stop, "finished")

    def _tell_status(self, activity: Activity | None = None) -> None:
        status = self._self_report.status(activity)
        self.core.statuses.note(status, time.monotonic())
        self.core.neighbours.broadcast(Statuses((status,)))
        if self.watchers:
            peers = list(self.core.neighbours.by_key)
            for peer in random.sample(peers, min(len(peers), ASKED_FOR_STATUSES)):
                self.core.neighbours.send(peer, GetStatuses())
        if status.joules is not None:
            self._report(reports.Energy(status.joules))
        self.dispatch(events.Tick())

    async def _pass_on_orders(self, settled: int) -> None:
        """The host's commands leave them in the home folder."""
        while True:
            if orders := issued_orders(self.home, after=settled):
                self.dispatch(events.Ordered(tuple(orders)))
            for order, has_effect in verdicts(
                orders, self.core.ledger.head, self.core.manifest.rules
            ).items():
                settled = order.sequence
                if has_effect:
                    message = f"Order {order.sequence} ({order.kind}) has taken effect."
                    self._report(reports.Notice("order_applied", message))
                else:
                    self._report(reports.Notice("order_not_applied", str(not_applied(order))))
            await asyncio.sleep(ORDER_SECONDS)

    async def _share_status(self) -> None:
        while not self._has_said_farewell:
            self._tell_status()
            await asyncio.sleep(status_seconds(self.core.manifest.rules))
