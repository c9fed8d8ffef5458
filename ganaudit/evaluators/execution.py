"""Run evaluators over an image stream, in this process or on a Dask cluster.

A Dask worker receives the pickled evaluator and one shard's pixels, and returns features. It needs
neither the data nor the generator's code, and any worker can recompute the shard of a lost one.
"""

import logging
import os
import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from threading import Lock
from typing import TYPE_CHECKING

import torch

from ganaudit.data.dataset import ImageStream
from ganaudit.data.extraction import ExtractedArrays, ShardExtractor, run_extractors
from ganaudit.evaluators.base import Evaluator
from ganaudit.runtime.arrays import FeatureMatrix, Images
from ganaudit.runtime.errors import ConfigurationError, ResourceError, require_extra, wrap_errors
from ganaudit.runtime.formatting import format_count
from ganaudit.runtime.progress import ProgressReporter
from ganaudit.runtime.version import __version__

if TYPE_CHECKING:
    from distributed import Client, Future

logger = logging.getLogger(__name__)

_SCHEDULER_TIMEOUT = 10  # seconds
# Seconds to wait once the last worker is gone. A batch system may still start another.
_NO_WORKER_TIMEOUT = 900
_RESUME_HINT = "Run the same command again to resume from the completed shards."
_WORKER_LOCK = Lock()  # a worker embeds one shard at a time, with all its threads


def extract_features(
    stream: ImageStream,
    evaluators: Mapping[str, Evaluator],
    progress: ProgressReporter,
    title: str,
    count: int | None = None,
) -> dict[str, FeatureMatrix]:
    """Embed the first `count` images of `stream` (all, if None) with each evaluator.

    Returns:
        Features of shape (images, dimensions), by evaluator name.
    """
    results = run_extractors(stream, build_feature_extractors(evaluators), progress, title, count)
    return {name: arrays["features"] for name, arrays in results.items()}


def build_feature_extractors(evaluators: Mapping[str, Evaluator]) -> dict[str, ShardExtractor]:
    """Return an extractor of the array "features" for each of `evaluators`, by name.

    An evaluator whose `scheduler` is set runs on that Dask cluster, and any other runs locally.
    """
    connections: dict[str, _LazyConnection] = {}
    extractors = {}
    for name, evaluator in evaluators.items():
        remote_executor = None
        if address := evaluator.scheduler:
            connection = connections.setdefault(address, _LazyConnection(address))
            remote_executor = _DaskExecutor(evaluator=evaluator, connection=connection)
        extractors[name] = ShardExtractor(
            cache_key=evaluator.protocol.model_dump_json() if evaluator.cacheable else None,
            extract=partial(_extract_local_features, evaluator),
            input_size=evaluator.input_size,
            cache_namespace="features",
            remote_executor=remote_executor,
        )
    return extractors


def _extract_local_features(evaluator: Evaluator, images: Images) -> ExtractedArrays:
    return {"features": evaluator.embed_images(images)}


def wait_for_workers(address: str, progress: ProgressReporter) -> None:
    """Block until the Dask scheduler at `address` has a worker, and report the worker count."""
    with connect_to_cluster(address) as cluster:
        if not cluster.worker_count:
            progress.show_message(f"Waiting for a worker to join {address}.")
            cluster.wait_for_worker()
        workers = format_count(cluster.worker_count, "worker")
        progress.show_message(f"Embedding on {workers} of {address}.")


@contextmanager
def connect_to_cluster(address: str) -> Iterator[DaskCluster]:
    """Connect to the Dask scheduler at `address` for the duration of the block.

    Raises:
        ConfigurationError: The `dask` extra is not installed.
        ResourceError: The scheduler does not respond.
    """
    with require_extra("dask", "--scheduler"):
        import dask
        from distributed import Client

    fix = "Run `dask scheduler`, and pass the printed address to --scheduler."
    with wrap_errors(f"No Dask scheduler responds at {address}", fix, ResourceError):
        client = Client(address, timeout=_SCHEDULER_TIMEOUT, set_as_default=False)
    logger.debug("Connected to the Dask scheduler at %s", address)
    # Tasks contain their pixels deliberately (see `submit_embedding`), so large graphs are normal.
    with client, dask.config.set({"distributed.admin.large-graph-warning-threshold": "1TB"}):
        yield DaskCluster(address=address, client=client)


