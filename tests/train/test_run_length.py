import pytest

from distro_bootstrap.main import main
from distro_swarm.store.blobs import BlobStore
from distro_swarm.train.prepare import build_manifest
from distro_swarm.train.runfile import load_run_file
from tests.train.runs import TEXT, build
from tests.train.small_models import save_model


@pytest.mark.parametrize("epochs", [0.5, 3, 400])
def test_a_fine_tune_from_init_lasts_that_many_epochs(epochs, tmp_path):
    save_model(tmp_path, "llama", hidden_size=128)
    (tmp_path / "text.txt").write_text(TEXT)
    flags = ["--model", tmp_path / "base", "--data", tmp_path / "text.txt", "--lora", 16, "--epochs", epochs]
    assert main(["init", *map(str, [tmp_path / "run.toml", *flags])]) == 0

    manifest = build_manifest(load_run_file(tmp_path / "run.toml"), BlobStore(tmp_path / "blobs"))

    rules, [part] = manifest.rules, manifest.sources[0].parts
    assert rules.rounds * rules.batch_tokens / part.tokens == pytest.approx(epochs, 0.04)
    assert rules.rounds >= 40 and manifest.task["model"]["lora"]["rank"] == 16


def test_init_says_what_leaves_a_private_peer(tmp_path, capsys):
    assert main(["init", str(tmp_path / "run.toml"), "--private"]) == 0

    said = capsys.readouterr().out
    assert "Anyone who has the run's address" in said and "held-out" in said and "--epsilon" in said


def test_a_small_stream_is_not_all_held_out(tmp_path):
    [source] = build(tmp_path, data='path = "text.txt"\nstream = true')[0].sources

    assert source.is_whole and source.parts[0].tokens > 0.8 * len(TEXT)
