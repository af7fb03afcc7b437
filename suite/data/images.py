"""A folder of photos, as people keep them. Its subfolders are the classes."""

from __future__ import annotations

import contextlib
import itertools
import os
import unicodedata
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from suite.data.source import items, picture_shape
from suite.errors import UsageError
from suite.schema.case import fingerprint
from suite.schema.messages import Items

ENDINGS = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff"}
MOST_PHOTOS = 2_000_000


class Photos:
    def __init__(self, folder: Path) -> None:
        if not folder.is_dir():
            raise UsageError(f"data.root={folder} is not a folder.")
        found = list(itertools.islice(_photos(folder), MOST_PHOTOS + 1))
        if not 0 < len(found) <= MOST_PHOTOS:
            amount = f"more than {MOST_PHOTOS:,}" if found else "no"
            raise UsageError(f"data.root={folder} holds {amount} photos ({', '.join(sorted(ENDINGS))}).")
        # The same order, whichever system spelled the names.
        names = {path: unicodedata.normalize("NFC", path.relative_to(folder).as_posix()).casefold() for path in found}
        self._paths = sorted(found, key=lambda path: (names[path], path))
        folders = [names[path].rpartition("/")[0].partition("/")[0] for path in self._paths]
        classes = {name: number for number, name in enumerate(sorted(set(folders)))}
        self._labels = [classes[name] for name in folders]
        self.digest = fingerprint([self._labels, [path.stat().st_size for path in self._paths]])

    def draw(self, count: int, shape: tuple[int, ...], rng: np.random.Generator, test: bool) -> Items:
        """Random crops, so that even one photo gives every rank samples of its own."""
        target, chosen = picture_shape(shape), np.resize(rng.permutation(len(self._paths))[:count], count)
        rows, crops = np.empty((count, *target), np.uint8), rng.random((count, 3))
        for number, positions in itertools.groupby(np.argsort(chosen, kind="stable"), chosen.__getitem__):
            photo = _open(self._paths[number], 2 * max(target[1:]))
            for position in positions:
                rows[position] = fitted(_cropped(photo, *crops[position]), target)
        return items(rows, [self._labels[number] for number in chosen])


def _photos(folder: Path) -> Iterator[Path]:
    """A split of a data set is often made of links, so they are followed, to each folder once."""
    seen = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX", "@eaDir")))
        paths = (Path(parent, name) for name in files if not name.startswith("."))
        yield from (path for path in paths if path.suffix.lower() in ENDINGS and path.is_file())


def _open(path: Path, side: int) -> Image.Image:
    try:
        with warnings.catch_warnings(), contextlib.ExitStack() as opened:
            warnings.simplefilter("ignore")
            file = opened.enter_context(Image.open(path))
            file.draft("RGB", (side, side))
            photo = ImageOps.exif_transpose(file)
            if photo.mode == "F":
                raise ValueError("its pixels are floating point, of unknown range. Save it with 8 or 16 bits.")
            if photo.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
                photo = Image.fromarray((np.asarray(photo) >> 8).astype(np.uint8))
            return Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo.convert("RGBA")).convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UsageError(f"{path} cannot be read as a photo: {error}") from None


def _cropped(photo: Image.Image, size: float, across: float, down: float) -> Image.Image:
    side = max(1, round(min(photo.size) * (0.5 + size / 2)))
    left, top = round((photo.width - side) * across), round((photo.height - side) * down)
    return photo.crop((left, top, left + side, top + side))


def fitted(image: Image.Image, shape: tuple[int, int, int]) -> NDArray[np.uint8]:
    channels, height, width = shape
    resized = image.convert("L" if channels == 1 else "RGB").resize((width, height), Image.Resampling.BILINEAR)
    return np.atleast_3d(np.asarray(resized)).transpose(2, 0, 1)
