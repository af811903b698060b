"""Files written by each version of each format. They must stay readable: add samples, never change these."""

from pathlib import Path
from types import SimpleNamespace

import msgpack
import numpy as np
import pytest
import torch

from distro_swarm.train import spec
from distro_swarm.train.data.sampling import Draw
from distro_swarm.train.data.shards import NOT_SCORED, STARTS_CONVERSATION, decode_shard
from distro_swarm.train.data.tokenizer import Tokenizer
from distro_swarm.train.momentum import read_momentum
from distro_swarm.train.presets import LlamaShape, UNetShape
from distro_swarm.train.runfile import load_run_file

SAMPLES = Path(__file__).parent / "samples"
ASSET = bytes(range(32))
SHARDS = {
    "text": np.array([1, 300, 65_535], np.uint16),
    "chat": np.array([5 | STARTS_CONVERSATION | NOT_SCORED, 6 | NOT_SCORED, 7], np.uint32),
    "pictures": np.arange(24, dtype=np.uint8).reshape(2, 2, 2, 3),
}
TASKS = [
    spec.TaskSpec(spec.LlamaSpec(LlamaShape(2, 8, 16, 2, 256, 4)), {"tokenizer": ASSET}, spec.Extent(9, 10)),
    spec.TaskSpec(spec.TransformersSpec(64, spec.Lora(4, 8, ("q",))), private=True, column="story"),
    spec.TaskSpec(spec.UNetSpec(UNetShape(16, 3, 1, (8, 16))), {"frozen": ASSET}, freeze=("conv_in",)),
    spec.TaskSpec(spec.PluginSpec("spirals", "spirals-task", {"arms": 3})),
    spec.TaskSpec(spec.LoopSpec()),
]
MOMENTUM = {"momentum": torch.arange(6.0).view(2, 3)}


def test_run_file():
    run_file = load_run_file(SAMPLES / "run-1.toml")
    assert (run_file.name, run_file.run.rounds, run_file.model.lora_targets) == ("sample", 12, ("c_attn",))
    assert (run_file.data.path, run_file.data.held_out) == (("a", "b/*.csv"), ("c",))
    assert (run_file.optimizer.lr, run_file.swarm) == (0.002, {"round_seconds": 10, "min_peers": 2})
    assert run_file.fingerprint.hex()[:16] == "a2c84de6139b0375"  # a host's home remembers it


@pytest.mark.parametrize("kind", SHARDS)
def test_shard(kind):
    items = decode_shard([(SAMPLES / f"shard-1-{kind}.bin").read_bytes()])
    np.testing.assert_array_equal(items, SHARDS[kind], strict=True)


def test_task_map():
    for task, expected in zip(msgpack.unpackb((SAMPLES / "tasks-1.bin").read_bytes()), TASKS, strict=True):
        manifest = SimpleNamespace(task=task, assets=[ASSET], shards=[ASSET] if task["extent"] else [])
        assert spec.TaskSpec.of(manifest) == expected


def test_a_task_that_version_1_can_say_is_still_written_so():
    assert [task.to_wire() for task in TASKS] == msgpack.unpackb((SAMPLES / "tasks-1.bin").read_bytes())


def test_version_2_has_grouped_query_attention():
    shape = LlamaShape(2, 8, 16, 2, 256, 4, kv_heads=1)
    wire = msgpack.unpackb((SAMPLES / "task-2.bin").read_bytes())
    assert wire["version"] == 2 and wire == spec.TaskSpec(spec.LlamaSpec(shape)).to_wire()
    assert spec.TaskSpec.of(SimpleNamespace(task=wire, assets=[], shards=[])).model.shape == shape
    assert load_run_file(SAMPLES / "run-2.toml").shape.kv_width == 64


def test_tokenizer():
    tokenizer = Tokenizer.from_bytes((SAMPLES / "tokenizer-1.json").read_bytes())
    assert tokenizer.encode(["b a"])[0].tolist() == [2, 1]
    assert (tokenizer.end, tokenizer.specials) == (0, {"eos_token": "end"})


def test_momentum():
    path = SAMPLES / "momentum-1.bin"
    torch.testing.assert_close(read_momentum(path, ASSET), MOMENTUM)
    assert read_momentum(path, b"another run") is None


def test_samples_are_drawn_the_same_way_in_every_release():
    assert Draw(b"run", b"author", 7).number("sample", 7, 0) == 5576373423487520219
