import gzip
import json
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ganaudit import AuditError
from ganaudit.data.readers import detect_format, open_source
from ganaudit.data.readers.archive import _SeekableGzip
from tests.data.containers import encode_by_class, encode_png, read_contents, write_container
from tests.samples import load_dataset, load_fashion_mnist, read_all_pixels, save_npz

IMAGES, LABELS = load_fashion_mnist("train", slice(40))
CLASS_INDICES = np.unique_inverse(LABELS).inverse_indices
FILES = encode_by_class(IMAGES, LABELS)
ARCHIVES = ["a.zip", "a.tar", "a.tar.gz", "a.tgz"]


def load_expected_contents(labels=LABELS):
    return read_contents(load_dataset(save_npz("expected.npz", IMAGES, labels)))


@pytest.mark.parametrize("name", ARCHIVES)
@pytest.mark.parametrize("prefix", ["", "./", "photos/", "/home/photos/"])
def test_archive_matches_directory_without_extraction(name, prefix):
    ignored_files = {
        "__MACOSX/bag/a.png": "-",
        f"{prefix}bag/._a.png": "-",
        f"{prefix}README.md": "-",
    }
    actual = read_contents(
        load_dataset(
            write_container(name, {prefix + file: FILES[file] for file in FILES} | ignored_files)
        )
    )
    assert list(Path().iterdir()) == [Path(name)]
    assert actual == load_expected_contents()


def test_zip_names_with_backslashes_and_unflagged_utf8_give_classes():
    content = write_container(
        "a.zip", {"cafXX\\a.png": encode_png(IMAGES[0]), "tea\\b.png": encode_png(IMAGES[1])}
    )
    content.write_bytes(content.read_bytes().replace(b"cafXX", "café".encode()))
    assert sorted(load_dataset("a.zip").labels) == ["café", "tea"]


@pytest.mark.parametrize("name", ["a.zip", "a"])
@pytest.mark.parametrize("label_encoding", ["numbers", "one-hot", "none"])
def test_nvlabs_labels_come_from_dataset_json_not_subdirectories(name, label_encoding):
    files = {
        f"{index // 25:05}/img{index:08}.png": encode_png(image)
        for index, image in enumerate(IMAGES)
    }
    labels = np.eye(10)[CLASS_INDICES] if label_encoding == "one-hot" else CLASS_INDICES
    pairs = None if label_encoding == "none" else list(zip(files, labels.tolist(), strict=True))
    path = write_container(name, files | {"dataset.json": json.dumps({"labels": pairs})})
    assert read_contents(load_dataset(path)) == load_expected_contents(
        None if label_encoding == "none" else CLASS_INDICES
    )


def write_webdataset(directory, suffix, get_sidecars):
    for shard in range(4):
        files = {}
        for key, index in enumerate(
            range(10 * shard, 10 * shard + 10)
        ):  # keys repeat across shards
            files |= {f"{key}.png": encode_png(IMAGES[index]), f"{key}.txt": "a caption"}
            files |= {f"{key}.{extension}": text for extension, text in get_sidecars(index).items()}
        write_container(f"{directory}/train-{shard:03}{suffix}", files)


