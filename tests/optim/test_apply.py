import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from distro_swarm.optim import Contribution, apply_round, checksum, fast, kernels, plain
from distro_swarm.optim.basis import MASKS
from tests.optim.samples import SHAPES, flat, golden_checksum, layout_of, payload, tensors

# If this changes, old and new peers disagree: raise PAYLOAD_VERSION.
GOLDEN = "7104dd87a6f3c81f617696caf6da354ca1304d78d957d52ef22d9ecbbc9452c8"
FIRST_GOLDEN = "af74992bfed006b1b477091b9859d1756f43a4eeae908bf58fcc925ec875762d"


def step_of(layout, contributions, device="cpu", rate=0.01):
    weights = {slot.name: torch.zeros(slot.shape, device=device) for slot in layout.regions}
    apply_round(layout, weights, contributions, rate)
    return flat(weights)


def test_golden_bits(device):
    assert golden_checksum(device) == GOLDEN


def test_a_released_run_keeps_its_bits(quick_device):
    assert golden_checksum(quick_device, version=1) == FIRST_GOLDEN


def test_golden_bits_in_small_blocks_on_several_threads(quick_device, monkeypatch):
    device = quick_device
    monkeypatch.setattr(plain, "BLOCK", 4096)
    monkeypatch.setattr(fast, "JOB", 4096)
    monkeypatch.setattr(fast, "CACHED_BLOCK", 64)
    monkeypatch.setattr(fast, "JOBS_AT_ONCE", 5)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert golden_checksum(device) == GOLDEN


def test_golden_bits_without_simd_or_subnormals_and_small_models_load_no_compiler():
    script = """
import sys, torch
from tests.optim.samples import golden_checksum
torch.set_num_threads(3)
torch.set_flush_denormal(True)
print(golden_checksum(), "numba" in sys.modules)
"""
    old_cpu = {"ATEN_CPU_CAPABILITY": "default", "MKL_CBWR": "COMPATIBLE"}
    printed = subprocess.check_output(
        [sys.executable, "-c", script], env=os.environ | old_cpu, cwd=Path(__file__).parents[2], text=True
    )
    assert printed.split() == [GOLDEN, "False"]


def test_kernels_compile_with_no_folder_to_cache_them_in(monkeypatch):
    monkeypatch.setattr("numba.core.caching.CacheImpl._locator_classes", [])
    assert kernels._compiled(lambda x: x + 1)(1) == 2


