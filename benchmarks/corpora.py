"""The real images that error rates are measured on. Both sets come from Debian's packages.

Each loader returns a training set, the holdout for the leak search, and unseen images.
"""

from pathlib import Path

import numpy as np
from PIL import Image

from ganaudit.data.indexing import index_dataset
from ganaudit.data.readers.arrays import ArraySource
from ganaudit.data.readers.idx import open_idx
from ganaudit.data.source import ScalingOptions
from ganaudit.project.splits import split_dataset
from ganaudit.runtime.progress import ProgressReporter

PHOTOGRAPH_PACKAGES = (
    "mate-backgrounds plasma-workspace-wallpapers lomiri-wallpapers-16.04 "
    "lomiri-wallpapers-20.04 ukui-wallpapers"
)
PATCH_SIZE = 64


def make_dataset(images, labels):
    return index_dataset(
        ArraySource(Path("memory"), images, {"labels": labels}),
        ScalingOptions(),
        ProgressReporter(),
    )


def load_fashion_corpus():
    """Return Fashion-MNIST as 20,000 training, 2,000 held-out and 28,000 unseen images.

    Rows 20,000 to 39,999 are excluded, because the copy search and intervals were tuned on them.
    """
    directory = Path("/usr/share/datasets/fashion-mnist")
    files = [open_idx(directory / f"{name}-images-idx3-ubyte.gz") for name in ("train", "t10k")]
    images = np.concatenate([np.stack(file.read_images(np.arange(len(file)))) for file in files])
    labels = np.concatenate([file.labels for file in files])
    remaining = make_dataset(images[40_000:], labels[40_000:])
    return make_dataset(images[:20_000], labels[:20_000]), *split_dataset(remaining, 2000)


def load_colour_corpus():
    """Return 64-pixel patches of desktop wallpaper photographs.

    Every third photograph is training data, every twelfth is held out, and the others are unseen.
    The ten classes are synthetic: five hue quantiles, each split at its median texture energy.
    """
    patch_sets = [extract_patches(path) for path in find_photographs()]
    train, held_out = np.concatenate(patch_sets[::3]), np.concatenate(patch_sets[1::12])
    unseen = np.concatenate(
        [patch_set for index, patch_set in enumerate(patch_sets) if index % 3 and index % 12 != 1]
    )
    print(
        f"{len(patch_sets)} photographs; patches:",
        *(f"{len(patch_set):,}" for patch_set in (train, held_out, unseen)),
    )
    labelled_patches = np.concatenate([train, unseen])
    red, green, blue = labelled_patches.mean(axis=(1, 2)).T
    hue = np.arctan2(3**0.5 * (green - blue), 2 * red - green - blue)
    texture = np.array(
        [np.abs(np.diff(patch[..., 1].astype(int))).mean() for patch in labelled_patches]
    )
    bands = np.digitize(hue, np.quantile(hue[len(train) :], [0.2, 0.4, 0.6, 0.8]))
    median_textures = [
        np.median(texture[len(train) :][bands[len(train) :] == band]) for band in range(5)
    ]
    labels = 2 * bands + (texture > np.take(median_textures, bands))
    return (
        make_dataset(train, labels[: len(train)]),
        make_dataset(held_out, np.zeros(len(held_out), int)).select_images(slice(2000)),
        make_dataset(unseen, labels[len(train) :]),
    )


def find_photographs():
    """Return one JPEG path per photograph. Plasma ships several sizes, and screenshots."""
    paths = sorted(Path("/usr/share/backgrounds").rglob("*.jpg"))
    paths = [path for path in paths if not path.is_symlink() and "abstract" not in path.parts]
    for directory in sorted(Path("/usr/share/wallpapers").glob("*/contents/images")):
        paths += sorted(directory.glob("*.jpg"), key=lambda path: path.stat().st_size)[-1:]
    if len(paths) < 30:
        raise SystemExit(f"Install the photographs first: apt-get install {PHOTOGRAPH_PACKAGES}")
    return paths


def extract_patches(path):
    """Tile the photograph, resized to at most 2,560 pixels, and drop nearly uniform patches."""
    with Image.open(path) as image:
        image.thumbnail((2560, 2560))
        pixels = np.asarray(image.convert("RGB"))
    row_count, column_count = (length // PATCH_SIZE for length in pixels.shape[:2])
    tiles = pixels[: row_count * PATCH_SIZE, : column_count * PATCH_SIZE].reshape(
        row_count, PATCH_SIZE, column_count, PATCH_SIZE, 3
    )
    tiles = tiles.swapaxes(1, 2).reshape(-1, PATCH_SIZE, PATCH_SIZE, 3)
    return tiles[tiles[..., 1].std(axis=(1, 2)) >= 4]


CORPORA = {"fashion": load_fashion_corpus, "colour": load_colour_corpus}
