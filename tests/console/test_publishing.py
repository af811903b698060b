import base64
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.homes import command, host, join, quick_run
from tests.stand_ins import hugging_face_hub, weights_and_biases
from tests.train.small_models import save_model

NAME = "<img src=x> [a](http://b) | *c*"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("publishing")
    (folder / "run.toml").write_text(quick_run(8).replace("[run]", f"[run]\nname = {NAME!r}"))
    host(folder / "home", folder / "run.toml").succeeded()
    join(folder / "home").succeeded()
    return folder / "home"


def export(home, folder, *flags):
    return command("export", folder, "--home", home, "--json", *flags)


def test_the_card_tells_the_run_and_keeps_names_as_text(home, tmp_path):
    from huggingface_hub import ModelCard

    [done] = export(home, tmp_path).succeeded().events("exported")
    [checked] = command("verify", "--home", home, "--json").events("verified")
    card, [credit] = ModelCard.load(tmp_path / "README.md"), checked["credits"]

    assert (card.data.library_name, card.data.tags) == ("transformers", ["distro-swarm"])
    for fact in (
        done["state"],
        checked["seal"],
        f"`{credit['peer_id']}` | {credit['tokens']:,} |",
        "| data | 100.0%",
    ):
        assert fact in card.text
    assert "<img" not in card.text and "](http" not in card.text and "distro-peer verify" in card.text
    assert (tmp_path / "loss.svg").read_text().split('points="')[1].split('"')[0].count(",") == 8
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1


def test_bf16_is_the_same_weights_rounded(home, tmp_path):
    for dtype in ("fp32", "bf16"):
        export(home, tmp_path / dtype, "--dtype", dtype).succeeded()
    wide, narrow = (load_file(tmp_path / dtype / "model.safetensors") for dtype in ("fp32", "bf16"))
    torch.testing.assert_close(narrow, {name: one.bfloat16() for name, one in wide.items()}, rtol=0, atol=0)
    assert json.loads((tmp_path / "bf16/config.json").read_text())["dtype"] == "bfloat16"
    assert "no LoRA" in export(home, tmp_path / "out", "--lora", "adapter").refusal


def test_an_adapter_alone_loads_onto_its_base_and_equals_the_merged_model(tmp_path):
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoModelForCausalLM

    save_model(tmp_path, "llama")
    text = quick_run(4)
    model = '[model]\nname = "base"\nlora_rank = 4\n'
    (tmp_path / "run.toml").write_text(
        text.replace(
            text[text.index("[optimizer]") : text.index("[swarm]")], f"[optimizer]\nlr = 0.1\n{model}"
        )
    )
    host(home := tmp_path / "home", tmp_path / "run.toml").succeeded()
    join(home).succeeded()
    export(home, tmp_path / "adapter", "--lora", "adapter", "--base-model", tmp_path / "base").succeeded()
    export(home, tmp_path / "merged", "--lora", "merged").succeeded()

    assert (
        not (tmp_path / "adapter/model.safetensors").exists() and not (tmp_path / "merged/adapter").exists()
    )
    assert str(tmp_path) not in (tmp_path / "adapter/README.md").read_text()
    adapted = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    merged, base = (AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("merged", "base"))
    logits = [one(torch.arange(8)[None]).logits for one in (adapted, merged, base)]
    assert torch.allclose(logits[0], logits[1], atol=1e-5) and not torch.allclose(
        logits[0], logits[2], atol=1e-3
    )
    assert len({path.stat().st_mode for path in (tmp_path / "merged").iterdir()}) == 1


def test_push_uploads_the_folder_to_a_private_repository(home, tmp_path, monkeypatch):
    with hugging_face_hub() as (url, requests):
        for name, value in {"ENDPOINT": url, "HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_XET": True}.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.setenv("HF_TOKEN", "wrong")
        assert "hf auth login" in export(home, tmp_path / "out", "--push", "ann/model").refusal
        assert not (tmp_path / "out").exists()
        monkeypatch.setenv("HF_TOKEN", "right")
        [done] = export(home, tmp_path / "out", "--push", "ann/model").succeeded().events("exported")

    bodies = {path.split("/")[-2 if path.endswith("main") else -1]: body for path, body in requests}
    assert (
        done["url"] == f"{url}/ann/model"
        and b"private" in bodies["create"]
        and b"false" not in bodies["create"]
    )
    files = [
        line["value"] for line in map(json.loads, bodies["commit"].splitlines()) if line["key"] == "file"
    ]
    sent = {one["path"]: base64.b64decode(one["content"]) for one in files}
    assert sent == {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}


def test_weights_and_biases_gets_the_curves_and_not_the_command_line(home, tmp_path, swarm):
    with weights_and_biases() as (url, requests):
        settings = {
            "WANDB_BASE_URL": url,
            "WANDB_API_KEY": "a" * 40,
            "WANDB_ERROR_REPORTING": "false",
            "HOME": str(tmp_path),
        }
        shutil.copytree(home, tmp_path / "peer")
        peer = swarm.peer("peer", "--wandb", "ann/swarms", "--train-if", "true secret", env=settings)
        peer.finish()

    assert not peer.events("notice", kind="wandb")
    streams = [json.loads(body).get("files", {}) for path, body in requests if path.endswith("file_stream")]
    rows = [
        json.loads(line) for one in streams for line in one.get("wandb-history.jsonl", {}).get("content", [])
    ]
    assert [row["round"] for row in rows if "loss/training" in row] == list(range(1, 9))
    assert not any(b"secret" in body for _, body in requests)
