"""The gate's verification of shipped files, generator code and the default lock."""

import base64
import importlib
import io
import json
import pickle
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

import ganaudit
from ganaudit.runtime.files import compute_file_digest
from tests.evaluators.networks import build_tiny_network, export_onnx
from tests.evidence import make_evidence, make_five_runs, write_card
from tests.samples import (
    FIXTURES,
    ROOT,
    copy_stored_card,
    load_fashion_mnist,
    save_image_directory,
    save_npz,
)

VALUES = np.random.default_rng(0).standard_normal((60, 50)).astype(np.float32)
WEIGHTS = safetensors.numpy.save({"weight": VALUES})
IMAGES, LABELS = load_fashion_mnist("train", slice(1000, 1060))


def write_file(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content)


def format_as_text(values):
    file = io.BytesIO()
    np.savetxt(file, values, delimiter=",")
    return file.getvalue()


@pytest.fixture
def shipped_weights():
    write_file("ship/G.pt", b"audited\0weights")
    write_card(
        ganaudit.judge(
            make_evidence(*make_five_runs(digest=compute_file_digest(Path("ship/G.pt"))))
        )
    )


UNAUDITED_FILES = {
    ".other.safetensors": WEIGHTS,
    ".cache/G.pt": WEIGHTS,
    "__pycache__/G.pyc": WEIGHTS,
    ".DS_Store": WEIGHTS,
    "weights.txt": WEIGHTS,
    "card.json": WEIGHTS,
    "LICENSE": b"MIT License\n" * 2000 + WEIGHTS,
    "utf16.txt": b"\xff\xfe" + WEIGHTS,
    "numbers.csv": format_as_text(VALUES),
    "numbers.json": json.dumps({"weight": VALUES.tolist()}, indent=2).encode(),
    "base64.txt": base64.encodebytes(WEIGHTS),
    "hex.txt": WEIGHTS.hex().encode(),
    "escaped.txt": repr(WEIGHTS).encode(),
    "pickle.txt": pickle.dumps({"weight": VALUES.tolist()}, protocol=0),
    "table.csv": b",weight\n" + format_as_text(VALUES.reshape(-1, 1)),
    "quoted.json": json.dumps([*map(str, VALUES.ravel())]).encode(),
    "base85.txt": base64.b85encode(WEIGHTS),
    "image.md": b"![](data:image/png;base64," + base64.b64encode(WEIGHTS) + b")",
    "pointer.txt": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "inference.py": b"print('unaudited code')\n",
}


@pytest.mark.parametrize("name", UNAUDITED_FILES)
def test_unaudited_weights_are_rejected_under_any_name(shipped_weights, name):
    write_file(f"ship/{name}", UNAUDITED_FILES[name])
    decision = ganaudit.gate(".", checkpoint="ship")
    assert (decision.verdict, f"ship/{name}" in decision.objections[0]) == ("fail", True)


def test_unaudited_onnx_external_data_is_rejected(shipped_weights):
    write_file("ship/other.onnx", b"")
    write_file("ship/other.onnx.data", WEIGHTS)
    assert ganaudit.gate(".", checkpoint="ship").verdict == "fail"


def test_documentation_is_accepted_under_any_name(shipped_weights):
    copy_stored_card("ship/evidence")
    image = base64.b64encode(b"\x89PNG\r\n" + WEIGHTS)
    documents = {
        ".gitattributes": b"*.pt filter=lfs\n",
        ".cache/huggingface/download/G.pt.lock": b"",
        ".DS_Store": b"\0\0\0\1Bud1".ljust(6148, b"\0"),
        "LICENSE.apache": "Copyright \xa9 the authors.".encode("cp1252"),
        "NOTICE": "Notice.\r\n".encode("utf-16"),
        "README.md": b"# Model\n![samples](data:image/png;base64," + image + b")\n",
        "manual.md": (ROOT / "docs/metrics.md").read_bytes(),
        "metrics.csv": b"step,loss\n" + format_as_text(VALUES.reshape(-1, 2)),
        "losses.log": b"# A run\nstep loss_g\n" + format_as_text(VALUES).replace(b",", b" "),
        "losses.json": json.dumps({"g_loss": VALUES.tolist()}).encode(),
        "SHA256SUMS": (b"0" * 64 + b"  G.pt\n") * 20,
        "train.log": b"\x1b[32mstep 1: loss 0.5\x1b[0m\r" * 1000,
    }
    for name, content in documents.items():
        write_file(f"ship/{name}", content)
    assert ganaudit.gate(".", checkpoint="ship").objections == []


