"""Measure the runs of an `AuditPlan` and return the `Evidence`. No policy limit is applied here.

Real images and samples take the same path:

1. `data.extraction` streams the images through each evaluator, giving features, and through the
   copy search, giving the closest real images.
2. `LockedModels.build_image_features` adds each image's logits and predicted class.
3. `MetricCalculator` turns the features and matches into metrics, class statistics and copy counts.
"""

import logging
from datetime import UTC, datetime
from typing import Any

import numpy as np
import torch

from ganaudit.checkpoints.runs import RunInfo
from ganaudit.copy_detection.index import CopyMatches, CopyThreshold
from ganaudit.copy_detection.search import CopySearcher
from ganaudit.data.dataset import Dataset, ImageStream, NonFiniteError
from ganaudit.data.extraction import run_extractors
from ganaudit.evaluators.execution import build_feature_extractors, extract_features
from ganaudit.generators.calling import get_requested_classes
from ganaudit.generators.run_set import RunSet
from ganaudit.measurement.downstream import DownstreamTest
from ganaudit.measurement.duplicate_runs import mark_duplicate_runs
from ganaudit.measurement.metric_calculator import (
    CachedMetricCalculator,
    FeaturesAndMatches,
    ReferenceData,
    RunMeasurements,
    SearchedSplit,
)
from ganaudit.measurement.plan import AuditPlan
from ganaudit.measurement.sample_images import list_suspected_copies, render_sample_grids
from ganaudit.measurement.training_logs import diagnose_run_logs
from ganaudit.metrics.image_features import ImageFeatures
from ganaudit.metrics.seeds import summarize_across_seeds
from ganaudit.project.loading import LoadedProject
from ganaudit.project.locking import LockedModels
from ganaudit.project.splits import MIN_CALIBRATION_IMAGES
from ganaudit.runtime.devices import describe_device
from ganaudit.runtime.progress import (
    CALIBRATE_COPY_THRESHOLD,
    CALIBRATE_LEAK_THRESHOLD,
    READ_HOLDOUT,
    READ_REAL_REFERENCE,
    READ_RUN,
    SEARCH_RUN_FOR_COPIES,
    ProgressReporter,
)
from ganaudit.runtime.version import __version__
from ganaudit.schema.evidence import (
    MEASUREMENT_VERSION,
    EvaluationProtocol,
    Evidence,
    LockSummary,
    RealReference,
    RunEvidence,
)
from ganaudit.schema.results import SuspectedCopy

logger = logging.getLogger(__name__)

CALIBRATION_IMAGE_COUNT = 2_000  # the most training images used to calibrate a copy threshold


def measure_runs(plan: AuditPlan, downstream: bool) -> tuple[Evidence, list[SuspectedCopy]]:
    """Measure every run of `plan`, and the real reference.

    Args:
        plan: The data, lock, runs and protocol of the audit.
        downstream: Whether to run the downstream test, which trains classifiers on each run.

    Returns:
        The evidence, and the samples flagged as copies of training images.
    """
    project = plan.project
    run_set = plan.run_set
    measurer = None
    if plan.protocol:
        measurer = RunMeasurer(project, plan.models, plan.protocol, downstream)
    runs, suspected_copies = _measure_run_set(run_set, measurer, project.progress)
    real_reference = measurer.calculator.measure_real_reference() if measurer else None
    runs = mark_duplicate_runs(runs, run_set.streams, project.device, project.progress)

    evidence = build_evidence(
        candidate_name=plan.name,
        runs=runs,
        real_reference=real_reference,
        protocol=plan.protocol,
        lock_summary=plan.lock_summary,
        notes=run_set.notes,
        device=project.device,
    )
    provenance = {
        "split": project.options.split,
        "training": diagnose_run_logs(plan.location.path, runs) if plan.location else {},
        "hub_revision": plan.location.hub_revision if plan.location else None,
        "code": run_set.code_files,
    }
    return evidence.model_copy(update=provenance), suspected_copies


def _measure_run_set(
    run_set: RunSet, measurer: RunMeasurer | None, progress: ProgressReporter
) -> tuple[list[RunEvidence], list[SuspectedCopy]]:
    """Return a record for each run of `run_set`, and the suspected copies.

    A run with NaN or infinite values has no measurements.
    """
    runs = []
    suspected_copies = []
    with progress.track_task("Measuring runs", len(run_set.runs)) as advance:
        for run_info in run_set.runs:
            run = build_run_record(run_info)
            if measurer and run_info.name in run_set.streams:
                logger.info("Measuring the run %s", run_info.name)
                try:
                    run, run_copies = measurer.measure_run(run_info, run_set.streams[run_info.name])
                    suspected_copies += run_copies
                except NonFiniteError:
                    run = run.model_copy(update={"non_finite": "its samples"})
            runs.append(run)
            advance(1)
    return runs, suspected_copies


