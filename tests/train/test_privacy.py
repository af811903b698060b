"""Differential privacy: the noise, the sampling and the budget are what the accountant is told."""

import json

import pytest
import torch

from distro_swarm.protocol.errors import UserError
from distro_swarm.train.privacy.budget import Budget, BudgetSpent
from distro_swarm.train.privacy.learner import PrivateLearner
from tests.train.runs import CPU, build, compute

accountants = pytest.importorskip("opacus.accountants")


@pytest.fixture
def start(tmp_path):
    run = build(tmp_path, data="private = true", swarm="token_cap = 256")

    def started(epsilon):
        learner = PrivateLearner(*run, CPU, private_data=tmp_path / "text.txt")
        learner.load_weights(run[0].weights)
        learner.budget = Budget.of(tmp_path / "privacy.json", epsilon, None)
        return learner

    return started


def test_epsilon_is_the_accountants_for_the_batches_really_made_across_a_restart(start):
    accountant, learner, sizes = accountants.RDPAccountant(), None, []
    for slot in range(1, 100):
        if slot in (1, 8):
            learner = start(4.0 if slot == 1 else None)
            noised = learner.noised_gradient

            def watched(noise, chance, noised=noised):
                accountant.step(noise_multiplier=noise, sample_rate=chance)
                return noised(noise, chance)

            learner.noised_gradient = watched
        try:
            update = compute(learner, slot)
        except BudgetSpent:
            break
        sizes.append((update.tokens, update.loss, len(update.payload)))
        assert learner.spent == pytest.approx(accountant.get_epsilon(1e-5))

    assert 20 < len(sizes) < 30 and 3.9 < accountant.get_epsilon(1e-5) <= 4
    assert set(sizes) == {(256, 0.0, learner.manifest.payload_bytes)}
    with pytest.raises(BudgetSpent):
        compute(start(3.0), 20)


def test_each_sample_is_drawn_by_itself_with_the_stated_chance(start):
    learner = start(4.0)
    _, chance = learner.noise_and_chance(1)
    [samples] = learner.objective.shard_sizes
    batches = [[tuple(one.inputs[0].tolist()) for one in learner.drawn(chance)] for _ in range(1_500)]

    sizes = torch.tensor([len(batch) for batch in batches]).float()
    assert chance == 8 / samples and sizes.mean() == pytest.approx(8, 0.05)
    assert sizes.var() == pytest.approx(8 * (1 - chance), 0.25)
    assert len(set().union(*batches)) == samples and all(len(set(one)) == len(one) for one in batches)


def test_one_sample_moves_the_gradient_by_one_and_the_noise_has_the_stated_size(start):
    learner = start(4.0)

    def flat(noise, samples):
        learner.drawn = lambda chance: learner.objective.singles(0, samples)
        return torch.cat([one.flatten() for one in learner.noised_gradient(noise, 0.5).values()])

    assert (flat(0, [0, 1, 2]) - flat(0, [0, 1])).norm() == pytest.approx(1, 1e-3)
    assert flat(3, []).std() == pytest.approx(3, 0.03) and not flat(3, []).equal(flat(3, []))


def test_a_damaged_budget_is_never_taken_for_a_fresh_one(tmp_path):
    (path := tmp_path / "privacy.json").write_text(
        '{"version": 1, "epsilon": 8.0, "delta": 1e-05, "steps": [[1.0, 0.01, 100]]}'
    )
    assert Budget.of(path, None, None).spent == pytest.approx(1.21, 0.01)

    for text in ("", json.dumps({"version": 2})):
        path.write_text(text)
        with pytest.raises(UserError, match="damaged, or from a later release"):
            Budget.of(path, 8, None)
