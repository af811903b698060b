"""Runs the core's jobs on a real model, in a thread of its own."""

import gc
import queue
import threading
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

import torch

from ..audit.auditor import Auditor
from ..optim import Contribution, NonFiniteGradient
from ..protocol.errors import FormatError
from ..protocol.manifest import Manifest
from ..protocol.reports import Notice
from ..store.blobs import BlobMissing, BlobStore
from ..store.home import Home
from ..train.device import release_memory, return_freed_tensors
from ..train.learner import Learner
from ..train.needs import check_can_train
from ..train.ranks import Ranks
from ..train.replica import Replica
from ..train.spec import TaskSpec
from . import jobs
from .budget import arrange
from .hardware import memory_room
from .memory_cap import MemoryCap
from .pacing import paced
from .worker import Deliver, SwarmBlobs

SMALL_MODEL_PARAMETERS = 2_000_000  # more threads than one only slow these down
MOMENTUM_SECONDS = 5.0
MOMENTUM_TIME_SHARE = 0.02


def fit_threads(manifest: Manifest, threads: int | None = None) -> None:
    """Call it in the thread that computes."""
    if threads or (
        manifest.parameters < SMALL_MODEL_PARAMETERS and not TaskSpec.of(manifest).assets.get("frozen")
    ):
        torch.set_num_threads(threads or 1)


class WeightJobs:
    """The jobs that move or store a replica's weights."""

    def __init__(self, replica: Replica, store: BlobStore) -> None:
        self._replica, self._store = replica, store
        self._undo: deque[object] = deque()

    def perform(self, job: jobs.Load | jobs.Apply | jobs.Rewind | jobs.Save) -> jobs.Outcome:
        replica = self._replica
        match job:
            case jobs.Save():
                return jobs.Saved(replica.save_weights(self._store))
            case jobs.Load(weights):
                self._undo.clear()
                try:
                    replica.load_weights(weights)
                except BlobMissing:
                    return jobs.Unreadable(weights)
                except FormatError:
                    if weights == replica.manifest.weights:
                        raise
                    return jobs.Unreadable(weights, is_invalid=True)
            case jobs.Apply(round_, shares, depth, rounds):
                replica.rounds = rounds
                while len(self._undo) > max(0, depth - 1):
                    self._undo.popleft()
                if depth:
                    self._undo.append(replica.snapshot())
                replica.apply(round_, [Contribution(*share) for share in shares])
            case jobs.Rewind(rounds):
                replica.restore([self._undo.pop() for _ in range(rounds)][-1])
        return jobs.Moved(replica.checksum())


class ModelWorker:
    def __init__(
        self,
        device: torch.device,
        home: Home,
        threads: int | None,
        private_data: Path | None,
        max_memory: int | None = None,
        ranks: Ranks | None = None,
    ) -> None:
        self._ranks, self._memory = ranks, memory_room(device, max_memory)[0]
        self._memory_cap = MemoryCap(device, max_memory)
        self._device, self._momentum_path, self._private_cache = device, home.momentum_path, home.private_path
        self._threads, self._private_data = threads, private_data
        self._jobs: queue.SimpleQueue[jobs.Job | None] = queue.SimpleQueue()
        self._wrap_up = threading.Event()
        self._thread: threading.Thread | None = None
        self._model: tuple[Learner, WeightJobs] | None = None
        self._auditor: Auditor | None = None
        self._has_new_momentum = False
        self._momentum_due = 0.0

    def start(self, manifest: Manifest, blobs: SwarmBlobs, deliver: Deliver) -> None:
        check_can_train(manifest, self._private_data)
        self._manifest, self._blobs = manifest, blobs
        self._progress = paced(deliver)
        self._arrangement = arrange(manifest, self._memory, is_gpu=self._device.type == "cuda")
        if self._arrangement.is_offloaded:
            return_freed_tensors()
        if self._arrangement.is_lean:
            deliver(Notice("memory", f"Memory is short, so this peer trains {self._arrangement.name}."))
        self._thread = threading.Thread(target=self._work, args=(deliver,), name="training", daemon=True)
        self._thread.start()

    def submit(self, job: jobs.Job) -> None:
        self._wrap_up.clear()
        self._jobs.put(job)

    def wrap_up(self) -> None:
        self._wrap_up.set()

    def close(self) -> None:
        self._wrap_up.set()
        self._jobs.put(None)
        if self._thread:
            self._thread.join()
        if self._ranks:
            with suppress(RuntimeError):  # a rank has died
                self._ranks.tell("close")
        self._model = self._auditor = None
        gc.collect()
        release_memory(self._device)

    def _work(self, deliver: Deliver) -> None:
        try:
            fit_threads(self._manifest, self._threads)
            while (job := self._jobs.get()) is not None:
                deliver(self._perform(job))
                if time.monotonic() >= self._momentum_due:
                    self._save_momentum()
        except BaseException as error:
            deliver(error)
        else:
            with suppress(OSError):  # the last saved momentum stays
                self._save_momentum()

    def _perform(self, job: jobs.Job) -> jobs.Outcome:
        try:
            learner, weight_jobs = self._model = self._model or self._build()
            if isinstance(job, jobs.Measure):
                return jobs.Measured(learner.held_out_loss())
        except BlobMissing as error:
            return jobs.Unreadable(error.blob)
        return self._train(learner, job) if isinstance(job, jobs.Train) else weight_jobs.perform(job)

    def _build(self) -> tuple[Learner, WeightJobs]:
        learner = Learner(
            self._manifest,
            self._blobs,
            self._device,
            private_data=self._private_data,
            private_cache=self._private_cache,
            progress=self._progress,
            arrangement=self._arrangement,
            ranks=self._ranks,
        )
        learner.load_momentum(self._momentum_path)
        return learner, WeightJobs(learner, self._blobs.store)

    def _train(self, learner: Learner, job: jobs.Train) -> jobs.Outcome:
        started = time.monotonic()
        deadline = started + self._manifest.rules.round_seconds
        for payload in job.put_back:
            learner.put_back(payload)
        try:
            update = learner.compute(
                job.sample_seed,
                job.slot,
                look_ahead=True,
                should_stop=lambda: self._wrap_up.is_set() or time.monotonic() >= deadline,
            )
        except NonFiniteGradient as error:
            return jobs.Skipped(
                "non_finite",
                f"Skipped a batch: {error}. If this goes on, the lr is too high or this device is faulty.",
            )
        except BlobMissing:
            return jobs.Skipped("no_data", "No node within reach has the training data. Waiting for one.")
        self._has_new_momentum = True
        self._memory_cap.check(learner)
        if not self._manifest.rules.audits:
            return jobs.Trained(*update)
        self._auditor = self._auditor or Auditor(learner, job.me)
        return jobs.Trained(
            *update, tuple(self._auditor.review(job.landed, job.barred, time.monotonic() - started))
        )

    def _save_momentum(self) -> None:
        if self._model and self._has_new_momentum:
            started = time.monotonic()
            self._model[0].save_momentum(self._momentum_path)
            now = time.monotonic()
            self._momentum_due = now + max(MOMENTUM_SECONDS, (now - started) / MOMENTUM_TIME_SHARE)
            self._has_new_momentum = False
