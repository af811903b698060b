"""Real processes, with the host's changes, a stream, an evaluator and a successor."""

import json
import os
from functools import partial
from pathlib import Path

from benchmarks.swarm.rollback import disturbed
from distro_swarm.console import finding
from distro_swarm.store.catalogs import data_blobs
from distro_swarm.store.home import open_home
from tests.dashboard.client import stats
from tests.harness import BOOTSTRAP, PEER, small_run, until

TASKS = Path(__file__).parents[2] / "examples/zero_shot"


def test_a_run_that_diverges_is_rolled_back_and_set_right(swarm):
    peers = disturbed(swarm, small_run(180, min_peers=3, patience_seconds=4), 180, 20)

    chain, [back] = peers[0].chain(), peers[1].events("order", kind="rollback")[-1:]
    assert chain[back["round"]]["state"] == chain[20]["state"]
    assert chain[back["round"] - 1]["loss"] > 2 * chain[20]["loss"] > 2 * chain[peers[0].round]["loss"]


def test_a_host_feeds_a_stream_and_an_evaluator_scores_the_checkpoints(swarm, tmp_path):
    rows = (json.dumps({"text": f"path self items Error {number} " * 4}) for number in range(2_000))
    (tmp_path / "words.jsonl").write_text("\n".join(rows))
    (tmp_path / "words.yaml").write_text(
        (TASKS / "python_words.yaml").read_text().replace("examples/zero_shot", str(TASKS))
    )
    run = small_run(10**6).replace(
        json.dumps(os.__file__), '"words.jsonl"\nstream = true\npart_tokens = 5000'
    )
    host = swarm.host(
        f'{run}[evaluation]\ntasks = "python_words"\nprompts = "path"\nmax_tokens = 9\n',
        "--dashboard",
        "127.0.0.1:0",
    )
    peer = swarm.peer("peer", host.address)
    until(lambda: len(peer.events("order", kind="add-data")) >= 2, host.story)
    swarm.command("pause", "--home", host.home, module=BOOTSTRAP)
    flags = (
        "--join",
        host.address,
        "--evaluate",
        "--device",
        "cpu",
        "--tasks-from",
        tmp_path,
        "--dashboard",
        "off",
    )
    evaluator = swarm.host(None, *flags, name="evaluator", prepare=partial(offline, tmp_path))
    swarm.command("set", f"evaluation.node={evaluator.peer_id}", "--home", host.home, module=BOOTSTRAP)

    url = host.wait_for("listening")["dashboard"]
    shown = until(lambda: (found := stats(url)["evaluation"])["samples"] and found, evaluator.story)
    scored = evaluator.wait_for("scored", round=shown["round"])
    assert shown["samples"] == [{"prompt": "path", "text": scored["samples"][0]}]
    assert shown["scores"]["python_words"]["value"][-1] == scored["scores"]["python_words"]
    with open_home(peer.home, writing=False) as home:
        [source] = home.log.standing_at(home.log.last_round).sources
        assert (
            source.parts[-1].number >= 2 and sum(map(home.blobs.has, data_blobs(home.blobs, [source]))) >= 5
        )


def offline(folder):
    os.environ.update(HF_HOME=str(folder / "hf"), HF_HUB_OFFLINE="1", HF_UPDATE_DOWNLOAD_COUNTS="0")


def in_own_folder(folder):
    os.environ["HOME"] = str(folder)
    finding.SUCCESSOR_POLL_SECONDS = 0.2


def test_a_peer_that_opted_in_follows_a_finished_run_to_its_successor(swarm, tmp_path):
    first, second = (swarm.host(small_run(5), name=name) for name in ("first", "second"))
    user = {"prepare": partial(in_own_folder, tmp_path)}
    flags = ("--json", "--no-port-map", "--listen", "127.0.0.1:0", "--device", "cpu", "--threads", 1)
    peer = swarm.start(PEER, "join", first.address, "--follow-successor", *flags, **user)
    peer.wait_for("notice", kind="awaiting_successor")

    swarm.command("successor", second.address, "--home", first.home, module=BOOTSTRAP)

    until(lambda: len(peer.events("notice", kind="awaiting_successor")) == 2, peer.story)
    assert [one["name"] for one in peer.events("joined")] == ["first", "second"]
    assert len({one["peer_id"] for one in peer.events("listening")}) == 1
    [known] = swarm.command("runs", first.address, "--json").wait_for("runs")["runs"]
    assert known["successor"]["address"] == second.address
    peer.kill()
    assert swarm.start(PEER, "join", second.address, *flags, **user).wait_for("joined")["name"] == "second"
    assert len(list((tmp_path / ".distro-swarm").iterdir())) == 2
