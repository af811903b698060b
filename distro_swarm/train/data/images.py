"""A folder of pictures to square arrays."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ...protocol.errors import UserError
from ..presets import UNetShape
from ..requirements import require
from .downloads import CUT_SHORT, check_download
from .notes import count, note
from .shards import Items
from .sources import PAST_LIMIT, Progress, Source

IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff", ".ppm"}


def read_images(source: Source, progress: Progress, shape: UNetShape) -> Iterator[tuple[int, Items]]:
    require("PIL", "Reading pictures")
    files = source.files(note)
    paths = [path for path in files if path.suffix.lower() in IMAGE_SUFFIXES]
    if not paths:
        raise UserError(f"{source} holds no pictures.", "Use a folder of PNG, JPEG or WebP files.")
    for path in files:
        is_picture = path.suffix.lower() in IMAGE_SUFFIXES
        check_download(path, may_be_html=not is_picture)
        if not is_picture:
            note("Files left out because they are not in a known picture format", path)
    if source.limit and len(paths) > source.limit:
        note(PAST_LIMIT, source)
        del paths[source.limit :]
    for number, path in enumerate(paths):
        yield number, _pixels(path, shape)
        count("pictures")
        progress("Reading pictures", number + 1, len(paths))


def _pixels(path: Path, shape: UNetShape) -> Items:
    """Upright, on white, cropped to its middle: (1, size, size, channels) bytes."""
    from PIL import Image, ImageOps

    size = shape.image_size
    try:
        with Image.open(path) as opened:
            if getattr(opened, "is_animated", False):
                note("Pictures whose later frames are left out", path)
            opened.draft(None, (2 * size, 2 * size))  # lets JPEG skip the detail that resizing would drop
            image = ImageOps.exif_transpose(opened)
            if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip to white
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(
            f"{path} is not a readable picture: {error!s:.200}.", f"Replace or remove it. {CUT_SHORT}"
        ) from None
    fitted = ImageOps.fit(
        image.convert("RGB" if shape.channels == 3 else "L"), (size, size), Image.Resampling.LANCZOS
    )
    return np.asarray(fitted).reshape(1, size, size, shape.channels)
