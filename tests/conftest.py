import gc
import os

import pytest
import torch

from tests.harness import Swarm, preload

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests run side by side
torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it once, when anything first imports it
preload("torch._dynamo")  # torch imports it for an optimizer

# Workers take whole files in this order, and then the rest, so that none is left with a long one at the end.
FIRST = [
    "tests/tasks/test_commands.py",  # these two while their workers can still preload
    "tests/tasks/test_frameworks.py",
    "tests/swarm/test_training.py",
    "tests/swarm/test_resilience.py",
    "tests/optim/",
    "tests/swarm/",
    "tests/compatibility/",
    "tests/tasks/",
    "tests/sim/",
    "tests/dashboard/",
    "tests/net/",
    "tests/train/",
]


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: [item.nodeid.startswith(one) for one in FIRST], reverse=True)


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk every library that a test imports
    gc.set_threshold(20_000)  # the simulator makes many short-lived objects


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton reports its objects as leaked


def pytest_configure(config):
    # A backend that fails its self-test gives way to another, which would hide its fault from a test.
    config.addinivalue_line("filterwarnings", "error:.* cannot use .* Rounds are applied:RuntimeWarning")


@pytest.fixture
def swarm(tmp_path):
    with Swarm(tmp_path) as started:
        yield started


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """In CI a test may be skipped only for want of a GPU."""
    report = yield
    if report.skipped and os.environ.get("DISTRO_FAIL_ON_SKIP"):
        reason = str(report.longrepr[-1])
        if not any(word in reason for word in ("CUDA", "GPU", "MPS")):
            report.outcome, report.longrepr = "failed", f"this test may not be skipped here: {reason}"
    return report
