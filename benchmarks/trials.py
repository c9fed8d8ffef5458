"""The trials of `error_rates`: each resamples the pools, then measures and judges as audits do."""

from dataclasses import replace
from datetime import UTC, datetime
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.baseline_detectors import compute_detector_scores
from benchmarks.pools import RARE_CLASS
from ganaudit.commands.selftest import (
    collapse_classes,
    replace_samples,
    subsample_class,
    swap_labels,
)
from ganaudit.copy_detection.index import CopyThreshold
from ganaudit.data.transforms import COPY_TRANSFORMS
from ganaudit.measurement.metric_calculator import MetricCalculator, ReferenceData
from ganaudit.measurement.plan import build_protocol
from ganaudit.measurement.run_measurer import build_evidence
from ganaudit.metrics.distances import compute_dot_products
from ganaudit.metrics.pairwise import PairwiseStatistics
from ganaudit.metrics.registry import MetricResults, compute_pairwise_metrics
from ganaudit.runtime.arrays import take_rows
from ganaudit.runtime.devices import CPU
from ganaudit.schema.card import Policy
from ganaudit.schema.evidence import LockSummary, RunEvidence, SplitInfo
from ganaudit.verdict.judgement import judge
from ganaudit.verdict.policies import POLICIES

SET_SIZE = 2000
SPLIT = SplitInfo(images=SET_SIZE, digest="")
LOCK = LockSummary(
    digest="",
    created=datetime.now(UTC),
    made_by_this_audit=False,
    train=SPLIT,
    holdout=SPLIT,
    set_aside=0,
    family_source="labels",
)
MEMORISATION_POLICY = Policy(name="memorisation", criteria=["memorisation"])
PRIVACY_POLICY = MEMORISATION_POLICY.model_copy(update={"limits": POLICIES["privacy"].limits})
CLASS_FIDELITY_POLICY = Policy(name="class_fidelity", criteria=["class_fidelity"])
MODE_COVERAGE_POLICY = Policy(name="coverage", criteria=["mode_coverage"])


class TrialResult(NamedTuple):
    """The results of one trial.

    Attributes:
        outcomes: Whether each event occurred, by its row in the report.
        detector_scores: The baseline detectors' statistics, by row and detector.
        estimates: The estimates whose interval coverage is checked, by sample set and metric.
    """

    outcomes: dict
    detector_scores: dict
    estimates: dict


class SimulatedAudit:
    """Measures and judges pools of samples against one draw of the real images."""

    def __init__(self, reference_data, train_matches, threshold_source, leak_matches):
        thresholds = {
            "train": CopyThreshold.from_unseen_matches(train_matches, None, threshold_source),
            "holdout": CopyThreshold.from_unseen_matches(leak_matches, None, "train"),
        }
        self.reference_data = reference_data
        self.calculator = MetricCalculator(reference_data, thresholds)
        self.real_reference = self.calculator.measure_real_reference()
        self.protocol = build_protocol(
            {}, (0, 0), reference_data.comparison_size, len(reference_data.holdout), 0
        )

    def judge_samples(self, *sample_sets, policy="checkpoint"):
        """Return the card for one run per sample set."""
        run_fields = [self.calculator.measure_run(samples).run_fields for samples in sample_sets]
        return self.judge_runs(run_fields, policy)

    def judge_runs(self, run_fields, policy, real_reference=None):
        """Return the card for one run per dict of `RunEvidence` fields."""
        runs = [
            RunEvidence(name=f"seed{seed}", kind="samples", path="", digest=str(seed), **fields)
            for seed, fields in enumerate(run_fields)
        ]
        real_reference = real_reference or self.real_reference
        return judge(build_evidence("", runs, real_reference, self.protocol, LOCK, [], CPU), policy)

    def is_memorisation_failed(self, samples, policy=MEMORISATION_POLICY):
        copies = self.calculator.copy_thresholds["train"].count_copies(samples.matches["train"])
        return self.judge_runs([{"train_copies": copies}], policy).verdict == "fail"

    def judge_class_shares(self, reference_data, samples):
        """Return the `mode_coverage` card, with the real reference's recall for every class.

        Measuring per-class recall would take most of the time, and could only add failures.
        """
        class_metrics = next(iter(self.real_reference.modes.families.values())).metrics
        class_count = len(reference_data.class_names)
        modes = reference_data.compute_class_statistics(samples, [class_metrics] * class_count)
        fields = {"samples": SET_SIZE, "modes": modes, "metrics": self.real_reference.metrics}
        real_reference = self.real_reference.model_copy(
            update={"modes": modes, "real_shares": reference_data.real_class_shares}
        )
        return self.judge_runs([fields], MODE_COVERAGE_POLICY, real_reference)


