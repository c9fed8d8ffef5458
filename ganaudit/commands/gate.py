"""The `gate` command: decide whether a stored card permits a release.

The card's stored verdict is not trusted. The evidence is judged again, and verified against the
ledger, the signature and the files to be shipped.
"""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ganaudit.checkpoints.shipped_files import check_generator_code, check_shipped_files
from ganaudit.lock.comparability import ComparabilityKey
from ganaudit.lock.ledger import Ledger
from ganaudit.lock.signature import find_signature_error, get_signature_path
from ganaudit.lock.store import DEFAULT_LOCK_DIRECTORY, AuditLock
from ganaudit.project.config import DEFAULT_CONFIG_PATH, ConfigPath, load_config, merge_options
from ganaudit.report.output_files import OUTPUT_KINDS, is_ganaudit_output
from ganaudit.runtime.errors import ConfigurationError
from ganaudit.runtime.files import is_cwd_inside
from ganaudit.schema.card import Card, GateDecision, combine_outcomes, resolve_card_path
from ganaudit.schema.evidence import MEASUREMENT_VERSION, Evidence
from ganaudit.schema.option_types import get_evaluator_name
from ganaudit.schema.options import AuditOptions
from ganaudit.verdict.judgement import judge, load_card
from ganaudit.verdict.policies import load_policy

logger = logging.getLogger(__name__)


def gate(
    card: str | Path,
    *,
    checkpoint: str | Path | Iterable[str | Path] | None = None,
    config: str | Path | None = None,
    **options: Any,
) -> GateDecision:
    """Judge the evidence of `card` under the configured policy, and verify its provenance.

    Args:
        card: A `card.json`, or the directory that contains it.
        checkpoint: The files or directories to be shipped, which must be the audited ones.
        config: The config file. By default, `./ganaudit.toml` if it exists.
        **options: Overrides of the config, such as `policy`, `baseline`, `lock` (by default
            `./ganaudit.lock`), `key` (a public key), `generator` and `code`.

    Returns:
        The decision, which lists the checks that were and were not made. Any objection fails it.

    Raises:
        AuditError: If an input is missing or invalid, so that no decision can be made.
    """
    card_path = resolve_card_path(card)
    shipped_paths = _normalize_shipped_paths(checkpoint)
    settings = merge_options(_load_trusted_config(config, shipped_paths), options)
    policy = load_policy(settings.policy)
    stored_card = load_card(card_path)
    ledger = _load_ledger(settings)
    if ledger:  # as in the audit, the lock sets the value range of samples
        settings = settings.model_copy(update={"window": ledger.lock.manifest.reading.window})

    objections = _verify_card(stored_card, card_path, settings.key, ledger)
    shipped_check = check_shipped_files(
        shipped_paths,
        stored_card.evidence,
        settings,
        is_output_file=lambda path: is_ganaudit_output(path, OUTPUT_KINDS),
    )
    code_files = stored_card.evidence.code
    code_check = check_generator_code(
        code_files or [],
        settings,
        is_explicit=bool(options.get("generator") or options.get("code")),
        shipped_digests=shipped_check.code_digests,
    )
    objections += shipped_check.objections + code_check.objections

    evidence = _apply_baseline(stored_card.evidence, card_path, settings.baseline, ledger)
    judged_card = judge(_add_required_evaluators(evidence, settings, ledger), policy)
    logger.info("Judged %s: %s, %d objections", card_path, judged_card.verdict, len(objections))

    # A default lock inside the checkpoint directory may come from the audited party. It can still
    # reject a card, but it does not count as verification.
    is_lock_trusted = bool(settings.lock) or not any(map(is_cwd_inside, shipped_paths))
    checks = {"checkpoint": bool(shipped_paths)}
    if code_files != [] and any(run.kind == "weights" for run in evidence.runs):
        checks["generator"] = code_files is not None and code_check.is_complete
    checks["lock"] = bool(ledger) and is_lock_trusted
    checks["key"] = bool(settings.key)
    return GateDecision(
        verdict="fail" if objections else judged_card.verdict,
        objections=objections,
        verified=[name for name, is_checked in checks.items() if is_checked],
        unchecked=[name for name, is_checked in checks.items() if not is_checked],
        card=judged_card,
    )


