import sqlite3
import threading
from contextlib import closing
from pathlib import Path

import pytest

from distro_swarm.ledger.chain import block_at, genesis
from distro_swarm.ledger.tree import Switch
from distro_swarm.protocol.errors import UserError
from distro_swarm.protocol.limits import CHUNK_BYTES, PIECE_BYTES
from distro_swarm.store.blobs import BlobMissing, BlobStore
from distro_swarm.store.files import replacing
from distro_swarm.store.home import Home
from distro_swarm.store.log import Log, stored_bytes
from distro_swarm.store.payloads import PayloadFiles
from tests.ledger.builders import A, B, Run


def append(log, run, start, blocks):
    for block in blocks:
        for update in block.updates:
            log.put_update(update, run.payloads[update.id])
    log.follow(Switch(start, [], blocks, "test"), held=())


@pytest.fixture
def run():
    return Run()


@pytest.fixture
def log(run, tmp_path):
    with closing(Log(tmp_path / "log.db", payloads=PayloadFiles(tmp_path / "payloads"))) as opened:
        opened.start(genesis(run.manifest))
        yield opened


def test_a_reorganised_log_reopens_at_its_new_head(run, log, tmp_path):
    old = run.grow(run.genesis, 3, A)
    new = run.grow(old[0], 2, A, B, payload=bytes(range(256)) * 300)
    append(log, run, run.genesis, old)
    append(log, run, old[0], new)
    log.sync()

    with closing(Log(tmp_path / "log.db", payloads=PayloadFiles(tmp_path / "payloads"))) as again:
        assert [block.rank for block in again.recent_chain(run.rules)] == [
            b.rank for b in (run.genesis, old[0], *new)
        ]
        assert set(again.pending()) == {*old[1].updates, *old[2].updates}
        assert again.payload(new[1].updates[0]).read() == bytes(range(256)) * 300


def test_a_failed_change_leaves_the_log_as_it_was(run, log):
    chain = run.grow(run.genesis, 2, A)
    append(log, run, run.genesis, chain)
    other = run.grow(run.genesis, 1, B)

    with pytest.raises(sqlite3.IntegrityError):
        append(log, run, run.genesis, other * 2)

    assert log.recent_chain(run.rules)[-1].id == chain[-1].id


def test_trimming_frees_space_and_spares_what_the_ledger_holds(run, log, tmp_path):
    chain = run.grow(run.genesis, 12, A, payload=bytes(100_000))
    append(log, run, run.genesis, chain)
    held = chain[7].updates[0]

    log.trim(chain[9].checkpoint(run.manifest.id, run.rules, bytes(32)), [held.id])
    assert not log.sweep()
    log.sync()

    kept = [held, *(block.updates[0] for block in chain[9:])]
    assert {path.name for path in (tmp_path / "payloads").iterdir()} == {update.id.hex() for update in kept}
    assert (log.updates, log.stored_bytes) == (4, 4 * stored_bytes(100_000))
    log.recover()
    assert (log.updates, log.stored_bytes) == (4, 4 * stored_bytes(100_000))
    assert [block.round for block in log.recent_chain(run.rules)] == [10, 11, 12]
    assert log.payload(held).read() == bytes(100_000)


def test_a_crash_before_a_payload_is_written_undoes_its_round(run, log, tmp_path):
    chain = run.grow(run.genesis, 4, A, B, payload=bytes(100_000))
    append(log, run, run.genesis, chain)
    log.sync()
    (tmp_path / "payloads" / chain[2].updates[0].id.hex()).unlink()
    (stray := tmp_path / "payloads" / ("0" * 64)).write_bytes(b"of an update whose record was lost")

    with closing(Log(tmp_path / "log.db", payloads=PayloadFiles(tmp_path / "payloads"))) as again:
        assert again.last_whole_round() == 2
        again.recover()

        assert again.recent_chain(run.rules)[-1].id == chain[1].id
        assert set(again.pending()) == {chain[2].updates[1], *chain[3].updates}
        assert again.piece(chain[0].updates[0].pieces[1]) == bytes(100_000 - PIECE_BYTES)
    assert not stray.exists()


