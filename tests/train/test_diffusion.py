import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from distro_swarm.protocol.errors import UserError
from distro_swarm.train.data.images import read_images
from distro_swarm.train.data.sources import Source, no_progress
from distro_swarm.train.presets import UNET_PRESETS
from examples.diffusion.draw_shapes import draw_shapes
from tests.train.runs import build, opened, train

MINI_UNET = 'preset = "unet-tiny"\nimage_size = 8\nwidths = [16]'


def pixels(folder):
    pieces = read_images(Source((folder,)), no_progress, UNET_PRESETS["unet-tiny"])
    return np.concatenate([items for _, items in pieces])


def test_pictures_of_any_kind_become_the_same_squares(tmp_path):
    Image.new("RGB", (40, 20), (128, 128, 128)).save(tmp_path / "a.JPG")
    Image.new("L", (5, 9), 128).save(tmp_path / "b.png")
    Image.new("I;16", (20, 20), 128 << 8).save(tmp_path / "c.png")
    Image.new("RGBA", (20, 20), (0, 0, 0, 127)).save(tmp_path / "d.png")
    Image.new("L", (20, 20), 128).convert("CMYK").save(tmp_path / "e.tiff")
    (tmp_path / "labels.csv").write_text("a,b")
    assert np.array_equal(pixels(tmp_path), np.full((5, 16, 16, 3), 128))


def test_a_photo_is_turned_upright(tmp_path):
    picture, exif = Image.new("L", (16, 16)), Image.Exif()
    picture.paste(255, (0, 0, 16, 8))
    exif[0x0112] = 3  # upside down
    picture.save(tmp_path / "a.png", exif=exif)
    assert pixels(tmp_path)[0, [0, 15], 0, 0].tolist() == [0, 255]


def test_a_folder_without_pictures_or_with_a_broken_one_is_named(tmp_path):
    (tmp_path / "a.txt").write_text("words")
    with pytest.raises(UserError, match="holds no pictures"):
        pixels(tmp_path)
    (tmp_path / "b.png").write_text("words")
    with pytest.raises(UserError, match=r"b\.png is not a readable picture"):
        pixels(tmp_path)


def test_a_unet_learns_exports_to_diffusers_and_starts_a_new_run(tmp_path):
    draw_shapes(tmp_path / "shapes", 60)
    learner = opened(*build(tmp_path, MINI_UNET, 'path = "shapes"', swarm="token_cap = 8"))
    before = learner.evaluate(data=tmp_path / "shapes")
    train(learner, rounds=20)
    assert before.tokens == 60
    assert learner.evaluate(data=tmp_path / "shapes").loss < 0.7 * before.loss
    learner.export(tmp_path / "out")
    pipeline = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "out")
    noise = torch.randn(1, 3, 8, 8)
    torch.testing.assert_close(pipeline.unet(noise, 500).sample, learner.objective.model(noise, 500).sample)
    assert pipeline.scheduler.config.prediction_type == "v_prediction"
    assert Image.open(tmp_path / "out/samples.png").size == (512, 512)
    second = build(tmp_path, f'{MINI_UNET}\nweights = "out"', 'path = "shapes"')
    assert opened(*second).checksum() == learner.checksum()