def _normalize_shipped_paths(checkpoint: str | Path | Iterable[str | Path] | None) -> list[Path]:
    if checkpoint is None:
        return []
    paths = [checkpoint] if isinstance(checkpoint, str | Path) else list(checkpoint)
    if not paths or "" in paths:  # such as a glob that matched nothing
        raise ConfigurationError(
            "`checkpoint` is empty or contains an empty path. Pass the files to be released, or "
            "omit the argument."
        )
    return [Path(path) for path in paths]


def _load_trusted_config(config: ConfigPath, shipped_paths: list[Path]) -> dict[str, Any]:
    """Return the settings of `config`, rejecting a default config file inside `shipped_paths`.

    Such a file may come from the audited party. Ignoring it could silently drop a key or a lock.
    """
    if not config and DEFAULT_CONFIG_PATH.exists() and any(map(is_cwd_inside, shipped_paths)):
        raise ConfigurationError(
            f"{DEFAULT_CONFIG_PATH} is inside the checkpoint directory, so it is not trusted. "
            f"Pass --config {DEFAULT_CONFIG_PATH} to use it, or run the gate from another "
            "directory."
        )
    return load_config(config)


def _load_ledger(options: AuditOptions) -> Ledger | None:
    lock = (
        AuditLock.from_directory(options.lock)
        if options.lock
        else AuditLock.from_optional_directory(DEFAULT_LOCK_DIRECTORY)
    )
    return Ledger.from_lock(lock) if lock else None


def _verify_card(
    card: Card, card_path: Path, public_key_path: Path | None, ledger: Ledger | None
) -> list[str]:
    """Verify the signature, verdict, split and ledger entry of `card`. Return the errors."""
    reasons = []
    if public_key_path:
        signature_path = get_signature_path(card_path)
        reasons.append(find_signature_error(card, signature_path, public_key_path))
    reasons.append(_find_verdict_mismatch(card))
    if card.evidence.split == "tuning":
        reasons.append(
            "the card was measured on the tuning split, but a release requires the holdout split"
        )
    elif ledger:
        reasons.append(ledger.find_ledger_mismatch(card.evidence))
    return [f"{card_path}: {reason}." for reason in reasons if reason]


def _find_verdict_mismatch(card: Card) -> str | None:
    """Return an error message if `card.verdict` differs from the recomputed verdict, or None."""
    verdict = judge(card, card.policy).verdict
    # An older release may have passed what the current criteria leave undecided. It is not an edit.
    is_outdated = (
        card.evidence.measurement_version < MEASUREMENT_VERSION
        and verdict == "inconclusive"
        and card.verdict == combine_outcomes(finding.outcome for finding in card.findings)
    )
    if verdict == card.verdict or is_outdated:
        return None
    return (
        f"the stored verdict is {card.verdict}, but the recomputed verdict is {verdict}. The card "
        "was edited, or judged by another version; repeating the audit costs no trial"
    )


def _apply_baseline(
    evidence: Evidence, card_path: Path, baseline_path: Path | None, ledger: Ledger | None
) -> Evidence:
    """Return `evidence` with the card at `baseline_path` as its baseline, where one applies."""
    if not baseline_path or not evidence.measured_runs or evidence.split == "tuning":
        return evidence
    baseline_card = load_card(baseline_path)
    if baseline_card.evidence.digest == evidence.digest:
        return evidence  # this card is now the baseline, and keeps the baseline that it stores
    key = ComparabilityKey.from_evidence(evidence, card_path)
    baseline = key.validate_baseline(baseline_card, baseline_path, ledger)
    return evidence.model_copy(update={"baseline": baseline})


def _add_required_evaluators(
    evidence: Evidence, options: AuditOptions, ledger: Ledger | None
) -> Evidence:
    """Return `evidence` with the evaluators required by `ledger` or `options` in its lock summary.

    A card of measurement version 1 does not list its lock's evaluators, so without a lock those
    of the config are required instead.
    """
    names = list(evidence.lock.evaluators)
    if ledger:
        names += ledger.lock.manifest.required_evaluators
    elif evidence.measurement_version < 2:
        names += [get_evaluator_name(spec) for spec in options.evaluator if isinstance(spec, str)]
    lock_summary = evidence.lock.model_copy(update={"evaluators": list(dict.fromkeys(names))})
    return evidence.model_copy(update={"lock": lock_summary})
