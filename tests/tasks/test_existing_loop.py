import difflib
import math
import os
import re
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from distro_swarm import SwarmOptimizer, UserError
from distro_swarm.optim import checksum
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


def test_a_fine_tune_goes_on_under_the_defaults_that_it_was_founded_with(tmp_path, monkeypatch):
    settings = {"home": tmp_path, "finetuning": True, "patience_seconds": 0.6, **QUICK}
    with monkeypatch.context() as first_release:
        first_release.setattr("distro_swarm.optim.recipe.FINETUNING_WARMUP_ROUNDS", 0)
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


def test_mistakes_are_explained(swarm, tmp_path):
    for model, settings, message in [
        (small_model().parameters(), {}, "Pass model"),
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
