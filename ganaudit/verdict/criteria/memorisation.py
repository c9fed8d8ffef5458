"""Criterion: the samples are not copies of training images."""

from collections.abc import Iterator
from math import sqrt

from ganaudit.runtime.formatting import format_count, format_percent
from ganaudit.schema.card import CheckValue, DataKind, Policy
from ganaudit.schema.evidence import (
    Z95,
    CopyBaseline,
    CopyStatistics,
    Estimate,
    Evidence,
    RealReference,
    RunEvidence,
)
from ganaudit.verdict.checks import (
    SIGNIFICANCE,
    CheckResult,
    check_each_run,
    compute_beta_binomial_tail,
    compute_rate_difference_bound,
    compute_wilson_bound,
)
from ganaudit.verdict.criteria.base import (
    ALL_POLICIES,
    CriterionDefinition,
    LikelyCause,
    LimitDefinition,
)

_MAX_CHANCE_RATE = 0.02  # above this false-positive rate, the number of flags is uninformative
_NOMINAL_CHANCE_RATE = 0.002  # the rate that every stored card's threshold was calibrated to
_SIZE_FACTORS = (2, 3, 5, 10, 20)  # the multiples of the sample size that are tried, in order
_MAX_SIZE_FACTOR = 50
_SIGNIFICANT_NEAR_EXACT_COUNT = 20  # against none among the same number of real images


def check_memorisation(evidence: Evidence, policy: Policy) -> Iterator[CheckResult]:
    """Yield checks of the copy rate and near-exact copy count of each run in `evidence`."""
    limits = policy.limits

    def check_run_memorisation(
        run: RunEvidence, real_reference: RealReference
    ) -> Iterator[CheckResult]:
        if copies := run.train_copies:
            baseline = real_reference.train_copies
            yield check_copy_rate(run, copies, baseline, "training", limits.copy_excess)
            yield check_near_exact_copies(
                run, copies, baseline, "training", is_forbidden=limits.forbid_near_exact
            )

    return check_each_run(evidence, check_run_memorisation)


def check_copy_rate(
    run: RunEvidence,
    copies: CopyStatistics,
    baseline: CopyBaseline,
    split_label: str,
    max_excess: float,
) -> CheckResult:
    """Compare the fraction of samples flagged as copies with the false-positive rate.

    Args:
        run: The run that was searched.
        copies: The result of searching its samples.
        baseline: The result of searching real images that are not copies.
        split_label: "training" or "held-out", for the message.
        max_excess: The check passes if the upper bound on the rates' difference is below this.
    """
    copy_rate = copies.flagged / copies.searched
    chance_rate = _count_false_positives(baseline) / baseline.copies.searched
    excess_bound, p_value = _test_copy_rate(copies, baseline, size_factor=1)
    passed = excess_bound < max_excess and chance_rate <= _MAX_CHANCE_RATE

    required_counts: dict[DataKind, float] = {}
    if not passed and p_value > SIGNIFICANCE / 100:
        size_factor = _find_required_size_factor(copies, baseline, max_excess)
        required_count = size_factor * min(copies.searched, baseline.copies.searched)
        required_counts = _get_required_sample_counts(copies, baseline, required_count)

    originals = f"{split_label} images"
    if copies.flagged:
        originals = format_count(copies.originals, f"{split_label} image")
    message = (
        f"{run.name}: {copies.flagged:,} of {copies.searched:,} samples "
        f"({format_percent(copy_rate)}) are flagged as copies of {originals}, where chance flags "
        f"{format_percent(chance_rate)} of real images"
    )
    if chance_rate > _MAX_CHANCE_RATE:
        message += (
            "; that false-positive rate is too high to judge by, so add real images that are not "
            "near-duplicates of each other"
        )
    estimate = Estimate(
        value=copy_rate,
        low=max(compute_wilson_bound(copies.flagged, copies.searched, -Z95), 0),
        high=compute_wilson_bound(copies.flagged, copies.searched, Z95),
        se=sqrt(copy_rate * (1 - copy_rate) / copies.searched),
    )
    return CheckResult(
        message=message,
        passed=passed,
        p_value=p_value,
        margin=max_excess - excess_bound,
        run_name=run.name,
        value=CheckValue(
            subject=f"samples of {run.name} flagged as {split_label} copies",
            estimate=estimate,
            limit=min(chance_rate, _MAX_CHANCE_RATE) + max_excess,
            holds="at most",
            yardstick=chance_rate,
            unit="share",
        ),
        required_counts=required_counts,
    )


