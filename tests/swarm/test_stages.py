"""Real processes that hold one stage of the model each, or stream it."""

from distro_swarm.core import staging
from distro_swarm.train.tensorfile import read_tensors
from tests.dashboard.client import stats
from tests.harness import BOOTSTRAP, PEER, small_run, until


def staged_run(rounds, stages=3, **swarm):
    settings = {"stages": stages, "token_cap": 128, "patience_seconds": 4} | swarm
    return small_run(rounds, **settings).replace("layers = 1", "layers = 3")


def stage_peers(swarm, address, stages, **options):
    return [swarm.peer(f"stage-{at}", address, "--stage", one, **options) for at, one in enumerate(stages)]


def has_contributed(peers, watcher, after=0):
    authors = {
        one for done in watcher.chain().values() if done["round"] > after for one in done["contributors"]
    }
    return {peer.peer_id for peer in peers} <= authors


def test_stage_peers_and_a_streamed_whole_model_hold_the_same_bits(swarm):
    host = swarm.host(staged_run(10**6), "--dashboard", "127.0.0.1:0")
    peers = stage_peers(swarm, host.address, [1, 1, 2, 2, 3, 3])
    until(lambda: has_contributed(peers, host), lambda: "\n".join(one.story() for one in peers))
    assert not host.events("notice", kind="weights_rescued")
    whole = swarm.peer("whole", host.address, "--stream")
    until(lambda: has_contributed([whole, *peers], host, max(host.round, 20) - 15), whole.story)
    url = host.wait_for("listening")["dashboard"]
    until(lambda: [one["holders"] for one in stats(url)["stages"]] == [2, 2, 2], lambda: stats(url)["stages"])

    last = swarm.command("pause", "--home", host.home, "--json", module=BOOTSTRAP).wait_for("order")["round"]

    until(lambda: all(last in one.chain() for one in [whole, *peers]), whole.story)
    expected = whole.chain()[last]["stages"]
    assert len(set(expected.values())) == 3
    for peer, stage in zip(peers, "112233", strict=True):
        assert peer.chain()[last]["stages"] == {stage: expected[stage]}
    assert swarm.command("verify", "--home", peers[2].home, "--json").wait_for("verified")["round"] >= last
    assert (
        "only stage 2"
        in swarm.start(PEER, "export", swarm.folder / "part", "--home", peers[2].home).refusal()
    )
    swarm.command("export", swarm.folder / "model", "--home", host.home)
    weights = (swarm.folder / "model/model.safetensors").read_bytes()
    exported = read_tensors([weights], len(weights))
    assert sum(one.numel() for one in exported.values()) == host.wait_for("joined")["parameters"]


def move_soon():
    """With no wait at all, it would move to and fro before it had heard every holder's status."""
    staging.MOVE_STATUSES, staging.SILENT_STATUSES = 1, 2


def test_a_run_outlives_both_holders_of_a_stage_and_then_its_bootstrap(swarm):
    host = swarm.host(staged_run(10**6, stages=2))
    doomed = stage_peers(swarm, host.address, [2, 2])
    first = swarm.peer("first", host.address, "--stage", 1)
    until(lambda: has_contributed([first, *doomed], host), first.story)
    spare = swarm.peer("spare", host.address, "--stage", "auto", prepare=move_soon)
    assert spare.wait_for("joined")["stage"] == 1
    until(lambda: has_contributed([spare], host), spare.story)

    doomed.pop().kill()
    first.wait_for_round(first.round + 5)
    doomed.pop().kill()
    until(lambda: "2" in spare.events("round")[-1]["stages"], spare.story)
    host.kill()

    since = first.round + 5
    until(lambda: has_contributed([first, spare], first, since), spare.story)
