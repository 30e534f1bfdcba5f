"""`JobState`: the parts and random generators of one job, by name."""

import contextlib
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TypeVar

import torch
from monai.data import SmartCacheDataset
from torch.optim.optimizer import register_optimizer_step_post_hook

from epochwise.formats.plain import Devices, Unloadable, has_state
from epochwise.ranks.control import ControlGroup
from epochwise.saving.epoch_parts import EPOCH_SCHEDULERS, EpochSchedulers
from epochwise.saving.generators import Drawing, is_generator
from epochwise.saving.optimizers import Optimizer, trained_by
from epochwise.saving.parts import (
    TORCH_SCHEDULERS,
    Container,
    Network,
    Part,
    Rotation,
    Schedule,
    StateDict,
    Switches,
    Tensor,
    entries_of,
    is_part_of_its_own,
)
from epochwise.step.running import Hook
from epochwise.utils.messages import EpochwiseError, brief, summary
from epochwise.utils.walk import map_leaves, reachable

T = TypeVar("T")


def part_of(thing: object) -> Part | None:
    """The `Part` for a module, an optimizer or anything else with a `state_dict`. None for a tensor or a container."""
    if isinstance(thing, torch.nn.Module):
        return Network(thing)
    if isinstance(thing, torch.optim.Optimizer):
        return Optimizer(thing)
    if isinstance(thing, TORCH_SCHEDULERS):
        return Schedule(thing)
    if isinstance(thing, SmartCacheDataset):
        return Rotation(thing)
    return StateDict(thing) if has_state(thing) else None


def is_worth_naming(part: str) -> bool:
    """Whether a part is one that the user knows, and not epochwise's own bookkeeping."""
    return not part.endswith(("/switches", "/runs", "values", EPOCH_SCHEDULERS))


def require_savable(name: object, thing: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"The names in parts must be strings, got {brief(name)}.")
    if not (has_state(thing) or is_generator(thing) or isinstance(thing, torch.Tensor | dict | list | None)):
        raise TypeError(
            f"parts[{name!r}] must have state_dict and load_state_dict, or be a tensor, a random generator, a dict or "
            f"a list, got {brief(thing)}. Keep a plain value in a dict, which is filled in place."
        )


