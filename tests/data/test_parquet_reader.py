import threading
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ganaudit import AuditError
from ganaudit.data.readers import open_source
from ganaudit.data.readers import parquet as reader
from tests.data.containers import encode_png, read_contents, write_parquet
from tests.samples import load_dataset, load_fashion_mnist, save_npz

IMAGES, LABELS = load_fashion_mnist("train", slice(200))
CLASS_NAMES = sorted(set(LABELS.tolist()), reverse=True)
CLASS_INDICES = [CLASS_NAMES.index(label) for label in LABELS]


def load_expected_contents(labels=LABELS):
    return read_contents(load_dataset(save_npz("expected.npz", IMAGES, labels)))


@pytest.mark.parametrize("row_group_size", [7, 1000])
def test_class_label_column_gives_names_in_index_order(row_group_size):
    dataset = load_dataset(
        write_parquet(
            "a.parquet", IMAGES, CLASS_INDICES, CLASS_NAMES, row_group_size=row_group_size
        )
    )
    assert read_contents(dataset) == load_expected_contents()
    assert dataset.source.class_names == CLASS_NAMES


def test_directory_of_files_forms_one_dataset_with_per_file_row_names():
    for number, rows in enumerate([slice(150), slice(150, 200)]):
        patients = {"patient": np.arange(200)[rows] // 4}
        name = f"set/data/train-{number}.parquet"
        write_parquet(
            name, IMAGES[rows], CLASS_INDICES[rows], CLASS_NAMES, patients, row_group_size=20
        )
    assert read_contents(load_dataset("set")) == load_expected_contents()
    source = open_source("set")
    assert (source.get_image_name(175), source.get_column("Patient")[175]) == (
        "train-1.parquet[25]",
        "43",
    )
    assert source.read_encoded_image(175) == (".png", encode_png(IMAGES[175]))


def test_binary_column_is_read_as_images():
    pq.write_table(pa.table({"jpg": list(map(encode_png, IMAGES)), "label": LABELS}), "a.parquet")
    assert read_contents(load_dataset("a.parquet")) == load_expected_contents()


def test_label_minus_one_is_allowed_only_for_all_rows():
    assert read_contents(
        load_dataset(write_parquet("a.parquet", IMAGES, [-1] * 200, CLASS_NAMES))
    ) == load_expected_contents(None)
    with pytest.raises(AuditError, match=r"2 images have no label \('a.parquet\[0\]'"):
        load_dataset(write_parquet("a.parquet", IMAGES, [-1, -1, *CLASS_INDICES[2:]], CLASS_NAMES))


def test_duplicate_class_names_remain_distinct():
    dataset = load_dataset(
        write_parquet("a.parquet", IMAGES[:3], [0, 1, 2], ["crane", "cat", "crane"])
    )
    assert sorted(dataset.labels) == ["cat", "crane (0)", "crane (2)"]


def test_files_with_different_class_names_are_rejected():
    write_parquet("d/0.parquet", IMAGES, CLASS_INDICES, CLASS_NAMES)
    write_parquet("d/1.parquet", IMAGES, CLASS_INDICES, CLASS_NAMES[::-1])
    with pytest.raises(AuditError, match="differ in their columns or class names"):
        load_dataset("d")


def test_large_dataset_is_read_in_few_scans_with_bounded_buffer(monkeypatch):
    path = write_parquet("a.parquet", IMAGES, CLASS_INDICES, CLASS_NAMES)
    monkeypatch.setattr(
        reader, "PREFETCH_BYTES", sum(len(encode_png(image)) for image in IMAGES) // 5
    )
    dataset = load_dataset(path)
    buffer_sizes = []
    refill_buffer = reader.ParquetSource._refill_buffer

    def record_buffer_size(source, *arguments):
        refill_buffer(source, *arguments)
        buffer_sizes.append(len(source._buffer))

    monkeypatch.setattr(reader.ParquetSource, "_refill_buffer", record_buffer_size)
    images = np.concatenate([dataset.read_images(np.array([row])) for row in range(200)])
    assert images.tobytes() == load_expected_contents()[1]
    assert len(buffer_sizes) <= 6
    assert max(buffer_sizes) <= 41


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"text": ["a"]}, "has the columns text"),
        ({"image": [{"bytes": None, "path": "a.png"}]}, "Row 0 of a.parquet contains no image"),
        ({"image": [b"text"]}, "Row 0 of a.parquet cannot be decoded"),
    ],
)
def test_file_without_images_is_rejected(columns, message):
    pq.write_table(pa.table(columns), "a.parquet")
    with pytest.raises(AuditError, match=message):
        load_dataset("a.parquet")


def test_truncated_file_is_rejected():
    Path("a.parquet").write_bytes(
        write_parquet("a.parquet", IMAGES, CLASS_INDICES).read_bytes()[:-50]
    )
    with pytest.raises(AuditError, match=r"a\.parquet cannot be read"):
        load_dataset("a.parquet")


def test_concurrent_reads_return_correct_images(monkeypatch):
    monkeypatch.setattr(reader, "PREFETCH_BYTES", 1)
    source = open_source(
        write_parquet("a.parquet", IMAGES, CLASS_INDICES, CLASS_NAMES, row_group_size=20)
    )
    refill_buffer = source._refill_buffer
    reader_thread = threading.Thread(target=source.read_images, args=[np.array([199])])

    def refill_and_start_thread(*rows):
        refill_buffer(*rows)
        if threading.current_thread() is not reader_thread:
            reader_thread.start()
            reader_thread.join(0.1)

    source._refill_buffer = refill_and_start_thread
    assert np.array_equal(
        source.read_images(np.array([0]))[0], open_source("a.parquet").read_images(np.arange(1))[0]
    )
    reader_thread.join()
