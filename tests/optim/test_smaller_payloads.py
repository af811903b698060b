"""Payloads of several sizes in one round, as a run with `round_payloads` has them."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from distro_swarm.optim import Compressor, Contribution, apply_round, checksum
from distro_swarm.protocol.payload_sizes import LEAST_BYTES, fitting_size, payload_sizes
from tests.optim.samples import flat, layout_of, payload, tensors
from tests.optim.test_apply import step_of

LAYOUT = layout_of(shrinks=True, version=1)  # so that only the sizes change a step
SIZES = payload_sizes(LAYOUT.payload_bytes)
# If this changes, old and new peers disagree.
GOLDEN = "a9371c8f847969a47d7c9e9ea34c3a8334de47b76c59b2836cc5de0786eacdfb"


def update(label, size, tokens=1):
    return Contribution(payload(LAYOUT, label, size), tokens, 0)


@given(st.integers(1, 2**28), st.integers(1, 4096), st.integers(1, 4096))
def test_a_round_keeps_within_its_bytes_and_uses_most_of_them(whole, round_payloads, updates):
    size, budget = fitting_size(whole, round_payloads, updates), whole * round_payloads

    if updates <= round_payloads:
        assert size == whole
    elif budget // updates >= 2 * LEAST_BYTES:
        assert 0.75 * budget < size * updates <= budget
    else:
        assert 0 < size < 2 * LEAST_BYTES


def test_golden_bits(device):
    weights = tensors("weights", device)
    updates = [update(str(size), size, 100 + size % 7 * 50) for size in SIZES[::3]]
    apply_round(LAYOUT, weights, updates, 0.01)
    assert checksum(weights).hex() == GOLDEN


def test_only_a_run_that_shrinks_takes_them_and_only_in_its_sizes():
    smaller = update("one", SIZES[1])

    assert step_of(LAYOUT, [smaller]).any()
    assert not step_of(layout_of(), [smaller]).any()
    assert not step_of(LAYOUT, [smaller._replace(payload=smaller.payload + b"\0")]).any()


def test_a_step_is_as_long_with_smaller_payloads():
    whole, eighths = ([update(str(n), size) for n in range(8)] for size in (SIZES[0], SIZES[12]))
    assert 0.9 < step_of(LAYOUT, eighths).norm() / step_of(LAYOUT, whole).norm() < 1.1


def test_sending_more_than_the_others_gains_no_larger_part_of_the_step():
    others = [update(str(n), SIZES[12]) for n in range(7)]

    def part(own):
        return float(torch.cosine_similarity(step_of(LAYOUT, [own]), step_of(LAYOUT, [own, *others]), 0)) ** 2

    assert part(update("own", SIZES[0])) == pytest.approx(1 / 8, abs=0.03)


def test_a_compressor_sends_the_size_asked_for_and_can_take_it_back():
    grads, compressor, twin = tensors("grads"), Compressor(LAYOUT, "cpu"), Compressor(LAYOUT, "cpu")
    small, whole = compressor.compress(grads, SIZES[8]), twin.compress(grads)

    assert (len(small), len(whole)) == (SIZES[8], SIZES[0])
    assert step_of(LAYOUT, [Contribution(small, 1, 0)]) @ flat(grads) < 0
    compressor.put_back(small), twin.put_back(whole)
    torch.testing.assert_close(compressor.state_dict()["momentum"], twin.state_dict()["momentum"])
