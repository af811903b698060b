import pytest
import torch

from distro_swarm.optim import backend
from tests.devices import NO_GPU, NO_MPS, pretend_gpu

QUICK = [
    "plain",
    "fast",
    "pretend-plain",
    *(pytest.param(name, marks=NO_GPU) for name in ("cuda-triton", "cuda-plain", "cuda-plain-tf32")),
    pytest.param("mps", marks=NO_MPS),
]


@pytest.fixture(params=[*QUICK, "pretend-triton"])
def device(request, monkeypatch):
    """Runs a test once for each backend and device. On the pretend GPU, Triton's kernels are interpreted."""
    yield from _device(request, monkeypatch)


@pytest.fixture(params=QUICK)
def quick_device(request, monkeypatch):
    """For a test that would keep the interpreter busy for minutes."""
    yield from _device(request, monkeypatch)


def _device(request, monkeypatch):
    place, _, kernels = request.param.partition("-")
    if place == "pretend":
        with pretend_gpu(kernels):
            yield torch.device("cuda", 0)
        return
    if place == "fast":
        monkeypatch.setattr(backend, "COMPILE_FROM_PARAMETERS", 0)
    device = torch.device("cpu") if place in ("plain", "fast") else torch.device(place, 0)
    if place == "cuda":
        monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", kernels.endswith("tf32"))
        monkeypatch.setattr(backend, "_wanted", {})
        if backend.use_kernels(device, kernels.removesuffix("-tf32")).name not in kernels:
            assert not backend._has_triton(device), backend.kernels_for(device).fallback
            pytest.skip("Triton does not support this GPU")
    yield device
