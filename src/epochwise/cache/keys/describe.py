"""Text that stands for a value, and is the same for equal values in every process."""

import copyreg
import hashlib
from collections.abc import Mapping
from enum import Enum
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor

from epochwise.formats.codec import raw_bytes
from epochwise.utils.code import qualified

_LITERALS = frozenset({str, int, float, bool, complex, type(None), type(...), range, slice})
_SAMPLE = 256


class Undescribable(Exception):
    """A value has no description that can be trusted."""


def digest(text: str) -> bytes:
    return hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=16).digest()


class Describer:
    """Describes data in full: different values get different texts."""

    def __init__(self) -> None:
        self._open: list[int] = []

    def text(self, value: object) -> str:
        if type(value) in _LITERALS:
            return repr(value)
        if id(value) in self._open:
            return f"<{len(self._open) - self._open.index(id(value))} up>"
        self._open.append(id(value))
        try:
            return self._compound(value)
        finally:
            self._open.pop()

    def _compound(self, value: Any) -> str:
        kind = type(value)
        if kind is dict:
            return self.mapping(value)
        if kind is list or kind is tuple:
            return f"{kind.__name__}({','.join(map(self.text, value))})"
        if kind is set or kind is frozenset:
            return f"set({','.join(sorted(map(self.text, value)))})"
        if isinstance(value, Enum):
            return f"{qualified(kind)}.{value.name}"
        if isinstance(value, PurePath | np.dtype | np.generic | torch.dtype | torch.device | torch.memory_format):
            return f"{kind.__name__}:{value!r}"
        if isinstance(value, bytes | bytearray | memoryview):
            return f"bytes:{len(value)}:{self.contents(np.frombuffer(value, np.uint8))}"
        if isinstance(value, np.ndarray):
            body = self.text(value.tolist()) if value.dtype.hasobject else self.contents(value)
            return f"{kind.__name__}:{value.dtype}:{value.shape}:{body}"
        if isinstance(value, torch.Tensor):
            return self.tensor(value)
        return self.other(value)

    def mapping(self, value: Mapping[object, object]) -> str:
        return "{" + ",".join([f"{self.text(key)}:{self.text(item)}" for key, item in value.items()]) + "}"

    def contents(self, array: np.ndarray) -> str:
        return hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data).hexdigest()

    def tensor(self, value: torch.Tensor) -> str:
        if value.layout != torch.strided:
            sparse = value.to_sparse_coo().coalesce()
            return f"{value.layout}:{tuple(value.shape)}:{self.text((sparse.indices(), sparse.values()))}"
        meta = self.text(value.meta) if isinstance(value, MetaTensor) else ""
        plain = value.as_subclass(torch.Tensor).detach()
        if (elements := self.elements(plain)).is_quantized or elements.is_meta:
            raise Undescribable("a tensor that is quantized or without data")
        return f"tensor:{plain.dtype}:{tuple(plain.shape)}:{self.contents(raw_bytes(elements))}{meta}"

    def elements(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def other(self, value: object) -> str:
        """Any other object is described by what pickle would save of it."""
        if isinstance(value, type) or hasattr(value, "__qualname__"):
            name = qualified(value)
            if "<" in name or hasattr(value, "__code__"):
                raise Undescribable(f"the function or class {name}")
            return name
        try:
            reducer = copyreg.dispatch_table.get(type(value))
            recipe = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception as error:
            raise Undescribable(f"a {qualified(type(value))}, which cannot be pickled") from error
        if isinstance(recipe, str):
            return recipe
        # The list items and the dict items come as iterators.
        items = [None if part is None else list(part) for part in recipe[3:5]]
        return f"{self.text(type(value))}{self.text((*recipe[1:3], *items))}"


class Fingerprinter(Describer):
    """Describes cheaply and never fails. It is for telling whether two ranks see the same record."""

    def __init__(self, *, reads_devices: bool = False) -> None:
        super().__init__()
        self.blind = False  # whether it has met a tensor that it did not look into
        self._reads_devices = reads_devices  # Reading a GPU's memory makes the host wait for it.

    def texts(self, values: list[object]) -> list[str]:
        return list(map(repr if _LITERALS.issuperset(map(type, values)) else self.text, values))

    def text(self, value: object) -> str:
        # The usual record is a flat dict of names, and is described in every step. This gives the same text faster.
        if type(value) is dict and _LITERALS.issuperset(map(type, (*value, *value.values()))):
            return ",".join(sorted([f"{key!r}:{item!r}" for key, item in value.items()]))
        return super().text(value)

    def mapping(self, value: Mapping[object, object]) -> str:
        return ",".join(sorted([f"{self.text(key)}:{self.text(item)}" for key, item in value.items()]))

    def contents(self, array: np.ndarray) -> str:
        if array.size > 8 * _SAMPLE:
            array = array.flat[:: array.size // _SAMPLE]
        return super().contents(array)

    def tensor(self, value: torch.Tensor) -> str:
        return super().tensor(value.as_tensor() if isinstance(value, MetaTensor) else value)

    def elements(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_quantized or tensor.is_meta or not (tensor.is_cpu or self._reads_devices):
            self.blind = True
            return torch.empty(0)
        if tensor.numel() <= _SAMPLE:
            return tensor
        return tensor.take(torch.arange(0, tensor.numel(), tensor.numel() // _SAMPLE, device=tensor.device))

    def other(self, value: object) -> str:
        try:
            return super().other(value)
        except (Undescribable, RecursionError):
            return qualified(type(value))