def check_near_exact_copies(
    run: RunEvidence,
    copies: CopyStatistics,
    baseline: CopyBaseline,
    split_label: str,
    is_forbidden: bool,
) -> CheckResult:
    """Check `copies.near_exact` against its limit. See `check_copy_rate` for the arguments.

    The limit is independent of the sample count and of duplicates in the real data. It is 0 if
    `is_forbidden`, and otherwise 1, because thumbnail comparison can produce a false positive.
    """
    copy_count = copies.near_exact
    if is_forbidden:
        limit = 0
        p_value = float(copy_count == 0)
    else:
        limit = 1
        real_count = baseline.copies.searched
        p_value = compute_beta_binomial_tail(copy_count, copies.searched, 1, real_count + 1)
    required_count = _SIGNIFICANT_NEAR_EXACT_COUNT * copies.searched / max(copy_count, 1)
    return CheckResult(
        message=f"{run.name}: {copy_count:,} of {copies.searched:,} samples are near-exact copies "
        f"of {split_label} images, where the policy allows {'none' if is_forbidden else 'one'}",
        passed=copy_count <= limit,
        p_value=p_value,
        margin=0 if copy_count else 1,  # so that a passing finding reports the allowed match
        run_name=run.name,
        value=CheckValue(
            subject=f"near-exact {split_label} copies from {run.name}",
            estimate=Estimate.from_standard_error(copy_count, 0),
            limit=limit,
            holds="at most",
            unit="count",
        ),
        required_counts=_get_required_sample_counts(copies, baseline, required_count),
    )


def _test_copy_rate(
    copies: CopyStatistics, baseline: CopyBaseline, size_factor: int
) -> tuple[float, float]:
    """Return the excess rate's upper bound and p-value, given `size_factor` times the data.

    The threshold is the a-th lowest of n real scores, so its false-positive rate is not known
    exactly: it is distributed as Beta(a, n + 1 - a).
    """
    flagged_count = size_factor * copies.flagged
    sample_count = size_factor * copies.searched
    a = size_factor * _count_false_positives(baseline) / baseline.clumping
    n = size_factor * baseline.copies.searched / baseline.clumping
    excess_bound = compute_rate_difference_bound(flagged_count, sample_count, a, n)
    p_value = compute_beta_binomial_tail(flagged_count, sample_count, a, n + 1 - a)
    return excess_bound, p_value


def _find_required_size_factor(
    copies: CopyStatistics, baseline: CopyBaseline, max_excess: float
) -> int:
    """Return the sample size multiplier at which the test against `max_excess` is conclusive."""
    for size_factor in _SIZE_FACTORS:
        excess_bound, p_value = _test_copy_rate(copies, baseline, size_factor)
        if excess_bound < max_excess or p_value < SIGNIFICANCE / 10:
            return size_factor
    return _MAX_SIZE_FACTOR


def _count_false_positives(baseline: CopyBaseline) -> float:
    """Return the false-positive count of `baseline`, excluding duplicates in older cards."""
    if baseline.duplicates is not None:
        return baseline.copies.flagged
    nominal_count = max(1, round(_NOMINAL_CHANCE_RATE * baseline.copies.searched))
    return min(baseline.copies.flagged, nominal_count * baseline.clumping)


def _get_required_sample_counts(
    copies: CopyStatistics, baseline: CopyBaseline, required_count: float
) -> dict[DataKind, float]:
    """Return `required_count` by data kind, for each of `copies` and `baseline` that is smaller."""
    sizes: dict[DataKind, int] = {
        "samples": copies.searched,
        "real images": baseline.copies.searched,
    }
    return {kind: required_count for kind, size in sizes.items() if size < required_count}


def describe_limits(policy: Policy) -> dict[str, str]:
    description = (
        "no significant excess over real images, and any excess under "
        f"{format_percent(policy.limits.copy_excess)} of samples"
    )
    if policy.limits.forbid_near_exact:
        description += "; none near-exact"
    return {"Copies": description}


CRITERION = CriterionDefinition(
    name="memorisation",
    question="Does it avoid copying training images?",
    failure_summary="it copies training images",
    likely_causes=[
        LikelyCause(
            description="The generator memorised training images.",
            diagnostic="The pairs in `private/review.html` match, across many originals. An "
            "earlier snapshot, or training with more data or augmentation, copies less.",
        ),
        LikelyCause(
            description="A few images are duplicated in the training set.",
            diagnostic="Many flagged samples match few originals. Remove the duplicates and train "
            "again.",
        ),
        LikelyCause(
            description="Real files were mixed into pre-generated samples.",
            diagnostic="Most flagged samples are near-exact. `private/flagged.csv` lists them.",
        ),
    ],
    check=check_memorisation,
    limits=[
        LimitDefinition(
            name="copy_excess",
            description="Maximum copy rate above that of unseen real images.",
            default=0.01,
        ),
        LimitDefinition(
            name="forbid_near_exact",
            description="Whether one near-exact copy fails the audit.",
            default=False,
            value_type=bool,
            policy_defaults={"privacy": True},
        ),
    ],
    describe_limits=describe_limits,
    policies=ALL_POLICIES,
    supports_power_analysis=True,
)
