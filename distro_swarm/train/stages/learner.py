"""A learner that holds one stage: it does that stage's part of each micro-batch's two passes."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ...protocol.errors import FormatError
from ..compute.precision import computing_in
from ..data.sampling import Draw
from ..learner import Learner
from ..tasks.language import LanguageObjective, TokenBatch
from ..tasks.token_loss import IGNORED
from . import wire
from .cutting import run_stage
from .wire import Carried, Range

LEAST_PASSES = 4  # in a batch, so that the stages work at the same time


class NoPasses(Exception):
    """No micro-batch came back in time."""


class StageLearner(Learner):
    """`serve` does the passes of one update, and returns their summed loss and tokens.

    A forward pass keeps nothing, and the backward pass computes it again. So any number can be under way.
    """

    objective: LanguageObjective
    serve: Callable[[Draw, Callable[[], bool]], tuple[float, int]]

    def _train(
        self, draw: Draw, room: int, look_ahead: bool, should_stop: Callable[[], bool]
    ) -> tuple[float, int]:
        self.samples = 0
        with self._holding(draw.slot if look_ahead else None):
            loss, tokens = self.serve(draw, should_stop)
        if not tokens:
            raise NoPasses
        return loss, tokens

    def held_out_loss(self) -> None:
        return None

    def losses_by_source(self, *_: Any, **__: Any) -> dict[str, float]:
        return {}

    @cached_property
    def _ranges(self) -> tuple[Range, Range]:
        return Range(), Range()

    def next_batch(self, draw: Draw) -> tuple[bytes, int]:
        """For the first stage: a micro-batch in a form to keep, and its tokens."""
        tokens = min(wire.PASS_TOKENS, self.rules.token_cap // LEAST_PASSES)
        numbers = range(self.samples, self.samples + max(1, tokens // self.objective.sample_tokens))
        batch, self.samples = self.objective.batch(draw, numbers), numbers.stop
        both = torch.stack([batch.inputs, batch.targets], 1)
        return len(both).to_bytes(4) + both.numpy().tobytes(), batch.scored

    def _decoded(self, body: bytes, *, is_gradient: bool, is_new: bool) -> Carried:
        carried = wire.decode(body, self.objective.sample_tokens, self.objective.width, self.device)
        if is_new:
            self._ranges[is_gradient].check(carried.values)
        return carried

    def _inputs(self, received: bytes, *, is_new: bool) -> tuple[TokenBatch, Tensor | None]:
        if self.stage == 1:
            both = torch.frombuffer(bytearray(received[4:]), dtype=torch.int64)
            inputs, targets = both.view(int.from_bytes(received[:4]), 2, -1).unbind(1)
            return TokenBatch(inputs, targets, int((targets != IGNORED).sum())), None
        hidden, targets, _ = self._decoded(received, is_gradient=False, is_new=is_new)
        scored = targets[targets != IGNORED]
        if not (
            len(scored) and int(scored.min()) >= 0 and int(scored.max()) < self.objective.encoder.vocabulary
        ):
            raise FormatError("the targets are not this model's tokens")
        return TokenBatch(torch.zeros_like(targets), targets, len(scored)), hidden.to(self.weights_type)

    @property
    def weights_type(self) -> torch.dtype:
        return self.engine.dtype if self.mode.is_narrow else torch.float32

    def _run(self, batch: TokenBatch, hidden: Tensor | None) -> Tensor:
        objective, firsts = self.objective, [stage.first_layer for stage in self.manifest.stages]

        def run_model() -> Tensor:
            is_last = self.stage == len(firsts)
            return objective.loss(batch)[0] if is_last else objective.logits(batch.inputs.to(self.device))

        with computing_in(self.engine.dtype, self.device):
            return run_stage(objective.model, firsts, self.stage, hidden, run_model)

    @torch.no_grad()
    def forward(self, received: bytes) -> bytes:
        """Raises `FormatError` if what came is not fit to use, like the next."""
        batch, hidden = self._inputs(received, is_new=True)
        return wire.encode(Carried(self._run(batch, hidden), batch.targets, 0.0))

    def backward(self, received: bytes, gradient: bytes) -> tuple[bytes, float, int]:
        """Adds to this stage's gradient. Returns what goes to the stage before, the loss and the tokens."""
        back = self._decoded(gradient, is_gradient=True, is_new=True) if gradient else None
        batch, hidden = self._inputs(received, is_new=back is None)
        output = self._run(batch, None if hidden is None else hidden.requires_grad_())
        loss, factor = back.loss if back else float(output.detach()), self._scale.factor
        if not abs(loss) < 1e30 or (back and back.values.shape != output.shape):
            raise FormatError("the micro-batch gives no usable gradient")
        with computing_in(self.engine.dtype, self.device, is_forward=False):
            output.backward(((back.values if back else torch.ones_like(output)) * factor).to(output.dtype))
        self._memory.note()
        if hidden is None or hidden.grad is None:
            return b"", loss, batch.scored
        return wire.encode(Carried(hidden.grad.float() / factor, batch.targets, loss)), loss, batch.scored
