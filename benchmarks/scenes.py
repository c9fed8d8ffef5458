"""Benchmark images that need no download, cropped from scikit-image's photographs."""

from functools import cache
from pathlib import Path

import numpy as np
from joblib import Parallel, delayed
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image
from skimage import data

CLASS_NAMES = ("astronaut", "chelsea", "coffee", "immunohistochemistry", "rocket")


@cache
def _load_photograph(class_name):
    return Image.fromarray(getattr(data, class_name)()).convert("RGB")


def generate_scene(seed, index, side):
    """Return a class name and a crop with random rotation, zoom, tint and noise.

    The transformations ensure that no two scenes are near-duplicates.
    """
    rng, class_name = np.random.default_rng([seed, index]), CLASS_NAMES[index % len(CLASS_NAMES)]
    photograph = _load_photograph(class_name)
    radius, angle = rng.uniform(0.08, 0.3) * min(photograph.size), rng.uniform(0, 2 * np.pi)
    x, y = (rng.uniform(radius, length - radius) for length in photograph.size)
    corner_angles = angle - np.pi / 2 * np.arange(4)
    corners = np.stack(
        [x + radius * np.cos(corner_angles), y + radius * np.sin(corner_angles)], 1
    ).ravel()
    view = photograph.transform((side, side), Image.Transform.QUAD, corners, Image.BILINEAR)
    tinted = np.asarray(view) * rng.uniform(0.7, 1.1, 3).astype(np.float32)
    noise = rng.integers(-3, 4, (side, side, 1), np.int8)
    return class_name, (tinted + noise).clip(0, 255).astype(np.uint8)


def generate_blended_crops(count, side, rng):
    """Return `count` averages of two random crops, which is much faster than `generate_scene`.

    They have the power spectrum of natural images, and 200,000 of them are still distinct.
    """
    names = sorted([*CLASS_NAMES, "camera", "coins"])
    scaled = [
        np.asarray(_load_photograph(name).reduce(scale)) for name in names for scale in (1, 2, 3)
    ]

    def sample_crops():
        source_indices = rng.integers(len(scaled), size=count)
        images = np.empty((count, side, side, 3), np.uint8)
        for index, pixels in enumerate(scaled):
            windows = sliding_window_view(pixels, (side, side, 3))[:, :, 0]
            rows = np.flatnonzero(source_indices == index)
            images[rows] = windows[tuple(rng.integers(windows.shape[:2], size=(len(rows), 2)).T)]
        return images

    images, other_images = sample_crops(), sample_crops()
    images -= images // 2
    images += other_images.swapaxes(1, 2) // 2
    return images


def save_scenes(directory, seed, count, side, suffix="png", grey=False, labelled=True):
    """Write `count` scenes to `directory` unless it exists, and return its path."""
    absolute_directory = Path(directory).resolve()

    def save_scene(index):
        class_name, pixels = generate_scene(seed, index, side)
        path = Path(absolute_directory, class_name if labelled else "", f"{index:06}.{suffix}")
        path.parent.mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(pixels)
        (image.convert("L") if grey else image).save(path, quality=90, compress_level=1)

    if not Path(directory).exists():
        Parallel(n_jobs=-1)(map(delayed(save_scene), range(count)))
    return Path(directory)
