"""CPU parallelism: the usable core count, a thread-pool map, and ONNX Runtime sessions."""

import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import batched, chain
from pathlib import Path
from time import perf_counter
from typing import Any

_MAX_THREAD_COUNT = 32
_MIN_THREADED_ITEM_SECONDS = 4e-4


def get_cpu_count() -> int:
    """Return the number of cores that this process may use, capped by `OMP_NUM_THREADS`."""
    thread_limit = os.environ.get("OMP_NUM_THREADS", "")
    if thread_limit.isdecimal():
        return min(_get_available_cpu_count(), int(thread_limit) or 1)
    return _get_available_cpu_count()


@cache
def _get_available_cpu_count() -> int:
    from joblib import cpu_count  # respects CPU affinity and container quotas

    return int(cpu_count())


def map_items_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item]
) -> list[Result]:
    """Return `function(item)` for each of `items`, in order. `function` should release the GIL.

    If there are many items, the first is timed, and a fast function runs sequentially: it spends
    most of its time in the interpreter, where GIL contention makes it up to twice as slow.
    """
    thread_count = min(get_cpu_count(), _MAX_THREAD_COUNT)
    results: list[Result] = []
    is_fast = False
    if len(items) >= 8 * thread_count:
        start_time = perf_counter()
        results.append(function(items[0]))
        is_fast = perf_counter() - start_time < _MIN_THREADED_ITEM_SECONDS
    remaining = items[len(results) :]
    if thread_count == 1 or len(remaining) < 2 or is_fast:
        return results + list(map(function, remaining))

    chunks = list(batched(remaining, math.ceil(len(remaining) / thread_count), strict=False))
    with ThreadPoolExecutor(len(chunks)) as pool:
        chunk_results = pool.map(lambda chunk: list(map(function, chunk)), chunks)
        return results + list(chain.from_iterable(chunk_results))


def create_onnx_session(graph: bytes | Path, threads: int) -> Any:
    """Return an `onnxruntime.InferenceSession` that runs `graph` on `threads` CPU threads."""
    import onnxruntime  # slow to import, and most commands never need it

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Spinning threads would compete with the torch operations that run between calls.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.log_severity_level = 4  # errors are also raised as exceptions
    return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
