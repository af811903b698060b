import tracemalloc
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

from distro_swarm.ledger.deal import Dealer
from distro_swarm.protocol.data import Catalog, DataSource, Deal, Part, Shard
from distro_swarm.protocol.errors import FormatError, VersionError
from distro_swarm.protocol.urls import is_allowed
from distro_swarm.store.blobs import BlobMissing
from distro_swarm.train.data.dealt import DealtSampler, Place
from distro_swarm.train.data.sampling import Corpus, Draw, Sampler
from distro_swarm.train.data.shards import decode_shard, encode_shard, write_shards
from distro_swarm.train.data.sources import Source, no_progress
from distro_swarm.train.data.tokenizer import Tokenizer
from distro_swarm.train.spec import Extent
from distro_swarm.train.tasks.language import TokenShard, text_encoder


@settings(deadline=None, max_examples=60)
@given(st.lists(st.integers(1, 300), min_size=1, max_size=40))
def test_each_token_is_either_trained_on_or_held_out(lengths):
    records = np.split(np.arange(sum(lengths), dtype=np.uint16), np.cumsum(lengths)[:-1])
    sharded = write_shards(enumerate(records), lambda data: data, 100, hold_out=True)
    shards = [decode_shard([shard]) for shard in sharded.shards]
    held = [] if sharded.held_out is None else sharded.held_out.tolist()
    assert sorted(np.concatenate(shards).tolist() + held) == list(range(sum(lengths)))
    assert (sum(map(len, shards)), len(shards)) == (sharded.extent.items, sharded.extent.shards)
    assert all(len(shard) == 100 for shard in shards[:-1])
    assert held or sum(lengths) < 10


def test_preparing_more_text_takes_no_more_memory(tmp_path):
    def peak(megabytes):
        (tmp_path / "a.txt").write_text("some words\n" * (megabytes * 100_000))
        tracemalloc.start()
        try:
            encoder = text_encoder(Tokenizer(), 256, 64)
            encoder.write(Source((tmp_path / "a.txt",)), lambda data: b"", no_progress, hold_out=True)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(50) < 1.2 * peak(5)


@pytest.mark.parametrize(
    ("data", "error"),
    [
        (b"nonsense", FormatError),
        (bytes(9 << 20), FormatError),
        (encode_shard(np.ones(3, np.float32)), FormatError),
        (encode_shard(np.ones(0, np.uint8)), FormatError),
        (encode_shard(np.full(9, 256, np.uint16)), FormatError),
        (encode_shard(np.ones((3, 3), np.uint8)), FormatError),
        (safetensors.numpy.save({"version": np.array([2], np.uint8)}), VersionError),
    ],
    ids=["nonsense", "huge", "floats", "empty", "outside the vocabulary", "not flat", "newer"],
)
def test_a_bad_shard_is_refused(data, error):
    with pytest.raises(error):
        TokenShard(decode_shard([data]), 256, 4)


class Swarm:
    """Shard n holds only the token n. Records what is asked for, and in which slot."""

    def __init__(self, shards, lost=()):
        self.names = [number.to_bytes(32) for number in range(shards)]
        self.lost = {self.names[number] for number in lost}
        self.slot, self.prefetched, self.read = 0, {}, {}

    def has(self, blob):
        return blob not in self.lost

    def prefetch(self, blobs):
        for blob in blobs:
            self.prefetched.setdefault(blob, self.slot)

    def stream(self, blob):
        if blob in self.lost:
            raise BlobMissing(blob)
        self.read.setdefault(blob, self.slot)
        yield encode_shard(np.full(4, int.from_bytes(blob), np.uint32))

    def samples(self, slots, author=b"a", is_audit=False):
        extent = Extent(len(self.names) << 20, 1 << 20)
        sampler = Sampler(Corpus(self, self.names, extent, None, 30), lambda items: int(items[0]), 512)
        picked = []
        for self.slot in slots:
            picked += [
                sampler.sample(Draw(b"run", author, self.slot, is_audit), number) for number in range(8)
            ]
        return picked


