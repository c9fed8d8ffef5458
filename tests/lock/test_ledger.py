import json
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ganaudit
from ganaudit import AuditError, judge
from ganaudit.commands.lock import open_ledger
from ganaudit.lock.ledger import Ledger, TrialKey
from ganaudit.lock.store import AuditLock
from ganaudit.runtime.files import compute_digest
from ganaudit.schema.evidence import BudgetExtension, EvaluatorIdentity
from ganaudit.verdict.policies import POLICIES
from tests.evidence import make_evidence, make_five_runs, make_metrics, make_run, write_card
from tests.samples import FIXTURES, load_dataset, load_fashion_mnist, save_npz

LEDGER_PATH, MANIFEST_PATH = Path("lock/ledger.jsonl"), Path("lock/manifest.json")


@pytest.fixture(autouse=True)
def lock_with_three_trials():
    shutil.copytree(FIXTURES / "ganaudit.lock", "lock")
    MANIFEST_PATH.write_text(json.dumps(json.loads(MANIFEST_PATH.read_text()) | {"budget": 3}))
    LEDGER_PATH.write_text("")


def load_ledger():
    return Ledger.from_lock(AuditLock.from_directory(Path("lock")))


def assign_lock_digest(evidence):
    summary = evidence.lock.model_copy(update={"digest": load_ledger().lock.manifest.digest})
    return evidence.model_copy(update={"lock": summary})


def record_audit(checkpoint, policy="release", sketch=0.0, **overrides):
    """Record an audit, and return its evidence."""
    key = TrialKey(checkpoints=[compute_digest(str(checkpoint))], protocol="", sketch=[sketch])
    evidence = assign_lock_digest(make_evidence(*make_five_runs(**overrides)))
    trial = load_ledger().record_trial(key, POLICIES[policy], evidence)
    return evidence.model_copy(update={"trial": trial})


def test_repeated_query_reuses_trial_and_new_policy_adds_entry():
    trials = [
        evidence.trial
        for evidence in (
            record_audit(1),
            record_audit(2),
            record_audit(1),
            record_audit(1, "privacy"),
        )
    ]
    assert [(trial.number, trial.entry, trial.spent) for trial in trials] == [
        (1, 1, 1),
        (2, 2, 2),
        (1, 1, 2),
        (1, 3, 2),
    ]


def test_sketch_within_tolerance_is_same_trial():
    assert [record_audit(1, sketch=sketch).trial.number for sketch in (5, 5.1, 7)] == [1, 1, 2]


def test_spent_budget_allows_only_repeats_until_extended():
    for checkpoint in range(3):
        record_audit(checkpoint)
    with pytest.raises(AuditError, match=r"exhausted after 3 trials.*--extend"):
        record_audit(3)
    assert record_audit(0).trial.number == 1
    load_ledger().append_event(BudgetExtension(trials=2, reason="a new architecture"))
    trial = record_audit(3).trial
    assert (trial.number, trial.budget, trial.extensions[0].reason) == (4, 5, "a new architecture")


@pytest.mark.parametrize(
    ("edit", "entry"),
    [
        (lambda lines: lines[1:], 1),
        (lambda lines: [lines[0], lines[2]], 2),
        (lambda lines: [lines[1], lines[0], lines[2]], 1),
        (lambda lines: [*lines[:2], lines[2].replace('"trial":3', '"trial":1')], 3),
        (lambda lines: [*lines[:2], lines[2][:50]], 3),
        (lambda lines: [lines[0], "<<<<<<< HEAD", *lines[1:]], 2),
    ],
)
def test_edited_ledger_is_detected(edit, entry):
    for checkpoint in range(3):
        record_audit(checkpoint)
    LEDGER_PATH.write_text("\n".join(edit(LEDGER_PATH.read_text().splitlines())))
    with pytest.raises(AuditError, match=f"edited: entry {entry} .*version control"):
        load_ledger()


def test_raised_budget_and_deleted_ledger_are_detected():
    record_audit(1)
    MANIFEST_PATH.write_text(MANIFEST_PATH.read_text().replace('"budget": 3', '"budget": 30'))
    with pytest.raises(AuditError, match="edited"):
        load_ledger()
    LEDGER_PATH.unlink()
    with pytest.raises(AuditError, match=r"ledger\.jsonl cannot be read"):
        load_ledger()


