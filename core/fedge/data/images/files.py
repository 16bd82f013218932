"""Finding and decoding image files. What a file holds decides, not its extension."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from fedge.errors import FedgeError

# Pillow reads more, but some of them by starting another program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
# A file named like this was meant as an image, so it is counted if it cannot be read.
_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".gif", ".pgm", ".ppm", ".tif", ".tiff", ".webp", ".heic", ".avif"}
_LITTER = (".", "__MACOSX", "@eaDir")


def folders_in(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise FedgeError("the dataset is not a folder; this task reads a folder of images, so unpack any archive")
    return sorted(path for path in folder.iterdir() if path.is_dir() and not path.name.startswith(_LITTER))


def find_folder(root: Path, *names: str) -> Path | None:
    """The first of these that is in `root`, in any letter case."""
    present = {path.name.casefold(): path for path in folders_in(root)}
    return next((present[name] for name in names if name in present), None)


def images_in(folder: Path) -> Iterator[Path]:
    """At any depth, in a fixed order, without the stray files."""
    visited = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        # Links may lead in a circle.
        if (real := os.path.realpath(parent)) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith(_LITTER))
        paths = (Path(parent, name) for name in sorted(files) if not name.startswith(_LITTER))
        yield from (path for path in paths if path.suffix.lower() in _SUFFIXES or _holds_image(path))


def decode(path: Path, size: tuple[int, int]) -> NDArray[np.uint8] | None:
    """Upright RGB, stretched to (height, width, 3). None if the file cannot be read."""
    try:
        with Image.open(path, formats=_FORMATS) as image:
            # JPEG decodes much faster at a fraction of its size. Twice the target leaves the resize its detail.
            image.draft(None, (2 * max(size),) * 2)
            ImageOps.exif_transpose(image, in_place=True)
            return np.asarray(_rgb(image).resize(size[::-1], Image.Resampling.BILINEAR))
    except MemoryError:
        raise
    # Pillow's decoders raise many types on a damaged file.
    except Exception:
        return None


def _holds_image(path: Path) -> bool:
    if not path.is_file():
        return False
    try:
        with Image.open(path, formats=_FORMATS):
            return True
    except Exception:
        return False


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):
        # Pillow would clip 16-bit grey to white.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
