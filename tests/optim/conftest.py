import pytest
import torch

from distro_swarm.optim import backend

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
NO_MPS = pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs an MPS device")


@pytest.fixture(
    params=[
        "plain",
        "fast",
        pytest.param("cuda", marks=NO_GPU),
        pytest.param("cuda-tf32", marks=NO_GPU),
        pytest.param("mps", marks=NO_MPS),
    ]
)
def device(request, monkeypatch):
    """Runs a test once for each implementation and device."""
    if request.param == "fast":
        monkeypatch.setattr(backend, "COMPILE_FROM_PARAMETERS", 0)
    if request.param.startswith("cuda"):
        monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", request.param == "cuda-tf32")
    return torch.device("cpu" if request.param in ("plain", "fast") else request.param.removesuffix("-tf32"))
