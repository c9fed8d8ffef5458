"""Compare the judged snapshots of one run: recommend one to audit, and find regressions."""

from collections.abc import Callable, Iterator
from functools import partial
from math import hypot
from typing import NamedTuple

from ganaudit.runtime.formatting import format_list, format_number
from ganaudit.schema.card import Finding, PolicyLimits
from ganaudit.schema.evidence import Estimate, RealReference
from ganaudit.schema.results import DiversityLoss, SnapshotRecommendation, SnapshotResult
from ganaudit.verdict.checks import Z_FAIL

MIN_RECALL_RATIO = 3 / 4  # of the best recall so far


class _RankingKey(NamedTuple):
    """The ascending sort key of a snapshot. `fid` is last because it can miss a dropped class."""

    failed_count: int
    beyond_limit_count: int  # criteria whose estimate misses the limit, but not significantly
    is_not_pass: bool
    fid: float


def recommend_snapshot(snapshots: list[SnapshotResult]) -> SnapshotRecommendation:
    """Return the best-ranked of `snapshots` for a holdout trial, with the reason.

    Snapshots that are not finite or that copy real images are never selected.
    """
    exclusions = {}
    ranking_keys = {}
    for index, snapshot in enumerate(snapshots):
        if exclusion := _get_exclusion_reason(snapshot):
            exclusions[index] = exclusion
        else:
            ranking_keys[index] = _compute_ranking_key(snapshot)
    if not ranking_keys:
        reason = f"Every snapshot {' or '.join(dict.fromkeys(exclusions.values()))}."
        return SnapshotRecommendation(snapshot=None, reason=reason, barred=exclusions)

    best_index = min(ranking_keys, key=ranking_keys.__getitem__)
    best_key = ranking_keys[best_index]
    tie_count = sum(key[:-1] == best_key[:-1] for key in ranking_keys.values())  # apart from FID
    reason = _describe_recommendation(snapshots[best_index], tie_count)

    fids = {
        index: _get_fid(snapshot)
        for index, snapshot in enumerate(snapshots)
        if snapshot.run.metrics
    }
    lowest_index = min(fids, key=fids.__getitem__)
    if fids[lowest_index] < best_key.fid:
        lowest = snapshots[lowest_index]
        weakness = exclusions.get(lowest_index) or _describe_unmet_criteria(
            lowest, best_key.failed_count
        )
        reason += f" Snapshot {lowest.run.name} has a lower FID, but {weakness}."
    return SnapshotRecommendation(snapshot=best_index, reason=reason, barred=exclusions)


def _get_exclusion_reason(snapshot: SnapshotResult) -> str | None:
    """Return the reason that `snapshot` is excluded from recommendation, or None.

    Suspected copies exclude it even if their count is not significant, because it could not pass an
    audit.
    """
    copies = snapshot.run.train_copies
    failed = snapshot.get_criteria("fail")
    if not copies:
        return "is not finite"
    if "memorisation" in failed:
        return "copies training images"
    if "holdout_integrity" in failed:
        return "copies tuning images"
    [finding] = (finding for finding in snapshot.findings if finding.criterion == "memorisation")
    if _is_estimate_beyond_limit(finding) or copies.near_exact > 1:
        return "may copy training images"
    return None


def _compute_ranking_key(snapshot: SnapshotResult) -> _RankingKey:
    return _RankingKey(
        failed_count=len(snapshot.get_criteria("fail")),
        beyond_limit_count=sum(map(_is_estimate_beyond_limit, snapshot.findings)),
        is_not_pass=snapshot.verdict != "pass",
        fid=_get_fid(snapshot),
    )


def _is_estimate_beyond_limit(finding: Finding) -> bool:
    """Return whether `finding` is inconclusive and its point estimate violates the limit."""
    if finding.outcome != "inconclusive" or not finding.reading:
        return False
    margin = finding.reading.estimate.value - finding.reading.limit
    return margin < 0 if finding.reading.holds == "at least" else margin > 0


def _get_fid(snapshot: SnapshotResult) -> float:
    """Return the FID of `snapshot` under the first evaluator."""
    return next(iter(snapshot.run.metrics.values()))["fid"].value


def _describe_recommendation(best: SnapshotResult, tie_count: int) -> str:
    if best.verdict == "pass":
        message = "It meets every criterion on the tuning split."
    elif best.verdict == "inconclusive":
        message = (
            f"It fails no criterion on the tuning split, but {_describe_unmet_criteria(best)}."
        )
    else:
        message = (
            f"It is the best so far, but {_describe_unmet_criteria(best)}, so expect an audit to "
            "fail it."
        )
    if tie_count == 1:
        return message
    evaluator = next(iter(best.run.metrics))
    return (
        f"{message} Of {tie_count:,} such snapshots, it has the lowest FID ({evaluator}), "
        f"{format_number(_get_fid(best))}."
    )


