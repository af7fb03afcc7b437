"""The readers in `paddle.dataset` that upstream's files use, without their downloads."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from suite.data import idx
from suite.patches import Patches
from suite.schema.case import Case
from suite.trace.arrays import Array

Reader = Callable[[], Iterator[tuple[Array, int]]]
SYNTHETIC_SAMPLES = 1024


def install(case: Case) -> set[str]:
    """Returns a set that fills with the names of those that the file takes synthetic samples from."""
    made_up: set[str] = set()

    def synthetic(name: str, split: int, size: int, classes: int) -> Callable[..., Reader]:
        def samples() -> Iterator[tuple[Array, int]]:
            rng = np.random.default_rng([case.seed, 2 + split])
            for _ in range(SYNTHETIC_SAMPLES):
                yield rng.random(size, np.float32) * 2 - 1, int(rng.integers(classes))

        def reader(*arguments: Any, **options: Any) -> Reader:
            made_up.add(f"paddle.dataset.{name}")
            return samples

        return reader

    patches, mnist, flowers = Patches("data sets"), paddle.dataset.mnist, paddle.dataset.flowers
    for split, name in enumerate(["train", "test", "valid"]):
        patches.set(flowers, name, synthetic("flowers", split, 3 * 224 * 224, 102))
    for module in mnist, flowers:
        patches.set(module, "fetch", lambda: None)
    for split, (name, prefix) in enumerate({"train": "train", "test": "t10k"}.items()):
        if case.data.name != "mnist":
            patches.set(mnist, name, synthetic("mnist", split, 28 * 28, 10))
        elif case.data.root:
            patches.set(mnist, name, functools.partial(_digits, Path(case.data.root), prefix))
    return made_up


def _digits(folder: Path, split: str) -> Reader:
    def samples() -> Iterator[tuple[Array, int]]:
        present = split if idx.find(folder, split, "images") else "train"
        images, labels = (idx.find(folder, present, part) for part in ("images", "labels"))
        assert images and labels  # the command has checked the folder
        for image, label in zip(idx.read(images, 3), idx.read(labels, 1), strict=True):
            yield image.reshape(-1).astype(np.float32) / 255 * 2 - 1, int(label)

    return samples
