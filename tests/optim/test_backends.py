"""Each backend's functions against their definitions, and against the plain code."""

import pytest
import torch
import torch.nn.functional as F
import xxhash

from distro_swarm.optim import Compressor, Contribution, apply_round, backend, checksum, fast, plain
from distro_swarm.optim.basis import patterns
from distro_swarm.optim.groups import Segments
from tests.optim.samples import flat, integers, layout_of, payload, tensors

CPU = torch.device("cpu")
# Lines of whole segments and of other widths, each both ways round; a vector; less than a segment.
SHAPES = [(150, 128), (64, 130), (139, 17), (9, 70), (200,), (3,)]
TYPES = [torch.float32, torch.bfloat16]


@pytest.fixture
def own(device, monkeypatch):
    """The device's backend, with blocks so small that every test crosses their edges."""
    monkeypatch.setattr(fast, "JOB", 1024)
    monkeypatch.setattr(plain, "BLOCK", 4096)
    chosen = backend.backend_for(device)
    if chosen.__name__.endswith("gpu.backend"):
        monkeypatch.setattr(chosen.launching, "TILE_SEGMENTS", 32)  # as on a card
        monkeypatch.setattr("distro_swarm.optim.gpu.stepping.PIECE", 4096)
        monkeypatch.setattr("distro_swarm.optim.gpu.stepping.WINDOW_BYTES", 8000)
        monkeypatch.setattr("distro_swarm.optim.gpu.hashing.SUMS_AT_ONCE", 16)
    return chosen


