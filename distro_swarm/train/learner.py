"""A replica that also trains: samples in, one update out."""

import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from ..ledger.changes import sources_in
from ..ledger.evidence import Claim
from ..optim import NonFiniteGradient
from ..optim.backend import kernels_for
from ..optim.transfers import Staging, is_out_of_memory, unless_out_of_memory
from ..protocol.data import DataSource
from ..protocol.errors import FormatError, UserError
from ..protocol.limits import MAX_RECEIPT_SAMPLES
from ..protocol.manifest import Manifest
from ..protocol.stages import WHOLE
from ..protocol.standing import Standing
from ..protocol.work import receipt_for
from ..store.blobs import BlobMissing, BlobSource
from .compute.device import release_memory
from .compute.engine import Engine
from .compute.memory import DeviceMemory
from .compute.memory_modes import ROOMY, MemoryMode
from .compute.micro_batches import FILLED_SHARE, MicroBatches
from .compute.precision import LossScale, compute_type, computing_in
from .compute.spill import Spill
from .compute.streaming import StreamedEngine
from .data.private import own_source, run_settings_fixed
from .data.sampling import Draw
from .data.shards import decode_shard
from .data.sources import Progress, no_progress
from .export.folders import new_folder
from .parameters import trained
from .replica import LocalUpdate, Replica, held_stages
from .spec import TaskSpec
from .stages.cutting import names_by_stage
from .tasks.catalog import open_objective
from .tasks.language import LanguageObjective
from .tasks.objective import ExportOptions
from .tasks.receipts import agreement, receipt_of, rows_of

if TYPE_CHECKING:
    from .compute.ranks import Ranks

# Only a lone GPU survives running out of memory: a CPU's process is killed, and ranks fall out of step.
SAFE_MICRO_BATCH_TOKENS = 2_048
ACTIVATION_MARGIN = 1.25  # for the backward pass's own temporaries
STREAMED_TOKENS = 4_096  # in a micro-batch, below which the copies take longer than the compute
RETRY_SECONDS = 2.0  # for another program's passing need of memory to end


