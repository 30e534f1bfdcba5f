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
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, Protocol, TypeGuard, cast

import numpy as np
import torch
from monai.data import MetaTensor
from torch.utils.serialization import config

from epochwise.utils.tensors import is_sharded, plain
from epochwise.utils.walk import defines

Devices = Mapping[str, torch.device]  # this rank's own, by type
Convert = Callable[[object], object]

_TAG = "epochwise:"
_BASIC = (str, bytes, int, float, bool, type(None))
_FACTORIES = {each.__name__: each for each in (list, dict, set, int, float)}

KEPT = {_TAG: "kept"}  # stands for an object that the new job has built for itself


class Unloadable(TypeError):
    """A value that no checkpoint can hold."""

    place = ""  # the keys that lead to it

    def __str__(self) -> str:
        return super().__str__() + (f" at {self.place}" if self.place else "")


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> object: ...


def has_state(thing: object) -> TypeGuard[Stateful]:
    return all(callable(getattr(type(thing), name, None)) for name in ("state_dict", "load_state_dict"))


def default_file_settings() -> contextlib.AbstractContextManager[object]:
    """Set aside what the script has chosen for its own files, where that would keep ours from being read."""
    settings = {"save.compute_crc32": True, "load.mmap": False, "load.calculate_storage_offsets": False}
    return getattr(config, "patch")(settings)  # noqa: B009


def refuse(value: object) -> object:
    """Raise, unless torch itself can load the value, as it can a dtype."""
    file = io.BytesIO()
    try:
        with default_file_settings():
            torch.save(value, file)
            file.seek(0)
            torch.load(file, weights_only=True)
    except Exception:
        raise Unloadable(f"it holds a {'.'.join(_name_of(type(value)))}") from None
    return value


def drop(value: object) -> None:
    """Replace an unknown value by None, for state that is worth having even if some of it is missing."""


def to_plain(value: object, unknown: Convert = refuse, *, with_devices: bool = True) -> object:
    """Convert a value to plain types. It copies no tensor but a view. `unknown` gets the values of any other type."""
    if _is_basic(value) or (type(value) is dict and _TAG in value):  # A tagged value is plain already.
        return value
    if type(value) is bytes:
        return _tagged("bytes", value.hex())
    if type(value) is int:
        return _tagged("int", hex(value))
    inner = functools.partial(to_plain, unknown=unknown, with_devices=with_devices)
    if isinstance(value, torch.Tensor):
        return _plain_tensor(value, with_devices)
    if isinstance(value, enum.Enum):
        return _tagged("enum", inner(value.value), kind=_name_of(type(value)))
    if _has_attributes(value):
        return unknown(value)
    if isinstance(value, np.ndarray | np.generic):
        return _plain_array(value, inner)
    if isinstance(value, pathlib.PurePath):
        return _tagged("path", str(value))
    if isinstance(value, torch.optim.Optimizer | functools.partial | type) or inspect.isroutine(value):
        return KEPT
    if isinstance(value, Mapping):
        return _plain_mapping(value, inner)
    if isinstance(value, list | tuple | deque | set | frozenset):
        return _plain_collection(value, inner) if _can_be_rebuilt(value) else unknown(value)
    if is_late_number(value):
        return _tagged("step loss", float(cast(float, value)))
    # An object with a state may be nested in another's, as a scheduler is in a warm-up. Engines are left out.
    if has_state(value) and not defines(value, "fire_event"):
        return _tagged("scheduler", inner(value.state_dict()))
    return unknown(value)


def is_late_number(value: object) -> bool:
    """Whether it is a number that is computed when it is read, as a `StepLoss` is."""
    return defines(value, "item") and defines(value, "__float__") and not defines(value, "ndim")


def on_device(tensor: torch.Tensor, kind: str, *, has_meta: bool = False) -> object:
    """The stored form of a tensor that comes back on the reading rank's device of this type."""
    return _tagged("tensor", tensor, device=kind, has_meta=has_meta)


def _is_basic(value: object) -> bool:
    """torch's safe loader reads neither empty bytes nor a number of more than 255 bytes."""
    if type(value) is int:
        return value.bit_length() < 2000
    return type(value) in _BASIC and not (type(value) is bytes and not value)


