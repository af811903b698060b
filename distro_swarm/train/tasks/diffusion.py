"""Denoising diffusion on pictures, with a diffusers UNet."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...optim.transfers import upload
from ...protocol.errors import FormatError
from ...protocol.limits import MIB
from ..data.dealt import Place, sampler_for
from ..data.images import read_images
from ..data.sampling import Draw
from ..data.shards import Items
from ..data.sources import Source
from ..presets import UNetShape
from ..requirements import require
from ..shapes_only import shapes_only
from ..spec import UNetSpec
from .objective import Draft, Encoder, ExportOptions, Objective, Opening, spread

NOISE_LEVELS = 1_000
SAMPLING_STEPS = 50
EVALUATION_BATCH = 16
GRID_SIDE = 4


class NoisyBatch(NamedTuple):
    images: Tensor  # (samples, channels, size, size) in [-1, 1]
    noise: Tensor  # likewise
    levels: Tensor  # (samples,)


def _unet(shape: UNetShape) -> Any:
    require("diffusers", "A diffusion run")
    from diffusers import UNet2DModel

    return UNet2DModel(
        sample_size=shape.image_size,
        in_channels=shape.channels,
        out_channels=shape.channels,
        layers_per_block=shape.layers,
        block_out_channels=shape.widths,
        down_block_types=("DownBlock2D",) * len(shape.widths),
        up_block_types=("UpBlock2D",) * len(shape.widths),
        norm_num_groups=8,
        attention_head_dim=None,  # one head, in the middle block only
    )


def picture_encoder(shape: UNetShape) -> Encoder:
    per_shard = max(1, 2 * MIB // (shape.image_size**2 * shape.channels))
    return Encoder(partial(read_images, shape=shape), per_shard, 1, lambda items: (len(items), len(items)))


def draft_unet(shape: UNetShape) -> Draft:
    return Draft(UNetSpec(shape), _unet(shape), {}, picture_encoder(shape))


class DiffusionObjective(Objective):
    """A token is one picture."""

    model: Any

    def __init__(self, spec: UNetSpec, opening: Opening) -> None:
        self._shape = spec.shape
        with shapes_only():
            opening.check_size(sum(parameter.numel() for parameter in _unet(spec.shape).parameters()))
        self.model = _unet(spec.shape)
        from diffusers import DDIMScheduler

        # Predicting velocity keeps the noisiest steps useful, so pictures take shape early in a run.
        self._scheduler = DDIMScheduler(
            NOISE_LEVELS,
            beta_schedule="squaredcos_cap_v2",
            prediction_type="v_prediction",
            timestep_spacing="trailing",
        )
        self.encoder = picture_encoder(spec.shape)
        corpus = opening.corpus(self.encoder)
        self._sampler = sampler_for(corpus, self._checked, 1)
        self._held_out = None if corpus.held_out is None else self._checked(corpus.held_out)

    def _checked(self, items: Items) -> Items:
        size = self._shape.image_size
        if items.dtype != np.uint8 or items.shape[1:] != (size, size, self._shape.channels):
            raise FormatError("a shard does not hold this model's pictures")
        return items

    def batch(self, draw: Draw, numbers: range) -> NoisyBatch:
        picks = (self._sampler.sample(draw, number) for number in numbers)
        pictures = [shard[(at.number if isinstance(at, Place) else at) % len(shard)] for shard, at in picks]
        return _noisy(pictures, [draw.number("noise", draw.slot, number) for number in numbers])

    def loss(self, batch: NoisyBatch) -> tuple[Tensor, int]:
        images, noise, levels = (upload(part, self.device) for part in batch)
        guess = self.model(self._scheduler.add_noise(images, noise, levels), levels).sample
        velocity = self._scheduler.get_velocity(images, noise, levels)
        return F.mse_loss(guess.float(), velocity) * len(images), len(images)

    def held_out(self, samples: int | None) -> Iterator[NoisyBatch]:
        return iter(()) if self._held_out is None else _batches(self._held_out, samples)

    def batches_of(self, items: Items, samples: int | None) -> Iterator[NoisyBatch]:
        return _batches(self._checked(items), samples)

    def batches_in(self, source: Source, samples: int | None) -> Iterator[NoisyBatch]:
        for block in picture_encoder(self._shape).blocks(source, only_first=samples is not None):
            yield from _batches(block, samples)

    def quick_samples(self, parameters: int) -> int:
        return max(EVALUATION_BATCH, 2**15 // self._shape.image_size**2)

    def _pipeline(self) -> Any:
        from diffusers import DDIMPipeline

        pipeline = DDIMPipeline(self.model, self._scheduler)
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    def draw_pictures(self, path: Path | BinaryIO, seed: int = 0) -> None:
        """Writes a PNG grid of new pictures, enlarged if they are too small to see."""
        from diffusers.utils import make_image_grid
        from PIL import Image

        generator = torch.Generator().manual_seed(seed)
        drawn = self._pipeline()(GRID_SIDE**2, generator=generator, num_inference_steps=SAMPLING_STEPS)
        grid = make_image_grid(drawn.images, GRID_SIDE, GRID_SIDE)
        scale = max(1, 128 // self._shape.image_size)
        grid.resize((grid.width * scale, grid.height * scale), Image.Resampling.NEAREST).save(path, "PNG")

    def export(self, folder: Path, options: ExportOptions) -> None:
        self.draw_pictures(folder / "samples.png")
        self.model.type(options.dtype)
        self._pipeline().save_pretrained(folder)

    def card_metadata(self, options: ExportOptions) -> dict[str, str]:
        return {"library_name": "diffusers", "pipeline_tag": "unconditional-image-generation"}


def _batches(pictures: Items, samples: int | None) -> Iterator[NoisyBatch]:
    for indices in spread(len(pictures), samples, EVALUATION_BATCH):
        yield _noisy([pictures[index] for index in indices], indices)


def _noisy(pictures: Sequence[Items], seeds: Sequence[int]) -> NoisyBatch:
    images = torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2).contiguous() / 127.5 - 1
    generators = [np.random.default_rng(seed) for seed in seeds]
    noise = np.stack([generator.standard_normal(images.shape[1:], np.float32) for generator in generators])
    levels = [int(generator.integers(NOISE_LEVELS)) for generator in generators]
    return NoisyBatch(images, torch.from_numpy(noise), torch.tensor(levels))
