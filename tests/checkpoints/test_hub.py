import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants
from safetensors.torch import save

import ganaudit
from ganaudit.checkpoints.hub import locate_checkpoints
from ganaudit.runtime.errors import CheckpointError
from tests.generators import networks
from tests.generators.helpers import create_state_dict, open_runs

COMMITS = {"main": "a" * 40, "v1": "b" * 40}


def get_repository_files(commit):
    seeds = (0, 1) if commit == COMMITS["main"] else (0,)
    training_options = b'{"training_set_kwargs": {"max_size": 70}}'
    return {f"seed{seed}/model.safetensors": save(create_state_dict(seed)) for seed in seeds} | {
        "seed0/training_options.json": training_options
    }


class HubRequestHandler(BaseHTTPRequestHandler):
    """Serves the one repository `lab/gan`."""

    error_status = None

    def do_GET(self):
        self.server.requested_paths.append(self.path)
        if self.error_status:
            return self.send_error(self.error_status)
        path = urlsplit(self.path).path.removeprefix("/api/models")
        _, owner, name, endpoint, revision, *file_parts = [*path.split("/", 5), "revision", "main"]
        commit = COMMITS.get(revision, revision)
        if (owner, name) != ("lab", "gan") or commit not in COMMITS.values():
            return self.send_error(404)
        repository_files = get_repository_files(commit)
        listing = [
            {"type": "file", "path": key, "size": len(body), "oid": hashlib.sha1(body).hexdigest()}
            for key, body in repository_files.items()
        ]
        model_info = {
            "id": "lab/gan",
            "sha": commit,
            "siblings": [{"rfilename": key} for key in repository_files],
        }
        body = (
            repository_files.get(file_parts[0] if file_parts else "")
            or json.dumps(listing if endpoint == "tree" else model_info).encode()
        )
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", commit)
        self.end_headers()
        return self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def requested_paths(monkeypatch, tmp_path):
    """Serve a mock hub on localhost, and yield the list of the paths that it receives."""
    with ThreadingHTTPServer(("127.0.0.1", 0), HubRequestHandler) as server:
        server.requested_paths, address = [], f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server.requested_paths
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "run_count"),
    [
        ("hf:lab/gan", 2),
        (Path("hf://lab/gan"), 2),
        ("hf:lab/gan@v1", 1),
        ("hf:lab/gan/seed0", 1),
        ("hf:lab/gan/seed0/model.safetensors@main", 1),
    ],
)
def test_repository_is_read_like_a_local_directory(requested_paths, name, run_count):
    runs = open_runs(target=locate_checkpoints(name).path).runs
    assert (len(runs), runs[0].training_images) == (run_count, 70)
    assert any("seed1/model" in path for path in requested_paths) == (run_count == 2)


@pytest.mark.parametrize("name", ["lab/gan", "./runs/mistyped", "hf/lab/gan"])
def test_local_path_makes_no_hub_request(requested_paths, name):
    assert (locate_checkpoints(name), requested_paths) == ((Path(name), None), [])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("hf:gan", "not a valid Hugging Face repository name"),
        ("hf:lab/gan/../..", "not a valid Hugging Face repository name"),
        ("hf:lab/other", "could not be downloaded"),
        ("hf:lab/gan@v2", "could not be downloaded"),
        ("hf:lab/gan/seed7", "contains no seed7"),
    ],
)
def test_invalid_hub_name_raises_checkpoint_error(requested_paths, name, message):
    with pytest.raises(CheckpointError, match=message):
        locate_checkpoints(name)


@pytest.mark.parametrize("status", [401, 404, 503])
def test_hub_error_falls_back_to_cache_only_for_a_commit_hash(
    requested_paths, small_audit_options, monkeypatch, status
):
    options = small_audit_options | {"generator": f"{networks.__file__}:Flat"}
    pinned_name = f"hf:lab/gan@{COMMITS['v1']}"
    ganaudit.dry_run("hf:lab/gan@v1", **options)
    monkeypatch.setattr(HubRequestHandler, "error_status", status)
    with pytest.raises(CheckpointError, match=f"could not be downloaded.*{status}"):
        ganaudit.evaluate("hf:lab/gan@v1", **options)
    card = ganaudit.evaluate(pinned_name, **options)
    assert card.evidence.hub_revision == pinned_name


def test_card_records_the_commit_of_a_branch(requested_paths, small_audit_options):
    generator = f"{networks.__file__}:Flat"
    ganaudit.evaluate("hf:lab/gan/seed1", generator=generator, out="card", **small_audit_options)
    assert f"lab/gan/seed1@&#8288;{COMMITS['main']}" in Path("card/card.md").read_text("utf-8")


@pytest.mark.parametrize("has_file_list", [True, False])
def test_partially_cached_commit_is_rejected_offline(
    requested_paths, monkeypatch, tmp_path, has_file_list
):
    locate_checkpoints("hf:lab/gan/seed0")
    if not has_file_list:  # as an older client leaves the cache
        shutil.rmtree(tmp_path / "hub/models--lab--gan/trees")
    monkeypatch.setattr(HubRequestHandler, "error_status", 404)
    with pytest.raises(CheckpointError, match="could not be downloaded"):
        locate_checkpoints(f"hf:lab/gan@{COMMITS['main']}")
