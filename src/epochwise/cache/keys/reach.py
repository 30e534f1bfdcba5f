"""Whether a pipeline can learn of a change only through files that a record names, or that Python opens.

The answer is no for all that is not known to be harmless: a database, `h5py`, `os`, shared memory.
"""

import logging
from collections.abc import Iterable
from pathlib import PurePath
from types import FunctionType, ModuleType

import numpy as np
import torch
from monai.data import BaseWSIReader, ImageDataset, ImageReader, ITKReader
from monai.transforms import LoadImage, LoadImaged

from epochwise.cache.keys.code import CodeDescriber
from epochwise.cache.keys.describe import Undescribable
from epochwise.cache.keys.modules import inner_imports
from epochwise.utils.code import is_library
from epochwise.utils.generators import GENERATOR_TYPES

_STANDARD = "builtins _thread abc collections copy copyreg enum functools itertools logging math random re time typing"
_HARMLESS = frozenset({*_STANDARD.split(), "warnings", "einops", "epochwise", "monai", "numpy", "scipy", "torch"})
# Code that holds one of these may test whether a file exists, and no hook hears that.
_FINDING_FILES = (PurePath, LoadImage, LoadImaged, ImageReader)
_DATA = (np.ndarray, torch.Tensor, logging.Logger, *GENERATOR_TYPES)


def reads_only_seen_files(things: Iterable[object]) -> bool:
    """`things` are all that a pipeline and its records hold."""
    things = list(things)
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
        kind = value if isinstance(value, type) else type(value)
        is_all_of_monai = isinstance(value, ModuleType) and value.__name__.startswith("monai")
        if is_all_of_monai or issubclass(kind, _FINDING_FILES) or _is_shared(value):
            raise Undescribable
        if is_library(module := _module_of(value)) and not _is_harmless(module):
            raise Undescribable
        imported = inner_imports(value) if isinstance(value, FunctionType) else []
        if any(name.startswith("monai") or not _is_harmless(name) for name in imported):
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
