import base64
import inspect
import io
import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import ganaudit
from ganaudit.data.pixels import resize_images
from ganaudit.evaluators import classifier
from ganaudit.evaluators.classifier import ClassifierEvaluator
from ganaudit.runtime.errors import DataError
from ganaudit.schema.card import COPY_CRITERIA, Policy
from tests.evidence import make_copy_statistics, make_evidence, make_run
from tests.generators import networks
from tests.generators.helpers import create_state_dict, write_checkpoint
from tests.samples import (
    FIXTURES,
    GENERATOR,
    SHARED_DATA,
    load_dataset,
    load_fashion_mnist,
    load_generator,
    read_all_pixels,
    requires_shared_data,
    save_npz,
)

# These are outside the splits of `small_audit_options`.
UNSEEN_IMAGES, UNSEEN_LABELS = load_fashion_mnist("train", slice(1000, 3000))
CHECKPOINT = FIXTURES / "good/seed0.safetensors"


def get_outcomes(card):
    return {finding.criterion: finding.outcome for finding in card.findings}


def test_nan_in_weights_or_samples_fails_finite_and_is_never_scored(small_audit_options):
    write_checkpoint("seed0.pt", {**create_state_dict(), "0.bias": torch.full((64,), torch.nan)})
    write_checkpoint("seed1.pt", create_state_dict(1))
    images = UNSEEN_IMAGES[:200]
    save_npz("runs/seed2.npz", np.where(images == 7, np.nan, images / 255))
    options = small_audit_options | {"samples": 2000, "out": "out"}
    card = ganaudit.evaluate("runs", generator=f"{networks.__file__}:Overflowing", **options)
    assert get_outcomes(card)["finite"] == "fail"
    assert [run.non_finite for run in card.evidence.runs] == [
        "its weights (0.bias)",
        "its samples",
        "its samples",
    ]
    assert not any(run.metrics for run in card.evidence.runs)


def test_real_images_are_resized_to_the_sample_size_with_a_note(small_audit_options):
    save_npz("runs/a.npz", resize_images(UNSEEN_IMAGES[:200], (14, 14)))
    card = ganaudit.evaluate("runs", **small_audit_options)
    assert card.evidence.protocol.size == (14, 14)
    assert get_outcomes(card)["precision"] == get_outcomes(card)["recall"] == "pass"
    assert "28 x 28 pixels, were resized to the samples' 14 x 14" in card.evidence.notes[-1]


def test_samples_are_compared_in_subsets_of_the_real_reference_size(small_audit_options):
    save_npz("runs/a.npz", UNSEEN_IMAGES)
    evidence = ganaudit.evaluate("runs", **small_audit_options | {"samples": 1000}).evidence
    actual = evidence.runs[0].metrics["classifier"]["concentration"]
    expected = evidence.yardstick.metrics["classifier"]["concentration"]
    assert (evidence.runs[0].samples, evidence.protocol.compared) == (1000, 200)
    assert actual.value == pytest.approx(expected.value, rel=0.15)


def test_every_pregenerated_sample_is_searched_and_one_copy_fails_privacy(small_audit_options):
    copy, _ = load_fashion_mnist("train", slice(1))
    save_npz("runs/a.npz", np.concatenate([UNSEEN_IMAGES, copy]))
    card = ganaudit.evaluate("runs", policy="privacy", **small_audit_options)
    [run] = card.evidence.runs
    assert (run.samples, run.train_copies.searched) == (200, 2001)
    assert get_outcomes(card)["memorisation"] == "fail"
    assert run.grid is None


def test_copies_of_the_audit_split_fail_holdout_integrity(small_audit_options):
    save_npz("runs/a.npz", UNSEEN_IMAGES[:200])
    save_npz("audit.npz", UNSEEN_IMAGES[:200])
    card = ganaudit.evaluate("runs", audit="audit.npz", **small_audit_options)
    assert get_outcomes(card)["holdout_integrity"] == "fail"
    assert card.evidence.runs[0].grid is None


