"""Each framework's example in two real processes, of which one is killed, against itself with AdamW."""

import re
from pathlib import Path

import pytest
import torch

from distro_swarm.store.home import open_home
from tests.harness import preload, until

EXAMPLES = Path(__file__).parents[2] / "examples/frameworks"
LIBRARIES = {"trainer": "transformers", "lightning": "lightning", "accelerate": "accelerate"}


@pytest.fixture(autouse=True)
def libraries_imported_once():
    preload("transformers.trainer", "lightning", "accelerate")


def last_round(folder):
    with open_home(folder, writing=False) as home:
        return home.log.last_round


@pytest.mark.parametrize("framework", LIBRARIES)
def test_an_example_survives_a_kill_and_ends_with_one_model_as_good_as_adamws(framework, swarm, tmp_path):
    pytest.importorskip(LIBRARIES[framework])
    script = EXAMPLES / f"with_{framework}.py"

    def start(name, address="", *more):
        settings = [f"DISTRO_HOME={tmp_path / name}", f"DISTRO_JOIN={address}", f"OUT={tmp_path / name}.pt"]
        return swarm.start(
            "tests.tasks.scripts", script, *settings, "DISTRO_LISTEN=127.0.0.1:0", *more, name=name
        )

    def accuracy(process):
        assert process.wait() == 0, process.story()
        return float(process.stdout.split()[-1])

    first = start("first", "", f"HOLD={tmp_path / 'back'}")
    address = until(lambda: re.search(r"DISTRO_JOIN=(\S+)\n", first.stderr), first.story)[1]
    second = start("second", address)
    until(lambda: last_round(tmp_path / "first") >= 20, second.story)
    second.kill()
    until(lambda: last_round(tmp_path / "first") >= 40, first.story)
    second, alone = start("second", address), start("alone", "", "ADAMW=1")
    until(lambda: last_round(tmp_path / "second") > 42, second.story)
    (tmp_path / "back").touch()

    assert accuracy(first) == accuracy(second) > accuracy(alone) - 0.01
    models = [torch.load(tmp_path / f"{name}.pt") for name in ("first", "second")]
    torch.testing.assert_close(*models, rtol=0, atol=0)
    assert models[0]["layers.2.num_batches_tracked"] > 50
    assert "The run's own rates apply" not in first.stderr + second.stderr
