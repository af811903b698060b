"""Runs the core's jobs on a real model, in a thread of its own."""

import gc
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch

from ...core import jobs
from ...net.pipeline.router import Pass
from ...optim.backend import kernels_for
from ...optim.transfers import unless_out_of_memory
from ...protocol.errors import UserError
from ...protocol.manifest import Manifest
from ...protocol.reports import Notice, Privacy
from ...store.blobs import BlobMissing
from ...store.home import Home
from ...train.compute.device import release_memory
from ...train.compute.memory import DeviceMemory
from ...train.compute.memory_modes import MemoryMode
from ...train.compute.ranks import Ranks
from ...train.compute.spill import Spill
from ...train.learner import Learner, TooLittleMemory
from ...train.privacy.budget import Budget, BudgetSpent
from ...train.privacy.disclosure import what_leaves
from ...train.privacy.learner import PrivateLearner
from ...train.requirements import can_stream, check_can_train
from ...train.spec import TaskSpec
from ...train.stages.learner import NoPasses, StageLearner
from ..resources.budget import held_by
from .executor import Executor
from .interface import Deliver, SwarmBlobs
from .memory_manager import MemoryManager
from .pacing import paced
from .passes import Passes
from .reviewer import Reviewer
from .threads import fit_threads

MOMENTUM_SECONDS = 5.0
MOMENTUM_TIME_SHARE = 0.002  # the card idles meanwhile, and a large momentum wears a disk
MEMORY_WAIT_SECONDS = 10.0
NO_MEMORY = "Other programs leave too little memory to train. This peer waits until there is enough."

BUDGET_SPENT = "The privacy budget is spent, so this peer trains no more. It still follows the run."
NO_PIPELINE = (
    "No micro-batch is passing through this stage. Each stage needs a peer, and links to the next one's."
)