@pytest.fixture
def shipped_samples(small_audit_options):
    save_image_directory("ship", IMAGES, LABELS)
    ganaudit.evaluate("ship", out="card", **small_audit_options)


def get_objections(checkpoint=None, **options):
    return " ".join(ganaudit.gate("card", checkpoint=checkpoint, **options).objections)


def test_sample_directory_with_weights_or_hidden_images_is_rejected(shipped_samples):
    write_file("ship/README.md", b"About")
    assert get_objections("ship") == ""
    image = next(Path("ship/bag").iterdir()).read_bytes()
    for name, content in [("G.pt", WEIGHTS), ("bag/G.txt", WEIGHTS), (".more/0.png", image)]:
        write_file(f"ship/{name}", content)
        assert f"ship/{name}" in get_objections("ship")
        Path("ship", name).unlink()


@pytest.mark.parametrize("name", ["G.pt", ".hidden/G.txt"])
def test_sample_archive_with_weights_is_rejected(shipped_samples, name):
    archive = shutil.make_archive("samples", "zip", "ship")
    assert get_objections(archive) == ""
    with zipfile.ZipFile(archive, "a") as file:
        file.writestr(name, WEIGHTS)
    assert name in get_objections(archive)


def test_npz_with_weights_or_changed_labels_is_rejected(shipped_samples):
    assert get_objections(save_npz("a.npz", IMAGES, LABELS, latents=VALUES)) == ""
    assert get_objections(save_npz("a.npz", IMAGES)) == ""
    assert "weight.npy" in get_objections(save_npz("a.npz", IMAGES, weight=VALUES.T))
    assert "other labels" in get_objections(save_npz("a.npz", IMAGES, LABELS[::-1]))


def test_gate_parses_labels_like_the_audit(shipped_samples):
    mislabeled = save_image_directory("wrong", IMAGES, np.strings.add("class_", LABELS[::-1]))
    assert "other labels" in get_objections(mislabeled)
    assert get_objections(save_image_directory("shards", IMAGES, ["000", "001"] * 30)) == ""


def test_directory_may_contain_audited_npz_and_license(shipped_samples):
    save_npz("release/samples.npz", IMAGES, LABELS)
    write_file("release/LICENSE", b"MIT")
    assert get_objections("release") == ""
    save_npz("release/more.npz", IMAGES[1:])
    assert "release/more.npz" in get_objections("release")


def test_default_lock_is_used_implicitly(shipped_samples):
    assert "lock" not in ganaudit.gate("card").unchecked
    card = json.loads(Path("card/card.json").read_text(encoding="utf-8"))
    card["evidence"]["runs"][0]["metrics"]["classifier"]["fid"]["value"] = 0.1
    Path("card/card.json").write_text(json.dumps(card))
    assert "evidence does not match entry 1" in get_objections()


def test_lock_next_to_shipped_file_is_reported_unchecked(shipped_samples):
    decision = ganaudit.gate("card", checkpoint=save_npz("a.npz", IMAGES))
    assert (decision.objections, "lock" in decision.unchecked) == ([], True)


@pytest.fixture
def audited_code(small_audit_options):
    """The generator's file imports its layers from a sibling module."""
    write_file("src/model.py", b"from layers import Generator\n")
    write_file("src/layers.py", (FIXTURES / "model.py").read_bytes())
    write_file("src/train.py", b"raise SystemExit('never imported')\n")
    write_file("ship/G.safetensors", (FIXTURES / "good/seed0.safetensors").read_bytes())
    ganaudit.evaluate("ship", generator="src/model.py:Generator", out="card", **small_audit_options)


