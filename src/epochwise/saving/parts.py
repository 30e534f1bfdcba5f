"""The kinds of object that hold training state, and how each is saved and loaded."""

import functools
import zlib
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any, Generic, TypeVar, cast

import torch
from monai.data import SmartCacheDataset
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from epochwise.formats.plain import KEPT, Devices, Stateful, Unloadable, from_plain, has_state, refuse, to_plain
from epochwise.utils.tensors import local_part
from epochwise.utils.walk import map_leaves

T = TypeVar("T")

TORCH_SCHEDULERS = (LRScheduler, ReduceLROnPlateau)


class Part(Generic[T]):
    """One object of the job, and the way to save and load it."""

    may_differ_by_rank = True

    def __init__(self, thing: T) -> None:
        self.thing = thing

    @property
    def is_optional(self) -> bool:
        """Whether the part holds no training state, so that a checkpoint may lack it."""
        return not self.save()

    def save(self) -> object:
        """The state, as `to_plain` gives it."""
        raise NotImplementedError

    def load(self, saved: object, devices: Devices) -> None:
        raise NotImplementedError

    def mark(self) -> object:
        """A value that changes whenever the state does. This is not a collective."""
        return checksum(self.save())

    def tensors(self) -> dict[str, torch.Tensor]:
        """The parameters that it saves, by name."""
        return {}

    def like(self, path: tuple[object, ...]) -> object:
        """The live tensor that belongs at `path` in the saved state, so that the saved one can be sharded like it."""

    def prepare(self, saved: object, tensors: Mapping[str, torch.Tensor]) -> None:
        """Adapt the object's structure to the saved state, before any part loads. `tensors` are those of all parts."""


class StateDict(Part[Stateful]):
    """Anything with `state_dict` and `load_state_dict`."""

    def save(self) -> object:
        return to_plain(self.thing.state_dict())

    def load(self, saved: object, devices: Devices) -> None:
        if saved:  # A scaler that was disabled has no state.
            self.thing.load_state_dict(from_plain(saved, self.thing.state_dict(), devices))

    def tensors(self) -> dict[str, torch.Tensor]:
        parameters = getattr(self.thing, "parameters", None)
        return {str(index): each for index, each in enumerate(parameters())} if callable(parameters) else {}


class Schedule(StateDict):
    """A scheduler. The functions that it was built with cannot be saved, so the new job keeps its own."""

    def save(self) -> object:
        return to_plain(self.thing.state_dict(), lambda value: KEPT if callable(value) else refuse(value))


class Network(Part[torch.nn.Module]):
    """A module. Its saved keys are the same with and without DDP or `torch.compile` around it or its submodules."""

    may_differ_by_rank = False

    @property
    def is_optional(self) -> bool:
        return not self.tensors()

    def save(self) -> object:
        state = {self.bare(key): value for key, value in self.thing.state_dict().items() if not is_lazy(value)}
        # A module puts its tensors on their devices by itself, but not those of its extra state.
        return {key: to_plain(value, with_devices=not torch.is_tensor(value)) for key, value in state.items()}

    def prepare(self, saved: object, tensors: Mapping[str, torch.Tensor]) -> None:
        """Give lazy parameters their shapes, which an optimizer needs before it loads."""
        for name, parameter in self.tensors().items():
            if is_lazy(parameter) and isinstance(saved, dict) and name in saved:
                cast(torch.nn.UninitializedParameter, parameter).materialize(saved[name].shape)

    def load(self, saved: object, devices: Devices) -> None:
        own = self.thing.state_dict()
        keys = {self.bare(key): key for key in own}
        state = OrderedDict((key, value) for key, value in own.items() if is_lazy(value))  # They have yet to run.
        state.update((keys.get(key, key), value) for key, value in from_plain(saved, None, devices).items())
        vars(state)["_metadata"] = getattr(own, "_metadata", None)
        self.thing.load_state_dict(state)

    def tensors(self) -> dict[str, torch.Tensor]:
        return {self.bare(name): each for name, each in self.thing.named_parameters()}

    def like(self, path: tuple[object, ...]) -> object:
        return self._state.get(path[0])

    @functools.cached_property
    def _state(self) -> dict[object, object]:
        return {self.bare(key): value for key, value in self.thing.state_dict().items()}

    @functools.cached_property
    def _wrappers(self) -> list[tuple[str, str]]:
        """Pairs of prefixes, with and without a wrapper's own name, the innermost first."""
        found = []
        for name, module in self.thing.named_modules(remove_duplicate=False):
            inner = "module" if isinstance(module, DistributedDataParallel | DataParallel) else "_orig_mod"
            if inner in dict(module.named_children()):
                found.append((f"{name}.{inner}.".lstrip("."), f"{name}.".lstrip(".")))
        return found[::-1]

    def bare(self, key: str) -> str:
        for wrapped, bare in self._wrappers:
            key = bare + key.removeprefix(wrapped) if key.startswith(wrapped) else key
        return key


