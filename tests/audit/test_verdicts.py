"""The auditor's judgement, on made-up scores; and its probe, on real payloads."""

import json
import random

import pytest
import torch

from distro_swarm.audit.dossier import (
    AGREEMENTS,
    SURE,
    Dossier,
    falls_short,
    has_many_twins,
    is_suspect,
    is_unassigned,
    is_useless,
)
from distro_swarm.audit.redraw import fit_to_samples
from distro_swarm.ledger.evidence import Evidence
from distro_swarm.optim import Compressor, Layout, Recipe
from distro_swarm.optim.probe import agreement_with_momentum, agreements_with_gradient, overlap, probe_of
from tests.train.runs import MINI_LLAMA, build, compute, opened

dice = random.Random()


@pytest.fixture(autouse=True)
def same_dice_in_any_order():
    dice.seed(0)


def scores(mean, count, spread=1.0):
    return [dice.gauss(mean, spread) for _ in range(count)]


def dossier(mean, tokens=512):
    made = Dossier()
    made.recent.append(Evidence(b"", 1, tokens, b"", 0.0))
    made.agreements.extend(scores(mean, AGREEMENTS))
    return made


@pytest.mark.parametrize(
    ("mean", "tokens", "usual", "useless"),
    [
        pytest.param(0, 512, 15, True, id="random"),
        pytest.param(-15, 512, 15, True, id="reversed"),
        pytest.param(4, 512, 15, False, id="weak"),
        pytest.param(0, 8, 15, False, id="too small to tell"),
        pytest.param(0, 512, 2, False, id="no signal anywhere"),
        pytest.param(-15, 512, 2, False, id="against others who show no signal"),
    ],
)
def test_what_is_useless(mean, tokens, usual, useless):
    assert is_useless(dossier(mean, tokens), [dossier(usual) for _ in range(3)]) == useless


def test_only_a_clear_shortfall_in_assigned_samples_counts():
    def share_found(mean, usual):
        return sum(falls_short(scores(mean, 40), scores(usual, 40), SURE) for _ in range(100)) / 100

    assert share_found(0, 1.5) > 0.9
    assert share_found(1.5, 1.5) == share_found(0, 0) == share_found(4.5, 6) == 0


def test_one_sample_that_was_trained_on_does_not_make_up_for_the_rest():
    assert falls_short([0.0] * 19 + [40.0], [2.0] * 20, SURE)


def test_a_large_batch_is_not_judged_by_the_fits_of_smaller_ones():
    large, small = dossier(12, 4_096), [dossier(12) for _ in range(3)]
    small[0].fits.extend([2.0] * 20)
    large.fits.extend([0.5] * 20)

    assert not is_unassigned(large, small)


def test_one_recomputed_batch_convicts_only_a_suspect():
    others, noisy, small, usual = [dossier(12) for _ in range(3)], dossier(5), dossier(5, 64), dossier(12)
    others[0].fits.append(2.0)
    for one in (noisy, small, usual):
        one.fits.append(0.2)

    assert [is_suspect(one, others) for one in (noisy, small, usual)] == [True, False, False]
    assert [is_unassigned(one, others) for one in (noisy, usual)] == [True, False]
    noisy.fits[0] = 2.0  # a newcomer
    assert not is_unassigned(noisy, others)


def test_a_batch_shows_in_the_updates_of_the_peer_that_trained_on_it(tmp_path):
    torch.manual_seed(0)
    run = build(tmp_path, MINI_LLAMA, f"path = {json.dumps(random.__file__)}", swarm="token_cap = 32")

    def updates(author, draws_as):
        learner = opened(*run)
        return [
            Evidence(author, slot, 32, compute(learner, slot, draws_as).payload, 0.0) for slot in range(6)
        ]

    honest, lazy, others = updates(b"a", b"a"), updates(b"a", b"b"), updates(b"c", b"c")
    good, bad = (fit_to_samples(opened(*run), history, others, dice) for history in (honest, lazy))
    assert good > 3 and good > 2 * bad


def test_f_copiers_cannot_frame_their_victim():
    victim = Dossier()
    victim.twins.update({b"one": 50, b"two": 50, b"by chance": 1})
    assert (has_many_twins(victim, 2), has_many_twins(victim, 1)) == (False, True)


def test_a_probe_tells_a_payloads_gradient_from_its_opposite_and_from_noise():
    torch.manual_seed(0)
    shapes = {"wide": (33, 700), "tall": (500, 65), "bias": (77,)}
    layout = Layout(shapes, Recipe.pretraining(compression=100))
    gradient, noise = ({name: torch.randn(shape) for name, shape in shapes.items()} for _ in range(2))
    inputs = (gradient, {name: -one for name, one in gradient.items()}, noise)
    compressors = [Compressor(layout, "cpu") for _ in inputs]
    payloads = [compressor.compress(one) for compressor, one in zip(compressors, inputs, strict=True)]
    probes = [probe_of(layout, payload) for payload in (*payloads, b"junk")]
    momentum = compressors[0].state_dict()["momentum"]

    for same, opposite, unrelated, junk in (
        agreements_with_gradient(layout, probes, gradient),
        [agreement_with_momentum(probe, momentum) for probe in probes],
    ):
        assert same > 20 > 4 > abs(unrelated) and opposite < -20 and junk == 0
    again = compressors[0].compress(gradient)
    one, both = (agreement_with_momentum(probe_of(layout, *of), momentum) for of in ([again], [again] * 2))
    assert both == pytest.approx(2**0.5 * one)
    assert overlap(layout, payloads[0], payloads[0]) == 1 > 0.1 > overlap(layout, payloads[0], payloads[2])
