"""Compute a run's measurements from its features and copy-search matches.

This module works on arrays only. `MetricCalculator` flags copies and delegates the feature metrics
to `ReferenceData`, which compares any set of features with the holdout through `metrics.registry`.
"""

import json
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch

from ganaudit.copy_detection.index import CopyMatches, CopyThreshold
from ganaudit.measurement.result_cache import compute_content_key, memoize_arrays, memoize_record
from ganaudit.metrics.base import estimate_proportion
from ganaudit.metrics.class_metrics import (
    compute_class_balance,
    estimate_class_proportions,
    measure_class_fidelity,
)
from ganaudit.metrics.feature_set import (
    MIN_IMAGE_COUNT,
    ArrayCache,
    FeatureSet,
    FittedGaussian,
    NamedArrays,
    compute_uncached_arrays,
)
from ganaudit.metrics.fid import compute_fid
from ganaudit.metrics.image_features import UNKNOWN_LABEL, ImageFeatures
from ganaudit.metrics.pairwise import PairwiseStatistics
from ganaudit.metrics.registry import MetricResults, compute_metrics
from ganaudit.runtime.arrays import Array, concatenate_rows, take_rows
from ganaudit.runtime.devices import CPU, handle_out_of_memory
from ganaudit.schema.evidence import (
    ClassMeasurements,
    Estimate,
    Metrics,
    ModeStatistics,
    RealReference,
    RunEvidence,
)

SearchedSplit = Literal["train", "holdout"]
# By evaluator, then for each subset of the samples, then by metric.
_SubsetMetrics = dict[str, list[dict[str, Estimate]]]


@dataclass(frozen=True)
class FeaturesAndMatches:
    """The features and copy-search matches of a set of images.

    Attributes:
        image_features: The features, logits and classes of the embedded images.
        matches: Each image's closest match in each searched split. It can have more rows than
            `image_features`, because every sample is searched.
    """

    image_features: ImageFeatures
    matches: dict[SearchedSplit, CopyMatches]

    def __len__(self) -> int:
        return len(self.image_features)

    def select_rows(self, rows: Array | slice) -> Self:
        return take_rows(self, rows)

    def concatenate(self, *others: Self) -> Self:
        return concatenate_rows([self, *others])


@dataclass(frozen=True)
class RunMeasurements:
    """The result of measuring one run.

    Attributes:
        run_fields: The measured fields of its `RunEvidence` record.
        is_train_copy: For each sample, whether it is flagged as a copy of a training image.
        is_holdout_copy: For each sample, whether it is flagged as a copy of a held-out image.
        over_production: For each sample of the first subset, the log ratio of generated to real
            density.
    """

    run_fields: dict[str, Any]
    is_train_copy: Array
    is_holdout_copy: Array
    over_production: Array


@dataclass(frozen=True)
class MetricCalculator:
    """Computes the measurements of runs, and of the real reference, against the holdout."""

    reference_data: ReferenceData
    copy_thresholds: dict[SearchedSplit, CopyThreshold]

    def measure_run(self, run_data: FeaturesAndMatches) -> RunMeasurements:
        """Return the metrics, class statistics and copy counts of `run_data`."""
        image_features = run_data.image_features
        feature_metrics = self.reference_data.compare_with_holdout(image_features)
        copy_flags = {
            split: threshold.flag_copies(run_data.matches[split])
            for split, threshold in self.copy_thresholds.items()
        }
        is_train_copy = copy_flags["train"]
        run_fields = {
            "samples": len(image_features),
            "metrics": feature_metrics.metrics,
            "modes": feature_metrics.modes,
            "without_copies": self.reference_data.compute_metrics_without_copies(
                is_train_copy[: len(image_features)], image_features, feature_metrics
            ),
        }
        for split, threshold in self.copy_thresholds.items():
            run_fields[f"{split}_copies"] = threshold.count_copies(run_data.matches[split])

        first_comparison = next(iter(feature_metrics.first_comparisons.values()))
        return RunMeasurements(
            run_fields=run_fields,
            is_train_copy=is_train_copy,
            is_holdout_copy=copy_flags.get("holdout", np.zeros_like(is_train_copy)),
            over_production=first_comparison.log_density_ratios,
        )

    def measure_real_reference(self) -> RealReference:
        """Return the measurements of real training images, as a reference for those of runs."""
        feature_metrics = self.reference_data.compare_with_holdout(
            self.reference_data.real_reference
        )
        holdout_threshold = self.copy_thresholds.get("holdout")
        return RealReference(
            metrics=feature_metrics.metrics,
            modes=feature_metrics.modes,
            real_shares=self.reference_data.real_class_shares,
            agreement={
                evaluator: comparison.pairwise.compute_min_mixing_ratio()
                for evaluator, comparison in feature_metrics.first_comparisons.items()
            },
            train_copies=self.copy_thresholds["train"].baseline,
            holdout_copies=holdout_threshold.baseline if holdout_threshold else None,
        )