@pytest.mark.parametrize("name", ["model.py", "layers.py"])
def test_code_changed_after_audit_is_rejected(audited_code, run_cli, name):
    write_file("src/train.py", b"print('changed')\n")
    path = Path("src", name)
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert "Verified: the generator's code" in run_cli("gate", "card")[1]
    path.write_bytes(path.read_bytes() + b"Generator.forward = None\n")
    exit_code, output, _ = run_cli("gate", "card")
    assert (exit_code, f"src/{name}" in output) == (1, True)


def test_moved_code_is_located_by_option_or_reported_unchecked(audited_code):
    Path("src").rename("moved")
    assert "generator" in ganaudit.gate("card").unchecked
    assert "generator" not in ganaudit.gate("card", generator="moved/model.py:G").unchecked
    Path("ganaudit.toml").write_text('generator = "moved/model.py:Generator"')
    assert "generator" not in ganaudit.gate("card").unchecked
    write_file("moved/other.py", b"raise SystemExit('never imported')\n")
    assert "moved/other.py" in get_objections(generator="moved/other.py:Generator")


def test_card_records_exactly_the_generator_imports(small_audit_options, monkeypatch):
    write_file(
        "entry.py", b"import sys\nsys.path.append('nested')\nfrom nested_net import Generator\n"
    )
    write_file(
        "nested/nested_net.py", b"from sizes import WIDTH\n" + (FIXTURES / "model.py").read_bytes()
    )
    write_file("sizes.py", b"WIDTH = 1\n")
    write_file("unrelated.py", b"")
    monkeypatch.syspath_prepend(Path.cwd())
    for name in ("sizes", "unrelated"):  # as the script that calls ganaudit may have done
        importlib.import_module(name)
    weights = FIXTURES / "good/seed0.safetensors"
    card = ganaudit.evaluate(
        weights, generator="entry.py:Generator", out="card", **small_audit_options
    )
    assert [code_file.path for code_file in card.evidence.code] == [
        "entry.py",
        "nested/nested_net.py",
        "sizes.py",
    ]
    write_file("nested/nested_net.py", b"")
    for options in ({}, {"generator": "entry.py:Generator"}, {"code": "nested"}):
        assert "nested/nested_net.py" in get_objections(**options)


def test_shipped_code_must_match_audited_code(audited_code):
    Path("src/train.py").unlink()
    shutil.copytree("src", "ship", dirs_exist_ok=True)
    shutil.rmtree("src")
    decision = ganaudit.gate("card", checkpoint="ship")
    assert (decision.objections, decision.unchecked) == ([], ["key"])
    assert "ship/model.py" in get_objections("ship/model.py")
    write_file("ship/layers.py", b"class Generator: pass\n")
    assert "ship/layers.py" in get_objections("ship")


def test_failing_samples_still_fail_with_weak_evaluator(fixture_lock):
    mean_pixel = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    weak_evaluator = export_onnx(mean_pixel, "weak.onnx")
    images = load_fashion_mnist("train", slice(600))[0]
    scrambled = (
        np.random.default_rng(0).permuted(images.reshape(600, -1), axis=1).reshape(images.shape)
    )
    Path("policy.toml").write_text('extends = "checkpoint"\nskip = ["mode_coverage"]')
    options = {"lock": fixture_lock, "policy": "policy.toml"}
    card = ganaudit.evaluate(
        save_npz("runs/a.npz", scrambled), evaluator=weak_evaluator, out="card", **options
    )
    assert card.evidence.runs[0].metrics.keys() == {"weak.onnx", "classifier"}
    assert card.verdict == ganaudit.gate("card", **options).verdict == "fail"


def test_locked_evaluator_keeps_its_input_scale(small_audit_options):
    save_npz("runs/a.npz", IMAGES)
    ganaudit.evaluate(
        "runs", **small_audit_options | {"evaluator": export_onnx(build_tiny_network(), "a.onnx")}
    )
    card = ganaudit.evaluate(
        "runs", evaluator=export_onnx(build_tiny_network(1), "b.onnx"), evaluator_input="imagenet"
    )
    scales = {
        evaluator.name: evaluator.preprocessing.split("; ")[-1]
        for evaluator in card.evidence.protocol.evaluators
    }
    assert (scales["a.onnx"], scales["b.onnx"]) == (
        "values from 0 to 1",
        "ImageNet mean and deviation",
    )
