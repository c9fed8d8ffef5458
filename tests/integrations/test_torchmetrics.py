import pickle
from pathlib import Path

import pytest
import torch

import ganaudit
from ganaudit import AuditError, GanMetrics
from ganaudit.metrics.feature_set import FeatureSet
from tests import processes
from tests.samples import FIXTURES, load_fashion_mnist

LOCKED_CLASSIFIER = {"evaluator": "classifier", "lock": FIXTURES / "ganaudit.lock"}
REAL, SAMPLES = (
    torch.tensor(load_fashion_mnist(split, slice(150))[0])[:, None]
    for split in ("holdout", "train")
)


def compute_values(metric):
    return {name: float(value) for name, value in metric.compute().items()}


def create_updated_metric(real=REAL, samples=SAMPLES, **options):
    metric = GanMetrics(**LOCKED_CLASSIFIER, **options)
    for images, is_real in [(real, True), (samples, False)]:
        for batch in images.split(64):
            metric.update(batch, real=is_real)
    return metric


def test_metrics_match_score_for_float_images_under_autocast():
    [expected] = ganaudit.score(REAL, SAMPLES, **LOCKED_CLASSIFIER).metrics.values()
    state = torch.get_rng_state()
    with torch.autocast("cpu"):
        actual = compute_values(
            create_updated_metric(
                samples=(SAMPLES / 127.5 - 1).requires_grad_(), output_range=(-1, 1)
            )
        )
    assert actual == pytest.approx(
        {name: expected[name].value for name in actual}, rel=1e-4, abs=1e-6
    )
    assert {"fid", "kid", "precision", "recall"} < actual.keys()
    assert torch.equal(state, torch.get_rng_state())


def test_two_processes_match_one_even_if_a_rank_has_no_real_images():
    rank_inputs = [(REAL, SAMPLES[:40]), (REAL[:0], SAMPLES[40:])]
    for process in processes.start_ranks(rank_inputs, Path("group").absolute(), LOCKED_CLASSIFIER):
        process.join(120)
        process.kill()
    for rank in range(2):
        assert pickle.loads(Path(f"rank{rank}").read_bytes()) == pytest.approx(
            compute_values(create_updated_metric())
        )


def test_real_features_survive_reset_and_pickling_and_are_not_in_the_state_dict():
    metric = create_updated_metric(reset_real_features=False)
    expected = compute_values(metric)
    metric.reset()
    metric = pickle.loads(pickle.dumps(metric))
    metric.update(SAMPLES, real=False)
    assert (compute_values(metric), metric.state_dict()) == (pytest.approx(expected, rel=1e-4), {})


def test_retained_real_statistics_are_recomputed_only_after_an_update(monkeypatch):
    scan_pairs, scanned_sizes = FeatureSet._scan_pairs, []
    monkeypatch.setattr(
        FeatureSet,
        "_scan_pairs",
        lambda feature_set, tile_side: (
            scanned_sizes.append(len(feature_set)) or scan_pairs(feature_set, tile_side)
        ),
    )
    metric = create_updated_metric(REAL[:100], reset_real_features=False)
    for additional_real in (REAL[:0], REAL[:0], REAL[100:]):
        metric.reset()
        metric.update(additional_real, real=True)
        metric.update(SAMPLES[:50], real=False)
        actual = compute_values(metric)
    assert scanned_sizes == [100, 50, 50, 150, 50]
    assert actual == pytest.approx(
        compute_values(create_updated_metric(samples=SAMPLES[:50])), rel=1e-4
    )


def test_non_finite_samples_give_nan():
    samples = (SAMPLES / 255).index_fill(0, torch.tensor(3), torch.nan)
    assert all(
        value.isnan()
        for value in create_updated_metric(samples=samples, output_range=(0, 1)).compute().values()
    )


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (SAMPLES / 255, "output_range"),
        (SAMPLES[:0], "generated images, got 0"),
        (SAMPLES[..., 4:], "sizes"),
    ],
)
def test_invalid_images_raise_a_descriptive_error(samples, message):
    with pytest.raises(AuditError, match=message):
        create_updated_metric(samples=samples).compute()


def to_floats(result):
    return {name: float(value) for name, value in result.items()}


@pytest.mark.parametrize("reset_real_features", [True, False])
@pytest.mark.parametrize("dist_sync_on_step", [True, False])
def test_forward_returns_the_batch_value_and_accumulates_like_update(
    reset_real_features, dist_sync_on_step
):
    metric = GanMetrics(
        **LOCKED_CLASSIFIER,
        reset_real_features=reset_real_features,
        dist_sync_on_step=dist_sync_on_step,
    )
    metric.update(REAL, real=True)
    for batch in SAMPLES.split(50):
        expected = compute_values(create_updated_metric(samples=batch))
        assert to_floats(metric(batch, real=False)) == pytest.approx(expected, rel=1e-3, abs=1e-5)
    assert compute_values(metric) == pytest.approx(
        compute_values(create_updated_metric()), rel=1e-3, abs=1e-5
    )


def test_forward_accumulates_a_batch_that_is_too_small_to_score():
    metric = GanMetrics(**LOCKED_CLASSIFIER, reset_real_features=False)
    assert all(value.isnan() for value in metric(REAL, real=True).values())
    assert all(value.isnan() for value in metric(SAMPLES[:2], real=False).values())
    with pytest.raises(AuditError, match="output_range"):
        metric(SAMPLES.float(), real=False)
    metric(SAMPLES[2:], real=False)
    assert compute_values(metric) == pytest.approx(
        compute_values(create_updated_metric()), rel=1e-3, abs=1e-5
    )
