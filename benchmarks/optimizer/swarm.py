"""Simulated peers that run the product's compressor, payload code and exact apply."""

from collections import defaultdict
from unittest import mock

import torch
from msgspec.structs import replace

from distro_swarm.optim import Compressor, Contribution, Layout, Recipe, apply_round
from distro_swarm.optim.whitening import whiten

from .problems import Problem


def distro(
    problem: Problem,
    lr: float,
    overlap: bool = True,
    look_ahead: bool = True,
    slow_by: int = 0,
    version: int = 2,
    **settings,
) -> float:
    """Trains `problem.model` and returns the bytes of the largest payload.

    With `overlap`, a peer computes on the weights of one round earlier. The updates of
    every second peer arrive `slow_by` rounds later still.
    """
    setting = problem.setting
    recipe = (Recipe.finetuning if setting.finetune else Recipe.pretraining)(lr=lr, **settings)
    recipe = recipe if version > 1 else replace(recipe, least_warmup=0, follows_swarm=False)
    layout = Layout({name: tuple(p.shape) for name, p in problem.parameters.items()}, recipe)
    model = {name: p.data for name, p in problem.parameters.items()}
    weights = {name: tensor.clone() for name, tensor in model.items()}
    compressors = [Compressor(layout, "cpu") for _ in range(setting.peers)]
    arriving: dict[int, list[Contribution]] = defaultdict(list)
    largest = 0

    def apply(round: int) -> None:
        updates = arriving.pop(round)
        apply_round(layout, weights, updates, recipe.rate(round, setting.rounds, len(updates)))

    for round in range(1, setting.rounds + 1):
        for peer, compressor in enumerate(compressors):
            if look_ahead:
                compressor.look_ahead(weights, model, recipe.rate(round - 1, setting.rounds))
            else:
                torch._foreach_copy_(list(model.values()), list(weights.values()))
            payload = compressor.compress(problem.gradients(round, range(peer, peer + 1)))
            largest = max(largest, len(payload))
            delay = slow_by * (peer % 2)
            tokens = setting.sequences * setting.context
            arriving[round + delay].append(Contribution(payload, tokens, overlap + delay))
        if applied := round - overlap:
            apply(applied)
    if overlap:
        apply(setting.rounds)
    torch._foreach_copy_(list(model.values()), list(weights.values()))
    return largest


def whitening_in_bf16(problem: Problem, lr: float, **settings) -> float:
    """As a GPU's tensor cores could do it."""
    with mock.patch("distro_swarm.optim.compressor.whiten", lambda talls: whiten(talls.bfloat16()).float()):
        return distro(problem, lr, **settings)
