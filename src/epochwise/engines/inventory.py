"""Finds what holds an engine's state, under names that do not depend on the rank or the layout."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

import torch
from ignite.engine import Engine
from ignite.handlers import EpochOutputStore
from ignite.metrics import Metric
from monai.data import SmartCacheDataset
from monai.engines import Workflow
from monai.handlers import ClassificationSaver, MetricsSaver
from torch.utils.data import DataLoader, Dataset

from epochwise.engines.internals import all_handlers, own_step
from epochwise.engines.parts import SCHEDULERS, Choices, Outputs, Runs, Scores, Setter, part_of, wrapped_scheduler
from epochwise.engines.values import Values
from epochwise.saving.epoch_parts import weights_of_samplers
from epochwise.saving.generators import Drawing, is_generator
from epochwise.saving.optimizers import Optimizer
from epochwise.saving.parts import Part
from epochwise.saving.state import JobState
from epochwise.saving.weights import weights_in
from epochwise.utils.walk import reachable

SAVERS = (MetricsSaver, ClassificationSaver)

_TRAINING = (torch.optim.Optimizer, torch.amp.GradScaler, *SCHEDULERS)
_WITHOUT_STATE = {
    *vars(Engine(lambda engine, batch: None)),
    *("_epochwise", "state", "batch", "output", "dataloader", "data_loader", "runtime_cache"),
}


def state_of(trainer: Engine, given: Mapping[str, object]) -> JobState:
    """The `given` parts, and all that the trainer, its handlers and its evaluators hold."""
    found = _Inventory(trainer, given)
    # Setters load first. What they set may also be saved in another part, whose value is exact and must win.
    parts = {name: part for name, part in found.parts.items() if isinstance(part, Setter)} | found.parts
    parts |= weights_of_samplers(trainer.state.dataloader)
    left_out = [parts.pop(name) for name in found.left_out if name in parts]
    if sum(isinstance(part, Optimizer) for part in parts.values()) > 1:
        parts["optimizers/switches"] = Choices(trainer, parts)
    things = parts | dict.fromkeys(found.left_out)
    return JobState(things, found.generators, [each for each in left_out if isinstance(each, Part)])


def engines_in(roots: Iterable[object]) -> list[Engine]:
    return [each for each in _within(roots) if isinstance(each, Engine)]


class _Inventory:
    def __init__(self, trainer: Engine, given: Mapping[str, object]) -> None:
        self.parts: dict[str, object] = {}
        self.generators: dict[str, Drawing] = {}  # those that a step may draw from, besides the global ones
        self.left_out = [name for name, thing in given.items() if thing is None]
        self._given = set(map(id, given.values()))
        self._seen = {id(trainer)}
        self._numbers: Counter[str] = Counter()
        for name, thing in given.items():
            if thing is not None and thing is not trainer and not isinstance(thing, SAVERS):
                self._add_given(name, thing)
        self.parts.setdefault("scores", Scores(trainer))
        self._search(trainer, "")
        for thing in _within([own_step(trainer)]):
            if isinstance(thing, _TRAINING):
                self._add(thing, None, part_of(thing))

    def _add_given(self, name: str, thing: object) -> None:
        part = Outputs(thing, is_asked_for=True) if isinstance(thing, EpochOutputStore) else part_of(thing)
        if part is None:  # `JobState` wraps tensors, generators and containers by itself.
            self.parts[name] = thing
            if isinstance(thing, dict | list):
                self._seen.update(map(id, _within([thing])))
        self._add(thing, name, part)

    def _search(self, engine: Engine, prefix: str) -> None:
        for scores in [each for each in self.parts.values() if isinstance(each, Scores) and each.thing is engine]:
            scores.prefix, scores.left_out = prefix, self.left_out
        self.parts.setdefault(f"{prefix}values", Values(engine, prefix, self.left_out, self._seen))
        held = {name: each for name, each in (vars(engine.state) | vars(engine)).items() if name not in _WITHOUT_STATE}
        step = own_step(engine)
        # A step that is a method of the engine can draw from all that the engine's public attributes hold.
        public = [each for name, each in vars(engine).items() if name[0] != "_" and name != "state"]
        roots = [*held.values(), *(public if step is None else [step])]
        if prefix and (feed := getattr(vars(engine).get("_epochwise"), "feed", None)) is not None:
            self.parts[f"{prefix}runs"] = Runs(feed)
        for each in filter(is_generator, _within(roots)):
            kind = "torch.Generator" if isinstance(each, torch.Generator) else type(each).__name__
            self.generators[self._numbered("named generator" if id(each) in self._given else prefix + kind)] = each
        if isinstance(engine, Workflow):
            # Add the engine's attributes first, so that they keep their names. The largest network goes first,
            # because it may contain the others.
            for name, thing in sorted(held.items(), key=lambda pair: -_size(pair[1])):
                if not isinstance(thing, Engine):
                    self._add(thing, prefix + name, part_of(thing))
        for thing in _within([*(roots if isinstance(engine, Workflow) else ()), *all_handlers(engine)]):
            is_part = isinstance(thing, SmartCacheDataset) or not isinstance(thing, Metric | DataLoader | Dataset)
            if is_part and id(thing) not in self._seen:
                self._add(thing, None, part_of(thing), prefix)

    def _add(self, thing: object, name: str | None, part: Part | None, prefix: str = "") -> None:
        if part is None or id(thing) in self._seen:
            return
        self._seen.add(id(thing))
        if isinstance(thing, torch.nn.Module):
            if not (tensors := set(map(id, weights_in(thing))) - self._seen):
                return
            self._seen.update(tensors)
        if name is None:
            kind = "evaluator" if isinstance(thing, Engine) else type(getattr(thing, "module", thing)).__name__
            name = self._numbered(prefix + kind + (f" {score}" if (score := getattr(thing, "score_name", "")) else ""))
        self.parts[f"{name}'" if name in self.parts else name] = part
        if isinstance(thing, SCHEDULERS):  # A scheduler's state includes that of the schedulers inside it.
            inner = list(reachable(thing, stop=lambda each: wrapped_scheduler(each) is not None))
            self._seen.update(id(each) for each in inner if isinstance(each, SCHEDULERS))
            for each in map(wrapped_scheduler, inner):
                self._add(each, None, part_of(each), prefix)
        if isinstance(thing, Engine):
            self._search(thing, f"{name}/")

    def _numbered(self, kind: str) -> str:
        self._numbers[kind] += 1
        return f"{kind} {self._numbers[kind]}"


def _within(roots: Iterable[object]) -> Iterator[object]:
    """All objects that `roots` hold, without looking inside parts and datasets."""
    for root in roots:
        yield from reachable(root, stop=lambda thing: isinstance(thing, Dataset) or part_of(thing) is not None)


def _size(thing: object) -> int:
    return len(list(thing.parameters())) if isinstance(thing, torch.nn.Module) else 0
