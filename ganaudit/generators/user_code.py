"""Import the user's generator code, and list its source files with their digests."""

import ast
import importlib
import importlib.util
import logging
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from weakref import WeakKeyDictionary

from ganaudit.runtime.errors import CheckpointError
from ganaudit.runtime.files import compute_source_digest
from ganaudit.schema.evidence import CodeFile
from ganaudit.schema.option_types import get_generator_file

logger = logging.getLogger(__name__)

_FILE_MODULE_PREFIX = "ganaudit_user_"
_PACKAGE_DIRECTORY = Path(__file__).parents[1]

# Each directory that was added to `sys.path`, with the modules that were imported before it.
_added_directories: dict[Path, set[str]] = {}
# The directories of the last `set_search_directories`, unresolved.
_search_directories: list[Path] = []
# Python does not reload a module when its file changes, so the digest is cached for each module.
_module_digests: WeakKeyDictionary[ModuleType, str] = WeakKeyDictionary()


def set_search_directories(directories: Iterable[Path]) -> None:
    """Append `directories` to `sys.path`, where they cannot shadow an installed package.

    Directories from an earlier call are removed, and their modules unloaded: many projects have a
    `model` or `training` module, and Python would keep using the first that it imported.

    Raises:
        CheckpointError: A path is not a directory.
    """
    _search_directories[:] = [directory.expanduser() for directory in directories]
    resolved_directories = [directory.resolve() for directory in _search_directories]
    for directory in resolved_directories:
        if not directory.is_dir():
            raise CheckpointError(
                f"{directory} is not a directory. Pass the directory that contains the code."
            )
    for directory in _added_directories.keys() - resolved_directories:
        _unload_directory(directory, _added_directories.pop(directory))
    for directory in resolved_directories:
        if directory not in {Path(entry).resolve() for entry in sys.path}:
            logger.debug("Appending %s to sys.path", directory)
            sys.path.append(str(directory))
            _added_directories[directory] = set(sys.modules)
    importlib.invalidate_caches()


def import_file(path: Path) -> ModuleType:
    """Import the Python file `path` under `_FILE_MODULE_PREFIX`, and return the module."""
    spec = importlib.util.spec_from_file_location(f"{_FILE_MODULE_PREFIX}{path.stem}", path)
    assert spec and spec.loader  # any path that ends in .py has both
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    spec.loader.exec_module(module)
    return module


def list_code_files(generator_spec: str | None, module_names: Iterable[str]) -> list[CodeFile]:
    """Return the generator's source files, found by following import statements transitively.

    Installed libraries are omitted, except for the module that `generator_spec` names.

    Args:
        generator_spec: The value of `--generator`.
        module_names: Further imported modules to start from.
    """
    generator_module_name = _get_module_name(generator_spec or "")
    library_directories = _get_library_directories()
    pending = [generator_module_name, *module_names]
    visited = set[str]()
    code_files = set[CodeFile]()
    while pending:
        module_name = pending.pop()
        if module_name in visited:
            continue
        visited.add(module_name)
        module = sys.modules.get(module_name)
        attributes = getattr(module, "__dict__", {})
        file = Path(attributes.get("__file__") or "").absolute()
        is_library = any(map(file.is_relative_to, library_directories))
        if file.suffix != ".py" or (is_library and module_name != generator_module_name):
            continue
        if module and file.is_file():
            source = file.read_bytes()
            sha256 = _module_digests.setdefault(module, compute_source_digest(source))
            code_files.add(_create_code_file(module_name, file, sha256))
            pending += _list_imports(source, attributes.get("__package__"))
    return sorted(code_files, key=lambda code_file: (code_file.name, code_file.sha256))


def _unload_directory(directory: Path, earlier_modules: set[str]) -> None:
    """Remove `directory` from `sys.path`, and the modules imported from it from `sys.modules`."""
    sys.path[:] = [entry for entry in sys.path if entry != str(directory)]
    for name in sys.modules.keys() - earlier_modules:
        package_path = directory / name.partition(".")[0]
        attributes = getattr(sys.modules[name], "__dict__", {})
        if file := attributes.get("__file__"):
            is_top_level_module = Path(file) == package_path.with_suffix(".py")
            is_in_directory = is_top_level_module or Path(file).is_relative_to(package_path)
        else:  # a namespace package
            is_in_directory = "__path__" in attributes and package_path.is_dir()
        if is_in_directory and package_path.name not in earlier_modules:
            del sys.modules[name]


def _get_module_name(generator_spec: str) -> str:
    """Return the `sys.modules` key of the file or module that `generator_spec` references."""
    file = get_generator_file(generator_spec)
    return f"{_FILE_MODULE_PREFIX}{file.stem}" if file else generator_spec.rpartition(":")[0]


def _get_library_directories() -> list[Path]:
    """Return the directories of the standard library, installed packages and ganaudit itself."""
    return [
        Path(sysconfig.get_path("stdlib")),
        *map(Path, site.getsitepackages()),
        Path(site.getusersitepackages()),
        _PACKAGE_DIRECTORY,
    ]


def _list_imports(source: bytes, package: str | None) -> Iterator[str]:
    """Yield each module name that an import in `source` may reference, and its parent packages."""
    with suppress(SyntaxError):  # the file changed after it was imported
        for node in ast.walk(ast.parse(source)):
            names = []
            if isinstance(node, ast.Import):
                names = [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                with suppress(ImportError):  # a relative import outside a package
                    relative_name = "." * node.level + (node.module or "")
                    base = importlib.util.resolve_name(relative_name, package)
                    names = [f"{base}.{alias.name}" for alias in node.names]
            for name in names:
                yield from (name.rsplit(".", depth)[0] for depth in range(name.count(".") + 1))


def _create_code_file(module_name: str, file: Path, sha256: str) -> CodeFile:
    """Return a `CodeFile` for `file` with only relative paths, because cards are published.

    The name is relative to the import root. The path is relative to the working directory, or None
    if there is no such path.
    """
    resolved_path = file.parent.resolve() / file.name
    depth = module_name.count(".") + (2 if file.stem == "__init__" else 1)
    name = Path(*file.parts[-depth:])
    path = resolved_path
    for directory in _search_directories:
        if resolved_path.is_relative_to(directory.resolve()):
            name = resolved_path.relative_to(directory.resolve())
            path = resolved_path if directory.is_absolute() else directory / name
            break
    if path.is_relative_to(Path.cwd()):
        path = path.relative_to(Path.cwd())
    relative_path = None if path.is_absolute() else path.as_posix()
    return CodeFile(name=name.as_posix(), sha256=sha256, path=relative_path)
