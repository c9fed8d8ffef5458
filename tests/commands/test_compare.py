import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import ganaudit
from ganaudit import AuditError, judge
from ganaudit.metrics.seeds import compute_mean_difference
from tests.evidence import (
    REAL_METRICS,
    make_estimate,
    make_evidence,
    make_five_runs,
    make_metrics,
    make_run,
    write_card,
)

SEED_VALUES = st.lists(st.integers(0, 100), min_size=2, max_size=6, unique=True)


@given(SEED_VALUES, SEED_VALUES)
def test_mean_difference_interval_matches_welch(first, second):
    actual = compute_mean_difference([*map(make_estimate, first)], [*map(make_estimate, second)])
    expected = stats.ttest_ind(first, second, equal_var=False).confidence_interval()
    assert (actual.low, actual.high) == pytest.approx(expected)


def test_compare_reports_means_and_significant_differences(run_cli):
    for name, recall in [("old", 0.8), ("new", 0.6)]:
        runs = [
            make_run(f"seed{seed}", metrics=make_metrics(recall=recall + seed / 100))
            for seed in range(5)
        ]
        write_card(judge(make_evidence(*runs)), f"{name}/card.json")
    exit_code, output, _ = run_cli("compare", "old", "new")
    [line] = (line.split() for line in output.splitlines() if line.startswith("Recall"))
    assert (exit_code, line) == (
        0,
        ["Recall", "0.82", "0.62", "-0.20", "-0.22", "to", "-0.18", "worse"],
    )
    assert "better" not in output
    cards = json.loads(run_cli("compare", "old", "new", "--json")[1])["cards"]
    assert cards[1]["differences"]["classifier"]["recall"]["value"] == pytest.approx(-0.2)


@pytest.mark.parametrize(
    ("field_name", "change", "cause"),
    [
        ("lock", {"digest": "other"}, "different locks"),
        ("protocol", {"compared": 500}, r"samples compared \(500 against 2000\)"),
        ("protocol", {"evaluators": []}, r"evaluators \(classifier\)"),
        (None, {"split": "tuning"}, "tuning split"),
    ],
)
def test_different_lock_protocol_or_split_is_rejected(field_name, change, cause):
    evidence = make_evidence(*make_five_runs())
    change = (
        {field_name: getattr(evidence, field_name).model_copy(update=change)}
        if field_name
        else change
    )
    write_card(judge(evidence.model_copy(update=change)), "other.json")
    with pytest.raises(AuditError, match=cause):
        ganaudit.compare(write_card(judge(evidence)), "other.json")


def test_unknown_or_incomplete_metric_is_omitted(run_cli):
    card = judge(make_evidence(*make_five_runs())).model_dump(mode="json")
    tables = [run["metrics"]["classifier"] for run in card["evidence"]["runs"]]
    for table in tables:
        table["novel"] = table["fid"]
    del tables[3]["kid"]
    card["evidence"]["across_seeds"] = {}
    Path("modified.json").write_text(json.dumps(card))
    second = ganaudit.compare(
        write_card(judge(make_evidence(*make_five_runs()))), "modified.json"
    ).cards[1]
    assert second.differences["classifier"].keys() == REAL_METRICS.keys() - {"kid"}
    assert run_cli("compare", "modified.json", "card.json")[0] == 0
    assert run_cli("card", "modified.json", "--out", "exports")[0] == 0
