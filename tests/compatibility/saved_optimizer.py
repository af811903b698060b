"""Saves an optimizer part-way through its training, with whichever release is imported."""

from pathlib import Path

import torch


def new_optimizer(model):
    from distro_swarm import DisTrO

    groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "whiten": False}]
    return DisTrO(groups, lr=0.01, compression=20)


def train(model, optimizer, steps):
    inputs = torch.randn(256, 64, generator=torch.Generator().manual_seed(1))
    for _ in range(steps):
        optimizer.zero_grad()
        loss = (model(inputs) - inputs.flip(1)).square().mean()
        loss.backward()
        optimizer.step()
    return loss.item()


def main(arguments):
    folder = Path(arguments[0])
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.Tanh(), torch.nn.Linear(128, 64))
    optimizer = new_optimizer(model)
    train(model, optimizer, 10)
    torch.save((model, optimizer), folder / "whole.pt")
    torch.save((model, optimizer.state_dict()), folder / "state_dict.pt")
    train(model, optimizer, 1)
    torch.save(model, folder / "one_step_later.pt")
