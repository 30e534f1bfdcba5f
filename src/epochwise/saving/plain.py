"""Converts state to the types that `torch.load(weights_only=True)` accepts, and back.

A value of any other type is stored as a dict with a tag. Reading one imports nothing: a class is looked up among
those that the job has defined already.
"""

import contextlib
import enum
import functools
import inspect
import io
import pathlib
import re
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor

from epochwise.step.sharding import is_sharded
from epochwise.step.step_loss import StepLoss
from epochwise.utils.messages import summary
from epochwise.utils.tensors import plain
from epochwise.utils.walk import defines, map_leaves

Devices = Mapping[str, torch.device]  # this rank's own, by type

_TAG = "epochwise:"
_BASIC = (str, bytes, int, float, bool, type(None))
_FACTORIES = {each.__name__: each for each in (list, dict, set, int, float)}

KEPT = {_TAG: "kept"}  # stands for an object that the new job has built for itself


class Unloadable(TypeError):
    """A value that no checkpoint can hold."""


def has_state(thing: Any) -> bool:
    return all(callable(getattr(type(thing), name, None)) for name in ("state_dict", "load_state_dict"))


def refuse(value: Any) -> Any:
    """Raise, unless torch itself can load the value, as it can a dtype."""
    file = io.BytesIO()
    try:
        torch.save(value, file)
        file.seek(0)
        torch.load(file, weights_only=True)
    except Exception as error:
        found = re.search(r"GLOBAL (\S+)", str(error))
        raise Unloadable(f"it holds a {found[1]}" if found else summary(error)) from None
    return value


def drop(value: Any) -> None:
    """Replace an unknown value by None, for state that is worth having even if some of it is missing."""


def to_plain(value: Any, unknown: Callable[[Any], Any] = refuse, *, with_devices: bool = True) -> Any:
    """Convert a value to plain types, without copying tensors. `unknown` is called for values of any other type."""
    if type(value) in _BASIC or (type(value) is dict and _TAG in value):  # A tagged value is plain already.
        return value
    inner = functools.partial(to_plain, unknown=unknown, with_devices=with_devices)
    if isinstance(value, torch.Tensor):
        return _plain_tensor(value, with_devices)
    if isinstance(value, enum.Enum):
        return _tagged("enum", inner(value.value), kind=_name_of(type(value)))
    if isinstance(value, np.ndarray | np.generic):
        return _plain_array(value, inner)
    if isinstance(value, StepLoss):
        return _tagged("step loss", value.item())
    if isinstance(value, pathlib.PurePath):
        return _tagged("path", str(value))
    if isinstance(value, torch.optim.Optimizer | functools.partial | type) or inspect.isroutine(value):
        return KEPT
    if isinstance(value, Mapping):
        return _plain_mapping(value, inner)
    if isinstance(value, list | tuple | deque | set | frozenset):
        return _plain_collection(value, inner)
    # An object with a state may be nested in another's, as a scheduler is in a warm-up. Engines are left out.
    if has_state(value) and not defines(value, "fire_event"):
        return _tagged("scheduler", inner(value.state_dict()))
    return unknown(value)


