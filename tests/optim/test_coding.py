import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from distro_swarm.optim import Compressor, fast
from distro_swarm.optim.coding import Code
from tests.optim.samples import layout_of, tensors

CPU = torch.device("cpu")
SMALL = Code.fitting(universe=5000, size=16)
STORED = bytes.fromhex("c90700080000562986a5b4e2a3000000")
STORED_ENTRIES = [0, 3, 4, 1201, 1300, 7777, 9999]


def decoded(code, payload):
    """Both decoders' verdict, which must be the same."""
    plain, compiled = code.decode(payload, CPU), fast.index([(code, payload)])[0]
    assert (plain is None and compiled is None) or plain.tolist() == compiled.entries(0, 2**62).tolist()
    return None if plain is None else plain.tolist()


def test_a_stored_payload_keeps_its_meaning():
    assert decoded(SMALL, STORED) == STORED_ENTRIES
    assert SMALL.encode(201, torch.tensor(STORED_ENTRIES)) == STORED


@settings(deadline=None, max_examples=60)
@given(st.data(), st.sampled_from([64, 4096, 10**6, 7 * 10**10]), st.integers(16, 300))
def test_round_trip(data, universe, size):
    code = Code.fitting(universe, size)
    signs = data.draw(st.dictionaries(st.integers(0, universe - 1), st.booleans(), min_size=1))
    entries = torch.tensor(sorted(2 * position + negative for position, negative in signs.items()))
    dropped = data.draw(st.permutations(range(len(entries))))[: min(code.surplus(entries), len(entries) - 1)]
    entries = entries[[number for number in range(len(entries)) if number not in dropped]]
    assert not code.surplus(entries)
    payload = code.encode(0, entries)
    assert len(payload) == size
    assert decoded(code, payload) == entries.tolist()


@settings(deadline=None, max_examples=30)
@given(
    st.integers(0, 2**32), st.sampled_from([1, 50]), st.lists(st.integers(0, 10**5), min_size=2, max_size=2)
)
def test_any_range_of_positions_can_be_read_alone(seed, crowding, ends):
    code, (first, end) = Code.fitting(10**5, 2000), sorted(ends)
    random = np.random.default_rng(seed)
    positions = np.unique(random.integers(10**5 - 10**5 // crowding, 10**5, code.count * 3 // 4))
    entries = 2 * positions + random.integers(2, size=len(positions))
    payload = code.encode(0, torch.from_numpy(entries))
    plain, (compiled,) = code.index(payload), fast.index([(code, payload)])
    assert (plain.before.tolist(), plain.floors.tolist()) == (
        compiled.before.tolist(),
        compiled.floors.tolist(),
    )
    assert plain.entries(first, end).tolist() == entries[(first <= positions) & (positions < end)].tolist()


def test_any_flipped_bit_gives_valid_entries_or_none():
    verdicts = []
    for bit in range(8 * len(STORED)):
        entries = decoded(SMALL, (int.from_bytes(STORED) ^ 1 << bit).to_bytes(len(STORED)))
        verdicts.append(entries is None)
        if entries:
            positions = [entry // 2 for entry in entries]
            assert positions == sorted(set(positions)) and 0 <= positions[0] <= positions[-1] < 5000
    assert any(verdicts) and not all(verdicts)


@settings(deadline=None)
@given(st.integers(0, 12), st.binary(min_size=14, max_size=14) | st.binary(max_size=20))
def test_arbitrary_bytes_decode_alike(count, body):
    entries = decoded(SMALL, bytes([0, count]) + body)
    assert entries is None or len(entries) == count


@pytest.mark.parametrize("compression", [8, 32, 857, 3_000, 10_000])
def test_payloads_meet_the_ratio_and_come_near_the_entropy_floor(compression):
    shapes = {"matrix": (1024, 512 if compression > 100 else 32)}
    layout = layout_of(shapes, compression, whiten=False)
    payload = Compressor(layout, CPU).compress(tensors("gradient", shapes=shapes))
    count, n = len(decoded(layout.code, payload)), layout.parameters
    floor = (math.lgamma(n + 1) - math.lgamma(count + 1) - math.lgamma(n - count + 1)) / math.log(2)
    assert len(payload) == layout.payload_bytes <= 2 * n / compression
    assert 8 * len(payload) - count <= 1.1 * floor  # all but the signs, header and padding included
