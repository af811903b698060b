"""Does a stage peer's passes, in the order that keeps the pipelines moving."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable

from ...net.pipeline.router import Pass, Passed
from ...protocol.errors import FormatError
from ...train.data.sampling import Draw
from ...train.stages.learner import StageLearner

POLL_SECONDS = 0.02

_log = logging.getLogger(__name__)


class Passes:
    """`put` is for the node's loop, and `serve` for the training thread."""

    def __init__(self, deliver: Callable[[Passed], None]) -> None:
        self._deliver, self._has_news = deliver, threading.Event()
        self._forwards: deque[Pass] = deque()
        self._backwards: deque[Pass] = deque()
        self._under_way: set[bytes] = set()  # that the first stage has made

    def put(self, work: Pass) -> None:
        (self._backwards if work.gradient or work.is_dropped else self._forwards).append(work)
        self._has_news.set()

    def serve(self, learner: StageLearner, draw: Draw, should_stop: Callable[[], bool]) -> tuple[float, int]:
        """The first stage's batch ends at the cap. A later one's ends when the first has begun its next."""
        rules, loss, tokens, made, give_up_at = learner.rules, 0.0, 0, 0, math.inf
        while True:
            if should_stop():
                give_up_at = min(give_up_at, time.monotonic() + rules.grace_seconds / 4)
                if tokens or time.monotonic() >= give_up_at:
                    return loss, tokens
            self._has_news.clear()
            is_next_begun = self._forwards and self._forwards[0].slot > draw.slot
            is_drained = made >= rules.token_cap and not self._under_way
            if tokens and not self._backwards and (is_next_begun or is_drained):
                return loss, tokens
            queue = self._backwards or (self._forwards if made < rules.token_cap or is_drained else None)
            if not queue:
                self._has_news.wait(POLL_SECONDS)
                continue
            passed, own_loss, own_made = self._do(learner, draw, queue[0])
            queue.popleft()  # only now, so that a pass that ran out of memory is done again
            if passed:
                self._deliver(passed)
                loss, tokens, made = loss + own_loss, tokens + passed.tokens, made + own_made

    def _do(self, learner: StageLearner, draw: Draw, work: Pass) -> tuple[Passed | None, float, int]:
        """Also returns the pass's loss, and the tokens that it has drawn."""
        if work.is_dropped:
            self._under_way.discard(work.id)
            return None, 0.0, 0
        batch, drawn = (b"", 0) if work.received else learner.next_batch(draw)
        started, loss, tokens = time.perf_counter(), 0.0, 0
        try:
            if work.gradient or learner.stage == len(learner.manifest.stages):
                output, loss, tokens = learner.backward(work.received, work.gradient)
                self._under_way.discard(work.id)
            else:
                output = learner.forward(work.received or batch)
                self._under_way.update([work.id] * bool(batch))
        except FormatError as error:
            _log.info("Dropped a micro-batch: %s", error)
            return Passed(work.id, None), 0.0, drawn
        return Passed(work.id, output, draw.slot, batch, time.perf_counter() - started, tokens), loss, drawn
