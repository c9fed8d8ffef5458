"""Load the generator from a weights file: a state dict, a whole model, or an exported graph.

A state dict must match its architecture exactly. EMA weights are preferred to raw weights.
"""

import copy
import importlib
import logging
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from safetensors.torch import load_file
from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.optim.swa_utils import AveragedModel

from ganaudit.checkpoints.naming import is_discriminator_name, is_ema_name
from ganaudit.checkpoints.weights import (
    CheckpointContents,
    StateDict,
    UnreadableCheckpointError,
    UntrustedCheckpointError,
    compute_half_precision_digest,
    detect_serialization_format,
    extract_contents,
    find_state_dicts,
    get_state_dict,
    load_restricted_checkpoint,
    load_trusted_checkpoint,
    strip_wrapper_keys,
)
from ganaudit.generators.builtin import (
    BUILTIN_GENERATORS,
    BuiltinGenerator,
    NetworkBuilder,
    detect_builtin_generator,
    wrap_stylegan_interface,
)
from ganaudit.generators.graphs import ExportedProgramGenerator, OnnxGenerator
from ganaudit.generators.user_code import import_file, set_search_directories
from ganaudit.runtime.errors import CheckpointError, wrap_errors
from ganaudit.runtime.formatting import format_list
from ganaudit.schema.option_types import get_generator_file
from ganaudit.schema.options import GeneratorOptions

logger = logging.getLogger(__name__)

_GENERATOR_NAME_PATTERN = re.compile(r"gen|(?<![a-z])(net)?g(?![a-z])", re.IGNORECASE)
_EMA_COUNTER_KEYS = ("n_averaged", "steps")  # saved with the EMA weights by torch and MMagic
_SAVE_HINT = "Save the generator with torch.save(generator.state_dict(), path), or as safetensors."
_IMPORT_HINT = (
    "Pass the directory of its project's code with --code DIR, and install that code's "
    "dependencies. If the training script defined the class, pass --generator file.py:Name."
)


class StateDictMismatchError(CheckpointError):
    """The file's tensors do not match the architecture."""


class UnrelatedStateDictError(StateDictMismatchError):
    """The file has no key in common with the architecture."""


class LoadedGenerator(NamedTuple):
    """A network with loaded weights, and card notes that describe their source."""

    network: nn.Module
    notes: list[str]


