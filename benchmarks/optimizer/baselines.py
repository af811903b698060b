"""The methods DisTrO is compared with, written from their descriptions.

Each trains `problem.model` in place and returns the bytes of one peer's update.
"""

import math
from functools import cache

import torch
from torch import Tensor

from distro_swarm.optim import Recipe

from .problems import Problem

TILE = 64


def adamw(problem: Problem, lr: float) -> float:
    """All-reduce of bf16 gradients, with no delay."""
    return _all_reduce(problem, lr, [_adamw(problem, list(problem.parameters.values()))])


def muon(problem: Problem, lr: float) -> float:
    """Muon on the hidden matrices, scaled to AdamW's step size, and AdamW on the rest."""
    hidden = {name: p for name, p in problem.parameters.items() if "layers" in name and p.ndim == 2}
    rest = [p for name, p in problem.parameters.items() if name not in hidden]
    return _all_reduce(problem, lr, [_Muon(hidden.values(), _weight_decay(problem)), _adamw(problem, rest)])


def demo(problem: Problem, lr: float, per_tile: int) -> float:
    """DeMo (arXiv 2411.19870), counted at a 12-bit position and a bf16 value per coefficient."""
    peers = range(problem.setting.peers)
    momenta = [{name: torch.zeros_like(p) for name, p in problem.parameters.items()} for _ in peers]
    for round in range(1, problem.setting.rounds + 1):
        rate = _rate(problem, lr, round)
        sent = []
        for peer in peers:
            grads = problem.gradients(round, range(peer, peer + 1))
            torch.nn.utils.clip_grad_norm_(problem.parameters.values(), 1.0)
            sent.append(
                {name: demo_compress(momenta[peer][name], grads[name], rate, per_tile) for name in grads}
            )
        for name, p in problem.parameters.items():
            demo_apply(p.data, [update[name] for update in sent], rate, _weight_decay(problem) * (p.ndim > 1))
    return sum(positions.numel() for positions, _ in sent[0].values()) * 28 / 8


def demo_compress(momentum: Tensor, grad: Tensor, rate: float, per_tile: int) -> tuple[Tensor, Tensor]:
    momentum.mul_(0.999).add_(grad, alpha=rate)
    coefficients = _to_tiles(momentum)  # (tiles, tile size)
    positions = coefficients.abs().topk(per_tile, sorted=False).indices
    values = coefficients.gather(1, positions)
    momentum.sub_(_from_tiles(torch.zeros_like(coefficients).scatter_(1, positions, values), momentum.shape))
    return positions, values


