"""One rank's batches for one pass: scan, deal, load, collate."""

import contextlib
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch

from epochwise.basics.messages import warn
from epochwise.basics.walk import map_leaves
from epochwise.loading.crew import Crew
from epochwise.loading.job import RecordFailed, Result, Task
from epochwise.loading.plan import Plan
from epochwise.loading.processes import ProcessWorkers
from epochwise.order.deal import Layout
from epochwise.order.seeds import derive
from epochwise.ranks.lockstep import Batch, fresh
from epochwise.sources.kinds import Sharded
from epochwise.sources.recipe import Recipe


def layout_of(recipe: Recipe, plan: Plan) -> Layout:
    if plan.deal and not isinstance(recipe.source, Sharded):
        return Layout(plan.rank, plan.ranks, recipe.batch_size or 1, recipe.drop_last, plan.uneven)
    return Layout(0, 1, recipe.batch_size or 1, recipe.drop_last)


class Reading:
    """The part that all kinds of source share."""

    def __init__(self, data: Any, recipe: Recipe, plan: Plan, crew: Crew) -> None:
        self.recipe, self.plan = recipe, plan
        self.layout = layout_of(recipe, plan)
        self.workers = crew.hire(data, recipe, plan)
        self.dropped = 0  # records of this rank's own
        self.sample: str | None = None
        self.sampler_state: str | None = None
        self.skipped: tuple[int, int] | None = None  # (count, fingerprint) of the records passed over on resume
        self._memory = crew.memory
        self._told = [0] * self.workers.count  # how many of the device's keys each worker knows
        self._received = 0
        self.last_result_at = 0.0
        self._seeds = plan.seeded or recipe.threads  # copies of a transform would all draw the same numbers
        # Ranks with data of their own number their records alike, and must not augment them alike.
        self._record_seed = derive(plan.pass_seed, "records", 0 if plan.deal else plan.rank)
        if recipe.options and not plan.seeded and not isinstance(self.workers, ProcessWorkers):
            # A `DataLoader` draws a base seed before its sampler draws. The order stays the stock one.
            torch.empty((), dtype=torch.int64, device="cpu").random_(generator=recipe.options["generator"])

    def source_facts(self) -> dict[str, Any]:
        """What must be the same on all ranks that share the source, and the same after a resume."""
        return {"kind of source": type(self.recipe.source).__name__.lower(), "shuffle size": self.recipe.source.shuffle}

    def layout_facts(self) -> dict[str, Any]:
        """What must be the same after a resume, if the position is only a count of steps."""
        sizes = {"number of ranks": self.plan.ranks, "batch size": self.layout.batch_size}
        return {"sharing of the source": "one for all ranks"} if self.plan.one_source else sizes

    def batches(self) -> Iterator[Batch]:
        done = self.plan.start.repeats
        for batch in self._batches():
            for left in range(self.recipe.repeats - done - 1, 0, -1):
                yield replace(batch, data=fresh(batch.data), repeats_left=left, hits=0, misses=0)
            yield batch
            done = 0

    def records_left(self) -> int:
        """Count this rank's records that have not come out yet. No batch comes after that."""
        raise NotImplementedError

    def stall_report(self) -> str:
        worker = self._received % self.workers.count
        who, stack = self.workers.describe(worker)
        return f"{who} is {self._doing(worker)}.\n{stack}"

    def _batches(self) -> Iterator[Batch]:
        raise NotImplementedError

    def _doing(self, worker: int) -> str:
        raise NotImplementedError

    def _results(self, tasks: Iterable[Task]) -> Iterator[Result]:
        for result in self.workers.run(self._with_held_keys(tasks)):
            self._received += 1
            self.last_result_at = time.monotonic()
            for note in result.notes:
                warn(note)
            yield result

    def _with_held_keys(self, tasks: Iterable[Task]) -> Iterator[Task]:
        for number, task in enumerate(tasks):
            if self._memory is not None:
                worker = number % self.workers.count
                task.held, self._told[worker] = self._memory.keys[self._told[worker] :], len(self._memory.keys)
            yield task

    def _finish(self, batch: Batch) -> Batch:
        """Run the device's transforms and collate, if the worker has left that to this process."""
        job = self.workers.job
        if batch.loaded and job.stage is not None:
            items = []
            with job.seeder.active() if self._seeds else contextlib.nullcontext():
                for index, item in enumerate(batch.data):
                    try:
                        items.append(job.stage.finish(item, job.seeder, self._memory))
                    except Exception as error:
                        raise RecordFailed(index) from error
                batch.data = job.collate(items)
        elif self.recipe.options.get("pin_memory") and torch.cuda.is_available():
            batch.data = map_leaves(batch.data, _pinned)
        return batch


def _pinned(leaf: Any) -> Any:
    return leaf.pin_memory() if hasattr(leaf, "pin_memory") and getattr(leaf, "is_cpu", True) else leaf
