import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load

from ganaudit.evaluators.classifier import (
    ClassifierEvaluator,
    LabelledImages,
    SmallCNN,
    train_network,
)
from ganaudit.project.evaluators import train_classifier
from ganaudit.runtime.progress import ProgressReporter
from tests import samples
from tests.samples import load_fashion_mnist


@pytest.fixture
def classifier(fixture_lock):
    return ClassifierEvaluator(
        (fixture_lock / "classifier.safetensors").read_bytes(), torch.device("cpu")
    )


def test_classifier_is_accurate_on_the_holdout(classifier):
    images, labels = load_fashion_mnist("holdout")
    logits = classifier.compute_logits(
        classifier.embed_images(images[..., None].repeat(3, axis=-1))
    )
    assert (np.unique(labels)[logits.argmax(axis=1)] == labels).mean() > 0.85


def test_features_match_the_trained_network_under_autocast(classifier):
    images = load_fashion_mnist("holdout", slice(8))[0][..., None].repeat(3, axis=-1)
    state = load(classifier.weights)
    network = SmallCNN(int(state.pop("side")), len(state["head.bias"])).eval().requires_grad_(False)
    network.load_state_dict(state)
    with torch.autocast("cpu"):
        features = classifier.embed_images(images)
    np.testing.assert_allclose(features, network(torch.from_numpy(images)), rtol=0, atol=2e-5)


def test_features_do_not_depend_on_the_batch(classifier):
    images = load_fashion_mnist("holdout", slice(131))[0][..., None].repeat(3, axis=-1)
    split_features = np.concatenate(
        [classifier.embed_images(part) for part in np.split(images, [1, 50])]
    )
    assert np.allclose(classifier.embed_images(images), split_features, atol=1e-4)


def test_changed_labels_invalidate_the_cached_classifier(
    fast_classifier_training,
):
    def train_weights(labels):
        dataset = samples.load_dataset(
            samples.save_npz("train.npz", load_fashion_mnist("train", slice(40))[0], labels)
        )
        return train_classifier(
            dataset, ["cat", "dog"], torch.device("cpu"), ProgressReporter()
        ).weights

    assert train_weights(["cat", "dog"] * 20) != train_weights(["dog", "cat"] * 20)


@pytest.mark.parametrize("step_count", [5, 20])
def test_training_is_reproducible_and_updates_the_weights(step_count):
    images = load_fashion_mnist("train", slice(40))[0][..., None].repeat(3, axis=-1)
    datasets = [LabelledImages(images, np.arange(40) % 2)]

    def train_head(**options):
        device = torch.device("cpu")
        return train_network(datasets, 2, step_count, device, lambda _: None, **options).head.weight

    assert torch.equal(train_head(), train_head())
    assert not torch.equal(train_head(), train_head(update_weights=False))


def test_training_without_weight_updates_does_not_import_dynamo():
    script = """
import sys, numpy as np, torch
from ganaudit.evaluators.classifier import LabelledImages, train_network
dataset = LabelledImages(np.zeros((2, 16, 16, 3), np.uint8), np.arange(2))
train_network([dataset], 2, 1, torch.device("cpu"), lambda _: None, update_weights=False)
assert "torch._dynamo" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
