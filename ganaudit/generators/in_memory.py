"""Open generators that the Python API receives as modules or functions, without modifying them."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ganaudit.checkpoints.runs import (
    RunInfo,
    create_network_run,
    deduplicate_runs,
    require_independent_runs,
)
from ganaudit.checkpoints.weights import compute_exact_digest, get_state_dict, has_weight_matrices
from ganaudit.data.dataset import Dataset, NonFiniteError
from ganaudit.generators.calling import infer_generator_call
from ganaudit.generators.loading import prepare_network
from ganaudit.generators.sampling import GeneratorSampler
from ganaudit.runtime.errors import CheckpointError, wrap_errors
from ganaudit.runtime.files import compute_digest
from ganaudit.schema.options import AuditOptions

GeneratorCallable = Callable[..., Any]
InMemoryGenerators = (
    GeneratorCallable | Sequence[GeneratorCallable] | Mapping[str, GeneratorCallable]
)


def open_in_memory_runs(
    generators: InMemoryGenerators, real_data: Dataset, options: AuditOptions, device: torch.device
) -> tuple[list[RunInfo], list[str]]:
    """Create a run for each of `generators`. Modules are copied, and functions are wrapped.

    Returns:
        The distinct runs, and a note on each duplicate.

    Raises:
        CheckpointError: An item is not a generator, cannot be copied, or correlates with another.
    """
    runs = []
    for name, generator in _get_generators_by_name(generators).items():
        if isinstance(generator, nn.Module):
            network = _copy_network(generator, name)
            note = f"{type(generator).__name__}, in memory"
        else:
            network = CallableGenerator(generator)
            note = "a function, in memory"
        digest = _compute_generator_digest(name, network, real_data, options, device)
        runs.append(create_network_run(name, Path(name), digest, network, notes=[note]))
    runs, notes = deduplicate_runs(runs)
    require_independent_runs(runs, "The set of generators")
    return runs, notes


class CallableGenerator(nn.Module):
    """Wraps a function as a module. Any modules that it calls are in eval mode during the call."""

    def __init__(self, function: GeneratorCallable) -> None:
        super().__init__()

        @wraps(function, updated=())  # its signature shows whether it has a class input
        def forward(*args: Any, **kwargs: Any) -> Any:
            with _force_eval_mode():
                return function(*args, **kwargs)

        self.forward = forward


@contextmanager
def _force_eval_mode() -> Iterator[None]:
    """Set each module called within the context to eval mode, and restore its mode on exit."""
    switched_layers = []

    def disable_training(module: nn.Module, inputs: Any) -> None:
        for layer in module.modules():
            if getattr(layer, "training", False):
                layer.training = False
                switched_layers.append(layer)

    with nn.modules.module.register_module_forward_pre_hook(disable_training):
        try:
            yield
        finally:
            for layer in switched_layers:
                layer.training = True


def _get_generators_by_name(generators: InMemoryGenerators) -> dict[str, GeneratorCallable]:
    """Return `generators` keyed by run name, after validating that each is a callable instance."""
    if isinstance(generators, Mapping):
        generator_by_name = {str(name): item for name, item in generators.items()}
    elif isinstance(generators, Sequence):
        # Not "seed0": a declared seed would exempt the runs from the independence check.
        generator_by_name = {f"generator{index}": item for index, item in enumerate(generators)}
    else:
        generator_by_name = {"generator": generators}
    invalid_items = [
        item for item in generator_by_name.values() if not callable(item) or isinstance(item, type)
    ]
    if invalid_items or not generator_by_name:
        actual = f"a {type(invalid_items[0]).__name__}" if invalid_items else "nothing"
        raise CheckpointError(
            f"Expected a generator, but got {actual}. Pass a checkpoint path, an nn.Module "
            "instance with loaded weights, a function of the latents, or a list or dict of modules "
            "or functions."
        )
    return generator_by_name


def _copy_network(module: nn.Module, name: str) -> nn.Module:
    # Spectral norm and weight norm store a non-leaf tensor on their layer, which deepcopy rejects.
    memo = {
        id(value): value.detach().clone()
        for layer in module.modules()
        for value in vars(layer).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    hint = "Pass a function that calls the module instead."
    with wrap_errors(f"{name} cannot be copied", hint, CheckpointError):
        return prepare_network(module, lambda network: copy.deepcopy(network, memo))


def _compute_generator_digest(
    name: str, network: nn.Module, real_data: Dataset, options: AuditOptions, device: torch.device
) -> str:
    """Return a digest of the weights of `network` or, if it has none, of its first sample block."""
    state_dict = get_state_dict(network)
    if has_weight_matrices(state_dict):
        return compute_exact_digest(state_dict)
    call = infer_generator_call(network.eval().to(device), real_data, options, device)
    try:
        return compute_digest(
            GeneratorSampler(name=name, call=call, seed=(0, 0)).first_block.tobytes()
        )
    except NonFiniteError:  # reported later, when the run is sampled
        return compute_digest(name)
