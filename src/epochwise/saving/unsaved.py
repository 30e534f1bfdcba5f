"""Notices tensors and modules that change while a job trains, and that no checkpoint holds."""

import functools
import inspect
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from epochwise.saving.optimizers import Optimizer
from epochwise.saving.parts import TORCH_SCHEDULERS, Network, Part, Schedule
from epochwise.saving.plain import checksum
from epochwise.step.sharding import is_sharded
from epochwise.utils.code import closure_values, global_values
from epochwise.utils.messages import warn
from epochwise.utils.tensors import plain
from epochwise.utils.walk import defines

_DEEPEST = 5
_MOST_THINGS = 20_000
_LONGEST = 1024  # A longer list or dict is taken to hold records.
_SAMPLED = 1024
_LIBRARIES = ("torch", "monai", "ignite", "epochwise", "logging", "threading", "numpy", "pathlib")
_TRAINERS = (torch.optim.Optimizer, torch.amp.GradScaler, *TORCH_SCHEDULERS)
_ATOMS = (str, bytes, int, float, type, ModuleType, Dataset, DataLoader)


class UnsavedState:
    """Warns of changing state that no part saves. `roots` returns what the job's code refers to now, by name."""

    def __init__(self, roots: Callable[[], Mapping[str, Any]], parts: Iterable[Part]) -> None:
        self._roots = roots
        self._parts = list(parts)
        self._at_start = dict(self._marks())
        self._named: set[str] = set()
        self._saves = 0

    def before_save(self) -> None:
        """Look for changes, but only before saves 1, 2, 4, 8 and so on, so that frequent saves stay cheap."""
        self._saves += 1
        if self._saves & (self._saves - 1):
            return
        changed = [name for name, mark in self._marks() if self._has_changed(name, mark) and name not in self._named]
        if changed:
            self._named.update(changed)
            listed = ", ".join(map(repr, changed[:6])) + (f" and {len(changed) - 6} more" if len(changed) > 6 else "")
            warn(
                f"A checkpoint should hold all that training changes, but it would lack {listed}, which a resumed job "
                "builds afresh. If training depends on that, add it to parts=."
            )

    def _has_changed(self, name: str, mark: tuple[Any, ...] | None) -> bool:
        if mark is None:
            return False
        if name in self._at_start:
            return mark != self._at_start[name]
        return mark[0] != "tensor"  # A new tensor is mostly an entry in a log, while a new module is meant to stay.

    def _marks(self) -> Iterator[tuple[str, tuple[Any, ...] | None]]:
        """Yield the name of each unsaved object, with a mark that changes when it does, or None if it is
        still unset.
        """
        saved = {id(part.thing): part for part in self._parts}
        storages = {_storage(each) for part in self._parts for each in _tensors_of(part)}
        queue = deque((name, thing, 0) for name, thing in self._roots().items())
        seen: dict[int, Any] = {}
        while queue and len(seen) < _MOST_THINGS:
            name, thing, depth = queue.popleft()
            if thing is None:
                yield name, None
            if thing is None or isinstance(thing, _ATOMS) or id(thing) in seen:
                continue
            seen[id(thing)] = thing
            if id(thing) in saved and not isinstance(thing, torch.nn.Module):
                continue
            if isinstance(thing, torch.Tensor | torch.nn.Module):
                tensors = [thing] if isinstance(thing, torch.Tensor) else chain(thing.parameters(), thing.buffers())
                unsaved = [] if id(thing) in saved else [each for each in tensors if _storage(each) not in storages]
                if unsaved:
                    yield name, ("tensor" if unsaved[0] is thing else "module", *map(_sample, unsaved))
            elif isinstance(thing, _TRAINERS):
                yield name, ("trainer", id(thing), self._progress_of(thing))
            if depth < _DEEPEST:
                queue.extend((label, each, depth + 1) for label, each in _contents(name, thing))

    def _progress_of(self, thing: Any) -> object:
        """A mark for an unsaved optimizer or scheduler.

        It is constant if a part of the same kind is saved, because that may contain it, as a `SequentialLR` does.
        """
        if isinstance(thing, torch.optim.Optimizer):
            return not any(isinstance(part, Optimizer) for part in self._parts) and bool(thing.state)
        return not any(isinstance(part, Schedule) for part in self._parts) and getattr(thing, "last_epoch", None)


def _contents(name: str, thing: Any) -> Iterable[tuple[str, Any]]:
    if isinstance(thing, dict | list | tuple | deque):
        entries = thing.items() if isinstance(thing, dict) else enumerate(thing)
        return [(f"{name}[{key!r}]", each) for key, each in entries] if len(thing) <= _LONGEST else []
    if isinstance(thing, MethodType):
        return [(name, thing.__self__)]
    if isinstance(thing, functools.partial):
        return [(name, thing.func), (f"{name}.args", thing.args), *thing.keywords.items()]
    if isinstance(thing, FunctionType):
        named = global_values(thing) if _is_users(thing.__module__) else {}
        defaults = {key: each.default for key, each in inspect.signature(thing).parameters.items()}
        return (named | closure_values(thing) | defaults).items()
    if isinstance(thing, torch.nn.Module):  # A plain attribute is not in a module's `state_dict`.
        layers = [(f"{name}.{path}".rstrip("."), each) for path, each in thing.named_modules()]
        own = [(path, vars(each)) for path, each in layers if _is_users(type(each).__module__)]
        return [(f"{path}.{key}", each) for path, held in own for key, each in held.items() if torch.is_tensor(each)]
    if not _is_users(type(thing).__module__) or defines(thing, "fire_event") or defines(thing, "compute"):
        return []  # Engines and metrics are looked after elsewhere.
    return [(f"{name}.{key}", each) for key, each in getattr(thing, "__dict__", {}).items()]


def _is_users(module: str | None) -> bool:
    return (module or "").partition(".")[0] not in _LIBRARIES


def _tensors_of(part: Part) -> Iterable[torch.Tensor]:
    if isinstance(part, Network):
        return chain(part.thing.parameters(), part.thing.buffers())
    return part.tensors().values()


def _local(tensor: Any) -> torch.Tensor:
    return plain(tensor.to_local() if is_sharded(tensor) else tensor).detach()


def _is_readable(tensor: torch.Tensor) -> bool:
    return not torch.nn.parameter.is_lazy(tensor) and tensor.layout == torch.strided and not tensor.is_meta


def _storage(tensor: torch.Tensor) -> int:
    return _local(tensor).untyped_storage().data_ptr() if _is_readable(tensor) else id(tensor)


def _sample(tensor: torch.Tensor) -> int:
    """A checksum of some of the tensor's values. Its version would not show a write through `.data`."""
    if not _is_readable(tensor) or tensor.is_quantized:
        return 0
    values = _local(tensor).reshape(-1)
    return checksum(values[:: len(values) // _SAMPLED | 1])
