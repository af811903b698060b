"""Fits a wavy surface. alone.py and in_a_swarm.py are the same loop, on one machine and on several."""

import torch
from torch import nn

model = nn.Sequential(nn.Linear(2, 128), nn.GELU(), nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)


def loss_at(points: torch.Tensor) -> torch.Tensor:
    return nn.functional.mse_loss(model(points)[:, 0], points[:, 0].sin() * points[:, 1])


for _ in range(60):
    loss = loss_at(torch.randn(256, 2))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print(f"Final loss: {loss_at(torch.randn(4096, 2, generator=torch.Generator().manual_seed(0))).item()}")
