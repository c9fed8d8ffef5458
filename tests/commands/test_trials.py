"""How audits spend the trial budget, and what they record in the ledger."""

import random
import shutil
import sys
import time
from pathlib import Path

import pytest

import ganaudit
from ganaudit import AuditError
from ganaudit.commands.lock import create_or_verify_lock
from ganaudit.lock.ledger import Ledger
from ganaudit.lock.store import AuditLock
from ganaudit.runtime.errors import ConfigurationError, DataError, LockError
from ganaudit.runtime.progress import ProgressReporter
from tests.processes import start_evaluate
from tests.samples import FIXTURES, GENERATOR, load_fashion_mnist, save_npz

CHECKPOINT = FIXTURES / "good/seed0.safetensors"


@pytest.fixture(autouse=True)
def lock_with_six_trials(small_audit_options):
    save_npz("tuning.npz", *load_fashion_mnist("holdout", slice(200, 400)))
    options = small_audit_options | {"tuning": "tuning.npz", "budget": 6}
    create_or_verify_lock(None, options, ProgressReporter())


def load_ledger():
    return Ledger.from_lock(AuditLock.from_directory(Path("ganaudit.lock")))


def save_sample_set(index):
    """Write 200 unseen real images, which differ for each `index`, and return the path."""
    start = 1000 + 200 * index
    images, _ = load_fashion_mnist("train", slice(start, start + 200))
    return save_npz(f"runs/{index}.npz", images)


def run_trial(checkpoint=CHECKPOINT, **options):
    """Audit `checkpoint`, and return its trial number."""
    options = {"generator": GENERATOR, "samples": 200} | options
    return ganaudit.evaluate(checkpoint, **options).evidence.trial.number


def test_different_samples_spend_a_trial_but_a_different_name_or_policy_does_not():
    shutil.copy(FIXTURES / "model.py", "moved.py")
    renamed_checkpoint = shutil.copy(CHECKPOINT, save_sample_set(0).with_name("G.safetensors"))
    assert run_trial() == 1
    assert run_trial(renamed_checkpoint, generator="moved.py:Generator") == 1
    assert run_trial(policy="privacy") == 1
    assert run_trial(sampling_seed=1) == 2
    assert run_trial(output_range="-1:2") == 3
    assert run_trial(samples=220) == 4


def test_adapter_that_changes_only_some_samples_spends_a_trial():
    shutil.copy(FIXTURES / "model.py", "model.py")
    Path("adapter.py").write_text(
        "from model import Generator\n"
        "class FlipEveryTenth(Generator):\n"
        "    def forward(self, z):\n"
        "        images = super().forward(z)\n"
        "        images[9::10] = images[9::10].flip(-2)\n"
        "        return images\n"
    )
    assert [run_trial(), run_trial(generator="adapter.py:FlipEveryTenth")] == [1, 2]


def test_exhausted_budget_shows_no_result_until_an_extension_is_recorded(run_cli):
    for index in range(6):
        ganaudit.evaluate(save_sample_set(index))
    samples = save_sample_set(6)
    exit_code, stdout, stderr = run_cli("evaluate", samples)
    assert (exit_code, stdout) == (2, "")
    assert not Path("ganaudit-card/card.json").exists()
    assert "budget of ganaudit.lock is exhausted" in stderr
    assert run_cli("evaluate", samples, "--budget", 99)[0] == 2
    assert run_cli("lock", "--extend", 2)[0] == 2
    assert "6 of its 8 trials" in run_cli("lock", "--extend", 2, "--reason", "new loss")[1]
    run_cli("evaluate", samples)
    for file_name in ("card.md", "card.html"):
        text = Path("ganaudit-card", file_name).read_text()
        assert "trial 7 of 8" in text
        assert "extended by 2 trials: new loss" in text


def test_tuning_audit_needs_no_holdout_spends_no_trial_and_fails_the_gate():
    Path("holdout.npz").unlink()
    card = ganaudit.evaluate(save_sample_set(0), split="tuning", out="card")
    assert (card.evidence.trial, load_ledger().entries) == (None, [])
    assert "tuning split" in ganaudit.gate("card", policy="checkpoint").objections[0]


def test_tuning_card_shows_no_samples_because_they_could_be_holdout_images():
    holdout_copies = save_npz("runs/a.npz", load_fashion_mnist("holdout", slice(200))[0])
    [run] = ganaudit.evaluate(holdout_copies, split="tuning", out="card").evidence.runs
    assert (run.grid, run.over_produced) == (None, None)
    page = Path("card/card.html").read_text()
    assert "<img" not in page
    assert "tuning split shows no samples" in page


def test_failed_baseline_is_reported_before_the_trial_and_on_the_card(run_cli):
    copies = save_npz("copies/a.npz", load_fashion_mnist("train", slice(200))[0])
    assert ganaudit.evaluate(copies, out="baseline").verdict == "fail"
    _, stdout, stderr = run_cli("evaluate", save_sample_set(0), "--baseline", "baseline")
    pages = [Path("ganaudit-card", name).read_text() for name in ("card.md", "card.html")]
    for text in [stdout, stderr, *pages]:
        assert "FAILED its own audit" in " ".join(text.split())
    evidence = ganaudit.load_card("ganaudit-card").evidence
    without_verdict = evidence.baseline.model_copy(update={"verdict": None})
    assert evidence.model_copy(update={"baseline": without_verdict}).digest == evidence.digest


