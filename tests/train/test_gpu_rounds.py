"""Whole rounds on a GPU beside a CPU peer: on the pretend one, and on a real one if it is here."""

import queue
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from distro_swarm.core import jobs
from distro_swarm.node.worker.interface import SwarmBlobs
from distro_swarm.node.worker.model_worker import ModelWorker
from distro_swarm.node.worker.undo import Undo
from distro_swarm.optim import Contribution, backend
from distro_swarm.train.compute.memory_modes import (
    COMPACT,
    NARROW,
    OFFLOADED,
    ROOMY,
    SPLIT,
    STREAMED,
    modes_on,
)
from distro_swarm.train.tasks import token_loss
from tests.devices import CUDA, NO_GPU, pretend_gpu
from tests.train.runs import MINI_LLAMA, build, compute, opened, train


def llama(folder, _):
    return build(folder, f"{MINI_LLAMA}\nkv_heads = 2", swarm="token_cap = 96")


def transformer(folder, _, kind="llama", settings=""):
    pytest.importorskip("peft")
    from tests.train.small_models import save_model

    save_model(folder, kind)
    return build(folder, f'name = "base"\n{settings}', swarm="token_cap = 64")


def unet(folder, _):
    pytest.importorskip("diffusers")
    from examples.diffusion.draw_shapes import draw_shapes

    draw_shapes(folder / "pictures", 24)
    return build(
        folder,
        'preset = "unet-tiny"\nimage_size = 8\nwidths = [8, 16]',
        'path = "pictures"',
        swarm="token_cap = 2",
    )


def own_task(folder, monkeypatch):
    info = folder / "site/far-1.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Name: far\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[distro_swarm.tasks]\nfar = tests.train.test_own_task:FarFromZero\n"
    )
    monkeypatch.syspath_prepend(info.parent)
    return build(folder, 'task = "far"\nsettings = {centre = 0}', "", swarm="token_cap = 8")


CASES = {
    **{f"llama-{one.name}": (llama, one) for one in modes_on(is_gpu=True)},
    "transformers": (transformer, NARROW),
    "lora": (lambda *given: transformer(*given, "gpt2", "lora_rank = 4"), ROOMY),
    "llama-streamed": (llama, STREAMED),
    "transformers-streamed": (transformer, STREAMED),
    "lora-streamed": (lambda *given: transformer(*given, "gpt2", "lora_rank = 4"), STREAMED),
    "unet": (unet, SPLIT),
    "own-task": (own_task, ROOMY),
}
INTERPRETED = ("llama-narrow", "llama-offloaded")  # it takes seconds a round


@pytest.mark.parametrize(
    ("case", "kernels"),
    [
        *((case, "plain") for case in CASES),
        *((case, "triton") for case in INTERPRETED),
        *(pytest.param(case, "real", marks=NO_GPU) for case in CASES),
    ],
)
def test_a_gpu_peer_trains_beside_a_cpu_peer(case, kernels, tmp_path, monkeypatch):
    make, mode = CASES[case]
    monkeypatch.setattr(token_loss, "LOGITS_AT_ONCE", 20 * 256)
    run = make(tmp_path, monkeypatch)
    on_cpu = opened(*run)
    first, loss = on_cpu.checksum(), compute(on_cpu, 1, b"a").loss
    with nullcontext() if kernels == "real" else pretend_gpu(kernels):
        on_gpu = opened(*run, CUDA, mode=mode)
        for round in (1, 2):
            update = compute(on_gpu, round, b"a", look_ahead=True)
            assert round > 1 or case == "own-task" or update.loss == pytest.approx(loss, 0.02)
            for learner in (on_cpu, on_gpu):
                learner.apply(round, [Contribution(update.payload, update.tokens, 0)])
        on_gpu.put_back(update.payload)
        on_gpu.save_momentum(tmp_path / "momentum")
        on_gpu.load_momentum(tmp_path / "momentum")
        assert on_gpu.checksum() == on_cpu.checksum() != first
        assert on_gpu.save_weights(run[1]) == on_cpu.save_weights(run[1])
        measured = on_gpu.held_out_loss()
    assert measured == pytest.approx(on_cpu.held_out_loss(), 0.03)


