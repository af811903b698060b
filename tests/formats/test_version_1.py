"""Stored samples of every format of version 1. They must stay readable: never edit them, add new ones."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from distro_swarm.ledger.chain import check_update
from distro_swarm.protocol.admission import Pass, Token
from distro_swarm.protocol.blob import BlobIndex
from distro_swarm.protocol.codec import pack
from distro_swarm.protocol.errors import FormatError, VersionError
from distro_swarm.protocol.identity import Signed
from distro_swarm.protocol.manifest import Manifest
from distro_swarm.protocol.messages import Contact, Listing, Message, Unknown, decode_hello, decode_message
from distro_swarm.protocol.records import Checkpoint, Seal, Update
from distro_swarm.protocol.standing import Order, Standing
from distro_swarm.protocol.status import Status
from distro_swarm.store.home import Home

FOLDER = Path(__file__).with_name("v1")
SAMPLES = {
    name: bytes.fromhex(text) for name, text in json.loads((FOLDER / "samples.json").read_text()).items()
}
RECORDS = {
    kind.__name__: kind
    for kind in (
        Manifest,
        Update,
        Seal,
        Checkpoint,
        BlobIndex,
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
    | {kind.__name__: decode_message for kind in Message.__args__ if kind.__name__ in SAMPLES}
    | {"Hello": decode_hello}
)


@pytest.mark.parametrize("name", sorted(SAMPLES.keys() - {"identity.key"}))
def test_a_sample_reads_and_writes_back(name):
    value = DECODERS[name](SAMPLES[name])

    assert type(value).__name__ == name and pack(value) == SAMPLES[name]
    assert not isinstance(value, Signed) or value.is_authentic


def test_a_home_opens_whole(tmp_path):
    (tmp_path / "manifest.bin").write_bytes(SAMPLES["Manifest"])
    (tmp_path / "identity.key").write_bytes(SAMPLES["identity.key"])
    with closing(sqlite3.connect(tmp_path / "log.db")) as log:
        log.executescript((FOLDER / "log.sql").read_text())

    with closing(Home(tmp_path)) as home:
        head = home.log.recent_chain(home.manifest.rules)[-1]
        check_update(head.updates[0], home.manifest)

        assert (head.round, home.log.payload(head.updates[0])) == (2, b"payload")
        assert [kept.checkpoint.seal for kept in home.log.checkpoints()] == [head.id]
        assert home.identity().key == home.manifest.author


def test_other_versions_are_named():
    with pytest.raises(VersionError, match="version '2'"):
        Update.decode(SAMPLES["Update"].replace(b"update/1", b"update/2"))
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
@given(st.sampled_from(sorted(DECODERS)), st.integers(0, 2_000), st.integers(0, 3), st.binary(max_size=4))
def test_a_changed_sample_is_refused_or_is_no_longer_signed(name, place, removed, inserted):
    sample = SAMPLES[name]
    changed = sample[: (at := place % len(sample))] + inserted + sample[at + removed :]
    try:
        value = DECODERS[name](changed)
    except FormatError:
        return
    assert pack(value) == changed or value == Unknown(len(changed))
    assert changed == sample or not (isinstance(value, Signed) and value.is_authentic)
