"""Worker threads, each with its own copy of the transforms."""

import copy
import logging
import queue
import threading
from collections import deque
from collections.abc import Iterator
from itertools import islice
from types import FunctionType

import torch
from monai.transforms import Randomizable, Transform
from torch.utils.data import Dataset

from epochwise.loading.job import WorkerJob
from epochwise.loading.workers import StackOf, Workers, run_here
from epochwise.sources.load import Load, Loadable
from epochwise.sources.tasks import Result, Task, Whereabouts
from epochwise.utils.generators import GENERATOR_TYPES
from epochwise.utils.messages import EpochwiseError, warn
from epochwise.utils.walk import reachable

_SHARED_MODULES = ("threading", "_thread", "queue", "_queue", "multiprocessing", "_io")


class ThreadWorkers(Workers):
    def __init__(self, job: WorkerJob, count: int, prefetch: int) -> None:
        super().__init__(job)
        self._jobs = _private_jobs(job, count)
        self.count = len(self._jobs)
        self._ahead = prefetch * self.count
        self._inboxes: list[queue.SimpleQueue[Task | None]] = [queue.SimpleQueue() for _ in self._jobs]
        self._outboxes: list[queue.SimpleQueue[Result]] = [queue.SimpleQueue() for _ in self._jobs]
        self._threads: list[threading.Thread] = []
        self._aborted = False

    def run(self, tasks: Iterator[Task]) -> Iterator[Result]:
        gpu = torch.cuda.current_device() if self.job.pins or torch.cuda.is_initialized() else None
        for index, boxes in enumerate(zip(self._jobs, self._inboxes, self._outboxes)):
            name = f"epochwise-{index}"
            self._threads.append(threading.Thread(target=_work, args=(*boxes, gpu), name=name, daemon=True))
            self._threads[-1].start()
        waiting: deque[int] = deque()
        numbered = enumerate(tasks)

        def hand_out() -> None:
            for number, task in islice(numbered, self._ahead - len(waiting)):
                self._inboxes[number % self.count].put(task)
                waiting.append(number % self.count)

        hand_out()
        while waiting:
            result = self._outboxes[waiting.popleft()].get()
            hand_out()
            yield result

    def whereabouts(self, worker: int) -> Whereabouts:
        return self._jobs[worker].whereabouts

    def describe(self, worker: int, stack_of: StackOf) -> tuple[str, str]:
        return f"worker {worker} (a thread)", stack_of(self._threads[worker].ident or 0)

    def abort(self) -> None:
        # A thread cannot be killed, so it is left behind. As a daemon, it does not keep the process alive.
        self._aborted = True
        for outbox in self._outboxes:
            outbox.put(Result(error=EpochwiseError("Loading was aborted.")))

    def close(self) -> None:
        for job, inbox in zip(self._jobs, self._inboxes):
            job.loader.stopping = True
            inbox.put(None)
        while self._threads and not self._aborted:
            self._threads.pop().join()


def _work(
    job: WorkerJob, inbox: "queue.SimpleQueue[Task | None]", outbox: "queue.SimpleQueue[Result]", gpu: int | None
) -> None:
    if gpu is not None:
        torch.cuda.set_device(gpu)  # A new thread starts on GPU 0, whichever GPU its rank has.
    while (task := inbox.get()) is not None and not job.loader.stopping:
        try:
            outbox.put(run_here(job, task))
        except BaseException as error:  # This catches `sys.exit` in a transform too, which would end only this thread.
            outbox.put(Result(error=error))
    job.reader = iter(())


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
    twin.collator.transforms_are_copies = True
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
