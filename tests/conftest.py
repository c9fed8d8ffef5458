import os
import shutil
import sys

import pytest
from hypothesis import settings

from ganaudit.cli import main
from ganaudit.commands.lock import extend_budget
from tests.samples import FIXTURES, load_fashion_mnist, save_npz

# Training results depend on the thread count, and tests must not depend on the machine.
os.environ["OMP_NUM_THREADS"] = "1"

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")

# The slowest groups start first, so that no worker is still running one when the others finish.
_SLOWEST_GROUPS = [
    "service",
    "test_evaluate.py",
    "test_story.py",
    "test_verdicts.py",
    "test_trials.py",
    "test_metric_values.py",
    "test_commands.py",
    "test_selftest.py",
    "test_execution.py",
]


@pytest.hookimpl(tryfirst=True)  # before xdist reads the marks
def pytest_collection_modifyitems(items):
    """Assign each test group to one xdist worker, so that no fixture is built twice."""
    ranks = {name: rank for rank, name in enumerate(_SLOWEST_GROUPS)}
    items.sort(key=lambda item: ranks.get(_get_group_name(item), len(ranks)))
    for item in items:
        item.add_marker(pytest.mark.xdist_group(_get_group_name(item)))


def _get_group_name(item):
    """Each test file is one group, except that all of tests/service is one."""
    return "service" if item.path.parent.name == "service" else item.path.name


@pytest.fixture(scope="session", autouse=True)
def shared_cache(tmp_path_factory):
    """One cache for all tests and workers. It is keyed by content, so it changes no result."""
    directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        directory = directory.parent
    os.environ["GANAUDIT_CACHE"] = str(directory / "cache")


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """Run the command line, and return its exit code, standard output and standard error."""

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["ganaudit", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capsys.readouterr()

    return run_command


@pytest.fixture
def small_audit_options():
    """Options for a quick audit: 400 training images and 200 in the holdout."""
    save_npz("train.npz", *load_fashion_mnist("train", slice(400)))
    save_npz("holdout.npz", *load_fashion_mnist("holdout", slice(200)))
    return {
        "train": "train.npz",
        "holdout": "holdout.npz",
        "evaluator": "classifier",
        "samples": 200,
    }


@pytest.fixture
def fast_classifier_training(monkeypatch):
    """Train classifiers for 10 steps, for tests that do not depend on their accuracy."""
    monkeypatch.setattr("ganaudit.evaluators.classifier.get_training_step_count", lambda count: 10)
    monkeypatch.setattr("ganaudit.evaluators.classifier.TRAINING_RECIPE", "10 steps")


@pytest.fixture(scope="session")
def fixture_lock(tmp_path_factory):
    """A copy of the fixtures' lock and data, since every audit appends to the ledger."""
    project = shutil.copytree(FIXTURES, tmp_path_factory.mktemp("project") / "fixtures")
    extend_budget(None, {"lock": project / "ganaudit.lock"}, 1000, "All the tests share it.")
    return project / "ganaudit.lock"
