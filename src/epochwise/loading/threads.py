"""Worker threads, each with its own copy of the transforms.

Threads share the global generators with the training step, so they cannot seed them. A pass's first batch is therefore
loaded while the caller waits, with those seeded as in a worker process. If it draws from one, so is every batch.
So is the rest of the pass if the step draws, as that would hide the draws of a transform.
"""

import copy
import logging
import queue
import threading
from collections import deque
from collections.abc import Iterator
from itertools import islice
from types import FunctionType
from typing import NamedTuple

import torch
from monai.data import set_track_meta
from monai.transforms import Randomizable, Transform
from torch.utils.data import Dataset

from epochwise.cache.checks import checking
from epochwise.loading.job import WorkerJob
from epochwise.loading.workers import StackOf, Workers, run_here
from epochwise.sources.load import Load, Loadable
from epochwise.sources.seeding import RecordSeeder
from epochwise.sources.tasks import Result, Task, Whereabouts
from epochwise.utils.generators import GENERATOR_TYPES, GlobalState, globals_borrowed
from epochwise.utils.messages import EpochwiseError, warn
from epochwise.utils.walk import reachable

_SHARED_MODULES = ("threading", "_thread", "queue", "_queue", "multiprocessing", "_io")
_DRAWS = (
    "transform or collate_fn draws from a global generator, which all threads share. Let it draw from the self.R of a "
    "monai.transforms.RandomizableTransform, or load with worker processes."
)
_STEP_DRAWS = (
    "the training step draws from a global generator of the CPU, which would hide such draws by a transform. Let the "
    "step use a generator of its own, or load with worker processes."
)


class _Done(NamedTuple):
    result: Result
    suspect: Task | None = None  # It loads the same batch again, if a global generator has moved meanwhile.


class ThreadWorkers(Workers):
    def __init__(self, job: WorkerJob, count: int, prefetch: int, *, takes_turns: bool) -> None:
        super().__init__(job)
        self._jobs = _private_jobs(job, count)
        self.count = len(self._jobs)
        self._takes_turns = takes_turns or sets_tracking(job.load) or _share_a_generator(self._jobs)
        self._ahead = prefetch * self.count
        self._inboxes: list[queue.SimpleQueue[Task | None]] = [queue.SimpleQueue() for _ in self._jobs]
        self._outboxes: list[queue.SimpleQueue[_Done]] = [queue.SimpleQueue() for _ in self._jobs]
        self._threads: list[threading.Thread] = []
        self._aborted = False

    def run(self, tasks: Iterator[Task]) -> Iterator[Result]:
        gpu = torch.cuda.current_device() if self.job.pins or torch.cuda.is_initialized() else None
        for index, boxes in enumerate(zip(self._jobs, self._inboxes, self._outboxes)):
            name = f"epochwise-{index}"
            self._threads.append(threading.Thread(target=_work, args=(*boxes, gpu), name=name, daemon=True))
            self._threads[-1].start()
        numbered = enumerate(tasks)
        for number, task in numbered:
            result, has_drawn = self._run_alone(number % self.count, task)
            if has_drawn and not self._takes_turns:
                self._take_turns(f"a {_DRAWS}")
            yield from [result] if self._takes_turns else self._run_ahead(result, numbered)

    def _run_ahead(self, first: Result, numbered: Iterator[tuple[int, Task]]) -> Iterator[Result]:
        """Run the tasks side by side, until they end or the threads have to take turns."""
        waiting: deque[int] = deque()
        arrived: deque[_Done] = deque()  # the results of the first of `waiting`

        def hand_out() -> None:
            for number, task in islice(numbered, 0 if self._takes_turns else self._ahead - len(waiting)):
                self._inboxes[number % self.count].put(task)
                waiting.append(number % self.count)

        at_first = GlobalState.capture()
        hand_out()
        yield first
        while waiting:
            done = arrived.popleft() if arrived else self._outboxes[waiting[0]].get()
            waiting.popleft()
            if done.suspect is not None:
                # The step or a transform has drawn. The same batch shows which, once no other thread is at work.
                arrived.extend(self._outboxes[worker].get() for worker in islice(waiting, len(arrived), None))
                if self._run_alone(0, done.suspect)[1]:
                    raise EpochwiseError(f"A seed must repeat a job, but under loader threads a {_DRAWS}")
                if not self._takes_turns and at_first.moved():  # If not, a sampler has only borrowed the generators.
                    self._take_turns(_STEP_DRAWS)
            hand_out()
            yield done.result

    def _take_turns(self, reason: str) -> None:
        self._takes_turns = True
        warn(f"Threads load one batch at a time, and none ahead, as {reason}")

    def _run_alone(self, worker: int, task: Task) -> tuple[Result, bool]:
        """The result while no other thread runs, and whether it has drawn from a global generator."""
        loader = self._jobs[worker].loader
        loader.take_globals(True)
        loader.seeder.notes_draws = True
        with globals_borrowed():
            self._inboxes[worker].put(task)
            result = self._outboxes[worker].get().result
        has_drawn = loader.seeder.drew_globally
        loader.take_globals(self._takes_turns or has_drawn)
        return result, has_drawn

    def whereabouts(self, worker: int) -> Whereabouts:
        return self._jobs[worker].whereabouts

    def describe(self, worker: int, stack_of: StackOf) -> tuple[str, str]:
        return f"worker {worker} (a thread)", stack_of(self._threads[worker].ident or 0)

    def abort(self) -> None:
        # A thread cannot be killed, so it is left behind. As a daemon, it does not keep the process alive.
        self._aborted = True
        for outbox in self._outboxes:
            for _ in range(self._ahead):
                outbox.put(_Done(Result(error=EpochwiseError("Loading was aborted."))))

    def close(self) -> None:
        for job, inbox in zip(self._jobs, self._inboxes):
            job.loader.stopping = True
            inbox.put(None)
        while self._threads and not self._aborted:
            self._threads.pop().join()


