"""Runs an observer beside a real node, and hands what it sees to the dashboard and to other logs."""

import asyncio
import logging
import math
import sqlite3
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ..dashboard.observer.history import HISTORY_FILE, History
from ..dashboard.observer.observer import SLICE_SECONDS, Observer
from ..dashboard.observer.snapshot import Snapshot
from ..dashboard.server import REST_PER_WORK, Server
from ..dashboard.sinks import Sink
from ..dashboard.stats import PeerDetail, Stats
from ..dashboard.tensorboard import TensorBoardLog
from ..dashboard.weights_and_biases import WandbLog
from ..ledger.tree import Switch
from ..net.statuses import status_seconds
from ..protocol import reports
from ..protocol.address import Endpoint
from ..protocol.errors import VersionError
from ..protocol.identity import peer_id
from ..train.installation import is_local, own_source
from .node import Node

POLL_SECONDS = 0.5
LONGEST_REST_SECONDS = 2.0  # under a status interval, or a rest would look like a freeze
FINAL_SLICES = 50

_log = logging.getLogger(__name__)


def open_history(path: Path) -> tuple[History, str | None]:
    """A node must not stop for the sake of its charts, so a problem comes back as a sentence."""
    try:
        return History(path), None
    except (VersionError, sqlite3.OperationalError) as error:
        problem = f"Cannot use {path}: {error}. The dashboard will forget what it sees when this node stops."
    except sqlite3.DatabaseError:
        problem = f"{path} is damaged. The dashboard is rebuilding it from the log."
        with suppress(OSError, sqlite3.Error):
            for suffix in ("-wal", "-shm"):
                Path(f"{path}{suffix}").unlink(missing_ok=True)
            path.replace(f"{path}.damaged")
            return History(path), problem
    return History(":memory:"), problem


def source_to_show(endpoints: Sequence[Endpoint]) -> str | None:
    """A local path is of no use to a stranger, and none of their business."""
    source, is_private = own_source(), all(endpoint.is_loopback for endpoint in endpoints)
    return source if source and (is_private or not is_local(source)) else None


class ObservingWatcher:
    """Serves on the first of `endpoints` that is free. Port 0 means the port of last time, or else any."""

    def __init__(
        self,
        endpoints: Sequence[Endpoint],
        tensorboard: Path | None,
        wandb: str | None,
        source: str | None,
        node: Node,
    ) -> None:
        self._node, self._endpoints = node, endpoints
        self._source = source or (source_to_show(endpoints) if endpoints else None)
        self._sinks: list[Sink] = [TensorBoardLog(tensorboard)] if tensorboard else []
        if wandb:
            view, folder = node.view(), node.home.folder
            self._sinks.append(
                WandbLog(
                    wandb,
                    view.manifest,
                    peer_id(view.contact.author),
                    folder,
                    lambda text: node.post(reports.Notice("wandb", text)),
                )
            )
        history, problem = open_history(node.home.folder / HISTORY_FILE)
        if problem:
            node.post(reports.Notice("history", problem))
        self._status_seconds = status_seconds(node.view().manifest.rules)
        self._awake_at = time.monotonic(), time.time()
        self._observer = Observer(node.view(), node.home.log, history, time.monotonic(), self._sinks)
        self._server = Server(self)
        self._polling = asyncio.create_task(self._keep_polling())
        self._snapshot: Snapshot | None = None
        self._fresh_until = -math.inf
        self._has_complained = False

    async def serve(self) -> str | None:
        if not self._endpoints:
            return None
        history = self._observer.history
        bound = await self._server.start(self._endpoints, int(history.fact("port") or 0))
        with suppress(sqlite3.Error):
            history.set_fact("port", bound.port)
        is_everywhere = bound.ip and bound.ip.is_unspecified
        return f"http://{Endpoint('localhost', bound.port) if is_everywhere else bound}"

    def _now(self) -> float:
        """Notices a freeze. The monotonic clock may stop while the machine sleeps, and the wall clock not."""
        (then, wall_then), (now, wall) = self._awake_at, (time.monotonic(), time.time())
        self._awake_at = now, wall
        if max(now - then, wall - wall_then) > self._status_seconds:
            self._observer.was_frozen(now)
        return now

    def _poll(self, *, is_last: bool = False) -> bool:
        """Returns whether the history has caught up."""
        view, now = self._node.view(), self._now()
        try:
            is_current = self._observer.follow_chain(view)
            if is_current or is_last:
                self._observer.follow_swarm(view, now, is_last=is_last)
        except Exception as error:  # such as a full disk; the node's own writes decide whether it can go on
            _log.log(logging.DEBUG if self._has_complained else logging.ERROR, "Cannot record", exc_info=True)
            if not self._has_complained:
                self._has_complained = True
                self._node.post(reports.Notice("history", f"Cannot record the run's history: {error!r}."))
            return True
        return is_current

    async def _keep_polling(self) -> None:
        while True:
            began = time.perf_counter()
            is_current = self._poll()
            rest = REST_PER_WORK * (time.perf_counter() - began)
            await asyncio.sleep(
                min(max(POLL_SECONDS, rest), LONGEST_REST_SECONDS) if is_current else SLICE_SECONDS
            )

    def on_switch(self, switch: Switch) -> None:
        self._observer.on_switch(self._node.view(), switch, self._now())

    def on_report(self, report: reports.Report) -> None:
        if isinstance(report, reports.HeldOut):  # statuses come too seldom to carry every one of a fast run
            view = self._node.view()
            self._observer.poll.note_held_out(
                view, view.contact.author, report.round, report.loss, report.sources
            )

    def _fresh_snapshot(self) -> Snapshot:
        if self._snapshot is None or time.monotonic() > self._fresh_until:
            began = time.thread_time()
            self._poll()
            node, now = self._node, time.monotonic()
            self._snapshot = Snapshot(
                node.view(), self._observer, node.traffic, node.addresses, now, self._source
            )
            rest = REST_PER_WORK * (time.thread_time() - began)
            self._fresh_until = time.monotonic() + max(POLL_SECONDS, rest)
        return self._snapshot

    def stats(self) -> Stats:
        return self._fresh_snapshot().stats

    def detail(self, key: bytes) -> PeerDetail | None:
        return self._fresh_snapshot().detail(key)

    async def close(self) -> None:
        await self._server.close()
        self._polling.cancel()
        any(self._poll(is_last=True) for _ in range(FINAL_SLICES))
        self._observer.history.close()
        for sink in self._sinks:
            await asyncio.to_thread(sink.close)
