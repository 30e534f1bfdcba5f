"""One rank's batches for one pass: the cursor says what to load, and the workers load it."""

import contextlib
import functools
import time
from collections.abc import Generator, Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch

from epochwise.loading.ahead import map_ahead
from epochwise.loading.pool import WorkerPool
from epochwise.loading.processes import ProcessWorkers
from epochwise.order.seeds import derive
from epochwise.order.steps import Batch, fresh
from epochwise.sources.protocol import PassConfig, Result, Task
from epochwise.sources.spec import LoaderSpec
from epochwise.utils.messages import warn
from epochwise.utils.walk import map_leaves


class BatchReader:
    def __init__(self, spec: LoaderSpec, config: PassConfig, pool: WorkerPool) -> None:
        self.spec, self.config = spec, spec.configure(config)
        if spec.workers and not spec.threads:
            self.config = replace(self.config, map_ahead=functools.partial(map_ahead, spec, config))
        self.workers = pool.acquire(spec, self.config)
        self.last_result_at = 0.0
        self._memory = pool.memory
        self._told = [0] * self.workers.count  # how many of the device's keys each worker knows
        self._received = 0
        if spec.options and not config.seeded and not isinstance(self.workers, ProcessWorkers):
            # A `DataLoader` draws a base seed before its sampler draws. The order stays the stock one.
            torch.empty((), dtype=torch.int64, device="cpu").random_(generator=spec.options["generator"])
        self.cursor = spec.source.open(self.config, self.workers.count)

    def batches(self) -> Generator[Batch, None, None]:
        done = self.config.start.repeats
        for batch in self.cursor.batches(self):
            for left in range(self.spec.repeats - done - 1, 0, -1):
                yield replace(batch, data=fresh(batch.data), repeats_left=left, hits=0, misses=0, failures={})
            yield batch
            done = 0

    def results(self, tasks: Iterable[Task]) -> Iterator[Result]:
        for result in self.workers.run(self._with_news(tasks)):
            self._received += 1
            self.last_result_at = time.monotonic()
            for note in result.notes:
                warn(note)
            yield result

    def finish(self, batch: Batch) -> Batch:
        """Run the device's transforms and collate, if the worker has left that to this process."""
        job = self.workers.job
        if batch.loaded and job.collates_late:
            with job.seeder.active() if self.config.seeds_records else contextlib.nullcontext():
                if job.stage is not None:
                    finish = functools.partial(job.stage.finish, seeder=job.seeder, memory=self._memory)
                    batch.data = [job.guarded(index, finish, item) for index, item in enumerate(batch.data)]
                elif self.config.seeds_records:  # `collate_fn` may draw
                    job.seeder.seed(derive(self.config.record_seed, "collate", *batch.places[0]))
                job.collate(batch)
        if job.stage is None and self.spec.options.get("pin_memory") and torch.cuda.is_available():
            batch.data = map_leaves(batch.data, _pinned)
        return batch

    def stall_report(self) -> str:
        worker = self._received % self.workers.count
        if (doing := self.cursor.doing(self.workers.marks(worker))) is None:
            return f"the training process is waiting for the source's next record.\n{self.workers.callers_stack()}"
        who, stack = self.workers.describe(worker)
        return f"{who} is {doing}.\n{stack}"

    def _with_news(self, tasks: Iterable[Task]) -> Iterator[Task]:
        for number, task in enumerate(tasks):
            task.epoch = self.spec.epoch
            if self._memory is not None:
                worker = number % self.workers.count
                task.held, self._told[worker] = self._memory.keys[self._told[worker] :], len(self._memory.keys)
            yield task


def _pinned(leaf: Any) -> Any:
    return leaf.pin_memory() if hasattr(leaf, "pin_memory") and getattr(leaf, "is_cpu", True) else leaf
