from random import Random

import numpy as np
import pytest

from distro_swarm.net.fetch.blobs import Downloads
from distro_swarm.net.fetch.requests import Fetcher
from distro_swarm.net.neighbours import Neighbour, Neighbours
from distro_swarm.protocol.codec import digest
from distro_swarm.protocol.errors import FormatError
from distro_swarm.protocol.limits import CHUNK_BYTES, PIECE_BYTES
from distro_swarm.protocol.messages import Data
from distro_swarm.protocol.packing import pack_chunk, unpack_chunk, zstd
from distro_swarm.sim.model import MemoryBlobs, put_weights

THING = Data(b"thing")
ID = digest(THING.body)


class Bench:
    def __init__(self, *peers):
        self.sent, self.got = [], []
        neighbours = Neighbours(self.sent.append)
        self.fetcher = Fetcher(neighbours, stall_seconds=1.0)
        for peer in peers:
            neighbours.by_key[peer] = Neighbour(True, 0, 0, serves=peer.startswith(b"server"))
            self.fetcher.link_up(peer)

    def want(self, *sources):
        self.fetcher.fetch(ID, 100, sources, "test", lambda _, data, now: self.got.append(data))

    def asked(self, now):
        self.fetcher.tick(now)
        self.fetcher.flush(now)
        asked = [(send.peer, id_) for send in self.sent for id_ in send.item.ids]
        self.sent.clear()
        return asked


def test_a_second_source_is_asked_only_when_the_first_stalls():
    bench = Bench(b"a", b"b")
    bench.want(b"a", b"b")

    assert [bench.asked(now) for now in (0.0, 0.9, 1.1, 9.0)] == [[(b"a", ID)], [], [(b"b", ID)], []]
    for peer in (b"b", b"a"):
        bench.fetcher.on_data(peer, THING, 9.0)
    assert bench.got == [THING]


def test_a_request_moves_on_and_ends_with_its_sources():
    bench = Bench(b"a", b"b")
    bench.want(b"a", b"b")
    bench.asked(0.0)

    bench.fetcher.on_missing(b"a", ID, 0.1)
    assert bench.asked(0.1) == [(b"b", ID)]
    bench.fetcher.link_down(b"b")
    assert not bench.fetcher.is_fetching(ID)


def test_corrupt_data_is_the_senders_fault():
    bench = Bench(b"a")
    bench.want(b"a")
    bench.asked(0.0)
    with pytest.raises(FormatError):
        bench.fetcher.on_data(b"a", Data(b"thinG"), 0.1)
    assert bench.got == []


def test_a_blob_comes_once_from_all_who_have_it():
    source, target, bench = MemoryBlobs(), MemoryBlobs(), Bench(b"empty", b"a", b"b")
    blob = put_weights(source, bytes(32), 20 * CHUNK_BYTES)
    target.put_chunk(source.chunk(source.index(blob).chunks[0]))
    downloads, done, served = Downloads(target, bench.fetcher, 10.0), [], []
    downloads.start(blob, done.append, 0.0, limit=20 * CHUNK_BYTES)

    for step in range(40):
        for peer, id_ in bench.asked(now := step / 10):
            if peer == b"empty":
                bench.fetcher.on_missing(peer, id_, now)
            else:
                served.append(peer)
                bench.fetcher.on_data(peer, Data(source.chunk(id_)), now)

    assert len(done) == 1 and target.read(blob) == source.read(blob)
    assert len(served) == 20, "the index, and all but the chunk already held"
    assert min(served.count(b"a"), served.count(b"b")) >= 8


@pytest.mark.parametrize(
    ("server", "trainers_share"), [("works", 0), ("lacks it", 1), ("is mute", 1), ("is slow", 0.8)]
)
def test_a_trainer_is_asked_for_a_blob_only_if_no_server_can_send_it(server, trainers_share):
    source, target, bench = MemoryBlobs(), MemoryBlobs(), Bench(b"trainer", b"server")
    blob = put_weights(source, bytes(32), 40 * CHUNK_BYTES)
    downloads, done, served, slow = Downloads(target, bench.fetcher, 10.0), [], [], []
    downloads.start(blob, done.append, 0.0, limit=40 * CHUNK_BYTES)

    for step in range(600):
        due = bench.asked(now := step / 10)
        if server == "is slow":  # 100 kB a second
            slow += [one for one in due if one[0] == b"server"]
            due = [one for one in due if one not in slow] + [slow.pop(0) for _ in slow[: step % 26 == 25]]
        for peer, id_ in due:
            if peer == b"server" and server == "lacks it":
                bench.fetcher.on_missing(peer, id_, now)
            elif peer == b"trainer" or server != "is mute":
                served.append(peer)
                bench.fetcher.on_data(peer, Data(source.chunk(id_)), now)

    assert done and served.count(b"trainer") / len(served) == pytest.approx(trainers_share, abs=0.1)


@pytest.mark.parametrize("size", [0, 1, 6, 4_099, CHUNK_BYTES])
def test_a_chunk_is_packed_without_loss(size):
    chunk = Random(size).randbytes(size)
    assert unpack_chunk(pack_chunk(chunk)) == chunk


def test_weights_are_packed_into_fewer_bytes():
    weights = np.random.default_rng(0).normal(0, 0.02, CHUNK_BYTES // 4).astype(np.float32)
    widened = weights.view(np.uint32) & 0xFFFF0000  # as a fine-tune's first weights are, from bf16

    assert len(pack_chunk(weights.tobytes())) < 0.85 * CHUNK_BYTES
    assert len(pack_chunk(widened.tobytes())) < 0.35 * CHUNK_BYTES


@pytest.mark.parametrize(
    "packed",
    [b"", b"not zstd", pack_chunk(b"chunk")[:-1], pack_chunk(b"chunk") * 2, zstd.compress(bytes(10**8))],
    ids=["empty", "other bytes", "cut short", "two frames", "huge"],
)
def test_a_packed_chunk_is_not_trusted(packed):
    with pytest.raises(FormatError):
        unpack_chunk(packed)


def test_a_source_that_trickles_is_waited_for_but_not_for_ever():
    bench, second_asked = Bench(b"a", b"b"), []
    bench.want(b"a", b"b")
    bench.asked(0.0)

    for now in (step / 2 for step in range(1, 20)):
        bench.fetcher.is_slowly_receiving(b"a", now)
        second_asked += [now] * len(bench.asked(now))

    assert second_asked == [6.5]


def test_where_pieces_are_slow_a_quiet_source_gets_longer():
    bench = Bench(b"a", b"b")
    for number in range(20):
        piece = bytes([number]) * PIECE_BYTES
        bench.fetcher.fetch(digest(piece), PIECE_BYTES, [b"a"], "test", lambda *_: None)
        bench.asked(number)
        bench.fetcher.on_data(b"a", Data(piece), number + 0.9)
    bench.want(b"a", b"b")

    assert [bench.asked(now) for now in (20, 22, 24)] == [[(b"a", ID)], [], [(b"b", ID)]]
