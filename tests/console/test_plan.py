import json
import tomllib
from statistics import fmean

import pytest

from distro_bootstrap.main import main
from distro_swarm.core.config import Config
from distro_swarm.node.resources.planning import ACKNOWLEDGED_SHARE
from distro_swarm.protocol.manifest import Rules
from distro_swarm.sim.machine import Hardware
from distro_swarm.sim.model import MemoryBlobs
from distro_swarm.sim.world import World
from distro_swarm.train.prepare import build_manifest
from distro_swarm.train.runfile import load_run_file
from tests.train.small_models import save_model

REPORT = ["plan", "--preset", "Llama-1.2B", "--peers", "32"]


def planned(capsys, *arguments):
    assert main([*arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_the_reports_case(capsys):
    plan = planned(capsys, *REPORT)

    assert plan["update_bytes"] == pytest.approx(2.8e6, 0.01)
    assert 6.94 < plan["hub"]["exchange_seconds"] < 1.25 * 6.94 < 69.4 < plan["gossip"]["exchange_seconds"]
    assert plan["gossip"]["most_peers"] < 32 < plan["hub"]["most_peers"]
    assert plan["hub"]["monthly_received"] == pytest.approx(plan["hub"]["received"] * 30 * 24 * 60)
    assert plan["memory"]["offloaded"]["gpu"] < 8e9


@pytest.mark.parametrize(
    ("flags", "best"),
    [
        ("--preset llama-1.2b --card-memory 8GB", ("whole", "offloaded", "compute")),
        ("--preset llama-3b --card-memory 8GB --stages 4", ("streamed", "streamed", "compute")),
        ("--preset llama-7b --card-memory 8GB --ram 64GB", ("streamed", "streamed", "copies")),
        ("--preset llama-7b --card-memory 8GB --ram 16GB", ("streamed", "streamed", "disk")),
        (
            "--preset llama-7b --card-memory 8GB --ram 16GB --stages 8 --upload 1Gbit",
            ("stage", "split", "compute"),
        ),
    ],
)
def test_it_names_the_way_that_suits_a_card_and_a_link(capsys, flags, best):
    first, *others = planned(capsys, "plan", *flags.split())["ways_to_train"]

    assert (first["way"], first["mode"], first["limit"]) == best
    assert all(one["limit"] == "upload" for one in others if one["way"] == "stage")


def test_with_round_payloads_a_larger_swarm_downloads_little_more(capsys):
    few, many = (planned(capsys, *REPORT[:-1], peers, "--round-payloads", "8") for peers in ("8", "256"))

    assert many["update_bytes"] == few["update_bytes"] // 32
    assert many["hub"]["received"] < 1.25 * few["hub"]["received"]
    assert few["hub"]["most_peers"] > 1_000


@pytest.mark.parametrize(
    ("way", "peers", "up", "down"),
    [("hub", 4, 1e5, 3e5), ("hub", 6, 4e5, 2e5), ("gossip", 4, 1e5, 1e6)],
    ids=["both links as slow", "a slow downlink", "no hub"],
)
def test_it_predicts_simulated_swarms_to_which_it_was_not_fitted(capsys, way, peers, up, down):
    links = ["--upload", f"{8 * up / 1e6}Mbit", "--download", f"{8 * down / 1e6}Mbit"]
    no_hub = ["--hub-upload", "64kbit"] * (way == "gossip")
    size = ["--parameters", "100M", "--peers", str(peers), "--round-seconds", "1"]
    plan = planned(capsys, "plan", *size, *links, *no_hub)
    rules = Rules(rounds=7, token_cap=8, min_peers=peers, overlap=False, **plan["settings"])
    world, home = World(1, rules, payload_bytes=plan["update_bytes"]), Hardware(upload=up, download=down)
    world.add(home if no_hub else Hardware(upload=1e8), trains=False, config=Config(False, hub=not no_hub))
    trainers = [world.add(home) for _ in range(peers)]

    def totals_at(round_):
        world.run(lambda: world.round >= round_)
        ports = [world.network.ports[one] for one in trainers]
        return world.clock.now, fmean(one.sent for one in ports), fmean(one.received for one in ports)

    seconds, *traffic = ((end - start) / 4 for start, end in zip(totals_at(2), totals_at(6), strict=True))

    assert plan[way]["exchange_seconds"] == pytest.approx(seconds - home.batch_seconds, rel=0.2)
    sent = plan[way]["sent"] - ACKNOWLEDGED_SHARE * plan[way]["received"]  # the simulator has no TCP
    assert [sent, plan[way]["received"]] == pytest.approx(traffic, rel=0.15)
    assert len(world.finish()) == peers * rules.rounds, "with its settings, every update lands"


def test_the_most_peers_are_those_whose_exchange_fits_in_a_round(capsys):
    def exchange_seconds(way, peers):
        return planned(capsys, *REPORT, "--peers", str(peers))[way]["exchange_seconds"]

    plan = planned(capsys, *REPORT)
    for way in ("hub", "gossip"):
        most = plan[way]["most_peers"]
        assert exchange_seconds(way, most) <= plan["compute_seconds"] < exchange_seconds(way, most + 1)


def test_a_slow_hub_is_no_help_and_small_updates_need_none(capsys):
    slow = planned(capsys, *REPORT, "--hub-upload", "20Mbit")

    assert slow["hub"]["exchange_seconds"] > slow["gossip"]["exchange_seconds"]
    assert slow["settings"]["round_seconds"] >= slow["gossip"]["exchange_seconds"] and not slow["needs_hub"]
    assert planned(capsys, "plan", "--preset", "tiny")["hub"] is None


@pytest.mark.parametrize("extra", [[], ["--peers", "4096", "--upload", "64kbit", "--download", "64kbit"]])
def test_its_recommendation_is_a_valid_run_file_section(capsys, extra):
    assert main([*REPORT, *extra]) == 0
    text = capsys.readouterr().out

    assert Rules(rounds=1, token_cap=1, **tomllib.loads(text[text.index("[swarm]") :])["swarm"])
    assert ("network would limit" in text) == bool(extra)


def test_numbers_may_be_written_as_people_say_them(capsys):
    plan = planned(capsys, "plan", "--parameters", "7B", "--compression", "1,000x", "--round-seconds", "2m")

    assert (plan["parameters"], plan["update_bytes"], plan["compute_seconds"]) == (7e9, 14e6, 120)
    assert main([*REPORT, "--round-seconds", "1h"]) == 0
    assert " 3,600 s of compute" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "said", "compression"),
    [
        (["--model", "any"], "10,000× compression, the default for fine-tuning", 10_000),
        (["--parameters", "1B"], "857× compression, the default for training from random", 857),
        (["--model", "any", "--compression", "500"], "500× compression (", 500),
    ],
)
def test_it_names_the_compression_that_it_assumes(capsys, monkeypatch, flags, said, compression):
    monkeypatch.setattr("distro_bootstrap.plan._parameters", lambda _: 10**9)
    assert main(["plan", *flags]) == 0
    text = capsys.readouterr().out

    assert said in text
    assert tomllib.loads(text[text.index("[optimizer]") :])["optimizer"] == {"compression": compression}
    assert planned(capsys, "plan", *flags)["compression"] == compression


