"""Worker processes. torch's `DataLoader` runs them, with all the options of the user's loader."""

import contextlib
import ctypes
import faulthandler
import itertools
import multiprocessing
import os
import signal
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from gc import freeze
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, cast

import torch
from monai.data import Dataset as MonaiDataset
from torch.utils.data import DataLoader, Dataset, get_worker_info

from epochwise.formats.codec import Unstorable, decode, encode
from epochwise.loading.head_start import Foresee, run_early, still_holds
from epochwise.loading.job import WorkerJob
from epochwise.loading.lifeline import Lifeline
from epochwise.loading.parcels import Parcel
from epochwise.loading.shared_buffers import Receipt, ReceivedBuffers, WorkerBuffers
from epochwise.loading.workers import StackOf, Workers, process_state
from epochwise.sources.load import Loadable
from epochwise.sources.rewire import rewire
from epochwise.sources.tasks import Result, Task, Whereabouts
from epochwise.utils.messages import EpochwiseError

_STACK_SIGNAL = getattr(signal, "SIGUSR2", None)  # Windows has none
_GRACE_SECONDS = 1.0
_MOMENT_SECONDS = 0.01


class ProcessWorkers(Workers):
    def __init__(self, job: WorkerJob, count: int, options: dict[str, Any]) -> None:
        super().__init__(job)
        self.count = count
        self.lasting = options["persistent_workers"]
        context = options["multiprocessing_context"] or multiprocessing.get_context()
        self._whereabouts = context.RawArray(Whereabouts, count)
        self._stacks: Connection
        self._stacks, stack_writer = context.Pipe(duplex=False)
        self._lifeline = Lifeline(context)
        self._buffers = ReceivedBuffers()
        remote = _Remote(
            job,
            self._whereabouts,
            stack_writer,
            options["worker_init_fn"],
            self._lifeline,
            self._buffers.workers_end,
            self._buffers.number,
            is_pickled=context.get_start_method() != "fork",
        )
        self._tasks = _Tasks(self._buffers, count * (options["prefetch_factor"] or 2))
        own: dict[str, Any] = {
            "worker_init_fn": _start_worker,
            "collate_fn": _as_it_is,
            "batch_size": None,
            "sampler": self._tasks,
            "pin_memory": job.pins,
        }
        self._loader: DataLoader[Parcel] = DataLoader(remote, num_workers=count, **options | own)
        self._iterator: Any = None
        self._was_wrong = False  # A loop that has spoilt one head start is likely to spoil each, which only costs time.

    def run(self, tasks: Iterator[Task]) -> Iterator[Result]:
        foresee, self.foresee = self.foresee if self.lasting and not self._was_wrong else None, None
        self._tasks.error = None
        ready: deque[Result] = deque()
        if self._tasks.is_ahead:
            tasks, again = itertools.tee(tasks)
            if count := self._tasks.go_on(tasks, foresee):
                ready.extend([self._receive() for _ in range(self._tasks.depth)][:count])
            if not (ready and all(map(still_holds, ready))):
                tasks, ready, foresee, self._was_wrong = again, deque(), None, True
            del again  # It would keep every task of the pass.
        if not ready:
            self._tasks.begin(tasks, foresee)
            with self._lifeline.starting():
                self._iterator = iter(self._loader)
        while ready or self._tasks.owed:
            yield ready.popleft() if ready else self._receive()
        if self._tasks.error is not None:
            raise self._tasks.error

    def _receive(self) -> Result:
        parcel = next(self._iterator)
        self._tasks.owed -= 1
        self._lifeline.pass_on_ctrl_c()
        # With pinning, torch's pinning thread has opened the parcel already.
        result = parcel.open() if isinstance(parcel, Parcel) else parcel
        self._buffers.settle()
        return result

    def whereabouts(self, worker: int) -> Whereabouts:
        return self._whereabouts[(worker + self._tasks.first) % self.count]

    def describe(self, worker: int, stack_of: StackOf) -> tuple[str, str]:
        pid, worker = self.whereabouts(worker).pid, (worker + self._tasks.first) % self.count
        if not pid:
            return f"worker {worker}, which has not finished starting", ""
        return f"worker {worker} (pid {pid}{process_state(pid)})", self._stack(pid)

    def abort(self) -> None:
        self.lasting = False
        for process in _disown(self._iterator):
            process.kill()

    def close(self) -> None:
        if self._iterator is not None:
            _shut_down(self._iterator)
        self._forget_tasks()
        self._iterator = None
        self._buffers.close()

    def end_pass(self) -> None:
        if not self._tasks.is_ahead:
            self._forget_tasks()

    def _forget_tasks(self) -> None:
        self._tasks.begin(iter(()), None)
        if self._iterator is not None:
            _forget_pass(self._iterator)

    def _stack(self, pid: int) -> str:
        """The worker's stack. faulthandler writes it from a signal handler in C, so it works whoever holds the GIL."""
        if _STACK_SIGNAL is None:
            return ""
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, _STACK_SIGNAL)
        text, patience = b"", 1.0
        while self._stacks.poll(patience) and (more := os.read(self._stacks.fileno(), 2**16)):
            text, patience = text + more, 0.1
        return text.decode(errors="replace") or "It did not answer a signal: it is stopped, or waits for a disk.\n"


