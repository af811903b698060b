"""What a real peer with private data says about it, to its user and to others."""

import json
import os

import pytest

from tests.harness import BOOTSTRAP, PEER, small_run, until


def test_a_peer_with_a_budget_tells_no_loss_and_one_without_is_warned(swarm):
    pytest.importorskip("opacus")
    run = small_run(10**6, invite_only=True, faults=0, checkpoint_every=3)
    host = swarm.host(run.replace(f"path = {json.dumps(os.__file__)}", "private = true"))

    def join(name, *flags):
        token = swarm.command("invite", name, "--home", host.home, module=BOOTSTRAP).stdout
        return swarm.peer(name, host.address, "--data", os.__file__, "--invite", token, *flags)

    def status():
        return swarm.command("status", host.address, "--home", host.home, "--json").wait_for("status")

    host.wait_for("joined")
    careful = join("careful", "--epsilon", 8)
    careful.wait_for("held_out", lambda event: event["round"] > 0)
    until(lambda: any(node["tokens_per_second"] for node in status()["nodes"]), careful.story)
    assert status()["held_out"] is None and {done["loss"] for done in host.chain().values()} == {0}
    assert 0 < careful.events("privacy")[-1]["spent"] < 8 and not careful.events(
        "notice", kind="private_data"
    )
    assert "invite-only" in swarm.start(PEER, "status", host.address, "--home", careful.home).refusal()

    warning = join("open").wait_for("notice", kind="private_data")["message"]
    assert "held-out" in warning and "whom the host invites" in warning
    until(lambda: status()["held_out"], host.story)
