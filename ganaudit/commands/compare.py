"""The `compare` command: the metrics of several cards, and their differences from the first."""

from pathlib import Path

from ganaudit.lock.comparability import ComparabilityKey, recompute_card_verdict
from ganaudit.metrics.seeds import compute_mean_difference
from ganaudit.runtime.errors import ConfigurationError
from ganaudit.schema.card import Card
from ganaudit.schema.evidence import Estimate, Evidence
from ganaudit.schema.results import ComparedCard, ComparisonResult, MetricDifference


def compare(*cards: str | Path) -> ComparisonResult:
    """Compare each of `cards` with the first.

    Args:
        *cards: Two or more `card.json` files, or the directories that contain them.

    Returns:
        Each card's verdict and metric means, and its differences from the first card.

    Raises:
        ConfigurationError: If there are fewer than two cards, or if they differ in lock, split or
            protocol.
    """
    if len(cards) < 2:
        raise ConfigurationError(f"Pass at least two cards to compare (got {len(cards)}).")
    loaded_cards = [recompute_card_verdict(Path(path))[0] for path in cards]
    reference = loaded_cards[0].evidence
    key = ComparabilityKey.from_evidence(reference, cards[0])
    summaries = []
    for index, (path, card) in enumerate(zip(cards, loaded_cards, strict=True)):
        key.require_comparable_evidence(card.evidence, path)
        summaries.append(_summarize_card(str(path), card, reference if index else None))
    return ComparisonResult(cards=summaries)


def _summarize_card(name: str, card: Card, reference: Evidence | None) -> ComparedCard:
    evidence = card.evidence
    return ComparedCard(
        name=name,
        verdict=card.verdict,
        policy=card.policy.name,
        runs=len(evidence.measured_runs),
        means={
            evaluator: {metric: summary.mean for metric, summary in summaries.items()}
            for evaluator, summaries in evidence.across_seeds.items()
        },
        differences=_compute_metric_differences(evidence, reference) if reference else {},
    )


def _compute_metric_differences(
    evidence: Evidence, reference: Evidence
) -> dict[str, dict[str, MetricDifference]]:
    """Return `evidence` minus `reference` for the metrics of both, by evaluator and metric."""
    differences: dict[str, dict[str, MetricDifference]] = {}
    for evaluator, metrics in reference.across_seeds.items():
        differences[evaluator] = {}
        for metric in metrics:
            if metric in evidence.across_seeds[evaluator]:
                differences[evaluator][metric] = compute_mean_difference(
                    _list_estimates(evidence, evaluator, metric),
                    _list_estimates(reference, evaluator, metric),
                )
    return differences


def _list_estimates(evidence: Evidence, evaluator: str, metric: str) -> list[Estimate]:
    """Return the estimate of `metric` under `evaluator` for each distinct run of `evidence`."""
    return [run.metrics[evaluator][metric] for run in evidence.distinct_runs if run.metrics]
