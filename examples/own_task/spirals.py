"""A task of your own: tell which arm of a spiral a point lies on."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from distro_swarm import Task, UserError

Points = tuple[Tensor, Tensor]  # (samples, 2) places and (samples,) arms


class Spirals(Task[Points]):
    @property
    def arms(self) -> int:
        arms = self.settings.get("arms", 3)
        if type(arms) is not int or not 2 <= arms <= 16:  # settings come from the network
            raise UserError("arms must be a whole number from 2 to 16.", "Correct [model.settings].")
        return arms

    def model(self) -> nn.Module:
        return nn.Sequential(
            nn.Linear(2, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, self.arms)
        )

    def batch(self, size: int, generator: torch.Generator) -> Points:
        arms = torch.randint(self.arms, (size,), generator=generator)
        radii = 0.3 + 2 * torch.rand(size, generator=generator)
        angles = 2 * radii + 2 * torch.pi * arms / self.arms + 0.15 * torch.randn(size, generator=generator)
        return radii[:, None] * torch.stack([angles.cos(), angles.sin()], dim=1), arms

    def loss(self, model: nn.Module, batch: Points) -> Tensor:
        places, arms = batch
        return nn.functional.cross_entropy(model(places), arms)

    def held_out(self) -> Iterable[Points]:
        return [self.batch(512, torch.Generator().manual_seed(0))]