def test_a_slow_disk_does_not_hold_up_the_log(run, log, monkeypatch):
    is_free = threading.Event()
    monkeypatch.setattr("os.fsync", lambda _: is_free.wait(30))
    chain = run.grow(run.genesis, 12, A, payload=bytes(100_000))
    append(log, run, run.genesis, chain)
    log.trim(chain[9].checkpoint(run.manifest.id, run.rules, bytes(32)), [])
    log.sweep()

    newest = log.payload(chain[-1].updates[0])
    assert newest.file is None and newest.read() == bytes(100_000)
    is_free.set()
    log.sync()
    assert newest.file.read_bytes() == bytes(100_000)


def test_a_jump_replaces_the_chain(run, log):
    append(log, run, run.genesis, run.grow(run.genesis, 2, A))
    theirs = run.grow(run.genesis, 7, B)
    start = block_at(theirs[4].checkpoint(run.manifest.id, run.rules, bytes(32)))

    append(log, run, start, theirs[5:])

    assert (log.root.round, log.last_round, log.round_of(run.genesis.id), log.pending()) == (5, 7, None, [])


def test_a_damaged_chunk_counts_as_missing(tmp_path):
    store = BlobStore(tmp_path)
    blob = store.put([b"a" * CHUNK_BYTES, b"b"])
    assert store.read(blob) == b"a" * CHUNK_BYTES + b"b"
    next(path for path in tmp_path.glob("*/*") if path.read_bytes() == b"b").write_bytes(b"c")

    with pytest.raises(BlobMissing):
        store.read(blob)
    assert not store.has(blob)


def test_one_read_finds_every_torn_chunk(tmp_path):
    store = BlobStore(tmp_path)
    blob = store.put(bytes([number]) * CHUNK_BYTES for number in range(8))
    torn = store.index(blob).chunks[1:7]
    for chunk in torn:
        Path(store._path(chunk)).write_bytes(b"")

    with pytest.raises(BlobMissing):
        store.read(blob)
    assert [chunk for chunk in store.index(blob).chunks if not store.has_chunk(chunk)] == torn


def test_no_chunk_name_is_interned(tmp_path, monkeypatch):
    store, interned = BlobStore(tmp_path), []
    monkeypatch.setattr("sys.intern", lambda name: interned.append(name) or name)

    blob = store.put(b"weights")
    assert store.has(blob) and store.read(blob) == b"weights"
    store.delete(blob, sparing=[])
    store.close()

    assert not interned and not list(store.all_chunks())


def test_deleting_a_blob_spares_shared_chunks(tmp_path):
    store = BlobStore(tmp_path)
    one, other = (store.put([b"a" * CHUNK_BYTES, tail]) for tail in (b"b", b"c"))
    store.put_chunk(b"left by a crash")

    store.delete(one, sparing=[other])
    store.sweep(sparing=[other])

    assert (store.has(one), store.has(other), len(list(store.all_chunks()))) == (False, True, 3)


def test_an_interrupted_write_keeps_the_old_file(tmp_path):
    (path := tmp_path / "file").write_bytes(b"old")
    with pytest.raises(OSError, match="full"), replacing(path) as file:
        file.write(b"new")
        raise OSError("full")
    assert [(one.name, one.read_bytes()) for one in tmp_path.iterdir()] == [("file", b"old")]


def test_keys_are_private_and_lasting(tmp_path):
    with closing(Home(tmp_path)) as home:
        key = home.identity().key
    with closing(Home(tmp_path)) as home:
        assert home.identity().key == key
        assert home.identity_path.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("name", ["identity.key", "manifest.bin", "log.db"])
def test_a_damaged_file_is_named_and_kept(run, tmp_path, name):
    with closing(Home(tmp_path)) as home:
        home.adopt(run.manifest)
    (tmp_path / name).write_bytes(b"damaged" * 100)

    with pytest.raises(UserError, match=name):
        Home(tmp_path).identity()
    assert (tmp_path / name).read_bytes() == b"damaged" * 100


def test_a_home_from_a_later_release_is_refused(tmp_path):
    with closing(sqlite3.connect(tmp_path / "log.db")) as log:
        log.execute("PRAGMA user_version = 99")
    with pytest.raises(UserError, match="Upgrade"):
        Home(tmp_path)
