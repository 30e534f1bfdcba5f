"""The settings that optimizers and schedulers are built with. Loading would put the checkpoint's back unnoticed."""

import weakref
from collections.abc import Collection, Iterator, Mapping
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR, MultiplicativeLR

from epochwise.formats.plain import to_plain
from epochwise.formats.resume import Settings
from epochwise.saving.optimizers import Optimizer
from epochwise.saving.parts import Part, Schedule
from epochwise.saving.state import is_worth_naming
from epochwise.utils.code import numbers_in
from epochwise.utils.messages import EpochwiseError, warn
from epochwise.utils.walk import reachable

# These choose how the numbers are computed or logged, and not what they are.
_NO_SETTINGS = ("foreach", "fused", "capturable", "differentiable", "verbose", "save_history", "param_names")
_KINDS = {"optimizer": Optimizer, "scheduler": Schedule}

# A later job of this process may take over objects that have trained, and no longer show what they were built with.
_as_built: "weakref.WeakKeyDictionary[object, Settings]" = weakref.WeakKeyDictionary()
_as_left: "weakref.WeakKeyDictionary[object, Settings]" = weakref.WeakKeyDictionary()


class BuiltWith:
    """What one job's optimizers and schedulers were built with, and which parts may start afresh if that is new."""

    def __init__(self, parts: Mapping[str, Part], fresh: Collection[str], unwanted: Collection[str]) -> None:
        self._parts = parts
        self._unwanted = unwanted
        self._fresh = [each for name in fresh for each in self._meant_by(name)]
        self._tuned = {name: part for name, part in parts.items() if isinstance(part, Optimizer | Schedule)}
        self.settings = {name: _built_with(part) for name, part in self._tuned.items()}

    def note_end(self) -> None:
        for part in self._tuned.values():
            _as_left[part.thing] = _settings_of(part)

    def states_to_load(self, states: Mapping[str, Any], saved: Mapping[str, Settings], path: Path) -> dict[str, Any]:
        """A checkpoint's states, with None for each part that starts afresh. Any other change is an error."""
        changes = {name: text for name in self._tuned if (text := _change(saved.get(name, {}), self.settings[name]))}
        optimizers = [name for name, part in self._tuned.items() if isinstance(part, Optimizer)]
        # Without its scheduler, an optimizer would stay at the last rate, which may be 0.
        for gone in [name for name in saved if name in self._unwanted and "param_groups" not in states[name]]:
            changes |= dict.fromkeys(optimizers, f"no saved scheduler, where the checkpoint has {gone!r}")
        if refused := [name for name in changes if name not in self._fresh]:
            names = [name for name in self._tuned if name in changes or name in self._fresh]
            names += [each for name in names for each in self._schedulers_of(name) if each not in names]
            raise EpochwiseError(
                f"A job must go on with the settings that it was saved with in {path.parent}, but "
                f"{'; and '.join(f'{name!r} is now built with {changes[name]}' for name in refused)}. Build the job as "
                f"it was, or give another directory. To keep the weights and the position, and start these parts from "
                f"the new settings, pass fresh={names!r}."
            )
        unknown = [name for name in self._tuned if self.settings[name].keys().isdisjoint(saved.get(name, ()))]
        if changes or any(name in unknown or name not in states for name in self._fresh):
            return self._afresh(states)
        for name in [name for name in unknown if name in optimizers and states.get(name)]:
            now, before = self.settings[name].get("param_groups[0].lr"), states[name]["param_groups"][0].get("lr")
            if now != before:
                warn(
                    f"{path} does not say what {name!r} was built with, so it goes on with the saved lr={before} and "
                    f"not with lr={now}. If you have changed the rate, "
                    f"stop the job before it saves, and pass fresh=[{name!r}]."
                )
        return dict(states)

    def _afresh(self, states: Mapping[str, Any]) -> dict[str, Any]:
        """All of them start together, because a schedule computes each rate from the optimizer's previous one."""
        states = {**states, **dict.fromkeys(self._fresh)}
        for name, part in self._tuned.items():
            schedulers = self._schedulers_of(name)
            going_on = [each for each in schedulers if each not in self._fresh]
            if going_on and (name in self._fresh or going_on != schedulers):
                raise EpochwiseError(
                    f"A scheduler can go on only from the rate that it has set, but that of {name!r} starts afresh "
                    f"while {going_on[0]!r} does not. Pass fresh={[*self._fresh, *going_on]!r}."
                )
            if isinstance(part, Optimizer) and schedulers and not going_on and states.get(name):
                # It keeps its moments, and takes the script's rates.
                pairs = zip(states[name]["param_groups"], part.thing.param_groups)
                groups: list[Any] = [to_plain({**own, "params": saved["params"]}) for saved, own in pairs]
                states[name] = states[name] | {"param_groups": groups + states[name]["param_groups"][len(groups) :]}
        return states

    def _schedulers_of(self, optimizer: str) -> list[str]:
        thing = self._tuned[optimizer].thing
        others = {name: part for name, part in self._tuned.items() if isinstance(part, Schedule) and name != optimizer}
        found = [name for name, part in others.items() if any(each is thing for each in reachable(part.thing))]
        return found if isinstance(self._tuned[optimizer], Optimizer) else []

    def _meant_by(self, name: str) -> list[str]:
        """An engine names most parts after their classes, so "optimizer" and "scheduler" stand for all of the kind."""
        of_kind = [key for key, part in self._parts.items() if isinstance(part, _KINDS.get(name, ()))]
        if name not in self._parts and not of_kind:
            known = ", ".join(repr(each) for each in self._parts if is_worth_naming(each))
            raise ValueError(f"fresh must name parts of the job, got {name!r}. The parts are {known}.")
        return [name] if name in self._parts else of_kind


