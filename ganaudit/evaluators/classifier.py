"""The `classifier` evaluator: a small CNN, and the recipe that trains it on the training split.

The downstream utility test trains the same network with the same recipe.
"""

import logging
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, Self, cast

import numpy as np
import torch
from safetensors.torch import load, save
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import fuse_conv_bn_eval

from ganaudit.data.pixels import resize_images
from ganaudit.evaluators.base import EvaluatorFactory, PixelBatcher, SerializableEvaluator
from ganaudit.runtime.arrays import Array, FeatureMatrix, Images
from ganaudit.runtime.devices import handle_out_of_memory, use_full_float32
from ganaudit.runtime.files import compute_bytes_digest
from ganaudit.runtime.progress import ProgressCallback
from ganaudit.schema.evidence import EvaluatorIdentity

logger = logging.getLogger(__name__)

CLASSIFIER_NAME = "classifier"
CLASSIFIER_FEATURE_COUNT = 128

TRAINING_RECIPE = "cnn 2"  # part of cache keys: change it when the network or its training changes
TRAINING_BATCH_SIZE = 64
_MAX_LEARNING_RATE = 8e-3
_WEIGHT_DECAY = 0.05


class ClassifierEvaluator(SerializableEvaluator):
    """A trained `SmallCNN`. Its features are the activations of the penultimate layer.

    Attributes:
        weights: The safetensors file that a lock stores: the state dict and the input `side`.
    """

    @handle_out_of_memory("load the classifier")
    def __init__(self, weights: bytes, device: torch.device) -> None:
        state = load(weights)
        side = int(state.pop("side"))
        self.weights = weights
        self.input_size = self._size = side, side
        self.protocol = EvaluatorIdentity(
            name=CLASSIFIER_NAME,
            weights=compute_bytes_digest(weights),
            preprocessing=f"Pillow bicubic to {side} x {side}, x / 127.5 - 1",
        )
        self._device = device
        self._batcher = PixelBatcher(64 if device.type == "cpu" else 1024, device)
        with torch.device("meta"):
            self._network = SmallCNN(side, class_count=len(state["head.bias"]))
        self._network.load_state_dict(state, assign=True)
        self._network.eval().requires_grad_(False).fold_batch_norms()
        self._network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    @classmethod
    def from_network(cls, network: SmallCNN, side: int, device: torch.device) -> Self:
        """Create the evaluator from a `network` that was trained on `side` x `side` images."""
        state = {name: tensor.cpu().contiguous() for name, tensor in network.state_dict().items()}
        return cls(save({**state, "side": torch.tensor(side)}), device)

    def embed_images(self, images: Images) -> FeatureMatrix:
        if not len(images):
            return np.empty((0, CLASSIFIER_FEATURE_COUNT), np.float32)
        images = resize_images(images, self._size)
        with use_full_float32():
            batches = list(self._batcher.map_batches(self._embed_batch, images))
            return torch.cat(batches).cpu().numpy()

    def _embed_batch(self, pixels: Tensor) -> Tensor:
        features: Tensor = self._network(pixels.permute(0, 2, 3, 1).contiguous())
        return features

    def compute_logits(self, features: FeatureMatrix) -> FeatureMatrix:
        with use_full_float32(), handle_out_of_memory("classify the images"):
            logits = self._network.head(torch.tensor(features, device=self._device))
        return np.asarray(logits.cpu())

    def get_factory(self) -> EvaluatorFactory:
        return partial(ClassifierEvaluator, self.weights)


class SmallCNN(nn.Module):
    """Four convolutions and a linear layer (`trunk`), followed by a linear classifier (`head`)."""

    def __init__(self, side: int, class_count: int) -> None:
        super().__init__()
        stride = 2 if side <= 40 else 4  # keeps the cost nearly independent of the input size
        self.trunk = nn.Sequential(
            _build_conv_block(3, 32, kernel_size=stride + 2, stride=stride),
            _build_conv_block(32, 32),
            nn.MaxPool2d(2),
            _build_conv_block(32, 64),
            _build_conv_block(64, 64),
            nn.AdaptiveAvgPool2d(4),
            nn.Flatten(),
            nn.Linear(64 * 4 * 4, CLASSIFIER_FEATURE_COUNT, bias=False),
            nn.BatchNorm1d(CLASSIFIER_FEATURE_COUNT),
            nn.ReLU(),
        )
        self.head = nn.Linear(CLASSIFIER_FEATURE_COUNT, class_count)

    def forward(self, images: Tensor) -> Tensor:
        """Return the `trunk` features of (count, side, side, 3) `images` in [0, 255]."""
        features: Tensor = self.trunk(images.permute(0, 3, 1, 2) / 127.5 - 1)
        return features

    def fold_batch_norms(self) -> None:
        """Fuse each batch norm into its convolution. The network then supports only inference."""
        for block in self.trunk:
            if isinstance(block, nn.Sequential):
                convolution, batch_norm = cast("tuple[nn.Conv2d, nn.BatchNorm2d]", tuple(block[:2]))
                block[0] = fuse_conv_bn_eval(convolution, batch_norm)
                block[1] = nn.Identity()

    def remove_last_class(self) -> None:
        """Remove the last output of `head`."""
        self.head.weight.data = self.head.weight[:-1]
        self.head.bias.data = self.head.bias[:-1]


