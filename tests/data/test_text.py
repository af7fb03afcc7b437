import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from suite.data.text import Text
from suite.errors import UnsupportedError, UsageError

TEXT = "Première ligne\n第二行\nx\n"


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "book.txt"

    def read(content):
        path.write_bytes(content)
        return Text(path)

    return read


def windows(text, context=8):
    items = text.draw(20, (context,), np.random.default_rng(0), test=False)
    return [items.content[row * (context + 1) :][:length] for row, length in enumerate(items.labels)]


@pytest.mark.parametrize(
    "saved", [TEXT.replace("\n", "\r\n"), TEXT.replace("\n", "\r"), f"\ufeff{TEXT}", TEXT[:-1], f"\n{TEXT} \n\n"]
)
def test_line_endings_and_a_byte_order_mark_change_nothing(read, saved):
    plain, other = read(TEXT.encode()), read(saved.encode())
    assert (other.digest, windows(other)) == (plain.digest, windows(plain))


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", [TEXT, "plain\n"])
def test_utf_16_is_refused_by_name(read, text, encoding):
    with pytest.raises(UsageError, match=r"book\.txt.*UTF-16"):
        read(text.encode(encoding))


@pytest.mark.parametrize(("content", "message"), [(b"", "no text"), (b" \r\n", "no text"), (b"caf\xe9\n", "UTF-8")])
def test_other_refusals(read, content, message):
    with pytest.raises(UsageError, match=message):
        read(content)


@given(st.binary() | st.text().map(str.encode))
def test_any_bytes_give_windows_with_a_byte_to_predict_or_a_refusal(read, content):
    try:
        drawn = windows(read(content))
    except UsageError as error:
        assert "book.txt" in str(error)
    else:
        assert all(2 <= len(window) <= 9 and window.rstrip(b"\n") in content for window in drawn)


def test_text_does_not_fit_a_model_of_pictures(read):
    with pytest.raises(UnsupportedError):
        read(b"text").draw(1, (1, 28, 28), np.random.default_rng(0), test=False)
