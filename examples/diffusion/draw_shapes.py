"""Fills a folder with pictures to try diffusion on: a red disc, a green square or a blue triangle, on black.

python draw_shapes.py shapes
"""

import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

SIZE = 64


def draw_shapes(folder: Path, count: int = 2_000) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    chance = random.Random(0)
    for number in range(count):
        picture = Image.new("RGB", (SIZE, SIZE))
        pen = ImageDraw.Draw(picture)
        side = chance.randint(SIZE // 2, SIZE * 3 // 4)
        left, top = chance.randrange(SIZE - side), chance.randrange(SIZE - side)
        right, bottom = left + side, top + side
        if number % 3 == 0:
            pen.ellipse((left, top, right, bottom), "#ff4030")
        elif number % 3 == 1:
            pen.rectangle((left, top, right, bottom), "#30d050")
        else:
            pen.polygon([(left, bottom), (right, bottom), (left + side / 2, top)], "#4080ff")
        picture.save(folder / f"{number:04}.png")


if __name__ == "__main__":
    draw_shapes(Path(sys.argv[1]))
