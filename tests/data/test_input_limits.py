import gzip
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ganaudit import AuditError
from ganaudit.data.readers import open_source
from tests.data.containers import encode_idx, encode_png, write_container
from tests.samples import load_dataset, load_fashion_mnist

IMAGE = encode_png(load_fashion_mnist("train")[0][0])
ZEROS = np.zeros((40, 500, 500), np.uint8)


def make_png_with_declared_size(side):
    header = b"IHDR" + struct.pack(">II", side, side) + IMAGE[24:29]
    return IMAGE[:12] + header + struct.pack(">I", zlib.crc32(header)) + IMAGE[33:]


@pytest.mark.parametrize("side", [9_000, 100_000])
def test_pixel_limit_is_checked_from_header(side):
    with pytest.raises(AuditError, match=r"a\.png exceeds the limit of 80,000,000 pixels"):
        load_dataset(write_container("a.zip", {"a.png": make_png_with_declared_size(side)}))


def test_oversized_image_triggers_no_pillow_warning():
    script = (
        "import sys; from ganaudit.data.pixels import decode_image; "
        "decode_image(sys.stdin.buffer.read(), '')"
    )
    process = subprocess.run(
        [sys.executable, "-c", script],
        input=make_png_with_declared_size(12_000),
        capture_output=True,
        check=False,
    )
    assert b"exceeds the limit of 80,000,000 pixels" in process.stderr
    assert b"Warning" not in process.stderr


@pytest.mark.parametrize("name", ["a.zip", "a.tgz", "a.npz", "a.parquet", "a-images-idx3-ubyte.gz"])
def test_decompression_bomb_is_rejected_on_open(name, monkeypatch):
    if name.endswith("npz"):
        np.savez_compressed(name, images=ZEROS)
    elif name.endswith("parquet"):
        pq.write_table(pa.table({"image": [ZEROS.tobytes()]}), name, compression="zstd")
    elif "idx" in name:
        Path(name).write_bytes(gzip.compress(encode_idx(ZEROS)))
    else:
        write_container(name, {"a.png": IMAGE, "padding": ZEROS.tobytes()})
    assert len(open_source(name))  # the ratio of a small file is not limited
    monkeypatch.setattr("ganaudit.data.source.ALWAYS_ALLOWED_UNCOMPRESSED_BYTES", 2**20)
    with pytest.raises(AuditError, match="exceeds the compression ratio limit of 200"):
        open_source(name)


@pytest.mark.parametrize(("name", "limit"), [("labels.csv", "256 MiB"), ("b.png", "1,024 MiB")])
def test_oversized_file_is_rejected_before_reading(name, limit):
    with (write_container("data", {"a.png": IMAGE}) / name).open("wb") as file:
        file.truncate(2**31)
    with pytest.raises(AuditError, match=f"{name} has 2,147,483,648 bytes.*{limit}"):
        load_dataset("data")


@pytest.mark.parametrize(("rows", "columns"), [(5_000_001, 2), (20_000, 20_000)])
def test_oversized_table_is_rejected_before_parsing(rows, columns):
    table = b"file" + b",x" * columns + b"\na,b" * rows
    with pytest.raises(AuditError, match="limit of 5,000,000 rows or 100,000,000 cells"):
        load_dataset(write_container("data", {"a.png": IMAGE, "labels.csv": table}))
