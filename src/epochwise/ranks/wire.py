"""The values that ranks send each other, as bytes that cannot make the receiver run anything.

A message is plain data. An instance of a class for data travels as its name and its fields. The receiver imports
nothing, and calls no constructor.
"""

import collections
import dataclasses
import io
import sys
from enum import Enum
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from epochwise.formats.codec import Unlisted, decode, encode
from epochwise.utils.messages import EpochwiseError

_BASES = (tuple, dict, collections.UserDict, SimpleNamespace)
_ACTIVE = {"__call__", "__del__", "__getattr__", "__getstate__", "__reduce__", "__reduce_ex__", "__slots__"}
_BUILT_BY = (tuple, collections.OrderedDict, dict, SimpleNamespace)


class _Instance(NamedTuple):
    module: str
    name: str
    content: Any
    attributes: tuple[tuple[str, object], ...]


def pack(value: object, devices: dict[str, torch.device], *, any_class: bool = False) -> np.ndarray:
    """With `any_class` it is a pickle, which is only for what the user has asked to have sent."""
    large: list[torch.Tensor] = []  # `encode` puts large tensors here, and those that are on an accelerator.
    try:
        pieces = encode(value, None, large) if any_class else encode(_described(value), (_Instance,), large)
    except Unlisted as error:
        raise EpochwiseError(
            f"Ranks send each other only tensors, arrays, texts and numbers, in containers and simple objects, but a "
            f"{error.kind.__name__} is to be sent. Keep it out of the state of metrics. If it is in a batch that a "
            "rank must borrow for a filler, run on a number of ranks that leaves each a record in each step."
        ) from error
    entry = b"".join(pieces)  # The codec is quicker than torch with many small tensors.
    if not large:
        return np.frombuffer(bytearray(entry), np.uint8)
    for tensor in large:
        devices.setdefault(tensor.device.type, tensor.device)
    file = io.BytesIO()
    torch.save((torch.frombuffer(bytearray(entry), dtype=torch.uint8), large, [x.device.type for x in large]), file)
    return np.frombuffer(file.getbuffer(), np.uint8)


def unpack(data: np.ndarray, devices: dict[str, torch.device], *, any_class: bool = False) -> object:
    entry, large = data.tobytes(), []
    if entry.startswith(b"PK"):  # `torch.save` writes a zip file, which begins with these letters.
        tree, tensors, kinds = torch.load(io.BytesIO(entry), map_location="cpu", weights_only=True, mmap=False)
        entry, large = tree.numpy().tobytes(), [x.to(devices.get(kind, kind)) for x, kind in zip(tensors, kinds)]
    return decode(entry, None, outside=large) if any_class else _built(decode(entry, (_Instance,), outside=large))


def can_be_sent(value: object) -> bool:
    try:
        unpack(pack(value, {}), {})
    except Exception:
        return False
    return True


def _is_for_data(kind: object) -> bool:
    """Whether an instance is all in its content and its attributes, and does nothing unless a method is called."""
    if not isinstance(kind, type) or issubclass(kind, Enum):
        return isinstance(kind, type)
    if issubclass(kind, _BASES) or dataclasses.is_dataclass(kind):
        return not hasattr(kind, "__del__")
    return kind.__new__ is object.__new__ and all(_ACTIVE.isdisjoint(vars(base)) for base in kind.__mro__[:-1])


def _described(value: Any) -> Any:
    kind = type(value)
    if kind in (list, tuple):
        return kind(map(_described, value))
    if kind is dict:
        return {_described(key): _described(each) for key, each in value.items()}
    if isinstance(value, torch.nn.Parameter):
        return value.detach()
    if kind is torch.Size or not _is_for_data(kind):
        return value
    if isinstance(value, Enum):
        return _Instance(kind.__module__, kind.__qualname__, _described(value.value), ())
    content = tuple(value) if isinstance(value, tuple) else dict(value) if isinstance(value, dict) else None
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    attributes = {each.name: getattr(value, each.name) for each in fields} | getattr(value, "__dict__", {})
    return _Instance(kind.__module__, kind.__qualname__, _described(content), _described(tuple(attributes.items())))


def _built(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_built, value))
    if type(value) is dict:
        return {_built(key): _built(each) for key, each in value.items()}
    if type(value) is not _Instance:
        return value
    kind: Any = sys.modules.get(value.module)
    for name in value.name.split("."):
        kind = getattr(kind, "__dict__", {}).get(name)
    if not _is_for_data(kind):
        raise EpochwiseError(
            f"Ranks send each other only classes for data that all have imported, got {value.module}.{value.name}."
        )
    content = _built(value.content)
    if issubclass(kind, Enum):
        return kind(content)
    base: Any = next((each for each in kind.__mro__ if each in _BUILT_BY), object)
    thing = base.__new__(kind, content) if base is tuple else base.__new__(kind)
    if issubclass(kind, dict):
        for key, each in content.items():
            base.__setitem__(thing, key, each)
    for name, each in _built(value.attributes):
        object.__setattr__(thing, name, each)
    return thing
