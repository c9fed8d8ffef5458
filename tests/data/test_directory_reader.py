from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ganaudit import AuditError
from tests.samples import (
    SHARED_DATA,
    load_dataset,
    load_fashion_mnist,
    read_all_pixels,
    requires_shared_data,
    save_image,
    save_image_directory,
)

IMAGES, LABELS = load_fashion_mnist("train", slice(40))
RED = np.broadcast_to(np.uint8([200, 30, 30]), (8, 8, 3))


def test_uppercase_suffixes_and_nested_directories_are_read():
    for name in ["cat/a.JPEG", "cat/deep/er/b.PNG", "dog/c.Jpg"]:
        save_image(f"data/images/{name}", RED)
    assert sorted(load_dataset("data").labels) == ["cat", "cat", "dog"]


def test_hidden_and_system_files_are_ignored():
    clean = load_dataset(save_image_directory("data", IMAGES, LABELS))
    for name in ["__MACOSX/bag/a.png", "bag/._a.png", ".ipynb_checkpoints/a.png"]:
        save_image(f"data/{name}", RED)
    for name in [".DS_Store", "bag/Thumbs.db", "README.md"]:
        Path("data", name).write_text("-")
    with_ignored_files = load_dataset("data")
    assert with_ignored_files.digest == clean.digest
    assert list(with_ignored_files.labels) == list(clean.labels)


def test_symlink_cycle_adds_no_images():
    save_image_directory("data", IMAGES, LABELS)
    Path("data/bag/loop").symlink_to(Path("data").absolute())
    assert len(load_dataset("data")) == len(IMAGES)


def test_empty_directory_error_lists_supported_suffixes():
    Path("empty").mkdir()
    with pytest.raises(AuditError, match=r"empty contains no images.*\.png, \.jpg"):
        load_dataset("empty")


def test_image_outside_class_directories_is_rejected():
    save_image_directory("data", IMAGES, LABELS)
    save_image("data/stray.png", RED)
    with pytest.raises(AuditError, match=r"stray\.png is outside the class subdirectories"):
        load_dataset("data")


def test_unconverted_image_in_unsupported_format_is_rejected():
    (save_image_directory("data", IMAGES[:3]) / "0001.HEIC").write_bytes(b"converted")
    assert len(load_dataset("data")) == 3
    Path("data/0007.HEIC").write_bytes(b"not converted")
    with pytest.raises(AuditError, match=r"1 images are in an unsupported format \('0007"):
        load_dataset("data")


def test_truncated_image_is_rejected_during_indexing():
    truncated_path = save_image_directory("data", IMAGES) / "0031.png"
    truncated_path.write_bytes(truncated_path.read_bytes()[:200])
    with pytest.raises(AuditError, match=r"0031\.png cannot be decoded"):
        load_dataset("data")


def test_mixed_sizes_are_resized_to_most_common_size():
    large = Image.fromarray(IMAGES[0]).resize((60, 45))
    save_image_directory("data", IMAGES[1:4])
    save_image("data/large.png", large)
    dataset = load_dataset("data")
    row = [dataset.get_image_name(row) for row in range(4)].index("large.png")
    assert np.array_equal(
        read_all_pixels(dataset)[row, ..., 0], large.resize((28, 28), Image.BICUBIC)
    )


def test_dataset_prefix_is_random_subset_of_classes():
    images, labels = load_fashion_mnist("train", slice(300))
    assert len(set(load_dataset(save_image_directory("data", images, labels)).labels[:60])) == 10


@pytest.mark.parametrize(("mode", "name"), [("P", "a.png"), ("RGBA", "a.png"), ("CMYK", "a.tif")])
def test_color_modes_are_converted_to_rgb(mode, name):
    save_image(f"data/{name}", Image.fromarray(RED).convert(mode, palette=Image.Palette.ADAPTIVE))
    assert np.array_equal(read_all_pixels(load_dataset("data"))[0], RED)


def test_grayscale_is_expanded_to_three_channels():
    assert np.array_equal(
        read_all_pixels(load_dataset(save_image_directory("a", IMAGES[:1])))[0],
        np.dstack([IMAGES[0]] * 3),
    )


def test_transparent_pixels_are_composited_over_white():
    save_image("data/a.png", np.dstack([RED, np.zeros((8, 8), np.uint8)]))
    assert (read_all_pixels(load_dataset("data")) == 255).all()


def test_exif_rotation_is_applied():
    exif = Image.Exif()
    exif[0x0112] = 6  # rotate 90 degrees clockwise to display
    save_image("data/a.png", IMAGES[0, :20], exif=exif)
    assert np.array_equal(
        read_all_pixels(load_dataset("data"))[0, ..., 0], np.rot90(IMAGES[0, :20], -1)
    )


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_16_bit_values_are_scaled_not_clipped(suffix):
    save_image(f"data/a.{suffix}", IMAGES[0].astype(np.uint16) * 257)
    assert np.array_equal(read_all_pixels(load_dataset("data"))[0, ..., 0], IMAGES[0])


def test_12_bit_images_require_window():
    save_image("data/a.png", (IMAGES[0] / 255 * 4095).round().astype(np.uint16))
    with pytest.raises(AuditError, match="--window=0:4095"):
        load_dataset("data")
    assert np.array_equal(
        read_all_pixels(load_dataset("data", window=(0, 4095)))[0, ..., 0], IMAGES[0]
    )


@requires_shared_data
def test_photographs_are_upright_in_every_exif_orientation():
    dataset = load_dataset(SHARED_DATA / "exif-orientation")
    images = read_all_pixels(dataset.resize_dataset((40, 60))).astype(float)
    assert dataset.size == (1200, 1800)
    assert np.abs(images - images[0]).mean(axis=(1, 2, 3)).max() < 3
