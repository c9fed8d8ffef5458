"""The cached pass over an image stream, and the indexing that precedes it."""

import os
import threading
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ganaudit
from ganaudit.data import indexing
from ganaudit.data.dataset import ImageStream
from ganaudit.data.extraction import ShardExtractor, run_extractors
from ganaudit.data.indexing import index_dataset
from ganaudit.data.pixels import resize_images
from ganaudit.data.readers import directory, open_source
from ganaudit.data.source import ScalingOptions
from ganaudit.runtime import cpu
from ganaudit.runtime.progress import ProgressReporter
from tests.data.containers import encode_png, write_container, write_parquet
from tests.samples import (
    load_dataset,
    load_fashion_mnist,
    read_all_pixels,
    save_image_directory,
    save_npz,
)


@pytest.fixture
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("GANAUDIT_CACHE", str(tmp_path / "cache"))


def record_decoded_files(monkeypatch):
    """Return a list to which the name of each file is appended as it is decoded."""
    file_names = []
    decode_image = directory.decode_image

    def record_and_decode(content, file_name, *arguments):
        file_names.append(file_name)
        return decode_image(content, file_name, *arguments)

    monkeypatch.setattr(directory, "decode_image", record_and_decode)
    return file_names


class UniformImages(ImageStream):
    """A stream in which each image has a single grey level."""

    size = (4, 4)
    labels = None

    def __init__(self, levels):
        self.levels = np.array(levels, np.uint8)

    def __len__(self):
        return len(self.levels)

    def read_images(self, rows):
        return np.tile(self.levels[rows, None, None, None], (1, 4, 4, 3))

    def get_image_name(self, row):
        return str(row)


def run_extractor(stream, extractor):
    return run_extractors(stream, {"test": extractor}, ProgressReporter(), "Testing")["test"]


def extract_levels(stream, processed_levels, cache_key=None, interrupt_after=np.inf):
    """Return each image's first pixel value, appending computed ones to `processed_levels`."""

    def extract_first_pixels(images):
        if len(processed_levels) >= interrupt_after:
            raise KeyboardInterrupt
        processed_levels.extend(images[:, 0, 0, 0].tolist())
        return {"level": images[:, 0, 0, 0]}

    return run_extractor(stream, ShardExtractor(cache_key, extract_first_pixels))["level"].tolist()


@given(st.lists(st.tuples(st.integers(0, 255), st.integers(1, 300)), min_size=1, max_size=8))
def test_identical_images_are_processed_once_and_keep_their_rows(run_lengths):
    levels = [level for level, count in run_lengths for _ in range(count)]
    processed_levels = []
    assert extract_levels(UniformImages(levels), processed_levels) == levels
    assert sorted(processed_levels) == sorted(set(levels))


def test_interrupted_extraction_resumes_after_its_completed_shards(empty_cache):
    stream = UniformImages(range(256))
    with pytest.raises(KeyboardInterrupt):
        extract_levels(stream, [], "levels", interrupt_after=128)
    processed_levels = []
    assert extract_levels(stream, processed_levels, "levels") == list(range(256))
    assert processed_levels == list(range(128, 256))


def test_next_shard_is_decoded_during_extraction(empty_cache, monkeypatch):
    save_image_directory("images", load_fashion_mnist("train", slice(200))[0])
    load_dataset("images")
    dataset = load_dataset("images")
    decoded_files = record_decoded_files(monkeypatch)

    def wait_for_decoding(images):
        for _ in range(3000):
            if len(decoded_files) < 200:
                threading.Event().wait(0.01)
        return {"decoded_count": np.full(len(images), len(decoded_files))}

    assert (
        run_extractor(dataset, ShardExtractor(None, wait_for_decoding))["decoded_count"][0] == 200
    )


def test_unchanged_data_set_is_verified_and_reused_without_decoding(empty_cache, monkeypatch):
    save_image_directory("images", load_fashion_mnist("train", slice(150))[0])
    expected = extract_levels(load_dataset("images"), [], "levels")
    decoded_files = record_decoded_files(monkeypatch)
    assert extract_levels(load_dataset("images"), [], "levels") == expected
    assert not decoded_files