@dataclass
class DaskCluster:
    """An open connection to a Dask scheduler. Every failure is raised as a `ResourceError`."""

    address: str
    client: Client
    _evaluator_futures: dict[Evaluator, Future[bytes]] = field(default_factory=dict)

    @property
    def worker_count(self) -> int:
        with self._handle_connection_error():
            return len(self.client.nthreads())

    def wait_for_worker(self, timeout: float | None = None) -> None:
        """Block until the cluster has a worker, for at most `timeout` seconds if it is set."""
        fix = f"Start a worker with `dask worker {self.address}`. {_RESUME_HINT}"
        with wrap_errors(f"No worker joined {self.address}", fix, ResourceError):
            self.client.wait_for_workers(1, timeout)

    def submit_embedding(self, evaluator: Evaluator, images: Images) -> Callable[[], FeatureMatrix]:
        """Submit `images` to `evaluator`; return a function that blocks for their features."""
        # Inputs are submitted, not scattered, so that the scheduler can restart any task.
        submit = partial(self.client.submit, pure=False)
        with self._handle_connection_error():
            if evaluator not in self._evaluator_futures:
                self._evaluator_futures[evaluator] = submit(bytes, pickle.dumps(evaluator))
            task = submit(
                _embed_images_on_worker, __version__, self._evaluator_futures[evaluator], images
            )
        return partial(self._wait_for_result, task)

    def _wait_for_result(self, task: Future[FeatureMatrix]) -> FeatureMatrix:
        """Poll `task` and return its result; `task.result()` blocks forever without workers."""
        while not task.done():
            with self._handle_connection_error(), suppress(TimeoutError):
                task.exception(_SCHEDULER_TIMEOUT)
            if not task.done():
                self.wait_for_worker(_NO_WORKER_TIMEOUT)
        with self._handle_connection_error() if task.cancelled() else self._handle_worker_error():
            return task.result()

    def _handle_connection_error(self) -> AbstractContextManager[None]:
        problem = f"The connection to the Dask scheduler at {self.address} was lost"
        return wrap_errors(problem, _RESUME_HINT, ResourceError)

    def _handle_worker_error(self) -> AbstractContextManager[None]:
        problem = f"A worker of {self.address} could not embed images"
        fix = "Check the worker's log, its ganaudit version and its copy of the weights."
        return wrap_errors(problem, fix, ResourceError)


class _LazyConnection:
    """A Dask connection shared by evaluators. It opens on first use, so cache hits skip it."""

    def __init__(self, address: str) -> None:
        self.cluster: DaskCluster | None = None
        self._address = address
        self._exit_stack = ExitStack()

    def connect(self) -> DaskCluster:
        if self.cluster is None:
            self.cluster = self._exit_stack.enter_context(connect_to_cluster(self._address))
        return self.cluster

    def close(self) -> None:
        self.cluster = None
        self._exit_stack.close()


@dataclass(frozen=True)
class _DaskExecutor:
    """The `RemoteExecutor` that embeds shards with one evaluator on a Dask cluster."""

    evaluator: Evaluator
    connection: _LazyConnection

    @property
    def max_pending_shards(self) -> int:
        """The limit on pending shards: two per worker, so that loading overlaps embedding."""
        cluster = self.connection.cluster
        return 2 * max(cluster.worker_count, 1) if cluster else 0

    def submit_images(self, images: Images) -> Callable[[], ExtractedArrays]:
        wait_for_features = self.connection.connect().submit_embedding(self.evaluator, images)
        return lambda: {"features": wait_for_features()}

    def close(self) -> None:
        self.connection.close()


def _embed_images_on_worker(
    client_version: str, pickled_evaluator: bytes, images: Images
) -> FeatureMatrix:
    """Return the features of `images` from `pickled_evaluator`, using all the worker's threads.

    Raises:
        ConfigurationError: If `client_version` differs from the worker's ganaudit version.
    """
    from distributed import get_worker

    if client_version != __version__:
        raise ConfigurationError(
            f"A worker has ganaudit {__version__}, but the client has {client_version}. "
            f"Install {client_version} on each worker."
        )
    with _WORKER_LOCK:
        thread_count = get_worker().state.nthreads
        os.environ["OMP_NUM_THREADS"] = str(thread_count)
        torch.set_num_threads(thread_count)
        return _unpickle_evaluator(pickled_evaluator).embed_images(images)


@lru_cache(maxsize=4)
def _unpickle_evaluator(pickled_evaluator: bytes) -> Evaluator:
    evaluator: Evaluator = pickle.loads(pickled_evaluator)
    return evaluator