class JobState:
    """All that a checkpoint holds of the job's objects.

    Args:
        things: By name: a `Part`, or anything that `require_savable` accepts. None is ignored.
        found: Generators that the user has not named. A checkpoint may lack them.
        left_out: Parts that the user does not want saved. Training their parameters is then no error.
    """

    def __init__(
        self, things: Mapping[str, object], found: Mapping[str, Drawing] | None = None, left_out: Iterable[Part] = ()
    ) -> None:
        self.parts: dict[str, Part] = {}
        self.generators = dict(found or {})
        self.left_out = list(left_out)
        self.unwanted = {name for name, thing in things.items() if thing is None}
        self._found = set(self.generators)
        for name, thing in things.items():
            self._add(name, thing)
        if (optimizers := self.things(Optimizer)) and EPOCH_SCHEDULERS not in self.unwanted:
            self.parts[EPOCH_SCHEDULERS] = EpochSchedulers(optimizers.values())
        self.all_generators = dict(self.generators)  # One that was both found and named is here twice.
        named = {id(each) for name, each in self.generators.items() if name not in self._found}
        for name in [name for name in self._found if id(self.generators[name]) in named]:
            del self.generators[name]

    def _add(self, name: str, thing: object) -> None:
        if (part := thing if isinstance(thing, Part) else part_of(thing)) is not None:
            self.parts[name] = part
            if isinstance(part, Network):
                self.parts[f"{name}/switches"] = Switches(part)
        elif is_generator(thing):
            self.generators[name] = thing
        elif isinstance(thing, torch.Tensor):
            self.parts[name] = Tensor(thing)
        elif isinstance(thing, dict | list):
            self.parts[name] = Container(thing)
            for key, entry in entries_of(thing).items():
                if is_part_of_its_own(entry):
                    self._add(f"{name}[{key!r}]", entry)

    def of_kind(self, kind: type[T]) -> list[T]:
        return [part for part in self.parts.values() if isinstance(part, kind)]

    def things(self, kind: type[Part[T]]) -> dict[str, T]:
        """The objects in the parts of this kind, by name."""
        return {name: part.thing for name, part in self.parts.items() if isinstance(part, kind)}

    def tensors(self) -> dict[str, torch.Tensor]:
        """The parameters of all parts, under names that are the same in each start of the job."""
        return {f"{name}/{key}": each for name, part in self.parts.items() for key, each in part.tensors().items()}

    def check(self) -> None:
        """Raise at the start, and not at the first save, if something could not be saved."""
        self._require_trained_are_saved()
        for name in self.parts:
            self.state_of(name)

    def save(self, control: ControlGroup, stepped: Collection[int]) -> dict[str, object]:
        """The state of each part. This is a collective. `stepped` has the ids of the optimizers that have stepped."""
        self._require_trained_are_saved()
        names = {id(each): name for name, each in self.tensors().items()}
        for part in self.parts.values():
            if isinstance(part, Optimizer):
                part.collect(names, control, has_stepped=id(part.thing) in stepped)
        return {name: self.state_of(name) for name in self.parts}

    def state_of(self, name: str) -> object:
        try:
            return self.parts[name].save()
        except (Unloadable, RecursionError) as error:
            raise EpochwiseError(
                f"A checkpoint must load with weights_only=True, but the state of {name!r} does not: {error}. "
                "Let it hold tensors, arrays, numbers, strings, lists and dicts only, or leave it out by passing "
                f"parts={{{name!r}: None}}."
            ) from None

    def prepare(self, states: Mapping[str, object], path: Path) -> None:
        tensors = self.tensors()
        for name, part in self.parts.items():
            if states.get(name) is not None:
                with _fitting(name, path):
                    part.prepare(states[name], tensors)

    def load(self, states: Mapping[str, object], devices: Devices, path: Path) -> None:
        for name, part in self.parts.items():
            if states.get(name) is not None:
                with _fitting(name, path):
                    # Load a copy, because the job may change these tensors and the checkpoint may be needed again.
                    part.load(states[name] if isinstance(part, Network) else map_leaves(states[name], _copy), devices)

    def require_all_in(self, states: Collection[str], generators: Collection[str] | None, path: Path) -> None:
        lacking = [name for name, part in self.parts.items() if name not in states and not part.is_optional]
        if generators is not None:
            lacking += [name for name in self.generators if name not in generators and name not in self._found]
        if lacking:
            held = [name for name in (*states, *(generators or ())) if is_worth_naming(name)]
            raise EpochwiseError(
                f"{path} holds no state for {', '.join(map(repr, lacking))}, which would start afresh in the "
                f"middle of training. It holds {', '.join(map(repr, held))}. Build the job as it "
                f"was. To have a new part start now and be saved from here on, add it to fresh=. To go on without its "
                f"state, pass parts={{{lacking[0]!r}: None}}."
            )

    def _require_trained_are_saved(self) -> None:
        covered = {id(each) for part in (*self.parts.values(), *self.left_out) for each in part.tensors().values()}
        for name, part in self.parts.items():
            if isinstance(part, Optimizer) and (lost := [each for each in part.trained if id(each) not in covered]):
                raise EpochwiseError(
                    f"A checkpoint must hold all that is trained, but {len(lost)} of the parameters of {name!r} are "
                    f"in no network that is saved, the first of shape {tuple(lost[0].shape)}. Add their module, or "
                    "the parameter itself, to parts=."
                )


class OtherOptimizers:
    """Notices an optimizer that is no part, but trains a saved parameter. A resumed job would lack its state."""

    def __init__(self, state: JobState) -> None:
        self._state = state
        self._harmless: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self._found: str | None = None
        self.close = weakref.finalize(self, register_optimizer_step_post_hook(Hook(self._note)).remove)
        if state.unwanted & {"optimizer", "other optimizers"}:
            self.close()

    def require_none(self) -> None:
        if self._found is not None:
            raise EpochwiseError(
                f"A checkpoint must hold each optimizer that trains, but one of class {self._found} has stepped that "
                "is in no part. Build it before the job starts, and add it to parts=. To leave it out, "
                "pass parts={'other optimizers': None}."
            )

    def _note(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if optimizer in self._harmless:
            return
        parts = [*self._state.parts.values(), *self._state.left_out]
        # A wrapper, such as ZeRO's, saves the optimizer inside it.
        holders = [part.thing for part in parts if isinstance(part, Optimizer) or type(part) is StateDict]
        if not any(each is optimizer for each in reachable(holders, lambda each: isinstance(each, torch.nn.Module))):
            # One without a state, such as plain SGD, matters only if it takes over from a saved one.
            saved = [each for part in parts if isinstance(part, Optimizer) for each in part.trained]
            saved += self._state.tensors().values() if any(optimizer.state.values()) else ()
            if not set(map(id, saved)).isdisjoint(map(id, trained_by(optimizer))):
                self._found = type(optimizer).__name__
        self._harmless.add(optimizer)


@contextlib.contextmanager
def _fitting(name: str, path: Path) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, LookupError) as error:
        raise EpochwiseError(
            f"The state of {name!r} in {path} does not fit this job. Build the job as it was, or give another "
            f"directory to start afresh. {summary(error)}"
        ) from error


def _copy(leaf: object) -> object:
    return leaf.clone() if isinstance(leaf, torch.Tensor) else leaf
