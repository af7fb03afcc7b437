import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from suite.data.images import Photos
from suite.errors import UnsupportedError, UsageError


def save(path, mode="RGB", colour=(200, 100, 50), **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new(mode, (12, 9), colour).save(path, **options)
    return path


def drawn(folder, count=1, shape=(3, 4, 4)):
    items = Photos(folder).draw(count, shape, np.random.default_rng(0), test=False)
    return np.frombuffer(items.content, np.uint8).reshape(count, *items.shape), items.labels


@pytest.mark.parametrize(
    ("name", "mode", "colour", "expected"),
    [
        ("IMG_0001.JPG", "RGB", (200, 100, 50), (200, 100, 50)),
        ("print.jpeg", "CMYK", (0, 255, 255, 0), (255, 0, 0)),
        ("grey.jpg", "L", 90, (90, 90, 90)),
        ("fax.tif", "1", 1, (255, 255, 255)),
        ("clear.png", "RGBA", (0, 0, 0, 0), (255, 255, 255)),
        ("half.png", "LA", (0, 128), (127, 127, 127)),
        ("palette.gif", "P", (200, 100, 50), (200, 100, 50)),
        ("deep.png", "I;16", 0x8000, (128, 128, 128)),
        ("deep.tiff", "I;16B", 0x4040, (64, 64, 64)),
        ("花 (1).webp", "RGB", (200, 100, 50), (200, 100, 50)),
    ],
)
def test_photos_of_every_kind_keep_their_colour(tmp_path, name, mode, colour, expected):
    save(tmp_path / name, mode, colour)
    np.testing.assert_allclose(drawn(tmp_path)[0].mean((0, 2, 3)), expected, atol=3)


def test_floating_point_pixels_are_refused_since_their_range_is_unknown(tmp_path):
    save(tmp_path / "scan.tif", "F", 0.5)
    with pytest.raises(UsageError, match=r"scan\.tif.*8 or 16 bits"):
        drawn(tmp_path)


def test_a_phone_held_upside_down(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 3
    Image.linear_gradient("L").save(tmp_path / "phone.jpg", exif=exif)
    ((picture,),), _ = drawn(tmp_path, shape=(1, 4, 4))
    assert picture[0, 0] > picture[-1, 0]


def test_top_folders_are_classes_and_strays_are_passed_over(tmp_path):
    root = tmp_path / "photos"
    save(root / "Cats/2024/a.png", "L", 0)
    save(root / "dogs/a.png", "L", 100)
    (root / "linked").symlink_to(save(tmp_path / "elsewhere/a.png", "L", 200).parent)
    (root / "dogs/loop").symlink_to(root)
    digest = Photos(root).digest
    for stray in "Thumbs.db", ".DS_Store", "dogs/._a.png", "notes.txt", ".trash/a.png", "__MACOSX/a.png", "b.png/x":
        (root / stray).parent.mkdir(exist_ok=True)
        (root / stray).write_text("not a photo")
    rows, labels = drawn(root, 3)
    assert dict(zip(labels, rows.mean((1, 2, 3)), strict=True)) == {0: 0, 1: 100, 2: 200}
    assert Photos(root).digest == digest


def test_one_photo_gives_samples_that_differ(tmp_path):
    Image.radial_gradient("L").save(tmp_path / "only.png")
    assert len({row.tobytes() for row in drawn(tmp_path, 16)[0]}) == 16


def test_refusals_name_the_place(tmp_path):
    with pytest.raises(UsageError, match="holds no photos"):
        Photos(tmp_path)
    path = save(tmp_path / "cut.jpg")
    with pytest.raises(UsageError, match=r"cut\.jpg is not a folder"):
        Photos(path)
    with pytest.raises(UnsupportedError, match=r"shape \[17\]"):
        drawn(tmp_path, shape=(17,))
    path.write_bytes(path.read_bytes()[:-12])
    with pytest.raises(UsageError, match=r"cut\.jpg cannot be read"):
        drawn(tmp_path)


@settings(max_examples=300)
@given(st.sampled_from(["JPEG", "PNG", "GIF", "BMP", "TIFF", "WEBP"]), st.data())
def test_a_damaged_photo_is_read_or_refused_by_name(tmp_path, kind, data):
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    Image.new("RGB", (6, 5), "red").save(file, kind, exif=exif)
    content = bytearray(file.getvalue())
    for position, value in data.draw(st.lists(st.tuples(st.integers(0, len(content) - 1), st.integers(0, 15)))):
        content[position] = value
    (tmp_path / "damaged.jpg").write_bytes(content)
    try:
        assert drawn(tmp_path)[0].shape == (1, 3, 4, 4)
    except UsageError as error:
        assert "damaged.jpg" in str(error)