@pytest.mark.parametrize("suffix", [".tar", ".tar.gz"])
@pytest.mark.parametrize("name", ["shards", "shards/train-*"])
def test_webdataset_shards_form_one_dataset_with_labels_and_groups(suffix, name):
    def get_sidecars(index):
        return {"cls": f"{CLASS_INDICES[index]}\n", "json": json.dumps({"patient": index // 2})}

    write_webdataset("shards", suffix, get_sidecars)
    assert read_contents(load_dataset(name)) == load_expected_contents(CLASS_INDICES)
    dataset = load_dataset(name, group="patient")
    assert dataset.groups[list(dataset.rows).index(39)] == "19"
    assert dataset.source.get_image_name(39) == f"train-003{suffix}/9.png"


def test_label_table_next_to_shards_is_used():
    write_container("shards/0.tar", {"a.png": encode_png(IMAGES[0])})
    write_container("shards", {"labels.csv": "file_name,label\na.png,cat\n"})
    assert list(load_dataset("shards").labels) == ["cat"]


def test_unlabeled_webdataset_sample_is_reported():
    write_webdataset(
        "shards", ".tar", lambda index: {} if index == 12 else {"json": '{"label": "a"}'}
    )
    with pytest.raises(AuditError, match=r"1 images have no label \('train-001.tar/2.png'\)"):
        load_dataset("shards")


def test_webdataset_sample_with_mask_is_rejected():
    write_webdataset(
        "shards", ".tar", lambda index: {"cls": "1", "mask.png": encode_png(IMAGES[index] // 128)}
    )
    with pytest.raises(AuditError, match="40 samples contain several images"):
        load_dataset("shards")


def test_multi_split_directory_error_suggests_valid_glob():
    write_container("d/train-00000-of-00001.tar", FILES)
    write_container("d/test-00000-of-00001.tar", dict([*FILES.items()][:5]))
    with pytest.raises(AuditError, match=r"several splits.*'d/train-\*\.tar'"):
        load_dataset("d")
    assert read_contents(load_dataset("d/train-*.tar")) == load_expected_contents()


def test_directory_with_preview_and_shards_is_ambiguous():
    write_container(write_container("d", {"preview.png": encode_png(IMAGES[0])}) / "0.tar", FILES)
    with pytest.raises(AuditError, match="is ambiguous: it contains both"):
        load_dataset("d")


@pytest.mark.parametrize("name", ARCHIVES[:3])
@pytest.mark.parametrize("fraction", [0.3, 0.5, 0.9])
def test_truncated_archive_is_rejected(name, fraction):
    content = write_container(name, FILES).read_bytes()
    Path(name).write_bytes(content[: int(fraction * len(content.rstrip(b"\0")))])
    with pytest.raises(AuditError, match=f"{name} is not a complete"):
        load_dataset(name)


@pytest.mark.parametrize("corrupt_header", [b"", b"x" * 512, bytes(512)])
def test_tar_with_corrupt_header_is_rejected(corrupt_header):
    content = write_container("a.tar", FILES).read_bytes()
    with tarfile.open("a.tar") as tar:
        header_offset = tar.getmembers()[20].offset
    Path("a.tar").write_bytes(
        content[:header_offset]
        + (corrupt_header and corrupt_header + content[header_offset + 512 :])
    )
    with pytest.raises(AuditError, match=r"a\.tar is not a complete"):
        load_dataset("a.tar")


@pytest.mark.parametrize("link_type", [tarfile.LNKTYPE, tarfile.SYMTYPE])
def test_tar_links_resolve_only_inside_archive(link_type):
    Path("outside.png").write_bytes(encode_png(IMAGES[1]))

    def load_tar_with_link(target):
        link = tarfile.TarInfo("b.png")
        link.type, link.linkname = link_type, target
        with tarfile.open(write_container("a.tar", {"a.png": encode_png(IMAGES[0])}), "a") as tar:
            tar.addfile(link)
        return load_dataset("a.tar")

    assert np.array_equal(read_all_pixels(load_tar_with_link("a.png"))[..., 0], IMAGES[[0, 0]])
    with pytest.raises(AuditError, match=r"b\.png as a link"):
        load_tar_with_link(str(Path("outside.png").absolute()))


def test_unsupported_zip_compression_is_rejected():
    with pytest.raises(AuditError, match="method other than deflate"):
        load_dataset(write_container("a.zip", FILES, compression=zipfile.ZIP_BZIP2))


def test_shuffled_gzip_read_cost_per_image_is_independent_of_archive_size(monkeypatch):
    noise = np.random.default_rng(0).integers(0, 256, (400, 90, 90), np.uint8)
    inflated = []
    inflate_chunk = _SeekableGzip._inflate_chunk

    def record_chunk(*arguments):
        inflated.append(inflate_chunk(*arguments))
        return inflated[-1]

    monkeypatch.setattr(_SeekableGzip, "_inflate_chunk", record_chunk)

    def measure_bytes_per_image(count):
        dataset = load_dataset(
            write_container("a.tgz", encode_by_class(noise[:count], "a" * count), compresslevel=1)
        )
        inflated.clear()
        assert {image.tobytes() for image in read_all_pixels(dataset)[..., 0]} == set(
            map(bytes, noise[:count])
        )
        return sum(map(len, inflated)) / count

    assert measure_bytes_per_image(400) < 1.3 * measure_bytes_per_image(100)


@given(st.lists(st.tuples(st.integers(0, 99_000), st.integers(0, 40_000)), max_size=6))
def test_multi_stream_gzip_supports_random_reads(reads):
    content = np.random.default_rng(0).integers(0, 9, 90_000, np.uint8).tobytes()
    streams = [content[:50_001], b"", content[50_001:]]
    Path("a.gz").write_bytes(b"".join(gzip.compress(stream, 1) for stream in streams) + bytes(9))
    reader = _SeekableGzip(Path("a.gz"))
    with Path("a.gz").open("rb") as file:
        for offset in (20_000, 50_000, 70_000):
            reader.read_range(file, offset, 1)
            reader.add_seek_point()
        for offset, size in reads:
            assert reader.read_range(file, offset, size) == content[offset : offset + size]


@pytest.mark.parametrize("name", ["a", *ARCHIVES])
def test_read_encoded_image_returns_stored_bytes(name):
    content = encode_png(IMAGES[0])
    source = open_source(write_container(name, {"a.PNG": content}))
    assert source.read_encoded_image(0) == (".PNG", content)


@pytest.mark.parametrize("name", ["G.pth.tar", "G.pt.zip", "a.ckpt.tar.gz", "test.bin", "a.pkl.gz"])
def test_archived_weights_are_not_detected_as_data(name):
    assert detect_format(Path(name)) is None


@pytest.mark.parametrize(
    ("name", "files", "hint"),
    [
        ("d", {"1.dcm": "-", "2.DCM": "-", "preview.png": encode_png(IMAGES[0])}, "DICOM.*dcm2pnm"),
        ("d.zip", {"series/IM0001": bytes(128) + b"DICM"}, "DICOM.*dcm2pnm"),
        ("d.tar", {"brain.nii.gz": "-"}, "NIfTI.*nibabel"),
    ],
)
def test_medical_format_error_suggests_conversion(name, files, hint):
    with pytest.raises(AuditError, match=hint):
        load_dataset(write_container(name, files))
    with pytest.raises(AuditError, match=hint):
        load_dataset(write_container("loose", files) / next(iter(files)))
