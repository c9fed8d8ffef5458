import shutil
from contextlib import chdir
from pathlib import Path

import pytest

from ganaudit.runtime.progress import ProgressReporter
from tests.samples import FIXTURES, load_fashion_mnist, save_image_directory, save_npz
from tests.service.harness import ServerProcess, has_exited, wait_until

_KILL_POINTS = [
    ("job", "answer.json"),
    ("job", "ledger.jsonl"),
    ("job", "card.json"),
    ("worker", "card.html"),
    ("server", "ledger.jsonl"),
]
_CONFIG = """
generator = "stub_generators.py:LinearGenerator"
latent = 4
samples = 40
policy = "checkpoint"
architectures.hang.generator = "stub_generators.py:hang"
architectures.exhaust-memory.generator = "stub_generators.py:exhaust_memory"
architectures.missing.generator = "nowhere/secret.py:Generator"
""" + "".join(
    f"""
[architectures."{target}-{file_name}"]
generator = "stub_generators.py:ProcessKillingGenerator"
generator-args = {{target = "{target}", file_name = "{file_name}"}}
latent = 4
"""
    for target, file_name in _KILL_POINTS
)


def create_tiny_project(directory, budget):
    """Create a project that audits in under a second: few images, and no classifier to train."""
    from ganaudit.commands.lock import create_or_verify_lock
    from tests.evaluators.networks import build_tiny_network, export_onnx

    directory.mkdir()
    with chdir(directory):
        save_npz("train.npz", load_fashion_mnist("train", slice(80))[0])
        save_image_directory("patients", load_fashion_mnist("holdout", slice(30))[0])
        shutil.copy(Path(__file__).with_name("stub_generators.py"), ".")
        Path("ganaudit.toml").write_text(_CONFIG)
        options = {"train": "train.npz", "holdout": "patients", "budget": budget}
        create_or_verify_lock(
            None,
            options | {"evaluator": export_onnx(build_tiny_network(), "tiny.onnx")},
            ProgressReporter(),
        )


@pytest.fixture(scope="session")
def server(tmp_path_factory, shared_cache):
    directory = tmp_path_factory.mktemp("service")
    create_tiny_project(directory / "tiny", budget=100)
    create_tiny_project(directory / "low-budget", budget=3)
    shutil.copytree(directory / "tiny", directory / "no-config")
    (directory / "no-config" / "ganaudit.toml").unlink()
    shutil.copytree(FIXTURES, directory / "fashion")
    (directory / "fashion" / "ganaudit.toml").write_text(
        'generator = "model.py:Generator"\npolicy = "checkpoint"'
    )
    limits = ["--upload-limit", 2, "--memory-limit", 1500, "--time-limit", 900, "--workers", 2]
    running_server = ServerProcess(
        directory, "tiny", "low-budget", "no-config", "fashion", "-vv", *limits
    )
    yield running_server
    descendants = running_server.process.children(recursive=True)
    assert running_server.stop() == 0
    wait_until(lambda: all(has_exited(process.pid) for process in descendants), 30)


@pytest.fixture
def client(server, monkeypatch):
    api_client = server.create_client("tiny")
    monkeypatch.setenv("GANAUDIT_TOKEN", api_client.token)
    return api_client
