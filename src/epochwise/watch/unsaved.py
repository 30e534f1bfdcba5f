"""Warns of a module, an optimizer or a scheduler that changes while a job trains, and that no checkpoint holds."""

import inspect
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import FunctionType

import torch

from epochwise.saving.epoch_parts import EpochSchedulers
from epochwise.saving.parts import TORCH_SCHEDULERS, checksum
from epochwise.saving.policy import AboutToSave, FirstStepIsNext
from epochwise.saving.state import JobState
from epochwise.saving.weights import weights_in
from epochwise.utils.code import closure_values, global_values, is_library, is_users
from epochwise.utils.events import on
from epochwise.utils.messages import warn
from epochwise.utils.tensors import local_part, plain
from epochwise.utils.walk import reachable

_KINDS = (torch.nn.Module, torch.optim.Optimizer, *TORCH_SCHEDULERS)
_SAMPLED = 1024


@dataclass
class _Suspects:
    marks: dict[str, tuple["weakref.ref[object]", object]]  # by name: the object, and its mark at the start
    saves: int = 0


_jobs: "weakref.WeakKeyDictionary[JobState, _Suspects]" = weakref.WeakKeyDictionary()


@on(FirstStepIsNext)
def _note_unsaved(event: FirstStepIsNext) -> None:
    state, marks = event.state, {}
    things = [part.thing for part in (*state.parts.values(), *state.left_out)]
    things += [each for built in state.things(EpochSchedulers).values() for each in built]
    schedulers = [each for thing in things if isinstance(thing, TORCH_SCHEDULERS) for each in reachable(thing)]
    seen = {id(each) for each in (*things, *schedulers) if not isinstance(each, torch.optim.Optimizer)}
    seen |= {id(each) for thing in things for each in (thing, getattr(thing, "optim", None), *weights_in(thing))}
    for name, thing in within_reach(event.code):
        is_new = isinstance(thing, _KINDS) and id(thing) not in seen and name not in state.unwanted
        if is_new and not (isinstance(thing, torch.nn.Module) and seen.issuperset(map(id, weights_in(thing)))):
            seen.add(id(thing))
            marks[name] = weakref.ref(thing), _mark(thing)
    _jobs[state] = _Suspects(marks)


@on(AboutToSave)
def _name_changed(event: AboutToSave) -> None:
    if (job := _jobs.get(event.state)) is None:
        return
    job.saves += 1
    if job.saves & (job.saves - 1):  # It looks before saves 1, 2, 4, 8 and so on, so that frequent saves stay cheap.
        return
    alive = {name: (thing, mark) for name, (held, mark) in job.marks.items() if (thing := held()) is not None}
    if changed := [name for name, (thing, mark) in alive.items() if _mark(thing) != mark]:
        job.marks = {name: each for name, each in job.marks.items() if name not in changed}
        warn(
            f"A checkpoint should hold all that training changes, but it would lack {', '.join(map(repr, changed))}, "
            "which a resumed job builds afresh. If training depends on that, build it before the loop, and add it to "
            "parts=."
        )


def within_reach(code: Iterable[object]) -> Iterator[tuple[str, object]]:
    """The variables of the script's running functions and of `code`, and what its own objects among them hold."""
    roots: dict[str, object] = {}
    frame = inspect.currentframe()
    while (frame := frame and frame.f_back) is not None:
        module = frame.f_globals.get("__name__", "")
        if is_users(module):
            used = {name: frame.f_globals[name] for name in frame.f_code.co_names if name in frame.f_globals}
            roots = used | dict(frame.f_locals) | roots
    for each in code:
        roots |= {type(each).__name__: each}
    for name, thing in roots.items():
        yield name, thing
        if isinstance(thing, FunctionType):
            yield from (global_values(thing) | closure_values(thing)).items()
        elif not is_library(type(thing).__module__) and not isinstance(thing, torch.nn.Module):
            yield from ((f"{name}.{key}", each) for key, each in getattr(thing, "__dict__", {}).items())


def _mark(thing: object) -> object:
    """It samples values, because a tensor's version would not show a write through `.data`."""
    if isinstance(thing, torch.optim.Optimizer):
        tensors = [each for state in thing.state.values() for each in state.values() if torch.is_tensor(each)]
    else:
        tensors = weights_in(thing)
    readable = [each for each in tensors if not torch.nn.parameter.is_lazy(each) and not each.is_meta]
    flat = [plain(local_part(each)).detach().flatten() for each in readable if each.layout == torch.strided]
    return getattr(thing, "last_epoch", None), checksum([each[:: len(each) // _SAMPLED + 1] for each in flat])
