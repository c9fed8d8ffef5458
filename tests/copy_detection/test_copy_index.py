from dataclasses import astuple, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

from ganaudit import AuditError
from ganaudit.copy_detection import retrieval
from ganaudit.copy_detection.index import CopyIndex
from ganaudit.copy_detection.retrieval import CellIndex
from ganaudit.copy_detection.search import CopySearcher
from ganaudit.data.indexing import index_dataset
from ganaudit.data.pixels import resize_images
from ganaudit.data.readers.arrays import ArraySource
from ganaudit.data.source import ScalingOptions
from ganaudit.data.transforms import COPY_TRANSFORMS, compress_jpeg, generate_uniform_noise
from ganaudit.runtime.progress import ProgressReporter

FIXTURES = Path(__file__).parents[2] / "fixtures"


def make_thumbnails(images):
    return resize_images(images, (28, 28))


def load_fixture_images(name):
    return np.load(FIXTURES / name)["images"][:2000, ..., None].repeat(3, -1)


def add_noise(images, sigma, rng):
    return (images + rng.normal(0, sigma, images.shape)).round().clip(0, 255).astype(np.uint8)


def generate_scenes(count, side, rng):
    """Return color images with structure at a coarse and a fine scale."""

    def generate_layer(cells):
        small = Image.fromarray(rng.integers(0, 256, (cells, cells, 3), np.uint8))
        return np.asarray(small.resize((side, side), Image.Resampling.BICUBIC))

    return np.array(
        [0.7 * generate_layer(4) + 0.3 * generate_layer(12) for _ in range(count)], np.uint8
    )


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="module")
def train():
    return load_fixture_images("train.npz")


@pytest.fixture(scope="module")
def unseen():
    return load_fixture_images("holdout.npz")


@pytest.fixture(scope="module")
def index(train):
    return CopyIndex(train)


@pytest.fixture(scope="module")
def threshold(index, unseen):
    return np.quantile(index.find_matches(unseen).score, 0.002)


@pytest.mark.parametrize("name", COPY_TRANSFORMS)
def test_transformed_copies_are_flagged_and_matched_to_their_originals(
    name, index, train, threshold, rng
):
    matches = index.find_matches(COPY_TRANSFORMS[name](train[:128], rng))
    assert np.mean((matches.score <= threshold) & (matches.original == np.arange(128))) >= 0.85


def test_transformed_color_copies_are_flagged(rng):
    train, unseen = generate_scenes(200, 96, rng), generate_scenes(200, 96, rng)
    index = CopyIndex(make_thumbnails(train))
    lowest = index.find_matches(make_thumbnails(unseen)).score.min()
    for name, transform in COPY_TRANSFORMS.items():
        flagged = index.find_matches(make_thumbnails(transform(train[:32], rng))).score < lowest
        assert flagged.mean() >= 0.85, name


@pytest.mark.parametrize("name", ["blurred", "noised", "jpeg"])
def test_degraded_unseen_images_are_not_flagged(name, index, unseen, threshold, rng):
    matches = index.find_matches(COPY_TRANSFORMS[name](unseen[:600], rng))
    assert np.sum(matches.score <= threshold) <= 5  # 0.2% exceeds this once in 700 trials
    assert not matches.near_exact.any()


def test_averaged_images_are_not_flagged(index, unseen, threshold):
    flat = torch.tensor(unseen[..., 0]).flatten(1).float()
    neighbors = torch.cdist(flat[:600], flat).topk(8, largest=False).indices.numpy()
    prototypes = unseen[neighbors].mean(1).round().astype(np.uint8)
    assert np.sum(index.find_matches(prototypes).score <= threshold) <= 5


def test_near_exact_allows_rounding_and_flip_but_no_other_transform(index, train, rng):
    originals = train[:32]
    assert index.find_matches(add_noise(originals, 0.5, rng)[:, :, ::-1]).near_exact.all()
    for name in ("shifted", "noised", "blurred"):
        assert not index.find_matches(COPY_TRANSFORMS[name](originals, rng)).near_exact.any()


def test_large_image_saved_as_high_quality_jpeg_is_near_exact(rng):
    train = generate_scenes(20, 256, rng)
    saved = np.array([compress_jpeg(image, rng, quality=90) for image in train])
    assert CopyIndex(make_thumbnails(train)).find_matches(make_thumbnails(saved)).near_exact.all()


@pytest.mark.parametrize("sigma", [0, 2])
def test_duplicates_in_training_set_do_not_hide_a_copy(sigma, train, threshold, rng):
    index = CopyIndex(
        np.concatenate([train[:500], add_noise(train[:32].repeat(12, 0), sigma, rng)])
    )
    assert (
        np.mean(index.find_matches(COPY_TRANSFORMS["jpeg"](train[:32], rng)).score <= threshold)
        >= 0.9
    )


