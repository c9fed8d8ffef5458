"""Functions that write test images in each supported container format."""

import gzip
import io
import json
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image


def encode_png(image):
    file = io.BytesIO()
    Image.fromarray(image).save(file, "PNG")
    return file.getvalue()


def encode_by_class(images, labels):
    return {
        f"{labels[index]}/{index:04}.png": encode_png(image) for index, image in enumerate(images)
    }


def write_container(path, files, **options):
    """Write `files` (content by name) as a zip, a tar or a directory, depending on the suffix."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    files = {
        name: content.encode() if isinstance(content, str) else content
        for name, content in files.items()
    }
    if path.suffix == ".zip":
        with zipfile.ZipFile(
            path, "w", **{"compression": zipfile.ZIP_DEFLATED, **options}
        ) as archive:
            for name, content in files.items():
                archive.writestr(name, content)
    elif path.suffix:
        with tarfile.open(path, "w:gz" if path.suffix.endswith("gz") else "w", **options) as tar:
            for name, content in files.items():
                entry = tarfile.TarInfo(name)
                entry.size = len(content)
                tar.addfile(entry, io.BytesIO(content))
    else:
        for name, content in files.items():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            (path / name).write_bytes(content)
    return path


def write_parquet(path, images, labels, names=None, columns=(), **options):
    """Write Parquet in Hugging Face's layout. With `names`, the labels are a ClassLabel."""
    cells = [
        {"bytes": encode_png(image), "path": f"{index:04}.png"}
        for index, image in enumerate(images)
    ]
    table = pa.table({"image": cells, "label": labels, **dict(columns)})
    if names:
        features = {"image": {"_type": "Image"}, "label": {"names": names, "_type": "ClassLabel"}}
        metadata = json.dumps({"info": {"features": features}})
        table = table.replace_schema_metadata({"huggingface": metadata})
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, **options)
    return Path(path)


def encode_idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


def write_idx_pair(stem, images, class_indices):
    Path(f"{stem}-labels-idx1-ubyte").write_bytes(encode_idx(class_indices.astype(np.uint8)))
    path = Path(f"{stem}-images-idx3-ubyte.gz")
    path.write_bytes(gzip.compress(encode_idx(images)))
    return path


def read_contents(dataset):
    """Return everything that an audit uses of a data set: its shape, pixels and labels."""
    pixels = dataset.read_images(np.arange(len(dataset)))
    labels = None if dataset.labels is None else dataset.labels.tolist()
    return pixels.shape, pixels.tobytes(), labels