@pytest.mark.parametrize("split", ["train", "holdout"])
def test_grid_omits_flagged_samples_and_no_images_omits_the_grid(fixture_lock, split):
    options = {"lock": fixture_lock, "samples": 200}
    with torch.no_grad():
        latents = torch.randn(800, 48, generator=torch.manual_seed(0))
        generated = ((load_generator().eval()(latents)[:, 0] + 1) * 127.5).round().byte().numpy()
    for index in range(400):  # find a copy that is shuffled into the first 32 samples
        copy, _ = load_fashion_mnist(split, [index])
        samples = np.concatenate([generated, copy])
        first_samples = read_all_pixels(load_dataset(save_npz("runs/a.npz", samples)))[:32, ..., 0]
        if (first_samples == copy).all(axis=(1, 2)).any():
            break
    else:
        pytest.fail("No copy was shuffled into the first 32 samples.")
    card = ganaudit.evaluate("runs", **options)
    copy_outcomes = [get_outcomes(card)[criterion] for criterion in COPY_CRITERIA]
    assert copy_outcomes == ["pass", "pass"], card.findings
    [run] = card.evidence.runs
    grid = np.asarray(Image.open(io.BytesIO(base64.b64decode(run.grid))))[..., 0]
    tiles = grid.reshape(4, 28, 8, 28).swapaxes(1, 2).reshape(32, 28, 28)
    assert not (tiles == copy).all(axis=(1, 2)).any()
    assert (tiles[:, None] == samples).all(axis=(2, 3)).any(axis=1).all()
    [run] = ganaudit.evaluate("runs", no_images=True, **options).evidence.runs
    assert run.grid is run.over_produced is None


@pytest.mark.parametrize("policy", ["checkpoint", Policy(name="minimal", criteria=["finite"])])
@pytest.mark.parametrize("field", ["train_copies", "holdout_copies"])
@pytest.mark.parametrize(("copy_count", "is_shown"), [(0, True), (2, False), (16, False)])
def test_samples_are_shown_only_when_both_copy_criteria_pass(policy, field, copy_count, is_shown):
    """Two near-exact copies are inconclusive, and sixteen fail."""
    grids = {"grid": "PNG", "over_produced": "PNG"}
    copies = {field: make_copy_statistics(copy_count, copy_count)}
    evidence = make_evidence(make_run(**grids), make_run("copying", **grids, **copies))
    runs = ganaudit.judge(evidence, policy).evidence.runs
    expected = "PNG" if is_shown else None
    assert {(run.grid, run.over_produced) for run in runs} == {(expected, expected)}


def test_audit_split_calibrates_the_copy_threshold(small_audit_options):
    save_npz("runs/a.npz", UNSEEN_IMAGES[:200])
    save_npz("audit.npz", UNSEEN_IMAGES[1000:])
    card = ganaudit.evaluate("runs", audit="audit.npz", **small_audit_options)
    baseline = card.evidence.yardstick.train_copies
    assert baseline.source == "audit"
    assert (baseline.copies.searched, baseline.copies.flagged) == (1000, 2)


def test_without_a_holdout_good_samples_are_inconclusive_and_copies_fail(small_audit_options):
    options = small_audit_options | {"holdout": None, "no_holdout": True, "policy": "checkpoint"}
    good_card = ganaudit.evaluate(save_npz("runs/good.npz", UNSEEN_IMAGES[:200]), **options)
    assert good_card.verdict == get_outcomes(good_card)["holdout_integrity"] == "inconclusive"
    copies_card = ganaudit.evaluate("train.npz", lock="ganaudit.lock", **options)
    assert get_outcomes(copies_card)["memorisation"] == "fail"


def test_without_labels_clusters_detect_dropped_classes(small_audit_options):
    is_footwear = np.isin(UNSEEN_LABELS, ["sandal", "sneaker", "ankle-boot"])
    save_npz("runs/a.npz", UNSEEN_IMAGES[~is_footwear])
    card = ganaudit.evaluate("runs", no_labels=True, **small_audit_options | {"samples": 1000})
    assert card.evidence.lock.family_source == "clusters"
    assert get_outcomes(card)["mode_coverage"] == "fail"


def test_card_reports_several_evaluators_and_the_lock_registers_a_new_one(
    small_audit_options, fast_classifier_training
):
    save_npz("holdout.npz", *load_fashion_mnist("holdout", slice(8)))
    save_npz("train.npz", *load_fashion_mnist("train", slice(30)))
    options = {"generator": GENERATOR, "samples": 8}
    first = ganaudit.evaluate(CHECKPOINT, **small_audit_options | options)
    second = ganaudit.evaluate(CHECKPOINT, evaluator=["inception-tv", "classifier"], **options)
    metrics = second.evidence.runs[0].metrics
    assert metrics["classifier"] == first.evidence.runs[0].metrics["classifier"]
    assert metrics["inception-tv"]["fid"].value > 0
    assert second.evidence.lock.digest == first.evidence.lock.digest
    assert "inception-tv" in Path("ganaudit.lock/manifest.json").read_text()


