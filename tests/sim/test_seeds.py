import statistics
import subprocess
import sys

import pytest

from distro_swarm.ledger import chain
from distro_swarm.sim.scenario import Scenario
from distro_swarm.sim.world import BrokenPromise


@pytest.mark.parametrize("first", range(0, 24, 12))
def test_random_faults_break_no_promise_and_most_work_lands(first):
    shares = []
    for seed in range(first, first + 12):
        try:
            shares.append(Scenario(seed).play().share_landed)
        except Exception as error:
            error.add_note(f"replay it with: python -m distro_swarm.sim --trace {seed}")
            raise
    assert min(shares) > 0.35 and statistics.fmean(shares) > 0.85, shares


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(535, id="a peer returns as the others finish"),
        pytest.param(554, id="a flipped bit near a split"),
        pytest.param(1308, id="a withholder outlives the others"),
        pytest.param(1369, id="a flipped bit near a pause"),
        pytest.param(1450, id="three flipped bits in a row"),
        pytest.param(2665, id="a withholder's seals fill a small log"),
        pytest.param(3734, id="a peer joins as a lone trainer finishes"),
        pytest.param(4104, id="a peer returns as a lone trainer finishes"),
        pytest.param(4593, id="a peer dies as it seals the last round"),
        pytest.param(4728, id="a bootstrap falls behind, and no newer checkpoint is trusted"),
        pytest.param(9442, id="a subscriber links again while an update is streamed to it"),
    ],
)
def test_a_seed_that_once_failed(seed):
    assert Scenario(seed).play().share_landed > 0.8


def test_a_seed_replays_exactly():
    command = [sys.executable, "-m", "distro_swarm.sim", "--trace", "17"]
    first, second = (subprocess.check_output(command, env={"PYTHONHASHSEED": seed}) for seed in "12")
    assert first == second and b"FAULT" in first


def test_the_checks_notice_a_broken_rule(monkeypatch):
    monkeypatch.setattr(chain.Block, "rank", property(lambda block: (block.round, 0, b"")))
    with pytest.raises(BrokenPromise):
        for seed in range(20):
            Scenario(seed).play()
