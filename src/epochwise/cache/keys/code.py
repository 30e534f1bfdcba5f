"""Cache keys for transforms and records."""

import ctypes
import dis
import functools
import inspect
import itertools
import logging
import sys
import threading
import weakref
from collections.abc import Mapping
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType

import numpy as np
import torch
from monai.data import ImageReader
from monai.transforms import RandomizableTrait

from epochwise.cache.keys.describe import Describer, Undescribable, digest
from epochwise.cache.keys.drift import Drift, Read, in_order
from epochwise.cache.keys.files import file_stamps
from epochwise.cache.keys.modules import inner_imports, stamp_of, version_of
from epochwise.utils.code import (
    closure_values,
    global_values,
    is_library,
    loaded,
    nested_code,
    qualified,
    values_taken,
)
from epochwise.utils.generators import GENERATOR_TYPES
from epochwise.utils.pipeline import is_sequence
from epochwise.utils.walk import attribute_reader

# Objects of these types only coordinate or report, so they do not decide what a transform returns.
_INERT = (type(threading.Lock()), type(threading.RLock()), threading.local, threading.Event, logging.Logger)
_CLASS_BOOKKEEPING = frozenset({"_abc_impl", "__annotate__", "__annotate_func__"})


class HoldsRandomness(Undescribable):
    """A transform that MONAI takes for deterministic holds a generator or a random transform."""


class CodeDescriber(Describer):
    """Describes transforms: the user's by code and attributes, a library's by version and attributes."""

    def __init__(self, drift: Drift | None) -> None:
        super().__init__()
        self._drift = drift
        self._recipes = 0  # how many results of `__reduce__` are being described, one inside another
        self.met_other_code = False  # whether it has met code that is not MONAI's own

    def other(self, value: object) -> str:
        self._refuse_randomness(value)
        if isinstance(value, _INERT):
            return "inert"
        if isinstance(value, ctypes.CDLL | torch.ScriptFunction | torch.ScriptMethod) or _is_proxy(value):
            raise _unseen_code(value)
        if isinstance(value, loaded("multiprocessing.managers", "BaseProxy")):
            raise Undescribable(f"a {type(value).__name__}, whose contents are in another process")
        if isinstance(value, CodeType):
            return f"code:{value.co_code.hex()}{self.text((value.co_consts, value.co_names, value.co_varnames))}"
        if isinstance(value, ModuleType):
            return self._versioned(value.__name__, value.__name__) + self._whole(value)
        if isinstance(value, _Followed):
            return self._versioned(value, value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, MethodType):
            return self.text((value.__func__, value.__self__))
        if isinstance(value, BuiltinFunctionType):
            return self._versioned(value.__module__, qualified(value)) + self.text(value.__self__)
        if isinstance(value, staticmethod | classmethod):
            return self.text(value.__func__)
        if isinstance(value, property):
            return self.text(value.fget)
        if isinstance(value, functools.cached_property):
            return self.text(value.func)
        if hasattr(value, "cache_info") and hasattr(value, "__wrapped__"):
            return self.text(value.__wrapped__)
        if isinstance(value, Mapping) and not isinstance(value, dict):
            return self._watched(value, self.text(type(value)) + self.mapping(value))
        if _is_plain_object(value):
            try:
                attributes = functools.partial(_attributes, value, _passing_attributes(value))
                return self.text(type(value)) + self._slots(value, attributes, functools.partial(vars, value))
            except Undescribable as reason:  # a pandas row or a PIL image knows better what its state is
                if isinstance(reason, HoldsRandomness) or not _has_own_state(value):
                    raise
        self.met_other_code = True
        if callable(value) and _goes_by_name(value):
            if not _is_installed(value):
                raise _unseen_code(value)
            if hasattr(value, "__code__"):
                return self._compiled(value)
        self._recipes += 1
        try:
            return self._watched(value, super().other(value))
        finally:
            self._recipes -= 1

    def _refuse_randomness(self, value: object) -> None:
        if isinstance(value, GENERATOR_TYPES) or (isinstance(value, RandomizableTrait) and not is_sequence(value)):
            raise HoldsRandomness(f"a {type(value).__name__}")

    def _compiled(self, function: object) -> str:
        """Describe a library's Cython function.

        If it only rebuilds a pickled object, its name is left out, because the keys of existing caches lack it.
        """
        if self._recipes:
            return self.text(type(function)) + "{}"
        return self._versioned(function.__module__, qualified(function))

    def _slots(self, holder: object, read: Read, look: Read | None = None) -> str:
        if self._drift is None:
            return in_order({name: self.text(value) for name, value in read().items()})
        return self._drift.describe(holder, read, self.text, look)

    def _watched(self, value: object, text: str) -> str:
        """The text of an object that is not described by its attributes. Setting one must still be noticed."""
        if self._drift is not None and (read := attribute_reader(value))():
            self._drift.describe(value, read, lambda _: "")
        return text

    def _versioned(self, module: str | None, name: str) -> str:
        return f"{name}=={version_of(module)}"

    def _whole(self, module: ModuleType) -> str:
        """Describe all of a user's module, for code that may use any part of it."""
        if is_library(module.__name__):
            return ""
        return stamp_of(module.__name__) + self._slots(module, lambda: _settings(module))

    def _class(self, kind: type) -> str:
        if is_library(kind.__module__):
            package = kind.__module__.partition(".")[0]
            self.met_other_code |= not (package in ("numpy", "builtins") or _is_monais_core(kind.__module__))
            return self._versioned(kind.__module__, qualified(kind))
        self.met_other_code = True
        return qualified(kind) + self.text(kind.__bases__) + self._slots(kind, lambda: _members(kind))

    def _function(self, function: FunctionType) -> str:
        module = function.__globals__.get("__name__")
        self.met_other_code |= not _is_monais_core(module or "")
        if is_library(module) and "<" not in function.__code__.co_name and not function.__closure__:
            return self._versioned(module, qualified(function))
        fixed = self.text((function.__code__, function.__defaults__, function.__kwdefaults__))
        closure = self._slots(function, lambda: closure_values(function))
        imported = "".join(map(stamp_of, inner_imports(function)))
        text = fixed + closure + self._slots(function.__globals__, lambda: _globals(function)) + imported
        if is_library(module):
            return text
        attributes = self._slots(vars(function), lambda: _function_attributes(function))
        return text if attributes == "{}" else text + attributes


