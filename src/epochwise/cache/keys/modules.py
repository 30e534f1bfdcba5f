"""What stands for a whole module in a key: an installed one's version, or the source of the user's package."""

import ast
import dis
import functools
import hashlib
import importlib.metadata
import importlib.util
import sys
from pathlib import Path
from types import CodeType, FunctionType

from epochwise.utils.code import is_library, is_library_file, nested_code


def version_of(module: str | None) -> str:
    package = (module or "").partition(".")[0]
    version = getattr(sys.modules.get(package), "__version__", None)
    if version is not None:
        return str(version)
    return _installed_version(package) if is_library(package) else ""


def stamp_of(module: str) -> str:
    """A text that changes with any source file of the module's package, or of the user's packages that it imports."""
    seen: dict[str, str] = {}
    left = [module]
    while left:
        package = left.pop().partition(".")[0]
        if package in seen or package in ("monai", "torch", "numpy"):
            continue
        if package in sys.stdlib_module_names and is_library(package):
            continue
        files = _files_of(package)
        if not files or is_library_file(str(files[0])):
            seen[package] = _installed_version(package)
            continue
        scans = [_scan(file, file.stat().st_mtime_ns, file.stat().st_size) for file in files]
        seen[package] = "".join(checksum for checksum, _ in scans)
        left += [name for _, imported in scans for name in imported]
    return repr(sorted(seen.items())) if seen else ""


def _files_of(package: str) -> list[Path]:
    """The package's source files. Nothing is imported, so a key does not depend on whether the transform has run."""
    try:
        spec = importlib.util.find_spec(package)
    except ValueError:  # the script itself, or a module that was made by hand
        file = getattr(sys.modules.get(package), "__file__", None)
        return [Path(file)] if file else []
    if spec is None or not spec.submodule_search_locations:
        return [Path(spec.origin)] if spec and spec.has_location and spec.origin else []
    folders = [Path(each) for each in spec.submodule_search_locations]
    return folders if is_library_file(str(folders[0])) else sorted(x for each in folders for x in each.rglob("*.py"))


@functools.cache
def _scan(file: Path, *_stamp: int) -> tuple[str, list[str]]:
    source = file.read_bytes()
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):  # The file is compiled, or could not be imported either.
        nodes = []
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module and not node.level]
    return hashlib.sha256(source).hexdigest(), names


@functools.cache
def _installed_version(package: str) -> str:
    if not package or package in sys.stdlib_module_names:
        return ""
    return ",".join(sorted({importlib.metadata.version(each) for each in _distributions().get(package, ())}))


_distributions = functools.cache(importlib.metadata.packages_distributions)


@functools.lru_cache(maxsize=1024)
def _imports(code: CodeType) -> tuple[str, ...]:
    instructions = (each for part in nested_code(code) for each in dis.get_instructions(part))
    return tuple(sorted({each.argval for each in instructions if each.opname == "IMPORT_NAME"}))


def inner_imports(function: FunctionType) -> list[str]:
    """The modules that a user's function imports as it runs."""
    module = function.__globals__.get("__name__")
    package = function.__globals__.get("__package__")
    if is_library(module):
        return []
    # An import is taken to be relative if the function's package holds such a module.
    folder = Path(function.__code__.co_filename).parent
    near = {each.stem for each in folder.iterdir()} if package and folder.is_dir() else set()
    return [
        package if package and name.partition(".")[0] in {"", *near} else name for name in _imports(function.__code__)
    ]