def _work(
    job: WorkerJob, inbox: "queue.SimpleQueue[Task | None]", outbox: "queue.SimpleQueue[_Done]", gpu: int | None
) -> None:
    if gpu is not None:
        torch.cuda.set_device(gpu)  # A new thread starts on GPU 0, whichever GPU its rank has.
    while (task := inbox.get()) is not None and not job.loader.stopping:
        try:
            before, job.last_fetch = GlobalState.capture(), None
            checking.shares_generators = job.loader.in_thread
            result = run_here(job, task)
            outbox.put(_Done(result, job.last_fetch if before.moved() else None))
        except BaseException as error:  # This catches `sys.exit` in a transform too, which would end only this thread.
            outbox.put(_Done(Result(error=error)))
    job.reader = iter(())


def sets_tracking(load: Loadable) -> bool:
    """Whether a transform has `set_track_meta` at hand, which sets one flag for all threads."""
    return any(thing is set_track_meta for thing in reachable(load, through_classes=True))


def _share_a_generator(jobs: list[WorkerJob]) -> bool:
    """Whether something that draws belongs to a class, a module or a network, so that the threads have no copies."""
    whole = [RecordSeeder(job.load).drawers for job in jobs[:2]]
    return bool(whole[0] - jobs[0].loader.seeder.drawers or (len(jobs) > 1 and whole[0] & whole[1]))


def _private_jobs(job: WorkerJob, count: int) -> list[WorkerJob]:
    jobs = [job.for_thread()]
    # With a device stage, the training process runs transforms too, so even one thread needs a copy.
    if count > 1 or job.stage is not None:
        try:
            copies = [_private_job(job) for _ in range(count)]
            originals = {id(thing) for thing in reachable(job.load) if isinstance(thing, Transform)}
            if count > 1 and any(id(thing) in originals for thing in reachable(copies[0].load)):
                raise TypeError("a function refers to a transform outside of it")
            jobs = copies
        except (TypeError, RuntimeError, copy.Error) as error:
            warn(f"Loading uses one thread. More would each need a copy of the transforms, but {error}.")
    return jobs


def _private_job(job: WorkerJob) -> WorkerJob:
    twin = job.for_thread()
    twin.loader.load, twin.stage = copy.deepcopy((job.load, job.stage), _shared_parts(job.load))
    twin.transforms_are_copies = True
    return twin


def _shared_parts(load: Loadable) -> dict[int, object]:
    """A `deepcopy` memo of all that threads share: records, networks, locks and files."""
    shared: dict[int, object] = {}
    for thing in reachable(load):
        network = isinstance(thing, torch.nn.Module) and not isinstance(thing, Transform)
        if network or isinstance(thing, logging.Logger) or type(thing).__module__.split(".")[0] in _SHARED_MODULES:
            shared[id(thing)] = thing
        elif isinstance(thing, Dataset | Load):
            shared.update({id(value): value for value in vars(thing).values() if not _has_state(value)})
    return shared


def _has_state(value: object) -> bool:
    return any(
        isinstance(thing, (Randomizable, *GENERATOR_TYPES))
        or (callable(thing) and hasattr(thing, "__dict__") and not isinstance(thing, FunctionType | type))
        for thing in reachable(value)
    )
