"""The rate under the host's orders."""

from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from distro_swarm.ledger.standing import after_orders, last_round
from distro_swarm.optim import Recipe
from distro_swarm.protocol.changes import Reschedule, Settings
from distro_swarm.protocol.standing import Order, Standing
from tests.ledger.builders import Run

RECIPE = Recipe.pretraining(lr=0.5)


def rates(rounds, orders):
    """By round, as a replica works them out. `orders` has the fields of one order for some rounds."""
    rules, standing, found = Run(rounds=rounds).rules, Standing(), {}
    while (round_ := len(found) + 1) <= (last := last_round(standing, rules)) or round_ in orders:
        if fields := orders.get(round_):
            standing = after_orders(
                standing, [Order(bytes(32), standing.orders + 1, **fields)], round_, rules
            )
        found[round_] = RECIPE.changed(standing.settings).rate(round_, last, 1, standing.schedule)
    return found


def set_(lr=None, **schedule):
    return {
        "kind": "set",
        "settings": Settings(lr),
        "reschedule": Reschedule(**schedule) if schedule else None,
    }


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.integers(200, 600), st.floats(0, 1), st.integers(1, 900), st.sampled_from([None, "constant", "decay"])
)
def test_lengthening_a_run_never_makes_the_rate_jump(rounds, when, more, shape):
    at = 100 + round(when * (rounds - 99))
    orders = {50: set_(shape=shape)} if shape else {}
    found = rates(
        rounds, orders | {at: {"kind": "extend", "rounds": rounds + more, "reschedule": Reschedule()}}
    )

    assert len(found) == rounds + more
    assert max(abs(after - before) for before, after in pairwise(found.values())) <= 0.1 * RECIPE.lr + 1e-12
    assert min(found.values()) > 0


def test_a_finished_run_that_is_extended_warms_up_again():
    extend = {"kind": "extend", "rounds": 1_000, "reschedule": Reschedule()}
    for earlier in ({}, {50: set_(shape="decay")}):
        assert rates(200, earlier | {201: extend})[300] == RECIPE.lr


def test_an_extension_of_the_first_release_keeps_its_jump():
    assert rates(200, {190: {"kind": "extend", "rounds": 1_000}})[191] == RECIPE.lr


def test_a_new_rate_holds_from_the_orders_round():
    found = rates(200, {40: set_(0.1)})
    assert (found[39], found[40], found[100]) == (0.5, 0.1, 0.1)


def test_decay_falls_from_the_present_rate_and_constant_never_falls():
    found = rates(200, {41: set_(shape="decay")})
    assert (found[41], found[121], found[200]) == pytest.approx((0.5, 0.25, 0.5 / 160))
    assert rates(200, {41: set_(shape="constant")})[200] == 0.5


def test_a_warm_up_climbs_from_zero_or_from_the_old_rate():
    found = rates(400, {41: set_(warmup=10, factor=0.0)})
    assert (found[41], found[45], found[50]) == pytest.approx((0.05, 0.25, 0.5))
    found = rates(400, {41: set_(1.0, warmup=10, factor=0.5)})
    assert (found[41], found[46], found[51]) == pytest.approx((0.5, 0.75, 1.0))
