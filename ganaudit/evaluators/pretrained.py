"""The base class of pretrained evaluators, with their pinned weights and their CPU runtime."""

import logging
import shutil
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import ClassVar
from urllib.request import urlopen

import numpy as np
import torch
from torch import Tensor

from ganaudit import evaluators
from ganaudit.evaluators.base import EvaluatorFactory, PixelBatcher, SerializableEvaluator
from ganaudit.runtime.arrays import FeatureMatrix, Images
from ganaudit.runtime.cache import (
    compute_code_digest,
    get_cache_root,
    get_or_create_file,
    write_entry,
)
from ganaudit.runtime.cpu import create_onnx_session, get_cpu_count
from ganaudit.runtime.devices import handle_out_of_memory, use_full_float32
from ganaudit.runtime.errors import ConfigurationError, wrap_errors
from ganaudit.runtime.files import compute_digest, compute_file_digest
from ganaudit.schema.evidence import EvaluatorIdentity

logger = logging.getLogger(__name__)

HUB_FILE = "model.safetensors"
_DOWNLOAD_TIMEOUT_SECONDS = 60

type Network = Callable[[Tensor], Tensor] | OnnxRunner


class PretrainedEvaluator(SerializableEvaluator):
    """An evaluator with pinned public weights.

    A subclass sets the attributes below, implements `preprocess_pixels` and `build_network`, and is
    listed in `registry.PRETRAINED_EVALUATORS`. The weights are downloaded and the network is built
    on first use, so an audit whose features are all cached does neither.

    Attributes:
        name: The value of `--evaluator` that selects it.
        weights: The download location and SHA-256 of the only weights file that it accepts.
        preprocessing: A description of `preprocess_pixels`. Locks store and compare it, so
            rewording it invalidates existing locks.
        feature_count: The dimension of the features.
    """

    name: ClassVar[str]
    weights: ClassVar[PinnedWeights]
    preprocessing: ClassVar[str]
    feature_count: ClassVar[int]

    def __init__(self, device: torch.device, weights_path: Path | None = None) -> None:
        """Create the evaluator on `device`, verifying the local file `weights_path` if set."""
        if weights_path is not None:
            self.weights.verify_file(self.name, weights_path)
        self.protocol = EvaluatorIdentity(
            name=self.name, weights=self.weights.sha256, preprocessing=self.preprocessing
        )
        self.device = device
        self._local_weights_path = weights_path
        self._batcher = PixelBatcher(self.batch_size, device)

    @property
    def batch_size(self) -> int:
        """The maximum number of images in a batch on `self.device`."""
        return 16 if self.device.type == "cpu" else 64

    @abstractmethod
    def preprocess_pixels(self, pixels: Tensor) -> Tensor:
        """Convert (count, 3, height, width) float `pixels` in [0, 255] to the network's input."""

    @abstractmethod
    def build_network(self) -> Network:
        """Load `self.weights_path` into a network on `self.device` that outputs features."""

    @cached_property
    def weights_path(self) -> Path:
        """The verified weights file, downloaded if necessary."""
        return self._local_weights_path or self.weights.fetch_file(self.name)

    @cached_property
    def network(self) -> Network:
        logger.info("Loading %s on %s", self.name, self.device)
        with handle_out_of_memory(f"load {self.name}"):
            return self.build_network()

    def embed_images(self, images: Images) -> FeatureMatrix:
        with use_full_float32(), torch.inference_mode():
            empty = np.empty((0, self.feature_count), np.float32)
            return np.concatenate([empty, *self._embed_batches(images)])

    def _embed_batches(self, images: Images) -> Iterator[FeatureMatrix]:
        network = self.network
        if isinstance(network, OnnxRunner):
            inputs = self._batcher.map_batches(self.preprocess_pixels, images)
            return network.run_batches(inputs, len(images))
        # Copied because a class token is a view, which would keep all other tokens in memory.
        return self._batcher.map_batches(
            lambda pixels: network(self.preprocess_pixels(pixels)).to("cpu", copy=True).numpy(),
            images,
        )

    def get_factory(self) -> EvaluatorFactory:
        weights_path = self._local_weights_path and self._local_weights_path.resolve()
        return partial(_restore_pretrained_evaluator, type(self), weights_path)


def _restore_pretrained_evaluator(
    evaluator_class: type[PretrainedEvaluator], weights_path: Path | None, device: torch.device
) -> PretrainedEvaluator:
    """Instantiate `evaluator_class` on `device`, ignoring `weights_path` if it does not exist.

    A worker without the client's file then downloads the weights.
    """
    is_available = weights_path is not None and weights_path.is_file()
    return evaluator_class(device, weights_path if is_available else None)


