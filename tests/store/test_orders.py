"""An order is either seen to take effect or reported as not applied."""

import shutil
import threading
from contextlib import closing

import pytest

from distro_bootstrap.main import main
from distro_swarm.ledger.standing import is_in_effect
from distro_swarm.protocol.standing import Order, Standing
from distro_swarm.store.home import Home
from tests.homes import command, host, join
from tests.ledger.builders import Run


def order(home, *words):
    return command(*words, "--home", home, "--json").succeeded().events("order")[0]


def test_an_order_without_a_node_is_not_applied_until_one_says_so(home):
    assert order(home, "revoke", "attic")["applied"] is False
    assert "not applied yet: no node is running" in command("extend", 5, "--home", home).succeeded().stdout
    assert "Order 4 (extend) has taken effect" in join(home).succeeded().notices["order_applied"]


def test_an_order_that_no_peer_trains_with_is_not_applied_yet(home):
    with closing(Home(home)):
        assert (
            "not applied yet: no peer" in command("extend", 1, "--home", home, "--wait", 0).succeeded().stdout
        )


def test_the_command_fails_if_the_run_turns_out_to_have_used_its_number(home, new_home, capsys):
    """The restored node catches up, here by taking the other home's log, while the command waits."""
    statuses = []
    words = ["pause", "--home", str(new_home), "--wait", "100"]
    with closing(Home(new_home)) as restored, closing(Home(home)) as current:
        (waiting := threading.Thread(target=lambda: statuses.append(main(words)))).start()
        while waiting.is_alive() and not list(new_home.glob("orders/*.bin")):
            waiting.join(0.01)
        current.log._db.backup(restored.log._db)
        waiting.join()

    assert statuses == [1] and "Give the order again" in capsys.readouterr().err
    assert order(new_home, "extend", 1)["sequence"] == 2


def test_a_number_that_only_the_other_nodes_remember_is_not_used_again(home):
    host(home).succeeded()
    shutil.rmtree(home / "orders")
    assert order(home, "pause")["sequence"] == 3


def test_a_damaged_order_is_given_again_and_holds_up_no_later_one(home):
    order(home, "extend", 5)
    (damaged := home / "orders" / f"{2:012}.bin").write_bytes(b"")
    assert "give it again" in host(home).refusal
    damaged.unlink()
    assert order(home, "extend", 1)["sequence"] == 2
    assert join(home).succeeded().events("finished")[0]["round"] == 16


@pytest.mark.parametrize(
    ("standing", "kinds", "expected"),
    [
        (Standing(paused=True), ["pause"], True),
        (Standing(), ["pause"], False),
        (Standing(), ["pause", "resume"], True),
        (Standing(), ["pause", "revoke"], False),
        (Standing(paused=True), ["pause", "revoke"], True),
        (Standing(), ["revoke"], False),
        (Standing(), ["extend"], False),
        (Standing(rounds=70), ["extend"], True),
        (Standing(), ["end"], False),
        (Standing(rounds=7), ["end"], True),
        (Standing(rounds=7), ["extend", "end"], True),
    ],
)
def test_what_counts_as_in_effect(standing, kinds, expected):
    orders = [Order(bytes(32), number, kind, 70, bytes(32)) for number, kind in enumerate(kinds, 1)]
    assert is_in_effect(standing, orders, 7, Run().rules) == expected