class GeneratorLoader:
    """Loads weights files into `architecture`, or into a detected built-in architecture if None."""

    def __init__(
        self, architecture: GeneratorArchitecture | None, options: GeneratorOptions
    ) -> None:
        self._architecture = architecture
        self._options = options
        self._detected_architectures: dict[str, GeneratorArchitecture] = {}

    def load_generator(self, path: Path) -> LoadedGenerator:
        """Return the generator in `path`. Code in the file is executed only with `--trust-code`.

        Raises:
            UnreadableCheckpointError: The file is empty, needs `--trust-code`, or contains its own
                network and is named as a discriminator.
            StateDictMismatchError: Its tensors do not match the architecture.
            CheckpointError: It is corrupt, or contains more than one candidate generator.
        """
        logger.debug("Loading %s", path)
        if path.is_file() and not path.stat().st_size:
            raise UnreadableCheckpointError(f"{path} is empty. {_SAVE_HINT}")
        if path.suffix.lower() == ".onnx":
            return self._load_onnx_generator(path)
        try:
            return self._load_restricted_generator(path)
        except UntrustedCheckpointError:
            if not self._options.trust_code:
                raise
        _reject_discriminator_file(path)
        with wrap_errors(f"{path} cannot be loaded", _IMPORT_HINT, CheckpointError):
            network, notes = self._load_trusted_generator(path)
        return LoadedGenerator(network=network, notes=[*notes, "opened with --trust-code"])

    def _load_onnx_generator(self, path: Path) -> LoadedGenerator:
        _reject_discriminator_file(path)
        problem = f"{path} cannot be run as an ONNX graph"
        with wrap_errors(problem, ("Export the generator to ONNX again."), CheckpointError):
            network = OnnxGenerator(path, self._options.conditioning)
        return LoadedGenerator(network=network, notes=["an ONNX graph"])

    def _load_restricted_generator(self, path: Path) -> LoadedGenerator:
        with wrap_errors(f"{path} cannot be read as weights", _SAVE_HINT, CheckpointError):
            is_safetensors = path.suffix.lower() == ".safetensors"
            checkpoint = load_file(path) if is_safetensors else load_restricted_checkpoint(path)
            contents = extract_contents(checkpoint)
        return self._select_generator(contents, path)

    def _load_trusted_generator(self, path: Path) -> LoadedGenerator:
        file_format = detect_serialization_format(path)
        if file_format == "an exported program":
            program = ExportedProgramGenerator(path, self._options.conditioning)
            return LoadedGenerator(network=program, notes=[file_format])
        if file_format == "a TorchScript archive":
            from torch.jit._serialization import load  # torch no longer exports a public name

            with warnings.catch_warnings(action="ignore", category=FutureWarning):
                network = load(path, "cpu").float()
            note = f"{file_format}, a form that torch is withdrawing"
            return LoadedGenerator(network=network, notes=[note])
        checkpoint = load_trusted_checkpoint(
            path, self._architecture.module if self._architecture else None
        )
        return self._select_generator(extract_contents(checkpoint), path)

    def _select_generator(self, contents: CheckpointContents, path: Path) -> LoadedGenerator:
        """Return the generator in `contents`: an EMA model, else a state dict, else a model."""
        if not any(map(is_ema_name, contents.models)):
            try:
                return self._load_state_dict(contents.tensors, path)
            except UnrelatedStateDictError:
                if not contents.models:
                    raise
        if None in contents.models.values():
            raise UntrustedCheckpointError(path, "contains a whole model")
        key = _select_generator_key(list(contents.models), path)
        model = contents.models[key]
        assert model is not None
        class_name = type(_unwrap_network(model)).__name__
        if self._architecture and self._architecture.name != class_name:
            # `--generator` names an adapter, whose `forward` replaces the saved model's.
            tensors = extract_contents({key: get_state_dict(model)}).tensors
            return self._load_state_dict(tensors, path)
        notes = [f"a whole {class_name}", *_describe_weight_source(key, contents.tensors, path)]
        return LoadedGenerator(network=prepare_network(model), notes=notes)

    def _load_state_dict(self, tensors: StateDict, path: Path) -> LoadedGenerator:
        architecture = self._architecture or self._detect_architecture(tensors)
        network, prefix = architecture.load_network(tensors, path)
        source_notes = _describe_weight_source(prefix, tensors, path)
        notes = [architecture.describe_network(network), *source_notes]
        return LoadedGenerator(network=wrap_stylegan_interface(network), notes=notes)

    def _detect_architecture(self, tensors: StateDict) -> GeneratorArchitecture:
        """Return the built-in architecture for `tensors`, cached so its code is imported once."""
        builtin = detect_builtin_generator(tensors)
        if builtin.name not in self._detected_architectures:
            architecture = _create_builtin_architecture(builtin, self._options, is_explicit=False)
            self._detected_architectures[builtin.name] = architecture
        return self._detected_architectures[builtin.name]


def prepare_network(
    model: nn.Module, copy_network: Callable[[nn.Module], nn.Module] = lambda network: network
) -> nn.Module:
    """Return `model` without training wrappers, converted to float32, and in an adapter if needed.

    Args:
        model: A whole model. It is converted in place, unless `copy_network` copies it.
        copy_network: Applied to the unwrapped network before the conversion.
    """
    return wrap_stylegan_interface(copy_network(_unwrap_network(model)).float())


def _unwrap_network(model: nn.Module) -> nn.Module:
    """Return `model` without its data-parallel, EMA and `torch.compile` wrappers."""
    if isinstance(model, DataParallel | DistributedDataParallel | AveragedModel):
        return _unwrap_network(model.module)
    uncompiled_model = getattr(model, "_orig_mod", None)
    return model if uncompiled_model is None else _unwrap_network(uncompiled_model)


def _reject_discriminator_file(path: Path) -> None:
    """Raise `UnreadableCheckpointError` if the file name of `path` denotes a discriminator.

    A file that includes its own architecture cannot be rejected by a state dict mismatch.
    """
    name = re.sub(r"[23][dD]", "", path.name)
    if is_discriminator_name(name) and not _GENERATOR_NAME_PATTERN.search(name):
        raise UnreadableCheckpointError(
            f"{path} is named as a discriminator. If it contains a generator, rename the file."
        )


def _select_generator_key(keys: list[str], path: Path) -> str:
    """Return the generator's key among the model `keys` of the file `path`, preferring EMA."""
    candidates = [key for key in keys if not is_discriminator_name(key)]
    for is_preferred in (is_ema_name, _GENERATOR_NAME_PATTERN.search):
        candidates = [key for key in candidates if is_preferred(key)] or candidates
    if len(candidates) != 1:
        raise CheckpointError(
            f"{path} contains models under the keys {', '.join(map(repr, keys))}, which do not "
            "identify exactly one generator. Save the release candidate in a separate file."
        )
    return candidates[0]


