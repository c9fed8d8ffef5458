"""The `track` command: finding, measuring and recommending the snapshots of one run."""

import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from typer.main import get_command

from ganaudit.cli.app import app
from ganaudit.commands.track import track
from ganaudit.measurement import result_cache
from ganaudit.measurement.metric_calculator import MetricCalculator
from ganaudit.measurement.run_measurer import RunMeasurer
from ganaudit.project.config import merge_options
from ganaudit.runtime.devices import handle_out_of_memory
from ganaudit.runtime.errors import AuditError
from ganaudit.schema.results import TrackResult
from ganaudit.verdict.judgement import load_card
from tests.samples import FIXTURES, GENERATOR, load_fashion_mnist, save_image_directory, save_npz


@pytest.fixture
def project(small_audit_options):
    save_npz("tuning.npz", *load_fashion_mnist("holdout", slice(200, 400)))
    settings = small_audit_options | {"tuning": "tuning.npz", "generator": GENERATOR}
    Path("ganaudit.toml").write_text(
        "".join(f"{key} = {value!r}\n" for key, value in settings.items())
    )


@pytest.fixture
def measured_names(monkeypatch):
    """Collect the names of the snapshots that are measured rather than read from the cache."""
    extract_run_data = RunMeasurer.extract_run_data
    measure_run = MetricCalculator.measure_run
    extracted_names = []
    names = []

    def record_extraction(self, name, stream):
        extracted_names.append(name.removeprefix("snapshot "))
        return extract_run_data(self, name, stream)

    def record_measurement(*args):
        names.append(extracted_names[-1])
        return measure_run(*args)

    monkeypatch.setattr(RunMeasurer, "extract_run_data", record_extraction)
    monkeypatch.setattr(MetricCalculator, "measure_run", record_measurement)
    monkeypatch.setattr(
        result_cache, "CODE_VERSION", str(Path.cwd())
    )  # other tests share the cache
    return names


def save_snapshot(path, fixture="good/seed0", modify=lambda state: None):
    state = load_file(FIXTURES / f"{fixture}.safetensors")
    modify(state)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    torch.save(state, path)


def load_real_images(start, count=200):
    return load_fashion_mnist("train", slice(1000 + start, 1000 + start + count))


def test_track_reports_a_collapse_and_recommends_the_good_snapshot(run_cli, project):
    run = "<b>my run"
    save_snapshot(f"{run}/G_2.pt")
    save_snapshot(f"{run}/G_10.pt", "bad/collapsed")
    save_snapshot(f"{run}/G_11.pt", "bad/memoriser")
    save_snapshot(f"{run}/G_12.pt", modify=lambda state: state["layers.0.weight"].fill_(torch.nan))
    torch.save({"weight": torch.zeros(3)}, f"{run}/D_2.pt")
    exit_code, stdout, _ = run_cli("track", run, "--policy", "checkpoint")

    output_directory = Path("ganaudit-track", run)
    result = TrackResult.model_validate_json((output_directory / "track.json").read_bytes())
    assert (exit_code, result.recommended_snapshot.run.path) == (0, "G_2.pt")
    assert [snapshot.steps for snapshot in result.snapshots] == [[2], [10], [11], [12]]
    assert result.recommendation.barred == {2: "copies training images", 3: "is not finite"}
    assert [loss.at for loss in result.losses if loss.family is None] == [1]
    assert "recall lost" in stdout
    assert max(map(len, stdout.splitlines())) <= 80
    page = (output_directory / "track.html").read_text()
    assert ("&lt;b&gt;my run" in page, "<b>my run" in page) == (True, False)
    assert page.count('<line class="event fail"') > 1  # the legend has one
    assert "http" not in page.replace("http-equiv", "")

    assert "0 of its 10 trials" in run_cli("lock")[1]
    assert result.command in stdout
    run_cli(*shlex.split(result.command)[1:])
    [audited] = load_card("ganaudit-card").evidence.runs
    assert audited.digest == result.recommended_snapshot.run.digest


def test_only_new_content_is_measured_and_a_partial_file_is_skipped(project, measured_names):
    save_snapshot("run/G_epoch1.pt", "good/seed1")
    save_snapshot("whole.pt", "good/seed2")
    Path("run/G_epoch2.pt").write_bytes(Path("whole.pt").read_bytes()[:9000])
    first = track("run")
    assert ([file.path for file in first.skipped], measured_names) == (["G_epoch2.pt"], ["1"])

    Path("holdout.npz").unlink()  # not needed once the lock exists
    shutil.copy("whole.pt", "run/G_epoch2.pt")
    Path("run/G_epoch1.pt").rename("run/G_epoch3.pt")
    second = track("run")
    assert (second.skipped, measured_names) == ([], ["1", "2"])
    assert second.snapshots[1].run.metrics == first.snapshots[0].run.metrics
    assert second.snapshots[1].run.path == "G_epoch3.pt"

    Path("run/G_epoch3.pt").unlink()
    Path("dim.py").write_text(
        (FIXTURES / "model.py").read_text().replace("3.0 * chosen", "2.0 * chosen")
    )
    track("run", generator="dim.py:Generator")
    track("run", sampling_seed=1)
    assert measured_names[2:] == ["2", "2"]


