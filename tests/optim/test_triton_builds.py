import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

CARDS = ["sm_75", "sm_86", "sm_90", "sm_120", "gfx1100"]


def test_every_kernel_compiles_and_the_step_has_no_fused_multiply_add():
    pytest.importorskip("triton")
    from distro_swarm.optim.gpu import apply_kernels, compress_kernels

    printed = subprocess.check_output(
        [sys.executable, "-m", "tests.optim.triton_builds", *CARDS],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=Path(__file__).parents[2],
    )
    rows = list(map(json.loads, printed.splitlines()))
    kernels = {
        name
        for module in (apply_kernels, compress_kernels)
        for name, value in vars(module).items()
        if hasattr(value, "fn") and value.fn.__module__ == module.__name__ and not name.startswith("_")
    }
    assert {(row["card"], row["kernel"]) for row in rows} == {
        (card, one) for card in CARDS for one in kernels
    }
    steps = [row for row in rows if row["kernel"] == "step"]
    assert [row["fused"] for row in steps] == [0] * 2 * len(CARDS)
    assert sum(row.get("fused_if_allowed", 0) > 0 for row in steps) == len(CARDS)  # so the search finds them