class _Tasks:
    """The sampler of the inner loader. It has the tasks of one pass, and then the first ones of the next."""

    def __init__(self, buffers: ReceivedBuffers, depth: int) -> None:
        self.depth = depth  # how many tasks the loader keeps under way
        self.error: BaseException | None = None
        self.owed = 0  # how many results of this pass have yet to arrive
        self.first = 0  # how many tasks the workers have had before those of this pass, since they last began afresh
        self._buffers = buffers
        self.begin(iter(()), None)

    @property
    def is_ahead(self) -> bool:
        """Whether the pass is over, and all tasks that are under way are of the next."""
        return not self.owed and len(self._early) == self.depth

    def begin(self, tasks: Iterator[Task], foresee: Foresee | None) -> None:
        self._current, self._foresee = tasks, foresee
        self._foreseen: list[Task] = []
        self._early: list[bytes] = []
        self._count = 0  # how many of those are tasks of the next pass
        self.owed = self.first = self._sent = 0

    def go_on(self, tasks: Iterator[Task], foresee: Foresee | None) -> int:
        """Take the next pass without a new start, if it begins with the tasks that are under way. How many, or 0."""
        count, sent = self._count, self._sent
        if list(map(_packed, itertools.islice(tasks, count))) != self._early[:count]:
            return 0
        self.begin(tasks, foresee)
        self.owed, self.first, self._sent = self.depth, sent - self.depth, sent
        return count

    def __iter__(self) -> "_Tasks":
        self._buffers.abandon_unread()
        return self

    def __next__(self) -> tuple[bytes, Receipt, bool]:
        own = next(self._current, None)
        if own is None and self._foresee is not None:
            foreseen, self._foresee = self._foresee(self.depth), None
            # The loader asks for one task for each result, so after a short pass, empty tasks keep the places.
            self._count = len(foreseen)
            self._foreseen = foreseen and foreseen + [Task(keys=[])] * (self.depth - self._count)
        if own is None and not self._foreseen:
            raise StopIteration
        try:
            packed = _packed(own or self._foreseen.pop(0))
        except Unstorable as reason:
            self.error = EpochwiseError(
                f"A record must be picklable to reach a worker, but {reason}. Let the source yield names or "
                "indices, and open them in the transform."
            )
            self._current, self._foresee = iter(()), None
            raise StopIteration from None
        self._sent += 1
        self.owed += own is not None
        self._early += [packed] if own is None else []
        return packed, self._buffers.receipt(), own is None


def _packed(task: Task) -> bytes:
    """It is pickled here, because the loader's queue would only print a pickling error, and then wait for ever."""
    return b"".join(encode(task, None))


@dataclass(eq=False)
class _Remote(Dataset):
    """The job, as the dataset of the inner loader."""

    job: WorkerJob
    whereabouts: "ctypes.Array[Whereabouts]"
    stacks: Connection
    users_init: Callable[[int], None] | None
    lifeline: Lifeline
    buffer_channel: socket.socket | None
    receiver: int
    is_pickled: bool
    shared: WorkerBuffers | None = None

    def __getitem__(self, packed: tuple[bytes, Receipt, bool]) -> "Parcel":
        task, receipt, is_early = decode(packed[0], None), *packed[1:]
        if self.shared is not None:
            self.shared.take_back(receipt)
        result = run_early(self.job, task) if is_early else self.job.run(task)
        try:
            return Parcel.of(result, self.shared, self.receiver)
        except EpochwiseError as error:
            return Parcel.of(Result(error=error), None, self.receiver)


