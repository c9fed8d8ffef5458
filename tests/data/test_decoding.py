"""Image decoding, compared with decoders that are independent of Pillow."""

import cv2
import numpy as np
import png
import pytest
import tifffile

from ganaudit import AuditError
from ganaudit.data.pixels import to_rgb
from ganaudit.data.readers import open_source
from tests.data.containers import write_container
from tests.samples import (
    SHARED_DATA,
    load_dataset,
    load_fashion_mnist,
    read_all_pixels,
    requires_shared_data,
)

IMAGES = load_fashion_mnist("train", slice(3))[0]
RGB = np.dstack(IMAGES)


def decode_with_pypng(path):
    """Return the image composited over white in [0, 255], and its maximum stored value."""
    width, height, rows, info = png.Reader(bytes=path.read_bytes()).read()
    values = np.array(list(map(list, rows))).reshape(height, width, -1)
    max_value = 2 ** info["bitdepth"] - 1
    if not info["greyscale"] and info["planes"] == 1:
        values = np.array([(*color, 255)[:4] for color in info["palette"]])[values[..., 0]] / 255
    elif info["alpha"]:
        values = values / max_value
    else:
        values = np.dstack(
            [values / max_value, (values != info.get("transparent", -1)).any(axis=-1)]
        )
    return 255 * (values[..., :-1] * values[..., -1:] + 1 - values[..., -1:]), max_value


@requires_shared_data
def test_png_suite_matches_pypng():
    source = open_source(SHARED_DATA / "pngsuite")
    assert len(source) > 150
    for row, image in enumerate(source.read_images(np.arange(len(source)))):
        expected, max_value = decode_with_pypng(source.path / source.get_image_name(row))
        tolerance = (
            1 if max_value > 255 else 0.501
        )  # 16-bit color is truncated to 8 bits, not rounded
        assert np.abs(to_rgb(image, (0, 65535)) - expected).max() <= tolerance, (
            source.get_image_name(row)
        )


@requires_shared_data
def test_exif_orientations_match_opencv():
    dataset = load_dataset(SHARED_DATA / "exif-orientation")
    assert len(dataset) == 4
    for row, image in enumerate(read_all_pixels(dataset)):
        expected = cv2.imread(dataset.source.path / dataset.get_image_name(row))[..., ::-1]
        assert np.array_equal(image, expected)


@pytest.mark.parametrize("file_options", ["png", {}, {"compression": "zlib"}, {"byteorder": ">"}])
def test_12_bit_color_is_decoded_with_window(file_options):
    values = (RGB / 255 * 4095).round().astype(np.uint16)
    directory = write_container("data", {"README": "-"})
    if file_options == "png":
        png.from_array(values.reshape(28, -1), "RGB;16").save(directory / "a.png")
    else:
        tifffile.imwrite(directory / "a.tif", values, photometric="rgb", **file_options)
    with pytest.raises(AuditError, match="--window=0:4095"):
        load_dataset(directory)
    assert np.array_equal(read_all_pixels(load_dataset(directory, window=(0, 4095)))[0], RGB)


@pytest.mark.parametrize("dtype", ["<i2", ">i2", "i4", "f4"])
def test_signed_and_float_tiffs_are_scaled_by_window(dtype):
    hounsfield_units = IMAGES[0].astype(int) * 4 - 1000
    tifffile.imwrite(
        write_container("data", {"README": "-"}) / "ct.tif", hounsfield_units.astype(dtype)
    )
    dataset = load_dataset("data", window=(-1000, 20), float_range=(-1000, 20))
    assert np.array_equal(read_all_pixels(dataset)[0, ..., 0], IMAGES[0])


def test_float64_tiff_error_lists_supported_depths():
    tifffile.imwrite(write_container("data", {"README": "-"}) / "a.tif", IMAGES[0] / 255)
    with pytest.raises(AuditError, match=r"a\.tif cannot be decoded.*32-bit floats"):
        load_dataset("data")