def demo_apply(weight: Tensor, updates: list[tuple[Tensor, Tensor]], rate: float, decay: float) -> None:
    positions, values = (torch.cat(parts, 1) for parts in zip(*updates, strict=True))
    mean = weight.new_zeros(len(positions), weight.numel() // len(positions))
    mean.scatter_reduce_(1, positions, values, "mean", include_self=False)
    weight.mul_(1 - rate * decay).sub_(_from_tiles(mean, weight.shape).sign_(), alpha=rate)


def sparse_loco(problem: Problem, lr: float, steps: int, per_tile: int) -> float:
    """SparseLoCo (arXiv 2508.15706): local AdamW steps, then each tile's largest changes in two bits.

    What is not sent stays in an error that decays by 0.95. Positions are counted at their entropy, and the
    bytes are spread over the local steps.
    """
    parameters, rounds = problem.parameters, problem.setting.rounds
    peers = range(problem.setting.peers)
    inner = [_adamw(problem, list(parameters.values())) for _ in peers]
    shared = {name: p.data.clone() for name, p in parameters.items()}
    errors = [{name: torch.zeros_like(p) for name, p in shared.items()} for _ in peers]
    for first in range(1, rounds + 1, steps):
        total = {name: torch.zeros_like(p) for name, p in shared.items()}
        for peer in peers:
            problem.model.load_state_dict(shared, strict=False)
            for round in range(first, min(first + steps, rounds + 1)):
                problem.gradients(round, range(peer, peer + 1))
                _step(problem, [inner[peer]], _rate(problem, lr, round))
            for name, error in errors[peer].items():
                sent = largest_in_two_bits(
                    error.mul_(0.95).add_(shared[name] - parameters[name].data), per_tile
                )
                error.sub_(sent)
                total[name] += sent
        for name, weight in shared.items():
            weight.sub_(total[name], alpha=1 / len(peers))
    problem.model.load_state_dict(shared, strict=False)
    bits = math.log2(math.comb(TILE**2, per_tile)) + 2 * per_tile
    return sum(p.numel() for p in shared.values()) / TILE**2 * bits / 8 / steps


def largest_in_two_bits(tensor: Tensor, per_tile: int) -> Tensor:
    """Each tile's largest values, as a sign and one of the tensor's two sizes. A vector is one tile."""
    tiles = tensor[None] if tensor.ndim == 1 else _tiled(tensor).flatten(2).flatten(0, 1)
    sizes, positions = tiles.abs().topk(max(1, per_tile * tiles.shape[1] // TILE**2), sorted=False)
    is_large = sizes > sizes.mean()
    sizes = torch.where(is_large, sizes[is_large].mean(), sizes[~is_large].mean())
    kept = torch.zeros_like(tiles).scatter_(1, positions, sizes) * tiles.sign()
    return kept[0] if tensor.ndim == 1 else _untiled(kept, tensor.shape)


class _Muon(torch.optim.Optimizer):
    """`torch.optim.Muon` iterates in bf16, which most CPUs emulate slowly. This is the same in fp32."""

    def __init__(self, parameters, weight_decay: float) -> None:
        super().__init__(parameters, {"lr": 0.0, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:
        (group,) = self.param_groups
        for p in group["params"]:
            momentum = self.state[p].setdefault("momentum", torch.zeros_like(p)).lerp_(p.grad, 0.05)
            x = p.grad.lerp(momentum, 0.95)
            x = (x.T if p.shape[0] > p.shape[1] else x) / (x.norm() + 1e-7)
            for _ in range(5):
                gram = x @ x.T
                x = x.addmm(gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
            p.mul_(1 - group["lr"] * group["weight_decay"])
            p.sub_(x.T if p.shape[0] > p.shape[1] else x, alpha=group["lr"] * 0.2 * max(p.shape) ** 0.5)


def _all_reduce(problem: Problem, lr: float, optimizers: list[torch.optim.Optimizer]) -> float:
    for round in range(1, problem.setting.rounds + 1):
        problem.gradients(round, range(problem.setting.peers))
        _step(problem, optimizers, _rate(problem, lr, round))
    return 2 * sum(p.numel() for p in problem.parameters.values())


def _adamw(problem: Problem, parameters: list[Tensor]) -> torch.optim.Optimizer:
    groups = [
        {"params": [p for p in parameters if p.ndim > 1], "weight_decay": _weight_decay(problem)},
        {"params": [p for p in parameters if p.ndim < 2], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)


def _step(problem: Problem, optimizers: list[torch.optim.Optimizer], rate: float) -> None:
    torch.nn.utils.clip_grad_norm_(problem.parameters.values(), 1.0)
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()


def _rate(problem: Problem, lr: float, round: int) -> float:
    """The product's schedule, so that no method gains from a better one."""
    return Recipe.pretraining(lr=lr).rate(round, problem.setting.rounds)


def _weight_decay(problem: Problem) -> float:
    return 0.0 if problem.setting.finetune else 0.1


@cache
def _dct(size: int) -> Tensor:
    index = torch.arange(size, dtype=torch.float64)
    basis = torch.cos(math.pi / size * index[:, None] * (index + 0.5)) * math.sqrt(2 / size)
    basis[0] /= math.sqrt(2)
    return basis.float()  # (frequency, place)


def _tiled(matrix: Tensor) -> Tensor:
    return matrix.view(-1, TILE, matrix.shape[1] // TILE, TILE).transpose(1, 2)


def _untiled(tiles: Tensor, shape: torch.Size) -> Tensor:
    return tiles.view(-1, shape[1] // TILE, TILE, TILE).transpose(1, 2).reshape(shape)


def _to_tiles(tensor: Tensor) -> Tensor:
    basis = _dct(TILE)
    if tensor.ndim == 1:
        return tensor.view(-1, TILE) @ basis.T
    return (basis @ _tiled(tensor) @ basis.T).reshape(-1, TILE * TILE)


def _from_tiles(coefficients: Tensor, shape: torch.Size) -> Tensor:
    basis = _dct(TILE)
    if len(shape) == 1:
        return (coefficients @ basis).view(shape)
    return _untiled(basis.T @ coefficients.view(-1, TILE, TILE) @ basis, shape)