class ModelWorker:
    def __init__(
        self,
        device: torch.device,
        home: Home,
        threads: int | None,
        private_data: Path | None,
        max_memory: int | None = None,
        ranks: Ranks | None = None,
        *,
        streams: bool = False,
        budget: Budget | None = None,
    ) -> None:
        """With `streams`, it does so even if the model would fit."""
        self._streams, self._folder, self._budget = streams, home.folder, budget
        self._ranks, self._memory = ranks, DeviceMemory(device, max_memory)
        self._device, self._momentum_path, self._private_cache = device, home.momentum_path, home.private_path
        self._threads, self._private_data = threads, private_data
        self._jobs: deque[jobs.Job | None] = deque()
        self._has_jobs = threading.Semaphore(0)
        self._beside = ThreadPoolExecutor(1, "applying")
        self._wrap_up = threading.Event()
        self._thread: threading.Thread | None = None
        self._model: tuple[Learner, Executor] | None = None
        self._reviewer: Reviewer | None = None
        self._has_new_momentum = False
        self._momentum_due = 0.0

    def start(self, manifest: Manifest, blobs: SwarmBlobs, deliver: Deliver, stage: int = 0) -> None:
        check_can_train(manifest, self._private_data)
        self._manifest, self._blobs = manifest, blobs
        self._deliver, self._progress = deliver, paced(deliver)
        applies_on_cpu = kernels_for(self._device).name == "cpu"
        may_stream = can_stream(manifest) and not (stage or self._ranks)
        if (stage and self._ranks) or (self._streams and not may_stream):
            raise UserError(
                "Only a peer with one device can hold a stage, or stream a whole language model.",
                "Use only one of --stage, --stream and several devices.",
            )
        self._check_privacy(TaskSpec.of(manifest))
        self._stage, self._passes = stage, Passes(deliver)
        self._manager = MemoryManager(
            held_by(manifest, stage),
            self._memory,
            deliver,
            applies_on_cpu=applies_on_cpu,
            may_stream=may_stream,
            must_stream=self._streams,
        )
        self._thread = threading.Thread(target=self._work, name="training", daemon=True)
        self._thread.start()

    def _check_privacy(self, spec: TaskSpec) -> None:
        if self._budget and (self._ranks or not (spec.private and can_stream(self._manifest))):
            raise UserError(
                "Differential privacy is for a language model that trains on your own --data, on one device.",
                "Leave out --epsilon, or name one --device.",
            )
        if spec.private and not self._budget:
            words = what_leaves(
                invite_only=self._manifest.rules.invite_only, has_held_out="held_out" in spec.assets
            )
            self._deliver(Notice("private_data", words))

    def submit(self, job: jobs.Job | Pass) -> None:
        if isinstance(job, Pass):
            self._passes.put(job)
            return
        if isinstance(job, jobs.Train):
            self._wrap_up.clear()
        self._jobs.append(job)
        self._has_jobs.release()

    def wrap_up(self) -> None:
        self._wrap_up.set()

    def close(self) -> None:
        self._wrap_up.set()
        self._jobs.append(None)
        self._has_jobs.release()
        if self._thread:
            self._thread.join()
        self._beside.shutdown()
        if self._ranks:
            with suppress(RuntimeError):  # a rank has died
                self._ranks.tell("close")
        self._model = self._reviewer = None
        gc.collect()
        release_memory(self._device)

    def _work(self) -> None:
        try:
            fit_threads(self._manifest, self._threads)
            while self._has_jobs.acquire() and (job := self._jobs.popleft()) is not None:
                if outcome := self._perform(job):
                    self._deliver(outcome)
                if time.monotonic() >= self._momentum_due:
                    self._save_momentum()
        except BaseException as error:
            self._deliver(error)
        else:
            with suppress(OSError):  # the last saved momentum stays
                self._save_momentum()

    def _perform(self, job: jobs.Job) -> jobs.Outcome | None:
        """None if the node has stopped meanwhile."""
        try:
            if not (model := self._model or self._open()):
                return None
        except BlobMissing as error:
            return jobs.Unreadable(error.blob)
        learner, executor = self._model = model
        if not isinstance(job, jobs.Train):
            return executor.perform(job)
        executor.begin(job)
        try:
            return executor.finish(lambda: self._train(learner, executor, job))
        except NoPasses:
            return jobs.Skipped("no_pipeline", NO_PIPELINE)
        except BudgetSpent:
            return jobs.Skipped("budget_spent", BUDGET_SPENT)

    def _open(self) -> tuple[Learner, Executor] | None:
        if not (learner := self._manager.open(self._build)):
            self._deliver(Notice("no_memory", NO_MEMORY))
        while not learner:
            if self._blobs.closed.wait(MEMORY_WAIT_SECONDS):
                return None
            learner = self._manager.open(self._build)
        return learner, Executor(learner, self._blobs.store)

    def _build(self, mode: MemoryMode) -> Learner:
        learner = (StageLearner if self._stage else PrivateLearner if self._budget else Learner)(
            self._manifest,
            self._blobs,
            self._device,
            private_data=self._private_data,
            private_cache=self._private_cache,
            progress=self._progress,
            mode=mode,
            ranks=self._ranks,
            memory=self._memory,
            stage=self._stage,
            spill=Spill(self._folder, self._manager.host_budget()),
        )
        if isinstance(learner, StageLearner):
            learner.serve = partial(self._passes.serve, learner)
        if isinstance(learner, PrivateLearner) and self._budget:
            learner.budget = self._budget
        with unless_out_of_memory():
            learner.load_momentum(self._momentum_path)
            learner.compressor.state_dict()  # made now, while another mode can still be chosen
            return learner
        raise TooLittleMemory(self._device)

    def _train(self, learner: Learner, executor: Executor, job: jobs.Train) -> jobs.Outcome:
        started = time.monotonic()
        deadline = started + learner.rules.round_seconds

        def should_stop() -> bool:
            self._apply_beside(learner, executor)
            return self._wrap_up.is_set() or time.monotonic() >= deadline

        update = self._manager.train(
            learner,
            lambda: learner.compute(job.sample_seed, job.slot, look_ahead=True, should_stop=should_stop),
        )
        if update is None:
            return jobs.Skipped("no_memory", NO_MEMORY)
        self._has_new_momentum = True
        if isinstance(learner, PrivateLearner):
            self._deliver(Privacy(learner.spent, learner.budget.epsilon, learner.budget.delta))
        self._reviewer = self._reviewer or Reviewer(learner, job.me)
        return self._reviewer.after_batch(job, update, time.monotonic() - started)

    def _apply_beside(self, learner: Learner, executor: Executor) -> None:
        """If the weights are on the host and the GPU has its copy, a waiting round is applied at once."""
        job = self._jobs[0] if self._jobs else None
        is_apart = learner.weights_device.type != self._device.type and not learner.mode.is_streamed
        if is_apart and isinstance(job, jobs.Apply) and self._has_jobs.acquire(blocking=False):
            self._jobs.popleft()
            applying = self._beside.submit(executor.perform, job)
            applying.add_done_callback(lambda done: self._deliver(done.exception() or done.result()))

    def _save_momentum(self) -> None:
        if self._model and self._has_new_momentum:
            started = time.monotonic()
            with suppress(PermissionError):  # on Windows, a backup may have the last one open
                self._model[0].save_momentum(self._momentum_path)
                self._has_new_momentum = False
            now = time.monotonic()
            self._momentum_due = now + max(MOMENTUM_SECONDS, (now - started) / MOMENTUM_TIME_SHARE)
