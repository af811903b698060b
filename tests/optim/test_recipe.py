import math
import subprocess
import sys

import pytest

from distro_swarm import UserError
from distro_swarm.optim import Recipe
from distro_swarm.protocol.errors import FormatError, VersionError

WIRE = Recipe.finetuning(stateless=True).to_wire()


def test_wire_round_trip():
    assert Recipe.from_wire(WIRE) == Recipe.finetuning(stateless=True)


@pytest.mark.parametrize("change", [{"lr": math.nan}, {"compression": 0}, {"whiten": 1}, {"unknown": 1}])
def test_a_hostile_recipe_is_refused(change):
    with pytest.raises(FormatError):
        Recipe.from_wire(WIRE | change)


def test_another_version_is_refused():
    with pytest.raises(VersionError):
        Recipe.from_wire(WIRE | {"version": WIRE["version"] + 1})


@pytest.mark.parametrize("setting", [{"lr": -1}, {"compression": math.inf}, {"weight_decay": "much"}])
def test_a_bad_setting_is_named(setting):
    with pytest.raises(UserError, match=next(iter(setting))):
        Recipe.pretraining(**setting)


def test_the_rate_rises_holds_and_falls():
    recipe = Recipe.pretraining(lr=0.5)
    assert [recipe.rate(round, 100) for round in (0, 1, 5, 53, 77, 100)] == [0.1, 0.1, 0.5, 0.5, 0.25, 1 / 96]
    assert recipe.rate(1, 1) == 0.5


def test_a_fine_tune_warms_up_however_short_it_is_and_longer_with_more_peers():
    recipe = Recipe.finetuning(lr=0.5)
    assert [recipe.rate(round, 3) for round in (1, 2, 3)] == [0.05, 0.1, 0.15]
    assert [recipe.rate(10, 100, updates) for updates in (1, 4, 25)] == [0.5, 0.25, 0.1]
    assert recipe.rate(50, 10_000, 25) == 0.05


def test_each_version_reads_and_a_released_fine_tune_keeps_its_rate():
    first = {"version": 1, "compression": 10_000, "lr": 0.5, "weight_decay": 0.0}
    first |= {"whiten": False, "stateless": False, "damp": True}
    second = first | {"version": 2, "least_warmup": 10}

    assert Recipe.from_wire(first).to_wire() == first and Recipe.from_wire(first).rate(1, 3, 25) == 0.5
    assert Recipe.finetuning(lr=0.5).to_wire() == second
    with pytest.raises(FormatError, match="version 1 lacks"):
        Recipe.from_wire(second | {"version": 1})


def test_only_new_pretraining_with_momentum_and_whitening_follows_the_swarm():
    first = {"version": 1, "compression": 857, "lr": 0.5, "weight_decay": 0.1}
    first |= {"whiten": True, "stateless": False, "damp": False}
    others = [Recipe.pretraining(stateless=True), Recipe.pretraining(whiten=False), Recipe.finetuning()]

    assert Recipe.pretraining(lr=0.5).to_wire() == first | {"version": 2, "follows_swarm": True}
    assert {recipe.shortening([1] * 64) for recipe in (Recipe.from_wire(first), *others)} == {1}


def test_a_recipe_needs_no_torch():
    script = "import sys; from distro_swarm.optim import Recipe; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"