def test_a_peer_fetches_few_shards_of_a_large_corpus_and_before_it_needs_them():
    swarm = Swarm(10_000)
    swarm.samples(range(1, 500))
    assert 20 < len(swarm.prefetched) < 60
    assert all(swarm.prefetched[blob] < slot for blob, slot in swarm.read.items() if slot > 1)


@pytest.mark.parametrize("shards", [5, 1_000])
def test_samples_depend_only_on_author_and_slot(shards):
    assert Swarm(shards).samples(range(1, 9))[-8:] == Swarm(shards).samples([8])
    assert Swarm(shards).samples([8]) != Swarm(shards).samples([8], author=b"b")


def test_an_audit_gets_the_authors_samples_or_none_and_fetches_nothing_ahead():
    swarm = Swarm(1_000)
    assert swarm.samples([8], is_audit=True) == Swarm(1_000).samples([8])
    assert not swarm.prefetched
    with pytest.raises(BlobMissing):
        Swarm(4, lost=[0, 1, 3]).samples([8], is_audit=True)


def test_a_small_corpus_is_sampled_evenly():
    counts = Counter(shard for shard, _ in Swarm(4).samples(range(250)))
    assert all(400 < counts[shard] < 600 for shard in range(4))


def test_training_goes_on_while_any_shard_can_be_had():
    assert {shard for shard, _ in Swarm(4, lost=[0, 1, 3]).samples(range(5))} == {2}
    with pytest.raises(BlobMissing):
        Swarm(2, lost=[0, 1]).samples([1])


def test_a_large_source_is_dealt_without_repeats_from_few_shards_that_are_asked_for_ahead():
    swarm = Swarm(5_000)
    catalog = Catalog(tuple(Shard(name, 512) for name in swarm.names)).encode()
    source = DataSource(
        "data", 1.0, None, (Part(0, b"c" * 32, 5_000 * 512, 5_000 << 20, 1, 512),), 5_000 * 512
    )
    blobs = SimpleNamespace(
        has=swarm.has, prefetch=swarm.prefetch, stream=swarm.stream, read=lambda _: catalog
    )
    sampler = DealtSampler(Corpus(blobs, (), None, None, 30, (source,)), lambda items: int(items[0]))
    dealer, picked = Dealer(Deal(), [source]), []
    for swarm.slot in range(41):
        draw = Draw(b"run", b"a", swarm.slot, hand=dealer.hand_for(b"a", swarm.slot, ()))
        picked += [sampler.sample(draw, number) for number in range(256)] * bool(swarm.slot)
        update = SimpleNamespace(author=b"a", tokens=2**19, samples=256, spans=draw.hand.used(256))
        dealer.take(update, swarm.slot, 2**19)

    assert len(set(picked)) == len(picked) == 20 * 512 and len({shard for shard, _ in picked}) == 20
    assert all(swarm.prefetched[blob] < slot for blob, slot in swarm.read.items() if slot > 1)


def test_the_first_epoch_cuts_a_text_into_windows_that_cover_it_once():
    shard = TokenShard(np.arange(33, dtype=np.uint8), 256, 8)
    assert [token for at in range(4) for token in shard.cut(Place(at, 0))[1:]] == list(range(1, 33))
    assert shard.cut(Place(1, 3))[0] == 11


@pytest.mark.parametrize(
    "url",
    [
        "https://a.example.evil.example/data/x",
        "https://a.example/data2/x",
        "https://a.example/data/../x",
        "https://a.example/data/%2e%2e/x",
        "https://a.example/data/..\\x",
        "http://a.example/data/x",
    ],
)
def test_allowing_a_folder_allows_nothing_beside_it(url):
    assert is_allowed("https://a.example/data/more/x.bin?v=1", ["https://a.example/data"])
    assert not is_allowed(url, ["https://a.example/data"]) and not is_allowed(
        "https://a.example@b/x", ["https://a.example"]
    )
