"""Data formats, crops and label tables, tested end to end through the commands."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset
from torchvision.transforms import functional

import ganaudit
from ganaudit import AuditError
from ganaudit.copy_detection.index import CopyMatches, CopyThreshold
from ganaudit.copy_detection.search import CopySearcher
from ganaudit.data.pixels import resize_images
from ganaudit.project.splits import read_dataset
from ganaudit.runtime.progress import ProgressReporter
from ganaudit.schema.options import AuditOptions
from tests.data.containers import (
    encode_by_class,
    encode_png,
    read_contents,
    write_container,
    write_idx_pair,
    write_parquet,
)
from tests.samples import load_fashion_mnist, read_all_pixels, save_image_directory, save_npz

IMAGES, LABELS = load_fashion_mnist("train", slice(400))
HOLDOUT, HOLDOUT_LABELS = load_fashion_mnist("holdout", slice(200))


@pytest.fixture(autouse=True)
def sample_set():
    save_npz("runs/a.npz", load_fashion_mnist("train", slice(1000, 1200))[0])


def load_with_options(data, **options):
    return read_dataset(data, AuditOptions.validate_input(options, "Options"), ProgressReporter())


def test_metrics_are_identical_in_every_container(fixture_lock, monkeypatch):
    images, labels = IMAGES[:60], LABELS[:60]
    names, class_indices = np.unique_inverse(labels)
    files, rgb = encode_by_class(images, labels), np.stack([images] * 3, axis=-1)
    paths = [write_container(name, files) for name in ("a", "a.zip", "a.tar", "a.tar.gz")]
    paths += [
        write_parquet("a.parquet", images, class_indices, names.tolist()),
        write_idx_pair("a", images, class_indices),
    ]
    paths += [save_npz("nhwc.npz", rgb), save_npz("nchw.npz", rgb.transpose(0, 3, 1, 2))]
    paths += [save_npz("float.npz", rgb / 127.5 - 1)]
    save_npz("few.npz", HOLDOUT[:40])
    scores = []
    for path in paths:
        monkeypatch.setenv("GANAUDIT_CACHE", f"cache of {path}")  # forces a decode
        scores.append(ganaudit.score(path, "few.npz", lock=fixture_lock, evaluator="classifier"))
    assert scores[0].metrics["classifier"]["fid"].value > 0
    assert all(score.metrics == scores[0].metrics for score in scores)


def test_locked_in_memory_data_must_be_passed_again(small_audit_options):
    on_disk = ganaudit.evaluate("runs", **small_audit_options).evidence
    Path("ganaudit.lock").rename("first.lock")
    pairs = list(zip(torch.tensor(HOLDOUT)[:, None] / 255, HOLDOUT_LABELS, strict=True))
    options = small_audit_options | {"train": (torch.tensor(IMAGES), LABELS), "holdout": pairs}
    assert ganaudit.evaluate("runs", **options).evidence.runs == on_disk.runs
    with pytest.raises(
        AuditError, match=r"no path for the train split.*train=\.\.\..*--train DATA"
    ):
        ganaudit.evaluate("runs")
    with pytest.raises(AuditError, match="the holdout data does not match the locked holdout"):
        ganaudit.evaluate("runs", **options | {"holdout": TensorDataset(torch.tensor(HOLDOUT[1:]))})


def pad_horizontally(images):
    """Center each image in a wider frame."""
    return np.pad(images, [(0, 0), (0, 0), (6, 6)], constant_values=99)


def test_crop_is_stored_in_lock_and_matches_precropped_audit(small_audit_options):
    save_npz("runs/copier.npz", IMAGES[:200])
    cropped = ganaudit.evaluate("runs", **small_audit_options).evidence
    Path("ganaudit.lock").rename("first.lock")
    save_npz("train.npz", pad_horizontally(IMAGES), LABELS)
    save_npz("holdout.npz", pad_horizontally(HOLDOUT), HOLDOUT_LABELS)
    ganaudit.evaluate("runs", **small_audit_options, crop="square")
    repeated = ganaudit.evaluate("runs", samples=200).evidence
    assert (repeated.runs, "centre-cropped" in repeated.protocol.resize) == (cropped.runs, True)
    with pytest.raises(AuditError, match="was created with another --crop"):
        ganaudit.evaluate("runs", crop=20)


@pytest.mark.parametrize("preprocessing", ["cropped", "stretched"])
def test_copies_are_detected_with_cropped_or_stretched_training_data(preprocessing):
    wide = np.dstack([IMAGES[::-1, :, -5:], IMAGES, np.roll(IMAGES, 7, axis=0)[..., :5]])
    samples = np.stack([IMAGES] * 3, axis=-1)
    samples = (
        samples if preprocessing == "cropped" else resize_images(np.stack([wide] * 3, -1), (28, 28))
    )
    searcher = CopySearcher(
        [load_with_options(wide[:200]).resize_dataset((28, 28))],
        torch.device("cpu"),
        ProgressReporter(),
    )
    unseen = searcher.find_matches(load_with_options(wide[200:340]).resize_dataset((28, 28)), "")
    threshold = CopyThreshold.from_unseen_matches(unseen, None, "holdout")
    copies, non_copies = (
        CopyMatches(**searcher.extractor.extract(batch)) for batch in (samples[:30], samples[340:])
    )
    assert threshold.flag_copies(copies).all()
    assert list(searcher.datasets[0].rows[copies.original]) == list(range(30))
    assert threshold.flag_copies(non_copies).mean() <= 0.05


@pytest.mark.parametrize(
    ("crop", "output_size"),
    [("square", (25, 25)), ("4:2", (19, 38)), (18, (18, 18)), ("21 X 20", (20, 21))],
)
def test_crop_matches_torchvision(crop, output_size):
    images = pad_horizontally(IMAGES[:6])[:, :25, :38]
    expected = [functional.center_crop(Image.fromarray(image), output_size) for image in images]
    assert read_contents(load_with_options(images, crop=crop)) == read_contents(
        load_with_options(expected)
    )
    assert read_all_pixels(load_with_options(images)).shape == (6, 25, 38, 3)


@pytest.mark.parametrize(("crop", "message"), [(29, "6 images are too small"), ("0:1", "square")])
def test_invalid_crop_error_states_cause(crop, message):
    with pytest.raises(AuditError, match=message):
        load_with_options(IMAGES[:6], crop=crop)


def write_splits_with_shared_table(prefixed=True):
    save_image_directory("data/train", IMAGES)
    write_container(
        "data/test.zip",
        {f"{index:04}.png": encode_png(image) for index, image in enumerate(HOLDOUT)},
    )
    rows = [
        f"{split * prefixed}{index:04}.png,{label}"
        for split, labels in [("train/", LABELS), ("test/", HOLDOUT_LABELS)]
        for index, label in enumerate(labels)
    ]
    Path("data/all.csv").write_text("\n".join(["image,dx", *rows]))
    return {"train": "data/train", "holdout": "data/test.zip", "labels": "data/all.csv"}


def test_external_table_labels_all_splits_and_is_stored_in_lock(small_audit_options):
    expected = ganaudit.evaluate("runs", **small_audit_options).evidence.runs
    Path("ganaudit.lock").rename("first.lock")
    options = small_audit_options | write_splits_with_shared_table()
    with pytest.raises(AuditError, match="--label-column; the columns are image and dx"):
        ganaudit.evaluate("runs", **options)
    ganaudit.evaluate("runs", **options, label_column="dx")
    assert json.loads(Path("ganaudit.lock/manifest.json").read_text())["reading"]["labels"]
    assert ganaudit.evaluate("runs", samples=200).evidence.runs == expected


def test_row_matching_images_in_two_splits_is_rejected(small_audit_options):
    with pytest.raises(AuditError, match="400 rows match more than one image"):
        ganaudit.evaluate(
            "runs", **small_audit_options | write_splits_with_shared_table(False), label_column="dx"
        )


def test_external_table_labels_parquet_but_not_arrays():
    lines = (
        json.dumps({"id": f"{index:04}", "label": label}) for index, label in enumerate(LABELS[:9])
    )
    Path("a.jsonl").write_text("\n".join(lines))
    rows = write_parquet("a.parquet", IMAGES[:9], [0] * 9)
    assert read_contents(load_with_options(rows, labels="a.jsonl")) == read_contents(
        load_with_options((IMAGES[:9], LABELS[:9]))
    )
    with pytest.raises(AuditError, match="has no file names"):
        load_with_options(save_npz("a.npz", IMAGES[:9]), labels="a.jsonl")


def test_no_labels_ignores_invalid_labels():
    attributes = (IMAGES[:9], np.ones((9, 40)))
    with pytest.raises(AuditError, match="Provide one value for each image"):
        load_with_options(attributes)
    assert load_with_options(attributes, no_labels=True).labels is None