def _is_monais_core(module: str) -> bool:
    """Some transforms of `monai.apps` draw from a global generator although they are not `Randomizable`."""
    return module.startswith("monai.") and not module.startswith("monai.apps.")


def _unseen_code(value: object) -> Undescribable:
    return Undescribable(f"a {qualified(type(value))}, whose code cannot be seen")


def _is_proxy(value: object) -> bool:
    """Whether it is a wrapper that passes for the function inside it, so that its own code would go unseen."""
    passes_for_function = value.__class__ in (FunctionType, MethodType) and type(value) is not value.__class__
    return passes_for_function and type(value) not in weakref.ProxyTypes


def _goes_by_name(value: object) -> bool:
    """Whether pickle would save nothing of it but its name."""
    return hasattr(value, "__qualname__") or isinstance(value, np.ufunc)


def _is_installed(value: object) -> bool:
    """Whether it is a part of a library, and not something that a library has made of the user's code."""
    if hasattr(value, "__objclass__"):
        return is_library(value.__objclass__.__module__)
    if hasattr(value, "__code__"):
        return is_library(getattr(value, "__module__", None)) and not hasattr(value, "__wrapped__")
    name = getattr(value, "__name__", "")
    homes = (home for home, module in list(sys.modules.items()) if _namespace(module).get(name) is value)
    return any(map(is_library, homes))


def _namespace(module: object) -> Mapping[str, object]:
    """A module's variables. They are empty for a subclass of `ModuleType`, as looking into a lazy one imports it."""
    return vars(module) if type(module) is ModuleType else {}


def _function_attributes(function: FunctionType) -> dict[str, object]:
    return {name: value for name, value in vars(function).items() if not name.startswith("_")}


