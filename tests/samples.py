"""Real images for tests, and functions that write them to disk and read them back."""

import runpy
import shutil
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.torch import load_file

from ganaudit.data.indexing import index_dataset
from ganaudit.data.readers import open_source
from ganaudit.data.source import ScalingOptions
from ganaudit.runtime.progress import ProgressReporter

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "fixtures"
GENERATOR = f"{FIXTURES / 'model.py'}:Generator"
SHARED_DATA = ROOT.parent / "shared" / "data"
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz")

requires_shared_data = pytest.mark.skipif(not SHARED_DATA.exists(), reason="needs ../shared/data")
requires_fashion_mnist = pytest.mark.skipif(
    not FASHION_MNIST.exists(), reason="needs dataset-fashion-mnist"
)


@cache
def _load_fixture_split(name):
    return dict(np.load(FIXTURES / f"{name}.npz"))


def load_fashion_mnist(split, rows=slice(None)):
    """Return greyscale images of shape (N, 28, 28) from a fixture split, and their labels."""
    arrays = _load_fixture_split(split)
    return arrays["images"][rows], arrays["labels"][rows]


def load_unseen_images(start, count):
    """Return Fashion-MNIST images that are in neither fixture split."""
    images = open_source(FASHION_MNIST).read_images(10_000 + start + np.arange(count))
    return np.stack(images)[..., 0]


def save_npz(path, images, labels=None, **columns):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if labels is not None:
        columns = {"labels": labels} | columns
    np.savez(path, images=images, **columns)
    return Path(path)


def save_image(path, image, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if not isinstance(image, Image.Image):
        image = Image.fromarray(image)
    image.save(path, **options)


def save_image_directory(path, images, labels=None):
    """Write `images` as PNG files, in one subdirectory for each label if there are labels."""
    for index, image in enumerate(images):
        save_image(Path(path, "" if labels is None else labels[index], f"{index:04}.png"), image)
    return Path(path)


def load_dataset(path, group=None, **scaling):
    return index_dataset(
        open_source(Path(path)), ScalingOptions(**scaling), ProgressReporter(), group
    )


def read_all_pixels(stream):
    return stream.read_images(np.arange(len(stream)))


def copy_stored_card(directory):
    """Copy an earlier audit's outputs into `directory`, and return the text of `card.json`."""
    shutil.copytree(ROOT / "tests/formats/1/labelled/card", directory, dirs_exist_ok=True)
    return Path(directory, "card.json").read_text(encoding="utf-8")


def load_generator(seed=0):
    """Return the fixture generator with the trained weights of `seed`."""
    generator = runpy.run_path(FIXTURES / "model.py")["Generator"]()
    generator.load_state_dict(load_file(FIXTURES / f"good/seed{seed}.safetensors"))
    return generator
