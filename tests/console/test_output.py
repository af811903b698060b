import io
import json

import pynvml
import pytest
from msgspec.structs import replace
from rich.console import Console

from distro_swarm.console import checkup
from distro_swarm.console.demo import DemoResult
from distro_swarm.console.live import LiveView
from distro_swarm.console.output import JsonLines, PlainLines
from distro_swarm.console.traffic import TrafficTally
from distro_swarm.core.config import Config
from distro_swarm.node.resources.budget import Room, fit
from distro_swarm.node.resources.hardware import energy_meter
from distro_swarm.protocol import reports
from distro_swarm.protocol.errors import UserError
from distro_swarm.train.compute.cards import Card, nvidia_kind
from tests.ledger.builders import Run

NASTY = "[bold]\x1b]0;title\x07\u202e<b>"
STORY = [
    reports.Joined("ab" * 32, NASTY, 9, 1000, 100),
    reports.Progress(NASTY, 1, 2),
    reports.Notice("test", NASTY),
    reports.Published("cd", 8, 10, 100),
    reports.Landed("cd", 8),
    reports.Energy(7.2e6),
    reports.RoundDone(9, "ef", "01", 2.5, ["someone"], 10, 1, 1500, 500, 9),
]


def check_story(text):
    assert "\x1b]" not in text and "\x07" not in text and "\u202e" not in text
    for phrase in (
        "[bold]\\x1b]0;title",
        "ast update was included in round 8",
        "2.5000",
        "pdates 20× smaller than gradients",
        "ent 1.5 kB, received 500 B, in all 2.0× less than dense bf16 over 1 round",
        "2.000 kWh",
    ):
        assert phrase in text


def test_plain_lines_tell_the_story_and_keep_text_as_text(capsys):
    output = PlainLines(trains=True)
    for report in STORY:
        output.report(report)
    check_story(capsys.readouterr().out)


def test_the_live_view_does_too():
    screen = io.StringIO()
    output = LiveView(True, Console(file=screen, force_terminal=True, width=200))
    for report in STORY:
        output.report(report)
    output.close()
    check_story(screen.getvalue())


def test_the_all_in_ratio_counts_each_round_since_this_start_began_to_train():
    tally, joined, published = TrafficTally(), STORY[0], STORY[3]

    def after(*rounds, sent=100):
        for number in rounds:
            tally.note(done := replace(STORY[-1], round=number, sent=sent, received=100))
        return tally.describe(done)[-1]

    tally.note(joined)
    assert "in all" not in after(1, 2, 3), "a bootstrap, or a peer that is catching up"
    tally.note(published)
    redone_and_skipped = after(4, 5, 5, 4, 5, 900)
    assert redone_and_skipped.endswith("in all 60× less than dense bf16 over 3 rounds")
    tally.note(joined)
    tally.note(published)
    assert "in all 2.0× more" in after(901, sent=7900), "the counters start again after a pause"


def test_the_demo_sums_up_both_ratios():
    result = DemoResult(5.0, 2.0, 1000, 857_000, 10_000, 30_000, 1_680_000, [], True, "")
    updates, everything, _ = result.describe_traffic().splitlines()
    assert updates.endswith("1 kB instead of 857 kB of gradients: 857× smaller")
    assert everything.endswith("10 kB sent and 30 kB received by peers, instead of 1.68 MB: 42× less")


def test_json_lines_read_back(capsys):
    for report in STORY:
        JsonLines().report(report)
    lines = capsys.readouterr().out.splitlines()

    assert [reports.decode_report(line.encode()) for line in lines] == STORY
    assert json.loads(lines[-1]).keys() >= {
        "event",
        "round",
        "seal",
        "state",
        "loss",
        "contributors",
        "sent",
        "received",
    }


def test_budgets_fit_the_room_or_say_why_not():
    manifest = replace(Run().manifest, parameters=10**8, shard_bytes=10**11)
    room = Room(8 * 10**9, "this machine has", 4 * 10**9, "--max-disk allows")

    needs, config = fit(manifest, Config(trains=True), room)

    assert 6 * 4e8 + config.log_limit + config.shard_bytes + config.leases * 4e8 < room.disk
    assert needs.download < 10**9, "a trainer does not fetch the corpus first"
    with pytest.raises(UserError, match="of memory, and this machine has 1"):
        fit(manifest, Config(trains=True), Room(10**9, "this machine has", 10**12, ""))
    with pytest.raises(UserError, match="of disk, and --max-disk allows 4"):
        fit(manifest, Config(trains=False), room)


def test_energy_counts_from_the_start_where_nvml_reports_it(monkeypatch):
    readings = iter([5_000, 12_000])
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", {"GPU-1234": "card"}.__getitem__)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetTotalEnergyConsumption", lambda _: next(readings))
    assert energy_meter("1234")() == 7.0

    monkeypatch.undo()
    assert energy_meter("no such card")() is None


def test_the_doctor_spots_a_card_that_torch_cannot_use(monkeypatch, tmp_path):
    monkeypatch.setattr(checkup, "first_card", lambda: Card("NVIDIA GeForce RTX 3060", nvidia_kind((8, 6))))
    monkeypatch.setattr(checkup, "pick_device", lambda _: checkup.torch.device("cpu"))

    finding = next(checkup.examine([], "auto", tmp_path))

    assert finding.verdict == "failed" and "RTX 3060" in finding.message and finding.remedy
