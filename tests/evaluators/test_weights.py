import hashlib
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import torch

from ganaudit.evaluators.pretrained import HubWeights, UrlWeights
from ganaudit.evaluators.registry import PRETRAINED_EVALUATORS, create_pretrained_evaluator
from ganaudit.runtime.errors import ConfigurationError

CPU = torch.device("cpu")
CONTENT = b"the pinned weights"
SHA256 = hashlib.sha256(CONTENT).hexdigest()
REVISION = "a" * 40


class WeightsHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append(self.path)
        self.send_response(200)
        self.send_header("Content-Length", str(len(self.server.content)))
        self.send_header("ETag", f'"{SHA256}"')
        self.send_header("X-Repo-Commit", REVISION)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.server.content)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A local mock of the hub and of a plain download host. Both caches start empty."""
    from huggingface_hub import constants

    with HTTPServer(("127.0.0.1", 0), WeightsHandler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.content, server.requests = CONTENT, []
        monkeypatch.setenv("GANAUDIT_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(params=["url", "hub"])
def weights(request, server):
    if request.param == "hub":
        return HubWeights("owner/network", REVISION, sha256=SHA256)
    return UrlWeights(f"{server.url}/network.pth", sha256=SHA256)


def test_weights_are_downloaded_once(weights, server, capfd):
    assert weights.fetch_file("network").read_bytes() == CONTENT
    server.requests.clear()
    assert weights.fetch_file("another with these weights").read_bytes() == CONTENT
    assert server.requests == []
    assert capfd.readouterr().out == ""


def test_huge_hub_timeout_does_not_break_a_download(server, monkeypatch, tmp_path):
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        monkeypatch.setenv(name, "1000000000")
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    statement = (
        f"HubWeights('owner/network', {REVISION!r}, sha256={SHA256!r}).fetch_file('network')"
    )
    subprocess.run(
        [sys.executable, "-c", f"from {HubWeights.__module__} import *; {statement}"], check=True
    )
    assert len(server.requests) == 2


def test_download_with_a_wrong_digest_is_rejected(weights, server):
    server.content = b"some other weights"
    with pytest.raises(
        ConfigurationError, match=f"does not contain the weights of network.*not {SHA256}"
    ):
        weights.fetch_file("network")


def test_rejected_download_is_not_cached(server):
    weights = UrlWeights(f"{server.url}/network.pth", sha256=SHA256)
    server.content = CONTENT[:5]
    with pytest.raises(ConfigurationError, match="Retry"):
        weights.fetch_file("network")
    server.content = CONTENT
    assert weights.fetch_file("network").read_bytes() == CONTENT


def test_corrupted_cached_weights_are_rejected_until_deleted(weights):
    weights.fetch_file("network").write_bytes(b"corrupted")
    with pytest.raises(ConfigurationError) as error:
        weights.fetch_file("network")
    Path(re.search("Delete (.*) to download", str(error.value))[1]).unlink()
    assert weights.fetch_file("network").read_bytes() == CONTENT


def test_offline_error_gives_the_url_and_the_destination(weights, server, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # the hub's client waits and retries
    server.shutdown()
    server.server_close()
    with pytest.raises(ConfigurationError, match="--weights network=FILE") as error:
        weights.fetch_file("network")
    assert weights.download_url in str(error.value)

    destination = Path(re.search("save it as (.*), or", str(error.value))[1])
    destination.parent.mkdir(parents=True, exist_ok=True)
    destination.write_bytes(CONTENT)
    assert weights.fetch_file("network") == destination


@pytest.mark.parametrize("name", PRETRAINED_EVALUATORS)
def test_local_file_with_a_wrong_digest_is_rejected_immediately(name, tmp_path):
    file = tmp_path / "weights"
    file.write_bytes(CONTENT)
    with pytest.raises(ConfigurationError, match=f"weights of {name}: its SHA-256 is {SHA256}"):
        create_pretrained_evaluator(name, CPU, file)


def test_missing_local_file_is_named_in_the_error(tmp_path):
    with pytest.raises(ConfigurationError, match=r"absent\.pth cannot be read"):
        create_pretrained_evaluator("inception-2015", CPU, tmp_path / "absent.pth")
