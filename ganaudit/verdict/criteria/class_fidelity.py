"""Criterion: the samples of a conditional generator show the class that was requested.

The locked classifier's accuracy on the samples is compared with its accuracy on real images. A
generator that ignores its class is still right by chance: half the time with two classes, and more
often for a majority class. So the limit lies a fraction of the way from chance to real data:

    limit = chance + fraction * (real accuracy - chance)

For a class, chance is the share of all real images that the classifier predicts to be that class.
"""

from collections.abc import Iterator, Sequence
from math import hypot, inf, sumprod
from typing import NamedTuple

from ganaudit.runtime.formatting import format_count, format_list, format_percent
from ganaudit.schema.card import CheckValue, DataKind, Policy
from ganaudit.schema.evidence import (
    ClassFidelity,
    Estimate,
    Evidence,
    ModeStatistics,
    RealReference,
    RunEvidence,
)
from ganaudit.verdict.checks import Z_PASS, CheckResult, check_each_run, compare_with_limit
from ganaudit.verdict.criteria.base import (
    ALL_POLICIES,
    CriterionDefinition,
    LikelyCause,
    LimitDefinition,
)


class _ClassifierAccuracies(NamedTuple):
    """The classifier's accuracy on samples, on real images, and by chance."""

    samples: Estimate
    real: Estimate
    chance: float


def check_class_fidelity(evidence: Evidence, policy: Policy) -> Iterator[CheckResult]:
    """Yield checks of the conditional accuracy of each run. An unconditional run passes."""

    def check_run_class_fidelity(
        run: RunEvidence, real_reference: RealReference
    ) -> Iterator[CheckResult]:
        if not (run.modes and evidence.protocol):
            return
        fidelities = _get_class_fidelities(run.modes)
        if unknown_count := run.modes.unknown_label_count:
            message = (
                f"{run.name}: the labels of {format_count(unknown_count, 'sample')} name no class "
                f"of the training set ({format_list(real_reference.real_shares, 5)}). Label them "
                "with those names, or with numbers that --class-order maps to them. If they are "
                "subdirectories that are not classes, add --conditioning none"
            )
            yield CheckResult(message=message, run_name=run.name)
        elif run.modes.as_asked is None:
            yield CheckResult(
                message=_describe_unconditional_run(evidence), passed=True, margin=inf
            )
        elif not fidelities:
            message = (
                f"{run.name}: this card has no accuracy for each class. Evaluate again with the "
                "same options, which costs no trial"
            )
            yield CheckResult(message=message, run_name=run.name)
        yield from _check_class_accuracies(
            run, fidelities, real_reference, policy, evidence.protocol.holdout
        )

    return check_each_run(evidence, check_run_class_fidelity)


def _describe_unconditional_run(evidence: Evidence) -> str:
    if evidence.lock.family_source == "clusters":
        return "Does not apply: the real data has no class labels"
    return "Does not apply: no class was requested of the samples"


def _get_class_fidelities(modes: ModeStatistics) -> dict[str, ClassFidelity]:
    return {
        class_name: measurements.fidelity
        for class_name, measurements in modes.families.items()
        if measurements.fidelity
    }


def _check_class_accuracies(
    run: RunEvidence,
    fidelities: dict[str, ClassFidelity],
    real_reference: RealReference,
    policy: Policy,
    holdout_count: int,
) -> Iterator[CheckResult]:
    """Yield an accuracy check for each class in `fidelities`, and one for their weighted mean."""
    real_fidelities = _get_class_fidelities(real_reference.modes)
    accuracies: dict[str, _ClassifierAccuracies] = {}
    for name, fidelity in fidelities.items():
        real = real_fidelities.get(name)
        if not real or real.accuracy.value - real.predicted_share < Z_PASS * real.accuracy.se:
            message = (
                f"{run.name}: the classifier does not recognise real images of {name} better than "
                "chance, so its samples cannot be judged. Add images of it, or merge it with a "
                "similar class"
            )
            yield CheckResult(message=message, run_name=run.name, class_name=name)
            continue
        accuracies[name] = _ClassifierAccuracies(
            samples=fidelity.accuracy, real=real.accuracy, chance=real.predicted_share
        )
        description = f"samples requested as {name} show {name}"
        if fidelity.confused_with:
            confused_share = format_percent(fidelity.confused_share)
            description += f" ({confused_share} show {fidelity.confused_with})"
        fraction = policy.limits.family_fidelity
        yield _check_accuracy(run, name, description, accuracies[name], fraction, holdout_count)

    if accuracies:
        counts = [fidelities[name].count for name in accuracies]
        weights = [count / sum(counts) for count in counts]
        overall = _average_accuracies(list(accuracies.values()), weights)
        description = "samples show the requested class"
        if confusions := _describe_misclassifications(fidelities):
            description += f" (most confused: {confusions})"
        fraction = policy.limits.class_fidelity
        yield _check_accuracy(run, None, description, overall, fraction, holdout_count)


