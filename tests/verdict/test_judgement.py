"""The verdict and findings for synthetic evidence, under built-in policies and policy files."""

import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ganaudit import AuditError, judge, load_card
from ganaudit.schema.evidence import (
    DECLARED_SEED_SUFFIX,
    CopyBaseline,
    DownstreamResult,
    Estimate,
    TrainingRecipe,
)
from ganaudit.verdict.policies import POLICIES
from tests.evidence import (
    make_class_measurements,
    make_copy_statistics,
    make_estimate,
    make_evidence,
    make_five_runs,
    make_metrics,
    make_modes,
    make_run,
)


def get_unmet_criteria(card):
    return {item.criterion: item.outcome for item in card.findings if item.outcome != "pass"}


def get_finding(card, criterion):
    return next(item for item in card.findings if item.criterion == criterion)


def write_policy(text):
    Path("policy.toml").write_text(text)
    return "policy.toml"


def test_five_good_runs_pass_with_one_finding_for_each_criterion():
    card = judge(make_evidence(*make_five_runs()))
    assert card.verdict == "pass"
    assert [item.criterion for item in card.findings] == POLICIES["release"].criteria


@pytest.mark.parametrize(
    ("overrides", "criteria"),
    [
        ({"metrics": make_metrics(precision=0.5)}, ["precision", "seed_variance"]),
        ({"metrics": make_metrics(recall=0.35)}, ["recall", "seed_variance"]),
        ({"metrics": make_metrics(coverage=0.4)}, ["recall", "seed_variance"]),
        ({"metrics": make_metrics(recall=0.6)}, ["seed_variance"]),
        ({"metrics": make_metrics(concentration=290)}, ["concentration"]),
        ({"train_copies": make_copy_statistics(flagged=40)}, ["memorisation"]),
        ({"train_copies": make_copy_statistics(flagged=16, near_exact=16)}, ["memorisation"]),
        ({"holdout_copies": make_copy_statistics(flagged=40)}, ["holdout_integrity"]),
        ({"modes": make_modes(dog=make_class_measurements(0.15))}, ["mode_coverage"]),
        ({"modes": make_modes(dog=make_class_measurements(0.5, recall=0.1))}, ["mode_coverage"]),
    ],
)
def test_one_bad_run_fails_its_criterion_and_is_named(overrides, criteria):
    card = judge(make_evidence(*make_five_runs(**overrides)))
    assert card.verdict == "fail"
    assert get_unmet_criteria(card) == dict.fromkeys(criteria, "fail")
    assert get_finding(card, criteria[0]).runs == ["seed3"]
    assert "seed3" in get_finding(card, criteria[0]).message


@pytest.mark.parametrize(
    ("precision", "outcome"),
    [(0.63, "pass"), (0.61, "inconclusive"), (0.57, "inconclusive"), (0.55, "fail")],
)
def test_value_between_the_pass_and_fail_thresholds_is_inconclusive(precision, outcome):
    card = judge(make_evidence(make_run(metrics=make_metrics(precision=precision))), "checkpoint")
    assert card.verdict == outcome
    assert bool(get_finding(card, "precision").needs) == (outcome == "inconclusive")


def test_failure_is_corrected_for_the_number_of_runs():
    assert get_unmet_criteria(
        judge(make_evidence(make_run(metrics=make_metrics(precision=0.56))), "checkpoint")
    ) == {"precision": "fail"}
    borderline_runs = [
        make_run(f"seed{seed}", metrics=make_metrics(precision=0.6)) for seed in range(1, 5)
    ]
    card = judge(
        make_evidence(make_run(metrics=make_metrics(precision=0.56)), *borderline_runs),
        "checkpoint",
    )
    assert get_unmet_criteria(card) == {"precision": "inconclusive"}


def test_message_does_not_request_more_than_the_maximum_sample_count():
    def judge_precision(precision):
        card = judge(
            make_evidence(make_run(metrics=make_metrics(precision=precision))), "checkpoint"
        )
        return get_finding(card, "precision")

    limit = judge_precision(0.56).reading.limit
    assert "It would take about" in judge_precision(limit - 0.01).message
    assert judge_precision(limit - 1e-5).message.endswith(
        "Not even 1,000,000 images would decide it."
    )


def test_single_run_is_inconclusive_under_release_and_reports_the_required_seeds():
    card = judge(make_evidence(make_run()))
    assert get_unmet_criteria(card) == {"seeds": "inconclusive", "seed_variance": "inconclusive"}
    assert "It would take 5 seeds" in get_finding(card, "seeds").message
    assert judge(card, "checkpoint").verdict == "pass"


def test_seeds_of_pregenerated_samples_are_reported_as_unverified():
    assert (
        "declared, not verified"
        in get_finding(judge(make_evidence(*make_five_runs(kind="samples"))), "seeds").message
    )