def test_second_audit_embeds_nothing_and_a_corrupt_cache_changes_no_result(
    small_audit_options, monkeypatch
):
    def measure_runs():
        card = ganaudit.evaluate(CHECKPOINT, generator=GENERATOR, **small_audit_options)
        return card.evidence.runs

    expected = measure_runs()
    with monkeypatch.context() as patch:
        patch.setattr(ClassifierEvaluator, "embed_images", None)
        assert measure_runs() == expected
    monkeypatch.setenv("GANAUDIT_CACHE", "corrupt-cache")
    measure_runs()
    entry_paths = [path for path in Path("corrupt-cache").glob("*/*/*") if path.is_file()]
    assert entry_paths
    for path in entry_paths:
        path.write_bytes(path.read_bytes()[:-100])
    assert measure_runs() == expected


def test_spawned_process_reproduces_the_evidence(small_audit_options):
    options = small_audit_options | {"generator": GENERATOR}
    expected = ganaudit.evaluate(CHECKPOINT, **options)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        actual = pool.submit(ganaudit.evaluate, CHECKPOINT, **options).result()
    assert actual.evidence.runs == expected.evidence.runs


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_audit_runs_on_the_last_gpu(small_audit_options):
    device = f"cuda:{torch.cuda.device_count() - 1}"
    card = ganaudit.evaluate(CHECKPOINT, generator=GENERATOR, device=device, **small_audit_options)
    assert card.evidence.software["device"] == torch.cuda.get_device_name(device)
    assert get_outcomes(card)["precision"] == "pass"


def test_downstream_gain_is_positive_only_for_correct_labels(
    small_audit_options, fast_classifier_training, monkeypatch
):
    save_npz("train.npz", *load_fashion_mnist("train", slice(30)))
    save_npz("runs/correct.npz", UNSEEN_IMAGES[:1000], UNSEEN_LABELS[:1000])
    save_npz("runs/wrong.npz", UNSEEN_IMAGES[1000:], UNSEEN_LABELS[:1000])
    Path("downstream.toml").write_text('extends = "checkpoint"\nrequire = ["downstream"]')
    ganaudit.evaluate("runs/correct.npz", **small_audit_options)
    monkeypatch.setattr(classifier, "get_training_step_count", lambda count: 40)
    card = ganaudit.evaluate("runs", policy="downstream.toml", samples=1000)
    correct, wrong = (run.downstream for run in card.evidence.runs)
    assert (correct.labels, len(correct.family_gain)) == ("asked", 10)
    assert correct.gain.low > 0 > wrong.gain.value
    assert card.findings[-1].runs == ["wrong"]
    monkeypatch.setattr(classifier, "train_network", None)  # every result is now cached
    cached_card = ganaudit.evaluate("runs", policy="downstream.toml", samples=1000)
    assert cached_card.evidence.runs == card.evidence.runs


def test_downstream_requires_labels(small_audit_options):
    save_npz("holdout.npz", load_fashion_mnist("holdout", slice(200))[0])
    options = small_audit_options | {"generator": GENERATOR, "policy": "augmentation"}
    with pytest.raises(DataError, match="requires a training-split class label"):
        ganaudit.evaluate(CHECKPOINT, **options)


@requires_shared_data
def test_third_party_checkpoint_is_audited_and_its_discriminator_is_ignored(
    fast_classifier_training,
):
    digits = load_dataset(SHARED_DATA / "mnist-mlp-gan/mnist/t10k-images-idx3-ubyte.gz")
    images = read_all_pixels(digits)
    save_npz("train.npz", images[:2000], digits.labels[:2000])
    save_npz("holdout.npz", images[2000:3000], digits.labels[2000:3000])
    Path("mlp.py").write_text(
        "from torch.nn import *\n"
        "G = Sequential(Linear(64, 256), ReLU(), Linear(256, 256), ReLU(),\n"
        "               Linear(256, 784), Tanh())"
    )
    card = ganaudit.evaluate(
        SHARED_DATA / "mnist-mlp-gan/checkpoint",
        generator="mlp.py:G",
        train="train.npz",
        holdout="holdout.npz",
        evaluator="classifier",
    )
    assert [run.path for run in card.evidence.runs] == ["G.ckpt"]
    assert card.evidence.notes == ["Not runs, so ignored: D.ckpt."]
    assert get_outcomes(card)["memorisation"] == "pass"


@pytest.mark.parametrize(
    "name", [name for name in ganaudit.__all__ if not name.endswith(("Error", "__"))]
)
def test_every_public_signature_can_be_inspected(name):
    assert inspect.signature(getattr(ganaudit, name)).parameters


@pytest.mark.parametrize(
    ("module", "library"),
    [("commands.evaluate", "torch"), ("commands.lock", "torch"), ("project.config", "numpy")],
)
def test_entry_point_does_not_import_a_slow_library(module, library):
    script = f"import sys, ganaudit.{module}; sys.exit('{library}' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
