import copy
import difflib
import math
import os
import re
import subprocess
import sys
from contextlib import closing
from itertools import count
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from distro_swarm import SwarmOptimizer, UserError
from distro_swarm.console.governing import invite
from distro_swarm.optim import Recipe, checksum
from distro_swarm.protocol import reports
from distro_swarm.protocol.release import FIRST_RELEASE
from tests.harness import small_run, until
from tests.homes import command, exported

EXAMPLE = Path(__file__).parents[2] / "examples/existing_loop"
QUICK = {"listen": "127.0.0.1:0", "compression": 20, "round_seconds": 0.5, "grace_seconds": 0.01}


def test_the_example_changes_at_most_five_lines():
    alone, shared = ((EXAMPLE / name).read_text().splitlines() for name in ("alone.py", "in_a_swarm.py"))
    assert sum(line.startswith("+") for line in difflib.ndiff(alone, shared)) <= 5


def test_two_scripts_end_with_the_same_trained_model(swarm, tmp_path):
    def start(name, address=""):
        settings = [f"DISTRO_HOME={tmp_path / name}", f"DISTRO_JOIN={address}", "DISTRO_LISTEN=127.0.0.1:0"]
        return swarm.start("tests.tasks.scripts", EXAMPLE / "in_a_swarm.py", *settings, name=name)

    first = start("first")
    address = until(lambda: re.search(r"DISTRO_JOIN=(\S+)\n", first.stderr), lambda: first.stderr)[1]
    assert "lives in a Python script" in swarm.peer("without-the-script", address).refusal()
    second = start("second", address)
    assert (first.wait(), second.wait()) == (0, 0), first.stderr + second.stderr
    assert first.stdout == second.stdout
    assert float(first.stdout.split()[-1]) < 0.1  # predicting zero gives 0.43

    [checked] = command("verify", "--home", tmp_path / "second", "--json").succeeded().events("verified")
    assert exported(tmp_path / "first", tmp_path / "out") == (checked["round"], checked["state"])
    assert checksum(load_file(tmp_path / "out/model.safetensors")).hex() == checked["state"]


def small_model(width=32):
    model = nn.Sequential(nn.Linear(8, width), nn.BatchNorm1d(width), nn.Linear(width, 8))
    model[0].requires_grad_(False)
    return model


def step(model, optimizer, scale=1.0):
    loss = scale * model(torch.randn(4, 8)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step(loss)


@pytest.mark.parametrize("finetuning", [False, True])
def test_a_run_goes_on_under_the_defaults_that_it_was_founded_with(tmp_path, monkeypatch, finetuning):
    settings = {"home": tmp_path, "finetuning": finetuning, "patience_seconds": 0.6, **QUICK}
    chosen, added = Recipe._chosen, {"least_warmup": 0, "follows_swarm": False}
    with monkeypatch.context() as first_release:
        first_release.setattr(Recipe, "_chosen", lambda **own: chosen(**own | added))
        SwarmOptimizer(small_model(), lr=7.5e-4, **settings).close()

    with closing(SwarmOptimizer(model := small_model(), **settings)) as optimizer:
        step(model, optimizer)
        assert optimizer._replica[0].layout.recipe.to_wire().items() >= {"version": 1, "lr": 7.5e-4}.items()


def test_a_loop_accumulates_skips_bad_steps_leaves_and_comes_back(tmp_path):
    events, settings = [], {"home": tmp_path, "rounds": 8, "token_cap": 3, "patience_seconds": 0.6, **QUICK}
    first, second = small_model(), small_model()
    with closing(SwarmOptimizer(first, report=events.append, **settings)) as optimizer:
        step(first, optimizer, math.nan)
        while optimizer.round < 3:
            step(first, optimizer)
    assert "non_finite" in [getattr(event, "kind", None) for event in events]
    assert max(event.tokens for event in events if hasattr(event, "slot")) == 3
    with pytest.raises(UserError, match="already holds a run with other settings"):
        SwarmOptimizer(second, lr=0.5, **settings)
    with pytest.raises(UserError, match="model is not the run's"):
        SwarmOptimizer(small_model(16), **settings)
    with closing(SwarmOptimizer(second, **settings)) as optimizer:
        assert torch.equal(first[0].weight, second[0].weight)
        while not optimizer.finished:
            step(second, optimizer)
    assert optimizer.round == 8
    assert second[2].weight.isfinite().all()


def run_to_the_end(model, optimizer, after_step=lambda: None):
    while not optimizer.finished:
        step(model, optimizer)
        after_step()


@pytest.mark.parametrize("is_first_release", [False, True])
def test_a_finished_script_that_runs_again_gets_the_same_buffers(is_first_release, tmp_path, monkeypatch):
    if is_first_release:
        monkeypatch.setattr("distro_swarm.train.prepare.THIS_RELEASE", FIRST_RELEASE)
        monkeypatch.setattr("distro_swarm.train.prepare.with_checkpoints", lambda rules, *_: rules)
    settings, first, again = (
        {"home": tmp_path, "rounds": 5, "patience_seconds": 0.6, **QUICK},
        small_model(),
        small_model(),
    )
    run_to_the_end(first, SwarmOptimizer(first.parameters(), **settings))

    optimizer = SwarmOptimizer(again.parameters(), **settings)
    step(again, optimizer)

    assert optimizer._node.manifest.can_change != is_first_release and first[1].running_mean.any()
    exported(tmp_path, tmp_path / "out")
    for other in (again.state_dict(), load_file(tmp_path / "out/model.safetensors")):
        torch.testing.assert_close(other, first.state_dict(), rtol=0, atol=0)


def test_groups_keep_their_own_rate_and_decay(tmp_path):
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(4)))
    before = [one.detach().clone() for one in model.parameters()]
    rates = [{}, {"lr": 0.001}, {"weight_decay": 1.0}]
    groups = [{"params": layer.parameters()} | own for layer, own in zip(model, rates, strict=False)]
    optimizer = SwarmOptimizer(
        groups, lr=0.01, weight_decay=0, home=tmp_path, rounds=1, patience_seconds=0.6, **QUICK
    )
    for layer in model:
        layer.weight.grad = torch.eye(64).roll(1, 0) + 0.1 * torch.randn(64, 64)

    optimizer.step()

    usual, slow, decayed, left_out = (
        new.detach() - old for new, old in zip(model.parameters(), before, strict=True)
    )
    assert float(slow.norm() / usual.norm()) == pytest.approx(0.1, 0.2) and not left_out.any()
    assert (decayed * before[2]).sum() / before[2].square().sum() == pytest.approx(-0.01, abs=0.004)


