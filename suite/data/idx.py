"""The IDX format of MNIST: a type code, big-endian dimensions, then the bytes."""

from __future__ import annotations

import gzip
import io
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from suite.errors import UsageError

MOST_BYTES = 2**30
"""After decompression. The header is checked first, so a larger file is never unpacked."""
UNSIGNED_BYTES = 0x08
CHUNK = 2**22


def read(path: Path, dimensions: int) -> NDArray[np.uint8]:
    try:
        with path.open("rb") as file:
            # By content, not by name: browsers unpack downloads and keep the ending.
            packed = file.peek(2)[:2] == b"\x1f\x8b"
            return _parse(gzip.GzipFile(fileobj=file) if packed else file, path, dimensions)
    except EOFError:
        raise UsageError(f"{path} is truncated: its compressed data ends early.") from None
    except (OSError, zlib.error) as error:
        raise UsageError(f"{path} cannot be read: {error}.") from None


def _parse(stream: io.BufferedIOBase, path: Path, dimensions: int) -> NDArray[np.uint8]:
    header = stream.read(4 + 4 * dimensions)
    if len(header) < 4 + 4 * dimensions or header[:4] != bytes([0, 0, UNSIGNED_BYTES, dimensions]):
        raise UsageError(f"{path} is not an IDX file of {'images' if dimensions == 3 else 'labels'}.")
    shape = struct.unpack(f">{dimensions}I", header[4:])
    size = math.prod(shape)
    if not 0 < size <= MOST_BYTES:
        raise UsageError(f"{path} declares {size:,} bytes of data. It must hold from 1 to {MOST_BYTES:,}.")
    content = bytearray()  # in chunks, since one read would allocate all that a false header claims
    while chunk := stream.read(min(CHUNK, size - len(content))):
        content += chunk
    if len(content) < size:
        raise UsageError(f"{path} is truncated: it holds {len(content):,} of {size:,} bytes.")
    if stream.read(1):
        raise UsageError(f"{path} holds more than the {size:,} bytes that it declares.")
    return np.frombuffer(content, np.uint8).reshape(shape)


def find(folder: Path, split: str, part: str) -> Path | None:
    pattern = re.compile(rf"{split}-{part}[-.]idx\d-ubyte(\.gz)?", re.IGNORECASE)
    return next((path for path in sorted(folder.iterdir()) if pattern.fullmatch(path.name) and path.is_file()), None)
