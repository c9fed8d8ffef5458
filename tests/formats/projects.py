"""The images of the stored projects. Their locks hold digests of these, so never change them."""

import numpy as np
from PIL import ExifTags, Image

from tests.samples import load_fashion_mnist, save_image, save_npz

ROTATED_270 = 6  # the EXIF orientation of an image that is stored turned counter-clockwise


def write_labelled_data(project_directory):
    save_npz(project_directory / "train.npz", *load_fashion_mnist("train", slice(3000)))
    save_npz(project_directory / "holdout.npz", *load_fashion_mnist("holdout", slice(1000)))
    save_npz(project_directory / "samples.npz", *load_fashion_mnist("train", slice(3000, 5000)))


def write_served_data(project_directory):
    """Unlabelled PNG files in groups of two. Every fifth has an EXIF orientation."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = ROTATED_270
    for split, image_count in [("train", 120), ("holdout", 60)]:
        rows = ["file_name,patient"]
        for index, image in enumerate(load_fashion_mnist(split, slice(image_count))[0]):
            path = project_directory / split / f"{index}.png"
            if index % 5:
                save_image(path, image)
            else:
                save_image(path, np.rot90(image), exif=exif)
            rows.append(f"{path.name},{split}{index // 2}")
        (project_directory / split / "metadata.csv").write_text("\n".join(rows))
