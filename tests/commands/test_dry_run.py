from pathlib import Path

import numpy as np
import pytest

import ganaudit
from ganaudit.generators.sampling import GeneratorSampler
from ganaudit.runtime.errors import ConfigurationError
from tests.samples import FIXTURES, GENERATOR, load_fashion_mnist, save_image_directory, save_npz

GOOD_RUNS = FIXTURES / "good"
CHECKPOINT = GOOD_RUNS / "seed0.safetensors"
FIXTURE_SPLITS = {"train": FIXTURES / "train.npz", "holdout": FIXTURES / "holdout.npz"}


def test_dry_run_reports_the_runs_and_writes_only_a_private_page(run_cli, small_audit_options):
    Path("ganaudit-card").mkdir()
    Path("ganaudit-card/card.json").write_text("the last release")
    options = small_audit_options | {"generator": GENERATOR}
    flags = [f"--{key}={value}" for key, value in options.items()]
    exit_code, stdout, _ = run_cli("evaluate", GOOD_RUNS, "--dry-run", *flags)
    output = " ".join(stdout.split())
    assert exit_code == 0
    for fragment in ("seed4.safetensors", "shape 48", "[-1, 1]", "400 images", "takes roughly"):
        assert fragment in output
    assert "memorisation It would take about" in output
    assert not Path("ganaudit.lock").exists()
    assert Path("ganaudit-card/card.json").read_text() == "the last release"
    assert Path("ganaudit-card/private/dry-run.html").read_text().count("<img") == 6


def test_dry_run_spends_no_trial_and_finds_all_criteria_decidable_on_enough_data(fixture_lock):
    ledger_text = (fixture_lock / "ledger.jsonl").read_text()
    result = ganaudit.dry_run(GOOD_RUNS, generator=GENERATOR, lock=fixture_lock)
    assert result.undecidable == {}
    assert (fixture_lock / "ledger.jsonl").read_text() == ledger_text
    assert "training the classifier" not in result.seconds


def test_dry_run_reports_a_rare_class_a_missing_holdout_and_too_few_seeds():
    images, labels = load_fashion_mnist("train")
    save_npz("train.npz", images, np.where(np.arange(len(labels)) < 8, "rare", labels))
    options = {"generator": GENERATOR, "evaluator": "classifier", "no_holdout": True}
    undecidable = ganaudit.dry_run(CHECKPOINT, train="train.npz", **options).undecidable
    assert list(undecidable) == ["seeds", "holdout_integrity", "mode_coverage", "seed_variance"]
    assert undecidable["mode_coverage"].endswith("for rare.")
    assert "There is no holdout" in undecidable["holdout_integrity"]


def test_time_estimate_draws_new_samples_and_includes_clustering(small_audit_options, monkeypatch):
    generate_block = GeneratorSampler.generate_block
    block_indices = set()

    def record_block(sampler, index):
        block_indices.add(index)
        return generate_block(sampler, index)

    monkeypatch.setattr(GeneratorSampler, "generate_block", record_block)
    options = small_audit_options | {"generator": GENERATOR, "no_labels": True}
    seconds = ganaudit.dry_run(CHECKPOINT, **options).seconds
    assert 1 in block_indices  # block 0 is already in memory, so timing it would measure nothing
    assert {"fitting clusters", "training the classifier", "metrics"} < seconds.keys()


def test_dry_run_does_not_index_the_data_set(small_audit_options, monkeypatch):
    monkeypatch.setattr("ganaudit.data.indexing.SourceIndexer", None)
    train = save_image_directory("train", *load_fashion_mnist("train", slice(40)))
    options = small_audit_options | {"train": train, "generator": GENERATOR}
    assert "40 images" in ganaudit.dry_run(GOOD_RUNS, **options).splits["train"]


def test_config_file_cannot_enable_dry_run():
    """A dry run exits with 0, which CI would read as a pass."""
    Path("ganaudit.toml").write_text("dry-run = true")
    with pytest.raises(ConfigurationError, match="a config file cannot set dry_run"):
        ganaudit.evaluate(GOOD_RUNS, **FIXTURE_SPLITS)


@pytest.mark.parametrize("option", ["baseline", "recipe", "sign"])
def test_dry_run_reports_a_missing_file_that_would_stop_the_audit(option):
    with pytest.raises(ganaudit.AuditError, match="missing"):
        ganaudit.dry_run(GOOD_RUNS, **FIXTURE_SPLITS, **{option: "missing"})
