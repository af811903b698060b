"""Renames and deletions: through a power cut, after a kill, and under Windows' rules for open files."""

import errno
import os
import shutil
import stat
from collections import Counter
from pathlib import Path

import pytest

from distro_swarm.protocol.errors import UserError
from distro_swarm.store import files
from distro_swarm.store.blobs import BlobStore
from distro_swarm.store.home import open_home
from distro_swarm.train.export.folders import new_file, new_folder
from tests.homes import command, obeying_permissions


@pytest.fixture
def synced(monkeypatch):
    """The files that were synced, and for a folder the names that it held at that moment."""
    seen = set()

    def fsync(descriptor):
        status = os.fstat(descriptor)
        names = [one.name for one in os.scandir(descriptor)] if stat.S_ISDIR(status.st_mode) else [None]
        seen.update((status.st_ino, name) for name in names)

    monkeypatch.setattr(os, "fsync", fsync)
    return lambda path: {(path.stat().st_ino, None), (path.parent.stat().st_ino, path.name)} <= seen


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot sync a folder")
def test_keys_orders_and_exports_are_on_the_disk_under_their_names(new_home, tmp_path, synced):
    with open_home(tmp_path / "fresh") as fresh:
        fresh.identity()
    command("pause", "--home", new_home).succeeded()
    (tmp_path / "out").mkdir()
    with new_folder(tmp_path / "out") as folder:
        (folder / "model").write_bytes(b"weights")

    for path in (fresh.identity_path, *new_home.glob("orders/*"), tmp_path / "out" / "model"):
        assert synced(path), path


@pytest.fixture
def held_open(monkeypatch):
    """By path: how many more times Windows would refuse to replace, rename or delete it."""
    refusals = Counter()

    def refusing(original):
        def attempt(*paths, **options):
            if path := next((one for one in map(Path, paths) if refusals[one] > 0), None):
                refusals[path] -= 1
                raise PermissionError(errno.EACCES, "used by another process", str(path))
            return original(*paths, **options)

        return attempt

    for name in ("replace", "rename", "unlink"):
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))
    monkeypatch.setattr(files, "IS_WINDOWS", True, raising=False)
    monkeypatch.setattr(files, "_RETRY_SECONDS", (0, 0, 0), raising=False)
    return refusals


def test_a_file_that_is_open_for_a_moment_is_still_replaced(tmp_path, held_open):
    (path := tmp_path / "file").write_bytes(b"old")
    held_open.update({path: 2, tmp_path / "out": 2})
    files.write_atomically(path, b"new")
    with new_folder(tmp_path / "out") as folder:
        (folder / "model").touch()
    assert path.read_bytes() == b"new" and (tmp_path / "out" / "model").exists()


def test_a_chunk_that_another_thread_stored_and_is_reading_counts_as_stored(tmp_path, held_open, monkeypatch):
    store = BlobStore(tmp_path)
    chunk = store.put_chunk(b"data")
    held_open[Path(store._path(chunk))] = 99
    answers = iter([None, b"data"])  # the other thread comes between the check and the rename
    monkeypatch.setattr(store, "chunk", lambda _: next(answers))

    assert store.put_chunk(b"data") == chunk
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [Path(store._path(chunk))]


def test_a_chunk_that_stays_open_is_deleted_by_a_later_sweep(tmp_path, held_open):
    store = BlobStore(tmp_path)
    blob = store.put(b"data")
    held_open[Path(store._path(blob))] = 99
    store.delete(blob, sparing=[])
    store.close()  # waits for its deleting
    assert list(store.all_chunks()) == [blob]
    held_open.clear()
    store.sweep(sparing=[])
    assert not list(store.all_chunks())


def test_an_open_manifest_does_not_stop_a_node_from_joining_again(home, held_open):
    held_open[home / "manifest.bin"] = 99
    with open_home(home) as opened:
        opened.adopt(opened.manifest)
    assert held_open[home / "manifest.bin"] == 99


@pytest.mark.parametrize("exists", [False, True])
def test_the_next_export_clears_away_what_a_killed_one_left(tmp_path, exists):
    (place := tmp_path / "place").mkdir()
    if exists:
        (place / "out").mkdir()
    with new_folder(place / "out") as folder:
        (folder / "model").write_bytes(b"half")
        left = shutil.copytree(place, tmp_path / "killed")

    with new_folder(left / "out") as folder:
        (folder / "model").write_bytes(b"whole")

    assert sorted(path.name for path in left.rglob("*")) == ["model", "out"]


def test_an_export_leaves_a_running_one_and_other_hidden_files_alone(tmp_path):
    (tmp_path / ".mine.partial").mkdir()
    with new_folder(tmp_path / "first") as first:
        (first / "model").touch()
        with new_file(tmp_path / "second") as second:
            second.write(b"picture")
    assert sorted(path.name for path in tmp_path.rglob("*")) == [".mine.partial", "first", "model", "second"]


@pytest.mark.parametrize("mode", [0, 0o500])
def test_an_export_to_a_forbidden_place_does_not_blame_the_space(tmp_path, mode):
    (tmp_path / "out").mkdir(mode)
    with (
        obeying_permissions(),
        pytest.raises(UserError, match=r"denied\. Choose"),
        new_folder(tmp_path / "out"),
    ):
        pass
