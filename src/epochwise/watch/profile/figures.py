"""Turns the spans of a cold and a warm pass into figures, and into the changes that would gain most."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import dropwhile, pairwise, takewhile
from typing import NamedTuple

from epochwise.watch.profile.spans import Span, TimedPass

_WORTH_A_CHANGE = 0.05  # of a step


class Cost(NamedTuple):
    """A row of the table. Transforms with the same name share one."""

    span: Span  # the latest
    cold: float | None  # seconds for each record
    warm: float | None
    is_executed: bool  # whether the plan had work to do for it, beyond the copy that crops and flips are


@dataclass
class Figures:
    """Those of one pass, in seconds for each step."""

    timed: TimedPass
    spans: list[Span]

    def __post_init__(self) -> None:
        steps = self.timed.steps
        self.spans = [each for each in self.spans if self.timed.start <= each.start <= steps[-1].end]
        self.startup = steps[0].start - self.timed.start
        # Two batches are read ahead, so the last steps never wait. A short pass has nothing but its start to show.
        gaps = [(one.end, other.start) for one, other in pairwise(steps)]
        if len(steps) > 3:
            gaps, seconds = gaps[:-1], steps[-2].start - steps[0].start
        else:
            gaps, seconds = [(self.timed.start, steps[0].start), *gaps], steps[-1].end - self.timed.start
        waits = [each for each in self.spans if each.kind == "wait"]
        overlaps = (min(each.end, end) - max(each.start, start) for each in waits for start, end in gaps)
        self.wait = sum(each for each in overlaps if each > 0) / len(gaps)
        self.step = seconds / len(gaps)
        self.load = sum(each.seconds for each in self.spans if each.kind == "load") / len(steps)

    def transforms(self) -> list[Span]:
        """Without those that the step itself runs, such as its postprocessing."""
        own = [each for each in self.spans if each.kind in ("load", "wait")]
        return [
            each
            for each in self.spans
            if each.kind == "transform" and any(x.thread == each.thread and x.start <= each.start <= x.end for x in own)
        ]


def costs_of(cold: Figures, warm: Figures | None, spans: list[Span]) -> list[Cost]:
    """In the order of the pipeline. What ran before the first pass has filled a `CacheDataset`."""
    early = [x for x in spans if x.kind == "transform" and x.identity in cold.timed.transforms]
    early = [each for each in early if each.end < cold.timed.start]
    first, later = cold.transforms(), warm.transforms() if warm else []

    def per_record(name: str, spans: list[Span], records: int) -> float | None:
        own = [each.seconds for each in spans if each.name == name]
        return sum(own) / records if own else None

    costs = []
    for name, span in {each.name: each for each in (*early, *first, *later) if each.identity}.items():
        # A planned transform draws in one place, and may have its work done in another.
        work = [each for each in later or first if each.name == name and not each.identity]
        span = replace(span, where=max(work or [span], key=lambda each: each.seconds).where)
        filled = per_record(name, early, sum(each.name == name for each in early))
        before = per_record(name, first, cold.timed.records) or filled
        costs.append(Cost(span, before, per_record(name, later, warm.timed.records) if warm else None, bool(work)))
    return costs


def advice_for(figures: Figures, costs: list[Cost], cores: int) -> list[tuple[float, str]]:
    """The seconds that each change could take off a step, the largest first. No change gains more than the wait."""
    timed, work = figures.timed, figures.step - figures.wait
    changes = []
    for saved, text in _savings(timed, [each for each in costs if each.warm]):
        less = saved * timed.records / len(timed.steps)
        changes.append((min(figures.wait, less / max(min(timed.workers, cores), 1)), text))
    workers = min(math.ceil(figures.load / work), cores)
    if workers > timed.workers:
        step = max(work, figures.load / workers, 0 if timed.on_gpu else (work + figures.load) / cores)
        changes.append((figures.step - step, f"Raise num_workers from {timed.workers} to {workers}"))
    return sorted((each for each in changes if each[0] > _WORTH_A_CHANGE * figures.step), reverse=True)[:2]


def _savings(timed: TimedPass, running: list[Cost]) -> Iterator[tuple[float, str]]:
    """The seconds for each record that a change to the pipeline would save. `running` is what no cache serves."""

    def total(costs: list[Cost]) -> float:
        return sum(each.warm or 0 for each in costs)

    def is_deterministic(cost: Cost) -> bool:
        return cost.span.nature == "deterministic"

    start, rest = list(takewhile(is_deterministic, running)), list(dropwhile(is_deterministic, running))
    if start and not timed.caches:
        yield total(start), "Pass cache=True"
    cache = "" if timed.caches else ", and pass cache=True"
    gained = 0 if timed.caches else total(start)
    if rest and rest[0].span.nature == "unknown":
        behind = list(takewhile(lambda each: each.span.nature != "random", rest))
        names = " and ".join(each.span.name for each in behind if not is_deterministic(each))
        yield (
            gained + total(behind),
            f"The cached part ends at {names}. If that draws nothing, wrap it in Lambda{cache}",
        )
    elif late := list(filter(is_deterministic, rest)):
        costly = max(late, key=lambda each: each.warm or 0)
        # With little to gain from the move itself, this would only repeat the advice to cache.
        if total([costly]) > _WORTH_A_CHANGE * gained:
            move = f"If the result allows it, move {costly.span.name} before it{cache}"
            yield gained + total([costly]), f"The cached part ends at {rest[0].span.name}. {move}"
    if timed.could_ship:
        last = takewhile(lambda each: each.span.is_planned, reversed(running))
        moved = [each for each in last if each.is_executed]
        yield total(moved), "Pass device=, so that the random transforms run on the GPU"
