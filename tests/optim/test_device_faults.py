"""A card that runs out of memory or computes wrongly never changes what a replica holds."""

import pytest
import torch

from distro_swarm import UserError
from distro_swarm.optim import Compressor, Contribution, apply_round, backend, checksum, plain, selftest
from tests.devices import CUDA, NO_GPU, pretend_gpu
from tests.optim.samples import flat, golden_checksum, layout_of, payload, tensors

SMALL = {"first": (70, 64), "second": (70, 64), "wide": (9, 70), "vector": (130,)}
KERNELS = ["plain", "triton"]


def allocations_of(gpu, work):
    before = gpu.allocations
    work()
    return gpu.allocations - before


@pytest.mark.parametrize(
    ("kernels", "in_host_memory", "every"), [("plain", False, 3), ("plain", True, 7), ("triton", False, 17)]
)
def test_a_compress_that_ran_out_of_memory_takes_no_gradient_in_twice(kernels, in_host_memory, every):
    layout = layout_of(SMALL, 50)
    with pretend_gpu(kernels) as gpu:
        grads, undisturbed = (
            tensors("gradient", CUDA, SMALL),
            Compressor(layout, CUDA, in_host_memory=in_host_memory),
        )
        undisturbed.compress(tensors("earlier", CUDA, SMALL))
        start = {name: tensor.clone() for name, tensor in undisturbed.state_dict().items()}
        sent = []
        count = allocations_of(gpu, lambda: sent.append(undisturbed.compress(grads)))
        for failing in [*range(1, count, every), count]:
            compressor = Compressor(layout, CUDA, in_host_memory=in_host_memory)
            compressor.load_state_dict(start)
            gpu.failing = {gpu.allocations + failing}
            try:
                assert compressor.compress(grads) == sent[0]
                compressor._momentum.settle()  # as the next call would
            except torch.OutOfMemoryError:
                assert compressor.compress(grads) == sent[0]
            gpu.failing = set()
            assert flat(compressor.state_dict()).equal(flat(undisturbed.state_dict())), failing


@pytest.mark.parametrize("kernels", KERNELS)
def test_a_round_is_applied_and_hashed_wherever_memory_runs_out(kernels):
    layout, expected = layout_of(SMALL, 50), tensors("weights", shapes=SMALL)
    updates = [Contribution(payload(layout, str(n)), 1, 0) for n in range(2)]
    apply_round(layout, expected, updates, 0.01)
    with pretend_gpu(kernels) as gpu:

        def apply(failing):
            weights = tensors("weights", CUDA, SMALL)
            gpu.failing = range(gpu.allocations + failing, 10**9)
            apply_round(layout, weights, updates, 0.01)
            assert checksum(weights) == checksum(expected)
            gpu.failing = set()

        for failing in range(1, allocations_of(gpu, lambda: apply(10**6)), 2):
            apply(failing)


@pytest.mark.parametrize("kernels", KERNELS)
def test_applying_takes_no_more_memory_in_a_larger_swarm(kernels, monkeypatch):
    shapes = {"matrix": (8192, 64)}
    layout, peaks = layout_of(shapes, 100), []
    with pretend_gpu(kernels, shapes_only=True) as gpu:
        monkeypatch.setattr(plain, "BLOCK", 1 << 20)
        monkeypatch.setattr("distro_swarm.optim.gpu.stepping.PIECE", 1 << 15)
        monkeypatch.setattr("distro_swarm.optim.gpu.stepping.WINDOW_BYTES", 1 << 21)
        weights, updates = tensors("weights", CUDA, shapes), [Contribution(payload(layout, "one"), 1, 0)]
        apply_round(layout, weights, updates, 0.01)
        for peers in (32, 128):
            gpu.peak = gpu.allocated
            apply_round(layout, weights, updates * peers, 0.01)
            peaks.append(gpu.peak - gpu.allocated)
        assert ("index_add_" in gpu.operations) == (kernels == "plain")
    assert 0 < peaks[1] < 1.15 * peaks[0]


def test_the_plain_code_neither_divides_nor_sorts_whole_numbers_on_the_device():
    """Apple GPUs have got these wrong in releases of PyTorch that the project admits."""
    with pretend_gpu("plain") as gpu:
        assert golden_checksum(CUDA) == golden_checksum()
        for is_lean in (False, True):
            compressor = Compressor(layout_of(), CUDA, is_lean=is_lean)
            compressor.put_back(compressor.compress(tensors("gradient", CUDA)))
    suspect = ("floor_divide", "remainder", "fmod", "sort", "unique", "cumsum")
    assert "topk" in gpu.operations
    assert [name for name in gpu.operations if any(word in name for word in suspect)] == []


def test_a_sound_card_passes_the_self_test():
    with pretend_gpu(None):
        assert backend.use_kernels(CUDA)[::2] == ("triton", "")
        assert backend.use_kernels(CUDA, "plain")[::2] == ("plain", "")


@NO_GPU
def test_this_card_passes_the_self_test_with_the_best_kernels_that_it_has():
    assert backend.use_kernels(CUDA).name == ("triton" if backend._has_triton(CUDA) else "plain")


def fused_step(moves, ballots):
    """Rounds once, as a compiler that fuses multiply and add would."""
    wide = [move._replace(weights=move.weights.double()) for move in moves]
    plain.step(wide, ballots)
    for move, done in zip(moves, wide, strict=True):
        move.weights.copy_(done.weights)


def no_compiler(*_):
    raise RuntimeError("Failed to find C compiler.\nPlease specify one.")


@pytest.mark.parametrize(
    ("function", "replacement", "reason"),
    [
        ("step", fused_step, "a test step gave wrong weights"),
        ("step", no_compiler, "Failed to find C compiler"),
        ("digests", lambda tensors: ["0"] * len(tensors), "a test checksum was wrong"),
        ("strongest", lambda entries, sizes, count: (entries[:count], sizes), "a test update was wrong"),
    ],
)
def test_wrong_kernels_give_way_to_plain_pytorch(function, replacement, reason, monkeypatch):
    with pretend_gpu(None):
        monkeypatch.setattr(f"distro_swarm.optim.gpu.backend.{function}", replacement)
        with pytest.warns(RuntimeWarning, match=f"cannot use the Triton kernels: {reason}. .* plain PyTorch"):
            assert golden_checksum(CUDA) == golden_checksum()


def test_a_card_that_triton_lacks_and_that_adds_wrongly_leaves_applying_to_the_cpu():
    with pretend_gpu(None, capability=(6, 1)) as gpu:
        gpu.broken["index_add_"] = lambda result: result.mul_(1.001)
        kernels = backend.use_kernels(CUDA)
        assert kernels.name == "cpu" and golden_checksum(CUDA) == golden_checksum()
    assert "does not support this card" in kernels.fallback and "applied with the CPU" in kernels.fallback


def test_a_machine_that_gets_nothing_right_is_refused(monkeypatch):
    monkeypatch.setattr(backend, "_chosen", {})
    monkeypatch.setattr(selftest, "STEPPED", "another answer")
    with pytest.raises(UserError, match="fails the self-test"):
        backend.kernels_for(torch.device("cpu"))
