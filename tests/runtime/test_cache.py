import errno
import os
import shutil
import stat
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import ganaudit
from ganaudit.commands.lock import create_or_verify_lock
from ganaudit.runtime import cache
from ganaudit.runtime.cache import compute_code_digest, load_cached_arrays, save_cached_arrays
from ganaudit.runtime.files import write_text_atomically
from ganaudit.runtime.progress import ProgressReporter
from tests.samples import load_fashion_mnist, save_npz

ARRAYS = {"features": np.eye(3, k=1, order="F"), "text": np.array("é"), "none": np.empty((0, 2))}


@pytest.fixture
def entry_path(tmp_path, monkeypatch):
    monkeypatch.setenv("GANAUDIT_CACHE", str(tmp_path))
    save_cached_arrays("maths", "key", ARRAYS)
    return next(tmp_path.glob("maths/*/*"))


def test_arrays_round_trip(entry_path):
    np.testing.assert_equal(load_cached_arrays("maths", "key"), ARRAYS)
    assert load_cached_arrays("maths", "key")["features"].flags.writeable
    assert load_cached_arrays("maths", "another") is None


def test_corrupted_or_truncated_entry_is_a_miss(entry_path):
    original = entry_path.read_bytes()
    for offset, byte in enumerate(original):
        for corrupted in (
            original[:offset],
            original[:offset] + bytes([byte ^ 1]) + original[offset + 1 :],
        ):
            entry_path.write_bytes(corrupted)
            assert load_cached_arrays("maths", "key") is None


def test_entries_are_not_shared_between_versions(entry_path, monkeypatch):
    monkeypatch.setattr(cache, "__version__", "another")
    assert load_cached_arrays("maths", "key") is None


def test_code_digest_includes_subpackages(tmp_path):
    (tmp_path / "inner").mkdir()
    package, digests = SimpleNamespace(__path__=[tmp_path]), set()
    for source in ("K = 3", "K = 5", "K = 3"):
        (tmp_path / "inner" / "module.py").write_text(source)
        digests.add(compute_code_digest(package))
    assert len(digests) == 2


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("GANAUDIT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize("exists", [False, True])
def test_cache_has_owner_only_permissions(cache_directory, exists):
    if exists:
        (cache_directory / "readings").mkdir(mode=0o755, parents=True)
        cache_directory.chmod(0o755)
    save_cached_arrays("readings", "key", ARRAYS)
    assert get_mode(cache_directory) == get_mode(cache_directory / "readings") == 0o700


def test_unrelated_files_keep_their_permissions_and_survive_clear(cache_directory, run_cli):
    user_files = [cache_directory / name for name in ("notes.txt", "samples/00/0.png")]
    user_files.append(cache_directory / "weights/9c452c63-model.safetensors")
    for path in user_files:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    cache_directory.chmod(0o755)
    save_cached_arrays("readings", "key", {"pixels": np.zeros(2**20, np.uint8)})
    cache.get_or_create_file("graphs", f"{'a' * 64}.onnx", lambda path: path.write_text("graph"))
    assert (get_mode(cache_directory), get_mode(cache_directory / "readings")) == (0o755, 0o700)

    status, output, _ = run_cli("cache")
    assert (status, "1.0 MiB used, of a limit of 20.0 GiB" in output) == (0, True)
    assert "Deleted 1.0 MiB" in run_cli("cache", "--clear")[1]
    assert {path for path in cache_directory.rglob("*") if path.is_file()} == set(user_files)


def test_least_recently_used_entries_are_evicted_at_the_limit(cache_directory, monkeypatch):
    monkeypatch.setenv("GANAUDIT_CACHE_LIMIT", "100 kB")
    for index in range(60):
        save_cached_arrays("features", str(index), {"values": np.zeros(4000, np.uint8)})
        for path in cache_directory.glob("*/*/*"):  # a file system's clock may be coarse
            os.utime(path, (0, path.stat().st_mtime - 1))
        assert load_cached_arrays("features", "0")
        assert sum(path.stat().st_size for path in cache_directory.glob("*/*/*")) <= 100_000
    is_cached = [bool(load_cached_arrays("features", str(index))) for index in range(1, 60)]
    assert is_cached == sorted(is_cached)
    assert 18 <= sum(is_cached) < 25


@pytest.mark.parametrize("limit", ["lots", "1,5GB", "-1", "5 parsecs"])
def test_invalid_size_limit_is_an_error(cache_directory, monkeypatch, run_cli, limit):
    monkeypatch.setenv("GANAUDIT_CACHE_LIMIT", limit)
    status, _, error = run_cli("cache")
    assert (status, "GANAUDIT_CACHE_LIMIT" in error) == (2, True)


@pytest.mark.parametrize(
    ("error_number", "fix"),
    [(errno.ENOSPC, "ganaudit cache --clear"), (errno.EROFS, "Set GANAUDIT_CACHE")],
)
def test_full_or_read_only_cache_error_gives_the_path_and_the_fix(
    cache_directory, small_audit_options, monkeypatch, error_number, fix
):
    def fail_to_replace(path, target):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr(Path, "replace", fail_to_replace)
    with pytest.raises(ganaudit.AuditError, match=f"{cache_directory}.*{fix}"):
        ganaudit.evaluate("train.npz", **small_audit_options)


def test_full_disk_error_gives_the_output_path(monkeypatch):
    def fail_to_sync(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fail_to_sync)
    with pytest.raises(ganaudit.AuditError, match=r"card\.md cannot be written.*Free space"):
        write_text_atomically(Path("card.md"), "text")


def test_entries_are_not_shared_between_scopes(entry_path, monkeypatch):
    monkeypatch.setattr(cache, "_key_scope", "")  # so that it is restored
    cache.set_key_scope("another project")
    assert load_cached_arrays("maths", "key") is None


def test_features_namespace_contains_only_training_and_tuning_features(
    cache_directory, small_audit_options, fast_classifier_training
):
    """The CI examples persist this namespace from jobs on the tuning split."""
    save_npz("tuning.npz", *load_fashion_mnist("holdout", slice(200, 300)))
    create_or_verify_lock(None, small_audit_options | {"tuning": "tuning.npz"}, ProgressReporter())
    shutil.rmtree(cache_directory)
    Path("holdout.npz").unlink()
    ganaudit.evaluate(
        save_npz("runs/a.npz", load_fashion_mnist("train", slice(500, 600))[0]), split="tuning"
    )
    entries = [*cache_directory.glob("features/*/*")]
    assert entries
    for entry in entries:
        with entry.open("rb") as content:
            content.seek(64)
            names, values = np.load(content), np.load(content)
        assert (names.tolist(), values.dtype, values.ndim) == (["features"], np.float32, 2)


def test_code_digest_includes_every_given_module(tmp_path):
    paths = [tmp_path / "first.py", tmp_path / "second.py"]
    modules = [SimpleNamespace(__file__=str(path)) for path in paths]
    digests = set()
    for sources in [("K = 3", "K = 3"), ("K = 5", "K = 3"), ("K = 3", "K = 5")]:
        for path, source in zip(paths, sources, strict=True):
            path.write_text(source)
        digests.add(compute_code_digest(*modules))
    assert len(digests) == 3
