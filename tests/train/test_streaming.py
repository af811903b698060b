"""A model whose layers visit the device one at a time, and whose tensors may be in mapped files."""

from pathlib import Path

import msgspec
import pytest
import torch

from distro_swarm.node.resources.budget import choose_mode, needs_of
from distro_swarm.train.compute import spill
from distro_swarm.train.compute.memory_modes import ROOMY, STREAMED
from distro_swarm.train.data.sampling import Draw
from distro_swarm.train.presets import PRESETS
from tests.devices import CUDA, pretend_gpu
from tests.train.runs import MINI_LLAMA, build, compute, opened, train

DEEP = MINI_LLAMA.replace("layers = 1", "layers = 12")


def gradients(learner):
    torch.manual_seed(0)  # for dropout
    found = learner.gradients_on(Draw(learner.manifest.id, b"a", 1), range(2))
    return {name: one.cpu().float() for name, one in found.items()}


def is_mapped(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(one, 16) for one in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            return line.endswith("(deleted)")
    raise AssertionError("it is nowhere")


@pytest.fixture
def everything_spills(monkeypatch):
    monkeypatch.setattr(spill, "LEAST_MAPPED_BYTES", 1)
    monkeypatch.setattr(spill, "FILE_BYTES", 100_000)


@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize("model", ["preset", "llama", "gpt2", "mixtral", "lora"])
def test_streaming_gives_the_gradients_of_a_model_that_is_held_whole(model, recomputes, tmp_path):
    if model != "preset":
        pytest.importorskip("peft")
        from tests.train.small_models import save_model

        save_model(tmp_path, model.replace("lora", "llama"), num_hidden_layers=3)
    settings = {"preset": DEEP, "lora": 'name = "base"\nlora_rank = 2'}.get(model, 'name = "base"')
    run = build(tmp_path, settings)
    whole, streamed = (opened(*run, mode=mode) for mode in (ROOMY, STREAMED))
    streamed.engine.set_checkpointing(recomputes)

    expected, found = gradients(whole), gradients(streamed)

    assert expected.keys() == found.keys()
    for name, one in expected.items():
        assert (found[name] - one).norm() <= 0.01 * one.norm(), name


def test_a_model_in_mapped_files_trains_and_exports_the_same_bits(tmp_path, everything_spills):
    run = build(tmp_path)
    plain, mapped = opened(*run), opened(*run, mode=STREAMED, spill=spill.Spill(tmp_path, 0))

    train(plain, mapped, rounds=3)

    held = [*mapped.weights.values(), mapped.compressor.state_dict()["momentum"]]
    assert all(map(is_mapped, held)) and not any(map(is_mapped, plain.weights.values()))
    for name, learner in (("plain", plain), ("mapped", mapped)):
        learner.export(tmp_path / name)
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("plain", "mapped")}) == 1


def test_a_card_holds_a_few_layers_however_many_there_are(tmp_path):
    peaks = {}
    for layers in (4, 12):
        shape = f'preset = "tiny"\nlayers = {layers}\nwidth = 128\nfeed_forward = 512\ncontext = 2'
        run = build(tmp_path / str(layers), shape, swarm="token_cap = 2")
        with pretend_gpu() as gpu:
            learner = opened(*run, CUDA, mode=STREAMED)
            learner.compressor.compress = lambda grads, **_: b""
            gpu.highest = before = gpu.allocated
            compute(learner, look_ahead=True)
        peaks[layers] = gpu.highest - before, 2 * run[0].parameters
        assert gpu.operations["wait for another stream"] > 2 * layers

    (small, few), (large, many) = peaks.values()
    assert large - small < 0.1 * (many - few)


@pytest.mark.parametrize("preset", ["llama-3b", "llama-7b"])
def test_a_small_card_streams_a_large_model_by_itself(preset, tmp_path):
    manifest = msgspec.structs.replace(build(tmp_path)[0], parameters=PRESETS[preset].parameters)

    assert choose_mode(manifest, 8 * 10**9, is_gpu=True, may_stream=True) == STREAMED
    assert needs_of(manifest, trains=True, is_gpu=True).memory < 4 * 10**9
