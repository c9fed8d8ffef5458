"""Tests that need no server: file selection, tar packing and extraction, and token handling."""

import io
import sys
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ganaudit import AuditError
from ganaudit.runtime.files import walk_files
from ganaudit.service.client import parse_server_url
from ganaudit.service.messages import SubmissionError
from ganaudit.service.packing import build_upload_manifest, stream_tar
from ganaudit.service.upload import extract_upload
from tests.samples import copy_stored_card
from tests.service.harness import build_tar

TORCH_FILE_PREFIX = b"PK\3\4archive/data.pkl torch."

TRAINING_LOG = b"step,d_loss,g_loss\n" + b"".join(b"%d,1.1,0.7\n" % step for step in range(20))


def write_runs(files):
    """Write `files` into runs/. An integer means a fake torch checkpoint with that much padding."""
    for name, content in files.items():
        Path("runs", name).parent.mkdir(parents=True, exist_ok=True)
        Path("runs", name).write_bytes(
            TORCH_FILE_PREFIX + bytes(content) if isinstance(content, int) else content
        )
    return Path("runs")


def list_uploaded_files(checkpoints, snapshot=None, skip=()):
    return {path.as_posix() for path in build_upload_manifest(checkpoints, snapshot, skip).files}


def test_dcgan_upload_contains_only_the_last_generator_and_its_log():
    files = {
        f"net{network}_epoch_{epoch}.pth": ord(network) for network in "GD" for epoch in range(20)
    }
    other_files = {"main.py": b"1", "fake_samples_epoch_019.png": b"1", "passwords.txt": b"hunter2"}
    runs = write_runs(
        files
        | other_files
        | {"optimizerG.pth": 900, "losses.csv": TRAINING_LOG, "labels.csv": b"1"}
    )
    assert list_uploaded_files(runs) == {"netG_epoch_19.pth", "losses.csv"}
    assert list_uploaded_files(runs, "7") == {"netG_epoch_7.pth", "losses.csv"}
    assert list_uploaded_files(runs / "netG_epoch_3.pth") == {"netG_epoch_3.pth", "losses.csv"}
    archive = b"".join(stream_tar(build_upload_manifest(runs, None)))
    assert (b"netG_epoch_3.pth" in archive, b"passwords" in archive) == (True, False)


@pytest.mark.parametrize(
    "files",
    [
        dict.fromkeys(["a.pt", "b.pt", "c.pt", "d.pt"], 100),
        {"seed0.pt": 100, "seed1_opt.pt": 200},
        {"seed0/G.pt": 100, "seed1/samples.npz": b"1"},
        {"seed0/part_0.zip": b"1", "seed0/part_1.zip": b"1", "seed0/metadata.csv": b"1"},
        {"cat/0.png": b"1", "dog/0.png": b"1", "metadata.csv": b"1"},
        {"a-images-idx3-ubyte": b"1", "a-labels-idx1-ubyte": b"1"},
        {"pytorch_model.bin": 100},
    ],
    ids=lambda files: " ".join(files),
)
def test_every_file_that_could_be_a_run_is_uploaded(files):
    assert list_uploaded_files(write_runs(files)) == set(files)


def test_real_data_and_symlinked_logs_are_not_uploaded():
    Path("elsewhere.csv").write_bytes(TRAINING_LOG)
    runs = write_runs({"seed0/0.png": b"1", "holdout/0.png": b"1"})
    (runs / "log.csv").symlink_to(Path("elsewhere.csv").resolve())
    assert list_uploaded_files(runs, skip=[runs / "holdout"]) == {"seed0/0.png"}


def test_real_image_names_are_not_uploaded():
    real_data = {"real/smith.png": b"1", "labels.csv": b"file,label\nsmith.png,1"}
    runs = write_runs(real_data | {"G_ema_step1.pt": 100, "G_step2.pt": 100})
    (runs / "debug.log").symlink_to("missing.log")
    assert list_uploaded_files(runs) == {"G_ema_step1.pt"}
    assert list_uploaded_files(write_runs({"samples.npz": b"1"}) / "samples.npz") == {"samples.npz"}
    assert b"smith" not in b"".join(stream_tar(build_upload_manifest(runs, None)))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"seed0/G.pt": 100, "seed1/train.py": b"1"}, "seed1 is named as a seed"),
        ({"seed0/G.pt": 100, "seed1/G.pkl": b"\x80\4torch."}, r"G\.pkl is a pickle"),
        ({"G_1.pkl": 100, "G_2.pkl": 100}, "is ambiguous"),
        ({"seed0/0.png": b"1", "seed0/1.heic": b"1"}, "unsupported format"),
    ],
)
def test_files_that_would_be_silently_dropped_raise_before_the_upload(files, message):
    with pytest.raises(AuditError, match=message):
        build_upload_manifest(write_runs(files), None)


@given(st.lists(st.text("./\\ab\0é", min_size=1, max_size=8), max_size=4), st.integers(0, 6000))
def test_extract_upload_stays_inside_its_directory_or_raises(names, length):
    upload = build_tar({f"{name}.png": b"png" for name in names})[:length]
    with TemporaryDirectory() as root:
        destination = Path(root, "a/b/c/upload")
        try:
            extract_upload(io.BytesIO(upload), destination, 3)
        except SubmissionError:
            pass
        else:
            assert len(names) <= 3
        assert all(destination in file.parents for file in walk_files(Path(root)))


