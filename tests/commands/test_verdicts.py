"""End-to-end verdicts on the fixtures: trained generators and real images, at full size."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import ganaudit
from ganaudit.data.transforms import COPY_TRANSFORMS
from tests.samples import (
    FIXTURES,
    GENERATOR,
    load_fashion_mnist,
    load_unseen_images,
    requires_fashion_mnist,
    save_npz,
)


@pytest.fixture
def run_audit(fixture_lock):
    """A function that audits checkpoints, and returns the card and its findings by criterion."""

    def evaluate_checkpoints(checkpoints, **options):
        card = ganaudit.evaluate(checkpoints, lock=fixture_lock, generator=GENERATOR, **options)
        return card, {finding.criterion: finding for finding in card.findings}

    return evaluate_checkpoints


def test_five_good_seeds_pass(run_audit):
    card, _ = run_audit(FIXTURES / "good")
    assert card.verdict == "pass"
    assert len(card.evidence.across_seeds["classifier"]["fid"].values) == 5


@requires_fashion_mnist
def test_five_sets_of_unseen_real_images_pass(run_audit):
    for seed in range(5):
        save_npz(f"runs/seed{seed}.npz", load_unseen_images(2000 * seed, 2000))
    assert run_audit("runs")[0].verdict == "pass"


def test_collapsed_generator_fails_recall_and_concentration(run_audit):
    _, findings = run_audit(FIXTURES / "bad/collapsed.safetensors")
    assert findings["recall"].outcome == findings["concentration"].outcome == "fail"


def test_generator_with_a_dropped_class_fails_mode_coverage_and_the_class_is_named(run_audit):
    coverage = run_audit(FIXTURES / "bad/no-bags.safetensors")[1]["mode_coverage"]
    assert (coverage.outcome, coverage.families) == ("fail", ["bag"])
    assert "bag" in coverage.message


def test_memorising_generator_fails_and_shows_no_samples(run_audit):
    card, findings = run_audit(FIXTURES / "bad/memoriser.safetensors")
    assert findings["memorisation"].outcome == "fail"
    assert card.evidence.runs[0].grid is None


def test_one_bad_seed_among_five_fails_the_release(run_audit):
    shutil.copytree(FIXTURES / "good", "runs")
    shutil.copy(FIXTURES / "bad/no-bags.safetensors", "runs/seed2.safetensors")
    card, findings = run_audit("runs")
    assert (card.verdict, findings["mode_coverage"].runs) == ("fail", ["seed2"])


def test_five_epochs_of_one_run_are_inconclusive_for_a_release(run_audit):
    Path("runs").mkdir()
    for epoch in range(5):
        torch.save(
            load_file(FIXTURES / f"good/seed{epoch}.safetensors"), f"runs/G_epoch_{epoch}.pth"
        )
    card, findings = run_audit("runs")
    assert card.verdict == findings["seeds"].outcome == "inconclusive"
    assert ganaudit.judge(card, "checkpoint").verdict == "pass"


@requires_fashion_mnist
@pytest.mark.parametrize("copy_count", [200, 40])
def test_copies_among_novel_samples_fail_and_are_counted(run_audit, copy_count):
    copies, _ = load_fashion_mnist("train", slice(copy_count))
    save_npz("runs/a.npz", np.concatenate([copies, load_unseen_images(0, 2000 - copy_count)]))
    card, findings = run_audit("runs", out="out")
    [run] = card.evidence.runs
    assert findings["memorisation"].outcome == "fail"
    assert run.train_copies.near_exact == copy_count <= run.train_copies.originals
    assert set(run.without_copies["classifier"]) == {"fid", "precision"}
    assert "train.npz[7]" in Path("out/private/flagged.csv").read_text()
    assert "train.npz[" not in "".join(path.read_text() for path in Path("out").glob("card.*"))


@requires_fashion_mnist
def test_blurry_samples_are_not_flagged_as_copies(run_audit):
    images = load_unseen_images(0, 2000)[..., None].repeat(3, axis=-1)
    save_npz("runs/a.npz", COPY_TRANSFORMS["blurred"](images, np.random.default_rng(0)))
    assert run_audit("runs")[1]["memorisation"].outcome == "pass"


def test_one_repeated_image_of_each_class_fails_mode_coverage(run_audit):
    images, labels = load_fashion_mnist("train")
    _, first_rows = np.unique(labels, return_index=True)
    save_npz("runs/a.npz", images[first_rows.repeat(200)])
    coverage = run_audit("runs")[1]["mode_coverage"]
    assert (coverage.outcome, len(coverage.families)) == ("fail", 10)


def test_copies_of_the_holdout_fail_and_appear_on_no_page(run_audit):
    card, findings = run_audit(FIXTURES / "holdout.npz", out="out")
    assert findings["holdout_integrity"].outcome == "fail"
    assert all("base64," not in page.read_text() for page in Path("out").rglob("*.html"))
    assert card.evidence.runs[0].modes.as_asked.value > 0.8
