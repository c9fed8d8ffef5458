import numpy as np

from ganaudit.copy_detection.index import CopyMatches, CopyThreshold


def make_matches(scores, duplicates=0):
    rows = np.arange(len(scores))
    return CopyMatches(rows, np.array(scores), np.full(len(scores), 0.1), rows < duplicates)


def test_natural_duplicates_are_excluded_from_threshold_and_false_positives():
    scores = np.linspace(0.5, 1, 2000)
    clean = CopyThreshold.from_unseen_matches(make_matches(scores), None, "holdout").baseline
    mixed = CopyThreshold.from_unseen_matches(
        make_matches([0] * 30 + [*scores], 30), None, "holdout"
    ).baseline
    assert mixed.threshold == clean.threshold == scores[3]
    assert (mixed.copies, mixed.duplicates, clean.duplicates) == (clean.copies, 30, 0)
    assert clean.copies.flagged == 4


def test_all_duplicate_real_images_give_false_positive_rate_of_one():
    baseline = CopyThreshold.from_unseen_matches(make_matches([0] * 30, 30), None, "train").baseline
    assert (baseline.copies.flagged, baseline.copies.searched) == (30, 30)


def test_each_group_counts_once_towards_threshold():
    scores = np.linspace(0.5, 1, 200)
    baseline = CopyThreshold.from_unseen_matches(
        make_matches(scores.repeat(10)), np.arange(2000) // 10, "train"
    ).baseline
    assert (baseline.threshold, baseline.clumping) == (scores[3], 10)
