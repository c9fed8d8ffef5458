"""The assessments and causes that `diagnose` reports for synthetic and published logs."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ganaudit
from ganaudit.diagnosis.analysis import diagnose_log
from ganaudit.diagnosis.training_log import SIGNAL_PATTERNS, TimeSeries, TrainingLog
from ganaudit.report.html import render_diagnosis_page
from tests.diagnosis.logs import (
    LOGS,
    STEPS,
    draw_class_counts,
    make_noisy_series,
    make_step_change,
    write_csv,
    write_recorder_log,
)
from tests.samples import requires_shared_data

OVERPOWERED = {
    "d_loss": make_step_change(4000, make_noisy_series(1.2), 0.002),
    "g_loss": make_step_change(4000, 1, make_noisy_series(9)),
}
GENERATOR_UPDATES = {"generator_movement": make_noisy_series(0.02, 0.002)}


def diagnose_columns(**columns):
    return ganaudit.diagnose(write_csv(**columns))


def diagnose_class_counts(get_weights, **options):
    return ganaudit.diagnose(write_recorder_log("run", draw_class_counts(get_weights), **options))


def get_cause_steps(diagnosis):
    return {cause.mechanism: cause.step for cause in diagnosis.causes}


def get_states(diagnosis):
    return [assessment.state for assessment in diagnosis.claims.values()]


def test_healthy_log_settles_and_lists_undetectable_causes():
    diagnosis = diagnose_columns()
    assert get_states(diagnosis) == ["finite", "settles", "not shown"] and not diagnosis.is_faulty
    assert "200 rows over steps 0 to 9,950" in diagnosis.claims["numerical"].observed[0]
    assert len(diagnosis.unseen) == 5 and not diagnosis.recoveries


@pytest.mark.parametrize(
    "columns",
    [
        pytest.param(
            {"d_loss": make_noisy_series(-0.02, 0.02), "g_loss": STEPS / 100}, id="Wasserstein"
        ),
        pytest.param(
            {"d_loss": make_noisy_series(0.03, 0.005), "g_loss": make_noisy_series(0.3)},
            id="a W1 estimate",
        ),
        pytest.param(
            {"d_loss": make_step_change(2000, 0.01, 1.3), "g_loss": make_step_change(2000, 6, 0.8)},
            id="early discriminator lead",
        ),
        pytest.param(
            {"d_loss": make_noisy_series(0.03, 0.005), "g_loss": make_noisy_series(-0.01, 0.002)},
            id="clipped weights",
        ),
        pytest.param(
            {"d_loss": STEPS / 2000 - 0.5, "g_loss": 5 - STEPS / 1000}, id="a rising W1 estimate"
        ),
        pytest.param(
            GENERATOR_UPDATES | {"critic_movement": (STEPS % 200 == 0) * 0.02},
            id="infrequent discriminator updates",
        ),
        pytest.param(
            {"precision": 0.9 - STEPS / 30_000, "recall": 0.05 + STEPS / 30_000},
            id="precision-recall trade-off",
        ),
        pytest.param(OVERPOWERED | {"fid": 100 - STEPS / 110}, id="FID still improving"),
        pytest.param(
            {"fid": np.where(STEPS == 3000, 5, make_noisy_series(20, 1))}, id="FID outlier"
        ),
        pytest.param({"real_acc": 0.9, "validation_accuracy": 0.4}, id="shifted validation set"),
        pytest.param(
            {
                "real_score": make_noisy_series(0),
                "fake_score": make_noisy_series(0, seed=2),
                "val_score": make_noisy_series(-0.03, seed=3),
            },
            id="equilibrium",
        ),
        pytest.param(
            {"critic_grad_norm": np.where(STEPS % 1990 == 0, np.inf, 1)}, id="loss scaling"
        ),
        pytest.param(
            dict.fromkeys(
                ["generator_movement", "critic_movement"], make_step_change(5000, 0.02, 0.001)
            ),
            id="learning-rate schedule",
        ),
        pytest.param(
            {"generator_movement": make_step_change(3000, 0, 0.02), "critic_movement": 0.02},
            id="delayed generator",
        ),
        pytest.param(
            GENERATOR_UPDATES | {"critic_movement": make_step_change(200, 0.3, 0.01)},
            id="large initial updates",
        ),
    ],
)
def test_unusual_but_healthy_run_has_no_fault(columns):
    assert not diagnose_columns(**columns).is_faulty


def test_overpowering_discriminator_from_losses_has_an_overfitting_caveat():
    diagnosis = diagnose_columns(**OVERPOWERED)
    assert get_cause_steps(diagnosis) == {"overpowering_critic": 4000}
    assert "validation_score" in diagnosis.causes[0].doubt


@pytest.mark.parametrize(
    "signals",
    [
        {"familiarity": make_step_change(3000, 0.5, 0.9)},
        {"real_acc": 0.95, "validation_accuracy": make_step_change(3000, 0.9, 0.2)},
        {
            "real_score": make_noisy_series(3),
            "fake_score": -3,
            "val_score": make_step_change(3000, 3, -2),
        },
    ],
)
def test_validation_signals_report_overfitting_before_overpowering(signals):
    cause_steps = get_cause_steps(diagnose_columns(**OVERPOWERED, **signals))
    assert [*cause_steps.items()] == [("overfitted_critic", 3000), ("overpowering_critic", 4000)]


def test_evidence_states_whether_the_gradient_vanished():
    for final_norm, fragment in [(1e-4, "vanished"), (2, "did not vanish")]:
        assert (
            fragment
            in diagnose_columns(**OVERPOWERED, g_grad_norm=make_step_change(4000, 1, final_norm))
            .causes[0]
            .evidence
        )


@pytest.mark.parametrize(("onset", "final_update"), [(0, 0), (7000, 0), (7000, 0.001)])
def test_discriminator_is_frozen_if_only_the_generator_updates(onset, final_update):
    diagnosis = diagnose_columns(
        **GENERATOR_UPDATES, critic_movement=make_step_change(onset, 0.02, final_update)
    )
    assert get_cause_steps(diagnosis) == {"frozen_critic": onset}


def test_frozen_discriminator_from_losses_has_a_caveat():
    diagnosis = diagnose_columns(
        d_loss=make_step_change(7000, 1.2, 6), g_loss=make_step_change(7000, 1, 0.01)
    )
    assert get_cause_steps(diagnosis) == {"frozen_critic": 7000}
    assert "critic_movement" in diagnosis.causes[0].doubt


def test_corrupted_labels_are_reported_from_their_first_step():
    assert get_cause_steps(diagnose_columns(contrary_labels=make_step_change(2500, 0, 0.1))) == {
        "corrupted_labels": 2500
    }
    assert not diagnose_columns(contrary_labels=(STEPS % 4000 == 0) * 0.02).is_faulty


@pytest.mark.parametrize(
    ("columns", "state", "is_faulty"),
    [
        ({"d_loss": np.exp(STEPS / 1000)}, "diverges", True),
        ({"d_loss": make_noisy_series(1.2) + 0.5 * np.sin(STEPS / 150)}, "cycles", False),
        ({"g_loss": STEPS / 1000}, "still drifts", False),
        ({"d_loss": 1.3863, "g_loss": 0.6931}, "stalls", False),
        (
            dict.fromkeys(["generator_movement", "critic_movement"], make_step_change(6000, 1, 0)),
            "stalls",
            True,
        ),
    ],
)
def test_dynamics_state_matches_the_loss_curve(columns, state, is_faulty):
    diagnosis = diagnose_columns(**columns)
    assert (get_states(diagnosis)[1], diagnosis.is_faulty, diagnosis.causes) == (
        state,
        is_faulty,
        [],
    )


def test_persistent_nan_is_a_fault_and_transient_nan_is_not():
    assert get_cause_steps(diagnose_columns(d_loss=make_step_change(6000, 1, np.nan))) == {
        "overflow": 6000
    }
    transient = diagnose_columns(d_loss=np.where(STEPS == 6000, np.nan, 1))
    assert get_states(transient)[0] == "recovers" and not transient.is_faulty


@pytest.mark.parametrize("onset", [0, 6000, 9700])
def test_loss_that_becomes_blank_is_not_reported_finite(onset):
    assessment = diagnose_columns(
        step=STEPS + 50_000, d_loss=make_step_change(onset, "1", "")
    ).claims["numerical"]
    assert assessment.state == "not shown" and "discriminator loss" in assessment.observed[0]


def test_sparsely_logged_loss_is_not_reported_blank():
    assert get_states(diagnose_columns(g_loss=np.where(STEPS % 250, "", "1")))[0] == "finite"


def test_infinite_gradients_are_an_overflow_by_step_and_undecided_by_epoch():
    log = write_csv(d_grad_norm=make_step_change(3000, 1, np.inf))
    assert get_cause_steps(ganaudit.diagnose(log)) == {"overflow": 3000}
    log.write_text(log.read_text().replace("step", "epoch"))
    diagnosis = ganaudit.diagnose(log)
    assert get_states(diagnosis)[0] == "not shown" and not diagnosis.is_faulty


@pytest.mark.parametrize(
    ("final_update", "state"), [(0.02, "not shown"), (0, "non-finite"), (np.nan, "non-finite")]
)
def test_nan_mean_loss_is_an_overflow_unless_weights_keep_updating(final_update, state):
    updates = make_step_change(6050, 0.02, final_update)
    diagnosis = diagnose_columns(
        **GENERATOR_UPDATES, d_loss=make_step_change(6000, 1, np.nan), critic_movement=updates
    )
    assert (get_states(diagnosis)[0], diagnosis.is_faulty) == (state, state == "non-finite")


def test_saturated_minimax_loss_shows_an_overpowering_discriminator():
    diagnosis = diagnose_columns(**OVERPOWERED | {"g_loss": make_step_change(4000, -0.69, -0.001)})
    assert get_cause_steps(diagnosis) == {"overpowering_critic": 4000}


def test_precision_decline_without_recall_gain_is_a_fault():
    assert get_states(diagnose_columns(precision=0.9 - STEPS / 30_000, recall=0.4))[2] == "worsens"


def test_spike_in_the_last_rows_is_undecided():
    assert (
        "too near the end"
        in diagnose_columns(d_loss=make_noisy_series(1.2) + 9 * (STEPS == 9900)).recoveries[0]
    )


def test_uniform_samples_of_long_tailed_data_miss_no_class():
    names = "abcdefghijkl"
    declared_counts = dict.fromkeys(names, 10) | {"a": 9000}
    uniform_counts = draw_class_counts(lambda step: [1] * 12, names=names)
    assert (
        get_states(
            ganaudit.diagnose(
                write_recorder_log("run", uniform_counts, "generated", declared_counts)
            )
        )[2]
        == "uneven"
    )


@pytest.mark.parametrize("key", ["families", "generated"])
def test_empty_class_counts_are_ignored(key):
    assert len(ganaudit.diagnose(write_recorder_log("run", [{}] * 200, key)).unseen) == 5


@pytest.mark.parametrize(
    ("end", "fragment"), [(5300, "recovered by step 5,300"), (1e9, "not recovered")]
)
def test_recovery_after_a_spike_is_reported(end, fragment):
    [recovery] = diagnose_columns(
        d_loss=make_noisy_series(1.2) + 9 * ((STEPS >= 5100) & (end > STEPS))
    ).recoveries
    assert fragment in recovery


@pytest.mark.parametrize(
    ("end", "fragment"),
    [(0, "continued as before"), (6000, "recovered by"), (1e9, "did not recover")],
)
def test_recovery_after_a_resume_is_reported(end, fragment):
    loss = make_noisy_series(1.2) + ((STEPS >= 5000) & (end > STEPS))
    diagnosis = diagnose_columns(step=make_step_change(5000, STEPS, STEPS - 500), d_loss=loss)
    assert fragment in diagnosis.recoveries[0] and "resume at step 4,500" in diagnosis.recoveries[0]


def test_fid_decline_has_a_step_and_impossible_fid_is_not_a_fault():
    assert (
        "FID worsens after step 4,000" in diagnose_columns(fid=20 + abs(STEPS - 4000) / 100).summary
    )
    impossible = diagnose_columns(fid=make_step_change(3000, -3e68, 1e57))
    assert get_states(impossible)[2] == "impossible values" and not impossible.is_faulty


def test_class_dropped_from_minibatches_is_reported_with_its_step():
    diagnosis = diagnose_class_counts(lambda step: [1, 1, step < 6000, 1])
    assert get_cause_steps(diagnosis) == {"missing_family": 6000}
    assert "Class c made up 0 of" in diagnosis.causes[0].evidence


def test_class_absent_from_the_start_is_detected_only_if_declared():
    assert not diagnose_class_counts(lambda step: [1, 1, 0, 1]).is_faulty
    declared = diagnose_class_counts(
        lambda step: [1, 1, 0, 1], declared_counts=dict.fromkeys("abcd", 1)
    )
    assert get_cause_steps(declared) == {"missing_family": 0}


@pytest.mark.parametrize(
    ("get_weights", "declared_counts"),
    [
        pytest.param(lambda step: np.arange(4) == step // 500 % 4, None, id="not shuffled"),
        pytest.param(lambda step: [1, 1, 1, 0.01], dict.fromkeys("abcd", 1), id="rare class"),
        pytest.param(lambda step: [1] * 4, {"a": 9999, "b": 1, "c": 1, "d": 1}, id="balanced"),
        pytest.param(lambda step: [1] * 4, dict.fromkeys("0123", 9), id="other names"),
    ],
)
def test_ordinary_data_loaders_have_no_fault(get_weights, declared_counts):
    assert not diagnose_class_counts(get_weights, declared_counts=declared_counts).is_faulty


@pytest.mark.parametrize(
    ("get_weights", "is_hopping"),
    [
        (lambda step: np.arange(4) == step // 500 % 4, True),
        (lambda step: (np.arange(4) == step // 500 % 4) | (step > 7500), False),
        (lambda step: [1, *[step < 7500] * 3], False),
        (lambda step: [1, 1, 1, 1], False),
    ],
)
def test_mode_hopping_requires_a_collapse_that_keeps_moving(get_weights, is_hopping):
    assert (
        "mode_hopping" in get_cause_steps(diagnose_class_counts(get_weights, key="generated"))
    ) == is_hopping


@given(
    st.dictionaries(
        st.sampled_from([*SIGNAL_PATTERNS]),
        st.lists(st.floats(), min_size=1, max_size=9),
        min_size=1,
    ),
    st.integers(1, 30),
)
def test_any_values_give_a_serializable_and_renderable_diagnosis(signals, repeats):
    values = {name: np.repeat(column, repeats) for name, column in signals.items()}
    series = {
        name: TimeSeries(np.arange(len(column)) * 100.0, column) for name, column in values.items()
    }
    diagnosis = diagnose_log(TrainingLog(series, "step", 0, 27_000, resume_steps=[300]))
    assert diagnosis.model_validate_json(diagnosis.model_dump_json()) == diagnosis
    assert diagnosis.summary in render_diagnosis_page(diagnosis, "run").replace("&#39;", "'")


@requires_shared_data
class TestRealLogs:
    @pytest.mark.parametrize(
        ("version", "expected"), [(0, {"overflow": 0}), (1, {"overflow": 0}), (2, {})]
    )
    def test_lightning_is_non_finite_from_step_0_in_two_versions(self, version, expected):
        assert get_cause_steps(ganaudit.diagnose(LOGS / f"lightning/version_{version}")) == expected

    def test_dcgan_is_overpowered_and_worsens_after_its_best_fid(self):
        diagnosis = ganaudit.diagnose(next(LOGS.glob("studiogan/DCGAN*")))
        assert [*get_cause_steps(diagnosis)] == ["overpowering_critic"]
        assert "FID worsens after step 42,000" in diagnosis.summary

    def test_sngan_has_no_fault(self):
        diagnosis = ganaudit.diagnose(next(LOGS.glob("studiogan/SNGAN*")))
        assert (
            get_states(diagnosis) == ["finite", "settles", "no decline"] and not diagnosis.is_faulty
        )

    def test_stylegan_fid_is_impossible_and_its_logs_agree(self):
        diagnosis = ganaudit.diagnose(LOGS / "stylegan2-ada")
        assert "8 of 8 FID values" in diagnosis.claims["distributional"].observed[0]
        assert diagnosis.notes == ["These logs agree on all 568 values that they share."]
        assert len(diagnosis.sources) == 3 and not diagnosis.is_faulty
        assert "/content" not in diagnosis.model_dump_json()


@pytest.mark.parametrize(
    ("weight", "state"), [(1, "covers"), (0.3, "uneven"), (0, "lacks families")]
)
def test_final_samples_are_compared_with_the_declared_shares(weight, state):
    declared_counts = dict.fromkeys("abcd", 100)
    assert (
        get_states(
            diagnose_class_counts(
                lambda step: [1, 1, 1, weight], key="generated", declared_counts=declared_counts
            )
        )[2]
        == state
    )
