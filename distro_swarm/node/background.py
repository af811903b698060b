"""A node that runs beside a script."""

import asyncio
import queue
import threading
from collections.abc import Callable
from pathlib import Path

from ..core import jobs
from ..core.config import Config
from ..net.pipeline.router import Pass
from ..protocol import reports
from ..protocol.manifest import Manifest
from ..store.home import Home, open_home
from ..train.loops.replica import check_is_loop
from ..transport import loop as event_loop
from .launch import Network, build_node
from .worker.interface import Deliver, SwarmBlobs

Reporter = Callable[[reports.Report], None]


class BackgroundNode:
    """A node in a thread of its own. As that node's `Worker`, it leaves the jobs to the script's thread."""

    def __init__(
        self, folder: Path, network: Network, found: Callable[[Home], None], report: Reporter
    ) -> None:
        self.wants_update = threading.Event()
        self._jobs: queue.SimpleQueue[jobs.Job | BaseException | None] = queue.SimpleQueue()
        self._leave = threading.Event()
        self._thread = threading.Thread(
            target=self._run, args=(folder, network, found, report), name="swarm", daemon=True
        )
        self._thread.start()

    def _run(self, folder: Path, network: Network, found: Callable[[Home], None], report: Reporter) -> None:
        async def until_told_to_leave(home: Home) -> None:
            node = build_node(home, network, Config(trains=True, seeds=network.seeds), self, report)
            running = asyncio.create_task(node.run())
            while not (running.done() or self._leave.is_set()):
                await asyncio.wait([running], timeout=0.1)
            node.stop()
            await running

        try:
            with open_home(folder) as home:
                self.home = home
                found(home)
                event_loop.run(until_told_to_leave(home))
        except BaseException as error:
            self._jobs.put(error)
        self._jobs.put(None)

    def next_job(self) -> jobs.Job | None:
        """None once the run is over. Raises what stopped the node."""
        if isinstance(job := self._jobs.get(), BaseException):
            raise job
        return job

    def leave(self) -> None:
        self._leave.set()
        self._thread.join()

    def start(self, manifest: Manifest, blobs: SwarmBlobs, deliver: Deliver, stage: int) -> None:
        check_is_loop(manifest)
        self.manifest, self.blobs, self.deliver = manifest, blobs, deliver

    def submit(self, job: jobs.Job | Pass) -> None:
        assert not isinstance(job, Pass)
        self.wants_update.clear()
        self._jobs.put(job)

    def wrap_up(self) -> None:
        self.wants_update.set()

    def close(self) -> None:
        """The script's thread holds all that there is to put away."""
