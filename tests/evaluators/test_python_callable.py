import functools
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from ganaudit.evaluators.python_callable import CallableFingerprint
from ganaudit.evaluators.registry import create_custom_evaluator
from ganaudit.runtime.errors import ConfigurationError
from tests.evaluators.networks import WrapperModule, build_tiny_network
from tests.samples import ROOT


def define_network(source):
    scope = {"torch": torch, "nn": nn, "__name__": "__main__"}
    exec(source, scope)
    return scope["network"]


def build_hooked_network(factor):
    network = build_tiny_network()
    network.register_forward_hook(lambda layer, inputs, output: output * factor)
    return network


def build_closure(value):
    return lambda x: (value, x)


NETWORK_FACTORIES = {
    "weights": build_tiny_network,
    "weights in a closure": lambda n: build_closure(build_tiny_network(n)),
    "weights behind a method": lambda n: build_tiny_network(n).forward,
    "weights behind a decorator": lambda n: torch.no_grad()(build_closure(build_tiny_network(n))),
    "an array": lambda n: build_closure({"projection": np.full(3, n)}),
    "a library's object": lambda n: build_closure(Path(f"{n}.pt")),
    "a layer's setting": lambda n: nn.Sequential(nn.AvgPool2d(2, stride=n)),
    "an attribute": lambda n: WrapperModule(build_tiny_network(), n),
    "a hook": build_hooked_network,
    "an argument": lambda n: functools.partial(torch.flatten, start_dim=n),
    "an operator": lambda n: define_network(f"network = lambda x: x {'-*/'[n]} 2"),
    "a global": lambda n: define_network(f"SIDE = {n}\nnetwork = lambda x: [x[:SIDE] for _ in x]"),
    "a class's constant": lambda n: define_network(
        f"class Net(nn.Module):\n SIDE = {n}\n def forward(self, x): return x\nnetwork = Net()"
    ),
    "a method": lambda n: define_network(
        f"class Net:\n def __call__(self, x): return x + {n}\nnetwork = Net()"
    ),
}


def compute_digests():
    return [
        CallableFingerprint(build_network(1)).digest for build_network in NETWORK_FACTORIES.values()
    ]


@pytest.mark.parametrize("build_network", NETWORK_FACTORIES.values(), ids=NETWORK_FACTORIES)
def test_digest_changes_with_anything_that_affects_the_features(build_network):
    assert (
        CallableFingerprint(build_network(1)).digest
        == CallableFingerprint(build_network(1)).digest
        != CallableFingerprint(build_network(2)).digest
    )


def test_digest_is_unchanged_by_a_backward_pass_and_by_train_mode():
    network = build_tiny_network()
    initial_digest = CallableFingerprint(network).digest
    network(torch.ones(2, 3, 28, 28)).sum().backward()
    assert CallableFingerprint(network.train()).digest == initial_digest


def test_digest_is_identical_in_another_process():
    script = "from tests.evaluators.test_python_callable import *; print(*compute_digests())"
    output = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    assert output.split() == compute_digests()


def test_unpicklable_object_is_rejected():
    with pytest.raises(ConfigurationError, match="references an object that cannot be hashed"):
        create_custom_evaluator(build_closure(threading.Lock()), torch.device("cpu"))
