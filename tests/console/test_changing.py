"""`set`, `rollback`, `add-data`, streams and `export --round`, on a lone peer in the founder's home."""

import json
import shutil

import numpy as np
import pytest
from safetensors.torch import load_file

from distro_swarm.ledger.changes import sources_in
from distro_swarm.node import feeder
from distro_swarm.store.catalogs import shards_of
from distro_swarm.store.home import open_home
from distro_swarm.store.issuer import Issuer, issued_orders
from distro_swarm.train.data.shards import decode_shard
from tests.formats.test_samples import KEY_FILE, SAMPLES
from tests.homes import command, exported, host, join, quick_run
from tests.stand_ins import file_server


def found(folder, rounds=12, data=None):
    text = quick_run(rounds)
    text = text.replace(text[text.index("[data]") : text.index("[optimizer]")], data) if data else text
    (folder / "run.toml").write_text(text)
    host(folder / "home", folder / "run.toml").succeeded()
    return folder / "home"


@pytest.fixture(scope="module")
def _trained(tmp_path_factory):
    join(home := found(tmp_path_factory.mktemp("changing"), 24), rounds=8).succeeded()
    return home


@pytest.fixture
def home(_trained, tmp_path):
    return shutil.copytree(_trained, tmp_path / "home")


def order(home, *words):
    return command(*words, "--home", home, "--json")


def verified(home):
    return order(home, "verify").succeeded().events("verified")[0]


def planned_sources(folder):
    with open_home(folder, writing=False) as home:
        sources = sources_in(Issuer(home).planned(), home.manifest)
        return {
            one.name: (
                one,
                [decode_shard(home.blobs.stream(shard.blob)) for shard, _ in shards_of(home.blobs, one)],
            )
            for one in sources
        }


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("model.layers=3", "every checkpoint and update is of this model"),
        ("run.rounds=9", "distro-bootstrap extend"),
        ("swarm.faults=2", "a joiner relies on it"),
        ("whiten=false", "momenta were made with it"),
        ("data.path=x", "add-data"),
        ("data.code.weight=1", "It has: data."),
        ("data.data.weight=0", "Leave one above 0"),
        ("data.data=nan", "is not valid"),
        ("optimizer.learning_rate=1", "Did you mean optimizer.lr?"),
        ("lr", "has no value"),
        ("lr=0,1", "is not a number"),
        ("lr=2", "lr is not valid"),
        ("lr=nan", "lr is not valid"),
        ("lr=0.1 optimizer.lr=0.2", "given twice"),
        ("compression=50", "cannot go below 100"),
        ("compression=1e6", "no room"),
        ("round_seconds=60 patience_seconds=5", "patience_seconds must be"),
        ("warmup=5 schedule=decay", "at once"),
        ("evaluation.node=ann", "not an Ed25519 peer id"),
    ],
)
def test_set_refuses_with_the_reason(home, words, said):
    assert said in order(home, "set", *words.split()).refusal
    assert not (home / "orders").exists()


