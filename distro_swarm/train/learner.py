"""A replica that also trains: samples in, one update out."""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ..optim import NonFiniteGradient
from ..protocol.errors import UserError
from ..protocol.manifest import Manifest
from ..store.blobs import BlobSource
from .arrangement import ROOMY, Arrangement
from .data.private import own_source, run_settings_fixed
from .data.sampling import Draw
from .data.sources import Progress, no_progress
from .device import is_out_of_memory, release_memory
from .engine import Engine, OffloadedEngine
from .output import new_folder
from .parameters import trained
from .precision import LossScale, compute_type, computing_in
from .replica import LocalUpdate, Replica
from .spec import TaskSpec
from .tasks.catalog import open_objective
from .tasks.language import LanguageObjective

if TYPE_CHECKING:
    from .ranks import Ranks

__all__ = ["Learner", "LocalUpdate"]

MICRO_BATCHES_PER_ROUND = 8  # so a peer overruns the round's end by little
# Only a lone GPU survives running out of memory: a CPU's process is killed, and ranks fall out of step.
SAFE_MICRO_BATCH_TOKENS = 2_048


class Measurement(NamedTuple):
    loss: float  # the mean, in nats for a language model
    tokens: int


class Learner(Replica):
    """Needs the manifest's assets on this disk. Call `load_weights` first."""

    def __init__(
        self,
        manifest: Manifest,
        blobs: BlobSource,
        device: torch.device,
        *,
        private_data: Path | None = None,
        private_cache: Path | None = None,
        progress: Progress = no_progress,
        arrangement: Arrangement = ROOMY,
        ranks: "Ranks | None" = None,
    ) -> None:
        """`private_cache` is a folder that keeps the tokens of `private_data` from one start to the next."""
        if ranks:
            arrangement = replace(arrangement, is_offloaded=True)
        home = torch.device("cpu") if arrangement.is_offloaded else device
        try:
            self.objective = open_objective(manifest, blobs, home, private_data, private_cache, progress)
            super().__init__(manifest, blobs, trained(self.objective.model), device, arrangement)
            self.engine = self._make_engine(ranks)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            raise _too_large(device) from None
        if arrangement.is_lean:
            self.engine.start_checkpointing()
        self._scale = LossScale(self.engine.dtype, manifest.rules.token_cap)
        self.micro_batch = 1  # samples on each rank; follows this machine's speed
        is_safe_to_probe = device.type != "cpu" and not ranks
        self._most = (
            1 << 16 if is_safe_to_probe else max(1, SAFE_MICRO_BATCH_TOKENS // self.objective.sample_tokens)
        )

    def _make_engine(self, ranks: "Ranks | None") -> Engine:
        if ranks:
            from .sharding import ShardedEngine

            return ShardedEngine(self.objective, ranks, compute_type(self.device), self.manifest, self._blobs)
        if self.arrangement.is_offloaded:
            return OffloadedEngine(self.objective, self.device, compute_type(self.device, must_be_small=True))
        return Engine(self.objective, self.device, compute_type(self.device))

    def compute(
        self, author: bytes, slot: int, *, look_ahead: bool, should_stop: Callable[[], bool]
    ) -> LocalUpdate:
        """Trains until `should_stop()` or the token cap, for at least one micro-batch."""
        draw = Draw(self.manifest.id, author, slot)
        self.objective.prepare_to_train()
        while True:
            loss = math.nan
            try:
                with self.engine.holding(self.looked_ahead(slot) if look_ahead else self.weights.items()):
                    loss, tokens = self._accumulate(draw, should_stop)
                if not math.isfinite(loss):
                    raise NonFiniteGradient("the loss is NaN or infinite")
                payload = self.compressor.compress(self.engine.gradients())
                self._scale.note_success()
                return LocalUpdate(payload, min(tokens, self.manifest.rules.token_cap), loss / tokens)
            except NonFiniteGradient:
                if math.isfinite(loss) and self._scale.lower():
                    continue
                raise
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
            finally:
                self.engine.drop_gradients()  # a failed backward pass leaves some of them half summed
            if not self.use_less_memory():
                raise _too_large(self.device)

    def _accumulate(self, draw: Draw, should_stop: Callable[[], bool]) -> tuple[float, int]:
        """Leaves the summed gradient in the engine. Returns the summed loss and the token count."""
        objective, cap = self.objective, self.manifest.rules.token_cap
        total, tokens, samples = 0.0, 0, 0
        while True:
            lacking = -(-(cap - tokens) // objective.sample_tokens)
            count = max(min(self.micro_batch, -(-lacking // self.engine.ranks)), objective.fewest_samples)
            firsts = range(samples, samples + lacking, count)[: self.engine.ranks]
            batches = [objective.batch(draw, range(first, first + count)) for first in firsts]
            started = time.perf_counter()
            loss, scored = self.engine.run(batches, self._scale.factor)
            self._fit_micro_batch(count, time.perf_counter() - started)
            total, tokens, samples = total + loss, tokens + scored, firsts[-1] + count
            if tokens >= cap or should_stop():
                return total, tokens

    def gradients_on(self, draw: Draw, numbers: range) -> dict[str, Tensor]:
        """The summed gradient of those samples, which no momentum takes in."""
        try:
            with self.engine.holding(self.weights.items()):
                for first in range(0, len(numbers), self.micro_batch):
                    batch = self.objective.batch(draw, numbers[first : first + self.micro_batch])
                    self.engine.run([batch], self._scale.factor)
            return dict(self.engine.gradients())
        finally:
            self.engine.drop_gradients()

    def _fit_micro_batch(self, count: int, seconds: float) -> None:
        affordable = int(
            count * self.manifest.rules.round_seconds / MICRO_BATCHES_PER_ROUND / max(seconds, 1e-6)
        )
        if affordable < count or count >= self.micro_batch:  # a quick remainder says nothing about a full one
            self.micro_batch = max(1, min(affordable, 4 * count, self._most))
        self.micro_batch = min(
            self.micro_batch, -(-self.manifest.rules.token_cap // self.objective.sample_tokens)
        )

    def use_less_memory(self) -> bool:
        """Halves the micro-batch for good, or else checkpoints activations. False if neither is left."""
        if self.micro_batch == 1:
            self._most = 1
            return self.engine.start_checkpointing()
        self.micro_batch = self._most = self.micro_batch // 2
        release_memory(self.device)
        return True

    def held_out_loss(self) -> float | None:
        """On a fixed part of the held-out data, small enough to measure during a run. None if it cannot."""
        frozen = (one.numel() for one in self.objective.model.parameters() if not one.requires_grad)
        size = self.manifest.parameters + sum(frozen)
        try:
            measured = self.evaluate(self.objective.quick_samples(size))
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            return None
        return measured.loss if measured and math.isfinite(measured.loss) else None

    def evaluate(
        self, samples: int | None = None, *, data: Path | None = None, progress: Progress = no_progress
    ) -> Measurement | None:
        """On up to `samples` samples of a file or folder, or else of the held-out data. None without any."""
        if data is None:
            return self._measure(self.objective.held_out(samples), progress)
        spec = TaskSpec.of(self.manifest)
        source = own_source(spec, data)
        source.files()
        with run_settings_fixed(spec):
            return self._measure(self.objective.batches_in(source, samples), progress)

    def _measure(self, batches: Iterable[object], progress: Progress) -> Measurement | None:
        self.objective.prepare_to_measure()
        total, tokens = 0.0, 0
        with self.engine.holding(self.weights.items()):
            for batch in batches:
                loss, scored = self.engine.run([batch], None)
                total, tokens = total + loss, tokens + scored
                progress("Measuring", tokens, None)
        return Measurement(total / tokens, tokens) if tokens else None

    def export(self, folder: Path) -> None:
        """Writes a folder that transformers or diffusers loads. It must be new or empty."""
        self.objective.prepare_to_measure()
        with new_folder(Path(folder)) as partial:
            self.objective.export(partial)

    def generate(
        self, prompt: str, max_tokens: int, *, temperature: float = 0.8, seed: int = 0, chat: bool = False
    ) -> str:
        """What the model writes after `prompt`, or with `chat` its reply to it."""
        if not isinstance(self.objective, LanguageObjective):
            raise UserError(
                "This run's model does not write text.", "Use `distro-peer export` to get the model."
            )
        self.objective.prepare_to_measure()
        with computing_in(self.engine.dtype, self.device):
            return self.objective.generate(prompt, max_tokens, temperature=temperature, seed=seed, chat=chat)


def _too_large(device: torch.device) -> UserError:
    return UserError(
        f"{device} has too little free memory to train this model, even one sample at a time.",
        "Close other programs that use it, or choose another --device.",
    )
