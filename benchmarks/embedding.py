"""Throughput of the pretrained evaluators and of other libraries, from pixels to features.

python -m benchmarks.embedding [--device cuda] [--size 256] [--rounds 2] [--only inception-tv]
"""

import argparse
import json
import math
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
import timm
import torch
from torch import Tensor, nn
from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3
from torchvision.models import Inception3

from benchmarks.timing import measure_matmul_flops, time_call
from ganaudit.evaluators.pretrained import OnnxRunner, PretrainedEvaluator
from ganaudit.evaluators.registry import PRETRAINED_EVALUATORS
from ganaudit.runtime.arrays import Images
from ganaudit.runtime.cpu import get_cpu_count
from ganaudit.runtime.devices import select_device

Embed = Callable[[Images], object]
Forward = Callable[[Tensor], Tensor]


def build_torch_fidelity_network(device: torch.device) -> Forward:
    """Return torch-fidelity's extractor with random weights, scaled to avoid slow denormals."""
    random_network = Inception3(num_classes=1008, aux_logits=False, init_weights=False)
    for layer in random_network.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory, "weights.pth")
        torch.save(random_network.state_dict(), file)
        extractor = FeatureExtractorInceptionV3("inception", ["2048"], str(file)).to(device)
    return lambda pixels: extractor(pixels)[0]


def build_timm_network(device: torch.device) -> Forward:
    network = timm.create_model("vit_small_patch14_dinov2", img_size=224).eval().to(device)
    return lambda pixels: network(
        nn.functional.interpolate(pixels / 255, 224, mode="bicubic", antialias=True)
    )


class Baseline(NamedTuple):
    name: str
    build: Callable[[torch.device], Forward]
    default_batch: int | None
    image_count: int  # per round, on two cores


BASELINES = {
    "inception-tv": Baseline("torch-fidelity", build_torch_fidelity_network, 64, 64),
    "dinov2-s": Baseline("timm", build_timm_network, None, 32),
}


@torch.no_grad()
def embed_in_batches(
    forward: Forward, batch_size: int, device: torch.device, images: Images
) -> Tensor:
    batches = torch.from_numpy(images).permute(0, 3, 1, 2).split(batch_size)
    return torch.cat([forward(batch.contiguous().to(device)).cpu() for batch in batches])


def count_flops(graph_path: Path) -> int:
    """Return the FLOPs of the matrix products that the graph executes for one image."""
    import onnxruntime  # after ganaudit, which disables its telemetry

    with tempfile.TemporaryDirectory() as directory:
        session_options = onnxruntime.SessionOptions()
        session_options.enable_profiling, session_options.profile_file_prefix = (
            True,
            f"{directory}/profile",
        )
        session = onnxruntime.InferenceSession(graph_path, session_options)
        session.run(None, {"images": np.zeros((1, *session.get_inputs()[0].shape[1:]), "f4")})
        nodes = [event["args"] for event in json.loads(Path(session.end_profiling()).read_text())]
    return sum(
        2
        * node["input_type_shape"][0]["float"][-1]
        * math.prod(node["output_type_shape"][0]["float"])
        for node in nodes
        if node.get("op_name", "").endswith(("MatMul", "Gemm"))
    )


def measure_throughput(
    implementations: dict[str, Embed], images: Images, round_count: int
) -> dict[str, list[float]]:
    """Return images per second by label. Rounds alternate, so background load affects all."""
    throughputs: dict[str, list[float]] = {label: [] for label in implementations}
    for _ in range(round_count):
        for label, embed in implementations.items():
            throughputs[label].append(len(images) / time_call(embed, images)[0])
    return throughputs


def find_fastest_batch_size(forward: Forward, device: torch.device, images: Images) -> int:
    batch_sizes = (1, 2, 4, 8) if device.type == "cpu" else (64, 128, 256)

    def time_batch_size(batch_size: int) -> float:
        embed = partial(embed_in_batches, forward, batch_size, device)
        embed(images[:batch_size])  # warm-up: the first call with a new shape is slow
        return time_call(embed, images[: max(batch_sizes)])[0]

    return min(batch_sizes, key=time_batch_size)


def compare_with_baseline(
    evaluator: PretrainedEvaluator, images: Images, round_count: int, peak_flops: float
) -> None:
    name, device = evaluator.protocol.name, evaluator.device
    baseline = BASELINES[name]
    forward = baseline.build(device)
    batch_sizes = {
        "default": baseline.default_batch,
        "best": find_fastest_batch_size(forward, device, images),
    }
    baselines: dict[str, Embed] = {
        f"{baseline.name}, its {kind} batch of {batch_size}": partial(
            embed_in_batches, forward, batch_size, device
        )
        for kind, batch_size in batch_sizes.items()
        if batch_size
    }
    evaluator.embed_images(images[: len(images) // 8])
    throughputs = measure_throughput(
        {name: evaluator.embed_images, **baselines}, images, round_count
    )
    rate = median(throughputs[name])
    print()
    for label, values in throughputs.items():
        ratio = "" if label == name else f"; ganaudit is {rate / median(values):.2f}x"
        spread = f"{min(values):.1f} to {max(values):.1f}"
        print(f"{label:42}{median(values):7.1f} images/s ({spread}){ratio}")
    if isinstance(evaluator.network, OnnxRunner):
        flops_per_image = count_flops(evaluator.network.graph_path)
        utilization = flops_per_image * rate / peak_flops
        print(f"{name}: {flops_per_image / 1e9:.1f} GFLOP per image, {utilization:.0%} of peak")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--images", type=int, help="per round; the default depends on the device")
    parser.add_argument("--size", type=int, default=32, help="the images' side, in pixels")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--only", choices=BASELINES)
    options = parser.parse_args()

    device = select_device(options.device)
    peak_flops = measure_matmul_flops(device)
    print(f"{device}, {get_cpu_count()} cores, torch {torch.__version__}")
    print(f"Peak matmul rate: {peak_flops / 1e9:.0f} GFLOP/s in float32")
    print(f"Images of {options.size} pixels a side, median of {options.rounds} rounds")
    if device.type == "cuda":
        print("The baselines use torch's default TF32 convolutions; ganaudit uses full float32.")
    for name in [options.only] if options.only else BASELINES:
        default_count = (
            BASELINES[name].image_count * max(1, get_cpu_count() // 2)
            if device.type == "cpu"
            else 2048
        )
        shape = (options.images or default_count, options.size, options.size, 3)
        images = np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)
        compare_with_baseline(
            PRETRAINED_EVALUATORS[name](device), images, options.rounds, peak_flops
        )


if __name__ == "__main__":
    main()
