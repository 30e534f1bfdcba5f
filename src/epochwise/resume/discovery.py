"""Finds what holds a job's state, under names that do not depend on the rank or the layout."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from ignite.engine import Engine
from ignite.handlers import EpochOutputStore
from ignite.metrics import Metric
from monai.engines import Workflow
from torch.utils.data import DataLoader, Dataset

from epochwise.engines.internals import all_handlers, own_step, owner_of, step_values
from epochwise.resume.parts import SCHEDULERS, Outputs, Scores, Setter, part_of, wraps_scheduler
from epochwise.resume.records import SAVERS
from epochwise.resume.values import Values
from epochwise.saving.generators import is_generator
from epochwise.saving.parts import Network, Part
from epochwise.utils.messages import EpochwiseError
from epochwise.utils.walk import reachable

_TRAINING = (torch.optim.Optimizer, torch.amp.GradScaler, *SCHEDULERS)


class Inventory:
    def __init__(self, trainer: Engine, given: Mapping[str, Any]) -> None:
        self.parts: dict[str, Any] = {}
        self.generators: list[Any] = []  # random generators that the step may draw from, besides the global ones
        self._seen = {id(trainer)}
        self._numbers: Counter[str] = Counter()
        for name, thing in given.items():
            if thing is not None and thing is not trainer and not isinstance(thing, SAVERS):
                self._add_given(name, thing)
        self.parts.setdefault("scores", Scores(trainer))
        self._search(trainer, "")
        # Setters load first. What they set may also be saved in another part, whose value is exact and must win.
        self.parts = {name: part for name, part in self.parts.items() if isinstance(part, Setter)} | self.parts
        self._unnamed = [each for each in _within(step_values(trainer)) if id(each) not in self._seen]
        self.left_out = [self.parts.pop(name) for name in given if given[name] is None and name in self.parts]

    def check(self) -> None:
        """Raise at the start, and not at the first save, if the step uses training state that would not be saved."""
        if missed := [type(each).__name__ for each in self._unnamed if isinstance(each, _TRAINING)]:
            raise EpochwiseError(
                f"The step uses a {missed[0]} that ResumeHandler would not save. A plain engine names its own state: "
                "pass parts={'network': ..., 'optimizer': ...}, with each scheduler and scaler too."
            )

    def _add_given(self, name: str, thing: Any) -> None:
        part = Outputs(thing, is_asked_for=True) if isinstance(thing, EpochOutputStore) else part_of(thing)
        if part is None:  # The checkpointer wraps tensors, generators and containers by itself.
            self.parts[name] = thing
            if isinstance(thing, dict | list):
                self._seen.update(map(id, _within([thing])))
        self._add(thing, name, part)

    def _search(self, engine: Engine, prefix: str) -> None:
        self.parts.setdefault(f"{prefix}values", Values(engine))
        is_monai = isinstance(engine, Workflow)
        held = {name: each for name, each in (vars(engine.state) | vars(engine)).items() if _may_hold_state(name)}
        if is_monai:
            # Add the engine's attributes first, so that they keep their names. The largest network goes first,
            # because it may contain the others.
            for name, thing in sorted(held.items(), key=lambda pair: -_size(pair[1])):
                if not isinstance(thing, Engine):
                    self._add(thing, prefix + name, part_of(thing))
        roots = [*held.values(), *step_values(engine)] if is_monai else []
        self.generators += [each for each in _within([*held.values(), *step_values(engine)]) if is_generator(each)]
        for thing in _within([*roots, *all_handlers(engine)]):
            if not isinstance(thing, Metric | DataLoader | Dataset) and id(thing) not in self._seen:
                self._add(thing, None, part_of(thing), prefix)

    def _add(self, thing: Any, name: str | None, part: Part | None, prefix: str = "") -> None:
        if part is None or id(thing) in self._seen:
            return
        self._seen.add(id(thing))
        if isinstance(part, Network):
            tensors = {id(each) for each in (*thing.parameters(), *thing.buffers())}
            new_tensors = tensors - self._seen
            self._seen = self._seen | tensors
            if not new_tensors:
                return
        if name is None:
            kind = prefix + (
                "evaluator" if isinstance(thing, Engine) else type(getattr(thing, "module", thing)).__name__
            )
            kind += f" {thing.score_name}" if getattr(thing, "score_name", None) else ""
            self._numbers[kind] += 1
            name = f"{kind} {self._numbers[kind]}"
        unique_name = f"{name}'" if name in self.parts else name
        self.parts[unique_name] = part
        if isinstance(thing, SCHEDULERS):  # A scheduler's state includes that of the schedulers inside it.
            inner = list(reachable(thing, stop=wraps_scheduler))
            self._seen.update(id(each) for each in inner if isinstance(each, SCHEDULERS))
            for each in filter(wraps_scheduler, inner):
                self._add(each._lr_scheduler, None, part_of(each._lr_scheduler), prefix)
        if isinstance(thing, Engine):
            self._search(thing, f"{name}/")


def engines_reached_by(handler: Any, args: tuple[Any, ...], trainer: Engine) -> list[Engine]:
    """The other engines that a handler could run."""
    return [each for each in _within([owner_of(handler), args]) if isinstance(each, Engine) and each is not trainer]


def referred_to_by(trainer: Engine) -> dict[str, Any]:
    """The objects that the trainer's step and handlers can reach, under names that a warning can show."""
    held = {f"trainer.{name}": each for name, each in vars(trainer).items() if _may_hold_state(name)}
    state = {f"state.{name}": each for name, each in vars(trainer.state).items() if isinstance(each, torch.nn.Module)}
    numbers, handlers = Counter[str](), {}
    for owner in all_handlers(trainer):
        name = getattr(owner, "__name__", type(owner).__name__)
        numbers[name] += 1
        handlers[name if numbers[name] == 1 else f"{name} {numbers[name]}"] = owner
    return {"step": own_step(trainer)} | held | state | handlers


def _within(roots: Iterable[Any]) -> Iterator[Any]:
    """All objects that `roots` can reach, without looking inside parts and datasets."""
    for root in roots:
        yield from reachable(root, stop=lambda thing: isinstance(thing, Dataset) or part_of(thing) is not None)


def _may_hold_state(name: str) -> bool:
    return (
        name not in ("state", "batch", "output", "dataloader", "data_loader", "runtime_cache") and name not in _IGNITES
    )


_IGNITES = {*vars(Engine(lambda engine, batch: None)), "_epochwise"}


def _size(thing: Any) -> int:
    return len(list(thing.parameters())) if isinstance(thing, torch.nn.Module) else 0
