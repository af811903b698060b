"""A folder of pictures to square arrays."""

import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ...protocol.errors import UserError
from ..extras import require
from ..presets import UNetShape
from .shards import Items
from .sources import Progress, Source

log = logging.getLogger(__name__)

IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff", ".ppm"}


def read_images(source: Source, progress: Progress, shape: UNetShape) -> Iterator[tuple[int, Items]]:
    require("PIL", "Reading pictures")
    files = source.files()
    paths = [path for path in files if path.suffix.lower() in IMAGE_SUFFIXES]
    if not paths:
        raise UserError(f"{source} holds no pictures.", "Use a folder of PNG, JPEG or WebP files.")
    if others := sorted(set(files) - set(paths)):
        log.warning(
            "Skipped %d files that are not in a known picture format, such as %r.",
            len(others),
            str(others[0]),
        )
    for number, path in enumerate(paths):
        yield number, _pixels(path, shape)
        progress("Reading pictures", number + 1, len(paths))


def _pixels(path: Path, shape: UNetShape) -> Items:
    """Upright, on white, cropped to its middle: (1, size, size, channels) bytes."""
    from PIL import Image, ImageOps

    size = shape.image_size
    try:
        with Image.open(path) as opened:
            opened.draft(None, (2 * size, 2 * size))  # lets JPEG skip the detail that resizing would drop
            image = ImageOps.exif_transpose(opened)
            if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip to white
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(
            f"{path} is not a readable picture: {error!s:.200}.", "Replace or remove it."
        ) from None
    fitted = ImageOps.fit(
        image.convert("RGB" if shape.channels == 3 else "L"), (size, size), Image.Resampling.LANCZOS
    )
    return np.asarray(fitted).reshape(1, size, size, shape.channels)
