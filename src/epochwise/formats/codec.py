"""Values to bytes and back, with large arrays left in place so that reading them copies nothing.

    header | tree (a pickle) | array | array | ...        arrays start on 64-byte boundaries

Format 3 is for large entries on disk. It pads that to whole blocks, and appends the CRC-32 so far at the end of each
block. Any run of blocks can then be checked in one call, without reading the others.

The tree needs no code of epochwise to load: tensors, arrays and MONAI's types are stored as tagged tuples. The caller
decides which other classes it may name, so a cache directory can be read without running anything from it.
"""

import collections
import datetime
import functools
import io
import math
import pathlib
import pickle
import re
import struct
import zlib
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

import monai.utils.enums
import numpy as np
import torch
from monai.data import MetaTensor

from epochwise.utils.code import qualified

_HEADER = struct.Struct("<8sQQI")  # magic, size of the tree, size of all, CRC-32 of all that follows
_MAGIC, _MAGIC_2, _MAGIC_3 = b"epochw\x00\x01", b"epochw\x00\x02", b"epochw\x00\x03"  # The last byte is the format.
_SIZES = 24  # the bytes of the header before its checksum
BLOCK = 4096
IN_BLOCKS = 2**22  # the size from which an entry may take format 3
_ALIGN = 64
_INLINE = 1024  # a smaller array is stored in the tree

