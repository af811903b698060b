"""Release 0.1, taken from git's history, beside today's code as real processes."""

import json
import signal

import torch
from torch.nn.utils import parameters_to_vector

from distro_swarm.protocol.limits import PIECE_BYTES
from tests.compatibility import saved_optimizer
from tests.compatibility.sources import assert_all_were_linked, assert_nobody_was_banned
from tests.harness import BOOTSTRAP, agreed_round, small_run


def test_its_homes_and_invitations_go_on_and_its_peers_train_with_todays(swarm, released, today):
    run_file = small_run(10**6, invite_only=True, checkpoint_every=5, staleness=4)
    first_host = swarm.host(run_file, prepare=released)
    run = first_host.wait_for("joined")["run"]

    def govern(*words, prepare):
        return swarm.command(*words, "--home", first_host.home, module=BOOTSTRAP, prepare=prepare).stdout

    def join(name, prepare):
        token = govern("invite", name, prepare=released)
        return swarm.peer(name, first_host.address, "--invite", token, prepare=prepare)

    old, before_upgrade, new = join("old", released), join("upgraded", released), join("new", today)
    agreed_round([old, before_upgrade, new], after=5)
    assert_all_were_linked([first_host, old, before_upgrade, new])

    for node in (first_host, before_upgrade):
        node.signal(signal.SIGINT)
        node.wait()
    host, upgraded = swarm.host(run_file, prepare=today), swarm.peer("upgraded", prepare=today)
    assert host.wait_for("joined")["run"] == upgraded.wait_for("joined")["run"] == run
    assert (host.peer_id, upgraded.peer_id) == (first_host.peer_id, before_upgrade.peer_id)
    agreed_round([old, upgraded, new], after=old.round)
    assert not {"log_lost", "rebuilding", "lacking"} & {
        notice["kind"] for node in (host, upgraded) for notice in node.events("notice")
    }

    govern("end", prepare=today)
    state = old.finish()
    assert upgraded.finish() == new.finish() == state
    for home, prepare in ((old.home, released), (old.home, today), (host.home, today)):
        verified = json.loads(swarm.command("verify", "--home", home, "--json", prepare=prepare).stdout)
        assert (verified["start"], verified["state"]) == (0, state)
    assert_nobody_was_banned(swarm)


def test_its_peer_is_told_which_release_a_new_run_needs(swarm, released, today):
    host = swarm.host(small_run(10**6), prepare=today)
    assert "distro-swarm 0.2" in swarm.peer("old", host.address, prepare=released).refusal()


def test_its_long_payloads_are_kept_and_its_peer_uses_todays_hub(swarm, released, today):
    run_file = small_run(10**6).replace("compression = 100", "compression = 8")
    founder = swarm.host(run_file.replace("feed_forward = 64", "feed_forward = 3072"), prepare=released)
    first = swarm.peer("old", founder.address, prepare=released)
    founder.wait_for_round(2)
    first.kill()
    founder.kill()
    host = swarm.host(None, prepare=today)
    assert host.wait_for("joined")["payload_bytes"] > PIECE_BYTES  # so that the host is a hub
    old, new = (
        swarm.peer("old", host.address, prepare=released),
        swarm.peer("new", host.address, prepare=today),
    )

    agreed_round([old, new])
    swarm.command("end", "--home", host.home, module=BOOTSTRAP)

    assert old.finish() == new.finish()
    assert new.chain()[2]["seal"] == founder.chain()[2]["seal"]
    assert_all_were_linked([host, old, new])
    assert_nobody_was_banned(swarm)


def test_its_saved_optimizers_train_on_as_they_would_have(swarm, released, tmp_path):
    swarm.command(tmp_path, module=saved_optimizer.__name__, prepare=released)
    later, pickled, (model, state) = (
        torch.load(tmp_path / f"{name}.pt", weights_only=False)
        for name in ("one_step_later", "whole", "state_dict")
    )
    restored = model, saved_optimizer.new_optimizer(model)
    restored[1].load_state_dict(state)

    def distance(model):
        return (parameters_to_vector(model.parameters()) - parameters_to_vector(later.parameters())).norm()

    for model, optimizer in (pickled, restored):
        whole_step = distance(model)
        loss = saved_optimizer.train(model, optimizer, 1)
        assert distance(model) < whole_step / 10  # rounding may change a few of the chosen coefficients
        optimizer.load_state_dict(optimizer.state_dict())
        assert saved_optimizer.train(model, optimizer, 10) < loss / 2


def test_its_peer_is_told_which_release_a_newer_kind_of_run_needs(swarm, released):
    host = swarm.host(small_run(10).replace("[model]\n", "[model]\nheads = 2\nkv_heads = 1\n"))

    assert "distro-swarm 0.2" in swarm.peer("old", host.address, prepare=released).refusal()