class RunMeasurer:
    """Measures runs against the real data. Real features and copy thresholds are computed once.

    Args:
        project: The options and the real data.
        models: The evaluators and the class predictor.
        protocol: Sets the size to which real images are resized, and the comparison size.
        downstream: Whether `measure_run` also runs the downstream test.

    Attributes:
        calculator: Computes measurements from the result of `extract_run_data`.
    """

    def __init__(
        self,
        project: LoadedProject,
        models: LockedModels,
        protocol: EvaluationProtocol,
        downstream: bool,
    ) -> None:
        self.protocol = protocol
        self._project = project
        self._models = models
        self._progress = project.progress
        self._train = project.splits.train.resize_dataset(protocol.size)
        self._holdout = project.splits.holdout.resize_dataset(protocol.size)

        logger.info("Preparing the real data at %d x %d pixels", *reversed(protocol.size))
        self._downstream_test = self._build_downstream_test() if downstream else None
        self._searchers = self._build_copy_searchers()
        copy_thresholds: dict[SearchedSplit, CopyThreshold] = {
            "train": self._calibrate_train_threshold()
        }
        if "holdout" in self._searchers:
            copy_thresholds["holdout"] = self._calibrate_holdout_threshold()
        self.calculator = CachedMetricCalculator.from_reference_data(
            self._build_reference_data(), copy_thresholds
        )

    def measure_run(
        self, run_info: RunInfo, samples: ImageStream
    ) -> tuple[RunEvidence, list[SuspectedCopy]]:
        """Return the `RunEvidence` of `run_info`, and the `samples` that are flagged as copies.

        Raises:
            NonFiniteError: A sample contains NaN or infinite values.
        """
        run_data = self.extract_run_data(run_info.name, samples)
        measurements = self.calculator.measure_run(run_data)
        grids = self._render_grids(samples, measurements)
        downstream_result = None
        if self._downstream_test:
            downstream_result = self._downstream_test.measure_gain(
                run_info.name, samples, run_data.image_features
            )
        run = build_run_record(
            run_info, **measurements.run_fields, **grids, downstream=downstream_result
        )

        matches = run_data.matches["train"]
        original_is_held_out = self._project.splits.has_held_out_duplicate[matches.original]
        suspected_copies = list_suspected_copies(
            run_name=run_info.name,
            samples=samples,
            train=self._train,
            matches=matches,
            is_train_copy=measurements.is_train_copy,
            resembles_holdout=measurements.is_holdout_copy | original_is_held_out,
        )
        return run, suspected_copies

    def extract_run_data(self, run_name: str, samples: ImageStream) -> FeaturesAndMatches:
        """Return the features of `samples` and their closest real images, in one pass if possible.

        Only the first `project.sample_count` samples are embedded. All are searched, because a set
        of pre-generated samples may itself be released.
        """
        feature_extractors = build_feature_extractors(self._models.evaluators)
        match_extractors = {
            str(split): searcher.extractor for split, searcher in self._searchers.items()
        }
        read_title = READ_RUN.format(name=run_name)
        search_title = SEARCH_RUN_FOR_COPIES.format(name=run_name)
        max_count = self._project.sample_count
        progress = self._progress
        if len(samples) <= max_count:
            extractors = feature_extractors | match_extractors
            results = run_extractors(samples, extractors, progress, read_title)
        else:
            results = run_extractors(samples, feature_extractors, progress, read_title, max_count)
            results |= run_extractors(samples, match_extractors, progress, search_title)

        features = {name: results[name]["features"] for name in feature_extractors}
        matches = {
            split: searcher.merge_sample_view_matches(
                samples, CopyMatches(**results[split]), search_title
            )
            for split, searcher in self._searchers.items()
        }
        labels = get_requested_classes(samples, self._project.splits.train, self._project.options)
        return FeaturesAndMatches(
            image_features=self._models.build_image_features(features, labels), matches=matches
        )

    def _render_grids(self, samples: ImageStream, measurements: RunMeasurements) -> dict[str, str]:
        """Return the grids of `samples`. `judge` removes them unless both copy criteria pass."""
        options = self._project.options
        # A tuning audit does not search the holdout, so any sample could be a holdout image.
        if options.no_images or options.split == "tuning":
            return {}
        is_copy = measurements.is_train_copy | measurements.is_holdout_copy
        return render_sample_grids(samples, is_copy, measurements.over_production)

    def _build_reference_data(self) -> ReferenceData:
        """Return `ReferenceData` with the features of the holdout and the real reference."""
        real_reference = self._project.splits.real_reference.resize_dataset(self.protocol.size)
        label_counts = None
        if self._models.cluster_centres is None and self._train.labels is not None:
            label_counts = np.unique_counts(self._train.labels).counts
        return ReferenceData(
            holdout=self._extract_real_features(self._holdout, READ_HOLDOUT),
            real_reference=self._extract_real_features(real_reference, READ_REAL_REFERENCE),
            class_names=self._models.class_names,
            label_counts=label_counts,
            comparison_size=self.protocol.compared,
            device=self._project.device,
        )

    def _extract_real_features(self, dataset: Dataset, title: str) -> ImageFeatures:
        features = extract_features(dataset, self._models.evaluators, self._progress, title)
        return self._models.build_image_features(features, dataset.labels, dataset.groups)

    def _build_downstream_test(self) -> DownstreamTest:
        train = self._project.splits.downstream_train.resize_dataset(self.protocol.size)
        return DownstreamTest(train, self._holdout, self._project.device, self._progress)

    def _build_copy_searchers(self) -> dict[SearchedSplit, CopySearcher]:
        """Return a "train" searcher, and a "holdout" searcher of all held-out splits, if any."""
        searched_datasets: dict[SearchedSplit, list[Dataset]] = {"train": [self._train]}
        if held_out := self._project.splits.held_out:
            searched_datasets["holdout"] = [
                dataset.resize_dataset(self.protocol.size) for dataset in held_out.values()
            ]
        return {
            split: CopySearcher(datasets, self._project.device, self._progress, all_views=True)
            for split, datasets in searched_datasets.items()
        }

    def _calibrate_train_threshold(self) -> CopyThreshold:
        """Return the copy threshold for the training split, calibrated on real non-copy images.

        The queries are a held-out split, if one is large enough and has no groups. Otherwise they
        are training images, each searched with its own group left out.
        """
        datasets = self._project.splits.datasets
        searcher = self._searchers["train"]
        train_queries = datasets["train"].select_images(slice(CALIBRATION_IMAGE_COUNT))
        min_query_count = min(MIN_CALIBRATION_IMAGES, len(train_queries))
        for split_name in ("audit", "holdout"):
            queries = datasets.get(split_name)
            if queries and queries.groups is None and len(queries) >= min_query_count:
                queries = queries.resize_dataset(self.protocol.size)
                matches = searcher.find_matches(queries, CALIBRATE_COPY_THRESHOLD)
                return CopyThreshold.from_unseen_matches(matches, None, split_name)
        matches = searcher.find_leave_one_out_matches(len(train_queries))
        return CopyThreshold.from_unseen_matches(matches, train_queries.groups, "train")

    def _calibrate_holdout_threshold(self) -> CopyThreshold:
        """Return the copy threshold for the held-out splits, calibrated on training images."""
        queries = self._train.select_images(slice(CALIBRATION_IMAGE_COUNT))
        matches = self._searchers["holdout"].find_matches(queries, CALIBRATE_LEAK_THRESHOLD)
        return CopyThreshold.from_unseen_matches(matches, queries.groups, "train")


