import pytest

from distro_swarm.net.fetch.blobs import Downloads
from distro_swarm.net.fetch.requests import Fetcher
from distro_swarm.net.neighbours import Neighbours
from distro_swarm.protocol.codec import digest
from distro_swarm.protocol.errors import FormatError
from distro_swarm.protocol.limits import CHUNK_BYTES, PIECE_BYTES
from distro_swarm.protocol.messages import Data
from distro_swarm.sim.model import MemoryBlobs, put_weights

THING = Data(b"thing")
ID = digest(THING.body)


class Bench:
    def __init__(self, *peers):
        self.sent, self.got = [], []
        self.fetcher = Fetcher(Neighbours(self.sent.append), stall_seconds=1.0)
        for peer in peers:
            self.fetcher.link_up(peer)

    def want(self, *sources):
        self.fetcher.fetch(ID, 100, sources, "test", lambda data, _: self.got.append(data))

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
