"""The pre-training rule with switches for trying ideas, run for many peers at once.

It uses the product's layout, whitening, balancing, patterns and schedule, but codes no bytes.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from distro_swarm.optim import Layout, Recipe, compressor
from distro_swarm.optim.balancing import balance
from distro_swarm.optim.basis import BASES, PATTERN_NORM, SEGMENT, patterns
from distro_swarm.optim.layout import Region
from distro_swarm.optim.whitening import whiten

from .problems import Problem
from .stacked import StackedModel

GROUPS = 4  # of peers that go through the model together
SHAPE_EVERY, COVARIANCE_DECAY, COVARIANCE_FLOOR = 5, 0.95, 0.05
PRIVATE_FORMS = "before whitening", "before sending"  # they leave the applied step alone


@dataclass(frozen=True)
class Rule:
    """The defaults are the product's rule."""

    compression: float = 857
    decay: float = compressor.MOMENTUM_DECAY
    look_ahead: float = compressor.LOOK_AHEAD
    follows_swarm: bool = True
    knows_all_momenta: bool = False  # looks ahead along their sum, which no real peer could
    shared_look_ahead: float = 0  # steps along a running mean of the applied steps
    shared_power: float = 0  # damps a gradient by this power of that mean's covariance
    shaping: float = 0  # damps the hidden matrices' steps by this power of their gradients' covariances
    shaping_form: str = "full"  # or "diagonal", "rank 4", or one of PRIVATE_FORMS
    embedding_gain: float = 1
    merged_payloads: int = 0  # a hub sums the payloads, sends so many payloads' bytes, and keeps the rest
    turn: int = 1  # a peer sums its gradients, and sends once in so many rounds


