import json
import tomllib

import pytest

from distro_bootstrap.main import main
from distro_swarm.protocol.manifest import Rules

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


@pytest.mark.parametrize(("peers", "measured"), [(8, 17.3), (16, 26.6), (32, 42.7)])
def test_it_matches_the_exchanges_of_real_nodes_on_links_five_times_slower(capsys, peers, measured):
    plan = planned(capsys, *REPORT, "--peers", str(peers))

    assert 5 * plan["hub"]["exchange_seconds"] == pytest.approx(measured, rel=0.04)


def test_a_slow_hub_is_no_help_and_small_updates_need_none(capsys):
    slow = planned(capsys, *REPORT, "--hub-upload", "20Mbit")

    assert slow["hub"]["exchange_seconds"] > slow["gossip"]["exchange_seconds"]
    assert slow["settings"]["round_seconds"] == pytest.approx(slow["gossip"]["exchange_seconds"], abs=1)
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
