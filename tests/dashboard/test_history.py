"""The history file: its bounds, its stored format and its damage."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from msgspec.structs import astuple

from distro_swarm.dashboard.observer import history as store
from distro_swarm.dashboard.observer.history import History, RoundRecord
from distro_swarm.dashboard.stats import Event
from distro_swarm.node.watcher import open_history
from distro_swarm.protocol.identity import peer_id
from tests.dashboard.scene import keys

SAMPLES = Path(__file__).with_name("samples")
ANN, BOB = keys(2)


def test_a_long_run_stays_small_and_keeps_exact_means(tmp_path):
    history, rounds = History(path := tmp_path / "history.db"), 8_000
    with history.transaction():
        for number in range(1, rounds + 1):
            history.add_round(RoundRecord(number, bytes(32), number, 3, 60, 2.0))
            history.mark_credit(number, [(ANN, number), (BOB, 5)])
            if number % 10 == 0:
                history.add_held_out(number, 1.0, 1)
        history.add_events([Event(0, "joined", number, peer_id(ANN)) for number in range(5000)])

    whole = history.rounds(512)
    assert 256 <= len(whole.round) <= 512 and set(whole.tokens_per_second) == {30}
    starts = [0, *whole.round[:-1]]
    assert whole.loss == [(start + 1 + end) / 2 for start, end in zip(starts, whole.round, strict=True)]
    assert history.rounds(1000, after=rounds - 1000).round == list(range(rounds - 999, rounds + 1))
    credit, held_out = history.credit_of(ANN), history.held_out()
    assert credit.round == credit.value and 64 <= len(credit.round) <= store.MAX_CREDIT_MARKS
    assert (held_out.round[0], held_out.round[-1]) == (10, rounds) and len(
        held_out.round
    ) <= store.MAX_HELD_OUT
    assert len(history.events(10**6)) == store.MAX_EVENTS and history.events(1)[0].round == 4999
    history.close()
    assert path.stat().st_size < 1_000_000


@pytest.mark.parametrize(("version", "totals"), [(1, (0, 0, 0)), (2, (700, 900, 2))])
def test_each_version_is_still_read(tmp_path, version, totals):
    with closing(sqlite3.connect(path := tmp_path / "history.db")) as db:
        db.executescript((SAMPLES / f"history-{version}.sql").read_text())
    History(path).close()  # what it migrated must open again
    history = History(path)
    assert {record.key: astuple(record)[-3:] for record in history.peers()}[ANN] == totals
    history.save_peers({record.key: record for record in history.peers()})
    rounds = history.rounds(10)
    assert (rounds.round, rounds.loss, rounds.tokens_per_second) == ([1, 2, 3], [2, 2, 2], [None, 10, 10])
    assert (history.held_out().value, history.credit_of(ANN).value) == ([2.5], [10, 20, 30])
    assert {record.name: record.state for record in history.peers()}["bob"] == "left"
    assert [event.kind for event in history.events(5, peer_id(BOB))] == ["left", "joined"]
    assert history.fact("reorgs") == 0


@pytest.mark.parametrize("damaged_from", [0, 4096])
def test_a_damaged_file_is_set_aside(scene, damaged_from):
    scene.grow(3, [ANN])
    scene.poll()
    scene.stop()
    path = scene.folder / "history.db"
    path.write_bytes(path.read_bytes()[:damaged_from].ljust(path.stat().st_size, b"\xaa"))

    history, problem = open_history(path)

    assert "damaged" in problem and history.last_seal() is None and Path(f"{path}.damaged").exists()
    history.close()
    scene.start()
    assert scene.stats().history.round == [1, 2, 3]


def test_a_newer_release_s_file_is_left_alone(tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "history.db")) as db:
        db.execute("PRAGMA user_version = 3")
    copy = shutil.copy(path, tmp_path / "copy")
    history, problem = open_history(path)
    history.add_round(RoundRecord(1, bytes(32), 1.0, 1, 1, None))
    assert "version 3" in problem and path.read_bytes() == copy.read_bytes()
