"""A text file, as lines of UTF-8 bytes. Lines differ in length, so batches are ragged."""

from __future__ import annotations

import hashlib
from pathlib import Path

import numpy as np

from suite.data.source import items
from suite.errors import UnsupportedError, UsageError
from suite.schema.messages import Items

MOST_BYTES = 256 * 2**20
REMEDY = "If it is UTF-16, GBK or another encoding, save it again as UTF-8."


class Text:
    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise UsageError(f"data.root={path} is not a file.")
        if path.stat().st_size > MOST_BYTES:
            raise UsageError(f"{path} is larger than the limit of {MOST_BYTES >> 20} MiB.")
        try:
            text = path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise UsageError(f"{path} is not UTF-8 text, at byte {error.start}. {REMEDY}") from None
        except OSError as error:
            raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
        if "\0" in text:
            raise UsageError(f"{path} is not UTF-8 text: it holds zero bytes. {REMEDY}")
        self._lines = [f"{line.rstrip()}\n".encode() for line in text.split("\n") if line.strip()]
        if not self._lines:
            raise UsageError(f"{path} holds no text.")
        self.digest = hashlib.sha256(b"".join(self._lines)).hexdigest()[:16]

    def draw(self, count: int, shape: tuple[int, ...], rng: np.random.Generator, test: bool) -> Items:
        """Windows of one byte more than the model's context, with their lengths as labels."""
        if len(shape) != 1:
            raise UnsupportedError(f"Text does not fit a model whose input has shape {list(shape)}.")
        width = shape[0] + 1
        rows, lengths = np.zeros((count, width), np.uint8), []
        for row, number in zip(rows, rng.integers(len(self._lines), size=count), strict=True):
            line = self._lines[number]
            window = line[rng.integers(len(line) - 1) :][:width]
            row[: len(window)] = np.frombuffer(window, np.uint8)
            lengths.append(len(window))
        return items(rows, lengths)
