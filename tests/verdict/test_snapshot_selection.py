"""Regressions and the recommendation among judged snapshots, and how they are rendered."""

import re

import pytest
from rich.console import Console

from ganaudit.report.track import describe_snapshot_status, render_track_page, render_track_summary
from ganaudit.schema.results import SkippedFile, SnapshotResult, TrackResult
from ganaudit.verdict.judgement import judge
from ganaudit.verdict.policies import POLICIES
from ganaudit.verdict.snapshot_selection import find_regressions, recommend_snapshot
from tests.evidence import (
    CLASS_NAMES,
    NOW,
    make_class_measurements,
    make_copy_statistics,
    make_estimate,
    make_evidence,
    make_metrics,
    make_modes,
    make_run,
)

POLICY = POLICIES["checkpoint"]


def make_track(*changes, class_names=CLASS_NAMES):
    """Build a track with one snapshot for each of `changes`, applied to a passing run."""
    evidence = make_evidence(make_run(modes=make_modes(class_names)), class_names=class_names)
    snapshots = []
    for step, change in enumerate(changes):
        defaults = {} if "non_finite" in change else {"modes": make_modes(class_names)}
        run = make_run(**{"name": str(step)} | defaults | change)
        card = judge(evidence.model_copy(update={"runs": [run]}), POLICY)
        snapshots.append(
            SnapshotResult(
                steps=[step], tag="", run=run, verdict=card.verdict, findings=card.findings
            )
        )
    return TrackResult(
        name=class_names[0],
        snapshots=snapshots,
        skipped=[SkippedFile(path=class_names[0], reason=class_names[0])],
        losses=find_regressions(snapshots, evidence.yardstick, POLICY.limits),
        recommendation=recommend_snapshot(snapshots),
        command=class_names[0],
        notes=[],
        policy=POLICY,
        yardstick=evidence.yardstick,
        protocol=evidence.protocol,
        lock=evidence.lock,
        created=NOW,
    )


def override_metrics(**values):
    return {"metrics": make_metrics(**values)}


def override_cat_share(share, recall=0.9):
    return {
        "modes": make_modes(
            cat=make_class_measurements(share, recall), dog=make_class_measurements(1 - share)
        )
    }


@pytest.mark.parametrize(
    ("recalls", "expected"),
    [
        ([0.0, 0.1, 0.5, 0.8], []),
        ([0.8, 0.75, 0.7, 0.8], []),
        ([0.8, 0.7, 0.62, 0.55, 0.5], [(3, None)]),
        ([0.3, 0.05, 0.06, 0.4, 0.1], [(1, 3), (4, None)]),
        ([make_estimate(0.8, 0.1), make_estimate(0.5, 0.1)], []),
    ],
)
def test_recall_regression_requires_a_large_and_significant_drop(recalls, expected):
    result = make_track(*(override_metrics(recall=recall) for recall in recalls))
    assert [(loss.at, loss.regained) for loss in result.losses] == expected


def test_recall_drop_with_rising_coverage_is_not_a_regression():
    assert not make_track(
        override_metrics(recall=0.9, coverage=0.1), override_metrics(recall=0.5)
    ).losses


def test_class_regression_requires_an_earlier_valid_share():
    [loss] = make_track(
        override_cat_share(0.5),
        {"non_finite": "its weights"},
        override_cat_share(0.1),
        override_cat_share(0.05),
    ).losses
    assert (loss.family, loss.at, loss.before, loss.after) == ("cat", 2, 0.5, 0.1)
    assert not make_track(override_cat_share(0.2), override_cat_share(0.0)).losses
    assert not make_track(
        override_cat_share(0.7, recall=0.0), override_cat_share(0.1)
    ).losses  # noise classified as cats


@pytest.mark.parametrize(
    ("competitor", "exclusion"),
    [
        ({"train_copies": make_copy_statistics(200)}, "copies training images"),
        ({"train_copies": make_copy_statistics(5, near_exact=3)}, "may copy training images"),
        ({"train_copies": make_copy_statistics(2, searched=100)}, "may copy training images"),
        ({"holdout_copies": make_copy_statistics(200)}, "copies tuning images"),
    ],
)
def test_copying_snapshot_is_excluded_even_if_others_fail_more(competitor, exclusion):
    result = make_track(competitor, override_metrics(fid=50, precision=0.1, recall=0.1))
    assert (result.recommendation.snapshot, result.recommendation.barred) == (1, {0: exclusion})
    assert f"has a lower FID, but {exclusion}" in result.recommendation.reason
    assert "expect an audit to fail it" in result.recommendation.reason


def test_fid_breaks_ties_only_among_equally_ranked_snapshots():
    result = make_track(
        override_metrics(fid=9),
        override_metrics(fid=5),
        override_metrics(fid=1) | override_cat_share(0.1),
        override_metrics(fid=7),
    )
    assert result.recommendation.snapshot == 1
    assert "Snapshot 2 has a lower FID, but fails mode_coverage" in result.recommendation.reason


def test_best_failing_snapshot_is_not_shown_as_recommended():
    assert (
        describe_snapshot_status(make_track(override_metrics(recall=0.1)), 0) == "BEST, BUT FAILS"
    )
    assert describe_snapshot_status(make_track(override_metrics()), 0) == "RECOMMENDED"


def test_reason_omits_a_failure_that_the_best_snapshot_shares():
    competitor = override_metrics(fid=1, recall=0.1, precision=make_estimate(0.5, 0.2))
    reason = make_track(override_metrics(fid=9, recall=0.1), competitor).recommendation.reason
    assert reason.endswith("Snapshot 1 has a lower FID, but may also fall short on precision.")


def test_names_are_escaped_and_the_table_fits_80_columns():
    name = "<script>|=1+1[red]\x1b[2J" + "x" * 60
    class_lost = {
        "name": name,
        "modes": make_modes((name, "dog"), **{name: make_class_measurements(0.0)}),
    }
    result = make_track(
        {"name": name}, class_lost | override_metrics(fid=12345), class_names=(name, "dog")
    )
    console = Console(width=80)
    with console.capture() as captured:
        console.print(render_track_summary(result))
    stdout, page = captured.get(), render_track_page(result)
    assert re.search(r"…x+ +12,345 .* class lost\n", stdout)
    assert ("<script>|=1+1[red]" in stdout, "\x1b" in stdout) == (True, False)
    assert ("&lt;script&gt;" in page, "<script" in page) == (True, False)


def test_track_without_finite_snapshots_renders_a_page():
    result = make_track({"non_finite": "its weights"})
    assert result.recommendation.reason == "Every snapshot is not finite."
    assert "None to recommend" in render_track_page(result)


@pytest.mark.parametrize(
    ("train_copies", "label"),
    [(make_copy_statistics(6, 3), "may copy"), (make_copy_statistics(100), "copies")],
)
def test_status_is_copies_only_if_a_copy_criterion_fails(train_copies, label):
    track = make_track({}, {"train_copies": train_copies, "metrics": make_metrics(recall=0.1)})
    assert (track.snapshots[1].verdict, describe_snapshot_status(track, 1)) == ("fail", label)
