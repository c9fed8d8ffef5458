import csv
import shutil
import signal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from filelock import FileLock
from torchvision.datasets import ImageFolder

import ganaudit
from ganaudit.commands.split import compute_held_out_sizes, split
from ganaudit.project import split_writer
from ganaudit.project.config import load_config, merge_options
from ganaudit.project.loading import LoadedProject
from ganaudit.runtime.errors import AuditError
from ganaudit.runtime.progress import ProgressReporter
from ganaudit.schema.options import SplitSizeOptions
from tests import processes
from tests.samples import load_dataset, load_fashion_mnist, save_image_directory, save_npz

SPLIT_NAMES = ["train", "tuning", "holdout", "audit"]


def open_project():
    """Open the splits in `ganaudit.toml`, with all the checks that `ganaudit lock` runs."""
    return LoadedProject.open_project(
        merge_options(load_config(None, None), {}), Path("ganaudit.lock"), ProgressReporter()
    )


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def write_table(path, header, rows):
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])


@pytest.mark.parametrize("order", [["init", "split"], ["split", "init"]])
def test_init_and_split_in_either_order_write_complete_config(run_cli, order):
    images, labels = load_fashion_mnist("train", slice(120))
    save_npz("all.npz", images, labels, patient=np.arange(120) // 3)
    for step in order:
        flags = ["all.npz", "--group", "patient", "--out", "my data"] if step == "split" else []
        assert run_cli(step, *flags)[0] == 0
    datasets = open_project().datasets
    assert list(datasets) == SPLIT_NAMES
    assert sum(len(set(data.groups)) for data in datasets.values()) == 40
    assert Path("ganaudit.toml").read_text().count("holdout =") == 2  # and no_holdout


def test_split_copies_image_files_unchanged_and_keeps_originals(run_cli):
    save_image_directory("photos", *load_fashion_mnist("train", slice(150)))
    before = read_files("photos")
    status, out, _ = run_cli("split", "photos")
    copies = {
        Path("photos", *path.parts[2:]): content
        for path, content in read_files("splits").items()
        if path.suffix == ".png"
    }
    assert (status, copies, read_files("photos")) == (0, before, before)
    assert len(list(Path("splits").rglob("*.png"))) == 150
    assert len(ImageFolder("splits/train").classes) == 10
    output = " ".join(out.split())
    assert "All images 98 15 30 7" in output
    assert "A split made after training is no holdout" in output
    assert "Too rare to judge" in output
    assert max(map(len, out.splitlines())) <= 80


def test_split_preserves_array_values_and_integer_labels():
    images = (load_fashion_mnist("train", slice(100))[0] / 127.5 - 1).astype(np.float32)
    save_npz("all.npz", images, np.arange(100) % 4)
    split("all.npz")
    parts = [np.load(f"splits/{name}.npz") for name in SPLIT_NAMES]
    assert sorted(np.concatenate([part["original"] for part in parts])) == list(range(100))
    for part in parts:
        assert part["images"].dtype == np.float32
        assert np.array_equal(part["images"], images[part["original"]])
        assert np.array_equal(part["labels"], part["original"] % 4)


def test_splits_depend_only_on_seed_and_pixels():
    images, labels = load_fashion_mnist("train", slice(100))
    save_npz("a.npz", images, labels)
    save_npz("b.npz", images[::-1], labels[::-1])

    def compute_holdout_digest(data, out, **options):
        split(data, out=out, **options)
        return load_dataset(f"{out}/holdout.npz").digest

    assert (
        compute_holdout_digest("a.npz", "a")
        == compute_holdout_digest("b.npz", "b")
        != compute_holdout_digest("a.npz", "c", seed=1)
    )


def test_near_duplicates_share_a_split_so_lock_excludes_nothing(run_cli):
    images, labels = load_fashion_mnist("train", slice(200))
    duplicates = np.concatenate(
        [images[:20], images[20:40, :, ::-1], np.roll(images[40:70], 1, 2), images[70:100] // 2]
    )
    save_npz(
        "all.npz", np.concatenate([images, duplicates]), np.concatenate([labels, labels[:100]])
    )
    summary = split("all.npz")
    assignments = np.empty(300, int)
    for split_index, name in enumerate(SPLIT_NAMES):
        assignments[np.load(f"splits/{name}.npz")["original"]] = split_index
    assert np.array_equal(assignments[:100], assignments[200:])
    assert assignments[:100].any()
    assert abs(summary.parts["holdout"].images - 60) <= 6
    run_cli("init")
    assert not open_project().splits.has_held_out_duplicate.any()


def test_unsafe_names_are_preserved_as_text_and_stay_inside_output_directory(run_cli):
    names = ["../../up", "/root", "=1+1", "<script>|", ".hidden", "a/b", "a_b", "[red]x", "é" * 200]
    save_image_directory("work/photos", load_fashion_mnist("train", slice(90))[0])
    rows = [[f"{n:04}.png", names[n % 9], f"=SUM({n // 2})"] for n in range(90)]
    write_table("work/photos/metadata.csv", ["file_name", "label", "part"], rows)
    before = set(read_files("."))
    _, out, err = run_cli("split", "work/photos", "--group", "part", "--out", "work/splits")
    assert "[red]x" in out, err
    new_files = set(read_files(".")) - before
    assert all(path.is_relative_to("work/splits") and len(path.parts) <= 5 for path in new_files)
    assert not any(path.suffix == ".csv" for path in new_files)
    train = load_dataset("work/splits/train", "part")
    assert set(train.labels) == set(names)
    assert all(group.startswith("=SUM(") for group in train.groups)


def test_files_with_same_name_do_not_overwrite_each_other():
    for number, image in enumerate(load_fashion_mnist("train", slice(60))[0]):
        save_image_directory(f"photos/{'ab'[number % 2]}/visit{number}", [image])
    split("photos")
    files = list(Path("splits").rglob("*.png"))
    assert len(files) == 60
    assert "visit0_0000.png" in {file.name for file in files}


@pytest.mark.parametrize("container", ["photos.zip", "photos.parquet"])
def test_archives_and_parquet_become_image_directories(container):
    save_image_directory("photos", *load_fashion_mnist("train", slice(60)))
    files = read_files("photos")
    shutil.make_archive("photos", "zip", "photos")
    cells = [{"bytes": content, "path": None} for content in files.values()]
    labels = [path.parent.name for path in files]
    pq.write_table(pa.table({"image": cells, "label": labels}), "photos.parquet")
    split(container)
    copies = {
        path: content for path, content in read_files("splits").items() if path.suffix == ".png"
    }
    assert {(path.parent.name, content) for path, content in copies.items()} == set(
        zip(labels, files.values(), strict=True)
    )


def test_config_keeps_comments_and_drops_original_label_table(run_cli):
    save_image_directory("photos", load_fashion_mnist("train", slice(60))[0])
    write_table("kinds.csv", ["file", "kind"], [[f"{n:04}.png", "ab"[n % 2]] for n in range(60)])
    config_text = '# train = "old", do not use\r\nlabels = "kinds.csv"\r\nlabel-column = "kind"\r\n'
    Path("ganaudit.toml").write_bytes(f"{config_text}[weights] # local\r\n".encode())
    run_cli("split", "photos")
    assert '# train = "old", do not use' in Path("ganaudit.toml").read_text()
    assert set(open_project().datasets["holdout"].labels) == {"a", "b"}

    updated_config = Path("ganaudit.toml").read_bytes()
    assert 'holdout = "again/holdout"' in run_cli("split", "photos", "--out", "again")[1]
    assert Path("ganaudit.toml").read_bytes() == updated_config


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"out": "taken"}, "does not overwrite"),
        ({"out": "photos/splits"}, "would become part of the data"),
        ({"holdout_size": "90%"}, "fewer than 30 training images"),
        ({"holdout_size": 0}, "at least 6"),
        ({"tuning_size": "2.000"}, "a number of images, such as 2000, or a percentage"),
        ({"group": "site"}, "in 3 groups"),
    ],
)
def test_invalid_request_reports_cause_and_leaves_no_files(options, message):
    save_image_directory("photos", load_fashion_mnist("train", slice(60))[0])
    rows = [[f"{n:04}.png", f"site{n % 3}"] for n in range(60)]
    write_table("photos/metadata.csv", ["file_name", "site"], rows)
    save_npz("taken/train.npz", [])
    before = set(Path().rglob("*"))
    with pytest.raises(AuditError, match=message):
        split("photos", **options)
    assert set(Path().rglob("*")) == before