def _has_attributes(value: object) -> bool:
    """Whether an array or a container holds more than its items, as a masked array does."""
    if not isinstance(value, np.ndarray | dict | list | tuple | deque | set | frozenset) or isinstance(
        value, np.memmap
    ):
        return False
    # A dict may show its items as attributes too, and a module's `state_dict` has versions that loading can do without.
    items = value if isinstance(value, dict) else ()
    return any(name not in items and name != "_metadata" for name in getattr(value, "__dict__", ()))


def _rebuilt(kind: Any, items: list[object]) -> Any:
    return kind(*items) if hasattr(kind, "_fields") else kind(items)


def _can_be_rebuilt(value: Collection[object]) -> bool:
    if type(value) in (list, tuple, set, frozenset, deque):
        return True
    try:
        return [*map(id, _rebuilt(type(value), list(value)))] == [*map(id, value)] or isinstance(value, torch.Size)
    except Exception:
        return False


def _each_under(key: object, value: object, inner: Convert) -> object:
    try:
        return inner(value)
    except Unloadable as error:
        error.place = f"[{key!r}]{error.place}"
        raise


def _tagged(tag: str, value: object, **details: object) -> dict[str, object]:
    return {_TAG: tag, "value": value, **details}


def _name_of(kind: type) -> tuple[str, str]:
    return kind.__module__, kind.__qualname__


def _plain_tensor(tensor: torch.Tensor, with_devices: bool) -> object:
    """MONAI's metadata is left out, as it names a record's file."""
    has_meta = isinstance(tensor, MetaTensor)
    bare = (plain(tensor) if has_meta else tensor).detach()
    if is_sharded(bare):
        return bare
    if type(bare) is not torch.Tensor:
        refuse(bare)
    elif bare.layout == torch.strided and not bare.is_nested and bare.untyped_storage().nbytes() > bare.nbytes:
        bare = bare.clone()  # torch would write all the memory that it is a view of, which may be a record's image.
    if with_devices and (has_meta or bare.device.type != "cpu"):
        return on_device(bare, bare.device.type, has_meta=has_meta)
    return bare


def _plain_array(value: np.ndarray | np.generic, inner: Convert) -> object:
    array, is_scalar = np.asarray(value), isinstance(value, np.generic)
    if array.dtype.names and (array.dtype.hasobject or np.dtype(array.dtype.descr) != array.dtype):
        raise Unloadable("it holds a structured array with objects or padding")
    if array.dtype.hasobject:
        return _tagged("objects", inner(array.ravel().tolist()), shape=array.shape)
    dtype = array.dtype.descr if array.dtype.names else array.dtype.str
    data = array.tobytes()
    # torch writes each tensor as a file of the archive, which is quick for large data only.
    stored = data.hex() if len(data) <= 256 else torch.frombuffer(bytearray(data), dtype=torch.uint8)
    return _tagged("numpy", stored, dtype=dtype, shape=array.shape, is_scalar=is_scalar)


def _plain_mapping(value: Mapping[object, object], inner: Convert) -> object:
    if type(value) is dict and all(map(_is_basic, value)):
        return {key: _each_under(key, each, inner) for key, each in value.items()}
    factory = getattr(value.default_factory, "__name__", None) if isinstance(value, defaultdict) else None
    # The values are in a dict, so that sharded tensors among them are found.
    values = {at: _each_under(key, each, inner) for at, (key, each) in enumerate(value.items())}
    return _tagged("mapping", values, keys=list(map(inner, value)), kind=_name_of(type(value)), factory=factory)


def _plain_collection(value: Collection[object], inner: Convert) -> object:
    items = [each if _is_basic(each) else _each_under(at, each, inner) for at, each in enumerate(value)]
    if type(value) in (list, tuple):
        return items if type(value) is list else tuple(items)
    if isinstance(value, deque):
        return _tagged("deque", items, maxlen=value.maxlen)
    base = next(each for each in (list, tuple, set, frozenset) if isinstance(value, each))
    return _tagged(base.__name__, items, kind=_name_of(type(value)))


