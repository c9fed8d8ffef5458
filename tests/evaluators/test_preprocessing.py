import numpy as np
import pytest
import torch
from PIL import Image
from torch_fidelity.interpolate_compat_tensorflow import interpolate_bilinear_2d_like_tensorflow1x

from ganaudit.evaluators.preprocessing import resize_pillow_bicubic, resize_tensorflow1_bilinear

REQUIRES_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

pytestmark = [
    pytest.mark.parametrize("size", [(1, 1), (28, 28), (37, 500), (224, 299), (1024, 768)]),
    pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=REQUIRES_GPU)]),
]


def generate_noise(size):
    image = np.random.default_rng(0).integers(0, 256, (*size, 3), dtype=np.uint8)
    return image, torch.from_numpy(image).permute(2, 0, 1)[None].float()


def test_bicubic_matches_pillow_up_to_rounding(size, device):
    image, pixels = generate_noise(size)
    expected = Image.fromarray(image).resize((224, 224), Image.Resampling.BICUBIC)
    resized = resize_pillow_bicubic(pixels.to(device), (224, 224)).cpu()[0].permute(1, 2, 0).numpy()
    error = np.abs(resized - np.asarray(expected))
    assert error.max() <= 2
    assert error.mean() < 0.005


def test_bilinear_matches_torch_fidelity(size, device):
    _, pixels = generate_noise(size)
    expected = interpolate_bilinear_2d_like_tensorflow1x(pixels, (299, 299), align_corners=False)
    resized = resize_tensorflow1_bilinear(pixels.to(device), 299).cpu()
    np.testing.assert_allclose(resized, expected, rtol=0, atol=1e-4)