def _build_conv_block(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1
) -> nn.Module:
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))


class LabelledImages(NamedTuple):
    """Square uint8 images and their class indices."""

    images: Images
    labels: Array


def get_training_step_count(image_count: int) -> int:
    """Return the step count of eight epochs of `image_count` images, clipped to [300, 2500].

    The upper bound limits training to about two minutes.
    """
    return int(np.clip(8 * image_count // TRAINING_BATCH_SIZE, 300, 2500))


@handle_out_of_memory("train a classifier")
def train_network(
    datasets: Sequence[LabelledImages],
    class_count: int,
    step_count: int,
    device: torch.device,
    advance: ProgressCallback,
    *,
    seed: int = 0,
    flip: bool = False,
    update_weights: bool = True,
) -> SmallCNN:
    """Train a `SmallCNN` with AdamW and a one-cycle schedule, and return it in eval mode.

    Args:
        datasets: The training data, sampled as `_compute_sampling_probabilities` describes.
        class_count: The number of outputs.
        step_count: The number of batches.
        device: The device to train on.
        advance: Called with 1 after each step.
        seed: Seeds the initialisation, the batches and the augmentation.
        flip: Whether the augmentation includes random horizontal flips.
        update_weights: If False, only the forward and backward passes run. A caller that only
            times the steps thus avoids `torch.optim`, which takes a second to import dynamo.
    """
    logger.debug("Training for %d steps on %d classes, seed %d", step_count, class_count, seed)
    rng = np.random.default_rng(seed)
    images = np.concatenate([dataset.images for dataset in datasets])
    labels = np.concatenate([dataset.labels for dataset in datasets])
    probabilities = _compute_sampling_probabilities(datasets)
    batch_indices = rng.choice(len(images), (step_count, TRAINING_BATCH_SIZE), p=probabilities)

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = SmallCNN(images.shape[1], class_count)
    network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    if update_weights:
        optimizer = torch.optim.AdamW(network.parameters(), weight_decay=_WEIGHT_DECAY, fused=True)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, _MAX_LEARNING_RATE, total_steps=step_count
        )

    with use_full_float32(), torch.enable_grad():
        for indices in batch_indices:
            batch = torch.from_numpy(_augment_images(images[indices], rng, flip)).to(device)
            targets = torch.from_numpy(labels[indices]).to(device)
            network.zero_grad()
            F.cross_entropy(network.head(network(batch)), targets).backward()
            if update_weights:
                optimizer.step()
                scheduler.step()
            advance(1)
    return network.eval().requires_grad_(False)


def _compute_sampling_probabilities(datasets: Sequence[LabelledImages]) -> Array:
    """Return the probability of drawing each image of the concatenated `datasets`.

    Within a dataset all classes are equally likely, so the logits are log likelihoods. Datasets are
    weighted by their size, capped at the size of the first.
    """
    dataset_weights = []
    for _, labels in datasets:
        class_balanced = 1 / np.bincount(labels)[labels] / len(np.unique(labels))
        dataset_weights.append(class_balanced * min(len(labels), len(datasets[0].labels)))
    weights = np.concatenate(dataset_weights)
    probabilities: Array = weights / weights.sum()
    return probabilities


def _augment_images(images: Images, rng: np.random.Generator, flip: bool) -> Images:
    """Return `images` translated randomly by up to 1/28 of the side, and flipped if `flip`.

    `rng` draws each image's translation, and its horizontal flip with probability 0.5.
    """
    count, side = images.shape[:2]
    max_shift = max(1, side // 28)
    shifts = rng.integers(-max_shift, max_shift + 1, (2, count, 1))
    rows, columns = (np.arange(side) + shifts).clip(0, side - 1)
    if flip:
        columns = np.where(rng.random((count, 1)) < 0.5, columns, columns[:, ::-1])
    image_indices = np.arange(count)[:, None, None]
    augmented: Images = images[image_indices, rows[:, :, None], columns[:, None, :]]
    return augmented
