import copy
import io
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import parameters_to_vector

from distro_swarm import DisTrO, UserError
from distro_swarm.optim import (
    Compressor,
    Contribution,
    Layout,
    NonFiniteGradient,
    Recipe,
    apply_round,
    checksum,
)

EXAMPLE = Path(__file__).parents[2] / "examples" / "torch_distributed.py"
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(20, 150), nn.Tanh(), nn.Linear(150, 3))


def train(model, optimizer, steps):
    inputs = torch.randn(256, 20, generator=torch.Generator().manual_seed(1))

    def closure():
        optimizer.zero_grad()
        loss = (model(inputs) - inputs[:, :3]).square().mean()
        loss.backward()
        return loss

    return [optimizer.step(closure).item() for _ in range(steps)]


def test_it_trains_alone_and_reports_its_payload():
    model = network()
    optimizer = DisTrO(model.parameters(), lr=3e-3, compression=100)
    losses = train(model, optimizer, 100)
    assert losses[-1] < 0.1 * losses[0]
    assert optimizer.payload_bytes == 2 * sum(p.numel() for p in model.parameters()) // 100


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        (Recipe.pretraining(100, weight_decay=0), {}),
        (Recipe.finetuning(100), {"whiten": False, "damp": True}),
    ],
)
def test_it_ends_with_the_bits_of_a_swarms_lone_peer(recipe, settings):
    model, peer = network(), network()
    train(model, DisTrO(model.parameters(), lr=3e-3, compression=100, **settings), 8)

    named = {f"parameter {index}": one for index, one in enumerate(peer.parameters())}
    weights = {name: one.detach().clone() for name, one in named.items()}
    layout = Layout({name: tuple(one.shape) for name, one in named.items()}, recipe)
    compressor = Compressor(layout, "cpu")
    for _ in range(8):
        compressor.look_ahead(weights, named, 3e-3)
        train(peer, torch.optim.SGD(peer.parameters(), lr=0), 1)
        payload = compressor.compress({name: one.grad for name, one in named.items()})
        apply_round(layout, weights, [Contribution(payload, 1, 0)], 3e-3)

    assert all(map(torch.equal, model.parameters(), weights.values()))


@pytest.mark.parametrize(("is_released", "length"), [(False, 4), (True, 8)])
def test_many_ranks_shorten_the_step_unless_release_0_1_saved_the_state(is_released, length, monkeypatch):
    def step(ranks):
        model = network()
        optimizer = DisTrO(model.parameters(), lr=3e-3, compression=100)
        state = optimizer.state_dict()
        if is_released:
            del state["param_groups"][0]["damp"]
        optimizer.load_state_dict(state)
        monkeypatch.setattr(optimizer, "_gather", lambda payload, _: [payload] * ranks)
        train(model, optimizer, 1)
        return parameters_to_vector(model.parameters()) - parameters_to_vector(network().parameters())

    torch.testing.assert_close(step(64), length * step(1))


def test_looking_ahead_gives_the_weights_back_and_refuses_a_step():
    model = network()
    optimizer = DisTrO(model.parameters(), lr=3e-3, compression=100)
    train(model, optimizer, 2)
    before = checksum(model.state_dict())

    with pytest.raises(UserError, match="after that block"), optimizer.looking_ahead():
        ahead = checksum(model.state_dict())
        optimizer.step()

    assert checksum(model.state_dict()) == before != ahead
    optimizer.step()


def test_a_model_too_small_for_the_ratio_still_trains():
    scalar = nn.Parameter(torch.tensor(1.0, dtype=torch.float64))
    optimizer = DisTrO([scalar], lr=0.01)
    for _ in range(50):
        scalar.grad = scalar.detach().clone()
        optimizer.step()
    assert abs(scalar) < 0.8
    assert optimizer.payload_bytes == 16


@pytest.mark.parametrize("shape", [(), (1,)])
def test_a_temperature_beside_matrices_is_learned(shape):
    model, temperature = network(), nn.Parameter(torch.ones(shape))
    optimizer = DisTrO([*model.parameters(), temperature], lr=3e-3, compression=100)
    for _ in range(150):
        optimizer.zero_grad()
        (model(torch.ones(20)).sum() + (temperature - 0.8).square().sum()).backward()
        optimizer.step()
    assert temperature.item() == pytest.approx(0.8, abs=0.1)


def test_groups_schedulers_and_frozen_parameters():
    model = network()
    model[0].bias.requires_grad_(False)
    before = copy.deepcopy(model)
    optimizer = DisTrO([{"params": model[0].parameters()}, {"params": model[2].parameters()}], lr=1e-3)
    torch.optim.lr_scheduler.LambdaLR(optimizer, [lambda _: 1, lambda _: 0])
    train(model, optimizer, 3)
    moved = [name for name, p in model.named_parameters() if not p.equal(before.get_parameter(name))]
    assert moved == ["0.weight"]


def test_a_saved_or_copied_optimizer_goes_on_identically():
    model = network()
    optimizer = DisTrO(model.parameters(), lr=3e-3, compression=100)
    train(model, optimizer, 3)
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    reloaded = copy.deepcopy(model)
    resumed = DisTrO(reloaded.parameters(), lr=1.0)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    pairs = [(model, optimizer), (reloaded, resumed), copy.deepcopy((model, optimizer))]
    for pair in pairs:
        train(*pair, 3)
    assert len({checksum(each.state_dict()) for each, _ in pairs}) == 1


@pytest.mark.parametrize("setting", [{"lr": -1}, {"lr": 1e-3, "compression": 0.5}])
def test_bad_settings_are_refused(setting):
    with pytest.raises(UserError):
        DisTrO(network().parameters(), **setting)


def test_nan_raises_alone_and_abstains_in_a_group(monkeypatch):
    model = network()
    model(torch.full((1, 20), torch.nan)).sum().backward()
    with pytest.raises(NonFiniteGradient):
        DisTrO(model.parameters(), lr=1e-3).step()
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        DisTrO(model.parameters(), lr=1e-3, process_group=dist.group.WORLD).step()
    finally:
        dist.destroy_process_group()
    assert checksum(model.state_dict()) == checksum(network().state_dict())


def test_the_example_trains_two_ranks_to_identical_weights(tmp_path):
    command = [sys.executable, EXAMPLE, "--steps", "60", "--init-method", (tmp_path / "meeting").as_uri()]
    shared = os.environ | {"WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1"}
    ranks = [
        subprocess.Popen(command, env=shared | own, stdout=subprocess.PIPE, text=True)
        for own in ({"RANK": "0"}, {"RANK": "1", "ATEN_CPU_CAPABILITY": "default"})
    ]
    try:
        reports = [rank.communicate(timeout=120)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    pattern = r"loss (\S+) -> (\S+),.* weights (\w+)"
    (first, last, weights), (_, _, other_weights) = (
        re.search(pattern, report).groups() for report in reports
    )
    assert float(last) < 0.5 * float(first)
    assert weights == other_weights