@pytest.mark.parametrize("period", [1, 4])
def test_the_founders_scheduler_becomes_the_runs_schedule(period, tmp_path):
    events, model = [], small_model()
    settings = {"home": tmp_path, "rounds": 16, "patience_seconds": 0.6, "report": events.append, **QUICK}
    optimizer = SwarmOptimizer(model, lr=0.01, **settings)
    scheduler, steps = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5 ** (period / 4)), count(1)

    run_to_the_end(model, optimizer, lambda: next(steps) % period or scheduler.step())

    rates = [event.rate for event in events if isinstance(event, reports.RoundDone)]
    assert rates == pytest.approx([0.01 * 0.5 ** (at // period * period / 4) for at in range(16)], abs=2e-5)
    assert "script_disagrees" not in [getattr(event, "kind", None) for event in events]


@pytest.mark.parametrize("difference", ["scheduler", "rate", "hand"])
def test_an_invited_peer_whose_script_disagrees_is_told(difference, tmp_path):
    events, settings = [], {"rounds": 99, "patience_seconds": 0.6, "invite_only": True, "faults": 0, **QUICK}
    founder = SwarmOptimizer(
        model := small_model(), lr=0.01, home=tmp_path / "a", report=events.append, **settings
    )
    scheduler = torch.optim.lr_scheduler.ExponentialLR(founder, 0.9)
    for _ in range(3):
        step(model, founder)
        scheduler.step()
    [address] = (event.address for event in events if isinstance(event, reports.Listening))
    settings |= {"home": tmp_path / "b", "join": address, "lr": 0.02 if difference == "rate" else 0.01}
    with closing(founder):
        if difference == "rate":
            with pytest.raises(UserError, match="invite-only"):
                SwarmOptimizer(small_model(), **settings)
        token, told = invite(tmp_path / "a", "guest").to_text(), []
        with closing(
            SwarmOptimizer(model := small_model(), invite=token, report=told.append, **settings)
        ) as guest:
            scheduler = (
                torch.optim.lr_scheduler.ExponentialLR(guest, 0.5) if difference == "scheduler" else None
            )
            for _ in range(12):
                step(model, guest)
                guest.param_groups[0]["lr"] *= 0.9 if difference == "hand" else 1
                scheduler and scheduler.step()

    [notice] = (event for event in told if getattr(event, "kind", None) == "script_disagrees")
    assert difference in notice.message


def test_a_scaler_clipping_and_a_saved_state_work_as_with_any_optimizer(tmp_path):
    model, scaler = small_model(), torch.amp.GradScaler("cpu", init_scale=2.0**126)
    with closing(SwarmOptimizer(model, home=tmp_path, **QUICK)) as optimizer:
        while optimizer.round < 2:
            with torch.autocast("cpu", torch.bfloat16):
                scaler.scale(100 * model(torch.randn(4, 8)).float().square().mean()).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        saved = copy.deepcopy(optimizer.state_dict())
        step(model, optimizer)
        optimizer.load_state_dict(saved)

        assert scaler.get_scale() < 2.0**126 and saved["momentum"]["momentum"].any()
        torch.testing.assert_close(optimizer.state_dict()["momentum"], saved["momentum"])
        with pytest.raises(UserError, match="not from this run"):
            optimizer.load_state_dict(torch.optim.AdamW(model.parameters()).state_dict())


def test_mistakes_are_explained(swarm, tmp_path):
    for model, settings, message in [
        (None, {}, "nothing to train"),
        (small_model().parameters(), {"model": small_model()}, "not the model's"),
        (small_model(), {"admission": "work"}, "invite_only"),
        (small_model().half(), {}, "float32"),
        (small_model(), {"min_pears": 2}, "min_pears"),
        (small_model(), {"rounds": 0}, "not valid"),
        (small_model(), {"join": swarm.host(small_run(5)).address}, "distro-peer join"),
    ]:
        with pytest.raises(UserError, match=message):
            SwarmOptimizer(model, home=tmp_path / "home", **QUICK, **settings)


def test_a_script_that_ends_early_leaves_no_process_behind(tmp_path):
    code = (
        "import distro_swarm, psutil, torch\n"
        f"optimizer = distro_swarm.SwarmOptimizer(torch.nn.Linear(32, 32), **{QUICK})\n"
        "print(*(child.pid for child in psutil.Process().children()))"
    )
    environment = os.environ | {"DISTRO_HOME": str(tmp_path)}
    ended = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert (ended.returncode, ended.stderr.count("\n")) == (0, 1), ended.stderr
    assert [psutil.pid_exists(int(pid)) for pid in ended.stdout.split()] == [False]
