"""A learner whose updates are differentially private: it compresses DP-SGD's gradient."""

import secrets
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from ..data.sampling import Draw
from ..learner import Learner
from ..tasks.language import LanguageObjective, TokenBatch
from .budget import Budget

MOST_NOISE = 100.0  # if the budget needs more than this, it runs out


class PrivateLearner(Learner):
    """Give it a `budget`. What it says of a batch is the same whatever the batch held."""

    objective: LanguageObjective
    budget: Budget
    spent = 0.0
    _plan: tuple[tuple[int, int], float, float] | None = None  # for which sizes; the noise and the chance
    _noised: Mapping[str, Tensor] = {}

    def noise_and_chance(self, slot: int) -> tuple[float, float]:
        sizes = self.rounds, self.rules.token_cap
        if not self._plan or self._plan[0] != sizes:
            chance = min(1.0, self._usual_samples / sum(self.objective.shard_sizes))
            noise = self.budget.noise_for(chance, max(1, self.rounds - slot + 1))
            self._plan = sizes, min(noise, MOST_NOISE), chance
        return self._plan[1:]

    @property
    def _usual_samples(self) -> int:
        return max(1, self.rules.token_cap // self.objective.sample_tokens)

    def drawn(self, chance: float) -> Iterator[TokenBatch]:
        """Each sample by itself with that chance, as the accountant assumes. Nobody can foresee which."""
        random = np.random.default_rng(secrets.randbits(128))
        for shard, size in enumerate(self.objective.shard_sizes):
            yield from self.objective.singles(
                shard, random.choice(size, random.binomial(size, chance), False).tolist()
            )

    def noised_gradient(self, noise: float, chance: float) -> dict[str, Tensor]:
        """Only directions matter here, so each sample's gradient is scaled to the clipping norm of 1."""
        random, total = np.random.default_rng(secrets.randbits(128)), {}
        for name, weight in self.weights.items():
            total[name] = (
                torch.from_numpy(random.standard_normal(weight.shape, np.float32))
                .mul_(noise)
                .to(weight.device)
            )
        for batch in self.drawn(chance):
            self.engine.run([batch], self._scale.factor / batch.scored)
            grads = self.engine.gradients()
            norms = [torch.linalg.vector_norm(one, dtype=torch.float32) for one in grads.values()]
            if 0 < (norm := float(torch.linalg.vector_norm(torch.stack(norms)))) < 1e30:
                for name, one in grads.items():
                    total[name].add_(one.to(total[name].device), alpha=1 / norm)
            self.engine.drop_gradients()
        return total

    def _train(
        self, draw: Draw, room: int, look_ahead: bool, should_stop: Callable[[], bool]
    ) -> tuple[float, int]:
        """It never stops early, since the batch would then not be drawn as the accountant assumes."""
        noise, chance = self.noise_and_chance(draw.slot)
        self.spent = self.budget.spend(noise, chance)
        with self._holding(draw.slot if look_ahead else None):
            self._choose_checkpointing(draw, room)
            self._noised = self.noised_gradient(noise, chance)
        return 0.0, self._usual_samples * self.objective.sample_tokens

    def _gradients(self) -> Mapping[str, Tensor]:
        noised, self._noised = self._noised, {}
        return noised