@pytest.mark.parametrize("flag", ["--policy=privacy", "--trust-code", "--split=tuning", "--sign=k"])
def test_server_side_flags_are_rejected_and_leave_no_stale_card(run_cli, flag):
    copy_stored_card(".")
    exit_code, _, stderr = run_cli("evaluate", "runs", "--server", "", "--out", ".", flag)
    assert (exit_code, Path("card.json").exists()) == (2, False)
    assert f"Remove {flag.partition('=')[0]}." in stderr


def test_dry_run_lists_the_upload_without_a_server(run_cli):
    exit_code, stdout, stderr = run_cli(
        "evaluate", write_runs({"G.pt": 1, "D.pt": 9}), "--server=", "--dry-run"
    )
    assert (exit_code, stdout, "discriminators and optimisers: D.pt" in stderr) == (
        0,
        "G.pt\n",
        True,
    )


def test_plain_http_is_allowed_only_on_loopback():
    for address in ("http://localhost:1", "http://[::1]:1", "https://audit.invalid"):
        assert parse_server_url(address) == address
    for address in ("http://audit.invalid", "http://127.0.0.1.invalid", "http://localhost.invalid"):
        with pytest.raises(AuditError, match="unencrypted"):
            parse_server_url(address)


def test_token_is_read_from_the_environment_and_not_sent_to_redirects(run_cli, monkeypatch):
    requests = []

    class RedirectHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append((self.path, self.headers["Authorization"]))
            self.send_response(307)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), RedirectHandler) as mock:
        threading.Thread(target=mock.serve_forever, args=[0.01]).start()
        evaluate = ["evaluate", "runs", "--server", f"http://127.0.0.1:{mock.server_port}"]
        monkeypatch.delenv("GANAUDIT_TOKEN", raising=False)
        stderr_without_token = run_cli(*evaluate)[2]
        monkeypatch.setenv("GANAUDIT_TOKEN", "secret\r\n")
        stderr_with_token = run_cli(*evaluate)[2]
        mock.shutdown()
    assert ("Set GANAUDIT_TOKEN" in stderr_without_token, "redirects to" in stderr_with_token) == (
        True,
        True,
    )
    assert requests == [("/api/project", "Bearer secret")]


def test_serve_names_its_missing_extra(run_cli, monkeypatch):
    monkeypatch.delitem(sys.modules, "ganaudit.service.server", raising=False)
    monkeypatch.delattr("ganaudit.service.server", raising=False)
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "ganaudit[service]" in run_cli("serve")[2]


def build_single_member_tar(tar_format, **header_fields):
    member = tarfile.TarInfo("a.png")
    for field, value in header_fields.items():
        setattr(member, field, value)
    return member.tobuf(tar_format) + bytes(2**16)


@pytest.mark.parametrize("position", ["first", "second"])
@pytest.mark.parametrize(
    "archive",
    [
        build_single_member_tar(tarfile.GNU_FORMAT, name="a" * 2**14 + ".png"),
        build_single_member_tar(tarfile.PAX_FORMAT, pax_headers={"comment": "a" * 2**14}),
        build_single_member_tar(tarfile.GNU_FORMAT, type=tarfile.DIRTYPE, size=2**15),
    ],
    ids=["long name", "pax header", "directory with data"],
)
def test_extract_upload_rejects_oversized_headers(archive, position):
    prefix = tarfile.TarInfo("b.png").tobuf() if position == "second" else b""
    with pytest.raises(SubmissionError, match="not a complete"):
        extract_upload(io.BytesIO(prefix + archive), Path("upload"), 3)


def test_extract_upload_accepts_a_header_at_the_limit_and_a_large_file():
    header = tarfile.TarInfo("b.png")
    header.pax_headers = {"comment": "a" * (2**14 - 20)}
    archive = header.tobuf() + build_tar({"a.png": bytes(3 << 20)})
    extract_upload(io.BytesIO(archive), Path("upload"), 3)
    assert Path("upload/a.png").stat().st_size == 3 << 20


@pytest.mark.parametrize("extent_count", [1, 10**5])
def test_extract_upload_rejects_sparse_files_without_reading_a_long_map(extent_count):
    sparse_map = b"%d\n" % extent_count + b"0\n1\n" * extent_count
    header = tarfile.TarInfo("a.png")
    header.size = len(sparse_map)
    header.pax_headers = {"GNU.sparse.major": "1", "GNU.sparse.minor": "0"}
    upload = io.BytesIO(header.tobuf() + sparse_map + bytes(2**12))
    with pytest.raises(SubmissionError):
        extract_upload(upload, Path("upload"), 3)
    assert upload.tell() < 2**15


def test_extract_upload_rejects_a_duplicate_member():
    archive = tarfile.TarInfo("a.png").tobuf() + build_tar({"a.png": b"png"})
    with pytest.raises(SubmissionError, match="cannot be stored"):
        extract_upload(io.BytesIO(archive), Path("upload"), 3)
