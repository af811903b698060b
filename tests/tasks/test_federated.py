from functools import partial

import numpy as np

from benchmarks.tasks.corpora import write_private_sets
from benchmarks.tasks.swarms import toml
from distro_swarm.store.blobs import BlobStore
from distro_swarm.train.prepare import build_manifest
from distro_swarm.train.runfile import load_run_file
from tests.tasks.wiretap import record_sent_frames
from tests.train.runs import opened, train

ROUNDS = 40
PHRASE = 12  # bytes; shorter ones, such as "checkpoint", are also words of the protocol


def phrases(paths):
    """With this model a token is a byte, so they would show in shards as well as in text."""
    texts = (np.frombuffer(path.read_bytes(), np.uint8) for path in paths)
    windows = (np.lib.stride_tricks.sliding_window_view(text, PHRASE) for text in texts)
    return {phrase for window in windows for phrase in window.copy().view(f"V{PHRASE}").ravel().tolist()}


def test_a_shared_model_beats_each_solo_model_and_no_private_text_is_sent(swarm, tmp_path):
    private = write_private_sets(tmp_path, 40_000)
    run_file = toml(
        run={"rounds": ROUNDS},
        model={"preset": "tiny", "layers": 1, "width": 64, "feed_forward": 128, "context": 32},
        data={"private": True, "held_out": "held_out"},
        optimizer={"compression": 100},
        swarm={"min_peers": 3, "token_cap": 256, "round_seconds": 1, "patience_seconds": 2},
    )
    tap = partial(record_sent_frames, tmp_path)
    host = swarm.host(run_file, prepare=tap)
    assert "Add --data PATH" in swarm.peer("empty-handed", host.address).refusal()
    peers = [
        swarm.peer(f"peer{n}", host.address, "--data", path, prepare=tap) for n, path in enumerate(private)
    ]
    assert len({peer.finish() for peer in peers}) == 1

    shared = swarm.command("eval", "--home", peers[0].home, "--threads", 1, "--json").wait_for("evaluated")
    blobs = BlobStore(tmp_path / "solo")
    manifest = build_manifest(load_run_file(tmp_path / "host.toml"), blobs)
    for path in private:
        solo = opened(manifest, blobs, private_data=path)
        train(solo, rounds=ROUNDS)
        assert shared["loss"] < solo.evaluate().loss

    sent = phrases(tmp_path / f"{node.pid}.sent" for node in (host, *peers))
    public = phrases((tmp_path / "held_out").iterdir())
    assert len(public & sent) > 0.95 * len(public)  # so the tap would see text that did travel
    secret = phrases(private) - public
    assert len(secret) > 20_000
    assert not secret & sent
