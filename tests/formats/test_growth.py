"""Added fields and messages, at the level of bytes. tests/compatibility/ runs them between nodes."""

from typing import Annotated

import msgpack
import pytest
from msgspec.structs import replace

from distro_swarm.ledger.chain import check_order
from distro_swarm.protocol import messages
from distro_swarm.protocol.codec import Struct, decode_strictly, digest, pack, release_of
from distro_swarm.protocol.errors import FormatError, VersionError
from distro_swarm.protocol.identity import Identity
from distro_swarm.protocol.manifest import Manifest, Rules
from distro_swarm.protocol.release import FIRST_RELEASE, THIS_RELEASE, Release
from distro_swarm.protocol.standing import Order

SOON, LATER = Release(90, 1), Release(90, 2)
HOST = Identity(b"1" * 32)
MANIFEST = HOST.sign(Manifest("run", bytes(32), Rules(9, 1.0, 1, 1.0, 5.0), {}, {}, 1, 1, bytes(32), (), ()))
ORDER = HOST.sign(Order(MANIFEST.id, 1, "pause"))


class GrownOrder(Order, frozen=True, tag="order/1"):
    note: Annotated[str, SOON] = ""
    delay: Annotated[int, LATER] = 0


class Batch(Struct, frozen=True, tag="batch"):
    pairs: tuple[tuple[int, GrownOrder], ...]


def grown(**fields):
    return HOST.sign(GrownOrder(MANIFEST.id, 1, "pause", **fields))


def test_an_old_record_keeps_its_bytes_id_and_signature():
    read = GrownOrder.decode(ORDER.encode())

    assert (read.note, read.id, read.is_authentic) == ("", ORDER.id, True)
    assert grown().encode() == ORDER.encode()


@pytest.mark.parametrize(
    ("fields", "tail", "release"),
    [({}, [], FIRST_RELEASE), ({"note": "a"}, ["a"], SOON), ({"delay": 2}, ["", 2], LATER)],
)
def test_a_record_is_written_as_the_oldest_release_can_read_it(fields, tail, release):
    data = (order := grown(**fields)).encode()
    batch = Batch(((0, order),))

    assert msgpack.unpackb(data)[13:] == tail
    assert GrownOrder.decode(data).id == digest(data) and GrownOrder.decode(data).is_authentic
    assert release_of(order) == release_of(batch) == release
    assert decode_strictly(pack(batch), Batch) == batch


@pytest.mark.parametrize("tail", [[""], ["", 0], ["a", 0], ["a", 1, 0]])
def test_a_default_written_out_gives_a_record_no_second_id(tail):
    with pytest.raises(FormatError):
        GrownOrder.decode(msgpack.packb(msgpack.unpackb(ORDER.encode()) + [None] * 5 + tail))


def test_an_added_field_is_signed():
    assert not replace(grown(), delay=1).is_authentic
    assert not grown(note="a").as_of(FIRST_RELEASE).is_authentic


def test_a_value_is_cut_back_to_a_release():
    assert GrownOrder(b"", 1, "end", note="a", delay=2).as_of(SOON) == GrownOrder(b"", 1, "end", note="a")


def test_a_manifest_has_one_encoding():
    plain = msgpack.unpackb(replace(MANIFEST, task={"b": {"d": 1, "c": 2}, "a": 0}).encode())
    assert Manifest.decode(msgpack.packb(plain)).task == {"a": 0, "b": {"c": 2, "d": 1}}

    unsorted = [*plain[:4], {"a": 0, "b": {"d": 1, "c": 2}}, *plain[5:]]
    for other in (unsorted, [*plain, [0, 1]], [*plain, [0, 0]]):
        with pytest.raises(FormatError, match="canonical"):
            Manifest.decode(msgpack.packb(other))


def test_a_run_of_a_later_release_names_it_whatever_else_has_changed():
    manifest = replace(MANIFEST, release=SOON)
    plain = msgpack.unpackb(manifest.encode())
    plain[3].append("a new rule")

    with pytest.raises(VersionError, match=f"needs distro-swarm 90.1 or later, and this is {THIS_RELEASE}"):
        Manifest.decode(msgpack.packb([*plain, {"a new": "field"}]))
    with pytest.raises(VersionError, match=r"needs distro-swarm 90\.1"):
        messages.decode_hello(pack(messages.Hello.of(manifest, None)))


@pytest.mark.parametrize(
    "data",
    [
        msgpack.packb(["later"]),
        msgpack.packb(["later", {"a": [[1.5]]}]),
        b"\x92\xa5later" + b"\x91" * 400_000,
    ],
    ids=["bare", "nested", "never-parsed"],
)
def test_a_message_of_an_unknown_kind_is_skipped(data):
    assert messages.decode_message(data) == messages.Unknown(len(data))


@pytest.mark.parametrize("value", [[], [7], "later", [["later"]], ["x" * 200], ["head", 1], ["hub", 1]])
def test_other_nonsense_is_still_refused(value):
    with pytest.raises(FormatError):
        messages.decode_message(msgpack.packb(value))


def test_a_deeply_nested_version_is_refused():
    with pytest.raises(FormatError):
        messages.decode_hello(b"\x92\xa5hello" + b"\x91" * 1_000 + b"\x00")
    with pytest.raises(FormatError):
        Order.decode(b"\x91" * 1_000 + b"\x00")


def test_a_run_refuses_a_record_that_its_release_cannot_read():
    check_order(grown(), MANIFEST)
    with pytest.raises(FormatError, match=r"a run of distro-swarm 0\.1 does not allow"):
        check_order(grown(note="a"), MANIFEST)

    later_run = replace(MANIFEST, release=SOON)
    check_order(HOST.sign(GrownOrder(later_run.id, 1, "pause", note="a")), later_run)
