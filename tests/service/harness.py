"""A real server process on loopback, a client for its API, and builders of uploads."""

import io
import re
import sys
import tarfile
import time
from pathlib import Path

import httpx2
import numpy as np
import psutil
import safetensors.numpy

from ganaudit.lock.ledger import Ledger
from ganaudit.lock.store import AuditLock
from ganaudit.service.database import StateDirectory, TokenStore

GANAUDIT = Path(sys.executable).with_name("ganaudit")


class ServerProcess:
    def __init__(self, directory, *arguments):
        self.directory, self.arguments, self.port = directory, arguments, 0
        self.start()
        self.state = StateDirectory.open_directory(directory / "ganaudit-service")
        self.tokens = TokenStore(self.state)

    def start(self):
        """Start the server and wait until it listens. A restart reuses the port."""
        log_path = self.directory / "server.log"
        with log_path.open("w") as file:
            command = [GANAUDIT, "serve", "--port", str(self.port), *map(str, self.arguments)]
            self.process = psutil.Popen(command, cwd=self.directory, stderr=file)
        wait_until(lambda: "Serving at" in log_path.read_text() or self.process.poll() is not None)
        self.startup_log = log_path.read_text()
        assert self.process.poll() is None, self.startup_log
        self.url, self.port = re.search(r"Serving at (\S+:(\d+))", self.startup_log).groups()

    def stop(self):
        self.process.terminate()
        return self.process.wait(30)

    def create_client(self, project, scope="submit"):
        return ApiClient(self, project, self.tokens.create_token(project, scope, "tests"))

    def list_uploads(self):
        return [*self.state.uploads.iterdir()]


class ApiClient:
    """A client for one project's API, authenticated with `token`."""

    def __init__(self, server, project, token):
        self.token, self.project_directory = token, server.directory / project
        self.http = httpx2.Client(
            base_url=f"{server.url}/api/projects/{project}",
            headers={"Authorization": f"Bearer {token}"},
            timeout=120,
            trust_env=False,
            verify=False,  # the server is plain HTTP, and loading certificates is slow
        )

    def post_upload(self, files, **query):
        content = build_tar(files) if isinstance(files, dict) else files
        return self.http.post("/audits", content=content, params=query)

    def submit_upload(self, files, **query):
        response = self.post_upload(files, **query)
        assert response.is_success, response.text
        return response.json()["id"]

    def get_status(self, audit_id):
        return self.http.get(f"/audits/{audit_id}").json()

    def wait_for_audit(self, audit_id):
        wait_until(lambda: self.get_status(audit_id)["finished"])
        return self.get_status(audit_id)

    def run_audit(self, files, **query):
        return self.wait_for_audit(self.submit_upload(files, **query))

    def open_ledger(self):
        return Ledger.from_lock(AuditLock.from_directory(self.project_directory / "ganaudit.lock"))


def wait_until(condition, timeout=240):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"The condition was not met within {timeout} s."
        time.sleep(0.15)


def has_exited(process):
    """Return whether a process has exited. `process` is a PID, or the path of a PID file."""
    try:
        pid = process if isinstance(process, int) else int(process.read_text())
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def build_tar(files):
    """Return a tar archive. Each value is a file's content, or a dictionary of header fields."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, dict):
                for field, value in content.items():
                    setattr(member, field, value)
                content = b""
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def make_checkpoint_files(seed):
    """Return random weights for `stub_generators.LinearGenerator`, by file name."""
    rng = np.random.default_rng(seed)
    shapes = {"layer.weight": (784, 4), "layer.bias": (784,)}
    tensors = {key: rng.standard_normal(shape, np.float32) for key, shape in shapes.items()}
    return {"G.safetensors": safetensors.numpy.save(tensors)}


def build_npz(**arrays):
    file = io.BytesIO()
    np.savez(file, **arrays)
    return file.getvalue()
