import gzip
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from ganaudit import AuditError
from ganaudit.data.pixels import to_rgb
from ganaudit.data.readers import arrays as array_reader
from tests.data.containers import encode_idx, read_contents
from tests.samples import (
    load_dataset,
    load_fashion_mnist,
    read_all_pixels,
    save_image_directory,
    save_npz,
)

IMAGES, LABELS = load_fashion_mnist("train", slice(40))
CLASS_INDICES = np.unique_inverse(LABELS).inverse_indices.astype(np.uint8)
RGB = np.stack([IMAGES] * 3, axis=-1)


@pytest.mark.parametrize(
    "stored",
    [
        IMAGES,
        RGB,
        RGB.transpose(0, 3, 1, 2),
        IMAGES[:, None] / 255,
        (RGB / 127.5 - 1).astype(np.float32),
        (RGB / 255).astype(np.float16),
        RGB.astype(float),
        IMAGES.astype(int),
        IMAGES.reshape(40, 784),
        IMAGES[::-1],
    ],
)
def test_array_layouts_and_ranges_match_image_directory(stored):
    expected = read_all_pixels(load_dataset(save_image_directory("directory", IMAGES)))
    np.save("a.npy", stored)
    assert np.array_equal(read_all_pixels(load_dataset("a.npy")), expected)
    assert np.array_equal(read_all_pixels(load_dataset(save_npz("a.npz", stored))), expected)


def test_bright_signed_floats_are_not_detected_as_unit_range():
    bright = 130 + IMAGES // 3
    assert (
        load_dataset(save_npz("a.npz", bright / 127.5 - 1)).digest
        == load_dataset(save_npz("b.npz", bright)).digest
    )


@pytest.mark.parametrize("stored", [(IMAGES / 255 - 0.29) / 0.35, IMAGES / 2550, IMAGES * 16.0])
def test_ambiguous_float_range_error_names_window_flag(stored):
    with pytest.raises(AuditError, match="--window=LOW:HIGH"):
        load_dataset(save_npz("a.npz", stored))


@pytest.mark.parametrize(
    "labels",
    [CLASS_INDICES, CLASS_INDICES[:, None], CLASS_INDICES * 1.0, np.eye(10)[CLASS_INDICES]],
)
def test_label_encodings_give_same_classes(labels):
    expected = load_dataset(
        save_image_directory("directory", IMAGES, CLASS_INDICES.astype(str))
    ).labels
    assert list(load_dataset(save_npz("a.npz", IMAGES, labels)).labels) == list(expected)


@pytest.mark.parametrize(
    "arrays",
    [
        {
            "arr_0": RGB,
            "arr_1": CLASS_INDICES,
            "mu": np.zeros(8),
            "sigma": np.eye(8),
            "mu_s": np.zeros(4),
        },
        {"x": RGB.transpose(0, 3, 1, 2), "y": CLASS_INDICES},
        {"photos": IMAGES, "Labels": CLASS_INDICES},
    ],
)
def test_adm_and_biggan_arrays_are_detected_by_key(arrays):
    np.savez("a.npz", **arrays)
    assert read_contents(load_dataset("a.npz")) == read_contents(
        load_dataset(save_npz("b.npz", IMAGES, CLASS_INDICES))
    )


@pytest.mark.parametrize("stored", [RGB, np.asfortranarray(RGB)])
def test_large_npz_is_memory_mapped_and_checksummed(stored, monkeypatch):
    expected = read_contents(load_dataset(save_npz("a.npz", stored, LABELS)))
    monkeypatch.setattr(array_reader, "MMAP_THRESHOLD_BYTES", 0)
    dataset = load_dataset("a.npz")
    assert read_contents(dataset) == expected
    assert not dataset.source._images.flags.writeable
    corrupted = bytearray(Path("a.npz").read_bytes())
    corrupted[5000] ^= 1
    Path("b.npz").write_bytes(corrupted)
    with pytest.raises(AuditError, match="checksum"):
        load_dataset("b.npz")


@pytest.mark.parametrize(
    ("images", "labels"),
    [
        ("train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte"),
        ("images.idx.gz", "labels.idx"),
        ("digits.idx3-ubyte.gz", "digits.idx1-ubyte"),
        ("images_train.idx.gz", "labels_train.idx"),
    ],
)
def test_idx_labels_are_read_from_sibling_file(images, labels):
    Path(images).write_bytes(gzip.compress(encode_idx(IMAGES)))
    Path(labels).write_bytes(encode_idx(CLASS_INDICES))
    actual, expected = load_dataset(images), load_dataset(save_npz("a.npz", IMAGES, CLASS_INDICES))
    assert (actual.digest, list(actual.labels)) == (expected.digest, list(expected.labels))


@pytest.mark.parametrize("name", ["a.npz", "a.npy", "t10k-images.idx3-ubyte"])
def test_corrupt_array_file_error_names_file(name):
    Path(name).write_bytes(encode_idx(IMAGES)[:-5])
    with pytest.raises(AuditError, match=name):
        load_dataset(name)


def test_label_count_mismatch_is_rejected():
    with pytest.raises(AuditError, match=r"40 images, but labels has shape \(39,\)"):
        load_dataset(save_npz("a.npz", IMAGES, LABELS[1:]))


def test_modified_file_misses_index_cache():
    original_digest = load_dataset(save_npz("a.npz", IMAGES)).digest
    assert load_dataset(save_npz("a.npz", 255 - IMAGES)).digest != original_digest


@given(arrays(np.uint8, (2, 5, 6, 3)), st.sampled_from([(0, 1), (-1, 1), (0, 255), (100, 4095)]))
def test_to_rgb_round_trips_8_bit_values_in_any_range(images, value_range):
    black, white = value_range
    assert np.array_equal(to_rgb(black + images / 255 * (white - black), value_range), images)


def test_to_rgb_clips_out_of_range_values():
    overshooting = np.array([-3, -1.02, -1, 1, 1.02, 3])[:, None]
    assert to_rgb(overshooting, (-1, 1))[:, 0].tolist() == [0, 0, 0, 255, 255, 255]
