from types import SimpleNamespace

import pytest
import torch

from distro_swarm.console import checkup
from distro_swarm.protocol.errors import UserError
from distro_swarm.train.compute import device as device_module
from distro_swarm.train.compute.cards import Card
from distro_swarm.train.compute.device import has_bfloat16, pick_device
from tests.devices import CUDA, pretend_gpu


def test_devices(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert pick_device("auto") == pick_device(" CPU ") == torch.device("cpu")
    for name, message in {"cuda": "no CUDA GPU", "mps": "no Apple GPU", "gpu": "not a device"}.items():
        with pytest.raises(UserError, match=message):
            pick_device(name)
    with pretend_gpu():
        torch.cuda.device_count = lambda: 2
        assert (pick_device("auto"), pick_device("cuda:1")) == (CUDA, torch.device("cuda:1"))
        with pytest.raises(UserError, match="from cuda:0 to cuda:1"):
            pick_device("cuda:2")


def test_a_build_with_no_kernels_for_the_card_gets_the_install_command():
    def no_kernel(_):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nSearch for")

    with pretend_gpu(capability=(6, 1)) as gpu, pytest.raises(UserError) as refusal:
        gpu.broken["ones"] = no_kernel
        pick_device("auto")
    assert "cannot compute on Pretend GPU: CUDA error: no kernel image" in refusal.value.cause
    assert "uv pip install" in refusal.value.remedy and "--torch-backend cu126" in refusal.value.remedy


@pytest.mark.parametrize(
    ("kind", "build", "advice"),
    [
        ("amd", "", "backend rocm"),
        ("amd", "cuda", "backend rocm"),
        ("amd", "hip", "rocminfo"),
        ("nvidia", "", "backend auto"),
    ],
)
def test_the_remedy_for_an_unseen_card_suits_its_maker(monkeypatch, kind, build, advice):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(device_module, "first_card", lambda: Card("a card", kind))
    for name in ("cuda", "hip"):
        monkeypatch.setattr(torch.version, name, "1.0" if name == build else None)
    with pytest.raises(UserError) as refusal:
        pick_device("cuda")
    assert advice in refusal.value.remedy and "CUDA" not in refusal.value.remedy


@pytest.mark.parametrize(
    ("card", "has_it"), [("gfx1030", False), ("gfx906:xnack-", False), ("gfx1100", True)]
)
def test_only_some_amd_cards_compute_in_bf16(monkeypatch, card, has_it):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (10, 3))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(gcnArchName=card))
    assert has_bfloat16(CUDA) == has_it


def test_the_doctor_runs_the_self_test(tmp_path):
    with pretend_gpu(None, capability=(6, 1)):
        findings = checkup.examine([], "cuda", tmp_path)
        device, kernels = next(findings), next(findings)
    assert (device.verdict, kernels.check, kernels.verdict) == ("ok", "kernels", "warning")
    assert kernels.message.startswith("plain passes") and "does not support this card" in kernels.remedy