def group_of(shape, dtype, device):
    """Two parameters with another between them, and a momentum that is not zero."""
    layout = layout_of({"a": shape, "b": (64, 64), "c": shape}, compression=16)
    momentum = tensors("momentum", shapes={"": (layout.positions // 64, 64)})[""].to(dtype)
    regions = layout.regions[::2]
    return Segments(
        regions, momentum.to(device, copy=True), [region.start // 64 for region in regions]
    ), momentum.float()


def members(label, segments, device, dtype=torch.float32):
    made = tensors(label, shapes={region.name: region.shape for region in segments.regions})
    return [tensor.to(dtype).to(device) for tensor in made.values()]


@pytest.mark.parametrize("dtype", [*TYPES, torch.float16, torch.float64])
def test_energies(own, device, dtype):
    for shape in SHAPES:
        segments, _ = group_of(shape, torch.float32, device)
        talls = list(
            map(
                segments.regions[0].tall,
                members("gradient", segments, device, dtype if device.type != "mps" else torch.float32),
            )
        )
        squares = torch.stack([tall.cpu().float().square() for tall in talls])
        torch.testing.assert_close(
            [one.cpu() for one in own.energies(talls)], [squares.sum(2), squares.sum(1)]
        )


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("shape", SHAPES)
def test_accumulate_finds_the_largest_coefficients(own, device, shape, dtype):
    (segments, expected), counts = group_of(shape, dtype, device), [40, 7]
    region, grads = segments.regions[0], members("gradient", segments, device, dtype)
    lines, columns = tensors("factors", shapes={"l": (2, region.lines), "c": (2, region.width)}).values()
    for first, grad, line, column in zip(segments.firsts, grads, 8 * lines, 8 * columns, strict=True):
        added = F.pad(
            (region.tall(grad.cpu().float()) * line.outer(column)).flatten(), (0, -region.size % 64)
        )
        expected[first : first + region.segments].mul_(0.9).add_(added.view(-1, 64))

    peaks = own.accumulate(
        segments, 0.9, list(map(region.tall, grads)), 8 * lines.to(device), 8 * columns.to(device), 7
    )
    entries, sizes = (found.cpu() for found in own.candidates(segments, peaks, 7, counts))

    torch.testing.assert_close(segments.momentum.cpu(), expected.to(dtype))
    coefficients = (segments.momentum.cpu().float() @ patterns(CPU)[7].T).flatten()
    entries, sizes = entries[sizes > 0], sizes[sizes > 0]
    torch.testing.assert_close(sizes * (1 - 2 * (entries & 1)), coefficients[entries >> 1], atol=2e-3, rtol=0)
    for member, count in zip(segments.regions, counts, strict=True):
        best = coefficients[member.start : member.end].abs().topk(count).values
        found = (
            sizes[(member.start <= entries >> 1) & (entries >> 1 < member.end)].sort(descending=True).values
        )
        torch.testing.assert_close(found, best, atol=2e-3, rtol=0)


@pytest.mark.parametrize("dtype", TYPES)
def test_patterns_are_added_also_where_many_share_a_run(own, device, dtype):
    segments, expected = group_of((64, 64), dtype, device)
    positions = torch.tensor(
        sorted({*range(60, 130), *(integers("positions", 90) % expected.numel()).tolist()})
    )
    entries = 2 * positions + (positions % 3 == 0)
    for entry in entries.tolist():
        expected[entry >> 7] += 2**-10 * (1 - 2 * (entry & 1)) * patterns(CPU)[5, entry >> 1 & 63]
    own.add_patterns(segments.momentum, entries, 5, 2**-10)
    torch.testing.assert_close(
        segments.momentum.cpu().float(), expected, atol=1e-3 * (dtype != torch.float32) + 1e-7, rtol=0
    )


@pytest.mark.parametrize("dtype", [*TYPES, torch.float16])
def test_look_ahead(own, device, dtype):
    for shape in [*SHAPES, (256, 64)]:
        segments, momentum = group_of(shape, torch.bfloat16 if dtype != torch.float32 else dtype, device)
        weights, outs = members("weights", segments, device), members("junk", segments, device, dtype)
        own.look_ahead(segments, weights, outs, torch.tensor(0.5).to(device))
        for region, weight, out in zip(segments.regions, weights, outs, strict=True):
            heading = momentum.view(-1)[region.start :][: region.size].view(region.lines, region.width)
            expected = region.tall(weight.cpu()) - 0.5 * region.gain * heading
            torch.testing.assert_close(region.tall(out.cpu()), expected.to(dtype))


def test_a_step_has_the_plain_codes_bits(own, device):
    shapes = {str(number): shape for number, shape in enumerate([*SHAPES, (128, 200)])}
    layout, weights, expected = (
        layout_of(shapes, 100),
        tensors("w", device, shapes),
        tensors("w", CPU, shapes),
    )
    crowded = layout.code.encode(3, 2 * torch.arange(5000, 5000 + layout.code.count * 9 // 10))
    payloads = [
        payload(layout, "one"),
        payload(layout, "two"),
        crowded,
        layout.code.encode(1, torch.tensor([1])),
    ]
    updates = [Contribution(one, 10 + number, number) for number, one in enumerate(payloads)]
    apply_round(layout, weights, updates, 0.01)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend, "_wanted", {CPU: "plain"})
        apply_round(layout, expected, updates, 0.01)
    assert flat(weights).view(torch.int32).equal(flat(expected).view(torch.int32))


def test_digests_are_xxh3(own, device):
    sizes = [0, 1, 4, 60, 61, 255, 256, 257, 272, 273, 511, 512, 513, 4097, 9000, 9001]
    hosted = [
        *tensors("bytes", shapes={str(size): (size,) for size in sizes}).values(),
        torch.ones(301).bfloat16(),
    ]
    moved = [tensor.to(device) for tensor in hosted]
    hosted, moved = ([*each, each[-2][1:], each[-3].view(90, 100).T] for each in (hosted, moved))
    expected = [
        xxhash.xxh3_128_hexdigest(one.view(torch.int16 if one.itemsize == 2 else one.dtype).numpy().tobytes())
        for one in hosted
    ]
    assert own.digests(moved) == expected


@pytest.mark.parametrize("is_lean", [False, True])
@pytest.mark.parametrize("in_host_memory", [False, True])
def test_every_device_sends_nearly_the_plain_codes_update(device, is_lean, in_host_memory, monkeypatch):
    monkeypatch.setattr("distro_swarm.optim.transfers.STAGING_BYTES", 1 << 14)
    layout, found = layout_of(), []
    for place, wanted in ((device, backend._wanted), (CPU, {CPU: "plain"})):
        monkeypatch.setattr(backend, "_wanted", wanted)
        compressor = Compressor(layout, place, is_lean=is_lean, in_host_memory=in_host_memory)
        entries = layout.code.decode(compressor.compress(tensors("gradient", place)), CPU)
        guess = dict(compressor.looked_ahead(tensors("weights", CPU if in_host_memory else place), 0.01))
        found.append((set(entries.tolist()), flat(guess) - flat(tensors("weights"))))
    (sent, moved), (expected, expected_move) = found
    assert len(sent & expected) > 0.97 * len(expected)
    assert (moved - expected_move).norm() < 0.05 * expected_move.norm()
    assert checksum(guess) != checksum(tensors("weights"))
