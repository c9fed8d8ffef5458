import shutil
from pathlib import Path

import pytest

from ganaudit import AuditError, evaluate, selftest
from tests.evaluators.networks import build_tiny_network, export_onnx
from tests.samples import load_fashion_mnist, save_npz


@pytest.fixture
def data_options(small_audit_options):
    save_npz("runs/seed0.npz", load_fashion_mnist("train", slice(1000, 1200))[0])
    return {
        "train": small_audit_options["train"],
        "holdout": small_audit_options["holdout"],
        "no_labels": True,
    }


def test_lock_restores_its_onnx_evaluator_and_input_range(data_options, run_cli, monkeypatch):
    file = Path(export_onnx(build_tiny_network(), "nets/skin.onnx")).absolute()
    flags = ["--train", "train.npz", "--holdout", "holdout.npz", "--no-labels"]
    assert run_cli("lock", *flags, "--evaluator", file, "--evaluator-input", "imagenet")[0] == 0
    monkeypatch.chdir("runs")
    card = evaluate("seed0.npz", lock="../ganaudit.lock")
    [protocol] = card.evidence.protocol.evaluators
    assert list(card.evidence.runs[0].metrics) == [protocol.name] == ["skin.onnx"]
    assert protocol.preprocessing.endswith("ImageNet mean and deviation")
    assert "nets" not in card.model_dump_json()


def test_lock_rejects_other_onnx_weights_or_input_range(data_options):
    first = evaluate(
        "runs", evaluator=export_onnx(build_tiny_network(), "nets/skin.onnx"), **data_options
    )
    with pytest.raises(
        AuditError, match=r"values from -1 to 1\) is not the evaluator that the lock"
    ):
        evaluate("runs", evaluator_input="-1:1")
    shutil.move("nets", "moved")
    with pytest.raises(AuditError, match=r"does not exist.*--weights skin\.onnx=FILE"):
        evaluate("runs")
    export_onnx(build_tiny_network(1), "nets/skin.onnx")
    with pytest.raises(AuditError, match=r"not the evaluator that.*--weights skin\.onnx=FILE"):
        evaluate("runs")
    repeated = evaluate("runs", weights="skin.onnx=moved/skin.onnx")
    assert repeated.evidence.runs[0].metrics == first.evidence.runs[0].metrics


def test_lock_requires_its_module_with_the_same_weights(data_options):
    first = evaluate("runs", evaluator=build_tiny_network(), **data_options)
    for options in (
        {},
        {"evaluator": export_onnx(build_tiny_network(), "other.onnx")},
    ):  # the clusters need it too
        with pytest.raises(AuditError, match=r"is a Python object.*evaluator=\[Sequential\]"):
            evaluate("runs", **options)
    with pytest.raises(AuditError, match="not the evaluator that the lock was created with"):
        evaluate("runs", evaluator=build_tiny_network(1))
    assert (
        evaluate("runs", evaluator=build_tiny_network()).evidence.protocol
        == first.evidence.protocol
    )


def test_duplicate_evaluator_names_are_rejected(data_options):
    files = [export_onnx(build_tiny_network(seed), f"{seed}/net.onnx") for seed in (0, 1)]
    with pytest.raises(AuditError, match=r"the same name, net\.onnx"):
        evaluate("runs", evaluator=files, **data_options)
    assert not Path("ganaudit.lock").exists()


def test_selftest_uses_the_locked_custom_evaluator(data_options):
    evaluate("runs", evaluator=export_onnx(build_tiny_network(), "nets/skin.onnx"), **data_options)
    assert selftest(samples=60).evaluators == ["skin.onnx"]
    export_onnx(build_tiny_network(1), "nets/skin.onnx")
    with pytest.raises(AuditError, match="not the evaluator that the lock was created with"):
        selftest(samples=60)
