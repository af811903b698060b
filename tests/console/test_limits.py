"""A volunteer's limits, and the credit table."""

import asyncio
import csv
import shutil
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from distro_swarm.console import shifts
from distro_swarm.console.credit_table import write_credits
from distro_swarm.core.config import Config
from distro_swarm.node.replay import CreditRow
from distro_swarm.node.resources.budget import Room, disk_room, fit
from distro_swarm.protocol.errors import UserError
from tests.ledger.builders import Run


def test_what_a_home_already_holds_counts_as_its_room(tmp_path, monkeypatch):
    (tmp_path / "held").write_bytes(bytes(300))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1_000))

    assert [disk_room(tmp_path, limit)[0] for limit in (None, 2_000, 1_200)] == [1_300, 1_300, 1_200]


def test_a_small_card_needs_enough_host_memory_beside_it():
    manifest = replace(Run().manifest, parameters=1_200_000_000)

    def on_a_card(card, host):
        return fit(manifest, Config(trains=True), Room(card, "", 10**12, "", is_gpu=True, host_memory=host))

    assert on_a_card(8 * 10**9, 16 * 10**9) and on_a_card(80 * 10**9, 4 * 10**9)
    with pytest.raises(UserError, match=r"of host memory, and this machine has 4\.00 GB"):
        on_a_card(8 * 10**9, 4 * 10**9)


def test_the_train_if_command_is_asked_again_but_not_at_once(tmp_path, monkeypatch):
    sunny = tmp_path / "sunny"
    schedule = shifts.Shifts(None, tmp_path / "pause", f"test -e '{sunny}'")
    assert "exited with 1" in asyncio.run(schedule.reason_to_pause())

    sunny.touch()
    assert "exited with 1" in asyncio.run(schedule.reason_to_pause())
    monkeypatch.setattr(shifts, "COMMAND_EVERY_SECONDS", 0)
    assert asyncio.run(schedule.reason_to_pause()) is None


def test_no_name_becomes_a_formula_in_the_credit_table(tmp_path):
    formulas = ["=1+1", "+1", "-1", "@SUM(A1)", " =1"]
    write_credits(
        tmp_path / "credit.csv", [CreditRow("", name, 1, 1, 1, 0, "") for name in [*formulas, "a=b"]]
    )

    rows = csv.DictReader((tmp_path / "credit.csv").read_text().splitlines())
    assert [row["invitation"] for row in rows] == [*(f"'{name}" for name in formulas), "a=b"]