def _describe_weight_source(prefix: str, tensors: StateDict, path: Path) -> list[str]:
    """Return card notes that state the key `prefix` of the weights, and whether they are EMA."""
    notes = [f"weights under {prefix.removesuffix('.')}"] if prefix else []
    if is_ema_name(prefix) or is_ema_name(path.name):
        return [*notes, "averaged (EMA) weights"]
    for key, tensor in tensors.items():  # EMA weights may be a list, with no keys to load them by
        is_unused_matrix = tensor.ndim > 1 and not (prefix and key.startswith(prefix))
        if is_unused_matrix and is_ema_name(key) and not is_discriminator_name(key):
            return [*notes, f"not the averaged weights beside them ({key})"]
    return notes


# Architectures


@dataclass(frozen=True)
class GeneratorArchitecture:
    """A named network builder, which validates and loads state dicts."""

    name: str
    build_network: NetworkBuilder
    is_explicit: bool = True  # named by `--generator`, and not detected from the tensors
    arguments: str = ""  # `--generator-args`, formatted for the run's notes
    module: ModuleType | None = None  # the user's module that defines it

    def load_network(self, tensors: StateDict, path: Path) -> tuple[nn.Module, str]:
        """Build the network and load the one state dict in `tensors` that matches it exactly.

        Returns:
            The network, and the key prefix of its weights.

        Raises:
            StateDictMismatchError: No state dict matches.
            CheckpointError: The EMA weights do not match, or several different state dicts do.
        """
        keys = [strip_wrapper_keys(key) for key in get_state_dict(self.build_network({}))] or [""]
        state_dicts = find_state_dicts(tensors, keys[0]) or {"": tensors}
        networks = {prefix: self.build_network(state) for prefix, state in state_dicts.items()}
        mismatches = {
            prefix: self._describe_state_dict_mismatch(networks[prefix], state_dict)
            for prefix, state_dict in state_dicts.items()
        }
        matching = {prefix: state_dicts[prefix] for prefix in state_dicts if not mismatches[prefix]}
        if not matching:
            is_related = any(find_state_dicts(tensors, key) for key in keys)
            error_class = StateDictMismatchError if is_related else UnrelatedStateDictError
            raise error_class(self._format_mismatch_error(min(mismatches.values(), key=len), path))

        prefix = next(iter(matching))  # EMA weights come first
        _require_matching_ema_weights(prefix, mismatches, path)
        self._require_single_match(prefix, matching, path)
        network = networks[prefix]
        network.load_state_dict(
            {
                key: matching[prefix].get(strip_wrapper_keys(key), initial_value)
                for key, initial_value in network.state_dict().items()
            }
        )
        return network, prefix

    def describe_network(self, network: nn.Module) -> str:
        description = f"{'' if self.is_explicit else 'recognised as '}{self.name}{self.arguments}"
        if ignored_prefixes := _get_ignored_prefixes(network):
            return f"{description}, without {format_list(ignored_prefixes)}"
        return description

    def _describe_state_dict_mismatch(self, network: nn.Module, state_dict: StateDict) -> str:
        """Return the first key or shape difference between `network` and `state_dict`, or ""."""
        expected = {
            strip_wrapper_keys(key): tensor for key, tensor in get_state_dict(network).items()
        }
        ignored_prefixes = tuple(f"{name}." for name in _get_ignored_prefixes(network))
        unexpected = [
            key
            for key in state_dict
            if not (key in expected or key in _EMA_COUNTER_KEYS or key.startswith(ignored_prefixes))
        ]
        if unexpected:
            return f"has {len(unexpected)} tensors that {self.name} lacks (first: {unexpected[0]})"
        # Batch norm's step counter is not a weight, and files from before 2018 lack it.
        missing = [
            key for key in expected if key not in state_dict and "num_batches_tracked" not in key
        ]
        if missing:
            return f"lacks {len(missing)} of {self.name}'s tensors (first: {missing[0]})"
        for key, tensor in state_dict.items():
            if key not in expected or is_lazy(expected[key]):
                continue
            if tensor.shape != expected[key].shape:
                return (
                    f"has {key} with shape {tuple(tensor.shape)}, where {self.name} has "
                    f"{tuple(expected[key].shape)}"
                )
        return ""

    def _format_mismatch_error(self, mismatch: str, path: Path) -> str:
        if self.is_explicit:
            return f"{path} {mismatch}. Pass the class that was used in training as --generator."
        return (
            f"{path} contains weights of an unknown architecture. Pass its class with "
            "--generator file.py:Name."
        )

    def _require_single_match(
        self, selected_prefix: str, matching: dict[str, StateDict], path: Path
    ) -> None:
        """Raise `CheckpointError` if `matching` has distinct candidates for `selected_prefix`.

        Only state dicts of the same type, EMA or raw, are compared.
        """
        is_ema = is_ema_name(selected_prefix)
        prefixes = [prefix for prefix in matching if is_ema_name(prefix) == is_ema]
        if len({compute_half_precision_digest(matching[prefix]) for prefix in prefixes}) > 1:
            raise CheckpointError(
                f"{path} contains more than one {self.name}: under {prefixes[0]!r} and "
                f"{prefixes[1]!r}. Save the release candidate in a separate file."
            )


