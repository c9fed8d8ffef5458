import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ganaudit.project.stratified_split import (
    assign_stratified_splits,
    find_first_occurrences,
    merge_groups,
)


@given(st.lists(st.integers(1, 300), min_size=1, max_size=8), st.integers(0, 99))
def test_ungrouped_images_fill_each_split_exactly_and_preserve_class_shares(class_sizes, seed):
    labels = np.repeat(np.arange(len(class_sizes) + 1), [*class_sizes, 100])
    sizes = [len(labels) // 5, len(labels) // 10]
    assignments = assign_stratified_splits(np.arange(len(labels)), labels, sizes, seed)
    assert np.bincount(assignments)[1:].tolist() == sizes
    assert set(labels[assignments == 0]) == set(labels)
    for split, fraction in [(1, 0.2), (2, 0.1)]:
        class_counts = np.bincount(labels[assignments == split], minlength=len(class_sizes) + 1)
        assert np.abs(class_counts - fraction * np.bincount(labels)).max() <= 3


@given(st.integers(15, 200), st.integers(0, 99))
def test_group_is_never_divided_and_never_fills_a_split_alone(count, seed):
    rng = np.random.default_rng(seed)
    groups = find_first_occurrences(rng.integers(count, size=400))
    assignments = assign_stratified_splits(groups, rng.integers(3, size=400), [80, 40], seed)
    assert (assignments == assignments[groups]).all()
    assert all(len(set(groups[assignments == split])) > 1 for split in range(3))


def test_merge_groups_is_transitive():
    groups = merge_groups(
        find_first_occurrences(np.array(list("abacde"))), np.array([3, 4]), np.array([2, 3])
    )
    assert groups.tolist() == [0, 1, 0, 0, 0, 5]


def test_oversized_group_stays_in_training_split():
    groups = np.concatenate([np.zeros(100, int), np.arange(100, 300)])
    for seed in range(20):
        assert not assign_stratified_splits(groups, np.zeros(300), [60, 30], seed)[:100].any()


def test_pair_is_no_more_likely_to_be_held_out_than_single_image():
    groups = np.concatenate([np.arange(2000) // 2 * 2, np.arange(2000, 4000)])
    is_held_out = assign_stratified_splits(groups, np.zeros(4000), [1000], 0) == 1
    assert abs(is_held_out[:2000].mean() - 0.25) < 0.04
