"""MNIST, or any data set saved as it is."""

from __future__ import annotations

import hashlib
import urllib.request
from http.client import HTTPException
from pathlib import Path

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray
from PIL import Image

from suite import cache
from suite.data import idx
from suite.data.images import fitted
from suite.data.source import items, picture_shape
from suite.errors import UsageError
from suite.schema.messages import Items

MIRROR = "https://dataset.bj.bcebos.com/mnist"
"""Paddle's own. The checksums are those in `paddle.vision.datasets.MNIST`."""
MD5 = {
    "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
    "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
    "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
    "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
}
MOST_DOWNLOADED = 16 * 2**20
Split = tuple[NDArray[np.uint8], NDArray[np.uint8]]


class Mnist:
    def __init__(self, folder: Path) -> None:
        if not folder.is_dir():
            raise UsageError(f"data.root={folder} is not a folder.")
        self.train = _split(folder, "train")
        self.test = _split(folder, "t10k") if idx.find(folder, "t10k", "images") else self.train
        self.digest = (
            hashlib.sha256(self.train[0].data).hexdigest()[:8] + hashlib.sha256(self.train[1].data).hexdigest()[:8]
        )

    def draw(self, count: int, shape: tuple[int, ...], rng: np.random.Generator, test: bool) -> Items:
        images, labels = self.test if test else self.train
        chosen, target = rng.permutation(len(images))[:count], picture_shape(shape)
        return items(np.stack([fitted(Image.fromarray(image), target) for image in images[chosen]]), labels[chosen])


def _split(folder: Path, split: str) -> Split:
    arrays, paths = [], []
    for part, dimensions in ("images", 3), ("labels", 1):
        path = idx.find(folder, split, part)
        if path is None:
            raise UsageError(f"data.root={folder} has no {split}-{part}-idx{dimensions}-ubyte, gzipped or not.")
        arrays.append(idx.read(path, dimensions))
        paths.append(path)
    images, labels = arrays
    if len(images) != len(labels):
        raise UsageError(f"{paths[0]} holds {len(images)} images, but {paths[1]} holds {len(labels)} labels.")
    return images, labels


def downloaded(mirror: str = MIRROR, checksums: dict[str, str] = MD5) -> Path:
    """The cached download, fetched first if need be."""
    folder = cache.folder("mnist")
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        for name, checksum in checksums.items():
            path = folder / name
            if not path.exists() or _md5(path.read_bytes()) != checksum:
                path.write_bytes(_fetch(f"{mirror}/{name}", checksum))
    return folder


def _fetch(url: str, checksum: str) -> bytes:
    remedy = f"Put {', '.join(MD5)} in a folder, and pass data.root=FOLDER."
    try:
        with urllib.request.urlopen(url, timeout=15) as response:
            content: bytes = response.read(MOST_DOWNLOADED)
    except (OSError, HTTPException) as error:
        raise UsageError(f"MNIST cannot be downloaded from {url} ({error}). {remedy}") from None
    if _md5(content) != checksum:
        raise UsageError(f"{url} does not have MNIST's checksum. {remedy}")
    return content


def _md5(content: bytes) -> str:
    return hashlib.md5(content, usedforsecurity=False).hexdigest()
