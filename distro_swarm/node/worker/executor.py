"""Does the core's jobs on a model: a peer's own, a script's, the simulator's, or one that replays a log."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Protocol

from ...core import jobs
from ...ledger.deal import Hand
from ...optim.contribution import NonFiniteGradient
from ...protocol.errors import FormatError
from ...protocol.manifest import Manifest
from ...protocol.standing import Standing
from ...store.blobs import BlobMissing, BlobStore
from ...store.log import LogDamaged
from .undo import Undo, Undoable


class Model(Undoable, Protocol):
    manifest: Manifest
    stage: int

    @property
    def lock(self) -> AbstractContextManager[object]: ...

    def load_weights(self, blob: bytes) -> None: ...

    def save_weights(self, store: BlobStore) -> bytes: ...

    def checksum(self) -> bytes: ...

    def stage_checksums(self) -> tuple[bytes, ...]: ...

    def held_out_loss(self) -> float | None: ...

    def losses_by_source(self, standing: Standing) -> dict[str, float]: ...

    def prepare(
        self, standing: Standing, payload_bytes: int | None, hand: Hand | None, basis: int | None = None
    ) -> None: ...

    def put_back(self, payload: bytes) -> None: ...


class Executor:
    """A `Train` takes `begin` and `finish`, since its caller decides how the batch is computed."""

    def __init__(self, model: Model, store: BlobStore) -> None:
        self._model, self._store, self._undo = model, store, Undo(model)

    def perform(self, job: jobs.Load | jobs.Apply | jobs.Rewind | jobs.Save | jobs.Measure) -> jobs.Outcome:
        """An `Apply` may come from a second thread."""
        model, shares = self._model, []
        try:
            match job:
                case jobs.Measure(standing):
                    return jobs.Measured(model.held_out_loss(), model.losses_by_source(standing))
                case jobs.Save():
                    return jobs.Saved(model.save_weights(self._store))
                case jobs.Load(weights):
                    self._undo.clear()
                    model.load_weights(weights)
                case jobs.Apply():
                    shares = list(job.shares)
                    with model.lock:
                        self._undo.apply(replace(job, shares=shares))
                case jobs.Rewind(rounds):
                    self._undo.rewind(rounds)
        except LogDamaged as error:
            return jobs.NotApplied(str(error))
        except BlobMissing as error:
            return jobs.Unreadable(job.weights if isinstance(job, jobs.Load) else error.blob)
        except FormatError:
            if not isinstance(job, jobs.Load) or job.weights == model.manifest.first_weights(model.stage):
                raise
            return jobs.Unreadable(job.weights, is_invalid=True)
        with model.lock:
            return jobs.Moved(model.checksum(), shares, model.stage_checksums())

    def begin(self, job: jobs.Train) -> None:
        self._model.prepare(job.standing, job.payload_bytes, job.hand, job.basis)
        for payload in job.put_back:
            self._model.put_back(payload)

    def finish(self, compute: Callable[[], jobs.Outcome]) -> jobs.Outcome:
        try:
            return compute()
        except NonFiniteGradient as error:
            advice = "If this goes on, the lr is too high or this device is faulty."
            return jobs.Skipped("non_finite", f"Skipped a batch: {error}. {advice}")
        except BlobMissing:
            reason = "Some training data is missing or damaged here. Waiting for a node to send it."
            return jobs.Skipped("no_data", reason)
