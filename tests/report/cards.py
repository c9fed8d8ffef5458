"""Factories of the cards that every renderer must handle."""

from ganaudit.schema.card import MetricBounds, Policy
from ganaudit.schema.evidence import BudgetExtension, DownstreamResult, TrainingRecipe
from ganaudit.verdict.criteria import CRITERIA
from ganaudit.verdict.judgement import judge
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
    make_trial,
)

FIRST_SCREEN_CRITERION_COUNT = 12  # the number of findings that the card's header is sized for
MARKUP_NAMES = [
    "<script>alert(1)</script>",
    '"><img src=x onerror=alert(1)>',
    "a|b",
    "[bold]x[/red]",
    "![x](picture.png)",
    "`a` *b* _c_ ~~d~~ &amp; \\",
    "=1+1",
    "1. one",
    "- one",
    "# one",
    ":smile:",
]


def make_passing_card():
    return judge(make_evidence(*make_five_runs()))


def make_dropped_class_card():
    return judge(
        make_evidence(*make_five_runs(modes=make_modes(dog=make_class_measurements(0.01))))
    )


def make_card_with_name(name):
    """Return a failing card on which `name` is a run, a class, the policy and all other text."""
    class_names = ("cat", name)
    run = make_run(
        name,
        modes=make_modes(class_names, **{name: make_class_measurements(0.0)}),
        notes=[name],
        grid=name,
    )
    text_fields = {"notes": [name], "candidate": name, "recipe": TrainingRecipe(objective=name)}
    text_fields["trial"] = make_trial(extensions=[BudgetExtension(trials=1, reason=name)])
    evidence = make_evidence(run, class_names=class_names).model_copy(update=text_fields)
    return judge(evidence, POLICIES["checkpoint"].model_copy(update={"name": name}))


def make_largest_card():
    """Return a card with 12 criteria, most failing, 20 runs, 3 evaluators and long names."""
    class_names = [f"class_{'long' * 15}_{index}" for index in range(30)]
    evaluators = ["classifier", "inception-tv", f"timm:{'wide' * 15}"]

    def make_evaluator_metrics(**overrides):
        return dict.fromkeys(evaluators, make_metrics(**overrides)["classifier"])

    gains = {name: make_estimate(-0.1) for name in class_names}
    shared_fields = {
        "modes": make_modes(
            class_names,
            **{
                class_names[7]: make_class_measurements(0.0),
                class_names[8]: make_class_measurements(None),
            },
        ),
        "train_copies": make_copy_statistics(300, 50),
        "holdout_copies": make_copy_statistics(300, 50),
        "without_copies": make_evaluator_metrics(fid=3.25),
        "downstream": DownstreamResult(
            labels="asked",
            seeds=5,
            steps=500,
            baseline=0.8,
            gain=make_estimate(-0.1),
            family_gain=gains,
        ),
    }
    failing_metrics = make_evaluator_metrics(
        precision=0.1, recall=0.1, concentration=10.0, fid=90.0
    )
    runs = [
        make_run(
            f"run_{'long' * 20}_{index}",
            metrics=make_evaluator_metrics() if index else failing_metrics,
            **shared_fields,
        )
        for index in range(19)
    ]
    other_criteria = [name for name in CRITERIA if name not in ("downstream", "bounds")]
    policy = Policy(
        name="strict.toml",
        criteria=[*other_criteria[: FIRST_SCREEN_CRITERION_COUNT - 2], "downstream", "bounds"],
        bounds={"classifier": {"fid": MetricBounds(max=10)}},
    )
    non_finite_run = make_run("broken", non_finite="weights")
    return judge(
        make_evidence(
            *runs, non_finite_run, class_names=class_names, metrics=make_evaluator_metrics()
        ),
        policy,
    )


CARD_FACTORIES = {
    "passing": make_passing_card,
    "dropped class": make_dropped_class_card,
    "largest": make_largest_card,
    "one run": lambda: judge(make_evidence(make_run())),
    "nothing finite": lambda: judge(make_evidence(make_run(non_finite="weights"))),
    "one finite run of two": lambda: judge(
        make_evidence(make_run(), make_run("nan", non_finite="samples"))
    ),
    "no holdout": lambda: judge(
        make_evidence(make_run(holdout_copies=None), holdout=False), "checkpoint"
    ),
}
