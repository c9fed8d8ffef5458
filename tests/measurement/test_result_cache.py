from dataclasses import fields, replace

import numpy as np
import pytest
import torch

from ganaudit.copy_detection.index import CopyMatches, CopyThreshold
from ganaudit.measurement import result_cache
from ganaudit.measurement.metric_calculator import (
    CachedMetricCalculator,
    FeaturesAndMatches,
    MetricCalculator,
    ReferenceData,
)
from ganaudit.measurement.result_cache import (
    compute_cached_metrics,
    compute_content_key,
    memoize_arrays,
)
from ganaudit.metrics.feature_set import CovarianceFactor, FeatureMoments, FeatureSet
from ganaudit.metrics.image_features import ImageFeatures
from ganaudit.metrics.registry import compute_metrics
from ganaudit.runtime.devices import CPU

IMAGE_COUNT = 60


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GANAUDIT_CACHE", str(tmp_path))


@pytest.fixture
def calls(monkeypatch):
    """The names of the expensive methods, in the order of their calls."""
    call_names = []

    def record_calls(owner, name):
        original = getattr(owner, name)
        label = f"{owner.__name__}.{name}"
        monkeypatch.setattr(
            owner, name, lambda *arguments: call_names.append(label) or original(*arguments)
        )

    for step in [
        (ReferenceData, "compare_with_holdout"),
        (FeatureSet, "_scan_pairs"),
        (FeatureMoments, "from_batches"),
        (CovarianceFactor, "from_covariance"),
    ]:
        record_calls(*step)
    record_calls(FeatureSet, "__init__")
    return call_names


def make_image_features(seed):
    features = np.random.default_rng(seed).standard_normal((IMAGE_COUNT, 8), np.float32)
    probabilities = np.exp(3.0 * features[:, :2])
    labels, groups = probabilities.argmax(axis=1), np.arange(IMAGE_COUNT) // 2 + IMAGE_COUNT * seed
    return ImageFeatures({"net": features}, {"net": features[:, :4]}, probabilities, labels, groups)


def make_matches(seed):
    score, distance = np.random.default_rng(seed).uniform(0.3, 1, (2, IMAGE_COUNT))
    return CopyMatches(
        np.arange(IMAGE_COUNT), score, distance, np.arange(IMAGE_COUNT) < 3 * (seed > 1)
    )


def make_run_data(seed=2):
    return FeaturesAndMatches(
        make_image_features(seed), {"train": make_matches(seed), "holdout": make_matches(seed + 9)}
    )


def make_calculator_arguments():
    reference = ReferenceData(
        make_image_features(0), make_image_features(1), ["a", "b"], np.array([5, 4]), IMAGE_COUNT
    )
    threshold = CopyThreshold.from_unseen_matches(make_matches(0), None, "train")
    return reference, {"train": threshold, "holdout": threshold}


def test_cache_hit_equals_uncached_result_and_builds_no_feature_set(calls):
    uncached = MetricCalculator(*make_calculator_arguments())
    expected, real_reference = (
        uncached.measure_run(make_run_data()),
        uncached.measure_real_reference(),
    )
    assert expected.run_fields["without_copies"]
    for _ in range(2):
        calls.clear()
        calculator = CachedMetricCalculator.from_reference_data(*make_calculator_arguments())
        np.testing.assert_equal(vars(calculator.measure_run(make_run_data())), vars(expected))
        assert calculator.measure_real_reference() == real_reference
    assert calls == []


def test_new_run_reuses_holdout_statistics_and_gets_its_own_result(calls):
    CachedMetricCalculator.from_reference_data(*make_calculator_arguments()).measure_run(
        make_run_data()
    )
    first_calls = calls.copy()
    calls.clear()
    actual = CachedMetricCalculator.from_reference_data(*make_calculator_arguments()).measure_run(
        make_run_data(3)
    )
    for step in (
        "FeatureSet._scan_pairs",
        "FeatureMoments.from_batches",
        "CovarianceFactor.from_covariance",
    ):
        assert calls.count(step) == first_calls.count(step) - 1
    assert (
        actual.run_fields
        == MetricCalculator(*make_calculator_arguments()).measure_run(make_run_data(3)).run_fields
    )


