"""Conditional generators and labelled samples must show the class that was requested."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import confusion_matrix

import ganaudit
from ganaudit.measurement.metric_calculator import ReferenceData
from ganaudit.metrics.image_features import ImageFeatures
from ganaudit.verdict.policies import POLICIES
from tests.evidence import make_evidence, make_run
from tests.samples import FIXTURES, load_fashion_mnist, save_image_directory, save_npz

TRAINING_ORDER = "t-shirt,trouser,pullover,dress,coat,sandal,shirt,sneaker,bag,ankle-boot"
CONDITIONAL_GENERATOR = """
import torch
from model import Generator

class Conditional(Generator):
    z_dim = 38

    def forward(self, z, labels):
        return super().forward(torch.cat([torch.eye(10)[labels], z], dim=1))
"""
IMAGES, LABELS = load_fashion_mnist("train", slice(1000, 1600))
CLASS_NAMES, CLASS_INDICES = np.unique_inverse(LABELS)


def get_finding(card):
    [finding] = (finding for finding in card.findings if finding.criterion == "class_fidelity")
    return finding


def test_every_policy_has_the_criterion():
    assert all("class_fidelity" in policy.criteria for policy in POLICIES.values())


def test_conditional_generator_passes_only_with_its_classes_in_the_right_order(
    run_cli, fixture_lock
):
    shutil.copy(FIXTURES / "model.py", ".")
    Path("conditional.py").write_text(CONDITIONAL_GENERATOR)
    arguments = ["evaluate", FIXTURES / "good/seed0.safetensors", "--lock", fixture_lock]
    arguments += ["--generator", "conditional.py:Conditional", "--policy", "checkpoint"]
    assert run_cli(*arguments, "--class-order", TRAINING_ORDER)[0] == 0

    exit_code, output, _ = run_cli(*arguments)  # the default class order is sorted
    findings = ganaudit.load_card("ganaudit-card").findings
    failed = [finding.criterion for finding in findings if finding.outcome == "fail"]
    assert (exit_code, failed) == (1, ["class_fidelity"])
    for text in (output, Path("ganaudit-card/card.md").read_text(encoding="utf-8")):
        assert "% show " in " ".join(text.split())
        assert re.search(r"Class accuracy\W+\d+\.\d+% .*%", text)


def swap_labels(labels, first, second):
    return np.select([labels == first, labels == second], [second, first], labels)


@pytest.mark.parametrize(
    ("labels", "outcome"),
    [
        (LABELS, "pass"),
        (np.strings.upper(LABELS), "pass"),
        (CLASS_INDICES, "pass"),
        (np.full(len(LABELS), "generated"), "pass"),
        (np.roll(CLASS_NAMES, 1)[CLASS_INDICES], "fail"),
        ((CLASS_INDICES + 1) % 10, "fail"),
        (LABELS[::-1], "fail"),
        (np.full(len(LABELS), "bag"), "fail"),
        (np.strings.add("my ", LABELS), "inconclusive"),
        (CLASS_INDICES + 10, "inconclusive"),
    ],
)
def test_labelled_samples_are_judged_by_their_labels(fixture_lock, labels, outcome):
    card = ganaudit.evaluate(save_npz("runs/a.npz", IMAGES, labels), lock=fixture_lock, samples=600)
    assert get_finding(card).outcome == outcome


def test_class_order_maps_the_indices_of_labelled_samples(fixture_lock):
    indices = [TRAINING_ORDER.split(",").index(label) for label in LABELS]
    samples = save_npz("runs/a.npz", IMAGES, indices)
    options = {"lock": fixture_lock, "samples": 600}
    assert get_finding(ganaudit.evaluate(samples, **options)).outcome == "fail"
    card = ganaudit.evaluate(samples, class_order=TRAINING_ORDER, **options)
    assert get_finding(card).outcome == "pass"


def test_two_swapped_classes_fail_and_are_named(fixture_lock):
    save_image_directory("runs/seed0", IMAGES, swap_labels(LABELS, "bag", "trouser"))
    finding = get_finding(ganaudit.evaluate("runs", lock=fixture_lock, samples=600))
    assert (finding.outcome, set(finding.families)) == ("fail", {"bag", "trouser"})
    assert "show bag" in finding.message and "show trouser" in finding.message


@pytest.mark.parametrize(
    ("pattern", "outcomes"),
    [
        ("{number:02}", ["pass", "fail"]),
        ("class_{number}", ["pass", "fail"]),
        ("{number}_{name}", ["pass", "fail"]),
        ("{name}s", ["inconclusive", "inconclusive"]),
        ("part{number}", ["pass", "pass"]),
    ],
)
def test_subdirectories_are_classes_unless_they_are_shards(fixture_lock, pattern, outcomes):
    for shift, outcome in enumerate(outcomes):
        indices = (CLASS_INDICES + shift) % 10
        names = [pattern.format(number=number, name=CLASS_NAMES[number]) for number in indices]
        save_image_directory(f"runs{shift}/seed0", IMAGES, names)
        card = ganaudit.evaluate(f"runs{shift}", lock=fixture_lock, samples=600)
        assert get_finding(card).outcome == outcome


def test_conditioning_none_ignores_numbered_subdirectories_but_not_class_names(fixture_lock):
    options = {"lock": fixture_lock, "samples": 600, "conditioning": "none"}
    save_image_directory(
        "numbered/seed0", IMAGES, [str(index % 10) for index in range(len(IMAGES))]
    )
    save_image_directory("named/seed0", IMAGES, LABELS[::-1])
    outcomes = [
        get_finding(ganaudit.evaluate(name, **options)).outcome for name in ("numbered", "named")
    ]
    assert outcomes == ["pass", "fail"]


def make_image_features(labels, predictions, class_count):
    probabilities = np.eye(class_count)[predictions] + 0.01
    return ImageFeatures(
        features={}, logits={}, class_probabilities=probabilities, labels=np.asarray(labels)
    )


def compute_class_statistics(real, samples, class_names):
    counts = np.bincount(real.labels, minlength=len(class_names))
    reference = ReferenceData(real, real, class_names, counts, len(real))
    return [
        reference.compute_class_statistics(features, [{}] * len(class_names))
        for features in (real, samples)
    ]


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=8, max_size=200))
def test_accuracies_and_confusions_match_scikit_learn(pairs):
    labels, predictions = map(list, zip(*pairs, strict=True))
    real = make_image_features([0, 1, 2, 3] * 5, [0, 1, 2, 3] * 5, 4)
    _, modes = compute_class_statistics(
        real, make_image_features(labels, predictions, 4), [*"abcd"]
    )
    matrix = confusion_matrix(labels, predictions, labels=range(4), normalize="true")
    for index, measurements in enumerate(modes.families.values()):
        fidelity = measurements.fidelity
        assert bool(fidelity) == (index in labels)
        if fidelity:
            assert fidelity.accuracy.value == pytest.approx(matrix[index, index])
            assert fidelity.confused_share == pytest.approx(np.delete(matrix[index], index).max())


def judge_simulated_run(real_shares, real_accuracies, requested_shares, match_rate):
    """Return the outcome for a simulated generator of two classes.

    A sample is of the requested class with probability `match_rate`, and is otherwise drawn from
    the real distribution.
    """
    rng = np.random.default_rng(0)

    def predict_classes(classes):
        return np.where(
            rng.random(len(classes)) < np.take(real_accuracies, classes), classes, 1 - classes
        )

    real_classes, requested, unconditional = (
        rng.choice(2, 4000, p=shares) for shares in (real_shares, requested_shares, real_shares)
    )
    generated = np.where(rng.random(4000) < match_rate, requested, unconditional)
    real_modes, modes = compute_class_statistics(
        make_image_features(real_classes, predict_classes(real_classes), 2),
        make_image_features(requested, predict_classes(generated), 2),
        ["cat", "dog"],
    )
    return get_finding(
        ganaudit.judge(make_evidence(make_run(modes=modes), modes=real_modes))
    ).outcome


@pytest.mark.parametrize(
    ("real_shares", "real_accuracies", "requested_shares"),
    [
        ([0.5, 0.5], [0.65, 0.65], [0.5, 0.5]),  # a weak classifier
        ([0.9, 0.1], [0.99, 0.6], [0.9, 0.1]),  # a majority class
        ([0.9, 0.1], [0.99, 0.4], [0.5, 0.5]),  # balanced samples of imbalanced data
    ],
)
def test_generator_fails_if_it_ignores_the_label_and_passes_if_it_follows_it(
    real_shares, real_accuracies, requested_shares
):
    outcomes = [
        judge_simulated_run(real_shares, real_accuracies, requested_shares, match_rate)
        for match_rate in (0, 1)
    ]
    assert outcomes == ["fail", "pass"]


def test_classes_that_the_classifier_cannot_distinguish_never_pass():
    assert judge_simulated_run([0.5, 0.5], [1, 0], [0.5, 0.5], match_rate=1) == "inconclusive"
