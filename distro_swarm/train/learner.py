"""A replica that also trains: samples in, one update out."""

import math
import time
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ..optim import NonFiniteGradient
from ..protocol.errors import UserError
from ..protocol.manifest import Manifest
from ..store.blobs import BlobSource
from .data.private import own_source, run_settings_fixed
from .data.sampling import Draw
from .data.sources import Progress, no_progress
from .device import is_out_of_memory, mixed_precision, release_memory
from .output import new_folder
from .parameters import trained
from .replica import LocalUpdate, Replica
from .spec import TaskSpec
from .tasks.catalog import open_objective
from .tasks.language import LanguageObjective

__all__ = ["Learner", "LocalUpdate"]

MICRO_BATCHES_PER_ROUND = 8  # so a peer overruns the round's end by little
# A CPU gains nothing from more, and its operating system kills where a GPU would raise.
CPU_MICRO_BATCH_TOKENS = 2_048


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
    ) -> None:
        """`private_cache` is a folder that keeps the tokens of `private_data` from one start to the next."""
        try:
            self.objective = open_objective(manifest, blobs, device, private_data, private_cache, progress)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            raise _too_large(device) from None
        super().__init__(manifest, blobs, trained(self.objective.model), device)
        self.micro_batch = 1  # samples; follows this machine's speed
        on_cpu = device.type == "cpu"
        self._most = max(1, CPU_MICRO_BATCH_TOKENS // self.objective.sample_tokens) if on_cpu else 1 << 16

    def compute(
        self, author: bytes, slot: int, *, look_ahead: bool, should_stop: Callable[[], bool]
    ) -> LocalUpdate:
        """Trains until `should_stop()` or the token cap, for at least one micro-batch."""
        draw = Draw(self.manifest.id, author, slot)
        self.objective.prepare_to_train()
        while True:
            try:
                with self.looking_ahead(slot) if look_ahead else nullcontext():
                    loss, tokens = self._accumulate(draw, should_stop)
                if not math.isfinite(loss):
                    raise NonFiniteGradient("the loss is NaN or infinite")
                payload = self.compress_gradients(tokens)
                return LocalUpdate(payload, min(tokens, self.manifest.rules.token_cap), loss / tokens)
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
            finally:
                self.drop_gradients()  # a failed backward pass leaves some of them half summed
            if not self.shrink_micro_batch():
                raise _too_large(self.device)

    def _accumulate(self, draw: Draw, should_stop: Callable[[], bool]) -> tuple[float, int]:
        """Leaves the summed gradient in the parameters. Returns the summed loss and the token count."""
        objective, cap = self.objective, self.manifest.rules.token_cap
        total, tokens, samples = 0.0, 0, 0
        while True:
            count = min(self.micro_batch, -(-(cap - tokens) // objective.sample_tokens))
            count = max(count, objective.fewest_samples)
            batch = objective.batch(draw, range(samples, samples + count))
            started = time.perf_counter()
            with mixed_precision(self.device):
                loss, scored = objective.loss(batch)
            loss.backward()
            total += loss.item()  # waits for the device, which the timing needs
            self._fit_micro_batch(count, time.perf_counter() - started)
            tokens, samples = tokens + scored, samples + count
            if tokens >= cap or should_stop():
                return total, tokens

    def gradients_on(self, draw: Draw, numbers: range) -> dict[str, Tensor]:
        """The summed gradient of those samples, which no momentum takes in."""
        try:
            for first in range(0, len(numbers), self.micro_batch):
                with mixed_precision(self.device):
                    batch = self.objective.batch(draw, numbers[first : first + self.micro_batch])
                    loss, _ = self.objective.loss(batch)
                loss.backward()
            return {name: one.grad for name, one in self.parameters.items() if one.grad is not None}
        finally:
            self.drop_gradients()

    def _fit_micro_batch(self, count: int, seconds: float) -> None:
        affordable = int(
            count * self.manifest.rules.round_seconds / MICRO_BATCHES_PER_ROUND / max(seconds, 1e-6)
        )
        if affordable < count or count >= self.micro_batch:  # a quick remainder says nothing about a full one
            self.micro_batch = max(1, min(affordable, 4 * count, self._most))
        self.micro_batch = min(
            self.micro_batch, -(-self.manifest.rules.token_cap // self.objective.sample_tokens)
        )

    def shrink_micro_batch(self) -> bool:
        """Halves it for good. False if it is one sample already."""
        if self.micro_batch == 1:
            self._most = 1
            return False
        self.micro_batch = self._most = self.micro_batch // 2
        release_memory(self.device)
        return True

    def held_out_loss(self) -> float | None:
        """On a fixed part of the held-out data, small enough to measure during a run. None if it cannot."""
        size = sum(parameter.numel() for parameter in self.objective.model.parameters())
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

    @torch.no_grad()
    def _measure(self, batches: Iterable[object], progress: Progress) -> Measurement | None:
        self.objective.prepare_to_measure()
        total, tokens = 0.0, 0
        for batch in batches:
            with mixed_precision(self.device):
                loss, scored = self.objective.loss(batch)
            total, tokens = total + loss.item(), tokens + scored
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
        with mixed_precision(self.device):
            return self.objective.generate(prompt, max_tokens, temperature=temperature, seed=seed, chat=chat)


def _too_large(device: torch.device) -> UserError:
    return UserError(
        f"{device} has too little free memory to train this model, even one sample at a time.",
        "Close other programs that use it, or choose another --device.",
    )
