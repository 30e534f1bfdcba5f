"""Whether a pipeline can learn of a change only through files that a record names, or that Python opens.

The answer is no for all that is not known to be harmless: a database, `h5py`, `os`, `np.load`, shared memory.
"""

import logging
import re
from collections.abc import Iterable
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType

import numpy as np
import torch
from monai.data import BaseWSIReader, ImageDataset, ITKReader

from epochwise.cache.keys.code import CodeDescriber
from epochwise.cache.keys.describe import Undescribable
from epochwise.cache.keys.modules import inner_imports
from epochwise.utils.code import is_library
from epochwise.utils.generators import GENERATOR_TYPES

_HARMLESS = frozenset(
    {"builtins", "_thread", "abc", "argparse", "collections", "copy", "copyreg", "dataclasses", "enum", "functools"}
    | {"itertools", "logging", "math", "random", "re", "reprlib", "time", "types", "typing", "warnings"}
    | {"einops", "epochwise", "monai", "numpy", "scipy", "torch"}
)
# Those libraries do their input under such names. They may map a file, keep it open or test that it exists, and no
# hook hears that. Any name that is like one is refused, as a needless refusal costs only a little time.
_INPUT = re.compile(
    r"(?i:load|file|m(em)?map|fromtxt)|Reader|Storage"
    r"|^(io|lib|seek|apps|bundle|distributed|multiprocessing|eval|exec|getattr|__import__)$"
)
_PLAIN = frozenset({str, int, float, dict, list, tuple})  # A datalist may have millions, so they are passed over first.
_DATA = (np.ndarray, torch.Tensor, logging.Logger, *GENERATOR_TYPES)


def reads_only_seen_files(things: Iterable[object]) -> bool:
    """`things` are all that a pipeline and its records hold."""
    things = [each for each in things if type(each) not in _PLAIN]
    others = [each for each in things if not isinstance(each, PurePath) and not _is_harmless(_module_of(each))]
    may_name_files = others or any(isinstance(each, ImageDataset) for each in things)
    unheard = (PurePath, ITKReader, BaseWSIReader) if may_name_files else ()  # Those readers are compiled.
    if any(_is_shared(each) or isinstance(each, unheard) for each in things):
        return False
    try:
        _Reach(None).text(others)
    except (Undescribable, RecursionError):
        return False
    return True


class _Reach(CodeDescriber):
    """Goes through the user's code as a key does, and raises at the first thing that could read unheard."""

    def text(self, value: object) -> str:
        module, names = _module_of(value), value.co_names if isinstance(value, CodeType) else ()
        if is_library(module) and callable(value):
            names = (getattr(value, "__name__", type(value).__name__),)
        modules = [module] * is_library(module) + (inner_imports(value) if isinstance(value, FunctionType) else [])
        if _is_shared(value) or any(map(_INPUT.search, names)) or not all(map(_is_harmless, modules)):
            raise Undescribable
        return "" if isinstance(value, _DATA) else super().text(value)

    def _refuse_randomness(self, value: object) -> None:
        """A record's draws are the same whenever it is loaded."""

    def _whole(self, module: ModuleType) -> str:
        if not _is_harmless(module.__name__):
            raise Undescribable
        return ""


def _is_harmless(module: str) -> bool:
    package = module.partition(".")[0]
    return package in _HARMLESS and (package == "epochwise" or is_library(package))


def _module_of(thing: object) -> str:
    if isinstance(thing, ModuleType):
        return thing.__name__
    if isinstance(thing, FunctionType):  # `functools.wraps` changes its `__module__`.
        return thing.__globals__.get("__name__", "")
    return (getattr(thing, "__module__", None) if callable(thing) else None) or type(thing).__module__


def _is_shared(thing: object) -> bool:
    """Whether it is an array whose memory another process could write to."""
    if isinstance(thing, torch.Tensor):
        return thing.is_shared()
    if isinstance(thing, np.ndarray) and thing.base is not None:
        return _is_shared(thing.base) or not isinstance(thing.base, np.ndarray | torch.Tensor | bytes | bytearray)
    return isinstance(thing, memoryview)
