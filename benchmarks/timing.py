"""Timing and memory helpers for the speed benchmarks."""

import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch


def time_call(function, *arguments, clock=time.perf_counter):
    """Call `function`, and return the elapsed seconds and its result."""
    start_time = clock()
    result = function(*arguments)
    return clock() - start_time, result


def run_in_subprocess(function, *arguments):
    """Call `function` in a new process, which isolates its peak memory."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def get_peak_memory_gib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def measure_matmul_flops(device):
    """Return the FLOP/s of a large float32 matrix product, in the faster of torch and numpy."""
    side = 2048 if device.type == "cpu" else 8192
    matrix = torch.rand(side, side, device=device)
    products = [lambda: (matrix @ matrix)[0, 0].item()]
    if device.type == "cpu":
        products.append(lambda: matrix.numpy() @ matrix.numpy())
    return 2 * side**3 / min(time_call(product)[0] for product in products for _ in range(3))
