"""First weights are made again from a seed, or from a cached model, and only what matches is kept."""

import shutil
from contextlib import closing

import pytest
import torch
from msgspec.structs import replace

from distro_swarm.core import chores
from distro_swarm.node.create_run import found_run
from distro_swarm.node.worker.chores import Chores
from distro_swarm.protocol.codec import digest
from distro_swarm.protocol.errors import FormatError
from distro_swarm.protocol.manifest import Manifest
from distro_swarm.protocol.origin import HubTensor, Noise, Origin, TensorOrigin
from distro_swarm.store.home import Home
from distro_swarm.train import origins
from distro_swarm.train.runfile import load_run_file
from distro_swarm.train.tensorfile import read_tensors
from tests.train.small_models import save_model

REVISION = "a" * 40


def found(folder, model):
    (folder / "text.txt").write_text("Some words to train on, again and again. " * 400)
    (folder / "run.toml").write_text(
        f'[data]\npath = "text.txt"\n[optimizer]\ncompression = 20\n[model]\n{model}\n'
    )
    with closing(Home(folder / "host")) as home:
        found_run(home, load_run_file(folder / "run.toml"), lambda _: None)
    return home


def recreate(host, folder, **options):
    """A joiner that has only the blobs' indexes. Returns the share of the chunks that it made."""
    reports = []
    with closing(Home(folder)) as home:
        home.adopt(host.manifest)
        for origin in host.manifest.origins:
            home.blobs.put_chunk(host.blobs.chunk(origin.blob))
            Chores(home, reports.append, **options).perform(chores.Recreate(origin.blob))
        wanted = {one for origin in host.manifest.origins for one in host.blobs.index(origin.blob).chunks}
        made = set(home.blobs.all_chunks()) - {origin.blob for origin in host.manifest.origins}
    assert made <= wanted
    return len(made) / len(wanted), reports


def test_random_weights_come_from_their_seeds(tmp_path):
    host = found(tmp_path, 'preset = "tiny"')

    assert recreate(host, tmp_path / "joiner")[0] == 1
    blob = host.manifest.weights
    weights = read_tensors(host.blobs.stream(blob), host.blobs.size([blob]))
    first, second = (weights[f"model.layers.0.self_attn.{name}_proj.weight"].flatten() for name in "qk")
    assert float(first.std()) == pytest.approx(0.02, rel=0.03) and abs(float(first.mean())) < 1e-3
    assert abs(float(torch.corrcoef(torch.stack([first, second]))[0, 1])) < 0.05


def test_a_seed_gives_the_same_bits_in_every_release():
    tensor = TensorOrigin("a", "F32", (3, 1 << 19), Noise(bytes(range(32)), 1.35e-4))
    _, *values = origins.recreated(Origin(bytes(32), (tensor,)), 12 * (1 << 19) + 112, None)

    assert digest(b"".join(values)).hex()[:16] == "c973c60dd4112329"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """A Hugging Face cache that holds the model some/base."""
    folder = tmp_path / "cache" / "models--some--base"
    (folder / "refs").mkdir(parents=True)
    (folder / "refs" / "main").write_text(REVISION)
    save_model(tmp_path, "llama", hidden_size=256)
    shutil.copytree(tmp_path / "base", folder / "snapshots" / REVISION)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return folder / "snapshots" / REVISION / "model.safetensors"


@pytest.mark.parametrize("lora", ["", "lora_rank = 4"])
def test_a_base_model_comes_from_the_cache_where_its_hashes_match(lora, cache, tmp_path):
    host = found(tmp_path, f'name = "some/base"\n{lora}')
    assert recreate(host, tmp_path / "joiner")[0] == 1

    content = bytearray(cache.read_bytes())
    content[len(content) // 2] ^= 1
    cache.write_bytes(content)
    assert 0.5 < recreate(host, tmp_path / "another")[0] < 1


def test_the_hub_is_asked_only_if_the_user_allows_it(cache, tmp_path, monkeypatch):
    host, asked = found(tmp_path, 'name = "some/base"'), []
    elsewhere = cache.rename(tmp_path / "on-the-hub.safetensors")

    def download(*place, revision):
        asked.append((*place, revision))
        return str(elsewhere.resolve(strict=True))

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)

    assert (recreate(host, tmp_path / "a")[0], asked) == (0, [])
    assert recreate(host, tmp_path / "b", uses_hugging_face=True)[0] == 1
    assert asked == [("some/base", "model.safetensors", REVISION)]
    elsewhere.unlink()
    share, reports = recreate(host, tmp_path / "c", uses_hugging_face=True)
    assert share == 0 and "asks the swarm instead" in reports[-1].message


@pytest.mark.parametrize(
    "place",
    [
        ("../etc", REVISION, "model.safetensors"),
        ("a/b/c", REVISION, "model.safetensors"),
        ("https://host/a", REVISION, "model.safetensors"),
        ("a/b", "../..", "model.safetensors"),
        ("a/b", REVISION, "../model.safetensors"),
        ("a/b", REVISION, "model.bin"),
    ],
)
def test_an_origin_cannot_name_another_path(place):
    from tests.ledger.builders import Run

    origin = Origin(bytes(32), (TensorOrigin("a", "F32", (1,), HubTensor(*place, "a")),))
    with pytest.raises(FormatError):
        Manifest.decode(replace(Run().manifest, origins=(origin,)).encode())


def test_an_origin_makes_no_more_than_its_blob_holds():
    huge = Origin(bytes(32), (TensorOrigin("a", "F32", (2**40,), None),))
    with pytest.raises(FormatError, match="size"):
        next(origins.recreated(huge, 1_000, None))


def test_a_wrong_origin_costs_only_time(tmp_path):
    host = found(tmp_path, 'preset = "tiny"')
    (origin,) = host.manifest.origins
    host.manifest = replace(host.manifest, origins=(replace(origin, tensors=origin.tensors[1:]),))

    assert recreate(host, tmp_path / "joiner")[0] == 0
