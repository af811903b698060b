"""Whatever has happened to a home, its weights stay, and doing what the message says gets the run going."""

import os
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from random import Random

import pytest

from distro_swarm.store.home import Home
from tests.homes import command, exported, host, join, obeying_permissions, quick_run


def chunks(home):
    return {path.relative_to(home) for path in home.glob("blobs/*/*")}


def chunk_path(home, chunk):
    return home / "blobs" / chunk.hex()[:2] / chunk.hex()[2:]


def weight_chunks(home, round_):
    with closing(Home(home)) as opened:
        [weights] = [
            one.checkpoint.weights for one in opened.log.checkpoints() if one.checkpoint.round == round_
        ]
        return [chunk_path(home, chunk) for chunk in (*opened.blobs.index(weights).chunks, weights)]


def move_away(home, pattern):
    away = home.parent / "away"
    shutil.rmtree(away, ignore_errors=True)
    away.mkdir()
    for path in list(home.glob(pattern)):
        path.rename(away / path.name)


def halve(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.fixture(scope="session")
def newest(trained, tmp_path_factory):
    return exported(trained / "home", tmp_path_factory.mktemp("export"))


def test_a_run_goes_on_from_its_weights_after_its_log_is_moved_away(home, run_file, newest, tmp_path):
    before = chunks(home)
    halve(home / "log.db")
    assert "Move log.db* out" in host(home, run_file).refusal
    move_away(home, "log.db*")

    assert exported(home, tmp_path / "before") == newest
    assert "round 10" in host(home, run_file).succeeded().notices["log_lost"]
    assert chunks(home) == before
    assert [done["round"] for done in join(home).succeeded().events("round")] == [11]
    assert command("verify", "--home", home, "--json").succeeded().events("verified")[0]["start"] == 10


def test_a_lost_log_and_a_torn_checkpoint_fall_back_on_the_one_before(home, run_file):
    halve(weight_chunks(home, 10)[0])
    (home / "log.db").unlink()
    assert "round 8" in host(home, run_file).succeeded().notices["log_lost"]


def test_a_log_from_a_backup_does_not_undo_newer_weights(home, new_home, newest, tmp_path):
    shutil.copy(new_home / "log.db", home)
    host(home, until=lambda node: node.view().head.round == 10).succeeded()
    assert exported(home, tmp_path / "out") == newest


def test_weights_without_a_record_are_written_out_and_start_a_new_run(home, newest, tmp_path):
    """As in a home that only the first release has written."""
    move_away(home, "log.db*")
    shutil.rmtree(home / "checkpoints", ignore_errors=True)

    assert "[model] weights" in host(home).succeeded().notices["weights_rescued"]

    states = set()
    for path in (home / "rescued").iterdir():
        (text := tmp_path / "again.toml").write_text(
            quick_run(1).replace("[model]", f"[model]\nweights = '{path}'")
        )
        host(tmp_path / path.stem, text).succeeded()
        states.add(exported(tmp_path / path.stem, tmp_path / f"{path.stem}-out")[1])
    assert len(states) == 2 and newest[1] in states


def test_a_first_release_home_gains_its_checkpoint_records(home, run_file):
    shutil.rmtree(home / "checkpoints")
    assert not host(home, run_file).succeeded().notices
    (home / "log.db").unlink()
    assert "round 10" in host(home, run_file).succeeded().notices["log_lost"]


def test_a_home_without_manifest_or_log_is_not_built_over(home, trained, run_file, newest, tmp_path):
    for name in ("manifest.bin", "log.db"):
        (home / name).unlink()
    for result in (host(home, run_file), host(home), command("verify", "--home", home)):
        assert "manifest.bin is missing" in result.refusal and "Restore" in result.refusal
    shutil.copy(trained / "home" / "manifest.bin", home)
    host(home, run_file).succeeded()
    assert exported(home, tmp_path / "out") == newest


@pytest.mark.parametrize("content", [None, b""])
def test_a_host_serves_without_its_run_key_and_steers_once_that_is_restored(home, trained, run_file, content):
    (home / "run.key").unlink() if content is None else (home / "run.key").write_bytes(content)

    for said in (
        host(home, run_file).succeeded().notices["no_run_key"],
        command("end", "--home", home).refusal,
    ):
        assert "run.key" in said and "backup" in said and "move it away" not in said.lower()

    shutil.copy(trained / "home" / "run.key", home)
    command("end", "--home", home).succeeded()


def test_a_lost_identity_is_not_replaced_in_silence(home):
    (home / "identity.key").unlink()
    assert "restore" in host(home).succeeded().notices["new_identity"]
    assert not host(home).succeeded().notices


def test_a_changed_run_file_is_refused_with_or_without_the_log(home, run_file, tmp_path):
    (changed := tmp_path / "run.toml").write_text(run_file.read_text().replace("rounds = 9", "rounds = 8"))
    assert "was not built from" in host(home, changed).refusal
    (home / "log.db").unlink()
    assert "leave out the run file" in (refused := host(home, changed)).refusal
    assert "log_lost" in refused.notices
    host(home).succeeded()


@pytest.mark.parametrize("harm", [Path.unlink, halve])
def test_a_founder_rebuilds_its_first_weights_and_data(new_home, run_file, harm):
    before = {path: (new_home / path).read_bytes() for path in chunks(new_home)}
    for path in before:
        harm(new_home / path)

    assert "host RUN.toml" in host(new_home).succeeded().notices["lacking"]
    assert host(new_home, run_file).succeeded().notices.keys() == {"rebuilding"}
    assert {path: (new_home / path).read_bytes() for path in chunks(new_home)} == before


def test_a_founder_whose_data_has_changed_says_so_and_serves(tmp_path):
    shutil.copy(os.__file__, data := tmp_path / "data.txt")
    (text := tmp_path / "run.toml").write_text(re.sub("path = .*", f"path = '{data}'", quick_run(1)))
    host(home := tmp_path / "home", text).succeeded()
    shutil.rmtree(home / "blobs")
    data.write_text(data.read_text().upper())
    assert "have changed" in host(home, text).succeeded().notices["lacking"]
    data.unlink()
    assert "data.txt" in host(home, text).succeeded().notices["lacking"]


def test_a_checkpoint_that_the_log_does_not_give_is_set_aside_as_verify_says(home):
    with closing(sqlite3.connect(home / "log.db")) as log, log:
        body = log.execute("SELECT body FROM checkpoints WHERE round = 8").fetchone()[0]
        wrong = body.replace(
            *(bytes.fromhex("".join(weight_chunks(home, at)[-1].parts[-2:])) for at in (8, 10))
        )
        log.execute("UPDATE checkpoints SET body = ? WHERE round = 8", (wrong,))
    assert "Move log.db* and checkpoints/ out" in command("verify", "--home", home).refusal
    for pattern in ("log.db*", "checkpoints"):
        move_away(home, pattern)
    assert "weights_rescued" in host(home).succeeded().notices
    command("verify", "--home", home).succeeded()


def _replace_with_folder(path):
    path.unlink()
    path.mkdir()


def _replace_with_file(path):
    shutil.rmtree(path)
    path.write_text("mine")


FILE_HARMS = {
    "missing": Path.unlink,
    "empty": lambda path: path.write_bytes(b""),
    "truncated": halve,
    "garbage": lambda path: path.write_bytes(Random(0).randbytes(path.stat().st_size or 5000)),
    "folder": _replace_with_folder,
    "read-only": lambda path: path.chmod(0o400),
    "unreadable": lambda path: path.chmod(0),
}
FOLDER_HARMS = {
    "missing": shutil.rmtree,
    "file": _replace_with_file,
    "read-only": lambda path: path.chmod(0o500),
    "unreadable": lambda path: path.chmod(0),
}
FILES = ["identity.key", "run.key", "manifest.bin", "log.db", "log.db-wal", "log.db-shm", "lock", "pid"]
FILES += ["office.lock", "momentum.safetensors", "orders/*2.bin", "invitations/*", "checkpoints/*", "chunk"]
FOLDERS = ["orders", "invitations", "checkpoints", "chunks", "."]


def follow(message, home, backup):
    """Does what a message says, and fails if it says nothing that can be done."""
    cause, remedy = message.removeprefix("Error: ").splitlines()
    named = re.search(rf"{re.escape(str(home))}/[\w./-]*\w", cause)
    if "Move log.db* out" in remedy:
        move_away(home, "log.db*")
    elif "move it away" in remedy.lower():
        move_away(home, str(Path(named[0]).relative_to(home)))
    elif "Let this user read and write everything" in remedy:
        home.chmod(0o700)
        for folder, names, files in os.walk(home):
            for name in (*names, *files):
                Path(folder, name).chmod(0o700)
    else:
        assert "run.key" in cause and "from a backup" in remedy, message
        move_away(home, "run.key")
        shutil.copy(backup / "run.key", home)


@pytest.mark.parametrize(
    ("name", "harm"),
    [(name, harm) for name in FILES for harm in FILE_HARMS]
    + [(name, harm) for name in FOLDERS for harm in FOLDER_HARMS if name != "." or "read" in harm],
)
def test_every_harm_to_a_home_is_survived_or_has_a_remedy_that_works(home, trained, run_file, name, harm):
    latest = weight_chunks(home, 10)
    paths = {"chunk": latest[:1], "chunks": [latest[0].parent], ".": [home]}.get(name)
    for path in paths or sorted(home.glob(name))[:1] or [home / name]:
        if not path.exists():
            path.touch()
        (FILE_HARMS if name in FILES else FOLDER_HARMS)[harm](path)

    attempts = [
        lambda: command("invite", "cellar", "--home", home),
        lambda: command("extend", 1, "--home", home),
        lambda: host(home, run_file),
    ]
    if name == "momentum.safetensors":
        attempts = [lambda: join(home)]
    elif name.startswith("chunk"):
        attempts = [attempts[-1], lambda: join(home, rounds=10)]
    with obeying_permissions():
        for attempt in attempts:
            if (result := attempt()).status:
                follow(result.refusal, home, trained / "home")
                attempt().succeeded()

    assert all(path.exists() for path in latest) or name == "chunks"
    with closing(Home(home)) as opened:
        assert opened.log.last_round >= 10


def test_no_damaged_page_of_the_log_ends_in_a_traceback(home):
    original, refusals = (home / "log.db").read_bytes(), 0
    for start in range(0, len(original), 4096):
        move_away(home, "log.db*")
        (home / "log.db").write_bytes(original[:start] + bytes(4096) + original[start + 4096 :])
        if (result := host(home)).status:
            assert "Move log.db* out" in result.refusal
            refusals += 1
    assert refusals > 3


@pytest.mark.parametrize(
    "change",
    [
        "UPDATE checkpoints SET body = 7",
        "UPDATE seals SET weight = x'07'",
        "PRAGMA writable_schema = ON; UPDATE sqlite_schema SET name = CAST(x'ce' AS TEXT)",
    ],
)
def test_values_of_the_wrong_kind_count_as_damage(home, change):
    with closing(sqlite3.connect(home / "log.db")) as log:
        log.executescript(change)
    assert "Move log.db* out" in host(home).refusal


def test_a_second_node_is_told_of_the_first_whatever_the_pid_file_holds(home):
    with closing(Home(home)):
        (home / "pid").write_bytes(b"\xff\x1b")
        assert "Stop it" in host(home).refusal
    host(home).succeeded()