def _start_worker(worker: int) -> None:
    info = get_worker_info()
    assert info is not None and isinstance(info.dataset, _Remote)
    remote = info.dataset
    remote.lifeline.hold()
    freeze()  # A full collection would visit all of torch and MONAI, and so stall the worker and copy those pages.
    if remote.buffer_channel is not None:
        remote.job.collator.buffers = remote.shared = WorkerBuffers(remote.buffer_channel, worker, info.num_workers)
    if _STACK_SIGNAL is not None:
        faulthandler.register(_STACK_SIGNAL, remote.stacks.fileno(), all_threads=True)
    remote.job.loader.whereabouts = remote.whereabouts[worker]
    remote.job.whereabouts.pid = os.getpid()
    remote.job.transforms_are_copies = remote.is_pickled
    _show_dataset(remote.job.dataset)
    if remote.users_init is not None:
        before = _attributes_read(remote.job.dataset)
        remote.users_init(worker)
        if list(map(id, before)) != list(map(id, _attributes_read(remote.job.dataset))):
            # The load was made of the attributes that have gone.
            remote.job.loader.load = cast(Loadable, remote.job.dataset)


def _attributes_read(dataset: object) -> list[object]:
    """The data and the transform of each dataset that may have been taken apart."""
    found: list[object] = []

    def note(each: object) -> object:
        if isinstance(each, MonaiDataset):
            found.extend(vars(each).get(name) for name in ("data", "transform"))
        return each

    rewire(dataset, note)
    return found


def _show_dataset(dataset: object) -> None:
    """`get_worker_info().dataset` must be the user's dataset: that is how a `worker_init_fn` reaches it."""
    object.__setattr__(get_worker_info(), "dataset", dataset)


def _disown(iterator: Any) -> list[BaseProcess]:
    """Stop torch from watching the iterator's workers, and return them. torch would raise when they are killed."""
    if iterator is None:
        return []
    if iterator._worker_pids_set:
        iterator._worker_pids_set = False
        torch.utils.data._utils.signal_handling._remove_worker_pids(id(iterator))
    return list(iterator._workers)


def _forget_pass(iterator: Any) -> None:
    iterator._task_info.clear()
    iterator._sampler_iter = iter(())


def _shut_down(iterator: Any) -> None:
    """End the workers within one grace period. torch would give each five seconds, and not kill one that is stuck."""
    processes, deadline = _disown(iterator), time.monotonic() + _GRACE_SECONDS
    if not iterator._shutdown:
        with contextlib.suppress(ValueError):  # at exit, the queues may be closed
            _end_pinning(iterator)
            if all(process.is_alive() for process in processes):
                _set_unless_locked(iterator._workers_done_event)
                for inbox in iterator._index_queues:
                    inbox.put(None)
                for process in processes:
                    process.join(max(deadline - time.monotonic(), 0))
        for process in processes:
            process.kill()
        iterator._workers_done_event = threading.Event()
    iterator._shutdown_workers()


def _end_pinning(iterator: Any) -> None:
    """End torch's pinning thread before the workers, as it would wait for ever for a result that one left half sent."""
    thread = vars(iterator).pop("_pin_memory_thread", None)  # Without this attribute, torch does not wait for it.
    if thread is None:
        return
    iterator._pin_memory_thread_done_event.set()
    if thread is threading.current_thread():  # The garbage collector may close a loader in any thread.
        return
    results = iterator._worker_result_queue
    results.cancel_join_thread()
    thread.join(_MOMENT_SECONDS)
    if thread.is_alive():
        results.put((None, None))  # This wakes a thread that is waiting for a result.
        thread.join(_GRACE_SECONDS)


def _set_unless_locked(event: Any) -> None:
    """Set the event unless its lock is stuck. A worker that was killed may hold that lock, and `set` would hang."""
    if event._cond.acquire(timeout=_GRACE_SECONDS):
        event._flag.release()
        event._cond.release()


def _as_it_is(parcel: "Parcel") -> "Parcel":
    return parcel
