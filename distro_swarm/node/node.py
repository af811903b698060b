"""A real node: the core, given a transport, a monotonic clock and a worker."""

import asyncio
import dataclasses
import logging
import time
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from random import Random
from typing import Any, Protocol

import msgspec

from ..core import chores, events, jobs
from ..core.config import Config
from ..core.core import Core, WakeAt
from ..core.linking import Leave
from ..core.staging import Move
from ..core.view import View
from ..ledger.standing import last_round
from ..ledger.tree import Switch
from ..net.link_scheduler import LinkScheduler
from ..net.neighbours import LinkAction
from ..net.statuses import status_seconds
from ..protocol import reports
from ..protocol.address import Address
from ..protocol.errors import FormatError, UserError, VersionError
from ..protocol.manifest import Manifest
from ..protocol.messages import Hello
from ..protocol.status import Activity, Status
from ..store.home import Home
from ..store.issuer import issued_orders, not_applied, verdicts
from ..transport.connections import Connections
from ..transport.discovery import Discovery
from ..transport.first_contact import FirstContact, turned_away
from ..transport.interface import Stream, Transport
from ..transport.listen import Placement
from .resources.budget import Room, fit
from .stage_choice import note_stage, with_stage
from .status import Hardware, SelfReport
from .worker.chores import Chores, Stopped
from .worker.interface import SwarmBlobs, Worker

FAREWELL_SECONDS = 0.1
ORDER_SECONDS = 0.5

_log = logging.getLogger(__name__)
_log.addHandler(logging.NullHandler())  # or a script that configures no logging would print them