def find_architecture(
    options: GeneratorOptions, import_directory: Path | None
) -> GeneratorArchitecture | None:
    """Set the import path, and resolve `--generator`: a built-in, `file.py:Name` or `module:Name`.

    Args:
        options: Supplies `--generator`, `--generator-args` and `--code`.
        import_directory: A further directory to import `module` from, or None if the working
            directory is not trusted.

    Returns:
        None if `--generator` is not set.

    Raises:
        CheckpointError: `--generator` is malformed, or cannot be imported.
    """
    spec = options.generator or ""
    module_name, _, class_name = spec.rpartition(":")
    file = get_generator_file(spec)
    directories = [options.code]
    if file and file.is_file():
        directories.append(file.parent)
    elif module_name:
        directories.append(import_directory)
    set_search_directories(filter(None, directories))

    if not spec:
        return None
    if builtin := BUILTIN_GENERATORS.get(spec.lower()):
        return _create_builtin_architecture(builtin, options, is_explicit=True)
    if not module_name:
        raise CheckpointError(
            f"--generator {spec} is not a known architecture. Pass file.py:Name, "
            f"package.module:Name or one of: {', '.join(BUILTIN_GENERATORS)}."
        )
    hint = "The module must not start training on import; --code DIR adds an import directory."
    with wrap_errors(f"{module_name} cannot be imported", hint, CheckpointError):
        module = import_file(file) if file else importlib.import_module(module_name)
    if not hasattr(module, class_name):
        raise CheckpointError(
            f"{module_name} defines no {class_name}. Specify the generator's class name, as in "
            f"--generator {module_name}:Name."
        )
    return _create_user_architecture(module, class_name, options)


def _create_builtin_architecture(
    builtin: BuiltinGenerator, options: GeneratorOptions, is_explicit: bool
) -> GeneratorArchitecture:
    return GeneratorArchitecture(
        name=builtin.name,
        build_network=builtin.create_builder(options),
        is_explicit=is_explicit,
        arguments=_format_generator_args(options),
    )


def _create_user_architecture(
    module: ModuleType, name: str, options: GeneratorOptions
) -> GeneratorArchitecture:
    """Return the architecture for attribute `name` of `module`: a class, factory or instance."""
    factory = getattr(module, name)
    arguments = _format_generator_args(options)

    def build_network(state_dict: StateDict) -> nn.Module:
        if isinstance(factory, nn.Module):
            return copy.deepcopy(factory)
        hint = "Pass its arguments with --generator-args NAME=VALUE."
        with wrap_errors(f"{name}{arguments or '()'} failed", hint, CheckpointError):
            network = factory(**copy.deepcopy(options.generator_args))
        if not isinstance(network, nn.Module):
            raise CheckpointError(
                f"{name}() returned a {type(network).__name__}, not a torch module. Pass a class "
                "or factory that returns an nn.Module as --generator."
            )
        return network

    return GeneratorArchitecture(
        name=name, build_network=build_network, arguments=arguments, module=module
    )


def _require_matching_ema_weights(
    selected_prefix: str, mismatches: dict[str, str], path: Path
) -> None:
    """Raise `CheckpointError` if `selected_prefix` is raw and an EMA prefix is in `mismatches`.

    The EMA weights are the released ones, so a fallback to the raw weights would be invalid.
    """
    if is_ema_name(selected_prefix):
        return
    for prefix, mismatch in mismatches.items():
        if is_ema_name(prefix) and not is_discriminator_name(prefix):
            raise CheckpointError(
                f"{path}, under {prefix!r}, {mismatch}. Save the EMA weights in a separate file."
            )


def _get_ignored_prefixes(network: nn.Module) -> list[str]:
    """Return `network.ignored_weights`: the key prefixes of other networks in the checkpoint."""
    return list(getattr(network, "ignored_weights", []))


def _format_generator_args(options: GeneratorOptions) -> str:
    pairs = [f"{name}={value!r}" for name, value in options.generator_args.items()]
    return f"({', '.join(pairs)})" if pairs else ""
