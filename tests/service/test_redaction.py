from pathlib import Path

import pytest

from ganaudit.lock.comparability import IncomparableCardsError
from ganaudit.runtime import progress as progress_module
from ganaudit.runtime.errors import AuditError, CheckpointError, ConfigurationError, DataError
from ganaudit.service.redaction import (
    PUBLIC_RUN_STAGES,
    PUBLIC_STAGES,
    WITHHELD_MESSAGE,
    RedactedProgress,
    redact_error,
)
from tests.samples import ROOT

UPLOAD = Path("/srv/my scans/state/1/runs")
PROJECT = Path("/srv/my scans")


def test_progress_shows_run_names_and_withholds_server_file_names():
    reports = []
    progress = RedactedProgress(lambda *report: reports.append(report))
    progress.register_runs(["seed0", "seed1"])
    progress.show_message("Locked the data into /srv/lock.")
    for title in ("Checking patients.npz", "Reading patients.npz", "Reading seed1"):
        with progress.track_task(title, 40):
            pass
    assert reports[1:] == [*[("Measuring", 0, 40)] * 2, ("Reading seed1 (run 2 of 2)", 0, 40)]


def test_public_stages_are_those_that_the_pipeline_reports():
    paths = [path for path in ROOT.glob("ganaudit/**/*.py") if path.parent.name != "service"]
    source = "".join(
        path.read_text(encoding="utf-8") for path in paths if path.name != "progress.py"
    )
    used_titles = {
        title for name, title in vars(progress_module).items() if name.isupper() and name in source
    }
    assert used_titles == {*PUBLIC_STAGES, *PUBLIC_RUN_STAGES}


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (AuditError(f"{UPLOAD}/a/G.pt is corrupt."), "runs/a/G.pt is corrupt."),
        (AuditError(f"{UPLOAD} broke /opt/lib/x.py:3."), "runs broke [a path]:3."),
        (AuditError(f"{UPLOAD} does not fit {PROJECT}/model.py."), WITHHELD_MESSAGE),
        (AuditError("patients/smith.png cannot be decoded."), WITHHELD_MESSAGE),
        (KeyError(f"{UPLOAD} smith.png"), WITHHELD_MESSAGE),
        (DataError("patients/smith.png cannot be decoded."), WITHHELD_MESSAGE),
        (ConfigurationError("The policy has an unknown key."), WITHHELD_MESSAGE),
        (CheckpointError("Pass --latent."), "Pass --latent."),
        (CheckpointError(f"{PROJECT}/model.py cannot be imported."), WITHHELD_MESSAGE),
        (IncomparableCardsError(f"{PROJECT}/v1/card.json differs."), "v1/card.json differs."),
    ],
)
def test_redact_error_shows_only_errors_about_the_upload(error, expected):
    assert redact_error(error, UPLOAD, PROJECT) == expected