def from_plain(saved: object, current: object = None, devices: Devices | None = None) -> Any:
    """Reverse `to_plain`. `current` is the new job's version of the state, and supplies the objects marked `KEPT`."""
    return _PlainReader(devices or {}).read(saved, current)


class _PlainReader:
    def __init__(self, devices: Devices) -> None:
        self._devices = devices
        self._class_named = functools.cache(_class_named)

    def read(self, saved: object, current: object = None) -> Any:
        if isinstance(saved, dict):
            return self._tagged(saved, current) if _TAG in saved else self._untagged_mapping(saved, current)
        if type(saved) is list or type(saved) is tuple:
            items = self._items(saved, current)
            return deque(items, current.maxlen) if isinstance(current, deque) else type(saved)(items)
        return saved

    def _tagged(self, saved: dict[str, Any], current: object) -> object:
        if "value" not in saved:
            return current
        value = saved["value"]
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
                return np.float64(value)  # It has `item()` too.
            case "path":
                return pathlib.Path(value)
            case "mapping":
                return self._mapping(saved, current)
            case "deque":
                return deque(self._items(value, current), saved["maxlen"])
            case "list" | "tuple" | "set" | "frozenset":
                base = next(each for each in (list, tuple, set, frozenset) if each.__name__ == saved[_TAG])
                return _rebuilt(self._class_named(saved["kind"], base), self._items(value, current))
            case "bytes":
                return bytes.fromhex(value)
            case "int":
                return int(value, 16)
            case "scheduler":
                if not has_state(current):
                    raise LookupError(
                        "It holds an object with a state_dict, which this job must build before it loads."
                    )
                current.load_state_dict(self.read(value, current.state_dict()))
        return current

    def _items(self, saved: Iterable[object], current: object) -> list[object]:
        known = dict(enumerate(current)) if isinstance(current, list | tuple | deque) else {}
        return [each if type(each) in _BASIC else self.read(each, known.get(at)) for at, each in enumerate(saved)]

    def _mapping(self, saved: dict[str, Any], current: object) -> object:
        items = self._values(dict(zip(self.read(saved["keys"]), saved["value"].values())), current)
        kind = self._class_named(saved["kind"], dict)
        if isinstance(current, dict) and type(current) is kind:
            return _refilled(current.copy(), items)
        empty = defaultdict(_FACTORIES.get(saved["factory"])) if kind is defaultdict else kind.__new__(kind)
        return _refilled(empty, items)

    def _untagged_mapping(self, saved: dict[object, object], current: object) -> object:
        """Format 2 stored each kind of dict as a plain one, and each enum among its keys as text."""
        known = current if isinstance(current, Mapping) else {}
        enums: dict[object, object] = {str(key.value): key for key in known if isinstance(key, enum.Enum)}
        items = self._values({enums.get(key, key): each for key, each in saved.items()}, current)
        return _refilled(current.copy(), items) if isinstance(current, dict) and type(current) is not dict else items

    def _values(self, saved: dict[object, object], current: object) -> dict[object, object]:
        known = current if isinstance(current, Mapping) else {}
        return {key: self.read(each, known.get(key)) for key, each in saved.items()}

    def _device_for(self, kind: str, current: object) -> torch.device:
        if isinstance(current, torch.Tensor) and current.device.type == kind:
            return current.device
        if kind in self._devices:
            return self._devices[kind]
        with contextlib.suppress(RuntimeError):
            if torch.get_device_module(kind).is_available():
                return torch.device(kind)
        return torch.device("cpu")


def _refilled(mapping: dict[object, object], items: dict[object, object]) -> dict[object, object]:
    """Set the items one by one, because `update` of a `Counter` would add them."""
    mapping.clear()
    for key, each in items.items():
        mapping[key] = each
    return mapping


def _class_named(name: tuple[str, str], base: type) -> Any:
    """The subclass of `base` that has this name, or else `base`. The module may differ, as spawning renames it."""
    family = [base]
    for kind in family:
        family += type.__subclasses__(kind)
    namesakes = [kind for kind in reversed(family) if kind.__qualname__ == name[1]]
    return next((kind for kind in namesakes if kind.__module__ == name[0]), namesakes[0] if namesakes else base)