def test_identical_and_mirrored_training_images_share_one_entry(train):
    index = CopyIndex(np.concatenate([train[:10], train[:10], train[:10, :, ::-1]]))
    assert index.find_matches(train[:10, :, ::-1]).original.tolist() == list(range(10))


def test_frames_of_one_group_do_not_hide_a_copy(train, threshold, rng):
    frames = COPY_TRANSFORMS["brightened"](train[:32].repeat(20, 0), rng)
    images = np.concatenate([frames, train[32:500]])
    groups = np.concatenate([np.arange(32).repeat(20), np.arange(32, 500)])
    matches = CopyIndex(images, groups).find_matches(COPY_TRANSFORMS["jpeg"](frames[::20], rng))
    assert (
        np.mean((matches.score <= threshold) & (groups[matches.original] == np.arange(32))) >= 0.9
    )


def test_leave_one_out_scores_image_as_if_unseen(index, train):
    leave_one_out_matches = index.find_leave_one_out_matches(np.arange(64))
    unseen_matches = CopyIndex(train[64:]).find_matches(train[:64])
    assert not leave_one_out_matches.near_exact.any()
    assert np.median(np.abs(leave_one_out_matches.score - unseen_matches.score)) < 0.01


def test_leave_one_out_excludes_entire_group(train):
    groups = 7 * (np.arange(60) // 20) - 7
    matches = CopyIndex(train[:60], groups).find_leave_one_out_matches(np.arange(60))
    assert (groups[matches.original] != groups).all()


def test_leave_one_out_excludes_duplicates_and_mirror_images(train):
    images = np.concatenate([train[:50], train[:50], train[:50, :, ::-1]])
    assert not CopyIndex(images).find_leave_one_out_matches(np.arange(150)).is_duplicate.any()


def test_leave_one_out_rejects_a_single_group(train):
    with pytest.raises(AuditError, match="one group"):
        CopyIndex(train[:5], np.zeros(5, int)).find_leave_one_out_matches(np.arange(1))


@pytest.mark.parametrize("sigma", [0, 0.3, 1, 3])
def test_blank_images_are_not_copies_of_other_blank_images(sigma, train, threshold, rng):
    flat = np.broadcast_to(np.array([0, 128, 255]).repeat(8)[:, None, None, None], (24, 28, 28, 3))
    index = CopyIndex(np.concatenate([train[:200], add_noise(flat[::8], sigma, rng)]))
    matches = index.find_matches(add_noise(flat, sigma, rng))
    assert (matches.score > threshold).all()
    assert not matches.near_exact.any()


def test_batching_does_not_change_matches(index, unseen):
    unbatched = index.find_matches(unseen[:50])
    parts = [astuple(index.find_matches(part)) for part in np.split(unseen[:50], [0, 1, 40])]
    for field, batch_values in zip(astuple(unbatched), zip(*parts, strict=True), strict=True):
        np.testing.assert_array_equal(field, np.concatenate(batch_values))


def assert_matches_equal(actual_matches, expected_matches):
    for field, expected in zip(astuple(actual_matches), astuple(expected_matches), strict=True):
        np.testing.assert_array_equal(field, expected)


def test_cell_pruning_does_not_change_matches(index, train, unseen, rng, monkeypatch):
    copies = [transform(train[:8], rng) for transform in COPY_TRANSFORMS.values()]
    queries = np.concatenate([unseen[:56], *copies, generate_uniform_noise(train[:8], rng)])
    monkeypatch.setattr(retrieval, "MIN_ENTRIES_FOR_CELLS", 0)
    assert_matches_equal(CopyIndex(train).find_matches(queries), index.find_matches(queries))


def test_cell_pruning_does_not_change_matches_with_one_dominant_group(train, monkeypatch):
    groups = np.where(np.arange(len(train)) % 50, -1, np.arange(len(train)))
    exhaustive_index = CopyIndex(train, groups)
    monkeypatch.setattr(retrieval, "MIN_ENTRIES_FOR_CELLS", 0)
    cell_index = CopyIndex(train, groups)
    assert_matches_equal(
        cell_index.find_leave_one_out_matches(np.arange(64)),
        exhaustive_index.find_leave_one_out_matches(np.arange(64)),
    )
    assert_matches_equal(
        cell_index.find_matches(train[:64]), exhaustive_index.find_matches(train[:64])
    )


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.integers(1, 1500), st.floats(0.2, 1), st.floats(-1, 1), st.integers(0, 99))
def test_max_similarity_is_cell_maximum_clamped_to_lower_bound(count, decay, lower_bound, seed):
    generator = torch.Generator().manual_seed(seed)
    descriptors = torch.randn(count + 24, 40, generator=generator) * decay ** torch.arange(40)
    descriptors /= descriptors.norm(dim=1, keepdim=True).clamp(
        min=1
    )  # low contrast gives a norm below 1
    queries, cells = descriptors[:24].view(4, 2, 3, 40), CellIndex(descriptors[24:])
    assert cells.entries[~cells.is_padding].sort().values.tolist() == list(range(count))
    best = (queries @ descriptors[24:].T)[..., cells.entries].amax((1, 2, 4))
    torch.testing.assert_close(
        cells.compute_max_similarities(queries, torch.full((4,), lower_bound)),
        best.clamp(min=lower_bound),
    )