def test_the_pretend_gpu_refuses_mixed_devices():
    with pretend_gpu(), pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device=CUDA) + torch.ones(2)


def test_more_micro_batches_mean_no_more_waits(tmp_path):
    run, waits = llama(tmp_path, None), []
    with pretend_gpu() as gpu:
        learner = opened(*run, CUDA)
        compute(learner)
        for size in (3, 1):
            learner.micro_batches.size = learner.micro_batches.most = size
            before = gpu.waits
            learner.compressor.compress = lambda grads, **_: b""
            assert compute(learner).tokens == 96
            waits.append(gpu.waits - before)
    assert waits == [1, 1]


@pytest.mark.parametrize("depth", [1, 3])
@pytest.mark.parametrize("is_on_gpu", [False, True])
def test_undoing_rounds_brings_back_their_bits_from_few_copies(tmp_path, depth, is_on_gpu, monkeypatch):
    run = llama(tmp_path, None)
    payloads = [compute(opened(*run), slot).payload for slot in (1, 2, 3)]
    with pretend_gpu() if is_on_gpu else nullcontext():
        learner = opened(*run, CUDA, mode=COMPACT) if is_on_gpu else opened(*run)
        undo, states, copies, snapshot = Undo(learner), [learner.checksum()], [], learner.snapshot
        monkeypatch.setattr(learner, "snapshot", lambda spare: copies.append(spare) or snapshot(spare))
        for step in range(1, 19):
            undo.apply(jobs.Apply(len(states), [Contribution(payloads[step % 3], 1, 0)], depth, 20 + step))
            states.append(learner.checksum())
            if step % 6 == 0:
                undo.rewind(depth)
                del states[-depth:]
                assert learner.checksum() == states[-1]
            assert len(undo._spans) <= min(depth, 2)
    assert 1 <= len(copies) <= (2 if is_on_gpu else 5)


def test_a_peer_changes_its_mode_and_keeps_its_weights_and_momentum(tmp_path):
    run = llama(tmp_path, None)
    with pretend_gpu() as gpu:
        learner, steady, held = opened(*run, CUDA), opened(*run), []
        train(learner, steady, rounds=1)
        for mode in (*modes_on(is_gpu=True), COMPACT, OFFLOADED, ROOMY):
            before = learner.compressor.state_dict()["momentum"].cpu().bfloat16()
            learner.set_mode(mode)
            held.append(gpu.allocated)
            assert learner.compressor.state_dict()["momentum"].cpu().bfloat16().equal(before)
            train(learner, steady, rounds=1)
            assert learner.checksum() == steady.checksum()
    bytes_each = [round((one - held[4]) / run[0].parameters) for one in held]
    assert bytes_each == [10, 10, 6, 2, 0, 6, 0, 10]  # between rounds, with no look-ahead or gradients


def test_weights_on_the_host_are_stepped_while_the_gpu_trains(tmp_path):
    manifest, blobs = build(tmp_path, swarm="token_cap = 1_000_000")
    on_cpu, outcomes = opened(manifest, blobs), queue.SimpleQueue()
    share = Contribution(on_cpu.compute(b"", 1, look_ahead=False, should_stop=lambda: True).payload, 1, 0)
    on_cpu.apply(1, [Contribution(*share)])
    home = SimpleNamespace(momentum_path=tmp_path / "momentum", private_path=None, folder=tmp_path)
    with pretend_gpu():
        backend._chosen[CUDA, "triton"] = backend._chosen[CUDA, "triton"]._replace(name="cpu")
        worker = ModelWorker(CUDA, home, 1, None)
        worker.start(manifest, SwarmBlobs(manifest, blobs, lambda _: None, lambda _: False), outcomes.put)
        try:
            for job in (jobs.Load(manifest.weights), jobs.Train(b"", 2, ()), jobs.Apply(1, [share], 1, 20)):
                worker.submit(job)
            moved = [
                one for one in (outcomes.get(timeout=60) for _ in range(3)) if isinstance(one, jobs.Moved)
            ]
        finally:
            worker.close()
    assert moved[1:] == [jobs.Moved(on_cpu.checksum())] and isinstance(outcomes.get_nowait(), jobs.Trained)