def generate_perturbations(value):
    """Yield copies of `value`, each with one small change to one nested field."""
    if isinstance(value, np.ndarray):
        changed = value.copy()
        changed.flat[-1] = not value.flat[-1] if value.dtype.kind != "f" else value.flat[-1] + 1e-5
        yield changed
    elif isinstance(value, dict):
        yield from (
            value | {key: changed_value}
            for key in value
            for changed_value in generate_perturbations(value[key])
        )
    elif isinstance(value, CopyThreshold):
        yield CopyThreshold(value.baseline.model_copy(update={"threshold": 0.5}))
    elif isinstance(value, list):
        yield value[::-1]
    elif isinstance(value, int):
        yield value - 1
    elif isinstance(
        value, MetricCalculator | ReferenceData | ImageFeatures | FeaturesAndMatches | CopyMatches
    ):
        for name in (field.name for field in fields(value)):
            yield from (
                replace(value, **{name: changed_value})
                for changed_value in generate_perturbations(getattr(value, name))
            )


def test_change_to_any_input_or_code_version_invalidates_cache(monkeypatch):
    calculator, run_data = (
        CachedMetricCalculator.from_reference_data(*make_calculator_arguments()),
        make_run_data(),
    )
    measurements, real_reference, computed = (
        calculator.measure_run(run_data),
        calculator.measure_real_reference(),
        [],
    )
    monkeypatch.setattr(
        MetricCalculator, "measure_run", lambda *arguments: computed.append("run") or measurements
    )
    monkeypatch.setattr(
        MetricCalculator,
        "measure_real_reference",
        lambda *arguments: computed.append("reference") or real_reference,
    )
    gpu_calculator = replace(
        calculator, reference_data=replace(calculator.reference_data, device=torch.device("cuda"))
    )
    for other in [calculator, gpu_calculator, *generate_perturbations(calculator)]:
        other.measure_run(run_data), other.measure_real_reference()
    # Changes to the device, the two real sets, the other reference fields and the thresholds.
    assert computed == ["run", "reference"] * (1 + 5 + 5 + 3 + 2)
    computed.clear()
    for other in generate_perturbations(run_data):
        calculator.measure_run(other)
    assert len(computed) == 5 + 4 + 4
    monkeypatch.setattr(result_cache, "CODE_VERSION", "another")
    calculator.measure_run(run_data)
    assert len(computed) == 14


def test_feature_set_cache_key_includes_groups():
    features, pairs = make_image_features(0).features["net"], np.arange(IMAGE_COUNT) // 2
    for groups in (None, pairs, pairs // 2):
        cached, uncached = (
            FeatureSet(features, groups, CPU, memoize_arrays),
            FeatureSet(features, groups),
        )
        assert torch.equal(cached.squared_radii, uncached.squared_radii)
        assert torch.equal(cached.gaussian.probes, uncached.gaussian.probes)


def test_comparison_cache_key_includes_both_sets_and_logits(calls):
    a, b, c = (make_image_features(seed).features["net"] for seed in range(3))
    cases = [(a, b, None), (b, a, None), (a, c, None), (c, b, None), (a, b, b), (a, b, c)]
    expected = [
        compute_metrics(FeatureSet(x), FeatureSet(y), logits).metrics for x, y, logits in cases
    ]
    for _ in range(2):
        calls.clear()
        assert [compute_cached_metrics(*case, CPU, memoize_arrays) for case in cases] == expected
    assert calls == []


def test_values_with_equal_bytes_or_text_have_different_keys():
    zeros = np.zeros((2, 3), np.float32)
    arrays = [zeros, zeros.T, zeros.ravel(), zeros.view(np.int32), zeros[:0], torch.zeros(2, 3)]
    names = [np.array(pair, kind) for pair in (["a", "bc"], ["ab", "c"]) for kind in (str, object)]
    others = [None, "None", 1, 1.0, "1", [[1], 2], [1, [2]], {"a": 1, "b": 2}, {"b": 2, "a": 1}]
    values = [*arrays, *names, *others]
    assert len(set(map(compute_content_key, values))) == len(values)
    assert compute_content_key(np.asfortranarray(np.eye(3, k=1))) == compute_content_key(
        np.eye(3, k=1)
    )
    with pytest.raises(TypeError):
        compute_content_key(object())