@pytest.mark.parametrize("monthly", ["1TB", "5TB", "100TB"])
@pytest.mark.parametrize("batch", [[], ["--batch-tokens", "4M"]])
@pytest.mark.parametrize(("parameters", "peers"), [("1.2B", 32), ("7B", 100), ("1.2B", 1000)])
def test_what_it_recommends_is_possible_by_its_own_account(capsys, parameters, peers, batch, monthly):
    swarm = ["plan", "--parameters", parameters, "--peers", str(peers)]
    plan = planned(capsys, *swarm, *batch, "--monthly-traffic", monthly)
    settings = {key: plan["settings"].get(key) for key in ("round_seconds", "batch_tokens")}
    settings["compression"] = round(plan["recommended_compression"])
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in settings.items() if value]

    followed = planned(capsys, *swarm, *flags)["hub"]

    assert (
        followed["most_peers"] >= peers and followed["exchange_seconds"] <= 0.801 * followed["round_seconds"]
    )
    assert followed["monthly_sent"] + followed["monthly_received"] <= 1.001e12 * float(monthly[:-2])
    assert followed == pytest.approx(plan["recommended"], rel=0.01)


def test_it_recommends_nothing_where_nothing_would_work(capsys):
    assert main([*REPORT, "--peers", "4096", "--monthly-traffic", "1MB"]) == 0
    assert "[swarm]" not in (text := capsys.readouterr().out) and "Plan for fewer" in text


def test_a_run_file_gives_the_speed_the_time_and_the_disk(capsys, tmp_path):
    (path := tmp_path / "run.toml").write_text(
        '[run]\nrounds = 25_000\n[model]\npreset = "llama-1.2b"\n[swarm]\nbatch_tokens = 4_000_000\n'
    )
    few, many = (planned(capsys, "plan", str(path), "--peers", peers) for peers in ("16", "32"))

    assert few["hub"]["step_tokens"] == many["hub"]["step_tokens"] == 4_000_000
    assert many["hub"]["tokens_per_second"] == pytest.approx(32 * 8_000, rel=0.01)
    assert few["hub"]["seconds_to_finish"] == pytest.approx(25_000 * 4e6 / (16 * 8_000), rel=0.01)
    assert many["joiner_log_bytes"] == pytest.approx(many["checkpoint_bytes"] / 2, rel=0.01)
    assert 6 * many["checkpoint_bytes"] < many["disk"]["peer_least"] < many["disk"]["peer"] < 50e9


def test_receipts_count_as_traffic_that_round_payloads_does_not_limit(capsys, tmp_path):
    def received(receipts):
        (path := tmp_path / "run.toml").write_text(
            '[model]\npreset = "llama-1.2b"\n[swarm]\nadmission = "invite"\nround_payloads = 8\n'
            f"token_cap = 204_800\nreceipts = {receipts}\n"
        )
        return planned(capsys, "plan", str(path), "--peers", "1001")["hub"]["received"]

    others, samples = 1_000, 204_800 // 2_048
    assert received("true") - received("false") == pytest.approx(1.06 * others * samples * 64, rel=0.01)


def test_it_counts_what_a_run_file_trains_as_the_run_will(capsys, tmp_path):
    save_model(tmp_path, "llama", hidden_size=256)
    (tmp_path / "text.txt").write_text("Some words to train on. " * 400)
    (path := tmp_path / "run.toml").write_text(
        '[model]\nname = "base"\nlora_rank = 4\n[data]\npath = "text.txt"\n'
    )
    capsys.readouterr()

    plan, manifest = planned(capsys, "plan", str(path)), build_manifest(load_run_file(path), MemoryBlobs())

    assert (plan["parameters"], plan["update_bytes"]) == (manifest.parameters, manifest.payload_bytes)
