import gzip
import hashlib
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from suite.data import mnist
from suite.errors import UsageError

IMAGES, LABELS = "train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz"
PLAIN = {
    IMAGES: struct.pack(">4I", 0x803, 6, 4, 4) + np.repeat(np.arange(6, dtype=np.uint8) * 40, 16).tobytes(),
    LABELS: struct.pack(">2I", 0x801, 6) + bytes(range(6)),
}
FILES = {name: gzip.compress(content) for name, content in PLAIN.items()}
CHECKSUMS = {name: hashlib.md5(content).hexdigest() for name, content in FILES.items()}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return tmp_path / "cache"


@pytest.fixture
def mirror():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(name := self.path.lstrip("/"))
            self.send_response(200 if name in server.files else 404)
            self.end_headers()
            self.wfile.write(server.files.get(name, b""))

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.asked, server.url = dict(FILES), [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def folder_of(path, files):
    path.mkdir()
    for name, content in files.items():
        (path / name).write_bytes(content)
    return path


def test_it_is_downloaded_once_however_many_ask(mirror):
    with ThreadPoolExecutor(4) as pool:
        (folder,) = set(pool.map(lambda _: mnist.downloaded(mirror.url, CHECKSUMS), range(4)))
    assert mirror.asked == [IMAGES, LABELS]
    assert mnist.Mnist(folder).train[1].tolist() == list(range(6))


def test_a_damaged_file_in_the_cache_is_fetched_again(mirror):
    path = mnist.downloaded(mirror.url, CHECKSUMS) / LABELS
    path.write_bytes(FILES[LABELS][:9])
    mnist.downloaded(mirror.url, CHECKSUMS)
    assert (mirror.asked[2:], path.read_bytes()) == ([LABELS], FILES[LABELS])


@pytest.mark.parametrize(("files", "message"), [({IMAGES: b"Please log in"}, "checksum"), ({}, "404")])
def test_a_wrong_answer_is_refused_and_not_kept(mirror, cache, files, message):
    mirror.files = files
    with pytest.raises(UsageError, match=rf"{IMAGES}.*{message}.*data\.root=FOLDER"):
        mnist.downloaded(mirror.url, CHECKSUMS)
    assert not list(cache.rglob("*.gz"))


def test_offline_says_which_files_to_bring():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # ours, and not listening
        with pytest.raises(UsageError, match=rf"cannot be downloaded.*Put {IMAGES}.*data\.root=FOLDER"):
            mnist.downloaded(f"http://127.0.0.1:{closed.getsockname()[1]}", CHECKSUMS)


def test_unpacked_and_renamed_files_are_the_same_data(tmp_path):
    unpacked = {name.removesuffix(".gz").replace("-idx", ".idx"): content for name, content in PLAIN.items()}
    one, other = (mnist.Mnist(folder_of(tmp_path / n, files)) for n, files in (("a", FILES), ("b", unpacked)))
    assert one.digest == other.digest


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 8, 8), (784,)])
def test_images_keep_their_labels_at_any_input_shape(tmp_path, shape):
    drawn = mnist.Mnist(folder_of(tmp_path / "a", FILES)).draw(5, shape, np.random.default_rng(0), test=False)
    rows = np.frombuffer(drawn.content, np.uint8).reshape(5, np.prod(shape))
    assert len(set(drawn.labels)) == 5
    assert [set(row) for row in rows] == [{40 * label} for label in drawn.labels]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({IMAGES: FILES[IMAGES]}, "has no train-labels-idx1-ubyte"),
        ({IMAGES: FILES[LABELS], LABELS: FILES[IMAGES]}, "not an IDX file of images"),
        (FILES | {LABELS: struct.pack(">2I", 0x801, 1) + b"\0"}, "holds 6 images, but .* holds 1 labels"),
    ],
)
def test_a_folder_that_is_not_mnist(tmp_path, files, message):
    with pytest.raises(UsageError, match=message):
        mnist.Mnist(folder_of(tmp_path / "a", files))