def limit_query_count(max_query_count, monkeypatch):
    retrieve_candidates = retrieval.CandidateRetriever.retrieve_candidates

    def retrieve_or_fail(self, queries, exclusions):
        if len(queries) > max_query_count:
            raise torch.OutOfMemoryError
        return retrieve_candidates(self, queries, exclusions)

    monkeypatch.setattr(retrieval.CandidateRetriever, "retrieve_candidates", retrieve_or_fail)


def test_search_reduces_batch_size_after_out_of_memory(train, unseen, monkeypatch):
    index, steps = CopyIndex(train[:200]), []
    expected = index.find_matches(unseen[:50])
    limit_query_count(10, monkeypatch)
    matches = index.find_matches(unseen[:50], steps.append)
    assert steps == [8] * 6 + [2]
    np.testing.assert_array_equal(matches.original, expected.original)
    np.testing.assert_allclose(matches.score, expected.score, atol=1e-3)


def test_out_of_memory_for_one_query_suggests_another_device(train, monkeypatch):
    limit_query_count(0, monkeypatch)
    with pytest.raises(AuditError, match="--device"):
        CopyIndex(train[:20]).find_matches(train[:5])


def test_index_data_is_cached_independently_of_groups(train, unseen, tmp_path, monkeypatch):
    class TitleRecorder(ProgressReporter):
        def track_task(self, title, total):
            titles.append(title)
            return super().track_task(title, total)

    def make_dataset(images):
        return index_dataset(
            ArraySource(Path("memory"), images, {}), ScalingOptions(), ProgressReporter()
        )

    monkeypatch.setenv("GANAUDIT_CACHE", str(tmp_path))
    titles, data, queries = [], make_dataset(train[:100]), make_dataset(unseen[:20])
    train_images, query_images = (
        data.read_images(np.arange(100)),
        queries.read_images(np.arange(20)),
    )
    for groups in (None, np.arange(100) // 2, np.arange(100) // 25):
        searcher = CopySearcher(
            [replace(data, groups=groups)], torch.device("cpu"), TitleRecorder()
        )
        assert_matches_equal(
            searcher.find_matches(queries, ""),
            CopyIndex(train_images, groups).find_matches(query_images),
        )
    assert titles.count("Merging duplicates") == 1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_gpu_scores_match_cpu_scores(index, train, unseen):
    matches = CopyIndex(train, device=torch.device("cuda")).find_matches(unseen[:200])
    assert np.mean(np.abs(matches.score - index.find_matches(unseen[:200]).score) < 1e-3) >= 0.95


any_images = arrays(
    np.uint8, st.tuples(st.integers(1, 6), st.integers(1, 40), st.integers(1, 40), st.just(3))
)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(1, 12), st.integers(1, 200), st.just(0) | st.integers(1, 50))
def test_thumbnails_match_pillow_in_any_batch(count, side, extra_height):
    images = np.random.default_rng(0).integers(
        0, 256, (count, side + extra_height, side, 3), np.uint8
    )
    expected = [
        Image.fromarray(image).resize((28, 28), Image.Resampling.BICUBIC) for image in images
    ]
    np.testing.assert_array_equal(make_thumbnails(images), expected)


@settings(derandomize=True, deadline=None, max_examples=30)
@given(any_images)
def test_every_exact_copy_with_contrast_is_near_exact(images):
    small = make_thumbnails(images)
    assert small.shape == (len(images), 28, 28, 3)
    matches = CopyIndex(small).find_matches(small)
    has_contrast = (small != small[:, :1, :1]).any((1, 2, 3))
    assert (matches.near_exact == has_contrast).all()
    assert (matches.score[has_contrast] == 0).all()


@settings(derandomize=True, deadline=None, max_examples=30)
@given(any_images, any_images)
def test_arbitrary_images_give_finite_matches(train, queries):
    matches = CopyIndex(make_thumbnails(train)).find_matches(make_thumbnails(queries))
    assert np.isfinite(matches.score).all()
    assert ((matches.distance >= 0) & (matches.distance <= 1)).all()
    assert ((matches.original >= 0) & (matches.original < len(train))).all()
