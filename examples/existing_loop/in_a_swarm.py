"""Fits a wavy surface. alone.py and in_a_swarm.py are the same loop, on one machine and on several."""

import torch
from torch import nn

from distro_swarm import SwarmOptimizer

model = nn.Sequential(nn.Linear(2, 128), nn.GELU(), nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 1))
optimizer = SwarmOptimizer(model, rounds=60, lr=0.01, compression=50, min_peers=2)


def loss_at(points: torch.Tensor) -> torch.Tensor:
    return nn.functional.mse_loss(model(points)[:, 0], points[:, 0].sin() * points[:, 1])


while not optimizer.finished:
    loss = loss_at(torch.randn(256, 2))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step(loss)

print(f"Final loss: {loss_at(torch.randn(4096, 2, generator=torch.Generator().manual_seed(0))).item()}")