@dataclass(frozen=True, kw_only=True)
class PinnedWeights(ABC):
    """A downloadable weights file that is identified by its SHA-256."""

    sha256: str

    @property
    @abstractmethod
    def download_url(self) -> str:
        """The URL from which a user can download the file manually."""

    @abstractmethod
    def download_file(self, evaluator_name: str) -> Path:
        """Download the weights file of `evaluator_name` and return its local path."""

    @property
    def cache_path(self) -> Path:
        """The path in the cache. It is named by digest, because evaluators can share a file."""
        return get_cache_root() / "weights" / f"{self.sha256[:8]}-{Path(self.download_url).name}"

    def fetch_file(self, evaluator_name: str) -> Path:
        """Return the verified weights path of `evaluator_name`, downloading on a cache miss.

        Raises:
            ConfigurationError: If the download fails or the file has a different SHA-256.
        """
        path = self.cache_path
        if not path.exists():
            logger.info("Fetching the weights of %s from %s", evaluator_name, self.download_url)
            with wrap_errors(
                f"The weights of {evaluator_name} are not cached and could not be downloaded",
                f"Download {self.download_url} on another machine and save it as {path}, "
                f"or pass it with --weights {evaluator_name}=FILE.",
                ConfigurationError,
            ):
                path = self.download_file(evaluator_name)
        # The hub's cache contains symlinks, and deleting only the link would restore the same file.
        self.verify_file(evaluator_name, path, f"Delete {path.resolve()} to download it again.")
        return path

    def verify_file(self, evaluator_name: str, path: Path, fix: str = "", label: str = "") -> None:
        """Raise `ConfigurationError` unless the file at `path` has the pinned SHA-256.

        Args:
            evaluator_name: The evaluator's name, for the error message.
            path: The file to hash.
            fix: The hint in the error message. The default contains `download_url`.
            label: The file's name in the error message. The default is `path`.
        """
        fix = fix or f"The expected file is {self.download_url}."
        problem = f"{path} cannot be read as the weights of {evaluator_name}"
        with wrap_errors(problem, fix, ConfigurationError):
            actual_sha256 = compute_file_digest(path)
        if actual_sha256 != self.sha256:
            raise ConfigurationError(
                f"{label or path} does not contain the weights of {evaluator_name}: "
                f"its SHA-256 is {actual_sha256}, not {self.sha256}. {fix}"
            )


@dataclass(frozen=True)
class HubWeights(PinnedWeights):
    """The `model.safetensors` of a Hugging Face repository, at the commit `revision`."""

    repository: str
    revision: str

    @property
    def download_url(self) -> str:
        return f"https://huggingface.co/{self.repository}/resolve/{self.revision}/{HUB_FILE}"

    def download_file(self, evaluator_name: str) -> Path:
        from huggingface_hub import hf_hub_download

        # Given a commit rather than a branch, the client uses its own cache without a request.
        return Path(hf_hub_download(self.repository, HUB_FILE, revision=self.revision))


@dataclass(frozen=True)
class UrlWeights(PinnedWeights):
    """A weights file that is downloaded directly from `url`."""

    url: str

    @property
    def download_url(self) -> str:
        return self.url

    def download_file(self, evaluator_name: str) -> Path:
        with write_entry("weights", self.cache_path) as temporary_path:
            with (
                urlopen(self.url, timeout=_DOWNLOAD_TIMEOUT_SECONDS) as response,
                temporary_path.open("wb") as file,
            ):
                shutil.copyfileobj(response, file)
            self.verify_file(
                evaluator_name,
                temporary_path,
                fix=f"Retry, or pass a valid local copy with --weights {evaluator_name}=FILE.",
                label=f"The download from {self.url}",
            )
        return self.cache_path


class OnnxRunner:
    """Runs a pretrained network in ONNX Runtime, whose CPU kernels are faster than torch's.

    Each core processes its own group of images single-threaded. Cores therefore never synchronise
    within a layer, and features are bit-identical for any batch size and core count.
    """

    def __init__(
        self, cache_key: str, write_graph: Callable[[Path], None], group_size: int
    ) -> None:
        """Load the graph from the cache, exporting it first on a miss.

        Args:
            cache_key: Identifies the weights and the architecture. The source of this package,
                which builds the graphs, is added to it.
            write_graph: Writes the ONNX model to the given path.
            group_size: The maximum number of images that one core processes at once.
        """
        file_name = f"{compute_digest(cache_key, compute_code_digest(evaluators))}.onnx"
        self.graph_path = get_or_create_file("graphs", file_name, write_graph)
        self._session = create_onnx_session(self.graph_path, threads=1)
        self._group_size = group_size

    def run_batches(self, batches: Iterable[Tensor], image_count: int) -> Iterator[FeatureMatrix]:
        """Yield the features of each group in order, consuming `batches` lazily.

        Args:
            batches: Preprocessed network inputs.
            image_count: Their total length. If it is small, groups shrink so that no core is idle.
        """
        cpu_count = get_cpu_count()
        group_size = max(1, min(self._group_size, image_count // cpu_count))
        pending = deque[Future[FeatureMatrix]]()
        with ThreadPoolExecutor(cpu_count) as pool:
            for batch in batches:
                for group in batch.split(group_size):
                    pending.append(pool.submit(self._run_group, group))
                while len(pending) > 2 * cpu_count:
                    yield pending.popleft().result()
            for future in pending:
                yield future.result()

    def _run_group(self, images: Tensor) -> FeatureMatrix:
        features: FeatureMatrix = self._session.run(None, {"images": images.numpy()})[0]
        return features
