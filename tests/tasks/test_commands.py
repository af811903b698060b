"""From `init` to a usable model, for each kind of task, with real peer processes."""

import json
import math
import shutil
import site
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from PIL import Image

from benchmarks.tasks.finetune import written_by
from benchmarks.tasks.swarms import toml, train
from distro_peer.main import main
from distro_swarm.train.runfile import load_run_file
from examples.diffusion.draw_shapes import draw_shapes
from tests.harness import BOOTSTRAP, preload
from tests.train.small_models import save_model

ROOT = Path(__file__).parents[2]
CHAT_EXAMPLE = load_run_file(ROOT / "examples/chat/run.toml")
CONVERSATIONS = CHAT_EXAMPLE.resolve(CHAT_EXAMPLE.data.path[0])
QUICK = {"min_peers": 2, "round_seconds": 1, "patience_seconds": 2}


@pytest.fixture(autouse=True)
def libraries_imported_once():
    preload("transformers.models.llama.modeling_llama", "peft", "diffusers.models.unets.unet_2d")


@pytest.fixture
def peer_command(capsys):
    """Runs in this process, which has imported the heavy libraries already."""

    def run(*arguments, status=0):
        capsys.readouterr()
        assert main([*map(str, arguments), "--json"]) == status
        return json.loads(capsys.readouterr().out)

    return run


def loss_fell(outcome, factor=1.0):
    losses = outcome.summary["held_out"]
    return losses[max(losses)] < factor * losses[0]


def test_init_writes_a_run_file_and_refuses_mistakes(swarm, tmp_path):
    path = tmp_path / "run.toml"
    assert "Did you mean tiny" in swarm.start(BOOTSTRAP, "init", path, "--preset", "tinny").refusal()
    assert "--data" in swarm.start(BOOTSTRAP, "init", path, "--data", tmp_path / "absent").refusal()
    swarm.command("init", path, "--model", "a/b", "--private", "--rounds", 5, module=BOOTSTRAP)
    run_file = load_run_file(path)
    assert (run_file.model.name, run_file.data.private, run_file.run.rounds) == ("a/b", True, 5)
    assert "already exists" in swarm.start(BOOTSTRAP, "init", path).refusal()


def test_lora_on_the_chat_example_then_eval_generate_and_export(swarm, tmp_path, peer_command, monkeypatch):
    save_model(tmp_path, "llama", max_position_embeddings=128)
    run_file = toml(
        run={"rounds": 10},
        model={"name": "base", "lora_rank": CHAT_EXAMPLE.model.lora_rank},
        data={"path": str(CONVERSATIONS)},
        swarm=QUICK | CHAT_EXAMPLE.swarm,
    )
    outcome = train(swarm, "chat", run_file, [[], []])
    assert outcome.summary["replicas_match"] and loss_fell(outcome)

    home = ["--home", outcome.home]
    measured = peer_command("eval", *home)
    assert measured["loss"] == pytest.approx(outcome.summary["held_out"][10], abs=1e-3)
    assert measured["perplexity"] == pytest.approx(math.exp(measured["loss"]))
    assert peer_command("eval", "--data", CONVERSATIONS, *home)["tokens"] > 5 * measured["tokens"]
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    scores = peer_command("eval", "--tasks", "examples/zero_shot/python_words.yaml", *home)["tasks"]
    assert scores["python_words"]["acc"] in (0, 0.25, 0.5, 0.75, 1)
    reply = peer_command("generate", "Hello", "--chat", "--temperature", 0, "--max-tokens", 30, *home)
    assert peer_command("export", tmp_path / "out", *home)["state"] == outcome.peers[0].finish()
    assert reply["text"] == written_by(tmp_path / "out", "Hello", chat=True)


def test_a_unet_learns_and_draws(swarm, tmp_path, peer_command):
    draw_shapes(tmp_path / "shapes", 200)
    run_file = toml(
        run={"rounds": 20},
        model={"preset": "unet-tiny", "image_size": 8, "widths": [16]},
        data={"path": "shapes"},
        optimizer={"compression": 50},
        swarm=QUICK | {"token_cap": 8},
    )
    outcome = train(swarm, "unet", run_file, [[], []])
    assert outcome.summary["replicas_match"] and loss_fell(outcome, 0.7)
    drawing = ["generate", "--home", outcome.home, "--out", tmp_path / "drawn.png"]
    assert Image.open(peer_command(*drawing)["file"]).size == (512, 512)
    assert "already exists" in peer_command(*drawing, status=1)["cause"]
    assert (
        "for language models"
        in peer_command("eval", "--zero-shot", "--home", outcome.home, status=1)["cause"]
    )


def test_the_own_task_example_is_found_through_its_entry_point(swarm, tmp_path):
    example = shutil.copytree(ROOT / "examples/own_task", tmp_path / "example")
    metadata = "from setuptools import build_meta; build_meta.prepare_metadata_for_build_wheel('.')"
    subprocess.run([sys.executable, "-c", metadata], cwd=example, check=True, capture_output=True)
    installed = partial(site.addsitedir, str(example))
    host = swarm.host(example / "run.toml", prepare=installed)
    assert "pip install spirals-task" in swarm.peer("lacking", host.address).refusal()
    peers = [swarm.peer(name, host.address, prepare=installed) for name in "ab"]
    assert peers[0].finish() == peers[1].finish()
    assert peers[0].events("held_out")[-1]["loss"] < 0.3  # guessing gives 1.1