def test_set_takes_settings_as_people_write_them(home):
    order(
        home, "set", "LR= 1e-3", "Swarm.Batch-Tokens=4M", "round_seconds=2min", "compression=200x"
    ).succeeded()
    with open_home(home, writing=False) as opened:
        [chosen], whole = [one.settings for one in issued_orders(opened)], opened.manifest.payload_bytes
    assert (chosen.lr, chosen.batch_tokens, chosen.token_cap) == (1e-3, 4_000_000, 4_000_000)
    assert (chosen.round_seconds, chosen.patience_seconds, chosen.payload_bytes) == (120, 300, whole // 2)


def test_a_change_reaches_the_training_and_is_replayed(home, tmp_path):
    order(
        home, "set", "lr=0.01", "schedule=constant", "token_cap=32", "compression=200", "weight_decay=1"
    ).succeeded()
    result = join(home).succeeded()

    [applied], last = result.events("order"), result.events("round")[-1]
    assert (applied["number"], applied["kind"], last["rate"]) == (1, "set", 0.01)
    whole = result.events("joined")[0]["payload_bytes"]
    assert [(one["tokens"], one["bytes"]) for one in result.events("published")[-3:]] == [
        (32, whole // 2)
    ] * 3
    assert (verified(home)["state"], verified(home)["orders"]) == (last["state"], 1)


def test_weight_decay_alone_changes_the_weights(home, tmp_path):
    norms = []
    for name, decay in (("none", 0), ("most", 1)):
        order(
            copy := shutil.copytree(home, tmp_path / name), "set", f"weight_decay={decay}", "lr=0.05"
        ).succeeded()
        join(copy).succeeded()
        exported(copy, tmp_path / f"{name}-out")
        norms.append(load_file(tmp_path / f"{name}-out/model.safetensors")["lm_head.weight"].norm())
    assert norms[1] < 0.9 * norms[0]


def test_a_rollback_gives_that_rounds_weights_and_a_fresh_momentum(home, tmp_path):
    assert "Choose one of: 0, 4, 8." in order(home, "rollback", 5).refusal
    [fourth] = order(home, "export", tmp_path / "fourth", "--round", 4).succeeded().events("exported")
    order(home, "rollback", 4).succeeded()
    stale = shutil.copytree(home, tmp_path / "stale")
    (home / "momentum.safetensors").unlink()

    runs = [join(one).succeeded() for one in (home, stale)]

    for result in runs:
        [applied] = result.events("order")
        assert {one["round"]: one["state"] for one in result.events("round")}[applied["round"]] == fourth[
            "state"
        ]
    assert verified(home)["rollbacks"] == [
        {"round": runs[0].events("order")[0]["round"], "to": 4, "confirmed": True}
    ]
    assert (
        "Choose one of the rounds 0 to 24" in order(home, "export", tmp_path / "out", "--round", 25).refusal
    )


def test_a_run_of_the_first_release_refuses_the_new_orders(tmp_path):
    (tmp_path / "manifest.bin").write_bytes(SAMPLES["v1/Manifest"])
    (tmp_path / "run.key").write_bytes(KEY_FILE)
    for words in (("set", "lr=0.1"), ("rollback", 0), ("add-data", tmp_path, "--name", "more")):
        assert "founded by distro-swarm 0.1" in order(tmp_path, *words).refusal


def test_added_data_is_trained_on_and_has_its_own_held_out_loss(home, tmp_path):
    (tmp_path / "ones.txt").write_text("1" * 20_000)
    assert "already" in order(home, "add-data", tmp_path / "ones.txt", "--name", "Data").refusal
    assert "cannot name" in order(home, "add-data", tmp_path / "ones.txt", "--name", "../x").refusal
    order(home, "add-data", tmp_path / "ones.txt", "--name", "ones", "--weight", 9).succeeded()
    (tmp_path / "ones.txt").unlink()

    measured = [one["sources"] for one in join(home).succeeded().events("held_out") if one["sources"]]

    assert measured[-1]["ones"] < min(measured[0]["ones"] - 1, measured[-1]["data"])
    assert verified(home)["round"] == 24


def test_named_sources_give_a_held_out_loss_by_their_weights(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text(f"{name} is for {name * 5}. " * 999)
    home = found(tmp_path, 8, '[data.a]\npath = "a.txt"\nweight = 3\n[data.b]\npath = "b.txt"\n')
    join(home).succeeded()
    [result] = command("eval", "--home", home, "--json", "--device", "cpu").succeeded().events("evaluated")
    assert result["loss"] == pytest.approx(0.75 * result["sources"]["a"] + 0.25 * result["sources"]["b"])


def test_a_stream_is_prepared_a_part_at_a_time_and_starts_again_without_its_held_out_data(tmp_path):
    for file in range(3):
        rows = (json.dumps({"text": f"<{file}-{row:03}>" + "." * 92}) for row in range(30))
        (tmp_path / f"{file}.jsonl").write_text("\n".join(rows))
    home = found(tmp_path, data='[data]\npath = "*.jsonl"\nstream = true\npart_tokens = 2000\n')
    texts = []
    for number in range(6):
        source, shards = planned_sources(home)["data"]
        assert (len(source.parts), source.is_whole) == (min(number + 1, 3), number >= 4)
        texts.append(shards[-1].tobytes().decode())
        for _ in range(2):  # the second does nothing
            feeder.feed(str(home), "data", number)

    marks = [text[:7] for part in texts[:5] for text in part.split("\0")[:-1]]
    assert marks == [f"<{file}-{row:03}>" for file in range(3) for row in range(30)][2:]
    assert texts[5] == texts[0]
    join(home).succeeded()
    assert verified(home)["orders"] == 6


@pytest.mark.parametrize("case", ["allowed", "not allowed", "changed"])
def test_a_peer_opens_only_an_allowed_address_and_checks_what_it_gets(tmp_path, case):
    files = {
        f"/data/{at}.bin": np.random.default_rng(at).integers(256, size=3_000, dtype=np.uint16)
        for at in range(2)
    }
    files = {name: tokens.tobytes() for name, tokens in files.items()}
    with file_server(files) as (url, requests):
        home = found(
            tmp_path,
            4,
            f'[data]\nurl = "{url}/data/{{0..1}}.bin"\ntoken_type = "uint16"\npart_tokens = 9000\n',
        )
        with open_home(home) as opened:
            shards = [shard.blob for shard, _ in shards_of(opened.blobs, opened.manifest.sources[0])]
            for shard in shards[1:]:
                opened.blobs.delete(shard, sparing=())
        requests.clear()
        files |= {name: bytes(6_000) for name in files if case == "changed"}
        folder = f"{url}/data/" if case != "not allowed" else f"{url}/dat"
        notice = {"allowed": None, "not allowed": "source_not_allowed", "changed": "source_failed"}[case]
        result = join(
            home, "--allow-source", folder, rounds=4 if case == "allowed" else 0, seconds=0.5
        ).succeeded()

    assert bool(requests) == (case != "not allowed")
    assert result.notices.keys() & {"source_not_allowed", "source_failed"} == {notice} - {None}
    with open_home(home) as opened:
        assert (
            sum(map(opened.blobs.has, shards)) == (len(shards) if case == "allowed" else 1)
            and len(shards) > 4
        )
