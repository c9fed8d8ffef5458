import numpy as np
from scipy.ndimage import gaussian_filter

from ganaudit.data.pixels import resize_images
from ganaudit.data.transforms import apply_heavy_blur
from tests.samples import load_fashion_mnist


def test_heavy_blur_matches_scipy_gaussian_filter():
    images = resize_images(
        load_fashion_mnist("train", slice(2))[0][..., None].repeat(3, -1), (120, 170)
    )
    expected = gaussian_filter(images.astype(float), (0, 6, 6, 0))
    assert np.abs(apply_heavy_blur(images, np.random.default_rng(0)) - expected).max() < 0.55
