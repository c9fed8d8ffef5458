"""End-to-end audits of the checkpoint directories that third-party projects write."""

from pathlib import Path

import pytest
import torch

import ganaudit
from ganaudit.runtime.files import compute_file_digest
from tests.generators import training_projects
from tests.generators.helpers import create_state_dict, write_checkpoint

MARKER_SCRIPT = "open('executed', 'w')"


@pytest.mark.parametrize("write_run", training_projects.RUN_WRITERS)
def test_each_projects_checkpoint_is_audited_and_untrained_weights_fail(
    small_audit_options, write_run
):
    torch.manual_seed(0)
    training_output = write_run()
    card = ganaudit.evaluate(
        "runs", policy="checkpoint", **small_audit_options | training_output.options
    )
    [run] = card.evidence.runs
    assert run.digest == compute_file_digest(Path("runs", training_output.expected_path))
    assert {finding.criterion: finding.outcome for finding in card.findings}["recall"] == "fail"


@pytest.mark.parametrize("is_inside", [False, True])
@pytest.mark.parametrize(
    "flags", [[], ["--generator", "model:Flat"], ["--generator", "rosinality"]]
)
def test_code_and_config_in_the_checkpoint_directory_are_ignored(
    small_audit_options, run_cli, monkeypatch, is_inside, flags
):
    write_checkpoint("G.pt", create_state_dict())
    Path("runs/model.py").write_text(MARKER_SCRIPT)
    Path("runs/ganaudit.toml").write_text('generator = "model.py:Flat"\ncode = "."\n')
    data_flags = [
        f"--{key}={Path(small_audit_options[key]).resolve()}" for key in ("train", "holdout")
    ]
    monkeypatch.chdir("runs" if is_inside else ".")
    exit_code, _, error = run_cli("evaluate", "." if is_inside else "runs", *data_flags, *flags)
    assert exit_code == 2
    assert "--code" in error or "--generator" in error
    assert not Path("executed").exists()