@dataclass(frozen=True)
class FeatureMetrics:
    """The result of comparing one set of features with the holdout.

    Attributes:
        metrics: The estimates by evaluator and metric, averaged over subsets.
        modes: The statistics of each class.
        first_comparisons: By evaluator, the full result for the first subset.
    """

    metrics: Metrics
    modes: ModeStatistics
    first_comparisons: dict[str, MetricResults]


class _CalibrationData(NamedTuple):
    """The class predictor's probabilities and the labels of real images excluded from training."""

    class_probabilities: Array
    labels: Array
    groups: Array | None


@dataclass(frozen=True)
class ReferenceData:
    """The features of the real images against which runs are measured.

    Attributes:
        holdout: The images that every set is compared with.
        real_reference: Training images that are measured as if they were a run.
        class_names: The names of the classes or clusters, by index.
        label_counts: The size of each class in the training split. None for clusters.
        comparison_size: The number of samples in each comparison with the holdout.
        device: Where the metrics are computed.
        result_cache: Caches the statistics that depend on the holdout alone.
    """

    holdout: ImageFeatures
    real_reference: ImageFeatures
    class_names: list[str]
    label_counts: Array | None
    comparison_size: int
    device: torch.device = CPU
    result_cache: ArrayCache = field(default=compute_uncached_arrays, compare=False)

    def compare_with_holdout(self, samples: ImageFeatures) -> FeatureMetrics:
        """Compare `samples` with the holdout under each evaluator, overall and by class.

        FID and the k-NN metrics depend on the sample size. They are therefore averaged over
        disjoint subsets of `comparison_size` images, the size used for the real reference too.
        """
        overall: _SubsetMetrics = defaultdict(list)
        by_class: list[_SubsetMetrics] = [defaultdict(list) for _ in self.class_names]
        first_comparisons: dict[str, MetricResults] = {}
        for subset in samples.iter_subsets(self.comparison_size):
            for evaluator, real in self.holdout_feature_sets.items():
                generated = FeatureSet(subset.features[evaluator], subset.groups, self.device)
                comparison = compute_metrics(real, generated, subset.logits.get(evaluator))
                first_comparisons.setdefault(evaluator, comparison)
                overall[evaluator].append(comparison.metrics)
                for class_index, class_results in enumerate(by_class):
                    estimates = self._compute_class_precision_recall(
                        class_index, subset, comparison.pairwise
                    )
                    class_results[evaluator].append(estimates)

        class_metrics = [_average_subset_metrics(class_results) for class_results in by_class]
        return FeatureMetrics(
            metrics=_average_subset_metrics(overall),
            modes=self.compute_class_statistics(samples, class_metrics),
            first_comparisons=first_comparisons,
        )

    def _compute_class_precision_recall(
        self, class_index: int, samples: ImageFeatures, pairwise: PairwiseStatistics
    ) -> dict[str, Estimate]:
        """Return the precision and recall of `class_index`, omitting either if it has no images."""
        estimates = {}
        if (is_generated_member := samples.predicted_classes == class_index).any():
            estimates["precision"] = pairwise.compute_precision(is_generated_member)
        if (is_real_member := self.holdout.class_indices == class_index).any():
            estimates["recall"] = pairwise.compute_recall(is_real_member)
        return estimates

    def compute_class_statistics(
        self, samples: ImageFeatures, class_metrics: list[Metrics]
    ) -> ModeStatistics:
        """Return the class proportions, class balance and label accuracy of `samples`.

        Args:
            samples: The images to measure.
            class_metrics: The precision and recall of each class, to include in the result.
        """
        shares = estimate_class_proportions(samples.class_probabilities, *self._calibration_data)
        fidelities = measure_class_fidelity(samples, self.class_names)
        class_measurements = {}
        for index, name in enumerate(self.class_names):
            share = None
            if (standard_error := shares.standard_errors[index]) < 1:
                share = Estimate.from_standard_error(shares.values[index], standard_error, 0, 1)
            class_measurements[name] = ClassMeasurements(
                share=share,
                noise=shares.noise[index],
                metrics=class_metrics[index],
                fidelity=fidelities.get(name),
            )

        real_shares = np.array([estimate.value for estimate in self.real_class_shares.values()])
        effective_class_count, divergence = compute_class_balance(shares, real_shares)
        is_labelled = samples.labels >= 0
        is_correct = (samples.predicted_classes == samples.labels)[is_labelled]
        return ModeStatistics(
            families=class_measurements,
            effective=effective_class_count,
            divergence=divergence,
            as_asked=estimate_proportion(is_correct) if is_labelled.any() else None,
            unknown_label_count=int((samples.labels == UNKNOWN_LABEL).sum()),
        )

    @handle_out_of_memory("store the features")
    def compute_metrics_without_copies(
        self, is_copy: Array, samples: ImageFeatures, feature_metrics: FeatureMetrics
    ) -> Metrics:
        """Return the FID and precision of the samples that are not flagged in `is_copy`.

        The result is empty if no sample is flagged, or if too few remain.
        """
        novel_rows = np.flatnonzero(~is_copy)[: self.comparison_size]
        is_novel_in_first_subset = ~is_copy[: self.comparison_size]
        if not is_copy.any() or is_novel_in_first_subset.sum() < MIN_IMAGE_COUNT:
            return {}
        metrics: Metrics = {}
        for evaluator, real in self.holdout_feature_sets.items():
            features = torch.from_numpy(samples.features[evaluator][novel_rows]).to(self.device)
            pairwise = feature_metrics.first_comparisons[evaluator].pairwise
            metrics[evaluator] = {
                "fid": compute_fid(real.gaussian, FittedGaussian(features)),
                "precision": pairwise.compute_precision(is_novel_in_first_subset),
            }
        return metrics

    @cached_property
    def holdout_feature_sets(self) -> dict[str, FeatureSet]:
        """The holdout's features on `device`, by evaluator."""
        return {
            evaluator: FeatureSet(features, self.holdout.groups, self.device, self.result_cache)
            for evaluator, features in self.holdout.features.items()
        }

    @cached_property
    def real_class_shares(self) -> dict[str, Estimate]:
        """The class proportions of the real data: exact for labels, and estimated for clusters."""
        if self.label_counts is not None:
            exact_shares = self.label_counts / self.label_counts.sum()
            shares = [Estimate.from_standard_error(share, 0) for share in exact_shares]
        else:
            _, cluster_indices, groups = self._calibration_data
            shares = [
                estimate_proportion(cluster_indices == index, groups)
                for index in range(len(self.class_names))
            ]
        return dict(zip(self.class_names, shares, strict=True))

    @cached_property
    def _calibration_data(self) -> _CalibrationData:
        """The labelled images of the real reference and the holdout."""
        real_sets = (self.real_reference, self.holdout)
        probabilities = np.concatenate([real.class_probabilities for real in real_sets])
        if self.label_counts is None:
            labels = probabilities.argmax(axis=1)
        else:
            labels = np.concatenate([real.labels for real in real_sets])
        groups = [real.groups for real in real_sets if real.groups is not None]
        is_labelled = labels >= 0
        return _CalibrationData(
            class_probabilities=probabilities[is_labelled],
            labels=labels[is_labelled],
            groups=np.concatenate(groups)[is_labelled] if groups else None,
        )