def _log_exception(_: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """hivemind leaves tasks behind when its daemon dies. One of this node's own ends it, through `_spawn`."""
    _log.error("In the event loop: %s", context["message"], exc_info=context.get("exception"))


class Watcher(Protocol):
    """Follows a node on its loop, so it must be quick."""

    async def serve(self) -> str | None:
        """Returns the URL of its dashboard, if it has one."""

    def on_switch(self, switch: Switch) -> None:
        """The head has changed, and the log holds the change."""

    def on_report(self, report: reports.Report) -> None: ...

    async def close(self) -> None: ...


Service = Callable[["Node"], Coroutine[object, object, None]]  # it runs for as long as the node does


@dataclasses.dataclass(frozen=True)
class Extras:
    """What a command adds to a node."""

    hardware: Hardware = dataclasses.field(default_factory=Hardware)
    find_room: Callable[[], Room] | None = None  # without it, the config is taken as it is
    watch: Callable[["Node"], Watcher] | None = None  # called once the node has a view
    chores: Callable[[Home, Callable[[reports.Report], None]], Chores] = Chores
    services: Sequence[Service] = ()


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
        traffic: LinkScheduler,
        wait_seconds: float,
        extras: Extras,
    ) -> None:
        self.home, self.traffic, self._config, self._placement = home, traffic, config, placement
        self._transport, self._worker, self._output, self._extras = transport, worker, report, extras
        self._first_contact = FirstContact(config.seeds, wait_seconds, self._report, config.admission)
        self._identity = home.identity()
        self._chores, self._chore_threads = extras.chores(home, self.post), ThreadPoolExecutor(4, "chore")
        self._discovery = Discovery(self.view, placement, transport, self._dispatch, self._report)
        # These four need the run's manifest, which a joiner gets only once it runs.
        self._core: Core | None = None
        self._watcher: Watcher | None = None
        self._connections: Connections | None = None
        self._blobs: SwarmBlobs | None = None
        self._stalled: frozenset[bytes] = frozenset()  # read by the worker's thread
        self._tasks: set[asyncio.Task[None]] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._ended = asyncio.Event()
        self._has_said_farewell = self.has_moved = False
        self._error: BaseException | None = None

    @property
    def addresses(self) -> list[Address]:
        """The one that most others can reach comes first."""
        return self._discovery.addresses

    def view(self) -> View:
        assert self._core is not None
        return self._core.view()

    def stop(self, farewell: Activity = "left") -> None:
        """Call it on the node's loop."""
        if self._connections and not (self._ended.is_set() or self._has_said_farewell):
            self._has_said_farewell = True
            self._tell_status(farewell)
            self._loop.call_later(FAREWELL_SECONDS, self._ended.set)
        elif not self._has_said_farewell:
            self._ended.set()

    async def run(self, reported_round: int = -1) -> int:
        """Takes the last round that was reported before a pause, and returns the last one since."""
        self._loop = asyncio.get_running_loop()
        self._loop.set_exception_handler(_log_exception)
        self._spawn(self._start(reported_round))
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
        return self.view().reported_round if self._core else reported_round

    async def _shut_down(self) -> None:
        self._ended.set()
        if self._timer:
            self._timer.cancel()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._chores.stop.set()
        await self._transport.close()
        if self._watcher:
            await self._watcher.close()
        if self._worker and self._blobs:
            self._blobs.closed.set()
            await asyncio.to_thread(self._worker.close)
        await asyncio.to_thread(self._chore_threads.shutdown)

    def _fail(self, error: BaseException) -> None:
        if self._ended.is_set():
            _log.error("An error while stopping", exc_info=error)
        else:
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

    async def _find_run(self) -> tuple[Manifest, list[Status]]:
        """Also returns the statuses that the first contact gave, if there was one."""
        home, first_contact, found = self.home, self._first_contact, None
        if home.manifest is None:
            await first_contact.wait_for_a_listener()
        await self._transport.start(self._accept)
        if home.manifest is None:
            found = await first_contact.about(self._transport, self.traffic)
        elif self._config.seeds:
            found = await first_contact.about_if_reachable(self._transport, self.traffic)
        if found:
            home.adopt(found.manifest)  # refuses another run
        assert home.manifest is not None
        return home.manifest, found.statuses if found else []

    async def _start(self, reported_round: int) -> None:
        (manifest, statuses), home = await self._find_run(), self.home
        for notice in home.take_notices():
            self._report(notice)
        needs, config = None, with_stage(home, self._config, statuses)
        if not manifest.rules.has_invitations:
            config = dataclasses.replace(config, admission=None)
        elif config.admission:
            home.log.set_fact("pass", config.admission.encode())
        if self._extras.find_room:
            needs, config = fit(manifest, config, self._extras.find_room())
        waiting = issued_orders(home, after=home.log.standing_at(home.log.last_round).orders)
        self._core = Core(
            manifest,
            self._identity,
            home.log,
            home.blobs,
            config,
            Random(),
            time.monotonic(),
            reported_round,
            waiting,
        )
        self._self_report = SelfReport(manifest.rules, self._identity, self.traffic, self._extras.hardware)
        await self._discovery.refresh()
        self._watcher = self._extras.watch(self) if self._extras.watch else None
        dashboard = await self._watcher.serve() if self._watcher else None
        hello = Hello.of(manifest, config.admission)
        self._connections = Connections(
            hello, self._transport, self._placement, self.traffic, self._dispatch, self._spawn, self._report
        )
        if self._worker:
            self._blobs = SwarmBlobs(
                manifest,
                home.blobs,
                lambda shards: self.post(events.ShardsNeeded(shards)),
                lambda blob: blob in self._stalled,
            )
            self._worker.start(manifest, self._blobs, self.post, config.stage)
        texts = list(map(str, self.addresses))
        self._report(reports.Listening(texts[0], self._identity.peer_id, dashboard, texts))
        standing = self.view().head.standing
        rounds = last_round(standing, manifest.rules)
        sizes, kernels = (manifest.parameters, manifest.payload_bytes), self._extras.hardware.kernels
        self._report(
            reports.Joined(
                manifest.id.hex(), manifest.name, rounds, *sizes, kernels(sizes[0]), config.stage or None
            )
        )
        if needs:
            self._report(needs)
        self._dispatch(events.Reachable(tuple(self.addresses)))
        self._spawn(self._discovery.follow_addresses())
        self._spawn(self._discovery.discover())
        self._spawn(self._discovery.revive_transport(self._accept))
        self._spawn(self._share_status())
        self._spawn(self._pass_on_orders(standing.orders))
        for service in self._extras.services:
            self._spawn(service(self))

    def post(self, event: events.Event | reports.Report | BaseException) -> None:
        """For use from any thread."""
        with suppress(RuntimeError):  # the loop has closed
            if isinstance(event, BaseException):
                self._loop.call_soon_threadsafe(self._fail, event)
            elif isinstance(event, reports.Report):
                self._loop.call_soon_threadsafe(self._report, event)
            else:
                self._loop.call_soon_threadsafe(self._dispatch, event)

    def _dispatch(self, event: events.Event) -> None:
        if self._ended.is_set():
            return
        assert self._core is not None and self._connections is not None
        try:
            for action in self._core.handle(event, time.monotonic()):
                if isinstance(action, LinkAction):
                    self._connections.perform(action)
                elif isinstance(action, WakeAt):
                    if self._timer:
                        self._timer.cancel()
                    self._timer = self._loop.call_later(max(0.001, action.at - time.monotonic()), self._wake)
                elif isinstance(action, reports.Report):
                    self.tell(action)
                elif isinstance(action, chores.Chore):
                    self._chore_threads.submit(self._do_chore, action)
                elif isinstance(action, Leave):
                    self._fail(turned_away(action.reason))
                elif isinstance(action, Move):
                    self._move(action.stage)
                elif isinstance(action, Switch):
                    if self._watcher:
                        self._watcher.on_switch(action)
                elif self._worker and isinstance(action, jobs.WrapUp):
                    self._worker.wrap_up()
                elif self._worker and not isinstance(action, jobs.WrapUp):
                    self._worker.submit(action)
        except Exception as error:
            self._fail(error)

    def _move(self, stage: int) -> None:
        if not self._has_said_farewell:
            self._report(reports.Notice("moving", f"Stage {stage} needs this peer more, so it moves there."))
            note_stage(self.home, stage, may_move=True)
            self.has_moved = True
            self.stop("paused")

    def _do_chore(self, chore: chores.Chore) -> None:
        try:
            self.post(self._chores.perform(chore))
        except Stopped:
            pass
        except BaseException as error:
            self.post(error)

    def _wake(self) -> None:
        self._dispatch(events.Tick())
        if self._worker:
            self._stalled = self.view().stalled

    def _report(self, report: reports.Report) -> None:
        if isinstance(report, reports.Notice):
            _log.info("Notice %s: %s", report.kind, report.message)
        elif isinstance(report, reports.Published | reports.Landed | reports.Lost):
            _log.debug("%s", report)
        self._output(report)

    def tell(self, report: reports.Report) -> None:
        """To the user, the dashboard and the node's own status. Call it on the node's loop."""
        if isinstance(report, reports.RoundDone):
            report = msgspec.structs.replace(report, sent=self.traffic.sent, received=self.traffic.received)
        self._self_report.note(report)
        if self._watcher:
            self._watcher.on_report(report)
        self._report(report)
        if isinstance(report, reports.Finished) and self._worker:
            self._loop.call_soon(self.stop, "finished")

    def _tell_status(self, activity: Activity | None = None) -> None:
        status = self._self_report.status(self.view(), activity)
        self._dispatch(events.OwnStatus(status, asks_others=bool(self._watcher or status.stage)))
        if status.joules is not None:
            self._report(reports.Energy(status.joules))

    async def _pass_on_orders(self, settled: int) -> None:
        """The host's commands leave them in the home folder."""
        while True:
            if orders := issued_orders(self.home, after=settled):
                self._dispatch(events.Ordered(tuple(orders)))
                view = self.view()
                for order, has_effect in verdicts(orders, view.head, view.manifest.rules).items():
                    settled = order.sequence
                    if has_effect and order.source and order.source.parts[-1].number:
                        continue  # a stream's next part is no news
                    if has_effect:
                        message = f"Order {order.sequence} ({order.kind}) has taken effect."
                        self._report(reports.Notice("order_applied", message))
                    else:
                        self._report(reports.Notice("order_not_applied", str(not_applied(order))))
            await asyncio.sleep(ORDER_SECONDS)

    async def _share_status(self) -> None:
        while not self._has_said_farewell:
            self._tell_status()
            await asyncio.sleep(status_seconds(self.view().manifest.rules))