def test_full_disk_leaves_no_partial_splits(monkeypatch):
    def raise_disk_full(*arguments):
        raise OSError("No space left on device")

    save_image_directory("photos", load_fashion_mnist("train", slice(60))[0])
    monkeypatch.setattr(split_writer, "_write_metadata_tables", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        split("photos")
    assert [path.name for path in Path().iterdir()] == ["photos"]


def test_audit_split_is_omitted_with_few_groups():
    save_npz("all.npz", *load_fashion_mnist("train", slice(240)), patient=np.arange(240) // 20)
    parts = split("all.npz", group="patient").parts
    assert list(parts) == ["train", "tuning", "holdout"]
    assert sum(part.groups for part in parts.values()) == 12
    assert min(part.groups for part in parts.values()) >= 2
    assert parts["train"].groups >= 6


@pytest.mark.parametrize(
    ("image_count", "options", "sizes"),
    [
        (500, {}, [100, 50, 25]),
        (10_000, {}, [2_000, 1_000, 1_000]),
        (500_000, {}, [10_000, 5_000, 5_000]),
        (500, {"holdout_size": "30 %", "tuning_size": 0.2, "audit_size": "0"}, [150, 100]),
    ],
)
def test_held_out_sizes_scale_with_data_unless_given(image_count, options, sizes):
    assert list(compute_held_out_sizes(image_count, SplitSizeOptions(**options)).values()) == sizes


def test_split_removes_abandoned_staging_directory_but_not_active_one():
    save_image_directory("photos", *load_fashion_mnist("train", slice(100)))
    killed = processes.start_split("photos", kill_before_rename="splits")
    killed.join()
    [abandoned] = Path().glob(".splitting-*")
    assert (killed.exitcode, bool([*abandoned.rglob("holdout/*/*.png")])) == (-signal.SIGKILL, True)

    running, user_directory = Path(f".splitting-{'0' * 32}"), Path(".splitting-notes")
    running.mkdir(), user_directory.mkdir()
    with FileLock(running / ".busy"):
        ganaudit.split("photos")
    assert set(Path().glob(".splitting-*")) == {running, user_directory}
