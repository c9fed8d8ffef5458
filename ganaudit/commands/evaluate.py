"""The `evaluate` command: plan, measure, record, judge and write an audit.

`measurement` loads torch, which takes seconds. It is imported inside the functions, so that an
invalid option fails at once and the service's worker can import this module without torch.
"""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ganaudit.lock.ledger import Ledger, TrialKey
from ganaudit.lock.signature import sign_card
from ganaudit.lock.store import AuditLock
from ganaudit.project.config import (
    ConfigPath,
    ReleaseConfig,
    get_checkpoint_path,
    load_options,
    load_release_config,
)
from ganaudit.project.outputs import prepare_output_directory, write_card, write_review
from ganaudit.runtime.progress import ProgressReporter
from ganaudit.schema.base import FrozenModel
from ganaudit.schema.card import Card, Policy
from ganaudit.schema.evidence import Evidence
from ganaudit.schema.results import SuspectedCopy
from ganaudit.verdict.judgement import judge

if TYPE_CHECKING:
    from ganaudit.generators.run_set import Checkpoints
    from ganaudit.measurement.plan import AuditPlan

logger = logging.getLogger(__name__)


def evaluate(
    checkpoints: "Checkpoints",  # noqa: UP037 (unquoted, it would break `inspect.signature`)
    *,
    config: str | Path | None = None,
    progress: ProgressReporter | None = None,
    **options: Any,
) -> Card:
    """Audit `checkpoints` against the locked holdout and return the evidence card.

    Args:
        checkpoints: A checkpoint file or directory, or generators in memory.
        config: The config file. Defaults to `ganaudit.toml` in the working directory.
        progress: Receives messages and progress updates.
        **options: The command-line flags, as keywords. Files are written only if `out` is set,
            here or in the config file.

    Raises:
        AuditError: The audit could not run.
    """
    card, _ = run_audit(checkpoints, config, options, progress or ProgressReporter())
    return card


def run_audit(
    checkpoints: Checkpoints,
    config: ConfigPath,
    overrides: dict[str, Any],
    progress: ProgressReporter,
    default_directory: Path | None = None,
) -> tuple[Card, Path | None]:
    """Plan, measure, record and judge an audit of `checkpoints`, and write its outputs.

    Args:
        checkpoints: A checkpoint file or directory, or generators in memory.
        config: The config file that the caller named, if any.
        overrides: Options that take precedence over the config file.
        progress: Receives messages and progress updates.
        default_directory: The output directory to use if the options set none.

    Returns:
        The card, and the directory that it was written to, if any.
    """
    output_directory = prepare_output_directory(checkpoints, config, overrides, default_directory)
    options = load_options(get_checkpoint_path(checkpoints), config, overrides, progress)
    release_config = load_release_config(options)
    if output_directory:
        output_directory.mkdir(parents=True, exist_ok=True)  # fail before the slow steps

    from ganaudit.measurement.plan import build_audit_plan

    plan = build_audit_plan(checkpoints, options, progress)
    pending_result, suspected_copies = measure_pending_result(plan, release_config)
    evidence = record_trial(pending_result, release_config.policy, plan.lock)
    card = judge(evidence, release_config.policy)
    if output_directory:
        write_review(suspected_copies, output_directory)
        signature = sign_card(card, release_config.signer) if release_config.signer else None
        write_card(card, signature, output_directory)
    return card, output_directory


class PendingResult(FrozenModel):
    """Evidence that is not yet recorded in the ledger, and must not be disclosed until it is.

    The service stores it as JSON between measuring and recording.
    """

    question: TrialKey | None  # None if the audit did not query the holdout
    evidence: Evidence


def measure_pending_result(
    plan: AuditPlan, release_config: ReleaseConfig, *extra_key_parts: str
) -> tuple[PendingResult, list[SuspectedCopy]]:
    """Check the baseline and the trial budget, then measure every run of `plan`.

    Args:
        plan: The data, lock, runs and protocol of the audit.
        release_config: Supplies the baseline, the training recipe and the policy's criteria.
        *extra_key_parts: Added to the trial key. Audits that differ in them are separate trials.

    Returns:
        The result to pass to `record_trial`, and the samples flagged as training-set copies.

    Raises:
        AuditError: The baseline is not comparable, or the trial budget is exhausted.
    """
    from ganaudit.measurement.plan import check_trial_budget, resolve_baseline
    from ganaudit.measurement.run_measurer import measure_runs

    baseline = resolve_baseline(plan, release_config.baseline)
    trial_key = check_trial_budget(plan, extra_key_parts)
    evidence, suspected_copies = measure_runs(plan, "downstream" in release_config.policy.criteria)
    evidence = evidence.model_copy(update={"baseline": baseline, "recipe": release_config.recipe})
    pending_result = PendingResult(question=trial_key, evidence=evidence.escape_surrogates())
    return pending_result, suspected_copies


def record_trial(pending_result: PendingResult, policy: Policy, lock: AuditLock) -> Evidence:
    """Append `pending_result` to the ledger of `lock`, and return its evidence with `trial` set.

    Recording the same result again adds no entry. An audit that did not query the holdout is not
    recorded.
    """
    if not pending_result.question:
        return pending_result.evidence
    with Ledger.acquire_exclusive_access(lock) as ledger:
        trial = ledger.record_trial(pending_result.question, policy, pending_result.evidence)
    logger.info("Recorded the audit in the ledger of %s", lock.directory)
    return pending_result.evidence.model_copy(update={"trial": trial})