def run_large_trial(pools, seed):
    """Audit clean and faulty sets of `SET_SIZE` samples with the classifier evaluator."""
    rng = np.random.default_rng(seed)
    order = rng.permutation(len(pools["unseen"]))
    holdout, audit = create_audit(pools, order)
    sample_indices = order[2 * SET_SIZE :]
    sample_pool = pools["unseen"].select_rows(sample_indices)
    clean_runs = [
        sample_pool.select_rows(slice(index * SET_SIZE, (index + 1) * SET_SIZE))
        for index in range(5)
    ]
    clean = clean_runs[0]
    clean_card = audit.judge_samples(*clean_runs, policy="release")
    outcomes = get_clean_outcomes(clean_card)

    blurred_indices = sample_indices[sample_indices < len(pools["blurred"])][:SET_SIZE]
    sample_sets = {"blurred": pools["blurred"].select_rows(blurred_indices)}
    if "gans" in pools:
        sample_sets["non-copying GANs"] = sample_rows(pools["gans"][seed % 5], SET_SIZE, rng)
    for name in COPY_TRANSFORMS:
        copies = sample_rows(pools[f"{name} copies"], SET_SIZE // 50, rng)
        sample_sets[f"2% {name}"] = replace_samples(clean, copies)
    for row, samples in sample_sets.items():
        outcomes[row] = audit.is_memorisation_failed(samples)
    sample_sets["5 exact"] = replace_samples(clean, sample_rows(pools["exact copies"], 5, rng))
    outcomes["5 exact"] = audit.is_memorisation_failed(sample_sets["5 exact"], PRIVACY_POLICY)

    class_index = seed % len(pools["class_names"])
    is_member = sample_pool.image_features.labels == class_index
    for row, fraction in [("dropped", 0), ("thinned", 0.25)]:
        sample_sets[row] = subsample_class(sample_pool, is_member, fraction, SET_SIZE)
        card = audit.judge_class_shares(audit.reference_data, sample_sets[row].image_features)
        outcomes[row] = is_class_reported_missing(card, pools["class_names"][class_index])
        outcomes[f"{row}: passes"] = card.verdict == "pass"
    outcomes |= compute_unlabelled_outcomes(audit, pools, order, class_index)
    outcomes |= compute_class_fidelity_outcomes(audit, clean, pools["class_names"], rng)

    sample_sets["half collapsed"] = collapse_classes(clean, clean.image_features.labels, 0.5)
    noise = sample_rows(pools["noise"], 2 * SET_SIZE // 5, rng)
    sample_sets["40% noise"] = replace_samples(clean, noise)
    for row in ("half collapsed", "40% noise"):
        outcomes[row] = audit.judge_samples(sample_sets[row]).verdict == "fail"

    sample_sets["clean"] = clean
    blurred_result = audit.reference_data.compare_with_holdout(
        sample_sets["blurred"].image_features
    )
    return TrialResult(
        outcomes=outcomes,
        detector_scores={
            row: compute_detector_scores(holdout, samples) for row, samples in sample_sets.items()
        },
        estimates={
            "unseen": clean_card.evidence.runs[0].metrics["classifier"],
            "blurred": blurred_result.metrics["classifier"],
        },
    )


def run_inception_trial(pools, seed):
    """Audit clean samples with Inception. The five runs overlap, because the pool is small."""
    rng = np.random.default_rng(seed)
    order = rng.permutation(len(pools["unseen"]))
    _, audit = create_audit(pools, order)
    sample_pool = pools["unseen"].select_rows(order[2 * SET_SIZE :])
    clean_runs = [sample_rows(sample_pool, SET_SIZE, rng) for _ in range(5)]
    outcomes = get_clean_outcomes(audit.judge_samples(*clean_runs, policy="release"))
    outcomes |= compute_unlabelled_outcomes(audit, pools, order, seed % 10)
    return TrialResult(outcomes=outcomes, detector_scores={}, estimates={})


def run_small_trial(projects, seed):
    """Audit clean samples, and samples with 10% copies, in a project of 900 real images."""
    pools = projects[seed % len(projects)]
    rng = np.random.default_rng(seed)
    unseen = sample_rows(pools["unseen"], len(pools["unseen"]), rng)
    is_rare = unseen.image_features.labels == pools["class_names"].index(RARE_CLASS)
    holdout_indices = np.sort(
        np.concatenate([np.flatnonzero(is_rare)[:5], np.flatnonzero(~is_rare)[:175]])
    )
    reference_data = ReferenceData(
        holdout=unseen.select_rows(holdout_indices).image_features,
        real_reference=pools["real_reference"].image_features,
        class_names=pools["class_names"],
        label_counts=pools["label_counts"],
        comparison_size=len(pools["real_reference"]),
    )
    audit = SimulatedAudit(
        reference_data, pools["leave_one_out_matches"], "train", pools["leak_matches"]
    )
    sample_pool = unseen.select_rows(np.setdiff1d(np.arange(len(unseen)), holdout_indices))
    clean = sample_rows(sample_pool, SET_SIZE, rng)
    card = audit.judge_samples(clean)
    undecided = [finding for finding in card.findings if finding.outcome == "inconclusive"]
    with_copies = replace_samples(clean, sample_rows(pools["copies"], SET_SIZE // 10, rng))
    outcomes = {
        "900: fails": card.verdict == "fail",
        "900: passes": card.verdict == "pass",
        "900: gives the count needed": all(finding.needs for finding in undecided),
        "900: 10% copies": audit.is_memorisation_failed(with_copies),
    }
    return TrialResult(outcomes=outcomes, detector_scores={}, estimates={})


def create_audit(pools, order):
    """Return a holdout and an audit, from the first `2 * SET_SIZE` unseen images in `order`.

    The real reference is unseen images too. As in a real audit, the classifier never saw it.
    """
    unseen = pools["unseen"]
    holdout = unseen.select_rows(order[:SET_SIZE])
    real_reference = unseen.select_rows(order[SET_SIZE : 2 * SET_SIZE])
    reference_data = ReferenceData(
        holdout=holdout.image_features,
        real_reference=real_reference.image_features,
        class_names=pools["class_names"],
        label_counts=np.bincount(unseen.image_features.labels),
        comparison_size=SET_SIZE,
    )
    audit = SimulatedAudit(
        reference_data, holdout.matches["train"], "holdout", real_reference.matches["holdout"]
    )
    return holdout, audit


def sample_rows(pool, count, rng):
    return pool.select_rows(rng.choice(len(pool), count, replace=False))


def get_clean_outcomes(card):
    return {"clean: fails": card.verdict == "fail", "clean: passes": card.verdict == "pass"}


def is_class_reported_missing(card, class_name):
    [finding] = (finding for finding in card.findings if finding.criterion == "mode_coverage")
    return finding.outcome == "fail" and class_name in finding.families


def compute_class_fidelity_outcomes(audit, clean, class_names, rng):
    """Judge `class_fidelity` with true labels, two swapped classes, and half shuffled labels."""

    def judge_labels(features):
        modes = audit.reference_data.compute_class_statistics(features, [{}] * len(class_names))
        card = audit.judge_runs([{"samples": SET_SIZE, "modes": modes}], CLASS_FIDELITY_POLICY)
        return card.findings[0]

    first, second = rng.choice(len(class_names), 2, replace=False)
    swapped = judge_labels(swap_labels(clean, first, second).image_features)
    names_both = {class_names[first], class_names[second]} <= set(swapped.families)
    unchanged = judge_labels(clean.image_features)
    labels = clean.image_features.labels
    shuffled_labels = np.where(rng.random(len(labels)) < 0.5, rng.permutation(labels), labels)
    shuffled = judge_labels(replace(clean.image_features, labels=shuffled_labels))
    return {
        "true labels: fails": unchanged.outcome == "fail",
        "true labels: passes": unchanged.outcome == "pass",
        "two labels swapped: fails and names both": swapped.outcome == "fail" and names_both,
        "two labels swapped: passes": swapped.outcome == "pass",
        "half the labels shuffled: fails": shuffled.outcome == "fail",
    }


def compute_unlabelled_outcomes(audit, pools, order, class_index):
    """Judge `mode_coverage` with clusters as classes, with and without the class `class_index`."""
    features = pools["clusters"]
    reference_data = ReferenceData(
        holdout=take_rows(features, order[:SET_SIZE]),
        real_reference=take_rows(features, order[SET_SIZE : 2 * SET_SIZE]),
        class_names=[str(index) for index in range(features.class_probabilities.shape[1])],
        label_counts=None,
        comparison_size=SET_SIZE,
    )

    def compute_verdict(indices):
        samples = take_rows(features, indices[:SET_SIZE])
        return audit.judge_class_shares(reference_data, samples).verdict

    sample_indices = order[2 * SET_SIZE :]
    is_other_class = pools["unseen"].image_features.labels[sample_indices] != class_index
    dropped_verdict = compute_verdict(sample_indices[is_other_class])
    clean_verdict = compute_verdict(sample_indices)
    return {
        "dropped, no labels": dropped_verdict == "fail",
        "dropped, no labels: passes": dropped_verdict == "pass",
        "clean, no labels: fails": clean_verdict == "fail",
        "clean, no labels: passes": clean_verdict == "pass",
    }


def disable_unjudged_metrics():
    """Skip FID, MIND and the two-sample classifier, which are slow and unused by the policies."""

    def compute_judged_metrics(real, generated, logits):
        statistics = PairwiseStatistics(real, generated)
        metrics = compute_pairwise_metrics(statistics)
        return MetricResults(metrics=metrics, pairwise=statistics, log_density_ratios=None)

    patch("ganaudit.measurement.metric_calculator.compute_metrics", compute_judged_metrics).start()
    patch.object(ReferenceData, "compute_metrics_without_copies", lambda *arguments: {}).start()


def precompute_dot_products(features):
    """Replace `compute_dot_products` with a table lookup; with 2,048 features it dominates a trial.

    An image is identified by the bytes of its first 16 features.
    """

    def iterate_keys(matrix):
        return map(np.ndarray.tobytes, matrix[:, :16])

    pool = torch.from_numpy(features)
    table = compute_dot_products(pool, pool, True).numpy()
    index_by_key = {key: index for index, key in enumerate(iterate_keys(features))}

    def look_up_products(left, right, is_symmetric):
        rows = np.array([index_by_key[key] for key in iterate_keys(left.numpy())])
        columns = np.array([index_by_key[key] for key in iterate_keys(right.numpy())])
        products = np.empty((len(rows), len(columns)), np.float32)
        for row, output_row in zip(rows, products, strict=True):
            table[row].take(columns, out=output_row, mode="clip")
        return torch.from_numpy(products)

    patch("ganaudit.metrics.distances.compute_dot_products", look_up_products).start()