class Switches(Part[Network]):
    """Which parameters of a network are frozen, and which of its layers are in training mode.

    Only the switches that the job has flipped are saved. So an edited script can freeze other layers.
    """

    is_optional = True

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self._at_start = self._now()

    def save(self) -> object:
        return {name: value for name, value in self._now().items() if value != self._at_start.get(name)}

    def load(self, saved: object, devices: Devices) -> None:
        flipped = from_plain(saved)
        wanted = self._at_start | flipped
        for name, owner, attribute in self._all():
            if name in wanted and getattr(owner, attribute) != wanted[name]:
                setattr(owner, attribute, wanted[name])
        self._at_start |= {name: not value for name, value in flipped.items()}

    def _now(self) -> dict[str, bool]:
        return {name: getattr(owner, attribute) for name, owner, attribute in self._all()}

    def _all(self) -> Iterator[tuple[str, object, str]]:
        """Yield each switch as (name, owner, attribute). A wrapper and the module inside it share one name."""
        network = self.thing
        for name, module in network.thing.named_modules():
            yield network.bare(f"{name}.training".lstrip(".")), module, "training"
        for name, parameter in network.tensors().items():
            yield f"{name}.requires_grad", parameter, "requires_grad"


class Tensor(Part[torch.Tensor]):
    def save(self) -> object:
        return {"value": to_plain(self.thing, with_devices=False)}

    def load(self, saved: object, devices: Devices) -> None:
        self.thing.detach().copy_(from_plain(saved)["value"])

    def tensors(self) -> dict[str, torch.Tensor]:
        return {"value": self.thing}


class Container(Part[dict | list]):
    """A dict or a list, which is filled in place, and so are the dicts and lists inside it."""

    is_optional = False

    def save(self) -> object:
        own = {key: KEPT if is_part_of_its_own(each) else each for key, each in entries_of(self.thing).items()}
        return {"value": to_plain(own)}

    def load(self, saved: object, devices: Devices) -> None:
        entries = from_plain(saved, {"value": entries_of(self.thing)}, devices)["value"]
        if isinstance(self.thing, dict):  # A key that the script has gained since the checkpoint keeps its value.
            self.thing.update({key: filled(self.thing.get(key), each) for key, each in entries.items()})
        else:
            filled(self.thing, list(entries.values()))


class Rotation(Part[SmartCacheDataset]):
    """Which of its records a `SmartCacheDataset` holds."""

    is_optional = True

    def save(self) -> object:
        if self.thing._replace_mgr is not None and not self.thing.is_started():
            raise Unloadable("its shutdown() has made it forget which records it holds")
        return {"start": self.thing._start_pos}

    def load(self, saved: object, devices: Devices) -> None:
        dataset, start = self.thing, from_plain(saved)["start"]
        if start == dataset._start_pos:
            return
        was_started = dataset.is_started()
        dataset.shutdown()
        dataset._cache = [dataset._load_cache_item((start + at) % len(dataset.data)) for at in range(len(dataset))]
        dataset._start_pos, dataset._replace_done, dataset._replace_mgr = start, False, None
        dataset._compute_data_idx()
        if was_started:
            dataset.start()


def checksum(state: object) -> int:
    """A checksum of a plain state. For a sharded tensor, only this rank's shard counts."""

    def of_tensor(leaf: object) -> object:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        own = local_part(leaf).detach().to_dense()
        own = own.dequantize() if own.is_quantized else own
        values = torch.empty(own.numel(), dtype=own.dtype, device="cpu").copy_(own.reshape(-1))
        return zlib.crc32(values.view(torch.uint8).numpy().data) if len(values) else 0

    return zlib.crc32(repr(map_leaves(state, of_tensor)).encode(errors="backslashreplace"))


def entries_of(container: dict | list) -> dict[object, object]:
    return dict(container if isinstance(container, dict) else enumerate(container))


def is_part_of_its_own(entry: object) -> bool:
    """Whether a container's entry is saved as a separate part. Other code refers to it, so it must load in place."""
    return has_state(entry) or (isinstance(entry, torch.Tensor) and entry.requires_grad and entry.is_leaf)


def filled(current: Any, saved: Any, seen: set[int] | None = None) -> object:
    """Return `saved`, but reuse the dicts and lists of `current` where they match, as other code may refer to them."""
    seen = set() if seen is None else seen
    if current is saved or type(current) is not type(saved) or id(current) in seen:
        return saved
    if isinstance(saved, dict):
        seen.add(id(current))
        items = {key: filled(current.get(key), each, seen) for key, each in saved.items()}
        current.clear()
        current.update(items)
        return current
    if isinstance(saved, list):
        seen.add(id(current))
        current[:] = [filled(old, new, seen) for old, new in zip(current, saved)] + saved[len(current) :]
        return current
    return saved