def checksum(state: Any) -> int:
    """A checksum of a plain state. For a sharded tensor, only this rank's shard counts."""

    def of_tensor(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        own: Any = leaf
        own = (own.to_local() if is_sharded(own) else own).detach().to_dense()
        own = own.dequantize() if own.is_quantized else own
        values = torch.empty(own.numel(), dtype=own.dtype, device="cpu").copy_(own.reshape(-1))
        return zlib.crc32(values.view(torch.uint8).numpy().data) if len(values) else 0

    return zlib.crc32(repr(map_leaves(state, of_tensor)).encode(errors="backslashreplace"))


def _tagged(tag: str, value: Any, **details: Any) -> dict[str, Any]:
    return {_TAG: tag, "value": value, **details}


def _name_of(kind: type) -> tuple[str, str]:
    return kind.__module__, kind.__qualname__


def _plain_tensor(tensor: torch.Tensor, with_devices: bool) -> Any:
    """MONAI's metadata is left out, as it names a record's file."""
    has_meta = isinstance(tensor, MetaTensor)
    bare = (plain(tensor) if has_meta else tensor).detach()
    if with_devices and not is_sharded(bare) and (has_meta or bare.device.type != "cpu"):
        return _tagged("tensor", bare, device=bare.device.type, has_meta=has_meta)
    return bare


def _plain_array(value: Any, inner: Callable[[Any], Any]) -> dict[str, Any]:
    array, is_scalar = np.asarray(value), isinstance(value, np.generic)
    if array.dtype.hasobject:
        return _tagged("objects", inner(array.ravel().tolist()), shape=array.shape)
    dtype = array.dtype.descr if array.dtype.names else array.dtype.str
    data = array.tobytes()
    # torch writes each tensor as a file of the archive, which is quick for large data only.
    stored = data.hex() if len(data) <= 256 else torch.frombuffer(bytearray(data), dtype=torch.uint8)
    return _tagged("numpy", stored, dtype=dtype, shape=array.shape, is_scalar=is_scalar)


def _plain_mapping(value: Mapping[Any, Any], inner: Callable[[Any], Any]) -> dict[Any, Any]:
    if type(value) is dict and all(type(key) in _BASIC for key in value):
        return {key: inner(each) for key, each in value.items()}
    factory = getattr(value.default_factory, "__name__", None) if isinstance(value, defaultdict) else None
    # The values are in a dict, so that sharded tensors among them are found.
    values = dict(enumerate(map(inner, value.values())))
    return _tagged("mapping", values, keys=list(map(inner, value)), kind=_name_of(type(value)), factory=factory)


def _plain_collection(value: Any, inner: Callable[[Any], Any]) -> Any:
    items = [each if type(each) in _BASIC else inner(each) for each in value]
    if type(value) in (list, tuple):
        return type(value)(items)
    if isinstance(value, deque):
        return _tagged("deque", items, maxlen=value.maxlen)
    base = next(each for each in (list, tuple, set, frozenset) if isinstance(value, each))
    return _tagged(base.__name__, items, kind=_name_of(type(value)))


def from_plain(saved: Any, current: Any = None, devices: Devices | None = None) -> Any:
    """Reverse `to_plain`. `current` is the new job's version of the state, and supplies the objects marked `KEPT`."""
    return _Reader(devices or {}).read(saved, current)


class _Reader:
    def __init__(self, devices: Devices) -> None:
        self._devices = devices
        self._class_named = functools.cache(_class_named)

    def read(self, saved: Any, current: Any = None) -> Any:
        if type(saved) in _BASIC:
            return saved
        if isinstance(saved, dict) and _TAG in saved:
            return self._tagged(saved, current)
        if isinstance(saved, dict):
            return self._untagged_mapping(saved, current)
        if isinstance(saved, list | tuple):
            items = self._items(saved, current)
            return deque(items, current.maxlen) if isinstance(current, deque) else type(saved)(items)
        return saved

    def _tagged(self, saved: dict[str, Any], current: Any) -> Any:
        value: Any = saved.get("value")
        match saved[_TAG]:
            case "tensor":
                tensor = value.to(self._device_for(saved["device"], current))
                return MetaTensor(tensor) if saved["has_meta"] else tensor
            case "enum":
                kind = self._class_named(saved["kind"], enum.Enum)
                return self.read(value) if kind is enum.Enum else kind(self.read(value))
            case "numpy":
                data = bytearray.fromhex(value) if isinstance(value, str) else value.numpy()
                array = np.ndarray(saved["shape"], np.dtype(saved["dtype"]), data).copy()
                return array[()] if saved["is_scalar"] else array
            case "objects":
                return np.fromiter(self.read(value), object, len(value)).reshape(saved["shape"])
            case "array":  # of format 2
                return np.array(value, saved["dtype"])
            case "step loss":
                return StepLoss(lambda: value)
            case "path":
                return pathlib.Path(value)
            case "mapping":
                return self._mapping(saved, current)
            case "deque":
                return deque(self._items(value, current), saved["maxlen"])
            case "list" | "tuple" | "set" | "frozenset":
                base = next(each for each in (list, tuple, set, frozenset) if each.__name__ == saved[_TAG])
                kind, items = self._class_named(saved["kind"], base), self._items(value, current)
                return kind(*items) if hasattr(kind, "_fields") else kind(items)
            case "scheduler" if has_state(current):
                current.load_state_dict(self.read(value, current.state_dict()))
        return current

    def _items(self, saved: Any, current: Any) -> list[Any]:
        known = list(current) if isinstance(current, list | tuple | deque) else []
        known += [None] * (len(saved) - len(known))
        return [self.read(each, other) for each, other in zip(saved, known)]

    def _mapping(self, saved: dict[str, Any], current: Any) -> Any:
        items = self._values(dict(zip(self.read(saved["keys"]), saved["value"].values())), current)
        kind = self._class_named(saved["kind"], dict)
        if type(current) is kind:
            return _refilled(current, items)
        mapping = defaultdict(_FACTORIES.get(saved["factory"])) if kind is defaultdict else kind.__new__(kind)
        for key, each in items.items():
            mapping[key] = each
        return mapping

    def _untagged_mapping(self, saved: dict[Any, Any], current: Any) -> Any:
        """Format 2 stored each kind of dict as a plain one, and each enum among its keys as text."""
        known = current if isinstance(current, Mapping) else {}
        enums = {str(key.value): key for key in known if isinstance(key, enum.Enum)}
        items = self._values({enums.get(key, key): each for key, each in saved.items()}, current)
        return _refilled(current, items) if isinstance(current, dict) and type(current) is not dict else items

    def _values(self, saved: dict[Any, Any], current: Any) -> dict[Any, Any]:
        known = current if isinstance(current, Mapping) else {}
        return {key: self.read(each, known.get(key)) for key, each in saved.items()}

    def _device_for(self, kind: str, current: Any) -> torch.device:
        if isinstance(current, torch.Tensor) and current.device.type == kind:
            return current.device
        if kind in self._devices:
            return self._devices[kind]
        with contextlib.suppress(RuntimeError):
            if torch.get_device_module(kind).is_available():
                return torch.device(kind)
        return torch.device("cpu")


def _refilled(like: dict[Any, Any], items: dict[Any, Any]) -> dict[Any, Any]:
    """A dict of the same kind as `like`, such as a `defaultdict` with its factory."""
    twin = like.copy()
    twin.clear()
    for key, each in items.items():
        twin[key] = each
    return twin


def _class_named(name: tuple[str, str], base: type) -> Any:
    """The subclass of `base` that has this name, or else `base`. The module may differ, as spawning renames it."""
    family = [base]
    for kind in family:
        family += type.__subclasses__(kind)
    namesakes = [kind for kind in reversed(family) if kind.__qualname__ == name[1]]
    return next((kind for kind in namesakes if kind.__module__ == name[0]), namesakes[0] if namesakes else base)
