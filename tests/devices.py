"""The devices that tests run on."""

from contextlib import contextmanager

import pytest
import torch

from distro_swarm.optim import backend

HAS_GPU = torch.cuda.is_available()
NO_GPU = pytest.mark.skipif(not HAS_GPU, reason="needs a CUDA device")
NO_MPS = pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs an MPS device")
CUDA = torch.device("cuda", 0)


@contextmanager
def pretend_gpu(kernels="plain", **settings):
    """With `kernels` in use and the self-test left out, or with None, neither."""
    if HAS_GPU:
        pytest.skip("a real GPU is here, so Triton's interpreter is off")
    pytest.importorskip("triton")
    from tests.pretend_gpu import PretendGPU

    with PretendGPU(**settings) as gpu:
        if kernels:
            backend._chosen[CUDA, "triton"] = backend.Kernels(kernels, backend._load(kernels, CUDA))
        yield gpu
