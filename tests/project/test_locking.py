"""Creating a lock, and verifying later audits against it."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import ganaudit
from ganaudit.runtime.errors import DataError, LockError
from tests.samples import load_fashion_mnist, save_image_directory, save_npz


@pytest.fixture(autouse=True)
def pregenerated_samples():
    save_npz("runs/a.npz", load_fashion_mnist("train", slice(1000, 1200))[0])


def test_first_audit_creates_the_lock_and_later_audits_need_no_options(small_audit_options):
    first = ganaudit.evaluate("runs", **small_audit_options).evidence
    second = ganaudit.evaluate("runs").evidence
    assert first.lock.made_by_this_audit is True
    assert second.lock.made_by_this_audit is False
    assert first.runs == second.runs


def test_lock_allows_moving_the_project_and_changing_the_data_format(
    small_audit_options, monkeypatch
):
    before = ganaudit.evaluate("runs", **small_audit_options).evidence
    shutil.copytree(".", "../moved", dirs_exist_ok=True)
    Path("train.npz").unlink()
    with pytest.raises(DataError, match="pass its new path with --train"):
        ganaudit.evaluate("runs")
    monkeypatch.chdir("../moved")
    holdout = save_image_directory("pngs", *load_fashion_mnist("holdout", slice(200)))
    after = ganaudit.evaluate("runs", holdout=holdout).evidence
    assert (after.lock.digest, after.runs) == (before.lock.digest, before.runs)


@pytest.mark.parametrize(
    ("modify_split", "message"),
    [
        (
            lambda images, labels: (images[1:], labels[1:]),
            r"expected 200 images, found 199 \(in \S+\)",
        ),
        (lambda images, labels: (images[:, ::-1], labels), "the pixels differ"),
        (lambda images, labels: (images, labels[::-1]), "their labels differ"),
    ],
)
def test_modified_split_stops_the_audit_and_the_error_describes_the_change(
    small_audit_options, modify_split, message
):
    ganaudit.evaluate("runs", **small_audit_options)
    save_npz("holdout.npz", *modify_split(*load_fashion_mnist("holdout", slice(200))))
    with pytest.raises(LockError, match=rf"holdout\.npz.*{message}.*ganaudit lock"):
        ganaudit.evaluate("runs")


def test_modified_classifier_file_is_rejected(small_audit_options):
    ganaudit.evaluate("runs", **small_audit_options)
    classifier_path = Path("ganaudit.lock/classifier.safetensors")
    classifier_path.write_bytes(classifier_path.read_bytes()[:-4] + bytes(4))
    with pytest.raises(LockError, match="does not match the SHA-256"):
        ganaudit.evaluate("runs")


def test_lock_option_requires_an_existing_lock(small_audit_options):
    with pytest.raises(LockError, match="no lock at elsewhere"):
        ganaudit.evaluate("runs", lock="elsewhere", **small_audit_options)
    assert not Path("elsewhere").exists()


def test_config_and_lock_in_the_checkpoint_directory_are_not_trusted(
    small_audit_options, monkeypatch
):
    ganaudit.evaluate("runs", **small_audit_options)
    shutil.copytree("ganaudit.lock", "runs/ganaudit.lock")
    Path("runs/ganaudit.toml").write_text('policy = "checkpoint"')
    monkeypatch.chdir("runs")
    with pytest.raises(LockError, match="inside the checkpoint directory, so it is not trusted"):
        ganaudit.evaluate(".")
    shutil.rmtree("ganaudit.lock")
    assert ganaudit.evaluate(".", lock="../ganaudit.lock").policy.name == "release"
    card = ganaudit.evaluate(".", lock="../ganaudit.lock", config="ganaudit.toml")
    assert card.policy.name == "checkpoint"


def save_overlapping_holdout(duplicate_count):
    """Write a holdout of 200 images, of which `duplicate_count` are training images."""
    arrays = zip(
        load_fashion_mnist("train", slice(duplicate_count)),
        load_fashion_mnist("holdout", slice(200 - duplicate_count)),
        strict=True,
    )
    images, labels = map(np.concatenate, arrays)
    images[::2] ^= 1  # simulates re-encoding with different rounding
    save_npz("holdout.npz", images, labels)


def test_training_images_in_the_holdout_are_excluded_and_counted(small_audit_options):
    save_overlapping_holdout(6)
    evidence = ganaudit.evaluate("runs", **small_audit_options).evidence
    assert (evidence.lock.set_aside, evidence.protocol.holdout) == (6, 194)


def test_copy_of_a_training_image_with_a_holdout_duplicate_is_listed_but_not_shown(
    small_audit_options,
):
    save_overlapping_holdout(6)
    save_npz("runs/a.npz", load_fashion_mnist("train", slice(6))[0])
    ganaudit.evaluate("runs", out="out", **small_audit_options)
    assert Path("out/private/flagged.csv").read_text().count("train.npz[") == 6
    assert "base64," not in Path("out/private/review.html").read_text()


def test_duplicates_within_the_training_set_do_not_hide_copies(
    small_audit_options, fast_classifier_training
):
    images, labels = load_fashion_mnist("train", slice(200))
    unseen_images, _ = load_fashion_mnist("train", slice(1000, 1160))
    save_npz("train.npz", np.concatenate([images, images[..., ::-1]]), np.tile(labels, 2))
    save_npz("runs/a.npz", np.concatenate([images[:40], unseen_images]))
    card = ganaudit.evaluate("runs", **small_audit_options)
    [finding] = (finding for finding in card.findings if finding.criterion == "memorisation")
    assert finding.outcome == "fail"


def test_config_beside_a_single_checkpoint_executes_no_code(small_audit_options):
    Path("ganaudit.toml").write_text('generator = "untrusted.py:G"')
    Path("untrusted.py").write_text('open("executed", "w")')
    shutil.copy("runs/a.npz", "a.npz")
    ganaudit.evaluate("a.npz", **small_audit_options)
    assert not Path("executed").exists()


def test_holdout_with_more_than_ten_percent_overlap_is_rejected(small_audit_options):
    save_overlapping_holdout(21)
    with pytest.raises(DataError, match=r"21 of the 200 images in holdout\.npz"):
        ganaudit.evaluate("runs", **small_audit_options)
    assert not Path("ganaudit.lock").exists()


def test_lock_stores_the_intensity_window(small_audit_options):
    for split, image_count in [("train", 400), ("holdout", 200)]:
        images, labels = load_fashion_mnist(split, slice(image_count))
        save_npz(f"{split}.npz", images.astype(np.uint16) * 16, labels)
    first = ganaudit.evaluate("runs", window="0:4080", **small_audit_options)
    assert ganaudit.evaluate("runs").evidence.runs == first.evidence.runs
    with pytest.raises(LockError, match="another --window"):
        ganaudit.evaluate("runs", window="0:1000")


def test_group_in_two_splits_is_rejected(small_audit_options, fast_classifier_training):
    holdout = load_fashion_mnist("holdout", slice(200))
    save_npz("train.npz", *load_fashion_mnist("train", slice(400)), patient=np.arange(400) // 4)
    save_npz("holdout.npz", *holdout, patient=99 + np.arange(200) // 4)
    with pytest.raises(DataError, match=r"share 1 group \(99\)"):
        ganaudit.evaluate("runs", group="patient", **small_audit_options)
    save_npz("holdout.npz", *holdout, patient=100 + np.arange(200) // 4)
    evidence = ganaudit.evaluate("runs", group="patient", **small_audit_options).evidence
    assert (evidence.lock.train.groups, evidence.yardstick.train_copies.source) == (100, "train")