def test_run_with_correlated_weights_is_reported_as_unverified():
    correlated_run = make_run(
        "seed1", notes=[f"correlated with seed0 (1.00), {DECLARED_SEED_SUFFIX}"]
    )
    assert (
        "not verified, for seed1."
        in get_finding(judge(make_evidence(make_run(), correlated_run)), "seeds").message
    )


def test_non_finite_run_fails_finite_and_leaves_unmeasured_criteria_inconclusive():
    outcomes = get_unmet_criteria(judge(make_evidence(*make_five_runs(non_finite="its weights"))))
    assert outcomes.pop("finite") == "fail"
    assert outcomes == dict.fromkeys(
        set(POLICIES["release"].criteria) - {"seeds", "finite"}, "inconclusive"
    )


@pytest.mark.parametrize("missing", ["metrics", "modes", "train_copies", "holdout_copies"])
def test_missing_evidence_never_passes(missing):
    card = judge(make_evidence(*make_five_runs(**{missing: {} if missing == "metrics" else None})))
    assert card.verdict == "inconclusive"


def test_evidence_without_runs_is_inconclusive():
    assert judge(make_evidence(), "checkpoint").verdict == "inconclusive"


def test_audit_without_a_holdout_can_fail_but_cannot_pass():
    lenient_policy = write_policy('skip = ["holdout_integrity"]')
    assert (
        judge(make_evidence(*make_five_runs(), holdout=False), lenient_policy).verdict
        == "inconclusive"
    )
    assert (
        judge(
            make_evidence(*make_five_runs(train_copies=make_copy_statistics(99)), holdout=False)
        ).verdict
        == "fail"
    )


def test_distribution_shift_between_splits_is_inconclusive():
    card = judge(make_evidence(*make_five_runs(), agreement={"classifier": 0.4}))
    assert get_unmet_criteria(card) == dict.fromkeys(
        ["precision", "recall", "concentration"], "inconclusive"
    )


def test_one_near_exact_copy_is_reported_and_fails_only_privacy():
    one_copy = make_evidence(*make_five_runs(train_copies=make_copy_statistics(near_exact=1)))
    assert judge(one_copy).verdict == "pass"
    assert (
        "1 of 2,000 samples are near-exact" in get_finding(judge(one_copy), "memorisation").message
    )
    assert get_unmet_criteria(judge(one_copy, "privacy")) == {"memorisation": "fail"}


def test_two_near_exact_copies_are_inconclusive():
    two_copies = make_evidence(*make_five_runs(train_copies=make_copy_statistics(near_exact=2)))
    assert get_unmet_criteria(judge(two_copies)) == {"memorisation": "inconclusive"}


@pytest.mark.parametrize(
    ("flagged", "near_exact", "outcome"),
    [(4, 0, "pass"), (5, 1, "pass"), (9, 6, "inconclusive"), (40, 0, "fail"), (100, 100, "fail")],
)
def test_natural_duplicates_in_a_stored_baseline_do_not_raise_the_copy_limit(
    flagged, near_exact, outcome
):
    baseline = CopyBaseline(
        source="holdout", threshold=0.5, copies=make_copy_statistics(180, near_exact=176)
    )
    card = judge(
        make_evidence(
            *make_five_runs(train_copies=make_copy_statistics(flagged, near_exact)),
            train_copies=baseline,
        )
    )
    assert get_finding(card, "memorisation").outcome == outcome


@pytest.mark.parametrize("flagged", [0, 40])
def test_memorisation_is_inconclusive_if_the_false_positive_rate_is_too_high(flagged):
    baseline = CopyBaseline(
        source="holdout", threshold=0.5, copies=make_copy_statistics(48), duplicates=0
    )
    card = judge(
        make_evidence(
            *make_five_runs(train_copies=make_copy_statistics(flagged)), train_copies=baseline
        )
    )
    assert get_unmet_criteria(card) == {"memorisation": "inconclusive"}


def test_memorisation_is_inconclusive_with_too_few_samples():
    card = judge(
        make_evidence(make_run(train_copies=make_copy_statistics(0, searched=100))), "checkpoint"
    )
    assert get_unmet_criteria(card) == {"memorisation": "inconclusive"}
    assert [requirement.more for requirement in get_finding(card, "memorisation").needs] == [
        "samples"
    ]


def test_rare_class_is_inconclusive_and_reports_the_required_sample_count():
    shares = {"cat": make_estimate(0.998, 0), "dog": make_estimate(0.002, 0)}
    modes = make_modes(
        cat=make_class_measurements(1.0),
        dog=make_class_measurements(Estimate.from_standard_error(0, 0.0001, 0)),
    )
    card = judge(make_evidence(make_run(modes=modes), real_shares=shares), "checkpoint")
    finding = get_finding(card, "mode_coverage")
    assert (finding.outcome, finding.families) == ("inconclusive", ["dog"])
    assert finding.needs[0].more == "samples"
    assert 9_000 < finding.needs[0].about < 15_000  # where 0 is 3.1 deviations below the limit


