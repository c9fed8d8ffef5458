"""Comparability checks between stored cards, and recomputation of their verdicts."""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple, Self

from ganaudit.lock.ledger import Ledger
from ganaudit.runtime.errors import ConfigurationError
from ganaudit.runtime.formatting import format_list
from ganaudit.schema.card import Card
from ganaudit.schema.evidence import BaselineMetrics, EvaluationProtocol, Evidence
from ganaudit.verdict.judgement import judge, load_card

# The fields that must be equal. The sampling seed is not one: it only selects different samples.
_PROTOCOL_FIELD_LABELS = {
    "size": "image size",
    "resize": "resizing",
    "compared": "the number of samples compared",
    "holdout": "the number of real images",
    "precision_recall_k": "k",
    "density_coverage_k": "k",
}


class IncomparableCardsError(ConfigurationError):
    """A card cannot be compared with an audit, or used as its baseline.

    The service shows the message to submitters, so it names only the card's path and the audit.
    """


class ComparabilityKey(NamedTuple):
    """The properties that other evidence must share with an audit to be comparable with it."""

    name: str  # of the audit, for messages
    lock_digest: str
    split: str
    protocol: EvaluationProtocol | None
    evaluators: Collection[str]

    @classmethod
    def from_evidence(cls, evidence: Evidence, name: object) -> Self:
        return cls(
            name=str(name),
            lock_digest=evidence.lock.digest,
            split=evidence.split,
            protocol=evidence.protocol,
            evaluators={evaluator for run in evidence.measured_runs for evaluator in run.metrics},
        )

    def find_mismatch(self, other: Evidence) -> str | None:
        """Return the reason why the evidence `other` is not comparable, or None if it is."""
        if other.lock.digest != self.lock_digest:
            return "the cards were created under different locks"
        if other.split != self.split:
            return "one was measured on the holdout, and one on the tuning split"
        if not (other.measured_runs and other.protocol and self.protocol):
            return "one of the cards has no measured run"
        if differences := describe_protocol_differences(other.protocol, self.protocol):
            return f"their protocols differ in {differences}"
        if missing_evaluators := set(self.evaluators) - other.measured_runs[0].metrics.keys():
            names = format_list(sorted(missing_evaluators))
            return f"their protocols differ: the first card has no metrics under {names}"
        return None

    def require_comparable_evidence(self, other: Evidence, source: object) -> None:
        """Raise `IncomparableCardsError` unless `other`, read from `source`, is comparable."""
        if reason := self.find_mismatch(other):
            raise IncomparableCardsError(
                f"{source} cannot be compared with {self.name}: {reason}. Audit both sets of "
                "checkpoints under one lock, with the same options."
            )

    def validate_baseline(
        self, card: Card, source: object, ledger: Ledger | None
    ) -> BaselineMetrics:
        """Return `card`, which was read from `source`, as a baseline for this audit.

        Raises:
            IncomparableCardsError: If `card` is not comparable, or does not match `ledger`.
        """
        self.require_comparable_evidence(card.evidence, source)
        if (
            ledger
            and card.evidence.trial
            and (reason := ledger.find_ledger_mismatch(card.evidence))
        ):
            raise IncomparableCardsError(f"The baseline {source} is rejected: {reason}.")
        return build_baseline(card)


def build_baseline(card: Card) -> BaselineMetrics:
    """Return a `BaselineMetrics` with the metrics of `card` and its recomputed verdict."""
    evidence = card.evidence
    return BaselineMetrics(
        candidate=evidence.candidate,
        created=evidence.created,
        digest=evidence.digest,
        runs={run.name: run.metrics for run in evidence.measured_runs},
        verdict=judge(card, card.policy).verdict,
    )


def recompute_card_verdict(path: Path) -> tuple[Card, str | None]:
    """Load the card at `path`, and recompute all fields that derive from its evidence and policy.

    Returns:
        The recomputed card, and a warning if the stored verdict differs from it.
    """
    from ganaudit.metrics.seeds import summarize_across_seeds  # `gate` must not load scipy

    stored_card = load_card(path)
    across_seeds = summarize_across_seeds(stored_card.evidence.runs)
    evidence = stored_card.evidence.model_copy(update={"across_seeds": across_seeds})
    card = judge(evidence, stored_card.policy)
    if card.verdict == stored_card.verdict:
        return card, None
    warning = (
        f"{path} stores the verdict {stored_card.verdict}, but its evidence and policy evaluate to "
        f"{card.verdict}."
    )
    return card, warning


def describe_protocol_differences(first: EvaluationProtocol, second: EvaluationProtocol) -> str:
    """Return the compared fields in which `first` and `second` differ, as text; "" if none."""
    differences = []
    for field_name, label in _PROTOCOL_FIELD_LABELS.items():
        first_value = getattr(first, field_name)
        second_value = getattr(second, field_name)
        if first_value != second_value:
            differences.append(f"{label} ({first_value} against {second_value})")
    if unmatched_evaluators := set(first.evaluators) ^ set(second.evaluators):
        names = sorted({evaluator.name for evaluator in unmatched_evaluators})
        differences.append(f"evaluators ({format_list(names)})")
    return format_list(differences)