def _built_with(part: Part) -> Settings:
    now = _settings_of(part)
    left = _as_left.pop(part.thing, now)
    edits = {key: value for key, value in now.items() if key not in left or _differ(value, left[key])}
    built = _as_built[part.thing] = _as_built.get(part.thing, now) | edits
    return built


def _settings_of(part: Part) -> Settings:
    if isinstance(part, Optimizer):
        # Only a scheduler sets `initial_lr`, so that shows whether there is one.
        groups = [{"initial_lr": None, **each, "params": len(each["params"])} for each in part.thing.param_groups]
        state: object = {"param_groups": groups}
    else:
        # A function is not called to compare it, as it may count its calls or read the loop's variables.
        functions = {f"function {number}": numbers_in(each) for number, each in enumerate(_functions_of(part.thing), 1)}
        state = {**part.thing.state_dict(), **functions} if functions else part.thing.state_dict()
    return {"class": type(part.thing).__name__, **dict(_values_in(state, ""))}


def _values_in(state: object, name: str) -> Iterator[tuple[str, float | str | None]]:
    if isinstance(state, Mapping) and all(isinstance(key, str) for key in state):
        for key, each in state.items():
            if key not in _NO_SETTINGS:
                yield from _values_in(each, f"{name}.{key}".lstrip("."))
    elif isinstance(state, Mapping):  # such as the milestones of `MultiStepLR`
        yield from _values_in(list(state), name)
    elif isinstance(state, list | tuple):
        yield f"len({name})", len(state)
        for index, each in enumerate(state):
            yield from _values_in(each, f"{name}[{index}]")
    elif state is None or type(state) in (str, bool, int):
        yield name, state  # type: ignore[misc]
    elif isinstance(state, Real) or (isinstance(state, torch.Tensor) and state.numel() == 1):
        yield name, float(state)


def _change(before: Settings, now: Settings) -> str:
    """Only what both have counts, because another release of torch may have other settings."""
    keys = [key for key in now if key in before and _differ(now[key], before[key])]
    # A scheduler that is new is a part that the checkpoint lacks, and no change of its optimizer.
    keys = [key for key in keys if before[key] is not None or not key.endswith(".initial_lr")]
    keys.sort(key=lambda key: now[key] is None)
    return " and ".join(f"{key}={now[key]!r} in place of {before[key]!r}" for key in keys[:2])


def _functions_of(scheduler: object) -> Iterator[object]:
    yield from scheduler.lr_lambdas if isinstance(scheduler, LambdaLR | MultiplicativeLR) else ()
    for inner in getattr(scheduler, "_schedulers", ()):
        yield from _functions_of(inner)


def _differ(first: object, second: object) -> bool:
    return first != second and repr(first) != repr(second)  # NaN is not equal to itself.
