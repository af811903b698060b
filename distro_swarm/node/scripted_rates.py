"""Makes the founder's scheduler the run's schedule, and tells a script whose rates are not the run's."""

from collections.abc import Callable
from typing import Any

import torch

from ..optim import Recipe
from ..protocol.changes import Reschedule, Settings
from ..protocol.reports import Notice
from ..train.loops.models import rate_of
from ..train.loops.replica import LoopReplica
from ..train.loops.schedules import Planned, lead_of, planned, rates_ahead, scheduler_of

SETTLING_ROUNDS = 4  # for the founder's schedule to reach a peer that started with it


class ScriptedRates:
    """A scheduler may step once a batch or once an epoch, so it is read ahead when it has first stepped."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        asked: Recipe | None,
        order: Callable[..., None] | None,
        report: Callable[[Notice], None],
    ) -> None:
        """`asked` is what the script chose, if it chose anything. Only a new run's founder can `order`."""
        self._optimizer, self._asked, self._order, self._report = optimizer, asked, order, report
        self._scheduler: Any = None
        self._first_rate, self._first_epoch = 0.0, 0
        self._own: Planned | None = None
        self._steps = self._compare_at = 0
        self._has_told = False

    def _tell(self, difference: str) -> None:
        if not self._has_told:
            self._has_told = True
            self._report(Notice("script_disagrees", f"{difference} The run's own rates apply."))

    def before_step(self, replica: LoopReplica, round_: int) -> None:
        group, cap = self._optimizer.param_groups[lead_of(self._optimizer)], replica.rules.token_cap
        if not self._steps:
            self._begin(replica, float(group["lr"]), is_scheduled="initial_lr" in group)
        elif not self._scheduler and float(group["lr"]) != self._first_rate:
            self._tell("This script sets its rate by hand or by a metric, which others cannot foresee.")
        elif self._scheduler and not self._own and self._scheduler.last_epoch != self._first_epoch:
            ahead = rates_ahead(self._scheduler, -(-replica.rounds * cap // self._steps))
            self._own = planned([self._first_rate, *(ahead or ())], self._steps, cap, replica.rounds)
            self._compare_at = round_ + SETTLING_ROUNDS
            self._announce(self._own)
        elif self._own and not self._order and round_ >= self._compare_at:
            lr, curve = replica.standing.settings.lr, replica.standing.schedule.curve
            if (lr, curve) != self._own:
                self._tell("This script's scheduler is not the one that the run follows.")
        self._steps += 1

    def _begin(self, replica: LoopReplica, rate: float, *, is_scheduled: bool) -> None:
        self._first_rate, founded, asked = rate, replica.layout.recipe, self._asked
        if is_scheduled and (scheduler := scheduler_of(self._optimizer)) and rates_ahead(scheduler, 2):
            self._scheduler, self._first_epoch = scheduler, scheduler.last_epoch
            self._announce(
                Planned(min(1.0, max(rate, *map(rate_of, self._optimizer.param_groups))), ()), rate
            )
        if asked and (asked.lr, asked.weight_decay, asked.groups) != (
            founded.lr,
            founded.weight_decay,
            founded.groups,
        ):
            self._tell(
                f"This script's rates or decays (lr={asked.lr:g}, weight_decay={asked.weight_decay:g}) "
                f"are not the run's (lr={founded.lr:g}, weight_decay={founded.weight_decay:g}), "
                "or its groups differ."
            )

    def _announce(self, plan: Planned, rate: float = 0.0) -> None:
        """Without a curve, that rate holds until the scheduler first steps."""
        if self._order:
            curve = plan.curve or ((1, min(1.0, rate / plan.lr)),)
            self._order(settings=Settings(lr=plan.lr), reschedule=Reschedule(curve=curve))
