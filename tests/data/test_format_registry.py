import re
from pathlib import Path

import numpy as np
import pytest

from ganaudit.data import readers
from ganaudit.data.readers.arrays import ArraySource
from ganaudit.data.source import DataFormat
from ganaudit.runtime.errors import DataError
from tests.data.containers import read_contents, write_container
from tests.samples import load_dataset, load_fashion_mnist, save_npz

IMAGES = load_fashion_mnist("train", slice(20))[0]


def open_raw_files(path, files):
    pixels = np.concatenate([np.fromfile(file, np.uint8) for file in files])
    return ArraySource(path, pixels.reshape(-1, 28, 28), columns={})


@pytest.fixture(autouse=True)
def raw_format(monkeypatch):
    data_format = DataFormat(
        description="a raw pixel file",
        open_source=open_raw_files,
        name_pattern=re.compile(r"\.raw$"),
        shard_description="raw pixel files",
    )
    monkeypatch.setattr(readers, "DATA_FORMATS", (*readers.DATA_FORMATS, data_format))


@pytest.mark.parametrize("path", ["all.raw", "shards", "shards/*.raw"])
def test_registered_format_opens_as_file_directory_or_glob(path):
    Path("all.raw").write_bytes(IMAGES.tobytes())
    write_container("shards", {"0.raw": IMAGES[:5].tobytes(), "1.raw": IMAGES[5:].tobytes()})
    expected = read_contents(load_dataset(save_npz("expected.npz", IMAGES)))
    assert read_contents(load_dataset(path)) == expected


def test_missing_path_error_lists_registered_format():
    with pytest.raises(DataError, match="a CIFAR batch, or a raw pixel file"):
        load_dataset("missing")
