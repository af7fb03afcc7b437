"""Whose a file is, and which line is named."""

import os

import pytest

from suite import callers

PACKAGES = "/opt/env/lib/python3.10/site-packages"


@pytest.mark.parametrize(
    ("file", "owner"),
    [
        ("/paddle/suite/train.py", callers.USER),
        (f"{PACKAGES}/suite/models/mlp.py", callers.USER),
        (f"{PACKAGES}/paddlenlp/trainer.py", callers.LIBRARY),
        (f"{PACKAGES}/paddle/nn/clip.py", callers.PADDLE),
        ("/opt/env/lib/python3.10/queue.py", callers.PYTHON),
        (os.__file__, callers.PYTHON),
        (f"{PACKAGES}/suite/patches.py", callers.SUITE),
        (callers.__file__, callers.SUITE),
    ],
)
def test_whose_a_file_is(file, owner):
    assert callers.owner(file) == owner


def test_the_users_line_is_preferred_to_a_nearer_one_of_a_library():
    files = f"{PACKAGES}/paddle/nn/clip.py", f"{PACKAGES}/paddlenlp/trainer.py", "/home/ann/a.py", "/home/ann/b.py"
    frames = [f'  File "{file}", line {number} in f\n' for number, file in enumerate(files, 1)]
    assert str(callers.line_in("".join(frames))) == "/home/ann/a.py:3"
    assert str(callers.line_in("".join(frames[:2]))) == "paddlenlp/trainer.py:2"
    assert callers.line_in("") is None


def test_a_line_comes_with_its_source():
    line = callers.line()
    assert callers.sources([line, None])[line.file].splitlines()[line.number - 1].endswith("callers.line()")
