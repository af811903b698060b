"""Notices a run that is going wrong, and says what its host can do about it."""

from collections.abc import Iterable
from itertools import pairwise
from statistics import median
from typing import Literal, NamedTuple

from ..ledger.chain import Block

USUAL_ROUNDS, LATEST_ROUNDS = 9, 3
SPIKE_SHARE, SPIKE_NOISES = 0.2, 5  # how far above its lowest the loss must be: both of these
LEAST_PLATEAU_ROUNDS = 1_000


class Alert(NamedTuple):
    kind: Literal["loss_spike", "plateau", "stalled"]
    message: str


class _Low(NamedTuple):
    loss: float
    margin: float
    round: int


class LossWatch:
    """It takes the median of a round's losses, so that one peer cannot raise an alert."""

    def __init__(self, chain: Iterable[Block]) -> None:
        self._losses: dict[int, float] = {}
        self._epoch: object = None
        self._low: _Low | None = None
        self._spike: int | None = None  # its first round
        for block in chain:
            self.note(block)

    def note(self, block: Block) -> None:
        standing = block.standing
        epoch = standing.rolled_back_at, standing.settings.weights, [one.name for one in standing.sources]
        if epoch != self._epoch:  # other weights or other data have another loss
            self._epoch, self._losses, self._low, self._spike = epoch, {}, None, None
        if not (losses := [update.loss for update in block.updates if update.loss and block.applies(update)]):
            return
        kept = {at: loss for at, loss in self._losses.items() if 0 < block.round - at < USUAL_ROUNDS}
        self._losses = kept | {block.round: median(losses)}
        losses = list(self._losses.values())
        if len(losses) == USUAL_ROUNDS and (self._low is None or median(losses) < self._low.loss):
            noise = median(abs(one - other) for one, other in pairwise(losses))
            margin = max(SPIKE_SHARE * abs(median(losses)), SPIKE_NOISES * noise)
            self._low = _Low(median(losses), margin, block.round)
        if low := self._low:
            above = median(losses[-LATEST_ROUNDS:]) - low.loss
            if self._spike is None and above > low.margin:
                calm = [at for at, loss in self._losses.items() if loss - low.loss <= low.margin / 2]
                self._spike = max(calm, default=low.round) + 1
            elif above <= low.margin / 2:
                self._spike = None

    def alerts(self, head: int, last: int, checkpoints: Iterable[int], *, can_change: bool) -> list[Alert]:
        """`checkpoints` are the rounds that this node could go back to."""
        if self._low is None:
            return []
        if self._spike is not None:
            # An update reports the loss of weights that are up to two rounds older.
            good = max((at for at in checkpoints if at <= self._spike - 3), default="ROUND")
            remedy = (
                f"If it stays up, lower the rate with `distro-bootstrap set optimizer.lr=RATE`, and go back "
                f"with `distro-bootstrap rollback {good}`."
                if can_change
                else "If it stays up, end the run with `distro-bootstrap end`."
            )
            cause = f"The loss has jumped since round {self._spike:,}, from {self._low.loss:.4g}."
            return [Alert("loss_spike", f"{cause} {remedy}")]
        if head - self._low.round > max(LEAST_PLATEAU_ROUNDS, last // 10) and head < last and can_change:
            message = (
                f"The loss has not fallen since round {self._low.round:,}. A lower rate may help: "
                "`distro-bootstrap set optimizer.lr=RATE`, or `set optimizer.schedule=decay`."
            )
            return [Alert("plateau", message)]
        return []


def stall_alert(round_: int) -> Alert:
    return Alert(
        "stalled",
        f"No round has followed round {round_:,}. `distro-peer status ADDR` shows who is at work. "
        "If they are too slow for the rounds, use `distro-bootstrap set swarm.round_seconds=SECONDS`.",
    )