def _globals(function: FunctionType) -> dict[str, object]:
    values = global_values(function)
    for name, module in list(values.items()):
        if isinstance(module, ModuleType) and not is_library(module.__name__):  # as in `settings.SCALE`
            used = {each for code in nested_code(function.__code__) for each in code.co_names}
            parts = {f"{name}.{each}": value for each, value in values_taken(function, module).items()}
            taken = _attributes_taken(function.__code__, name)
            is_followed = taken is not None and taken <= vars(module).keys()
            if parts and is_followed and used.isdisjoint({"getattr", "vars", "__dict__"}):
                values[name] = _followed(module.__name__)
            values.update(parts)
    return values


@functools.lru_cache(maxsize=1024)
def _attributes_taken(code: CodeType, name: str) -> frozenset[str] | None:
    """The attributes that code takes from one of its globals. None if it also uses the global as a whole."""
    taken = set()
    for part in nested_code(code):
        instructions = (each for each in dis.get_instructions(part) if each.opname != "EXTENDED_ARG")
        for load, following in itertools.pairwise(instructions):
            if load.opname in ("LOAD_GLOBAL", "LOAD_NAME") and load.argval == name:
                if following.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
                    return None
                taken.add(following.argval)
    return frozenset(taken)


class _Followed(str):
    """The name of a user's module whose used attributes are each described, so that the rest of it does not count."""


_followed = functools.cache(_Followed)


def _settings(module: ModuleType) -> dict[str, object]:
    plain = (str, int, float, bool)
    return {name: value for name, value in vars(module).items() if type(value) in plain and not name.startswith("_")}


def _members(kind: type) -> dict[str, object]:
    return {
        # Listening to `set_epoch` must not change a key.
        name: getattr(member, "epochwise_wraps", member) if name == "set_epoch" else member
        for name, member in vars(kind).items()
        if name not in _CLASS_BOOKKEEPING
        and not inspect.ismemberdescriptor(member)
        and (isinstance(member, FunctionType) or not name.startswith("__"))
    }


class _Plain:
    """A class whose objects hold nothing but a `__dict__`, to compare the sizes of other classes with."""


def _is_plain_object(value: object) -> bool:
    """Whether `vars(value)` is all of its state: no base class is written in C or has slots."""
    bases = type(value).__mro__[:-1]
    in_python = all(hasattr(base, "__module__") and "__module__" in vars(base) for base in bases)
    simple = not any(vars(base).get("__slots__") or "__reduce__" in vars(base) for base in bases)
    # The classes of pybind11 and its like look as if they were written in Python, but their objects are larger.
    has_state_in_c = type(value).__basicsize__ > _Plain.__basicsize__
    return hasattr(value, "__dict__") and in_python and simple and not has_state_in_c


def _has_own_state(value: object) -> bool:
    own = getattr(type(value), "__getstate__", None) is not getattr(object, "__getstate__", None)
    return own and not callable(value)


def _attributes(value: object, ignored: set[str]) -> dict[str, object]:
    return {name: item for name, item in vars(value).items() if name not in ignored}


def _passing_attributes(value: object) -> set[str]:
    ignored = {"_tracing"}  # made on a transform's first call
    if isinstance(value, ImageReader):
        ignored |= {"filenames", "has_series", "_setup_done"}  # These describe the file that the reader has read last.
    elif isinstance(value, RandomizableTrait):
        ignored.add("R")  # a plain Compose has a generator that it never draws from
    elif isinstance(value, torch.nn.Module):
        ignored.add("_compiled_call_impl")
    return ignored


def describe_transform(transform: object, drift: Drift) -> tuple[str, bool]:
    """A transform's description, and whether it runs any code that is not MONAI's."""
    describer = CodeDescriber(drift)
    try:
        return digest(describer.text(transform)).hex(), describer.met_other_code
    except RecursionError as error:
        raise Undescribable("objects that are nested too deeply") from error


def describe_record(record: object, *, lasting: bool) -> str:
    """The record, and the files that it names as they are now. `lasting` is for a cache on disk."""
    return CodeDescriber(None).text(record) + repr(file_stamps(record, lasting=lasting))
