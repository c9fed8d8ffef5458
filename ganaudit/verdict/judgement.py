"""Produce a card, by judging evidence under a policy or by loading a stored one.

Judging is a pure function. It needs no checkpoint, data or torch.
"""

import json
import logging
from collections.abc import Iterable
from math import ceil, log10
from pathlib import Path
from typing import Any

from ganaudit.runtime.errors import DataError, wrap_errors
from ganaudit.runtime.files import read_bounded_bytes
from ganaudit.runtime.formatting import format_count, format_list
from ganaudit.schema.card import (
    CARD_FORMAT_VERSION,
    COPY_CRITERIA,
    MAX_CARD_BYTES,
    Card,
    Criterion,
    DataKind,
    DataRequirement,
    Finding,
    Outcome,
    Policy,
    combine_outcomes,
    resolve_card_path,
)
from ganaudit.schema.evidence import Evidence
from ganaudit.schema.option_types import MAX_SAMPLE_COUNT
from ganaudit.verdict.checks import CheckResult, find_significant_tests
from ganaudit.verdict.criteria import CRITERIA
from ganaudit.verdict.policies import (
    POLICIES,
    RegisteredCriterion,
    RegisteredPolicy,
    load_policy,
    resolve_policy,
)

logger = logging.getLogger(__name__)

_MAX_LISTED_NAMES = 20


def judge(evidence: Evidence | Card, policy: Policy | str | Path = "release") -> Card:
    """Judge `evidence` under `policy`.

    Args:
        evidence: The measurements, or a card that contains them. Its stored verdict is ignored.
        policy: A policy, the name of a built-in one, or the path of a policy file.

    Returns:
        A new card with one finding for each criterion of the policy.

    Raises:
        ConfigurationError: The policy is unknown or invalid.
    """
    if isinstance(evidence, Card):
        evidence = evidence.evidence
    policy = resolve_policy(policy) if isinstance(policy, Policy) else load_policy(policy)

    criteria = list_criteria(evidence, policy)
    logger.debug("Judging %d criteria of the %s policy", len(criteria), policy.name)
    findings = [judge_criterion(name, evidence, policy) for name in criteria]
    verdict = combine_outcomes(finding.outcome for finding in findings)
    return Card(
        verdict=verdict,
        summary=_summarize_verdict(verdict, findings, evidence, policy),
        findings=findings,
        policy=policy,
        evidence=_redact_sample_grids(evidence, policy),
    )


def list_criteria(evidence: Evidence, policy: Policy) -> list[Criterion]:
    """Return `policy.criteria`, plus `holdout_integrity` if `evidence` has no holdout."""
    criteria = list(policy.criteria)
    if evidence.lock.holdout is None and "holdout_integrity" not in criteria:
        criteria.append("holdout_integrity")  # no policy can pass an audit without a holdout
    return criteria


def judge_criterion(name: Criterion, evidence: Evidence, policy: Policy) -> Finding:
    """Run the checks of the criterion `name`, and combine them into a finding.

    The criterion fails if any check is significant after the correction for multiple tests, passes
    if every check passed, and is otherwise inconclusive.
    """
    checks = list(CRITERIA[name].check(evidence, policy)) or [
        CheckResult(message="nothing was measured")
    ]
    failed_indices = find_significant_tests(
        p_values=[check.p_value for check in checks], z_scores=[check.z_score for check in checks]
    )
    if failed_indices:
        return _build_finding(name, "fail", [checks[index] for index in failed_indices])
    if undecided_checks := [check for check in checks if not check.passed]:
        return _build_finding(name, "inconclusive", undecided_checks)
    return _build_passing_finding(name, checks)


def load_card(path: str | Path) -> Card:
    """Load the card at `path`, which is a `card.json` file or its directory.

    Raises:
        DataError: The file is not a valid card, or a later version of ganaudit wrote it.
    """
    path = resolve_card_path(path)
    fix = "Pass a card.json file written by ganaudit."
    with wrap_errors(f"{path} is not a card", fix, DataError):
        values = json.loads(read_bounded_bytes(path, MAX_CARD_BYTES))
        if values["format"] > CARD_FORMAT_VERSION:
            raise DataError(
                f"{path} has card format {values['format']}, which is newer than this version's "
                f"{CARD_FORMAT_VERSION}. Upgrade ganaudit."
            )
    logger.debug("Read a card of format %s from %s", values["format"], path)
    return parse_stored_card(values, path)


class _RegisteredFinding(Finding):
    criterion: RegisteredCriterion


class _RegisteredCard(Card):
    """A card that is restricted to the registered criteria and limits."""

    findings: list[_RegisteredFinding]  # type: ignore[assignment]
    policy: RegisteredPolicy  # type: ignore[assignment]


def parse_stored_card(values: Any, source: object) -> Card:
    """Validate `values` and return a `Card`, with the default value for each missing limit.

    Args:
        values: The parsed JSON.
        source: The origin of `values`, such as a path, for the error message.

    Raises:
        DataError: A value is invalid, or a key, criterion or limit is unknown.
    """
    card = _RegisteredCard.validate_stored_values(values, source)
    return Card(
        format=card.format,
        verdict=card.verdict,
        summary=card.summary,
        findings=[Finding(**dict(finding)) for finding in card.findings],
        policy=card.policy.to_policy(),
        evidence=card.evidence,
    )