def save_archive(path, images):
    write_container(path, {f"{index}.png": encode_png(image) for index, image in enumerate(images)})


@pytest.mark.parametrize(
    ("path", "save_images"),
    [
        ("images", save_image_directory),
        ("images.npy", np.save),
        ("images.npz", save_npz),
        ("images.zip", save_archive),
        ("images.tar", save_archive),
        ("images.parquet", lambda path, images: write_parquet(path, images, [0] * len(images))),
    ],
)
def test_images_overwritten_after_indexing_are_detected(
    path, save_images, empty_cache, monkeypatch
):
    monkeypatch.setattr("ganaudit.data.readers.arrays.MMAP_THRESHOLD_BYTES", 0)
    monkeypatch.setattr("ganaudit.data.readers.parquet.PREFETCH_BYTES", 0)
    images, _ = load_fashion_mnist("train", slice(10))
    save_images(path, images)
    for file in Path().rglob("*.*"):
        os.utime(file, (0, 0))  # otherwise both writes could get the same modification time
    load_dataset(path)
    dataset = load_dataset(path).resize_dataset((40, 40))
    save_images(path, 255 - images)
    with pytest.raises(ganaudit.AuditError, match="modified while it was being read"):
        extract_levels(dataset, [], "levels")


def test_different_pillow_version_invalidates_the_index(empty_cache, monkeypatch):
    save_image_directory("images", load_fashion_mnist("train", slice(10))[0])
    load_dataset("images")
    decoded_files = record_decoded_files(monkeypatch)
    monkeypatch.setattr("PIL.__version__", "another")
    load_dataset("images")
    assert len(set(decoded_files)) == 10


def test_interrupted_indexing_resumes_after_its_completed_chunks(empty_cache, monkeypatch):
    save_image_directory("images", load_fashion_mnist("train", slice(100))[0])
    monkeypatch.setattr(indexing, "_CACHE_CHUNK_SIZE", 40)
    decode_image = directory.decode_image

    def decode_or_interrupt(content, file_name, *arguments):
        if file_name.endswith("0090.png"):
            raise KeyboardInterrupt
        return decode_image(content, file_name, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(directory, "decode_image", decode_or_interrupt)
        load_dataset("images")
    decoded_files = record_decoded_files(monkeypatch)
    resumed = load_dataset("images")
    assert len(set(decoded_files)) == 20
    monkeypatch.setenv("GANAUDIT_CACHE", "other")
    assert np.array_equal(read_all_pixels(resumed), read_all_pixels(load_dataset("images")))


def test_requested_thumbnail_sizes_are_read_without_decoding(empty_cache, monkeypatch):
    images, _ = load_fashion_mnist("train", slice(20))
    save_image_directory("images", resize_images(images, (90, 70)))
    source = open_source("images")
    dataset = index_dataset(
        source, ScalingOptions(), ProgressReporter(), get_thumbnail_sizes=lambda size: [(28, 28)]
    )
    expected = resize_images(read_all_pixels(dataset), (28, 28))
    decoded_files = record_decoded_files(monkeypatch)
    assert np.array_equal(next(dataset.iter_shards()).load_images((28, 28)), expected)
    assert not decoded_files

    resized = dataset.resize_dataset((40, 40))
    expected = resize_images(read_all_pixels(resized), (28, 28))
    assert np.array_equal(next(resized.iter_shards()).load_images((28, 28)), expected)


@pytest.mark.parametrize(("requested", "expected"), [("", 6), ("2", 2), ("64", 6), ("4,2", 6)])
def test_thread_count_never_exceeds_the_available_cores(monkeypatch, requested, expected):
    monkeypatch.setattr(cpu, "_get_available_cpu_count", lambda: 6)
    monkeypatch.setenv("OMP_NUM_THREADS", requested)
    assert cpu.get_cpu_count() == expected