def test_matches_the_definition_entry_by_entry(device):
    layout = layout_of({"wide": (3, 50)}, compression=20)
    weights = tensors("weights", device, {"wide": (3, 50)})
    expected = np.append(weights["wide"].T.cpu().double().numpy() * (1 - 0.01 * 0.1), np.zeros(42))
    chosen = {5: 1, 70: -1, 71: 1, 190: -1}
    for position, sign in chosen.items():
        for place in range(64):
            pattern = MASKS[9, place] * (-1) ** (position % 64 & place).bit_count() / 8
            expected[position // 64 * 64 + place] -= 0.01 * (150 / layout.code.count) ** 0.5 * sign * pattern
    entries = torch.tensor([2 * position + (sign < 0) for position, sign in chosen.items()])
    apply_round(layout, weights, [Contribution(layout.code.encode(9, entries), 1, 0)], 0.01)
    np.testing.assert_allclose(weights["wide"].T.flatten().cpu(), expected[:150], atol=1e-7)


def test_order_does_not_matter(device):
    layout = layout_of()
    updates = [Contribution(payload(layout, str(n)), n + 1, n) for n in range(9)]
    assert step_of(layout, updates, device).equal(step_of(layout, updates[::-1], device))


def test_malformed_payloads_are_left_out(device):
    layout = layout_of()
    good = Contribution(payload(layout, "good"), 5, 0)
    size = layout.payload_bytes
    bad = [Contribution(junk, 10**9, 0) for junk in (b"", bytes(size), b"\xff" * size, good.payload + b"\0")]
    assert step_of(layout, [*bad, good], device).equal(step_of(layout, [good], device))
    weights = tensors("weights", device)
    apply_round(layout, weights, bad, 0.01)
    assert checksum(weights) == checksum(tensors("weights"))


def test_a_concentrated_payload_moves_the_weights_no_further_than_the_rate(device):
    layout = layout_of({"matrix": (512, 128)})
    packed = layout.code.encode(0, 2 * torch.arange(layout.code.count))
    step = step_of(layout, [Contribution(packed, 2**63, -1)], device)
    assert step.square().mean().sqrt() == pytest.approx(0.01, rel=1e-4)


def test_the_fullest_round_is_exact(quick_device):
    device = quick_device
    layout = layout_of({"matrix": (64, 8)}, compression=16, version=1)
    full_run = Contribution(layout.code.encode(0, 2 * torch.arange(64)), 1, 0)
    one = step_of(layout, [full_run], device)
    assert step_of(layout, [full_run] * 4096, device).equal(64 * one)
    with pytest.raises(ValueError, match="at most 4096"):
        step_of(layout, [full_run] * 4097)


@pytest.mark.parametrize(
    ("tokens", "length"),
    [([9], 1), ([9] * 4, 1), ([9] * 64, 0.5), ([4096] * 4 + [1] * 60, 0.9)],  # the last is worth 6.1 updates
)
def test_a_larger_swarm_takes_a_shorter_step_and_decays_less(tokens, length):
    def stepped(version):
        layout = layout_of(version=version)
        weights, before = tensors("weights"), flat(tensors("weights"))
        updates = [Contribution(payload(layout, str(n)), count, 0) for n, count in enumerate(tokens)]
        apply_round(layout, weights, updates, 0.01, weight_decay=1)
        return flat(weights) - before

    torch.testing.assert_close(stepped(2), length * stepped(1), rtol=0.002, atol=1e-7)


def test_fewer_tokens_and_staleness_count_for_less():
    layout = layout_of({"matrix": (512, 128)})
    first, second = (layout.code.encode(0, torch.tensor([entry])) for entry in (0, 128))

    def second_over_first(tokens, staleness):
        step = step_of(layout, [Contribution(first, 400, 0), Contribution(second, tokens, staleness)])
        return (step[64] / step[0]).abs().item()

    assert second_over_first(400, 1) == 1
    assert second_over_first(100, 0) == 0.5
    assert 0 < second_over_first(0, 0) < 0.02
    assert second_over_first(400, 64) < second_over_first(400, 16) < 1


def test_strided_weights_get_the_same_bits(device):
    layout, dense, strided = layout_of(), tensors("weights", device), tensors("weights", device)
    strided["conv"] = strided["conv"].to(memory_format=torch.channels_last)
    strided["wide"] = strided["wide"].T.contiguous().T
    for weights in (dense, strided):
        apply_round(layout, weights, [Contribution(payload(layout, str(n)), 1, 0) for n in range(8)], 0.01)
    assert checksum(strided) == checksum(dense) != checksum(tensors("weights"))


def test_half_precision_weights_are_rounded_once(device):
    layout = layout_of()
    narrow = {name: weight.bfloat16() for name, weight in tensors("weights", device).items()}
    wide = {name: weight.float() for name, weight in narrow.items()}
    for weights in (narrow, wide):
        apply_round(layout, weights, [Contribution(payload(layout, "update"), 1, 0)], 0.01)
    assert flat(narrow).equal(flat(wide).bfloat16())


def test_checksum_sees_one_bit_a_name_and_a_shape():
    weights = tensors("weights")
    flipped = weights["tall"].clone()
    flipped.view(torch.int32)[-1, -1] ^= 1
    others = [{"tall": flipped}, {"tall": weights["tall"].view(70, 200)}, {"extra": torch.zeros(0)}]
    assert len({checksum(weights | other) for other in [{}, *others]}) == 4
    assert checksum({name: weights[name] for name in reversed(SHAPES)}) == checksum(weights)
    assert len(checksum(weights)) == 32
