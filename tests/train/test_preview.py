import json

import pytest
from PIL import Image

from distro_bootstrap.main import main
from tests.train.runs import MINI_LLAMA, build
from tests.train.small_models import save_model
from tests.train.test_left_out import lines, write

ROW = {"id": 1, "instruction": "Add.\x1b[2J", "output": "5"}


@pytest.fixture
def preview(tmp_path, capsys):
    def run(model, data, *flags, status=0):
        path = write(tmp_path / "preview.toml", f"[model]\n{model}\n[data]\n{data}")
        capsys.readouterr()
        assert main(["preview", str(path), *map(str, flags)]) == status
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in flags else printed

    write(tmp_path / "chat.jsonl", lines(*[ROW] * 20))
    return run


def test_it_marks_the_trained_tokens_and_names_what_is_left_out(preview):
    printed = preview(MINI_LLAMA, 'path = "chat.jsonl"', "--samples", 2)
    assert printed.count("  | Add.\\x1b[2J\n  | \n  | Assistant:\n  | ⟦5\\x00⟧\n") == 2
    assert "Conversations used: 20." in printed
    assert "the loss covers: 36." in printed  # two of the twenty are held out
    assert "'id' left out: 20" in printed


@pytest.mark.parametrize("data", ["chat.jsonl", "text.txt"])
def test_its_counts_are_the_runs_and_it_needs_no_weights(tmp_path, preview, data):
    save_model(tmp_path)
    manifest, _ = build(tmp_path, 'name = "base"', f'path = "{data}"')
    (tmp_path / "base/model.safetensors").unlink()
    found = preview('name = "base"', f'path = "{data}"', "--json")
    assert found["trained"] == manifest.sources[0].parts[0].tokens
    assert [part["trained"] for part in found["samples"][0]] == [False, True][data == "text.txt" :]


def test_a_limit_stops_the_reading_and_says_so(tmp_path, preview):
    write(tmp_path / "long.jsonl", lines(*[ROW] * 9) + "broken")
    found = preview(MINI_LLAMA, 'path = "long.jsonl"', "--limit", 5, "--json")
    assert found["used"]["conversations"] == 5
    assert "past the limit" in found["notes"][-1]["what"]
    assert "line 10" in preview(MINI_LLAMA, 'path = "long.jsonl"', "--json", status=1)["cause"]


def test_a_private_run_is_shown_with_a_peers_data(tmp_path, preview):
    assert "--data" in preview(MINI_LLAMA, "private = true", "--json", status=1)["remedy"]
    assert "⟦5" in preview(MINI_LLAMA, "private = true", "--data", tmp_path / "chat.jsonl")


def test_pictures_are_counted(tmp_path, preview):
    write(tmp_path / "pictures/caption.txt", "A red square")
    Image.new("RGB", (8, 8), "red").save(tmp_path / "pictures/a.png")
    printed = preview('preset = "unet-tiny"', 'path = "pictures"')
    assert "Pictures: 1 for training" in printed and "caption.txt" in printed
