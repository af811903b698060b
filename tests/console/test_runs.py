"""Several runs for one user, with no --home."""

import pytest

from distro_swarm.console.homes import default_home
from distro_swarm.store.home import locked
from tests.homes import command, host, quick_run


@pytest.fixture
def two_runs(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    monkeypatch.delenv("DISTRO_HOME", raising=False)
    for name in ("first", "second"):
        (tmp_path / f"{name}.toml").write_text(quick_run(4))
    return [host(None, tmp_path / f"{name}.toml").succeeded() for name in ("first", "second")]


def listed():
    return {one["name"]: one for one in command("runs", "--json").succeeded().events("runs")[0]["runs"]}


def test_each_run_gets_a_folder_and_all_share_one_identity(two_runs, tmp_path):
    assert len({result.events("listening")[0]["peer_id"] for result in two_runs}) == 1
    assert (
        listed()["first"]["home"] == str(default_home("bootstrap").expanduser()) != listed()["second"]["home"]
    )
    assert host(None, tmp_path / "second.toml").events("joined") == two_runs[1].events("joined")
    (tmp_path / "second.toml").write_text(quick_run(5))
    assert "already holds the run 'second'" in host(None, tmp_path / "second.toml").refusal


def test_an_order_never_goes_to_a_run_by_guess(two_runs):
    assert "--run NAME" in command("extend", 3).refusal
    assert "You have: first" in command("extend", 3, "--run", "third").refusal
    command("extend", 3, "--run", "SECOND").succeeded()
    with locked(first := default_home("bootstrap").expanduser()):  # as its node would
        assert not (first / "orders").exists()
        command("extend", 3, "--wait", 0).succeeded()
        assert (first / "orders").exists()


def test_deleting_a_run_spares_the_identity_a_running_node_and_a_run_key(two_runs, tmp_path):
    assert "--force" in command("runs", "--delete", "first").refusal
    with locked(first := default_home("bootstrap").expanduser()):
        assert "Stop it" in command("runs", "--delete", "first", "--force").refusal
    for name in ("first", listed()["second"]["run"][:8]):
        command("runs", "--delete", name, "--force").succeeded()

    assert not listed() and list(first.parent.iterdir()) == [first]
    again = host(None, tmp_path / "second.toml").succeeded()
    assert again.events("listening")[0]["peer_id"] == two_runs[0].events("listening")[0]["peer_id"]
