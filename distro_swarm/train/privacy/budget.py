"""A peer's privacy budget, and what it has spent. It is kept in the home, so that it outlives a restart."""

import math
import warnings
from pathlib import Path
from typing import Annotated, Any

import msgspec

from ...protocol.errors import UserError
from ...store.files import write_atomically
from ..requirements import require

VERSION = 1
DEFAULT_DELTA = 1e-5
SPARE_SHARE, SPARE_STEPS = 0.05, 2  # for batches that are made again after a reorganisation


class _Stored(msgspec.Struct, forbid_unknown_fields=True):
    version: Annotated[int, msgspec.Meta(ge=VERSION, le=VERSION)]
    epsilon: Annotated[float, msgspec.Meta(gt=0)]
    delta: Annotated[float, msgspec.Meta(gt=0, lt=1)]
    steps: list[tuple[float, float, int]]  # the noise, the chance of each sample, and how many


class BudgetSpent(Exception):
    pass


class Budget:
    def __init__(self, path: Path, stored: _Stored) -> None:
        self._path, self._stored = path, stored
        self.epsilon, self.delta = stored.epsilon, stored.delta

    @classmethod
    def of(cls, path: Path, epsilon: float | None, delta: float | None) -> "Budget | None":
        """A home that has had a budget keeps it, whether or not it is asked for again."""
        if not (path.exists() or epsilon):
            if delta:
                raise UserError("--delta is part of a privacy budget.", "Give --epsilon too.")
            return None
        require("opacus", "Differential privacy")
        stored = _Stored(VERSION, epsilon or 0, delta or DEFAULT_DELTA, [])
        try:
            stored = msgspec.json.decode(path.read_bytes(), type=_Stored) if path.exists() else stored
        except msgspec.DecodeError as error:
            raise UserError(
                f"{path} is damaged, or from a later release: {error}.",
                "Restore it from a backup. Without it, nobody can say how much privacy has been spent.",
            ) from None
        stored.epsilon, stored.delta = epsilon or stored.epsilon, delta or stored.delta
        return cls(path, stored)

    def _epsilon_of(self, steps: list[tuple[float, float, int]]) -> float:
        from opacus.accountants import RDPAccountant

        accountant: Any = RDPAccountant()
        accountant.history = steps
        with warnings.catch_warnings(action="ignore"):  # that other orders might give a lower bound
            return float(accountant.get_epsilon(self.delta))

    @property
    def spent(self) -> float:
        return self._epsilon_of(self._stored.steps)

    def noise_for(self, chance: float, rounds_left: int) -> float:
        """The least that lets what is left of the budget last for the rest of the run."""
        steps, low, high = math.ceil((1 + SPARE_SHARE) * rounds_left) + SPARE_STEPS, 0.1, 1_000.0
        while high > 1.01 * low:
            noise = math.sqrt(low * high)
            is_enough = self._epsilon_of([*self._stored.steps, (noise, chance, steps)]) <= self.epsilon
            low, high = (low, noise) if is_enough else (noise, high)
        return high

    def spend(self, noise: float, chance: float) -> float:
        """Books one batch on disk, before it is drawn. Returns all that is spent. Raises `BudgetSpent`."""
        steps = self._stored.steps.copy()
        count = steps.pop()[2] if steps and steps[-1][:2] == (noise, chance) else 0
        steps.append((noise, chance, count + 1))
        if (spent := self._epsilon_of(steps)) > self.epsilon:
            raise BudgetSpent
        self._stored.steps = steps
        write_atomically(self._path, msgspec.json.encode(self._stored))
        return spent