class TooLittleMemory(UserError):
    def __init__(self, device: torch.device) -> None:
        super().__init__(
            f"{device} has too little free memory to train this model, even one sample at a time.",
            "Close other programs that use it, or choose another --device.",
        )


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
        mode: MemoryMode = ROOMY,
        ranks: "Ranks | None" = None,
        memory: DeviceMemory | None = None,
        stage: int = WHOLE,
        spill: Spill | None = None,
    ) -> None:
        """`private_cache` is a folder that keeps the tokens of `private_data` from one start to the next.

        In the streamed mode, `spill` holds what stays on the host.
        """
        if ranks:
            mode = replace(mode, is_narrow=True, is_split=True, is_offloaded=True)
        self.can_change_mode, self.memory_failures = not (ranks or mode.is_streamed), 0
        spill = (spill or Spill()) if mode.is_streamed else None
        self._memory, self._staging = memory or DeviceMemory(device), Staging(device)
        home = torch.device("cpu") if mode.is_narrow else device
        try:
            make = partial(_parameter_maker, manifest, stage, spill, device) if spill or stage else None
            self.objective = open_objective(
                manifest, blobs, home, private_data, private_cache, progress, make
            )
            names = _held_names(self.objective.model, manifest, stage)
            own = trained(self.objective.model)
            super().__init__(
                manifest, blobs, own, device, mode, stage=stage, names_by_stage=names, spill=spill
            )
            self.engine = self._make_engine(ranks)
            if self.can_change_mode:
                self.set_mode(mode)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            raise TooLittleMemory(device) from None
        self._is_sharded, self.samples = bool(ranks), 0  # in the last update
        self.receipt = b""  # likewise
        self._size_batches()
        self._sample_bytes: int | None = 0 if ranks else None  # of activations, without checkpointing
        self._must_checkpoint = False

    def _size_batches(self) -> None:
        rules, sample = self.rules, self.objective.sample_tokens
        most = -(-rules.token_cap // sample)
        if self.device.type == "cpu" or self._is_sharded:
            most = min(most, max(1, SAFE_MICRO_BATCH_TOKENS // sample))
        self.micro_batches = MicroBatches(
            self._memory, rules.round_seconds, self.objective.fewest_samples, most
        )
        self._scale = LossScale(self.engine.dtype, rules.token_cap)
        self._sized_for = rules.token_cap, rules.round_seconds

    def _make_engine(self, ranks: "Ranks | None") -> Engine:
        if ranks:
            from .compute.fsdp import ShardedEngine

            return ShardedEngine(self.objective, ranks, compute_type(self.device), self.manifest, self._blobs)
        if self.spill:
            return StreamedEngine(
                self.objective, self.device, compute_type(self.device), self._memory.note, self.spill
            )
        return Engine(self.objective, self.device, compute_type(self.device), self._memory.note)

    def set_mode(self, mode: MemoryMode) -> None:
        """If that runs out of memory, call it again with one that needs less."""
        with self.lock:
            self.mode, dtype = mode, self.engine.dtype
            if mode.is_narrow:
                self.engine.arrange(None)
            for name, weight in self.weights.items():
                self.weights[name] = weight.to("cpu" if mode.is_split else self.device)
            if not mode.is_narrow:
                self.engine.arrange(self.weights)
        if self._made_compressor:
            self.compressor.rearrange(is_lean=mode.is_lean, in_host_memory=mode.is_offloaded)
        if self.engine.dtype != dtype:
            self._scale = LossScale(self.engine.dtype, self.rules.token_cap)
        release_memory(self.device)

    def compute(
        self, author: bytes, slot: int, *, look_ahead: bool, should_stop: Callable[[], bool]
    ) -> LocalUpdate:
        """Trains until `should_stop()` or the token cap, for at least one micro-batch.

        Raises `NonFiniteGradient`, or `TooLittleMemory` once a wait and every smaller batch have failed.
        """
        has_receipt, has_waited = bool(self.rules.receipt_tokens), False
        draw = Draw(self.manifest.id, author, slot, hand=self.hand, has_receipt=has_receipt)
        if self._sized_for != (self.rules.token_cap, self.rules.round_seconds):
            self._size_batches()
        self.objective.prepare_to_train()
        while True:
            loss = math.nan
            try:
                self._memory.enforce(room := self._memory.room())
                self.micro_batches.begin(room)
                loss, tokens = self._train(draw, room, look_ahead, should_stop)
                if not math.isfinite(loss):
                    raise NonFiniteGradient("the loss is NaN or infinite")
                self.receipt = (
                    receipt_of(rows_of(self.engine.picks()), min(self.samples, MAX_RECEIPT_SAMPLES))
                    if has_receipt
                    else b""
                )
                payload = self._compress()
                self._scale.note_success()
                return LocalUpdate(payload, min(tokens, self.rules.token_cap), loss / tokens)
            except NonFiniteGradient:
                if math.isfinite(loss) and self._scale.lower():
                    continue
                raise
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
            finally:
                self.engine.drop_gradients()  # a failed backward pass leaves some of them half summed
            self.memory_failures += 1
            if not self.use_less_memory():
                if has_waited:
                    raise TooLittleMemory(self.device)
                has_waited = True
                time.sleep(RETRY_SECONDS)

    def _train(
        self, draw: Draw, room: int, look_ahead: bool, should_stop: Callable[[], bool]
    ) -> tuple[float, int]:
        """As `_accumulate`.

        A fine-tune's look-ahead can overshoot for a round, so its loss is corrected to the agreed weights' by
        the difference on the first sample.
        """
        is_corrected, correction = look_ahead and self.layout.recipe.damp, 0.0
        with self._holding(draw.slot if look_ahead else None):
            self._choose_checkpointing(draw, room)
            loss, tokens = self._accumulate(draw, should_stop)
            if is_corrected:
                correction -= self._first_loss(draw)
        if is_corrected:
            with self._holding():
                correction += self._first_loss(draw)
        return loss + correction * tokens, tokens

    def _first_loss(self, draw: Draw) -> float:
        loss, tokens = self.engine.run(
            [self.objective.batch(draw, range(self.objective.fewest_samples))], None
        )
        return float(loss) / max(tokens, 1)

    @contextmanager
    def _holding(self, ahead_to: int | None = None) -> Iterator[None]:
        """Gives the model the agreed weights, or the guess of them for a slot."""
        engine, dtype = self.engine, self.engine.dtype if self.mode.is_narrow else None
        if isinstance(engine, StreamedEngine):
            source: Callable[[str], Tensor] = engine.agreed
            if ahead_to is not None:
                source = self.compressor.guesser(self.weights, self._rate_before(ahead_to), engine.dtype)
            with engine.streaming(source):
                yield
            return
        with ExitStack() as stack:
            with self.lock:
                agreed = ((name, self._staging.on_device(one, dtype)) for name, one in self.weights.items())
                weights = agreed if ahead_to is None else self.looked_ahead(ahead_to, dtype)
                stack.enter_context(self.engine.holding(weights))
            yield

    def _choose_checkpointing(self, draw: Draw, room: int) -> None:
        """It costs a third more time, so it is on only where one sample would not fit without it."""
        engine, objective = self.engine, self.objective
        if self._sample_bytes is None:
            engine.set_checkpointing(False)
            self._sample_bytes = engine.activation_bytes(
                objective.batch(draw, range(objective.fewest_samples))
            )
            if (
                objective.is_worth_compiling
                and not self.mode.is_streamed
                and self.device.type == "cuda"
                and kernels_for(self.device).name == "triton"
            ):
                engine.compile()
        gradients = (2 if self.mode.is_narrow else 4) * self.layout.parameters
        if isinstance(engine, StreamedEngine):
            gradients = engine.resident_bytes
        needed = self._memory.held() + gradients + ACTIVATION_MARGIN * self._sample_bytes
        if self.mode.is_streamed and self.device.type != "cpu":  # each micro-batch costs a copy of the model
            needed += (
                ACTIVATION_MARGIN
                * self._sample_bytes
                * max(0, STREAMED_TOKENS // objective.sample_tokens - 1)
            )
        if engine.set_checkpointing(self._must_checkpoint or needed > FILLED_SHARE * room):
            self.micro_batches.size = 1  # what a sample takes has changed

    def _accumulate(self, draw: Draw, should_stop: Callable[[], bool]) -> tuple[float, int]:
        """Leaves the summed gradient in the engine. Returns the summed loss and the token count."""
        objective, cap = self.objective, self.rules.token_cap
        losses: list[Tensor] = []
        tokens = samples = 0
        most = MAX_RECEIPT_SAMPLES if draw.has_receipt else sys.maxsize
        while not losses or not (tokens >= cap or samples >= most or should_stop()):
            lacking = min(most - samples, -(-(cap - tokens) // objective.sample_tokens))
            count = max(
                min(self.micro_batches.size, -(-lacking // self.engine.ranks)), objective.fewest_samples
            )
            firsts = range(samples, samples + lacking, count)[: self.engine.ranks]
            batches = [objective.batch(draw, range(first, first + count)) for first in firsts]
            with self.micro_batches.measuring(count):
                loss, scored = self.engine.run(batches, self._scale.factor)
            losses.append(loss)
            tokens, samples = tokens + scored, firsts[-1] + count
        total, self.samples = _summed(losses), samples
        self.micro_batches.end()
        return total, tokens

    def _gradients(self) -> Mapping[str, Tensor]:
        return self.engine.gradients()

    def _compress(self) -> bytes:
        """A round's work is at stake, so a lack of memory gets a second try before the gradients go."""
        grads = self._gradients()
        with unless_out_of_memory():
            return self.compressor.compress(grads, size=self.payload_bytes, basis=self.basis)
        self.memory_failures += 1
        release_memory(self.device)
        time.sleep(RETRY_SECONDS)
        self._memory.enforce(self._memory.room())
        return self.compressor.compress(grads, size=self.payload_bytes, basis=self.basis)

    def gradients_on(self, draw: Draw, numbers: range) -> dict[str, Tensor]:
        """The summed gradient of those samples, which no momentum takes in."""
        try:
            with self._holding():
                for first in range(0, len(numbers), size := self.micro_batches.size):
                    self.engine.run(
                        [self.objective.batch(draw, numbers[first : first + size])], self._scale.factor
                    )
            return dict(self.engine.gradients())
        finally:
            self.engine.drop_gradients()

    def check_receipt(self, claim: Claim, sample: int) -> float | None:
        """How well one of its samples agrees with this peer's gradient there. None if it cannot tell."""
        draw = Draw(
            self.manifest.id, claim.seed, claim.slot, is_audit=True, hand=claim.hand, has_receipt=True
        )
        try:
            with suppress(BlobMissing, FormatError), unless_out_of_memory(), self._holding():
                self.engine.run([self.objective.batch(draw, range(sample, sample + 1))], self._scale.factor)
                return agreement(rows_of(self.engine.picks())[sample], receipt_for(claim.receipt, sample))
            return None
        finally:
            self.engine.drop_gradients()

    def use_less_memory(self) -> bool:
        """Halves the micro-batch, or else checkpoints activations. False if neither is left."""
        release_memory(self.device)
        if self.micro_batches.shrink():
            return True
        self._must_checkpoint = True
        return self.engine.set_checkpointing(True)

    def use_more_memory(self) -> bool:
        """Takes back `use_less_memory`, as far as the measured memory allows. False if it was not called."""
        was_limited = self.micro_batches.cap != sys.maxsize
        self.micro_batches.cap, self._must_checkpoint = sys.maxsize, False
        return was_limited

    @property
    def _quick_samples(self) -> int:
        frozen = (one.numel() for one in self.objective.model.parameters() if not one.requires_grad)
        return self.objective.quick_samples(self.manifest.parameters + sum(frozen))

    def held_out_loss(self) -> float | None:
        """On a fixed part of the held-out data, small enough to measure during a run. None if it cannot."""
        with unless_out_of_memory():
            measured = self.evaluate(self._quick_samples)
            return measured.loss if measured and math.isfinite(measured.loss) else None
        return None

    def losses_by_source(self, standing: Standing, samples: int | None = None) -> dict[str, float]:
        """Of a run with several. It leaves out those that it cannot measure."""
        sources, losses = sources_in(standing, self.manifest), {}
        for source in sources if len(sources) > 1 else ():
            with unless_out_of_memory(), suppress(BlobMissing, FormatError):
                measured = self._measure(
                    self._held_out_of(source, samples or self._quick_samples), no_progress
                )
                if measured and abs(measured.loss) < 1e30:
                    losses[source.name] = measured.loss
        return losses

    def _held_out_of(self, source: DataSource, samples: int | None) -> Iterator[object]:
        if source.held_out:
            self._blobs.prefetch([source.held_out])
            yield from self.objective.batches_of(decode_shard(self._blobs.stream(source.held_out)), samples)

    def _measure_mixture(self, samples: int | None, progress: Progress) -> Measurement | None:
        """With the founding weights, so that a change of the mixture does not move the curve."""
        sources = [source for source in self.manifest.sources if source.weight]
        each = samples and max(2, samples // len(sources))
        found = [(one.weight, self._measure(self._held_out_of(one, each), progress)) for one in sources]
        if not (measured := [(weight, one) for weight, one in found if one]):
            return None
        loss = sum(weight * one.loss for weight, one in measured) / sum(weight for weight, _ in measured)
        return Measurement(loss, sum(one.tokens for _, one in measured))

    def evaluate(
        self, samples: int | None = None, *, data: Path | None = None, progress: Progress = no_progress
    ) -> Measurement | None:
        """On up to `samples` samples of a file or folder, or else of the held-out data. None without any."""
        spec = TaskSpec.of(self.manifest)
        if data is None and self.manifest.sources and "held_out" not in spec.assets:
            return self._measure_mixture(samples, progress)
        if data is None:
            return self._measure(self.objective.held_out(samples), progress)
        source = own_source(spec, data)
        source.files()
        with run_settings_fixed(spec):
            return self._measure(self.objective.batches_in(source, samples), progress)

    def _measure(self, batches: Iterable[object], progress: Progress) -> Measurement | None:
        self.objective.prepare_to_measure()
        losses, tokens = [], 0
        with self._holding():
            for batch in batches:
                loss, scored = self.engine.run([batch], None)
                losses.append(loss)
                progress("Measuring", tokens := tokens + scored, None)
        return Measurement(_summed(losses) / tokens, tokens) if tokens else None

    def export(self, folder: Path) -> None:
        """Writes a folder that transformers or diffusers loads. It must be new or empty."""
        self.objective.prepare_to_measure()
        with new_folder(Path(folder)) as scratch:
            self.objective.export(scratch, ExportOptions(spill=self.spill or Spill()))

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


def _held_names(model: nn.Module, manifest: Manifest, stage: int) -> dict[int, list[str]] | None:
    if not manifest.stages:
        return None
    names = names_by_stage(model, [one.first_layer for one in manifest.stages])
    return {number: names[number - 1] for number in held_stages(manifest, stage)}


def _parameter_maker(
    manifest: Manifest, stage: int, spill: Spill | None, device: torch.device, model: nn.Module
) -> Callable[[str, nn.Parameter], Tensor]:
    held = set((_held_names(model, manifest, stage) or {}).get(stage, ()))
    # The gradients and the momentum are written more often than the weights, so they get memory first.
    reserve, narrow = 4 * manifest.parameters, compute_type(device)

    def make(name: str, parameter: nn.Parameter) -> Tensor:
        if spill:
            return spill.zeros(
                parameter.shape, torch.float32 if parameter.requires_grad else narrow, reserve=reserve
            )
        parameter.requires_grad_(name in held)
        # A vector of another stage may be read on the way to this one's layers.
        return torch.zeros(parameter.shape if name in held or parameter.ndim < 2 else 0)

    return make


def _summed(losses: list[Tensor]) -> float:
    """The one wait for the device."""
    return sum(torch.stack(losses).view(-1).tolist())