def _describe_misclassifications(fidelities: dict[str, ClassFidelity]) -> str:
    """Format the three most frequent misclassifications in `fidelities`, such as "cat as dog"."""
    worst_first = sorted(fidelities.items(), key=lambda item: -item[1].confused_share)
    confusions = [
        f"{name} as {fidelity.confused_with}"
        for name, fidelity in worst_first
        if fidelity.confused_with
    ]
    return format_list(confusions[:3])


def _average_accuracies(
    classes: Sequence[_ClassifierAccuracies], weights: Sequence[float]
) -> _ClassifierAccuracies:
    """Return the mean of `classes`, weighted by `weights`.

    The real accuracies use the same weights, because class-balanced samples contain a higher
    proportion of rare, low-accuracy classes than the real data.
    """

    def average_estimates(estimates: Sequence[Estimate]) -> Estimate:
        value = sumprod(weights, [estimate.value for estimate in estimates])
        errors = (weight * estimate.se for weight, estimate in zip(weights, estimates, strict=True))
        return Estimate.from_standard_error(value, hypot(*errors), floor=0, ceiling=1)

    return _ClassifierAccuracies(
        samples=average_estimates([accuracies.samples for accuracies in classes]),
        real=average_estimates([accuracies.real for accuracies in classes]),
        chance=sumprod(weights, [accuracies.chance for accuracies in classes]),
    )


def _check_accuracy(
    run: RunEvidence,
    class_name: str | None,
    description: str,
    accuracies: _ClassifierAccuracies,
    fraction: float,
    holdout_count: int,
) -> CheckResult:
    """Check that `accuracies.samples` is at least chance + `fraction` * (real - chance)."""
    samples, real, chance = accuracies
    limit = chance + fraction * (real.value - chance)
    sample_sizes: dict[DataKind, int] = {"samples": run.samples}
    if 2 * fraction * real.se > samples.se:
        sample_sizes["real images"] = holdout_count
    return compare_with_limit(
        message=f"{run.name}: {format_percent(samples.value)} of the {description}, where real "
        f"data reaches {format_percent(real.value)} and the limit is {format_percent(limit)}",
        value=CheckValue(
            subject=f"accuracy of {class_name or 'all classes'} in {run.name}",
            estimate=samples,
            limit=limit,
            holds="at least",
            yardstick=real.value,
            unit="share",
        ),
        standard_error=hypot(samples.se, fraction * real.se),
        sample_sizes=sample_sizes,
        run_name=run.name,
        class_name=class_name,
    )


def describe_limits(policy: Policy) -> dict[str, str]:
    overall = format_percent(policy.limits.class_fidelity)
    per_class = format_percent(policy.limits.family_fidelity)
    return {
        "Requested class": f"accuracy at least {overall} of the way from chance to real data's, "
        f"and {per_class} for each class"
    }


CRITERION = CriterionDefinition(
    name="class_fidelity",
    question="Do samples show the requested class?",
    failure_summary="its samples do not show the requested class",
    likely_causes=[
        LikelyCause(
            description="The generator's class indices differ from the data's.",
            diagnostic="Nearly all samples of each class show one other class. Give the order "
            "that training used with `--class-order`.",
        ),
        LikelyCause(
            description="The generator ignores its class.",
            diagnostic="Accuracy is near each class's share of the data. Check that the "
            "discriminator receives the labels. If the generator is unconditional, add "
            "`--conditioning none`, which also stops numbered subdirectories being read as "
            "classes.",
        ),
        LikelyCause(
            description="It has not learnt some classes.",
            diagnostic="Under Classes, a few rare or similar classes are low and the rest match "
            "real data.",
        ),
    ],
    check=check_class_fidelity,
    limits=[
        LimitDefinition(
            name="class_fidelity",
            description="Minimum overall accuracy, from chance (0) to the real reference's (1).",
            default=3 / 4,
        ),
        LimitDefinition(
            name="family_fidelity",
            description="Minimum class accuracy, from chance (0) to the real reference's (1).",
            default=1 / 2,
        ),
    ],
    describe_limits=describe_limits,
    policies=ALL_POLICIES,
    supports_power_analysis=True,
)
