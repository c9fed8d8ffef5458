import numpy as np
import pytest
import torch

from ganaudit.runtime.errors import CheckpointError
from tests.generators import training_projects
from tests.generators.helpers import get_only_stream, open_runs
from tests.samples import read_all_pixels

DIGITS = np.arange(40) % training_projects.CLASS_COUNT


def open_training_output(training_output, labels=DIGITS, **options):
    return open_runs(None, labels=labels, **training_output.options | options)


@pytest.mark.parametrize("write_run", training_projects.RUN_WRITERS)
def test_samples_match_the_projects_own_call_on_its_last_ema_weights(write_run):
    torch.manual_seed(0)
    training_output = write_run()
    run_set = open_training_output(training_output)
    assert [run.path.as_posix() for run in run_set.runs] == [training_output.expected_path]
    call = get_only_stream(run_set).sampler.call
    z, classes = torch.randn(32, *call.latent_shape), DIGITS[:32]
    torch.manual_seed(1)
    images = call(z, classes)
    torch.manual_seed(1)
    torch.testing.assert_close(
        images, training_output.generate_images(z, torch.from_numpy(classes))
    )


@pytest.mark.parametrize(
    "write_run", [training_projects.write_nvlabs_run, training_projects.write_rosinality_run]
)
def test_stylegan_truncation_is_opt_in_and_noted(write_run):
    training_output = write_run()
    untruncated, truncated = (
        open_training_output(training_output),
        open_training_output(training_output, truncation=0.5),
    )
    deviations = [
        read_all_pixels(get_only_stream(run_set)).std(axis=0).mean()
        for run_set in (untruncated, truncated)
    ]
    assert deviations[1] / deviations[0] == pytest.approx(0.5, abs=0.1)
    assert set(truncated.runs[0].notes) - set(untruncated.runs[0].notes) == {"truncation 0.5"}


@pytest.mark.parametrize(
    ("write_run", "overrides", "message"),
    [
        (training_projects.write_nvlabs_run, {"trust_code": False}, "could run code.*--trust-code"),
        (
            training_projects.write_nvlabs_run,
            {"code": None},
            "No module named 'torch_utils'.*--code DIR",
        ),
        (training_projects.write_rosinality_run, {"code": None}, "rosinality.*--code DIR"),
        (
            training_projects.write_rosinality_run,
            {"code": "mistyped"},
            "mistyped is not a directory",
        ),
        (training_projects.write_r3gan_run, {"truncation": 0.7}, "--truncation is not supported"),
        (
            training_projects.write_nvlabs_run,
            {"labels": DIGITS % 4},
            "has 10 classes.*labels define 4",
        ),
        (training_projects.write_nvlabs_run, {"labels": None}, "no labels"),
    ],
)
def test_stylegan_error_names_the_missing_option(write_run, overrides, message):
    with pytest.raises(CheckpointError, match=message):
        open_training_output(write_run(), **overrides)


def test_modules_of_an_earlier_audit_are_not_reused():
    """Both projects have a `training.networks`."""
    training_projects.write_nvlabs_snapshot("a/network-snapshot-000000.pkl", "r3gan")
    options = {"trust_code": True, "labels": None}
    assert open_runs(None, code=training_projects.PROJECTS / "r3gan", **options).streams
    with pytest.raises(CheckpointError, match="Sampling a failed"):
        open_runs(None, code=training_projects.PROJECTS / "nvlabs", **options)