_BUILT_IN: tuple[type, ...] = (
    *(complex, range, slice, collections.OrderedDict, collections.deque, torch.Size),
    *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta, datetime.timezone),
)
_PATHS = {kind.__name__: kind for kind in vars(pathlib).values() if isinstance(kind, type) and "Path" in kind.__name__}
_ENUMS = {name: kind for name, kind in vars(monai.utils.enums).items() if isinstance(kind, type(Enum))}
_TORCH_DTYPES = {str(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}
ALSO_IN_NUMPY = (torch.float32, torch.float64, torch.int16, torch.int32, torch.int64, torch.uint8)
_NUMPY_DTYPES = {str(each): np.dtype(str(each).removeprefix("torch.")) for each in ALSO_IN_NUMPY}
_PRIMITIVES = frozenset({str, int, float, bool, type(None), bytes, bytearray, dict, list, tuple, set, frozenset})


@dataclass
class Narrowed:
    """A record in which some tensors have a smaller dtype than they should have. It takes format 2 or 3."""

    value: dict[Hashable, Any]
    dtypes: dict[Hashable, torch.dtype]


class Unstorable(Exception):
    """A value cannot be put into the cache."""


class Unlisted(Unstorable):
    def __init__(self, kind: type) -> None:
        super().__init__(f"a cache on disk reads back no {qualified(kind)} unless it is listed in types=")
        self.kind = kind


class Damaged(Exception):
    """Stored bytes are not a whole entry."""


class _Encoder(pickle.Pickler):
    def __init__(self, file: io.BytesIO, types: Collection[type] | None, outside: list[Any] | None) -> None:
        super().__init__(file, protocol=5)
        self._types = types
        self._outside = outside
        self._tags: dict[int, tuple[object, object]] = {}  # so that one tensor under two keys stays one tensor
        self.arrays: list[np.ndarray] = []
        self.has_twins = False  # whether a large array is held in two places
        self._size = 0

    def persistent_id(self, value: object) -> object:
        if type(value) in _PRIMITIVES:
            return None
        if id(value) not in self._tags:
            self._tags[id(value)] = value, self._tag(value)
        elif isinstance(value, torch.Tensor | np.ndarray):
            self.has_twins |= math.prod(value.shape) >= _INLINE // 16
        return self._tags[id(value)][1]

    def reducer_override(self, value: object) -> Any:
        kind = value if isinstance(value, type) else type(value)
        if self._types is not None and kind not in _BUILT_IN and kind not in self._types:
            raise Unlisted(kind)
        return NotImplemented

    def _tag(self, value: Any) -> tuple[object, ...] | None:
        kind = type(value)
        if kind is Narrowed:
            return "narrowed", value.value, value.dtypes
        if kind is MetaTensor:
            return "meta", value.as_tensor(), vars(value)
        if kind is torch.Tensor:
            if self._outside is not None and (value.device.type != "cpu" or _is_large(value)):
                self._outside.append(value)
                return "outside", len(self._outside) - 1
            if value.device.type != "cpu":
                raise Unstorable(f"the cache holds CPU data only, and a tensor is on {value.device}")
            if value.layout == torch.strided and not value.is_quantized:
                data = self._place(raw_bytes(value.detach()))
                return "tensor", str(value.dtype), tuple(value.shape), data, value.requires_grad
        elif kind is np.ndarray or isinstance(value, np.generic):
            if value.dtype.hasobject:
                return ("objects", value.shape, list(value.flat)) if value.dtype == object else None
            data = self._place(np.frombuffer(b"", np.uint8) if not value.nbytes else _array_bytes(value))
            return "array" if kind is np.ndarray else "scalar", _dtype_text(value.dtype), value.shape, data
        elif isinstance(value, np.dtype):
            return "dtype", _dtype_text(value)
        elif kind is torch.dtype:
            return "torch dtype", str(value)
        elif kind is torch.device:
            return "device", str(value)
        elif _ENUMS.get(kind.__name__) is kind:
            return "enum", kind.__name__, value.name
        elif _PATHS.get(kind.__name__) is kind:
            return "path", kind.__name__, str(value)
        return None

    def _place(self, data: np.ndarray) -> bytearray | tuple[int, int]:
        if data.size < _INLINE:
            return bytearray(data.data)
        start = self._size
        self.arrays.append(data)
        self._size += _padded(data.size)
        return start, start + data.size


class _Decoder(pickle.Unpickler):
    def __init__(
        self, tree: bytes, arrays: np.ndarray, types: Collection[type] | None, outside: Sequence[object]
    ) -> None:
        super().__init__(io.BytesIO(tree))
        self._outside = outside
        self._arrays = arrays
        self._types = types
        self._built: dict[int, tuple[object, object]] = {}

    def find_class(self, module: str, name: str) -> Any:
        if self._types is None:
            return super().find_class(module, name)
        wanted = f"{'__main__' if module == '__mp_main__' else module}.{name}"
        for kind in (*_BUILT_IN, *self._types):
            if qualified(kind) == wanted:
                return kind
        raise Damaged(f"it names {wanted}, which is not listed in types=")

    def persistent_load(self, tag: tuple[Any, ...]) -> object:
        if (built := self._built.get(number := id(tag))) is None:
            built = self._built[number] = tag, self._build(*tag)
        return built[1]

    def _build(self, kind: str, first: Any, second: Any = None, data: Any = None, grad: bool = False) -> Any:
        buffer = self._arrays[data[0] : data[1]] if type(data) is tuple else data
        if kind in ("array", "scalar"):
            dtype = _plain_dtype(first) if type(first) is str else _dtype(first)
            array = np.ndarray(second, dtype, buffer) if dtype.itemsize else np.zeros(second, dtype)
            return array if kind == "array" else array[()]
        if kind == "enum":
            return _ENUMS[first][second]
        if kind == "tensor":
            if first in _NUMPY_DTYPES and len(buffer) and not grad:  # One call of torch is quicker than four.
                return torch.from_numpy(np.frombuffer(buffer, _NUMPY_DTYPES[first]).reshape(second))
            element = _TORCH_DTYPES[first]
            flat = torch.frombuffer(buffer, dtype=element) if len(buffer) else torch.empty(0, dtype=element)
            return flat.view(second).detach().requires_grad_(grad)
        if kind == "meta":
            tensor = first.as_subclass(MetaTensor)
            vars(tensor).update(second)
            return tensor
        if kind == "narrowed":
            return Narrowed(first, second)
        if kind == "outside":
            return self._outside[first]
        if kind == "objects":
            return np.fromiter(second, dtype=object, count=len(second)).reshape(first)
        if kind == "path":
            return _PATHS[first](second)
        simple: dict[str, Any] = {"dtype": _dtype, "torch dtype": _TORCH_DTYPES.__getitem__, "device": torch.device}
        return simple[kind](first)


def _is_large(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.numel() * tensor.element_size() >= 64 * _INLINE


def raw_bytes(tensor: torch.Tensor) -> np.ndarray:
    """A dense tensor's elements in row-major order, as bytes. Unlike `numpy()`, it takes any dtype."""
    if tensor.dtype in ALSO_IN_NUMPY and tensor.is_contiguous():
        # This way is quicker, which matters for the many small tensors in metadata.
        return tensor.numpy(force=True).reshape(-1).view(np.uint8)
    return byte_view(tensor.cpu()).numpy()


def byte_view(tensor: torch.Tensor) -> torch.Tensor:
    """As `raw_bytes`, but on the tensor's own device. It shares the memory of a contiguous tensor."""
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def _array_bytes(array: object) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _dtype_text(dtype: np.dtype) -> object:
    return np.lib.format.dtype_to_descr(dtype)


def _dtype(text: Any) -> np.dtype:
    dtype = np.dtype(text) if type(text) is str else np.lib.format.descr_to_dtype(text)
    if dtype.hasobject:  # numpy would take stored bytes for pointers
        raise Damaged("it holds raw Python objects")
    return dtype


_plain_dtype = functools.lru_cache(maxsize=64)(_dtype)  # A NIfTI header has 40 arrays, and is decoded on each read.


def _padded(size: int) -> int:
    return -(-size // _ALIGN) * _ALIGN


def encode(
    value: object, types: Collection[type] | None, outside: list[Any] | None = None, *, in_blocks: bool = False
) -> list[Any]:
    """The pieces of an entry. With `types`, only those and the built-in ones pass, and there is a checksum.

    With `outside`, large tensors are appended to that list, and the entry only refers to them. With `in_blocks`, a
    large entry can be read in parts, unless an array that is left unread could be reached in a second way.
    """
    file = io.BytesIO()
    encoder = _Encoder(file, types, outside)
    try:
        encoder.dump(value)
    except (pickle.PicklingError, TypeError, AttributeError, ValueError, RuntimeError) as error:
        reason = re.sub(r" at 0x[0-9a-f]+", "", f"{error}")  # An address would make each warning a new one.
        raise Unstorable(f"it cannot be pickled ({reason})") from error
    tree = file.getvalue()
    pieces: list[Any] = [tree]
    size = _HEADER.size + len(tree)
    for array in encoder.arrays:
        pieces += [bytes(_padded(size) - size), array.data]
        size = _padded(size) + array.size
    if in_blocks and size >= IN_BLOCKS and not encoder.has_twins:
        return _in_blocks([*pieces, bytes(-size % BLOCK)], -(-size // BLOCK))
    checksum = 0
    if types is not None:
        for piece in pieces:
            checksum = zlib.crc32(piece, checksum)
    return [_HEADER.pack(_MAGIC_2 if type(value) is Narrowed else _MAGIC, len(tree), size, checksum), *pieces]


def _in_blocks(pieces: list[Any], count: int) -> list[Any]:
    sizes = _HEADER.pack(_MAGIC_3, len(pieces[0]), count * (BLOCK + 4), 0)[:_SIZES]
    sums, checksum, room = [], zlib.crc32(sizes), BLOCK - _HEADER.size
    for piece in (memoryview(each) for each in pieces):
        while len(piece) >= room:
            checksum = zlib.crc32(piece[:room], checksum)
            sums.append(checksum)
            piece, room = piece[room:], BLOCK
        checksum, room = zlib.crc32(piece, checksum), room - len(piece)
    return [sizes + struct.pack("<I", checksum), *pieces, np.array(sums, "<u4").tobytes()]


def is_in_blocks(entry: np.ndarray) -> bool:
    magic, tree_size, size, _ = _HEADER.unpack_from(entry.data)
    return magic == _MAGIC_3 and size == entry.size and _HEADER.size + tree_size <= block_count(entry) * BLOCK


def head_of(entry: np.ndarray) -> np.ndarray:
    """The header and the tree."""
    return entry[: _HEADER.size + _HEADER.unpack_from(entry.data)[1]]


def block_count(entry: np.ndarray) -> int:
    return entry.size // (BLOCK + 4)


def sums_of(entry: np.ndarray, first: int, stop: int) -> np.ndarray:
    """The bytes of the checksums before and after these blocks, and of those between."""
    table = block_count(entry) * BLOCK - 4
    return entry[table + 4 * first : table + 4 * stop + 4]


def check_blocks(entry: np.ndarray, first: int, stop: int) -> None:
    data, sums = entry.data, sums_of(entry, first, stop).view("<u4")
    before = int(sums[0]) if first else zlib.crc32(data[:_SIZES])
    if zlib.crc32(data[max(first * BLOCK, _HEADER.size) : stop * BLOCK], before) != sums[-1]:
        raise Damaged("its checksum is wrong")


def decode(
    entry: np.ndarray | bytes, types: Collection[type] | None, *, verify: bool = False, outside: Sequence[object] = ()
) -> Any:
    """The value in `entry`. Its large arrays are views on `entry`."""
    if isinstance(entry, bytes):
        entry = np.frombuffer(bytearray(entry), np.uint8)
    if entry.size < _HEADER.size:
        raise Damaged("it is cut short")
    magic, tree_size, size, checksum = _HEADER.unpack_from(entry.data)
    if magic not in (_MAGIC, _MAGIC_2, _MAGIC_3) or size != entry.size:
        raise Damaged("its format or size is wrong")
    if verify and magic == _MAGIC_3:
        check_blocks(entry, 0, block_count(entry))
    elif verify and zlib.crc32(entry[_HEADER.size :].data) != checksum:
        raise Damaged("its checksum is wrong")
    end = _HEADER.size + tree_size
    try:
        return _Decoder(entry[_HEADER.size : end].tobytes(), entry[_padded(end) :], types, outside).load()
    except Damaged:
        raise
    except Exception as error:
        raise Damaged(f"it cannot be decoded ({error!r})") from error
