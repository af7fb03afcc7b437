import gzip
import struct
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from suite.data import idx
from suite.errors import UsageError

IMAGES = arrays(np.uint8, array_shapes(min_dims=3, max_dims=3, max_side=4))
PACKERS = st.sampled_from([bytes, lambda content: gzip.compress(content, mtime=0)])


def header(*shape, kind=0x08):
    return bytes([0, 0, kind, len(shape)]) + struct.pack(f">{len(shape)}I", *shape)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("idx") / "images.gz"

    def read(content):
        path.write_bytes(content)
        return idx.read(path, 3)

    return read


@given(IMAGES, PACKERS)
def test_gzipped_or_not_whatever_the_name(read, images, pack):
    np.testing.assert_array_equal(read(pack(header(*images.shape) + images.tobytes())), images, strict=True)


@given(IMAGES, PACKERS, st.data())
def test_a_file_cut_anywhere_is_refused_by_name(read, images, pack, data):
    whole = pack(header(*images.shape) + images.tobytes())
    with pytest.raises(UsageError, match=r"images\.gz"):
        read(whole[: data.draw(st.integers(0, len(whole) - 1))])


@given(st.sampled_from([b"", b"\x1f\x8b\x08", b"\0\0\x08\x03", header(1, 2, 2)]), st.binary(max_size=24), PACKERS)
def test_any_bytes_give_images_or_a_refusal(read, start, rest, pack):
    try:
        images = read(pack(start + rest))
    except UsageError as error:
        assert "images.gz" in str(error)
    else:
        assert header(*images.shape) + images.tobytes() == start + rest


@given(IMAGES, st.data())
def test_damaged_compression_never_gives_other_images(read, images, data):
    packed = bytearray(gzip.compress(header(*images.shape) + images.tobytes(), mtime=0))
    packed[data.draw(st.integers(0, len(packed) - 1))] ^= data.draw(st.integers(1, 255))
    try:
        np.testing.assert_array_equal(read(packed), images)
    except UsageError as error:
        assert "images.gz" in str(error)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (header(20) + bytes(20), "not an IDX file of images"),
        (header(1, 1, 1, kind=0x0D) + bytes(4), "not an IDX file of images"),
        (b"<!DOCTYPE html><html>Not found</html>", "not an IDX file of images"),
        (header(0, 28, 28), "declares 0 bytes"),
        (header(2**32 - 1, 2**32 - 1, 28), "must hold from 1 to"),
        (header(2, 2, 2) + bytes(5), "holds 5 of 8 bytes"),
    ],
)
def test_refusals_say_why(read, content, message):
    with pytest.raises(UsageError, match=message):
        read(content)


@pytest.mark.parametrize("shape", [(1, 28, 28), (2**20, 2**10, 2**10), (2**10, 2**10, 2**10)])
def test_memory_follows_neither_a_bomb_nor_a_false_header(read, shape):
    """The bomb unpacks to 256 MiB. The last header claims as much as is allowed, and has nothing behind it."""
    bomb = gzip.compress(bytes(2**20)) * 256 if shape[0] != 2**10 else b""
    content = gzip.compress(header(*shape)) + bomb
    tracemalloc.start()
    try:
        with pytest.raises(UsageError):
            read(content)
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()
