import copy
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from ganaudit.evaluators import base
from ganaudit.evaluators.classifier import ClassifierEvaluator
from ganaudit.evaluators.registry import (
    PRETRAINED_EVALUATORS,
    create_custom_evaluator,
    create_pretrained_evaluator,
)
from ganaudit.runtime.errors import AuditError
from tests.evaluators.networks import build_tiny_network, export_onnx
from tests.evaluators.test_custom import CPU, IMAGES, TIMM_SPEC, save_timm_weights
from tests.samples import FIXTURES

WORKER_SCRIPT = """
import pickle, sys
evaluators, images = pickle.load(sys.stdin.buffer)
assert "timm" not in sys.modules
pickle.dump([evaluator.embed_images(images) for evaluator in evaluators], sys.stdout.buffer)
"""


@pytest.mark.parametrize("name", PRETRAINED_EVALUATORS)
def test_pretrained_evaluator_is_pickled_without_its_network_or_device(name, monkeypatch):
    evaluator = create_pretrained_evaluator(name, CPU)
    evaluator.network = lambda pixels: pixels  # a lambda cannot be pickled
    pickled = pickle.dumps(evaluator)
    monkeypatch.setattr(base, "get_default_device", lambda: torch.device("meta"))
    restored = pickle.loads(pickled)
    assert len(pickled) < 2000
    assert (restored.protocol, restored.device.type) == (evaluator.protocol, "meta")
    assert copy.deepcopy(evaluator).device == CPU


def test_local_weights_are_used_if_present_and_otherwise_fetched():
    pinned_path = create_pretrained_evaluator("dinov2-s", CPU).weights_path
    local_path = Path(shutil.copy(pinned_path, "local")).resolve()
    pickled = pickle.dumps(create_pretrained_evaluator("dinov2-s", CPU, local_path))
    assert pickle.loads(pickled).weights_path == local_path
    local_path.unlink()
    assert pickle.loads(pickled).weights_path == pinned_path


def test_another_process_gives_the_same_features_without_the_model_files():
    files = [Path(export_onnx(build_tiny_network(), "net.onnx")), save_timm_weights(7)[1]]
    evaluators = [
        ClassifierEvaluator(
            (FIXTURES / "ganaudit.lock" / "classifier.safetensors").read_bytes(), CPU
        ),
        create_custom_evaluator("net.onnx", CPU, scale="-1:1"),
        create_custom_evaluator(TIMM_SPEC, CPU, files[1]),
    ]
    expected_features = [evaluator.embed_images(IMAGES[:3]) for evaluator in evaluators]
    pickled = pickle.dumps((evaluators, IMAGES[:3]))
    for file in files:
        file.unlink()

    result = subprocess.run(
        [sys.executable, "-c", WORKER_SCRIPT],
        input=pickled,
        stdout=subprocess.PIPE,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        check=True,
    )

    for actual, expected in zip(pickle.loads(result.stdout), expected_features, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5)


def test_unpickling_rejects_a_different_protocol(monkeypatch):
    evaluator = create_pretrained_evaluator("inception-tv", CPU)
    pickled = pickle.dumps(evaluator)
    monkeypatch.setattr(type(evaluator), "preprocessing", "that of another version")
    with pytest.raises(AuditError, match="inception-tv has different weights or preprocessing"):
        pickle.loads(pickled)
