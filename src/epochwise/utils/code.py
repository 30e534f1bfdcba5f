"""What a function refers to, and whether it is the user's code or a library's."""

import dis
import functools
import os
import site
import sys
import sysconfig
from numbers import Real
from types import CodeType, FunctionType, ModuleType
from typing import Any


@functools.cache
def _library_folders() -> tuple[str, ...]:
    return (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())


@functools.cache
def _standard_folders() -> tuple[str, ...]:
    """Where Python's own modules are. The compiled ones lie apart from the rest on some systems."""
    compiled = (sysconfig.get_config_var("DESTSHARED"), os.path.join(sys.base_exec_prefix, "DLLs"))
    return (os.path.dirname(os.__file__), *filter(None, compiled))


def is_library(module_name: str | None) -> bool:
    """Whether a module is installed code, which its version identifies."""
    package = (module_name or "").partition(".")[0]
    if package in ("monai", "torch", "numpy"):
        return True
    file = getattr(sys.modules.get(package), "__file__", None)
    if package in sys.stdlib_module_names:  # A file of the user's may have such a name too, as in `statistics.py`.
        return not isinstance(file, str) or is_library_file(file) or file.startswith(_standard_folders())
    return package not in ("__main__", "__mp_main__") and isinstance(file, str) and is_library_file(file)


@functools.cache
def is_users(module_name: str) -> bool:
    """Whether a module is neither a library's nor epochwise's, which may run from a clone."""
    return not module_name.startswith("epochwise.") and not is_library(module_name)


def is_library_file(path: str) -> bool:
    return path.startswith(_library_folders() + _site_folders_among(*sys.path))


@functools.lru_cache(maxsize=8)
def _site_folders_among(*search_path: object) -> tuple[str, ...]:
    """A `.pth` file or PYTHONPATH may lead to the packages of another environment, which `site` does not list."""
    folders = (os.path.abspath(each) for each in search_path if isinstance(each, str) and "-packages" in each)
    return tuple(each + os.sep for each in folders if os.path.basename(each) in ("site-packages", "dist-packages"))


def nested_code(code: CodeType) -> list[CodeType]:
    """A code object and those of the functions and comprehensions inside it."""
    inner = (nested_code(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return [code, *(each for codes in inner for each in codes)]


@functools.lru_cache(maxsize=1024)
def _global_names(code: CodeType) -> tuple[str, ...]:
    instructions = (each for part in nested_code(code) for each in dis.get_instructions(part))
    return tuple(sorted({each.argval for each in instructions if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")}))


def closure_values(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        try:
            values[name] = cell.cell_contents
        except ValueError:  # a variable that has not been assigned yet
            continue
    return values


def global_values(function: FunctionType) -> dict[str, Any]:
    """The module-level values that a user's function reads."""
    if is_library(function.__globals__.get("__name__")):
        return {}
    names = (name for name in _global_names(function.__code__) if name in function.__globals__)
    values = {name: function.__globals__[name] for name in names}
    if "__local_refs" in values:
        # MONAI turns `@id` in a bundle expression into a look-up in a table of everything built so far.
        table = values.pop("__local_refs")
        constants = (constant for part in nested_code(function.__code__) for constant in part.co_consts)
        values.update({f"@{name}": table[name] for name in constants if isinstance(name, str) and name in table})
    return values


def values_taken(function: FunctionType, module: ModuleType) -> dict[str, Any]:
    """The variables of a module that a function may read, as in `config.transforms`."""
    names = sorted({each for code in nested_code(function.__code__) for each in code.co_names})
    return {name: vars(module)[name] for name in names if name in vars(module)}


def numbers_in(function: object, outer: tuple[object, ...] = ()) -> dict[str, object]:
    """By name, the numbers that a function holds or refers to, as in `epochs`, `args.epochs` or `config["epochs"]`."""
    given: dict[str, Any] = {}
    if isinstance(function, functools.partial):
        given = {f"argument {number}": each for number, each in enumerate(function.args, 1)} | function.keywords
        function = function.func
    if not isinstance(function, FunctionType) or function in outer:
        return {}
    given |= {f"default {number}": each for number, each in enumerate(function.__defaults__ or (), 1)}
    codes, found = nested_code(function.__code__), dict[str, object]()
    names = {each for code in codes for each in (*code.co_names, *code.co_consts) if isinstance(each, str)}
    for name, value in (closure_values(function) | global_values(function) | given).items():
        held = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        used = {key: held[key] for key in sorted(names) if key in held and isinstance(held[key], Real)}
        found[name] = value if isinstance(value, Real) else used | numbers_in(value, (*outer, function))
    if not is_library(function.__globals__.get("__name__")):  # Each release of Python keeps other constants.
        constants = [each for code in codes for each in code.co_consts if isinstance(each, Real)]
        found[f"constants in Python 3.{sys.version_info.minor}"] = repr(constants)
    return found


def qualified(thing: Any) -> str:
    module = getattr(thing, "__module__", None) or ""
    name = getattr(thing, "__qualname__", None) or thing.__name__
    # A spawned process renames the script's module, which must not change the name.
    return f"{'__main__' if module == '__mp_main__' else module}.{name}"


def loaded(module: str, name: str) -> type | tuple[()]:
    """A class for `isinstance`, which matches nothing if the job has not imported its module. That would be slow."""
    return getattr(sys.modules.get(module), name, ())
