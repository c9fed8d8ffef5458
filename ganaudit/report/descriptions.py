"""Format the text descriptions of results for the terminal, HTML pages and exports.

`gate` imports this module, so it must not import rich or jinja2.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from ganaudit.runtime.formatting import format_count, format_list, format_number, wrap_text
from ganaudit.schema.card import Card, GateDecision, Outcome
from ganaudit.schema.evidence import (
    BaselineMetrics,
    EvaluationProtocol,
    Evidence,
    RunEvidence,
    TrainingRecipe,
)
from ganaudit.verdict.criteria import CRITERIA
from ganaudit.verdict.policies import resolve_policy

if TYPE_CHECKING:  # `gate` does not need these models
    from ganaudit.schema.results import ControlResult, LabResult

OUTCOME_SYMBOLS: dict[Outcome, str] = {"pass": "✓", "fail": "✕", "inconclusive": "?"}
DISCLAIMER = (
    "A pass does not certify that samples are physically possible, anonymous, lawful or safe to "
    "use."
)
_GATE_CHECK_LABELS = {  # by flag
    "checkpoint": "the file to be shipped",
    "generator": "the generator's code",
    "lock": "the ledger",
    "key": "the signature",
}


class UnassessedItem(NamedTuple):
    """An entry of a card's "Not assessed" list: its `subject` and the `reason` for omission."""

    subject: str
    reason: str


def describe_scope(card: Card) -> str:
    """Return a description of the runs, policy, evaluators and trial number of `card`."""
    evidence = card.evidence
    runs = format_count(len(evidence.runs), "run")
    scope = f"{runs} in {evidence.candidate!r} under the {card.policy.name} policy"
    if evidence.protocol and evidence.protocol.evaluators:
        evaluators = format_list(evaluator.name for evaluator in evidence.protocol.evaluators)
        scope += f", measured with {evaluators}"
    if evidence.split == "tuning":
        scope += "; tuning split only, so not for release"
    elif evidence.trial:
        scope += f"; trial {evidence.trial.number} of {evidence.trial.budget}"
    return scope


def describe_sample_sizes(protocol: EvaluationProtocol) -> str:
    height, width = protocol.size
    return (
        f"{protocol.compared:,} samples against {protocol.holdout:,} real images, "
        f"at {width} x {height} pixels"
    )


def describe_run(run: RunEvidence, excluded_notes: Sequence[str] = ()) -> str:
    """Return the path, sample count and notes of `run`, except for `excluded_notes`."""
    if run.non_finite:
        status = f"{run.non_finite} hold NaN or infinity"
    elif run.kind == "samples":
        status = format_count(run.samples, "pre-generated sample")
    else:
        status = format_count(run.samples, "sample")
    notes = [note for note in run.notes if note not in excluded_notes]
    return "; ".join([run.path, status, *notes])


def list_shared_notes(evidence: Evidence) -> list[str]:
    """Return the notes common to all runs in `evidence`, or an empty list for a single run."""
    runs = evidence.runs
    if len(runs) < 2:
        return []
    return [note for note in runs[0].notes if all(note in run.notes for run in runs)]


def list_evidence_notes(evidence: Evidence) -> list[str]:
    """Return the notes on the checkpoints, lock, trial and baseline of `evidence`."""
    notes = list(evidence.notes)
    if evidence.hub_revision:
        notes.append(f"The checkpoints are {evidence.hub_revision}.")
    for run in evidence.distinct_runs:
        if duplicates := [
            other.name for other in evidence.runs if other.duplicate_of == run.digest
        ]:
            names = format_list([run.name, *duplicates])
            notes.append(f"The samples of {names} largely coincide, so they count as one run.")

    lock = evidence.lock
    if lock.made_by_this_audit:
        notes.append("This audit made its own lock: the data was not fixed beforehand.")
    if lock.holdout is None:
        notes.append("There is no holdout: training images were used instead.")
    if lock.set_aside:
        excluded_images = format_count(lock.set_aside, "holdout image")
        notes.append(f"Excluded {excluded_images} that also appeared in the training set.")

    if trial := evidence.trial:
        if trial.spent > trial.number:
            notes.append(f"This repeats trial {trial.number}; {trial.spent} are spent in all.")
        for extension in trial.extensions:
            added_trials = format_count(extension.trials, "trial")
            notes.append(f"The budget was extended by {added_trials}: {extension.reason}")

    if baseline := evidence.baseline:
        runs = format_count(len(baseline.runs), "run")
        notes.append(f"The baseline is {runs} in {baseline.candidate!r}, of {baseline.created:%F}.")
        if problem := describe_baseline_failure(baseline):
            notes.append(f"The baseline {problem}.")
    return notes


