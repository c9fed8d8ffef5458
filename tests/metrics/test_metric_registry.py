import subprocess
import sys

import numpy as np

from ganaudit.metrics.base import MetricInfo
from ganaudit.metrics.feature_set import FeatureSet
from ganaudit.metrics.registry import METRICS, compute_metrics
from ganaudit.schema.evidence import Estimate

REAL, GENERATED = np.random.default_rng(0).standard_normal((2, 30, 4), np.float32)


def list_loaded_modules(module_name):
    script = f"import sys, {module_name}; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


def test_registry_imports_no_numerical_library():
    assert not list_loaded_modules("ganaudit.metrics.registry") & {"numpy", "scipy", "torch"}


def test_seed_statistics_do_not_import_torch():
    assert "torch" not in list_loaded_modules("ganaudit.metrics.seeds")


def test_compute_metrics_returns_applicable_metrics_in_registry_order():
    real, generated = FeatureSet(REAL), FeatureSet(GENERATED)
    assert list(compute_metrics(real, generated, logits=GENERATED).metrics) == list(METRICS)
    assert METRICS.keys() - compute_metrics(real, generated).metrics.keys() == {"inception_score"}


def test_registered_metrics_are_computed_and_share_one_computation(monkeypatch):
    calls = []

    def compute_mean_shift(real, generated):
        calls.append(len(real))
        return Estimate.from_standard_error(float((generated.features - real.features).mean()), 0)

    for key in ("first_shift", "second_shift"):
        metric = MetricInfo(
            key=key,
            label="Mean shift",
            better="lower",
            meaning="difference between the feature means",
            compute=lambda inputs: inputs.compute_shared_result(compute_mean_shift),
        )
        monkeypatch.setitem(METRICS, key, metric)
    estimates = compute_metrics(FeatureSet(0 * REAL), FeatureSet(0 * REAL + 2)).metrics
    assert estimates["first_shift"].value == estimates["second_shift"].value == 2
    assert calls == [30]
