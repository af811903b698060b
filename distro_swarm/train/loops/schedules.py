"""Reads a script's learning-rate scheduler ahead, so that its schedule can become the run's."""

import copy
import warnings
from typing import NamedTuple

import numpy as np
import torch
from torch.optim.lr_scheduler import LRScheduler

from ...protocol.changes import MAX_CURVE_POINTS, Curve
from .models import living, rate_of

TOLERANCE = 1e-3  # of the highest rate


class Planned(NamedTuple):
    lr: float  # the highest
    curve: Curve


def scheduler_of(optimizer: torch.optim.Optimizer) -> LRScheduler | None:
    """The outermost, where several are chained. It may be attached to a wrapper of the optimizer."""
    groups = optimizer.param_groups
    own = [
        one
        for one in living(LRScheduler)
        if getattr(vars(one).get("optimizer"), "param_groups", None) is groups
    ]
    inner = [part for one in own for part in getattr(one, "_schedulers", ())]
    return next((one for one in own if one not in inner), None)


def lead_of(optimizer: torch.optim.Optimizer) -> int:
    groups = optimizer.param_groups
    return max(range(len(groups)), key=lambda at: rate_of(groups[at]))


def rates_ahead(scheduler: LRScheduler, steps: int) -> list[float] | None:
    """The present rate, and that after each further step. None if it depends on how the training goes."""
    optimizer, lead = scheduler.optimizer, lead_of(scheduler.optimizer)
    twin = torch.optim.SGD([{**group, "params": [torch.zeros(1)]} for group in optimizer.param_groups])
    copied, rates = copy.deepcopy(scheduler, {id(optimizer): twin}), [float(twin.param_groups[lead]["lr"])]
    with warnings.catch_warnings(action="ignore"):  # that the optimizer has not stepped
        try:
            while len(rates) < steps:
                copied.step()
                rates.append(float(twin.param_groups[lead]["lr"]))
        except TypeError:  # it wants a metric
            return None
        except ValueError:  # it has ended
            pass
    return rates


def planned(rates: list[float], period: int, steps_a_round: int, rounds: int) -> Planned:
    """Each rate lasts `period` steps. The curve has as few points as keep it within the tolerance."""
    places = np.minimum(np.arange(rounds) * steps_a_round // period, len(rates) - 1)
    by_round = np.clip(np.array(rates)[places], 0, 1)
    lr = float(by_round.max()) or 1.0
    shares, points = by_round / lr, sorted({0, rounds - 1})
    while len(points) < MAX_CURVE_POINTS:
        errors = np.abs(np.interp(np.arange(rounds), points, shares[points]) - shares)
        if errors.max() <= TOLERANCE:
            break
        points = sorted([*points, int(errors.argmax())])
    return Planned(lr, tuple((point + 1, float(shares[point])) for point in points))
