"""Every peer's gradient of the built-in Llama in one pass, each at weights of its own."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distro_swarm.train.llama import NORM_EPSILON

from .problems import Problem


class StackedModel:
    """Takes over the problem's model, whose layers then read a stack of weights with one for each peer."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._stacks: dict[str, Tensor] = {}
        layers = {nn.Linear: _linear, nn.Embedding: _embedding, nn.RMSNorm: _norm}
        for name, module in problem.model.named_modules():
            if layer := layers.get(type(module)):
                module.forward = lambda x, layer=layer, name=name: layer(x, self._stacks[f"{name}.weight"])

    def gradients(self, round: int, stacks: dict[str, Tensor], peers: range) -> dict[str, Tensor]:
        self._stacks = {name: stack.contiguous().requires_grad_() for name, stack in stacks.items()}
        loss = self._problem.training_loss(round, peers) * len(peers)
        return dict(zip(stacks, torch.autograd.grad(loss, list(self._stacks.values())), strict=True))

    def hold(self, weights: dict[str, Tensor]) -> None:
        """Makes it an ordinary model with these weights."""
        self._stacks = {name: tensor[None] for name, tensor in weights.items()}


def _linear(x: Tensor, weights: Tensor) -> Tensor:
    return x.reshape(len(weights), -1, x.shape[-1]).bmm(weights.mT).view(*x.shape[:-1], -1)


def _embedding(tokens: Tensor, weights: Tensor) -> Tensor:
    offsets = torch.arange(len(weights))[:, None] * weights.shape[1]
    return F.embedding((tokens.reshape(len(weights), -1) + offsets).view(tokens.shape), weights.flatten(0, 1))


def _norm(x: Tensor, weights: Tensor) -> Tensor:
    normed = F.rms_norm(x, x.shape[-1:], eps=NORM_EPSILON)
    return (normed.view(len(weights), -1, x.shape[-1]) * weights[:, None]).view(x.shape)