class Swarm:
    def __init__(self, problem: Problem, lr: float, rule: Rule) -> None:
        self.problem, self.rule, peers = problem, rule, problem.setting.peers
        shapes = {name: tuple(p.shape) for name, p in problem.parameters.items()}
        recipe = Recipe.pretraining(lr=lr, compression=rule.compression)
        self.layout = Layout(shapes, replace(recipe, follows_swarm=rule.follows_swarm))
        larger = Recipe.pretraining(compression=rule.compression / max(rule.merged_payloads, 1))
        self.merged_count = Layout(shapes, larger).code.count
        self.weights = {name: p.data.clone() for name, p in problem.parameters.items()}
        self.model, self.random = StackedModel(problem), np.random.default_rng(problem.seed)
        self.momenta, self.recent, self.summed = torch.zeros(3, peers, self.layout.positions)
        self.applied, self.unmerged = torch.zeros(2, self.layout.positions)
        regions = self.layout.regions
        self.histories = {one: torch.zeros(peers, one.lines) for one in regions}
        self.covariances = {
            one: (torch.zeros(one.lines, one.lines), torch.zeros(one.width, one.width))
            for one in regions
            if rule.shaping and one.is_matrix and "layers" in one.name
        }
        self.shapes: dict[Region, list[Tensor]] = {}

    def train(self) -> None:
        """With overlap: a round is applied after the next one's gradients have been taken."""
        setting, travelling = self.problem.setting, torch.zeros(self.layout.positions)
        size = -(-setting.peers // GROUPS)
        for round in range(1, setting.rounds + 1):
            votes, heading = torch.zeros_like(travelling), self.momenta.sum(0, keepdim=True)
            for first in range(0, setting.peers, size):
                self._contribute(round, range(first, first + size), heading, votes)
            self._apply(travelling, round - 1)
            energy = self.layout.code.count * setting.peers / self.rule.turn
            travelling = self._merged(votes * math.sqrt(self.layout.parameters / energy) / PATTERN_NORM)
            if round % SHAPE_EVERY == 1:
                self.shapes = {
                    region: [
                        _inverse_power(side, self.rule.shaping, self.rule.shaping_form) for side in sides
                    ]
                    for region, sides in self.covariances.items()
                }
        self._apply(travelling, setting.rounds)
        self.model.hold(self.weights)

    def _contribute(self, round: int, peers: range, heading: Tensor, votes: Tensor) -> None:
        rule, group = self.rule, slice(peers.start, peers.stop)
        heading = heading.expand(len(peers), -1) if rule.knows_all_momenta else self.momenta[group]
        stride = rule.look_ahead * math.sqrt(self.layout.parameters) / (heading.norm(dim=1) + 1e-20)
        rate = self.layout.recipe.rate(round - 1, self.problem.setting.rounds)
        ahead = self._as_weights(heading * stride[:, None] + rule.shared_look_ahead * self.applied, rate)
        guesses = {name: self.weights[name] - move for name, move in ahead.items()}
        gradients = self.model.gradients(round, guesses, peers)
        for region in self.layout.regions:
            tall = gradients[region.name].mT if region.transposed else gradients[region.name]
            _part(self.summed[group], region).add_(tall.reshape(len(peers), region.lines, region.width))
        # Neighbouring peers take their turns together, so that they stay a slice.
        due = [peer for peer in peers if (peer * rule.turn // len(self.momenta) + round) % rule.turn == 0]
        if due:
            due_group = slice(due[0], due[-1] + 1)
            self.momenta[due_group] *= rule.decay
            claims = torch.stack([self._add(region, due_group) for region in self.layout.regions], 1)
            self.summed[due_group] = 0
            for momentum, own in zip(self.momenta[due_group], claims, strict=True):
                self._send(momentum, own / own.sum(), votes)

    def _add(self, region: Region, group: slice) -> Tensor:
        """Adds these peers' gradients to their momenta, and returns their claims on the payload."""
        talls, momenta = _part(self.summed[group], region), _part(self.momenta[group], region)
        talls = talls / talls.norm(dim=(1, 2), keepdim=True).clamp_min(1e-20)
        active = (compressor.ACTIVE_REACH * talls.norm(dim=2).sum(1) ** 2).clamp_max(region.lines)
        if not region.is_matrix:
            momenta.add_(talls, alpha=math.sqrt(region.size))
            return active
        if region in self.covariances and group.start == 0:
            for covariance, side in zip(self.covariances[region], (talls.mT, talls), strict=True):
                covariance.lerp_(side.flatten(0, 1).T @ side.flatten(0, 1), 1 - COVARIANCE_DECAY)
        talls = _part(self.recent[group], region).lerp_(talls, 1 - compressor.RECENT_DECAY)
        talls = self._shaped(self._shaped(talls, region), region, "before whitening")
        talls = self._shaped(whiten(talls.contiguous()), region, "before sending")
        if self.rule.shared_power and (applied := _part(self.applied, region)).any():
            talls = talls @ _inverse_power(applied.T @ applied, self.rule.shared_power, "full")
        squares, history = talls.square(), self.histories[region]
        lines, columns, history[group] = balance(squares.sum(2), squares.sum(1), history[group], True)
        momenta.addcmul_(talls * columns[:, None], lines[..., None])
        return active * region.width

    def _send(self, momentum: Tensor, shares: Tensor, votes: Tensor) -> None:
        count, basis = self.layout.code.count, self._basis()
        coefficients = momentum.view(-1, SEGMENT) @ basis.T
        sizes = coefficients.abs()
        for region, share in zip(self.layout.regions, shares.tolist(), strict=True):
            own = sizes.view(-1)[region.start : region.end]
            most = int(compressor.MAX_SHARE * count * share) + compressor.SPARE_CANDIDATES
            if "layers" not in region.name and most < len(own):  # the others never reach their cap
                own *= own >= own.topk(most).values[-1]
        loud = sizes.amax(1).topk(min(count, len(sizes)), sorted=False).indices
        largest, chosen = sizes[loud].view(-1).topk(count, sorted=False)
        segments, places = loud[chosen // SEGMENT], chosen % SEGMENT
        sent = basis[places] * coefficients[segments, places].sign()[:, None]
        taken = compressor.SENT_SHARE * float(largest.mean()) / SEGMENT
        momentum.view(-1, SEGMENT).index_add_(0, segments, sent, alpha=-taken)
        votes.view(-1, SEGMENT).index_add_(0, segments, sent)

    def _merged(self, step: Tensor) -> Tensor:
        if not self.rule.merged_payloads:
            return step
        basis = self._basis()
        coefficients = (self.unmerged.add_(step).view(-1, SEGMENT) @ basis.T).view(-1)
        largest, chosen = coefficients.abs().topk(self.merged_count, sorted=False)
        values = coefficients[chosen].sign() * largest.mean() / SEGMENT
        sent = (torch.zeros_like(step).scatter_(0, chosen, values).view(-1, SEGMENT) @ basis).view(-1)
        self.unmerged -= sent
        return sent

    def _apply(self, step: Tensor, round: int) -> None:
        recipe, setting = self.layout.recipe, self.problem.setting
        rate = recipe.rate(round, setting.rounds) * recipe.shortening([1] * setting.peers)
        keep = 1 - rate * recipe.weight_decay
        for name, move in self._as_weights(step, rate).items():
            self.weights[name].mul_(keep if move.ndim > 1 else 1).sub_(move)
        self.applied.lerp_(step, 0.05 if self.rule.shared_power else 0.5)

    def _as_weights(self, steps: Tensor, rate: float) -> dict[str, Tensor]:
        moves = {}
        for region in self.layout.regions:
            gain = region.gain * (self.rule.embedding_gain if "embed" in region.name else 1)
            tall = self._shaped(_part(steps, region), region) * (rate * gain)
            moves[region.name] = (tall.mT if region.transposed else tall).reshape(
                *steps.shape[:-1], *region.shape
            )
        return moves

    def _shaped(self, talls: Tensor, region: Region, when: str = "") -> Tensor:
        form = self.rule.shaping_form
        if region not in self.shapes or when != (form if form in PRIVATE_FORMS else ""):
            return talls
        return self.shapes[region][0] @ talls @ self.shapes[region][1]

    def _basis(self) -> Tensor:
        return patterns(torch.device("cpu"))[self.random.integers(BASES)]


def _part(flat: Tensor, region: Region) -> Tensor:
    return flat[..., region.start : region.start + region.size].unflatten(-1, (region.lines, region.width))


def _inverse_power(covariance: Tensor, power: float, form: str) -> Tensor:
    """Scaled to leave the size of white noise as it is."""
    covariance = covariance / covariance.diagonal().mean()
    if form == "diagonal":
        values, vectors = covariance.diagonal(), torch.eye(len(covariance))
    else:
        values, vectors = torch.linalg.eigh(covariance)
    if form == "rank 4":
        values[:-4] = values[:-4].mean()
    factors = (values.clamp_min(0) + COVARIANCE_FLOOR) ** -power
    return (vectors * (factors / factors.square().mean().sqrt())) @ vectors.T
