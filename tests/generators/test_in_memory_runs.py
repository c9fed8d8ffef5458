import copy

import numpy as np
import pytest
import torch
from torch import nn

from ganaudit.runtime.errors import CheckpointError
from tests.generators import networks
from tests.generators.helpers import create_state_dict, get_only_stream, open_runs, write_checkpoint
from tests.samples import read_all_pixels


def create_network(seed=0, network_class=networks.Flat):
    torch.manual_seed(seed)
    return network_class()


def open_in_memory_data(target, **options):
    return open_runs(None, target=target, **options)


def test_module_generates_the_same_samples_as_its_saved_weights():
    write_checkpoint("G.pt", create_state_dict())
    assert np.array_equal(
        read_all_pixels(get_only_stream(open_in_memory_data(create_network()))),
        read_all_pixels(get_only_stream(open_runs())),
    )


@pytest.mark.parametrize("wrap_network", [lambda G: G, nn.DataParallel, lambda G: lambda z: G(z)])
@pytest.mark.parametrize("batch_statistics", [False, True])
def test_training_module_is_sampled_in_eval_mode_and_not_modified(wrap_network, batch_statistics):
    network = create_network(network_class=networks.WithBatchNorm)
    nn.utils.spectral_norm(network[0])
    network(torch.randn(4, 8))
    initial_state = copy.deepcopy(network.state_dict())
    run_set = open_in_memory_data(
        wrap_network(network), latent=8, batch_statistics=batch_statistics
    )
    assert (read_all_pixels(get_only_stream(run_set)) == 128).mean() < 0.05
    assert all(layer.training for layer in network.modules())
    torch.testing.assert_close(network.state_dict(), initial_state, rtol=0, atol=0)
    network(torch.randn(4, 8)).sum().backward()
    assert all(parameter.grad is not None for parameter in network.parameters())


def test_half_precision_module_keeps_its_dtype():
    network = create_network().bfloat16()
    assert open_in_memory_data(network).size == (8, 8)
    assert network[0].weight.dtype == torch.bfloat16


@pytest.mark.parametrize("wrap_network", [lambda G: G, lambda G: lambda z: G(z).numpy()])
def test_digest_detects_a_small_weight_change(wrap_network):
    network = create_network(network_class=networks.Noisy)
    digests = [
        open_in_memory_data(wrap_network(network), latent=8).runs[0].digest for _ in range(2)
    ]
    network[0].weight.data[0, 0] += 1e-5
    assert (
        digests[0]
        == digests[1]
        != open_in_memory_data(wrap_network(network), latent=8).runs[0].digest
    )


def test_function_can_take_class_labels():
    network = create_network(network_class=networks.Conditional)
    stream = get_only_stream(open_in_memory_data(lambda z, labels: network(z, labels), latent=8))
    assert np.array_equal(
        read_all_pixels(stream).mean(axis=(1, 2, 3)) > 128, stream.labels == "dog"
    )


def test_in_memory_runs_are_deduplicated_and_checked_for_correlation():
    assert (
        len(open_in_memory_data([create_network(0), create_network(1), create_network(0)]).runs)
        == 2
    )
    later_snapshot = create_network()
    later_snapshot[0].weight.data += create_network(1)[0].weight / 2
    with pytest.raises(CheckpointError, match="correlated"):
        open_in_memory_data([create_network(), later_snapshot])
    assert list(
        open_in_memory_data({"seed0": create_network(), "seed1": later_snapshot}).streams
    ) == [
        "seed0",
        "seed1",
    ]


def test_function_that_returns_nan_is_a_non_finite_run():
    [run] = open_in_memory_data(lambda z: z.repeat(1, 8).log(), latent=8).runs
    assert run.non_finite == "its samples"


@pytest.mark.parametrize("target", [[], create_state_dict(), networks.Flat, ["G.pt"], 3])
def test_non_generator_target_is_rejected(target):
    with pytest.raises(CheckpointError, match="Expected a generator"):
        open_in_memory_data(target)
