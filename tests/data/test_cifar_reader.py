import pickle
from pathlib import Path

import numpy as np
import pytest

from ganaudit import AuditError
from tests.data.containers import read_contents, write_container
from tests.samples import load_dataset, save_npz

IMAGES = np.random.default_rng(0).integers(0, 256, (12, 3, 32, 32), np.uint8)
FLAT_IMAGES = IMAGES.reshape(12, -1)
CLASS_INDICES = np.arange(12) % 3
CLASS_NAMES = ["ship", "cat", "dog"]
BATCH_SLICES = {"data_batch_1": slice(4), "data_batch_2": slice(4, 8), "test_batch": slice(8, 12)}


def load_expected_contents(rows, labels=np.array(CLASS_NAMES)[CLASS_INDICES]):  # noqa: B008
    return read_contents(load_dataset(save_npz("expected.npz", IMAGES[rows], labels[rows])))


def encode_binary_batch(*columns):
    return np.column_stack(columns).astype(np.uint8).tobytes()


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_directory_of_pickled_batches_opens_as_training_set_with_class_names(protocol):
    files = {
        name: {b"data": FLAT_IMAGES[rows], b"labels": list(CLASS_INDICES[rows])}
        for name, rows in BATCH_SLICES.items()
    } | {"batches.meta": {b"label_names": [name.encode() for name in CLASS_NAMES]}}
    write_container("c", {name: pickle.dumps(content, protocol) for name, content in files.items()})
    assert read_contents(load_dataset("c")) == load_expected_contents(slice(8))
    assert read_contents(load_dataset("c/test_batch")) == load_expected_contents(slice(8, 12))
    assert read_contents(load_dataset("c/*_batch*")) == load_expected_contents(slice(12))


def test_python_2_pickle_is_loaded():
    def encode_string(value):
        return b"T" + len(value).to_bytes(4, "little") + value

    Path("test_batch").write_bytes(
        b"\x80\x02}(" + encode_string(b"labels") + b"](K\x00K\x01e" + encode_string(b"data")
        + b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
        + b"(K\x01K\x02M\x00\x0c\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R"
        + b"(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
        + b"\x89" + encode_string(FLAT_IMAGES[:2].tobytes()) + b"tbu."
    )  # fmt: skip
    assert read_contents(load_dataset("test_batch")) == load_expected_contents(
        slice(2), CLASS_INDICES
    )


def test_binary_batches_are_loaded():
    files = {
        f"{name}.bin": encode_binary_batch(CLASS_INDICES[rows], FLAT_IMAGES[rows])
        for name, rows in BATCH_SLICES.items()
    }
    write_container("c", files | {"batches.meta.txt": "\n".join(CLASS_NAMES) + "\n\n"})
    assert read_contents(load_dataset("c")) == load_expected_contents(slice(8))
    assert load_dataset("c").source.class_names == CLASS_NAMES


def test_cifar_100_has_fine_labels_and_coarse_label_column():
    batch = {"data": FLAT_IMAGES, "fine_labels": CLASS_INDICES.tolist(), "coarse_labels": [7] * 12}
    write_container("a", {"train": pickle.dumps(batch)})
    write_container("b", {"train.bin": encode_binary_batch([7] * 12, CLASS_INDICES, FLAT_IMAGES)})
    for dataset in (load_dataset("a"), load_dataset("b")):
        assert read_contents(dataset) == load_expected_contents(slice(12), CLASS_INDICES)
        assert set(dataset.source.get_column("coarse_label")) == {"7"}


def test_pickled_code_is_not_executed():
    class FileWritingPayload:
        def __reduce__(self):
            return open, ("written", "w")

    Path("data_batch_1").write_bytes(pickle.dumps({"data": FileWritingPayload()}))
    with pytest.raises(AuditError, match=r"the pickle references _?io\.open"):
        load_dataset("data_batch_1")
    assert not Path("written").exists()