def _average_subset_metrics(subset_metrics: _SubsetMetrics) -> Metrics:
    """Return the mean of each metric in `subset_metrics`, over the subsets that contain it."""
    averages: Metrics = {}
    for evaluator, subsets in subset_metrics.items():
        estimates_by_metric = defaultdict(list)
        for subset in subsets:
            for metric, estimate in subset.items():
                estimates_by_metric[metric].append(estimate)
        averages[evaluator] = {
            metric: Estimate.from_correlated_estimates(estimates)
            for metric, estimates in estimates_by_metric.items()
        }
    return averages


class CachedMetricCalculator(MetricCalculator):
    """A `MetricCalculator` whose results are cached on disk by the content of their inputs.

    If every result is cached, the holdout's `FeatureSet`s are never built.
    """

    @classmethod
    def from_reference_data(
        cls, reference_data: ReferenceData, copy_thresholds: dict[SearchedSplit, CopyThreshold]
    ) -> Self:
        """Return a calculator for `reference_data` that also caches holdout feature statistics."""
        return cls(
            reference_data=replace(reference_data, result_cache=memoize_arrays),
            copy_thresholds=copy_thresholds,
        )

    def measure_run(self, run_data: FeaturesAndMatches) -> RunMeasurements:
        measure_uncached = super().measure_run
        arrays = memoize_arrays(
            "run",
            (self._cache_key, run_data),
            lambda: _serialize_measurements(measure_uncached(run_data)),
        )
        return _deserialize_measurements(arrays)

    def measure_real_reference(self) -> RealReference:
        return memoize_record(
            "real reference", self._cache_key, RealReference, super().measure_real_reference
        )

    @cached_property
    def _cache_key(self) -> str:
        return compute_content_key(self)


# `RunEvidence` serializes and validates the measured fields, and requires these others too.
_PLACEHOLDER_RUN_FIELDS: dict[str, Any] = {"name": "", "kind": "samples", "path": "", "digest": ""}


def _serialize_measurements(measurements: RunMeasurements) -> NamedArrays:
    """Convert `measurements` to arrays, with `run_fields` as JSON bytes."""
    run = RunEvidence(**_PLACEHOLDER_RUN_FIELDS, **measurements.run_fields)
    run_json = run.model_dump_json(include=set(measurements.run_fields))
    return vars(measurements) | {"run_fields": np.frombuffer(run_json.encode(), np.uint8)}


def _deserialize_measurements(arrays: NamedArrays) -> RunMeasurements:
    """Return the `RunMeasurements` that `_serialize_measurements` encoded as `arrays`."""
    stored_fields = json.loads(arrays.pop("run_fields").tobytes())
    run = RunEvidence.model_validate(_PLACEHOLDER_RUN_FIELDS | stored_fields)
    run_fields = {name: getattr(run, name) for name in stored_fields}
    return RunMeasurements(run_fields=run_fields, **arrays)