def _describe_unmet_criteria(snapshot: SnapshotResult, best_failed_count: int = 0) -> str:
    """Describe why `snapshot` ranks below one that fails `best_failed_count` criteria."""
    failed = snapshot.get_criteria("fail")
    if len(failed) > best_failed_count:
        return f"fails {format_list(failed)}"
    beyond_limit = [
        finding.criterion for finding in snapshot.findings if _is_estimate_beyond_limit(finding)
    ]
    if beyond_limit:
        return f"may {'also ' if failed else ''}fall short on {format_list(beyond_limit)}"
    return f"leaves {format_list(snapshot.get_criteria('inconclusive'))} undecided"


def find_regressions(
    snapshots: list[SnapshotResult], real_reference: RealReference, limits: PolicyLimits
) -> list[DiversityLoss]:
    """Return the regressions in recall or class proportion over `snapshots`, in training order."""
    measured = {
        index: snapshot
        for index, snapshot in enumerate(snapshots)
        if snapshot.run.metrics and snapshot.is_ordered
    }
    regressions: list[DiversityLoss] = []
    for evaluator in real_reference.metrics:
        regressions += _find_recall_regressions(measured, evaluator)
    for class_name, real_share in real_reference.real_shares.items():
        min_proportion = limits.family_share * real_share.value
        regressions += _find_class_regressions(measured, class_name, min_proportion)
    return sorted(regressions, key=lambda regression: regression.at)


def _find_recall_regressions(
    snapshots: dict[int, SnapshotResult], evaluator: str
) -> Iterator[DiversityLoss]:
    """Yield significant decreases in recall under `evaluator`, unless coverage increased.

    Outlier samples inflate recall, so a decrease with higher coverage is not a regression.
    """
    metrics = {index: snapshot.run.metrics[evaluator] for index, snapshot in snapshots.items()}
    recall = {index: values["recall"] for index, values in metrics.items()}
    coverage = {index: values["coverage"] for index, values in metrics.items()}

    def is_regressed(best_index: int, index: int) -> bool:
        is_low = recall[index].value < MIN_RECALL_RATIO * recall[best_index].value
        return is_low and not _is_significantly_greater(coverage[index], coverage[best_index])

    build_regression = partial(DiversityLoss, family=None, evaluator=evaluator)
    return _find_significant_decreases(recall, set(recall), is_regressed, build_regression)


def _find_class_regressions(
    snapshots: dict[int, SnapshotResult], class_name: str, min_proportion: float
) -> Iterator[DiversityLoss]:
    """Yield significant decreases in the proportion of `class_name` to below `min_proportion`."""
    shares = {}
    baseline_indices = set()
    for index, snapshot in snapshots.items():
        modes = snapshot.run.modes
        if not modes or not (share := modes.families[class_name].share):
            continue
        shares[index] = share
        # Noise is all classified as one class, so a high share is a baseline only if no criterion
        # failed for that class.
        has_failed = any(
            finding.outcome == "fail" and class_name in finding.families
            for finding in snapshot.findings
        )
        if share.value >= min_proportion and not has_failed:
            baseline_indices.add(index)

    def is_regressed(best_index: int, index: int) -> bool:
        return shares[index].value < min_proportion

    build_regression = partial(DiversityLoss, family=class_name, evaluator=None)
    return _find_significant_decreases(shares, baseline_indices, is_regressed, build_regression)


def _find_significant_decreases(
    estimates: dict[int, Estimate],
    baseline_indices: set[int],
    is_regressed: Callable[[int, int], bool],
    build_regression: Callable[..., DiversityLoss],
) -> Iterator[DiversityLoss]:
    """Yield a regression for each significant decrease of `estimates` from its running maximum.

    Args:
        estimates: The quantity by snapshot index, in training order.
        baseline_indices: The indices that are eligible as the running maximum.
        is_regressed: A predicate of (best index, index). A regression lasts while it is true.
        build_regression: Builds the record from the keywords `before`, `after` and `at`.
    """
    best_index = None
    regression = None
    for index, estimate in estimates.items():
        if best_index is not None and is_regressed(best_index, index):
            best = estimates[best_index]
            if regression is None and _is_significantly_greater(best, estimate):
                regression = build_regression(before=best.value, after=estimate.value, at=index)
            continue
        if regression:
            yield regression.model_copy(update={"regained": index})
            regression = None
        is_new_best = best_index is None or estimate.value > estimates[best_index].value
        if index in baseline_indices and is_new_best:
            best_index = index
    if regression:
        yield regression


def _is_significantly_greater(first: Estimate, second: Estimate) -> bool:
    return first.value - second.value > Z_FAIL * hypot(first.se, second.se)
