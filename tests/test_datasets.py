import functools
import gzip
import hashlib
import http.server
import threading

import numpy as np
import pytest

import nbtrain
from nbtrain.datasets import _fashion


def test_digits():
    train, test = nbtrain.datasets.digits()
    labels = np.concatenate([train["label"], test["label"]])
    assert np.bincount(labels).tolist() == [178, 182, 177, 183, 181, 182, 181, 179, 174, 180]
    assert (train["image"].dtype, train["image"].min(), train["image"].max()) == (np.float32, 0, 1)


@pytest.fixture
def publisher(tmp_path, monkeypatch):
    """A server on loopback with four tiny files, in place of the real publisher."""
    served, requests = tmp_path / "served", []
    served.mkdir()
    for name in list(_fashion.CHECKSUMS):
        shape = (3, 28, 28) if "images" in name else (3,)
        content = bytes([0, 0, 8, len(shape)]) + np.array(shape, ">u4").tobytes()
        content += np.full(shape, 255 if "images" in name else 7, np.uint8).tobytes()
        (served / f"{name}.gz").write_bytes(gzip.compress(content))
        monkeypatch.setitem(_fashion.CHECKSUMS, name, hashlib.sha256(content).hexdigest())

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *details):
            requests.append(self.path)

    handler = functools.partial(Handler, directory=served)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        monkeypatch.setattr(_fashion, "URL", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setattr(_fashion, "DEBIAN", tmp_path / "absent")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        yield served, requests
        server.shutdown()


def test_fashion_mnist_is_downloaded_once(publisher):
    for _ in range(2):
        train, test = nbtrain.datasets.fashion_mnist()
    assert len(publisher[1]) == 4
    assert (train["image"].shape, train["image"].max(), test["label"].tolist()) == (
        (3, 28, 28, 1),
        1,
        [7] * 3,
    )


def test_a_bad_download_is_not_kept(publisher, tmp_path):
    (publisher[0] / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(b"other"))
    with pytest.raises(OSError, match="wrong checksum.*dataset-fashion-mnist"):
        nbtrain.datasets.fashion_mnist()
    assert not list(tmp_path.glob("cache/**/*.gz"))


def test_a_named_folder_is_read_and_nothing_is_downloaded(publisher):
    served, requests = publisher
    zipped = served / "t10k-labels-idx1-ubyte.gz"
    zipped.with_suffix("").write_bytes(gzip.decompress(zipped.read_bytes()))
    zipped.unlink()
    assert len(nbtrain.datasets.fashion_mnist(served)[1]["label"]) == 3
    zipped.write_bytes(b"\x1f\x8b cut short")
    with pytest.raises(ValueError, match="wrong checksum"):
        nbtrain.datasets.fashion_mnist(served)
    with pytest.raises(FileNotFoundError, match="nowhere has no train-images"):
        nbtrain.datasets.fashion_mnist("nowhere")
    assert not requests
