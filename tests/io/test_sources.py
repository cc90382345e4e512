import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest

import torch_hbmap as hb
from torch_hbmap.io import sources


@pytest.fixture
def served_file(tmp_path, monkeypatch):
    """A file on a loopback server, as the only entry of the catalogue."""
    file = tmp_path / "site/owner/repo/abc/a directory/ramp.npy"
    file.parent.mkdir(parents=True)
    np.save(file, np.arange(3.0))
    row = {"name": "set/ramp.npy", "repository": "owner/repo", "commit": "abc"}
    row |= {"path": "a directory/ramp.npy", "sha256": hashlib.sha256(file.read_bytes()).hexdigest()}
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "site")
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(sources, "_HOST", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(sources, "_read_catalogue", lambda: [row])
        monkeypatch.setattr("pooch.os_cache", lambda name: tmp_path / "cache")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("HBMAP_DATA", raising=False)
        yield file
        server.shutdown()


def test_data_is_downloaded_once(served_file):
    assert hb.io.read("data:set/ramp.npy").tolist() == [0, 1, 2]
    served_file.unlink()
    assert [path.name for path in hb.io.find("data:set")] == ["ramp.npy"]


def test_download_with_wrong_checksum_is_refused(served_file, tmp_path):
    np.save(served_file, np.zeros(3))
    with pytest.raises(ValueError, match="SHA256"):
        hb.io.read("data:set/ramp.npy")
    assert not (tmp_path / "cache/set/ramp.npy").exists()


def test_failed_download_names_hbmap_data_as_the_alternative(served_file, tmp_path, monkeypatch):
    (tmp_path / "local/set").mkdir(parents=True)
    served_file.rename(tmp_path / "local/set/ramp.npy")
    with pytest.raises(OSError, match="set HBMAP_DATA"):
        hb.io.read("data:set/ramp.npy")
    monkeypatch.setenv("HBMAP_DATA", str(tmp_path / "local"))
    assert hb.io.read("data:set/ramp.npy").tolist() == [0, 1, 2]


def test_unknown_name_lists_the_directories(served_file):
    with pytest.raises(ValueError, match="directories set"):
        hb.io.read("data:sett/ramp.npy")


def test_catalogue_checksums_match_the_data(data):
    for row in sources._read_catalogue():
        assert hashlib.sha256((data / row["name"]).read_bytes()).hexdigest() == row["sha256"]
