"""From what a script hands its optimizer, to the model and the settings of a run."""

import gc
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import msgspec
import torch
from torch import nn

from ...optim import Recipe
from ...optim.recipe import Group
from ...protocol.errors import UserError
from ...protocol.manifest import Rules
from ..parameters import count_layers, trained, weight_size
from ..runfile.rules import derive_rules

T = TypeVar("T")
Groups = Sequence[Mapping[str, Any]]


def living(kind: type[T]) -> list[T]:
    """PyTorch keeps no way back from a parameter to its module, or from an optimizer to its scheduler."""
    return [one for one in gc.get_objects() if issubclass(type(one), kind)]


def model_holding(parameters: Sequence[nn.Parameter]) -> nn.Module:
    """The outermost module that has them, since its buffers belong to the run too."""
    places = {one: at for at, one in enumerate(parameters)}
    whole = (module for module in living(nn.Module) if "_modules" in vars(module))
    owners = [module for module in whole if not places.keys().isdisjoint(module.parameters())]
    inner = {child for module in owners for child in module.children()}
    outermost = sorted(
        (module for module in owners if module not in inner),
        key=lambda module: min(places.get(one, len(places)) for one in module.parameters()),
    )
    held = {one for module in outermost for one in module.parameters()}
    if loose := [one for one in parameters if one not in held]:
        outermost.append(nn.ParameterList(loose))
    return outermost[0] if len(outermost) == 1 else nn.ModuleList(outermost)


def grouped(model: nn.Module, groups: Groups) -> dict[str, nn.Parameter]:
    """The parameters that the swarm trains, by name."""
    given = {one for group in groups for one in group["params"] if one.requires_grad}
    named = {name: one for name, one in trained(model).items() if one in given}
    if len(named) != len(given):
        raise UserError("Some of the parameters are not the model's.", "Pass the module that has them all.")
    return named


def device_of(parameters: Mapping[str, nn.Parameter]) -> torch.device:
    kinds = {(parameter.device, parameter.dtype) for parameter in parameters.values()}
    if len(kinds) != 1 or (kind := kinds.pop())[1] != torch.float32:
        raise UserError(
            "A swarm trains float32 parameters on one device, and this model has others, or none.",
            "Call model.float().to(device) first; torch.autocast still gives mixed precision.",
        )
    return kind[0]


def loop_rules(model: nn.Module, rounds: int, swarm: Mapping[str, Any]) -> Rules:
    if swarm.get("admission") == "work" or swarm.keys() & {"by_work", "receipt_tokens", "stages"}:
        raise UserError(
            "Peers cannot check the work of a script, or cut its model into stages.", "Use invite_only=True."
        )
    size = sum(parameter.numel() for parameter in model.parameters())
    try:
        return derive_rules(rounds, size, 1, {"token_cap": swarm.get("batch_tokens") or 1, **swarm})
    except (TypeError, ValueError) as error:
        raise UserError(
            f"A setting of the run is not valid: {error}.", "See [swarm] in docs/run-file.md."
        ) from None


def default_recipe(model: nn.Module, finetuning: bool, settings: Mapping[str, Any]) -> Recipe:
    chosen = {key: value for key, value in settings.items() if value is not None}
    return (
        Recipe.finetuning(**chosen, layers=count_layers(model), weight_size=weight_size(model.parameters()))
        if finetuning
        else Recipe.pretraining(**chosen)
    )


def rate_of(group: Mapping[str, Any]) -> float:
    """Before any scheduler."""
    return float(group.get("initial_lr", group["lr"]))


def with_groups(recipe: Recipe, parameters: Mapping[str, nn.Parameter], groups: Groups) -> Recipe:
    """The first group with the highest rate gives the recipe its own rate and decay."""
    names, lead = {one: name for name, one in parameters.items()}, max(groups, key=rate_of)
    checked = [
        Recipe.pretraining(lr=rate_of(one) or None, weight_decay=one["weight_decay"])
        for one in (lead, *groups)
    ]
    lr, decay = checked[0].lr, checked[0].weight_decay
    others = (
        Group(
            rate_of(one) / lr,
            float(one["weight_decay"]),
            tuple(sorted(names[p] for p in one["params"] if p in names)),
        )
        for one in groups
        if (rate_of(one), one["weight_decay"]) != (lr, decay)
    )
    return msgspec.structs.replace(recipe, lr=lr, weight_decay=decay, groups=tuple(others))
