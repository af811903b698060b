"""Stored samples of every format. They must stay readable: never edit them, add new ones."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import NODEFAULT
from msgspec.structs import astuple, fields

from distro_swarm.ledger.chain import check_update
from distro_swarm.protocol.admission import Pass, Token
from distro_swarm.protocol.blob import BlobIndex
from distro_swarm.protocol.codec import Struct, pack, release_of
from distro_swarm.protocol.data import Catalog
from distro_swarm.protocol.errors import FormatError, VersionError
from distro_swarm.protocol.identity import Signed
from distro_swarm.protocol.manifest import Manifest
from distro_swarm.protocol.messages import (
    Contact,
    Data,
    Hello,
    Listing,
    Message,
    Missing,
    Unknown,
    decode_hello,
    decode_message,
)
from distro_swarm.protocol.records import Checkpoint, Seal, Update
from distro_swarm.protocol.release import FIRST_RELEASE, THIS_RELEASE, Release
from distro_swarm.protocol.standing import Order, Standing
from distro_swarm.protocol.status import Status
from distro_swarm.store.home import Home

FOLDER = Path(__file__).parent
SAMPLES = {
    f"{path.parent.name}/{name}": bytes.fromhex(text)
    for path in sorted(FOLDER.glob("v*/samples.json"))
    for name, text in json.loads(path.read_text()).items()
}
KEY_FILE = SAMPLES.pop("v1/identity.key")
RECORDS = {
    kind.__name__: kind
    for kind in (
        Manifest,
        Update,
        Seal,
        Checkpoint,
        BlobIndex,
        Catalog,
        Contact,
        Listing,
        Status,
        Token,
        Pass,
        Order,
        Standing,
    )
}
DECODERS = (
    {name: kind.decode for name, kind in RECORDS.items()}
    | {kind.__name__: decode_message for kind in Message.__args__ if kind is not Unknown}
    | {"Hello": decode_hello}
)


def decode_like(name, data):
    return DECODERS[name.partition("/")[2].split()[0]](data)


def structs_in(value):
    if isinstance(value, Struct):
        yield value
        value = astuple(value)
    for part in value if isinstance(value, tuple) else ():
        yield from structs_in(part)


def added_fields(kind):
    marks = {field.name: getattr(field.type, "__metadata__", [None])[-1] for field in fields(kind)}
    return {name: mark for name, mark in marks.items() if isinstance(mark, Release)}


def subclasses(kind):
    found = [one for one in kind.__subclasses__() if one.__module__.startswith("distro_swarm.")]
    return found + [below for one in found for below in subclasses(one)]


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_reads_and_writes_back(name):
    value = decode_like(name, SAMPLES[name])

    assert name.split()[0].endswith(f"/{type(value).__name__}") and pack(value) == SAMPLES[name]
    assert not isinstance(value, Signed) or value.is_authentic
    assert not name.startswith("v1/") or release_of(value) == FIRST_RELEASE


def test_every_format_and_every_added_field_has_a_sample():
    structs = [part for name, data in SAMPLES.items() for part in structs_in(decode_like(name, data))]
    used = {
        (type(one), field.name)
        for one in structs
        for field in fields(one)
        if getattr(one, field.name) != field.default
    }

    assert {type(one).__name__ for one in structs} >= DECODERS.keys()
    assert used >= {(kind, name) for kind in subclasses(Struct) for name in added_fields(kind)}


@pytest.mark.parametrize("kind", subclasses(Struct))
def test_added_fields_come_last_in_the_order_of_their_releases(kind):
    added = added_fields(kind)
    releases = [added.get(name, FIRST_RELEASE) for name in kind.__struct_fields__]

    assert releases == sorted(releases) and max(releases, default=FIRST_RELEASE) <= THIS_RELEASE
    assert all(field.default is not NODEFAULT for field in fields(kind) if field.name in added)
    assert not (added and kind in (Hello, Seal, Data, Missing))  # see docs/developing.md


def test_a_home_opens_whole(tmp_path):
    (tmp_path / "manifest.bin").write_bytes(SAMPLES["v1/Manifest"])
    (tmp_path / "identity.key").write_bytes(KEY_FILE)
    with closing(sqlite3.connect(tmp_path / "log.db")) as log:
        log.executescript((FOLDER / "v1" / "log.sql").read_text())

    with closing(Home(tmp_path)) as home:
        head = home.log.recent_chain(home.manifest.rules)[-1]
        check_update(head.updates[0], home.manifest)

        assert (head.round, home.log.payload(head.updates[0]).read()) == (2, b"payload")
        assert [kept.checkpoint.seal for kept in home.log.checkpoints()] == [head.id]
        assert home.identity().key == home.manifest.author


@pytest.mark.parametrize("version", [1, 2])
def test_a_home_with_long_payloads_opens_whole(version, tmp_path):
    """Version 1 has the same tables, and holds every piece in one of them."""
    payload = b"ab" * 32_768 + b"end"
    (tmp_path / "payloads").mkdir()
    with closing(sqlite3.connect(tmp_path / "log.db")) as log:
        log.executescript((FOLDER / "v2" / "log.sql").read_text() + f"PRAGMA user_version = {version};")
        for id_, body in log.execute("SELECT id, body FROM updates").fetchall():
            if version == 2:
                (tmp_path / "payloads" / id_.hex()).write_bytes(payload)
            else:
                rows = zip(
                    (id_, id_), (0, 1), Update.decode(body).pieces, (payload[:-3], b"end"), strict=True
                )
                log.executemany("INSERT INTO pieces VALUES (?, ?, ?, ?)", rows)
        log.commit()

    for writing in (False, True, False):
        with closing(Home(tmp_path, writing=writing)) as home:
            head = home.log.recent_chain(home.manifest.rules)[-1]
            assert (head.round, home.log.payload(head.updates[0]).read()) == (2, payload)
            assert not writing or home.log.piece(head.updates[0].pieces[1]) == b"end"
    assert [path.read_bytes() for path in (tmp_path / "payloads").iterdir()] == [payload] * 2


def test_other_versions_are_named():
    with pytest.raises(VersionError, match="version '2'"):
        Update.decode(SAMPLES["v1/Update"].replace(b"update/1", b"update/2"))
    with pytest.raises(VersionError, match="version 2"):
        decode_hello(msgpack.packb(["hello", 2, {"anything": "new"}]))


@pytest.mark.parametrize(
    "data",
    [
        b"\x92\xa4have\xdd\xff\xff\xff\xff",  # claims four billion ids
        b"\x92\xa4have\xdc\x00\x00",  # a longer spelling of an empty list
        b"\x93\xa4have\x90\x00",
        b"\x92\xa4have\x90\x00",
        b"\x91" * 5_000 + b"\x00",
        b"\x92\xa4have\xd4\x01\x00",
    ],
    ids=["huge", "not-canonical", "spare-field", "trailing", "deep", "extension"],
)
def test_decoding_is_strict(data):
    with pytest.raises(FormatError):
        decode_message(data)


@settings(max_examples=600, deadline=None, derandomize=True)
@given(st.sampled_from(sorted(SAMPLES)), st.integers(0, 2_000), st.integers(0, 3), st.binary(max_size=4))
def test_a_changed_sample_is_refused_or_is_no_longer_signed(name, place, removed, inserted):
    sample = SAMPLES[name]
    changed = sample[: (at := place % len(sample))] + inserted + sample[at + removed :]
    try:
        value = decode_like(name, changed)
    except FormatError:
        return
    assert pack(value) == changed or value == Unknown(len(changed))
    assert changed == sample or not (isinstance(value, Signed) and value.is_authentic)