def test_copies_of_the_tuning_split_fail_and_are_not_shown():
    tuning_images, _ = load_fashion_mnist("holdout", slice(200, 400))
    card = ganaudit.evaluate(save_npz("runs/a.npz", tuning_images))
    failed = [finding.criterion for finding in card.findings if finding.outcome == "fail"]
    assert (failed, card.evidence.runs[0].grid) == (["holdout_integrity"], None)


def test_tuning_split_that_duplicates_the_holdout_is_rejected(small_audit_options):
    options = small_audit_options | {"tuning": "holdout.npz", "lock": "other"}
    with pytest.raises(DataError, match="separate images for the tuning split"):
        create_or_verify_lock(None, options, ProgressReporter())


def test_audit_detects_an_edited_ledger():
    ganaudit.evaluate(save_sample_set(0))
    path = Path("ganaudit.lock/ledger.jsonl")
    path.write_text(path.read_text().replace('"trial":1', '"trial":0'))
    with pytest.raises(LockError, match="has been edited"):
        ganaudit.evaluate(save_sample_set(1))


def test_unusable_baseline_spends_no_trial_and_is_not_overwritten():
    ganaudit.evaluate(save_sample_set(0), out="first")
    with pytest.raises(AuditError, match="number of samples compared"):
        ganaudit.evaluate(save_sample_set(1), baseline="first", samples=100)
    with pytest.raises(ConfigurationError, match="would overwrite"):
        ganaudit.evaluate(save_sample_set(1), baseline="first/card.json", out="first")
    assert load_ledger().spent_trials == 1
    assert ganaudit.load_card("first").evidence.trial.number == 1


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux allows such file names")
def test_non_utf8_file_name_is_escaped_on_the_card():
    save_sample_set(0).rename("runs/gr\udcfcn_step1.npz")
    ganaudit.evaluate("runs", out="card")
    ganaudit.track("runs", out="curves")
    evidence = ganaudit.load_card("card").evidence
    assert evidence.runs[0].path == r"gr\udcfcn_step1.npz"
    assert load_ledger().find_ledger_mismatch(evidence) is None


def test_recipe_accepts_alternative_spellings_and_value_types():
    Path("recipe.toml").write_text('Regularization = "R1"\nseeds-tried = 20\nrates = [2e-4, 4e-4]')
    Path("ganaudit.toml").write_text('[recipe]\nobjective = "hinge"')
    samples = save_sample_set(0)
    assert ganaudit.evaluate(samples).evidence.recipe.objective == "hinge"
    recipe = ganaudit.evaluate(samples, recipe="recipe.toml", out="card").evidence.recipe
    assert (recipe.regularisation, recipe.seeds_tried, recipe.rates) == ("R1", 20, "0.0002, 0.0004")
    assert "declared, not verified" in Path("card/card.html").read_text()


def test_markdown_card_is_appended_to_the_github_step_summary(run_cli, monkeypatch):
    Path("summary.md").write_text("Earlier step")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary.md")
    run_cli("evaluate", save_sample_set(0))
    markdown = Path("ganaudit-card/card.md").read_text()
    assert Path("summary.md").read_text() == f"Earlier step\n{markdown}"


def test_concurrent_audits_lose_no_ledger_entry_and_stay_within_the_budget():
    processes = [
        start_evaluate(save_sample_set(index), cache="empty-cache", out=f"card{index}")
        for index in range(8)
    ]
    for process in processes:
        process.join()
    assert sorted(process.exitcode for process in processes) == [0] * 6 + [2] * 2
    results = [ganaudit.load_card(path).evidence for path in Path().glob("card*/card.json")]
    assert sorted(evidence.trial.number for evidence in results) == [1, 2, 3, 4, 5, 6]
    assert [load_ledger().find_ledger_mismatch(evidence) for evidence in results] == [None] * 6


def test_killed_audit_leaves_the_ledger_cache_and_card_consistent():
    samples = save_sample_set(0)
    start_evaluate(save_sample_set(1)).join()
    start_time = time.monotonic()
    start_evaluate(samples, cache="reference-cache", out="reference-card").join()
    duration = time.monotonic() - start_time
    rng = random.Random(0)
    initial_entries = load_ledger().entries

    # Six kills at random times, then one just before each of three files is renamed into place.
    for file_name in [None] * 6 + ["ledger.jsonl", "card.html", "card.json"]:
        policy = "privacy" if file_name else "checkpoint"
        process = start_evaluate(samples, "killed-cache", file_name, out="card", policy=policy)
        process.join(None if file_name else rng.uniform(0, duration))
        process.kill()
        process.join()
        assert load_ledger().entries[: len(initial_entries)] == initial_entries
        assert load_ledger().spent_trials == 2
        if Path("card/card.json").exists():
            assert not file_name
            assert load_ledger().find_ledger_mismatch(ganaudit.load_card("card").evidence) is None

    start_evaluate(samples, "killed-cache", out="card").join()
    expected = ganaudit.load_card("reference-card").evidence.runs
    assert ganaudit.load_card("card").evidence.runs == expected
