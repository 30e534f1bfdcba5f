"""One rank's batches for one pass: the cursor says what to load, and the workers load it."""

import contextlib
import functools
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import replace

import torch

from epochwise.loading.delivery import deliver
from epochwise.loading.head_start import first_tasks
from epochwise.loading.pinning import pinned
from epochwise.loading.pool import WorkerPool
from epochwise.loading.processes import ProcessWorkers
from epochwise.order.seeds import derive
from epochwise.order.steps import Batch, Place, shallow_copy
from epochwise.sources.load import Loadable
from epochwise.sources.protocol import PassConfig, Source
from epochwise.sources.spec import LoaderSpec
from epochwise.sources.tasks import Arrival, Collated, Fetched, Items, RecordFailed, Result, Task, load_error
from epochwise.utils.messages import brief, warn
from epochwise.utils.pipeline import targets_accelerator


class BatchReader:
    def __init__(self, spec: LoaderSpec, config: PassConfig, pool: WorkerPool) -> None:
        self.spec = spec
        self.config = config
        if spec.workers and not spec.threads:
            order = replace(config.order, map_ahead=functools.partial(_map_ahead, spec, config))
            self.config = replace(config, order=order)
        self.workers = pool.acquire(spec, self.config)
        self.last_result_at = 0.0
        self.is_ahead = False  # If so, the caller calls each batch's `arrive`, when its turn has come.
        self._memory = pool.memory
        self._keys_known = [0] * self.workers.count  # how many keys of entries on the device each worker has been told
        self._received = 0
        if spec.options and not config.split.seeded and not isinstance(self.workers, ProcessWorkers):
            # Draw a base seed as a `DataLoader` would, so that the sampler gives the same order as in a stock loader.
            torch.empty((), dtype=torch.int64, device="cpu").random_(generator=spec.options["generator"])
        self.cursor = spec.source.open(self.config, self.workers.count)

    def batches(self) -> Generator[Batch, None, None]:
        done = self.config.start.repeats
        for arrival in self.cursor.arrivals(self.results):
            batch = self._batch_of(arrival)
            for left in range(self.spec.repeats - done - 1, 0, -1):
                yield replace(batch, data=shallow_copy(batch.data), repeats_left=left, hits=0, misses=0, failures={})
            yield batch
            done = 0

    def results(self, tasks: Iterable[Task]) -> Iterator[Result]:
        if self.spec.following is not None and self._memory is None:
            self.workers.foresee = functools.partial(first_tasks, self.spec, self.spec.following)
        for result in self.workers.run(self._with_news(tasks)):
            self._received += 1
            self.last_result_at = time.monotonic()
            for note in result.notes:
                warn(note)
            yield result

    def stall_report(self, stack_of: Callable[[int], str]) -> str:
        worker = self._received % self.workers.count
        if (doing := self.cursor.doing(self.workers.whereabouts(worker))) is None:
            return f"the training process is waiting for the source's next record.\n{stack_of(self.workers.caller)}"
        who, stack = self.workers.describe(worker, stack_of)
        return f"{who} is {doing}.\n{stack}"

    def _batch_of(self, arrival: Arrival) -> Batch:
        fetched = arrival.fetched
        try:
            collated = self._collated(fetched.content, fetched.places)
        except RecordFailed as failed:
            raise failed.named(arrival.name) from failed.__cause__
        if arrival.when_collated is not None:
            arrival.when_collated()
        # A worker knows why a record failed, and the cursor knows which it is.
        failures = {
            index: f"{arrival.name(index).rstrip(',')}: {why}"
            for index, why in collated.failures.items()
            if fetched.own_items is None or index < fetched.own_items
        }
        records = _own_records(fetched, collated.rows, len(failures))
        rows, places = collated.rows, fetched.places
        if (slots := fetched.slots) is not None:  # Holes count as slots, so that ranks can be put in one order.
            by_slot = dict(zip(slots, places))
            places = [by_slot.get(slot, ()) for slot in range(self.spec.source.batch_size)]
            rows = [slots[row] for row in rows]
            failures = {slots[index]: text for index, text in failures.items()}
        data, arrive = collated.data, Batch.arrive
        if self.spec.device is not None or self.workers.job.may_ship:
            data, arrive = deliver(data, self.spec.device)
        if not self.is_ahead:
            arrive()
        return Batch(
            data=data,
            arrive=arrive,
            loaded=bool(rows),
            records=records,
            rows=rows,
            places=places,
            keys=fetched.keys,
            unclear=collated.unclear,
            taken=fetched.taken,
            fingerprint=fetched.fingerprint,
            origins=fetched.origins,
            failures=failures,
            hits=fetched.hits,
            misses=fetched.misses,
        )

    def _collated(self, content: Items | Collated, places: Sequence[Place]) -> Collated:
        """Run the device's transforms and collate, if the worker has left that to this process."""
        if isinstance(content, Collated):
            return content
        if not len(content.values):
            return Collated()
        job, items = self.workers.job, list(content.values)
        loader = job.loader
        with loader.seeder.active() if job.seeds_records else contextlib.nullcontext():
            if job.stage is not None:
                finish = functools.partial(
                    job.stage.finish, seeder=loader.seeder, memory=self._memory, delivery=job.delivery
                )
                items = [loader.guarded(index, finish, item) for index, item in enumerate(items)]
            elif job.seeds_records:  # Seed the generators, because `collate_fn` may draw from them.
                loader.seeder.seed(derive(self.config.record_seed, "collate", *places[0]))
            collated = job.collator.collate(items)
        return pinned(collated) if job.pins else collated

    def _with_news(self, tasks: Iterable[Task]) -> Iterator[Task]:
        for number, task in enumerate(tasks):
            task.epoch = self.spec.epoch
            if self._memory is not None:
                worker = number % self.workers.count
                task.keys_on_device = self._memory.keys[self._keys_known[worker] :]
                self._keys_known[worker] = len(self._memory.keys)
            yield task


def _own_records(fetched: Fetched, rows: Sequence[int], failures: int) -> int:
    if rows and fetched.records is not None:
        return fetched.records
    present = len(set(rows))
    return present if fetched.own_items is None else min(present, fetched.own_items - failures)


def _map_ahead(
    spec: LoaderSpec, config: PassConfig, load: Loadable, keys: Iterable[object]
) -> Iterator[tuple[object, object]]:
    """Yield each key with `load[key]`, loaded by temporary workers that have the loader's number and options.

    It serves a scan that must load to know its keys, as that of a patch dataset must.
    """
    if targets_accelerator(load):
        yield from ((key, load[key]) for key in keys)
        return
    options = spec.options | {"persistent_workers": False, "prefetch_factor": 1, "pin_memory": False}
    source = Source(load=load, dataset=spec.source.dataset)
    own = replace(spec, source=source, batched=False, collate=None, options=options, device=None)
    pool, sent = WorkerPool(), deque[object]()

    def tasks() -> Iterator[Task]:
        for key in keys:
            sent.append(key)
            yield Task([key], [(0,)])

    try:
        # The load seeds itself, by the seed in each key.
        for result in pool.acquire(own, replace(config, skips=False)).run(tasks()):
            for note in result.notes:
                warn(note)
            if isinstance(result.error, RecordFailed):
                raise load_error(f"the image {brief(sent[0])}", result.error.__cause__ or result.error)
            if result.error is not None:
                raise result.error
            assert isinstance(result.fetched.content, Collated)  # Nothing is left to do on a device.
            yield sent.popleft(), result.fetched.content.data
    finally:
        pool.close()