def describe_requirements(requirements: Iterable[DataRequirement]) -> str:
    """Format `requirements` as a phrase, such as "about 4,000 samples and 5 seeds"."""
    templates: dict[DataKind, str] = {
        "samples": "about {:,} samples",
        "real images": "about {:,} images in the holdout",
        "seeds": "{} seeds",
    }
    return format_list(templates[item.more].format(item.about) for item in requirements)


def _build_passing_finding(name: Criterion, checks: list[CheckResult]) -> Finding:
    worst_check = min(checks, key=lambda check: check.margin)
    run_names = {check.run_name for check in checks if check.run_name}
    prefix = "At worst, " if worst_check.run_name and len(run_names) > 1 else ""
    return Finding(
        criterion=name,
        outcome="pass",
        message=f"{prefix}{worst_check.message}.",
        reading=worst_check.value,
    )


def _build_finding(name: Criterion, outcome: Outcome, checks: list[CheckResult]) -> Finding:
    """Return a failed or inconclusive finding from the `checks` that have that `outcome`.

    The message contains the worst check's message, the other affected runs and classes, and the
    sample sizes required to decide an inconclusive finding.
    """
    checks = sorted(checks, key=lambda check: check.margin)
    worst_check = checks[0]
    run_names = sorted({check.run_name for check in checks if check.run_name})
    class_names = list(dict.fromkeys(check.class_name for check in checks if check.class_name))
    requirements = _merge_requirements(checks) if outcome == "inconclusive" else []

    sentences = [worst_check.message]
    sentences += [check.message for check in checks[1:] if not check.run_name]
    status = "Failing" if outcome == "fail" else "Undecided"
    if len(run_names) > 1:
        sentences.append(f"{status} runs: {format_list(run_names, _MAX_LISTED_NAMES)}")
    if class_names and class_names != [worst_check.class_name]:
        sentences.append(f"{status} classes: {format_list(class_names, _MAX_LISTED_NAMES)}")
    if requirements:
        sentences.append(_describe_required_sample_sizes(requirements, checks))
    return Finding(
        criterion=name,
        outcome=outcome,
        message=" ".join(f"{sentence}." for sentence in dict.fromkeys(sentences)),
        reading=worst_check.value,
        runs=run_names,
        families=class_names,
        needs=requirements,
    )


def _merge_requirements(checks: list[CheckResult]) -> list[DataRequirement]:
    """Return the maximum of `required_counts` over `checks`, for each data kind."""
    max_counts: dict[DataKind, float] = {}
    for check in checks:
        for kind, count in check.required_counts.items():
            max_counts[kind] = max(max_counts.get(kind, 0), count)
    return [
        DataRequirement(more=kind, about=_round_up_count(count))
        for kind, count in max_counts.items()
    ]


def _round_up_count(count: float) -> int:
    """Round `count` up to two significant digits."""
    unit: int = 10 ** max(int(log10(max(count, 1))) - 1, 0)
    return ceil(count / unit) * unit


def _describe_required_sample_sizes(
    requirements: list[DataRequirement], checks: list[CheckResult]
) -> str:
    """Return a sentence that states the `requirements` of `checks`, sorted by ascending margin."""
    if any(requirement.about > MAX_SAMPLE_COUNT for requirement in requirements):
        return f"Not even {MAX_SAMPLE_COUNT:,} images would decide it"
    scope = "it" if all(check.required_counts for check in checks) else "the rest"
    sentence = f"It would take {describe_requirements(requirements)} to decide {scope}"
    if checks[0].required_counts and checks[0].z_score < 0:
        sentence += ", probably as a failure"
    return sentence


def _summarize_verdict(
    verdict: Outcome, findings: list[Finding], evidence: Evidence, policy: Policy
) -> str:
    criteria = [finding.criterion for finding in findings if finding.outcome == verdict]
    if verdict == "fail":
        failures = "; ".join(CRITERIA[name].failure_summary for name in criteria)
        return f"Do not release this generator: {failures}."
    if verdict == "inconclusive":
        undecided = format_list(name.replace("_", " ") for name in criteria)
        return f"Nothing failed, but this is not a pass: the evidence leaves {undecided} undecided."

    run_count = len(evidence.runs)
    runs = f"all {format_count(run_count, 'run')}" if run_count > 1 else "its one run"
    result = f"meets every criterion of the {policy.name} policy, in {runs}"
    if evidence.split == "tuning":
        return f"On the tuning split this generator {result}; only the holdout can release it."
    return f"This generator {result}."


def _redact_sample_grids(evidence: Evidence, policy: Policy) -> Evidence:
    """Return `evidence` without its sample grids, unless both copy criteria pass.

    A grid could contain an undetected copy of a real image. The criteria must also pass under the
    default limits, so that `policy` cannot disable or weaken this check.
    """
    if not any(run.grid or run.over_produced for run in evidence.runs):
        return evidence
    findings = (
        judge_criterion(name, evidence, applied_policy)
        for applied_policy in (policy, POLICIES["release"])
        for name in COPY_CRITERIA
    )
    if all(finding.outcome == "pass" for finding in findings):
        return evidence
    runs = [run.model_copy(update={"grid": None, "over_produced": None}) for run in evidence.runs]
    return evidence.model_copy(update={"runs": runs})
