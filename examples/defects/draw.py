"""Generate a synthetic dataset: glazed tiles, clean or with one kind of defect.

It simulates photographs from an inspection line, with one directory of images per class.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFilter

FloatArray = NDArray[np.float64]
DefectFunction = Callable[[ImageDraw.ImageDraw, Generator], None]

IMAGE_SIZE = 16
SUPERSAMPLING = 8  # defects are drawn this much larger and scaled down, for smooth edges
GLAZES = np.array([(176, 104, 78), (112, 150, 126), (92, 122, 168), (186, 166, 126)])


def draw_clean(canvas: ImageDraw.ImageDraw, rng: Generator) -> None:
    """Draw nothing."""


def draw_scratch(canvas: ImageDraw.ImageDraw, rng: Generator) -> None:
    """Draw one straight line."""
    centre, half_length = rng.uniform(4.5, 11.5, 2), rng.uniform(3, 7)
    offset = half_length * get_unit_vector(rng.uniform(0, np.pi))
    canvas.line(
        scale_points([centre - offset, centre + offset]), fill=255, width=int(rng.integers(6, 11))
    )


def draw_crack(canvas: ImageDraw.ImageDraw, rng: Generator) -> None:
    """Draw a random walk."""
    headings = rng.uniform(0, 2 * np.pi) + rng.normal(0, 0.6, rng.integers(4, 8))
    path = np.cumsum([2 * get_unit_vector(heading) for heading in headings], axis=0)
    path += rng.uniform(5, 11, 2) - path.mean(axis=0)
    canvas.line(scale_points(list(path)), fill=255, width=int(rng.integers(6, 10)), joint="curve")


def draw_stain(canvas: ImageDraw.ImageDraw, rng: Generator) -> None:
    """Draw three overlapping ellipses."""
    centre = rng.uniform(4, 12, 2)
    for _ in range(3):
        blot, radii = centre + rng.normal(0, 1, 2), rng.uniform(1.2, 2.8, 2)
        canvas.ellipse(scale_points([blot - radii, blot + radii]), fill=170)


def draw_pinhole(canvas: ImageDraw.ImageDraw, rng: Generator) -> None:
    """Draw two to four dots."""
    for dot in rng.uniform(2, 14, (rng.integers(2, 5), 2)):
        radius = rng.uniform(0.6, 1)
        canvas.ellipse(scale_points([dot - radius, dot + radius]), fill=255)


# Each class's share of the tiles, and the colour of its mark.
CLASSES: dict[DefectFunction, tuple[float, tuple[int, int, int]]] = {
    draw_clean: (0.36, (0, 0, 0)),
    draw_scratch: (0.24, (245, 242, 235)),
    draw_stain: (0.22, (84, 54, 22)),
    draw_crack: (0.14, (28, 24, 24)),
    draw_pinhole: (0.04, (28, 24, 24)),
}


def get_unit_vector(angle: float) -> FloatArray:
    return np.array([np.cos(angle), np.sin(angle)])


def scale_points(points: list[FloatArray]) -> list[float]:
    return list(SUPERSAMPLING * np.concatenate(points))


def sample_smooth_noise(cells: int, rng: Generator) -> FloatArray:
    """Return smooth noise, with about `cells` patches across the tile."""
    coarse = Image.fromarray(rng.normal(size=(cells, cells)).astype(np.float32))
    return np.asarray(
        coarse.resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BICUBIC), dtype=np.float64
    )


def sample_glaze(rng: Generator) -> FloatArray:
    """Return a background: one of four colours, jittered, under uneven lighting."""
    colour = rng.choice(GLAZES) * rng.uniform(0.85, 1.15) + rng.normal(0, 7, 3)
    light = (
        1
        + 0.05 * sample_smooth_noise(2, rng)
        + rng.uniform(0.01, 0.04) * sample_smooth_noise(5, rng)
    )
    return light[..., None] * colour


def render_tile(
    draw_defect: DefectFunction, ink: tuple[int, int, int], rng: Generator
) -> Image.Image:
    mark = Image.new("L", (IMAGE_SIZE * SUPERSAMPLING, IMAGE_SIZE * SUPERSAMPLING))
    draw_defect(ImageDraw.Draw(mark), rng)
    mark = mark.filter(ImageFilter.GaussianBlur(rng.uniform(1, 4))).reduce(SUPERSAMPLING)
    opacity = rng.uniform(0.45, 1) * np.asarray(mark)[..., None] / 255
    pixels = (1 - opacity) * sample_glaze(rng) + opacity * ink
    pixels += rng.normal(0, 1.5, pixels.shape)  # the camera's noise
    return Image.fromarray(pixels.round().clip(0, 255).astype(np.uint8))


def write_dataset(out: Path, count: int) -> None:
    rng = np.random.default_rng(0)
    for draw_defect, (share, ink) in CLASSES.items():
        class_directory = out / draw_defect.__name__.removeprefix("draw_")
        class_directory.mkdir(parents=True, exist_ok=True)
        for index in range(round(share * count)):
            render_tile(draw_defect, ink, rng).save(class_directory / f"{index:04}.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the output directory")
    parser.add_argument("--count", type=int, default=5000, help="the total number of tiles")
    write_dataset(**vars(parser.parse_args()))
