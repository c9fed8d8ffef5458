import re

import numpy as np
import pytest
import torch

from ganaudit.evaluators import base, pretrained
from ganaudit.evaluators.classifier import CLASSIFIER_NAME
from ganaudit.evaluators.registry import (
    PRETRAINED_EVALUATORS,
    create_custom_evaluator,
    create_pretrained_evaluator,
)
from ganaudit.runtime.errors import AuditError

CPU = torch.device("cpu")
IMAGES = np.random.default_rng(0).integers(0, 256, (5, 4, 6, 3), dtype=np.uint8)


def get_precisions():
    return torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision


class MeanColourEvaluator(pretrained.PretrainedEvaluator):
    name = "mean-colour"
    weights = PRETRAINED_EVALUATORS["dinov2-s"].weights
    preprocessing = "none"
    feature_count = 3
    batch_size = 2

    def __init__(self):
        super().__init__(CPU)
        self.batch_sizes = []

    def preprocess_pixels(self, pixels):
        self.batch_sizes.append(len(pixels))
        self.precisions = get_precisions()
        return pixels.mean((2, 3))

    def build_network(self):
        return lambda colours: colours @ torch.eye(3)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "images",
    [IMAGES, IMAGES[:0], IMAGES[::-1, :, ::2], np.broadcast_to(IMAGES[..., :1], IMAGES.shape)],
    ids=["a partial batch", "none", "strided", "read-only"],
)
def test_any_array_layout_is_embedded_in_order(images):
    features = MeanColourEvaluator().embed_images(images)
    assert features.dtype == np.float32
    np.testing.assert_allclose(features, images.mean((1, 2)), rtol=1e-6)


def test_large_images_reduce_the_batch_size(monkeypatch):
    monkeypatch.setattr(base, "MAX_BATCH_PIXELS", 10)
    evaluator = MeanColourEvaluator()
    evaluator.embed_images(IMAGES)
    assert evaluator.batch_sizes == [1] * 5


def test_batches_are_moved_to_the_device():
    results = base.PixelBatcher(3, torch.device("meta")).map_batches(lambda pixels: pixels, IMAGES)
    assert [(len(batch), batch.device.type) for batch in results] == [(3, "meta"), (2, "meta")]


def build_memory_limited_network(max_batch_size, batch_sizes):
    def network(inputs):
        batch_sizes.append(len(inputs))
        if len(inputs) > max_batch_size:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return inputs

    return network


def test_out_of_memory_halves_the_batch_size_permanently(monkeypatch):
    monkeypatch.setattr(MeanColourEvaluator, "batch_size", 8)
    evaluator = MeanColourEvaluator()
    batch_sizes = []
    evaluator.network = build_memory_limited_network(2, batch_sizes)
    for _ in range(2):
        np.testing.assert_allclose(evaluator.embed_images(IMAGES), IMAGES.mean((1, 2)), rtol=1e-6)
    assert batch_sizes == [5, 4, 2, 2, 1, 2, 2, 1]


def test_out_of_memory_halves_the_batch_size_of_a_custom_evaluator():
    network = build_memory_limited_network(2, [])
    features = create_custom_evaluator(
        lambda x: network(x).mean((2, 3)), CPU, scale="0:255"
    ).embed_images(IMAGES)
    np.testing.assert_allclose(features, IMAGES.mean((1, 2)), rtol=1e-5)


def test_out_of_memory_for_one_image_raises_an_actionable_error():
    evaluator = MeanColourEvaluator()
    evaluator.network = build_memory_limited_network(0, [])
    with pytest.raises(
        AuditError, match=r"Insufficient GPU memory to embed a single image.*--device"
    ):
        evaluator.embed_images(IMAGES)


def test_reduced_precision_is_disabled_and_then_restored():
    evaluator, initial_precisions = MeanColourEvaluator(), get_precisions()
    with torch.autocast("cpu"):
        features = evaluator.embed_images(IMAGES)
    np.testing.assert_allclose(features, IMAGES.mean((1, 2)), rtol=1e-6)
    assert evaluator.precisions == ("ieee", "ieee")
    assert get_precisions() == initial_precisions


def test_unknown_evaluator_error_lists_the_valid_names():
    with pytest.raises(AuditError, match=r"inception\. Choose from inception-tv, inception-2015"):
        create_pretrained_evaluator("inception", CPU)


def test_evaluator_flag_help_lists_only_registered_evaluators(run_cli):
    """The help is written in `schema.options`, which cannot import the registry."""
    help_text = " ".join(run_cli("score", "--help")[1].replace("│", " ").split())
    listed_names = re.search("The feature extractor, such as (.*?), timm:NAME", help_text)[1].split(
        ", "
    )
    assert set(listed_names) <= {*PRETRAINED_EVALUATORS, CLASSIFIER_NAME}