def test_crlf_and_bom_are_not_edits():
    card = record_audit(1)
    LEDGER_PATH.write_bytes(b"\xef\xbb\xbf" + LEDGER_PATH.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert load_ledger().find_ledger_mismatch(card) is None


def test_truncated_ledger_is_detected_even_after_new_entries():
    first, second = record_audit(1), record_audit(2)
    LEDGER_PATH.write_text(LEDGER_PATH.read_text().splitlines()[0])
    assert load_ledger().find_ledger_mismatch(first) is None
    assert "truncated" in load_ledger().find_ledger_mismatch(second)
    record_audit(3)
    assert "truncated or rewritten" in load_ledger().find_ledger_mismatch(second)


def test_card_evidence_must_match_ledger_entry():
    load_ledger().append_event(BudgetExtension(trials=1, reason="why not"))
    card = record_audit(1, metrics=make_metrics(recall=0.1))
    improved = card.model_copy(update={"runs": make_five_runs()})
    with_runs_removed = card.model_copy(update={"runs": card.runs[:3]})
    without_extensions = card.model_copy(
        update={"trial": card.trial.model_copy(update={"extensions": []})}
    )
    assert load_ledger().find_ledger_mismatch(card) is None
    assert "evidence does not match entry 2" in load_ledger().find_ledger_mismatch(improved)
    assert "evidence does not match entry 2" in load_ledger().find_ledger_mismatch(
        with_runs_removed
    )
    assert "omits a budget extension" in load_ledger().find_ledger_mismatch(without_extensions)
    assert "a lock other than" in load_ledger().find_ledger_mismatch(
        make_evidence(*make_five_runs())
    )


def test_only_holdout_queries_require_entry():
    assert "references no entry" in load_ledger().find_ledger_mismatch(
        assign_lock_digest(make_evidence(*make_five_runs()))
    )
    assert (
        load_ledger().find_ledger_mismatch(
            assign_lock_digest(make_evidence(*make_five_runs(), holdout=False))
        )
        is None
    )
    assert (
        load_ledger().find_ledger_mismatch(
            assign_lock_digest(make_evidence(make_run(non_finite="its samples")))
        )
        is None
    )


def test_gate_verifies_baseline_against_ledger():
    lowered = record_audit(1).model_copy(
        update={"runs": make_five_runs(metrics=make_metrics(recall=0.5))}
    )
    write_card(judge(lowered), "last.json")
    with pytest.raises(
        AuditError, match=r"baseline last\.json is rejected: the card's evidence does not match"
    ):
        ganaudit.gate(
            write_card(judge(record_audit(2, samples=1999))), baseline="last.json", lock="lock"
        )


def test_gate_decodes_samples_with_locked_window():
    manifest, images = (
        json.loads(MANIFEST_PATH.read_text()),
        load_fashion_mnist("train", slice(20))[0],
    )
    manifest["reading"]["window"] = [0, 16 * 255]
    MANIFEST_PATH.write_text(json.dumps(manifest))
    audited_digest = load_dataset(save_npz("8-bit.npz", images)).digest
    card = write_card(judge(record_audit(1, kind="samples", digest=audited_digest)))
    assert ganaudit.gate(
        card, lock="lock", checkpoint=save_npz("scan.npz", 16 * images.astype("u2"))
    )


def test_lock_without_ledger_can_register_evaluator():
    manifest = json.loads(MANIFEST_PATH.read_text())
    MANIFEST_PATH.write_text(
        json.dumps({key: manifest[key] for key in manifest.keys() - {"budget"}})
    )
    LEDGER_PATH.unlink()
    load_ledger().lock.register_evaluator(
        EvaluatorIdentity(name="new", weights="", preprocessing=""), {}
    )
    assert ("new" in load_ledger().lock.manifest.evaluators, record_audit(1).trial.number) == (
        True,
        1,
    )


def test_config_in_other_directory_selects_its_ledger():
    record_audit(1)
    shutil.copytree("lock", "project/ganaudit.lock")
    Path("project/ganaudit.toml").touch()
    assert open_ledger(Path("project/ganaudit.toml"), {}).spent_trials == 1


def test_lock_files_override_project_gitignore():
    Path(".gitignore").write_text("*.safetensors\n*.jsonl\n/lock\n")
    with AuditLock.create_directory(
        Path("new"), load_ledger().lock.manifest, {"classifier.safetensors": b""}
    ).get_write_mutex():
        subprocess.run(["git", "init"], check=True, capture_output=True)
        untracked_files = subprocess.check_output(
            ["git", "ls-files", "-o", "--exclude-standard", "new"]
        )
    names = [Path(name).name for name in untracked_files.decode().split()]
    assert names == [".gitignore", "classifier.safetensors", "ledger.jsonl", "manifest.json"]


@given(st.lists(st.integers(0, 5), max_size=8), st.text(min_size=1))
def test_spent_trials_count_distinct_queries_and_reason_round_trips(checkpoints, reason):
    LEDGER_PATH.write_text("")
    load_ledger().append_event(BudgetExtension(trials=3, reason=reason))
    for checkpoint in checkpoints:
        record_audit(checkpoint)
    assert (load_ledger().spent_trials, load_ledger().extensions[0].reason) == (
        len(set(checkpoints)),
        reason,
    )