@pytest.mark.parametrize(
    ("gain", "outcome"), [(0.03, "pass"), (0, "inconclusive"), (-0.04, "fail")]
)
def test_augmentation_policy_requires_an_accuracy_gain(gain, outcome):
    downstream_result = DownstreamResult(
        labels="asked", seeds=5, steps=9, baseline=0.8, gain=make_estimate(gain), family_gain={}
    )
    runs = [make_run(f"seed{seed}", downstream=downstream_result) for seed in range(5)]
    assert judge(make_evidence(*runs), "augmentation").verdict == outcome
    assert judge(make_evidence(*make_five_runs()), "augmentation").verdict == "inconclusive"


@pytest.mark.parametrize(("precision", "is_reported"), [(0.605, False), (0.595, True)])
def test_undecided_value_beyond_its_limit_is_reported_as_a_probable_failure(precision, is_reported):
    card = judge(make_evidence(make_run(metrics=make_metrics(precision=precision))), "checkpoint")
    assert ("probably as a failure" in get_finding(card, "precision").message) == is_reported


@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        ("[bounds.classifier]\nfid = { max = 3 }", "pass"),
        ("[bounds.classifier]\nfid = { max = 1 }", "fail"),
        ("[bounds.classifier]\ndensity = { min = 1.2 }", "fail"),
        ("[bounds.inception-tv]\nfid = { max = 3 }", "inconclusive"),
        ("[limits]\nseeds = 6", "inconclusive"),
        ('extends = "checkpoint"\nrequire = ["downstream"]', "inconclusive"),
    ],
)
def test_policy_file_extends_a_policy_and_can_bound_any_metric(text, verdict):
    assert judge(make_evidence(*make_five_runs()), write_policy(text)).verdict == verdict


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[limits]\nprecison = 0.7", "unknown key precison"),
        ("[limits]\nrecall = 50", "recall: Input should be less than or equal to 1"),
        ("[bounds.classifier]\nfdi = { max = 3 }", "unknown metric fdi"),
        ('extends = "strict"', "extends must be one of release"),
        ("extends = release", "cannot be read"),
        ("", "contains no keys"),
    ],
)
def test_invalid_policy_file_raises_an_error_that_names_the_problem(text, message):
    with pytest.raises(AuditError, match=f"policy.toml.*{message}"):
        judge(make_evidence(make_run()), write_policy(text))


def test_stored_card_is_judged_and_rendered_without_torch():
    card = judge(make_evidence(make_run()))
    Path("card.json").write_text(card.model_dump_json())
    script = """
import sys, ganaudit, ganaudit.report.terminal, ganaudit.report.track
from ganaudit.report.html import render_html
card = ganaudit.judge(ganaudit.load_card("card.json"), "checkpoint")
render_html(card)
print(card.verdict, "torch" in sys.modules)
"""
    assert load_card(".") == card
    assert subprocess.check_output([sys.executable, "-c", script]).split() == [b"pass", b"False"]


@pytest.mark.parametrize(("text", "message"), [('{"format": 2}', "Upgrade"), ("[", "not a card")])
def test_load_card_rejects_a_newer_format_or_invalid_json(text, message):
    Path("card.json").write_text(text)
    with pytest.raises(AuditError, match=message):
        load_card("card.json")


@given(st.integers(0, 60), st.integers(0, 60))
def test_more_copies_never_improve_the_verdict(first_count, second_count):
    card_with_fewer, card_with_more = (
        judge(make_evidence(make_run(train_copies=make_copy_statistics(count))), "checkpoint")
        for count in sorted([first_count, second_count])
    )
    order = ["fail", "inconclusive", "pass"]
    assert order.index(card_with_more.verdict) <= order.index(card_with_fewer.verdict)


def test_seeds_selected_from_more_are_inconclusive():
    card = judge(
        make_evidence(*make_five_runs()).model_copy(
            update={"recipe": TrainingRecipe(seeds_tried=20)}
        )
    )
    assert get_unmet_criteria(card) == {"seeds": "inconclusive"}
    assert get_finding(card, "seeds").needs[0].about == 20


@pytest.mark.parametrize(
    ("image_count", "expected_criteria"), [(2000, set()), (2001, {"holdout_integrity"})]
)
def test_run_trained_on_more_images_than_were_locked_cannot_pass(image_count, expected_criteria):
    card = judge(make_evidence(*make_five_runs(training_images=image_count)))
    assert get_unmet_criteria(card).keys() == expected_criteria
