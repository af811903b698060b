"""Inputs that are the same on every machine, with no random generator to change between releases."""

import hashlib
import math

import numpy as np
import torch
from msgspec.structs import replace

from distro_swarm.optim import Contribution, Layout, Recipe, apply_round, checksum

SHAPES = {
    "tall": (200, 70),
    "wide": (33, 900),
    "square": (160, 160),
    "conv": (16, 3, 3, 3),
    "row": (1, 90),
    "vector": (130,),
    "scalar": (),
    "empty": (0, 4),
}


def integers(label, count):
    return np.frombuffer(hashlib.shake_128(label.encode()).digest(4 * count), "<i4").astype(np.int64)


def tensors(label, device="cpu", shapes=SHAPES):
    """Uniform in ±0.125."""
    return {
        name: torch.tensor(integers(label + name, math.prod(shape)) / 2**34).float().view(shape).to(device)
        for name, shape in shapes.items()
    }


def layout_of(shapes=SHAPES, compression=200, shrinks=False, version=2, **settings):
    recipe = Recipe.pretraining(compression, **{"lr": 0.004, "weight_decay": 0.1} | settings)
    return Layout(shapes, recipe if version > 1 else replace(recipe, follows_swarm=False), shrinks=shrinks)


def payload(layout, label, size=None):
    code = layout.code_of(size)
    draws = integers(label, code.count * 9 // 10)
    positions = np.unique(draws % layout.positions)
    entries = torch.tensor(2 * positions + (draws[: len(positions)] < 0))
    return code.encode(int(draws[0] % 256), entries)


def golden_checksum(device="cpu", version=2):
    """Twelve rounds of one to twelve unequal updates, from weights that include subnormals."""
    layout, weights = layout_of(version=version), tensors("weights")
    weights["square"][:2] = torch.arange(1, 321, dtype=torch.int32).view(torch.float32).view(2, 160)
    weights = {name: weight.to(device) for name, weight in weights.items()}
    for round in range(1, 13):
        updates = [Contribution(payload(layout, f"{round}/{n}"), 100 + 977 * n, n) for n in range(round)]
        apply_round(layout, weights, updates, layout.recipe.rate(round, 12))
    return checksum(weights).hex()


def flat(named):
    return torch.cat([named[name].flatten().cpu() for name in sorted(named)])