def describe_baseline_failure(baseline: BaselineMetrics) -> str | None:
    """Return a clause that follows "The baseline" if `baseline.verdict` is not pass, else None."""
    if baseline.verdict in ("pass", None):
        return None
    outcome = "FAILED" if baseline.verdict == "fail" else "did not pass"
    return f"{outcome} its own audit, so the limits derived from it may be too low"


def list_omissions(card: Card) -> list[UnassessedItem]:
    """Return the entries of the "Not assessed" list of `card`."""
    judged_criteria = {finding.criterion for finding in card.findings}
    omissions = []
    for name, criterion in CRITERIA.items():
        if name not in judged_criteria and criterion.is_omission_reported:
            default_note = (name.replace("_", " "), "not in this policy")
            omissions.append(UnassessedItem(*(criterion.omission_note or default_note)))

    if card.evidence.lock.family_source == "clusters" and "mode_coverage" in judged_criteria:
        reason = "without labels, a cluster can hide a dropped one"
        omissions.append(UnassessedItem("classes that look alike", reason))

    baseline = card.evidence.baseline
    if not (baseline and judged_criteria & {"precision", "recall"}):
        omissions.append(UnassessedItem("loss against an earlier release", "none was compared"))
    elif problem := describe_baseline_failure(baseline):
        omissions.append(
            UnassessedItem("loss against an earlier release", f"the baseline {problem}")
        )
    return [*omissions, UnassessedItem("human judgement", "no person rated the samples")]


def describe_omissions(card: Card) -> str:
    """Return the subjects of `list_omissions(card)` as a comma-separated string."""
    return format_list((omission.subject for omission in list_omissions(card)), max_items=20)


def describe_limits(card: Card) -> list[tuple[str, str]]:
    """Return a (label, description) row for each limit in `card.policy`."""
    policy = resolve_policy(card.policy)
    rows: list[tuple[str, str]] = []
    for name, criterion in CRITERIA.items():
        if name in policy.criteria and criterion.describe_limits:
            rows += criterion.describe_limits(policy).items()
    if card.evidence.baseline:
        max_loss = format_number(policy.limits.baseline_loss)
        text = f"at most {max_loss} in precision, recall or coverage"
        rows.append(("Loss against the baseline", text))
    return rows


def describe_recipe(recipe: TrainingRecipe | None) -> dict[str, str]:
    """Return the declared fields of `recipe`, by label."""
    fields = recipe.model_dump(exclude_none=True) if recipe else {}
    return {key.replace("_", " ").capitalize(): str(value) for key, value in fields.items()}


def format_gate_decision(decision: GateDecision) -> str:
    """Format `decision` as plain text, without rich, whose import would dominate the run time."""
    if decision.objections:
        return "\n".join(wrap_text(objection, "REFUSED: ") for objection in decision.objections)

    card = decision.card
    notes = [f"{describe_scope(card)}.", *list_evidence_notes(card.evidence)]
    if verified := [_GATE_CHECK_LABELS[flag] for flag in decision.verified]:
        notes.append(f"Verified: {format_list(verified)}.")
    if unchecked := [f"{_GATE_CHECK_LABELS[flag]} (--{flag})" for flag in decision.unchecked]:
        notes.append(f"Not checked: {format_list(unchecked)}.")

    lines = [*map(wrap_text, notes), ""]
    for finding in card.findings:
        prefix = f"{finding.outcome.upper():14}{finding.criterion:18} "
        is_pass = finding.outcome == "pass"
        lines.append(prefix.rstrip() if is_pass else wrap_text(finding.message, prefix))
    lines += ["", wrap_text(card.summary, f"{card.verdict.upper()}: ")]
    return "\n".join(lines)


def describe_lab_outcome(lab: LabResult) -> str:
    """Return a sentence with the control count of `lab` and the names of the failed controls."""
    controls = [control for experiment in lab.parts.values() for control in experiment.controls]
    total = format_count(len(controls), "control")
    if failed_names := [control.name for control in controls if not control.passed]:
        return f"{len(failed_names)} of {total} failed: {format_list(failed_names)}."
    return f"{total}, and none failed."


def format_control_value(control: ControlResult) -> str:
    return control.value if isinstance(control.value, str) else f"{control.value:.6g}"