def test_out_of_memory_aborts_instead_of_skipping_the_snapshot(project, monkeypatch):
    def raise_out_of_memory(*args):
        with handle_out_of_memory("embed"):
            raise torch.OutOfMemoryError

    save_snapshot("run/G_1.pt")
    monkeypatch.setattr(RunMeasurer, "extract_run_data", raise_out_of_memory)
    with pytest.raises(AuditError, match=r"^Insufficient GPU memory"):
        track("run")


def test_sample_files_report_lost_classes_and_exclude_a_copying_snapshot(project):
    images, labels = load_real_images(200, 400)
    save_npz("run/samples_step100.npz", load_real_images(0)[0])
    save_npz("run/samples_step200.npz", images[~np.isin(labels, ["trouser", "bag"])][:200])
    save_npz("run/samples_step300.npz", load_fashion_mnist("train", slice(200))[0])
    save_npz("run/samples_step400.npz", load_real_images(600, 50)[0])
    result = track("run")
    assert {(loss.family, loss.at, loss.regained) for loss in result.losses} == {
        ("trouser", 1, 2),
        ("bag", 1, 2),
    }
    assert result.recommendation.barred == {2: "copies training images"}
    assert result.command == "ganaudit evaluate run --snapshot 100"
    assert "contains 50 samples" in result.skipped[0].reason


def test_recommended_command_audits_all_seeds_if_the_policy_requires_them(project):
    for seed in range(5):
        save_snapshot(f"runs/seed{seed}/G_2.pt", f"good/seed{seed}")
    save_snapshot(
        "runs/seed0/G_1.pt", modify=lambda state: state["layers.0.weight"].fill_(torch.nan)
    )
    result = track("runs/seed0", policy="augmentation")
    assert result.command == "ganaudit evaluate runs --snapshot 2 --policy=augmentation"
    assert "not judged on downstream" in result.notes[-1]
    assert "runs/seed0 --snapshot" in track("runs/seed0", policy="checkpoint").command

    Path("runs/seed4").rename("runs/other")
    result = track("runs/seed0")
    assert result.command == "ganaudit evaluate runs/seed0 --snapshot 2"
    assert "alone cannot pass" in result.notes[-1]


def test_nothing_is_recommended_if_all_snapshots_copy_under_any_policy(run_cli, project):
    Path("lax.toml").write_text('skip = ["memorisation"]')
    images, labels = load_fashion_mnist("train", slice(200))
    save_image_directory("run/epoch_1", images, np.unique_inverse(labels)[1].astype(str))
    exit_code, stdout, _ = run_cli("track", "run", "--policy", "lax.toml")
    assert (exit_code, "ganaudit evaluate" in stdout) == (1, False)
    assert "Every snapshot copies training images" in stdout


def test_ema_weights_are_preferred_and_the_output_range_is_shared(project):
    def zero_output_layer(state):
        state["layers.10.weight"].zero_()
        state["layers.10.bias"].zero_()

    save_snapshot("run/G_ema_epoch0.pt", modify=zero_output_layer)
    save_snapshot("run/G_epoch1.pt", "bad/collapsed")
    save_snapshot("run/G_ema_epoch1.pt")
    save_snapshot("run/G_best.pt")
    result = track("run", out="out", truncation=1.0)
    assert "--truncation=1.0" in result.command
    paths = [snapshot.run.path for snapshot in result.snapshots]
    assert paths == ["G_ema_epoch0.pt", "G_ema_epoch1.pt", "G_best.pt"]
    assert "output read as [-1, 1]" in result.snapshots[0].run.notes
    assert (result.recommendation.snapshot, result.losses) == (1, [])


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        (["seed0/G_1.pt", "seed1/G_1.pt"], {}, "more than one training"),
        (["a/G_e1.pt", "a/G_e2.pt", "b/G_e1.pt", "b/G_e2.pt"], {}, "more than one training"),
        (["G_e1.pt"], {"generator": "dcgan"}, "G_e1.pt"),
    ],
)
def test_invalid_run_directory_is_rejected_before_locking(project, files, options, message):
    for file in files:
        save_snapshot(f"runs/{file}")
    with pytest.raises(AuditError, match=message):
        track("runs", **options)
    assert not Path("ganaudit.lock").exists()


def test_missing_tuning_split_does_not_fall_back_to_the_holdout(small_audit_options):
    save_snapshot("run/G_1.pt")
    with pytest.raises(AuditError, match="tuning split"):
        track("run", generator=GENERATOR, **small_audit_options)


def test_recommended_command_parses_to_the_options_that_were_passed(project):
    Path("adapter.py").write_text(
        f"import runpy\nBase = runpy.run_path({str(FIXTURES / 'model.py')!r})['Generator']\n"
        "def build(**arguments):\n    return Base()\n"
    )
    save_snapshot("run/G_1.pt")
    options = {
        "generator": "adapter.py:build",
        "generator_args": {"attention": "0", "widths": [1, 2], "name": "a b", "norm": None},
        "class_order": ["dog", "cat"],
        "latent": (48,),
        "output_range": (-1, 1),
        "evaluator": ["classifier"],
    }
    _, _, *arguments = shlex.split(track("run", **options).command)
    parsed = get_command(app).commands["evaluate"].make_context("evaluate", arguments).params
    assert merge_options({}, {key: parsed[key] for key in options}) == merge_options({}, options)