def build_run_record(run_info: RunInfo, **measurements: Any) -> RunEvidence:
    """Return the `RunEvidence` of `run_info`, with `measurements` as its other fields."""
    content = run_info.content
    return RunEvidence(
        name=run_info.name,
        kind=run_info.kind,
        path=run_info.path.as_posix(),
        digest=run_info.digest,
        notes=run_info.notes,
        training_images=run_info.training_images,
        non_finite=run_info.non_finite,
        labels_digest=content.labels_digest if isinstance(content, Dataset) else None,
        **measurements,
    )


def build_evidence(
    candidate_name: str,
    runs: list[RunEvidence],
    real_reference: RealReference | None,
    protocol: EvaluationProtocol | None,
    lock_summary: LockSummary,
    notes: list[str],
    device: torch.device,
) -> Evidence:
    """Return the `Evidence` for `runs`, adding across-seed statistics and software versions."""
    return Evidence(
        candidate=candidate_name,
        runs=runs,
        across_seeds=summarize_across_seeds(runs),
        yardstick=real_reference,
        protocol=protocol,
        lock=lock_summary,
        notes=notes,
        created=datetime.now(UTC),
        software={
            "ganaudit": __version__,
            "torch": torch.__version__,
            "device": describe_device(device),
        },
        measurement_version=MEASUREMENT_VERSION,
    )
