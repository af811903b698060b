"""Two peers train `unet-tiny` on coloured shapes. Writes training pictures (left) beside its samples (right).

python -m benchmarks.tasks.diffusion docs/diffusion.png
"""

import argparse
import json
import tempfile
from pathlib import Path

from PIL import Image

from benchmarks.tasks.swarms import toml, train
from distro_swarm.train.data.images import read_images
from distro_swarm.train.data.sources import Source, no_progress
from distro_swarm.train.presets import UNET_PRESETS
from examples.diffusion.draw_shapes import draw_shapes
from tests.harness import Swarm

GAP = 24


def side_by_side(pictures: Path, samples: Image.Image) -> Image.Image:
    shape = UNET_PRESETS["unet-tiny"]
    cell = samples.width // 4
    sheet = Image.new("RGB", (2 * samples.width + GAP, samples.height), "white")
    for _, (number, items) in zip(
        range(16), read_images(Source((pictures,)), no_progress, shape), strict=False
    ):
        enlarged = Image.fromarray(items[0]).resize((cell, cell), Image.Resampling.NEAREST)
        sheet.paste(enlarged, (number % 4 * cell, number // 4 * cell))
    sheet.paste(samples, (samples.width + GAP, 0))
    return sheet


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path)
    parser.add_argument("--rounds", type=int, default=300)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, Swarm(scratch) as swarm:
        draw_shapes(Path(scratch, "shapes"))
        run_file = toml(
            run={"rounds": args.rounds},
            model={"preset": "unet-tiny"},
            data={"path": "shapes"},
            optimizer={"lr": 0.004},
            swarm={"min_peers": 2, "token_cap": 16},
        )
        outcome = train(swarm, "diffusion", run_file, [[], []])
        print(json.dumps(outcome.summary), flush=True)
        samples = Path(scratch, "samples.png")
        swarm.command("generate", "--home", outcome.home, "--out", samples, "--device", "cpu", "--threads", 1)
        side_by_side(Path(scratch, "shapes"), Image.open(samples)).save(args.picture, optimize=True)


if __name__ == "__main__":
    main()
