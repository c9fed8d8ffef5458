"""Opening a served project, on the first start and on later ones."""

import shutil
from pathlib import Path

import pytest

from ganaudit import AuditError
from ganaudit.runtime.progress import ProgressReporter
from ganaudit.service.database import AuditJob, AuditStore, StateDirectory
from ganaudit.service.messages import Submission
from ganaudit.service.projects import ServedProject
from tests.evaluators.networks import build_tiny_network, export_onnx
from tests.samples import load_fashion_mnist, save_npz

CONFIG = """
train = "train.npz"
holdout = "holdout.npz"
evaluator = "tiny.onnx"
generator = "networks.gan:Generator"
"""


@pytest.fixture
def state():
    return StateDirectory.open_directory(
        StateDirectory.create_directory(Path("state")), create=True
    )


@pytest.fixture
def project(state):
    for split in ("train", "holdout"):
        save_npz(f"shop/{split}.npz", load_fashion_mnist(split, slice(40))[0])
    export_onnx(build_tiny_network(), "shop/tiny.onnx")
    Path("shop/ganaudit.toml").write_text(CONFIG)
    return ServedProject.from_directory(Path("shop"), state, None, ProgressReporter())


def test_first_start_creates_the_lock_and_key_but_a_lost_lock_is_not_recreated(project, state):
    assert project.load_ledger().budget == 10
    assert project.load_lock().manifest.reading.paths["holdout"] == "holdout.npz"
    assert "PUBLIC KEY" in project.public_key_path.read_text()
    shutil.rmtree("shop/ganaudit.lock")
    with pytest.raises(AuditError, match="Restore the lock"):
        ServedProject.from_directory(Path("shop"), state, None, ProgressReporter())


def test_editing_the_architecture_package_changes_the_config_digest(project):
    options = project.resolve_options(Submission())
    original_digest = project.compute_config_digest(options)
    Path("shop/networks/layers").mkdir(parents=True)
    Path("shop/networks/layers/blocks.py").write_text("SLOPE = 0.1")
    assert project.compute_config_digest(options) != original_digest


def test_audits_of_an_unserved_project_stay_queued(state):
    audits = AuditStore(state)
    audits.add_job(AuditJob("ticket", "audit", "shop", Submission()), "team")
    assert (audits.requeue_pending_audits(["other"]), audits.requeue_pending_audits(["shop"])) == (
        [],
        ["ticket"],
    )
