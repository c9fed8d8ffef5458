"""An `nn.Module` or other Python callable as an evaluator, and the digest that identifies it."""

import hashlib
import pickle
import site
import sys
import sysconfig
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ganaudit.evaluators.custom import CustomEvaluator
from ganaudit.evaluators.preprocessing import NORMALIZATIONS, Preprocessor
from ganaudit.runtime.errors import ConfigurationError, wrap_errors
from ganaudit.schema.option_types import InputScale

_SCALAR_TYPES = bool | int | float | str | bytes | slice | Enum | np.generic | torch.dtype
_FUNCTION_TYPES = (FunctionType, MethodType, partial)
_LIBRARY_DIRECTORIES = (
    *site.getsitepackages(),
    site.getusersitepackages(),
    sysconfig.get_path("stdlib"),
)
_BASE_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))


class CallableEvaluator(CustomEvaluator):
    """An evaluator that wraps a callable passed to the Python API.

    The callable is neither moved nor cast. Inputs are converted to the device and dtype of its
    parameters, and its modules are in eval mode only during each call.
    """

    cacheable = False  # its output can depend on state that `CallableFingerprint` does not reach
    mismatch_fix = "Pass it with its original weights, code, attributes and Python version."

    def __init__(
        self,
        name: str,
        network: Callable[..., Any],
        input_range: InputScale | None,
        device: torch.device,
    ) -> None:
        if isinstance(network, type):
            raise ConfigurationError(
                f"The evaluator {name} is a class. Pass an instance with its weights loaded."
            )
        with wrap_errors(
            f"The evaluator {name} references an object that cannot be hashed",
            "Pass the module itself, or the path of an ONNX file.",
            ConfigurationError,
        ):
            fingerprint = CallableFingerprint(network)
        self._network = network
        self._modules = fingerprint.modules
        self._input_dtype: torch.dtype | None = None
        if (parameter := _find_float_parameter(self._modules)) is not None:
            device = parameter.device
            if isinstance(network, nn.Module):  # a function is expected to cast its own input
                self._input_dtype = parameter.dtype
        preprocessor = Preprocessor(NORMALIZATIONS[input_range or "0:1"])
        super().__init__(name, fingerprint.digest, preprocessor, device)

    def run_network(self, inputs: Tensor) -> Any:
        training_modules = [module for module in self._modules if module.training]
        try:
            for module in training_modules:
                module.training = False
            return self._network(inputs.to(dtype=self._input_dtype))
        finally:
            for module in training_modules:
                module.training = True


def _find_float_parameter(modules: list[nn.Module]) -> Tensor | None:
    for module in modules:
        for parameter in module.parameters(recurse=False):
            if parameter.is_floating_point():
                return parameter
    return None


class CallableFingerprint:
    """A hash of all tensors, code and scalar values that are reachable from an object.

    Code in installed libraries is hashed by name only, so an upgrade does not invalidate a lock.
    Locks store the digest, so the order and content of what is hashed must not change.

    Attributes:
        digest: The SHA-256, in hexadecimal.
        modules: Every reachable `nn.Module`, in traversal order.
    """

    def __init__(self, root: object) -> None:
        self.modules: list[nn.Module] = []
        self._hasher = hashlib.sha256()
        self._visited: dict[int, object] = {}
        self._hash_value(root)
        self.digest = self._hasher.hexdigest()

    def _hash_value(self, value: Any) -> None:
        if value is None or isinstance(value, _SCALAR_TYPES):
            self._hasher.update(f"{value!r};".encode())
        elif isinstance(value, tuple):  # not tracked by id: the compiler may merge equal tuples
            for item in value:
                self._hash_value(item)
        elif id(value) not in self._visited:
            self._visited[id(value)] = value  # the reference prevents reuse of its id
            for child in self._get_children(value):
                self._hash_value(child)

    def _get_children(self, value: Any) -> Iterable[Any]:
        """Return the values that determine the behaviour of `value`."""
        match value:
            case Tensor():
                content = value.detach().cpu().contiguous().flatten().view(torch.uint8)
                return value.dtype, *value.shape, hashlib.sha256(content.numpy().data).digest()
            case np.ndarray():
                return str(value.dtype), *value.shape, hashlib.sha256(value.tobytes()).digest()
            case list():
                return value
            case set() | frozenset():
                return sorted(repr(item) for item in value if isinstance(item, _SCALAR_TYPES))
            case Mapping():
                return value.items()
            case nn.Module():
                self.modules.append(value)
                return _iter_module_children(value)
            case CodeType():
                return value.co_code, value.co_names, value.co_consts
            case FunctionType():
                return _iter_function_children(value)
            case MethodType():
                return value.__self__, value.__func__
            case partial():
                return value.func, value.args, value.keywords
            case staticmethod() | classmethod():
                return [value.__func__]
            case property():
                return [value.fget]
            case type():
                return value.__name__, _get_user_defined_members(value)
            case ModuleType():
                return [value.__name__]
        if callable(value) or _get_user_defined_members(type(value)):
            return type(value), getattr(value, "__name__", None), getattr(value, "__dict__", None)
        return [pickle.dumps(value, protocol=5)]  # an unpicklable object raises: none is skipped


def _iter_module_children(module: nn.Module) -> Iterable[Any]:
    yield type(module), module.extra_repr()
    yield from module.named_parameters(recurse=False)
    yield from module.named_buffers(recurse=False)
    yield from module.named_children()
    yield *module._forward_pre_hooks.values(), *module._forward_hooks.values()
    for name, value in vars(module).items():
        if name in _BASE_MODULE_ATTRIBUTES:
            continue
        # The data attributes of a library's module vary between its versions, so they are skipped.
        if isinstance(value, _FUNCTION_TYPES) or _get_user_defined_members(type(module)):
            yield name, value
    if isinstance(module, torch.fx.GraphModule):
        yield module.code


def _iter_function_children(function: FunctionType) -> Iterable[Any]:
    # A library's decorator holds the user's function in its closure, so closures always count.
    yield tuple(cell.cell_contents for cell in function.__closure__ or ())
    if _is_library_file(function.__code__.co_filename):
        yield function.__qualname__
        return
    yield function.__code__, function.__defaults__, function.__kwdefaults__
    names = _list_referenced_names(function.__code__)
    for value in map(function.__globals__.get, names):
        yield value
        if isinstance(value, ModuleType) and _is_user_module(value):
            yield tuple(map(vars(value).get, names))


def _list_referenced_names(code: CodeType) -> list[str]:
    """Return the global and attribute names used by `code` and its nested functions."""
    names = list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names += _list_referenced_names(constant)
    return names


def _get_user_defined_members(cls: type) -> tuple[Any, ...]:
    """Return the (name, member) pairs that user code defines in `cls` and its bases.

    `__init__` is excluded, because its effect is captured by the instance's attributes.
    """
    return tuple(
        (name, member)
        for base in cls.__mro__
        if _is_user_module(sys.modules.get(base.__module__))
        for name, member in vars(base).items()
        if name == "__call__" or not name.startswith(("__", "_abc_"))
    )


def _is_user_module(module: ModuleType | None) -> bool:
    if module is None or module.__name__ == "__main__":
        return True
    return not _is_library_file(getattr(module, "__file__", None) or "<frozen>")


def _is_library_file(file_name: str) -> bool:
    return file_name.startswith((*_LIBRARY_DIRECTORIES, "<frozen"))
