"""Worker processes. torch's `DataLoader` runs them, with all the options of the user's loader."""

import contextlib
import ctypes
import faulthandler
import multiprocessing
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from epochwise.formats.codec import Unstorable, decode, encode
from epochwise.loading.job import WorkerJob
from epochwise.loading.lifeline import Lifeline
from epochwise.loading.parcels import Parcel
from epochwise.loading.shared_buffers import Receipt, ReceivedBuffers, WorkerBuffers
from epochwise.loading.workers import StackOf, Workers, process_state
from epochwise.sources.tasks import Result, Task, Whereabouts
from epochwise.utils.messages import EpochwiseError

_STACK_SIGNAL = getattr(signal, "SIGUSR2", None)  # Windows has none
_GRACE_SECONDS = 1.0
_MOMENT_SECONDS = 0.01
_SLOTS = 3  # per worker: its pid, then the job's whereabouts


class ProcessWorkers(Workers):
    def __init__(self, job: WorkerJob, count: int, options: dict[str, Any]) -> None:
        super().__init__(job)
        self.count = count
        self.lasting = options["persistent_workers"]
        context = options["multiprocessing_context"] or multiprocessing.get_context()
        self._slots = context.RawArray("q", _SLOTS * count)
        self._stacks: Connection
        self._stacks, stack_writer = context.Pipe(duplex=False)
        remote = _Remote(job, self._slots, stack_writer, options["worker_init_fn"])
        self._lifeline = remote.lifeline = Lifeline(context)
        self._buffers = ReceivedBuffers()
        remote.buffer_channel = self._buffers.workers_end
        remote.receiver = self._buffers.number
        remote.copied = context.get_start_method() != "fork"
        self._tasks = _Tasks(self._buffers)
        own: dict[str, Any] = {
            "worker_init_fn": _start_worker,
            "collate_fn": _as_it_is,
            "batch_size": None,
            "sampler": self._tasks,
            "pin_memory": job.pins,
        }
        self._loader: DataLoader[Parcel] = DataLoader(remote, num_workers=count, **options | own)
        self._iterator: Any = None

    def run(self, tasks: Iterator[Task]) -> Iterator[Result]:
        self._tasks.error = None
        self._tasks.current = tasks
        with self._lifeline.starting():
            self._iterator = iter(self._loader)
        for parcel in self._iterator:
            self._lifeline.pass_on_ctrl_c()
            # With pinning, torch's pinning thread has opened the parcel already.
            result = parcel.open() if isinstance(parcel, Parcel) else parcel
            self._buffers.settle()
            yield result
        if self._tasks.error is not None:
            raise self._tasks.error

    def whereabouts(self, worker: int) -> Whereabouts:
        return Whereabouts(self._slots[worker * _SLOTS + 1 : (worker + 1) * _SLOTS])

    def describe(self, worker: int, stack_of: StackOf) -> tuple[str, str]:
        pid = self._slots[worker * _SLOTS]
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
        self.end_pass()
        self._iterator = None
        self._buffers.close()

    def end_pass(self) -> None:
        self._tasks.current = iter(())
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
    """The sampler of the inner loader. Each pass gives it new tasks, which persistent workers get too."""

    def __init__(self, buffers: ReceivedBuffers) -> None:
        self.current: Iterator[Task] = iter(())
        self.error: BaseException | None = None
        self._buffers = buffers

    def __iter__(self) -> Iterator[tuple[bytes, Receipt]]:
        self._buffers.abandon_unread()
        for task in self.current:
            try:
                # The task is pickled here, because the loader's queue would only print a pickling error, and then wait
                # for ever.
                yield b"".join(encode(task, None)), self._buffers.receipt()
            except Unstorable as reason:
                self.error = EpochwiseError(
                    f"A record must be picklable to reach a worker, but {reason}. Let the source yield names or "
                    "indices, and open them in the transform."
                )
                return


class _Remote(Dataset):
    """The job, as the dataset of the inner loader."""

    def __init__(
        self,
        job: WorkerJob,
        slots: "ctypes.Array[ctypes.c_longlong]",
        stacks: Connection,
        users_init: Callable[[int], None] | None,
    ) -> None:
        self.job = job
        self.slots = slots
        self.stacks = stacks
        self.users_init = users_init
        self.copied = False
        self.lifeline: Lifeline
        self.buffer_channel: socket.socket | None = None
        self.receiver = 0
        self.shared: WorkerBuffers | None = None

    def __getitem__(self, packed: tuple[bytes, Receipt]) -> Parcel:
        task, receipt = packed
        if self.shared is not None:
            self.shared.take_back(receipt)
        result = self.job.run(decode(task, None))
        try:
            return Parcel.of(result, self.shared, self.receiver)
        except Unstorable as reason:
            error = EpochwiseError(f"A batch must be picklable to leave its worker, but {reason}.")
        except EpochwiseError as no_room:
            error = no_room
        return Parcel.of(Result(error=error), None, self.receiver)


def _start_worker(worker: int) -> None:
    info = get_worker_info()
    assert info is not None and isinstance(info.dataset, _Remote)
    remote = info.dataset
    remote.lifeline.hold()
    if remote.buffer_channel is not None:
        remote.job.collator.buffers = remote.shared = WorkerBuffers(remote.buffer_channel, worker, info.num_workers)
    if _STACK_SIGNAL is not None:
        faulthandler.register(_STACK_SIGNAL, remote.stacks.fileno(), all_threads=True)
    slots = memoryview(remote.slots).cast("B").cast("q")[worker * _SLOTS : (worker + 1) * _SLOTS]
    slots[0] = os.getpid()
    remote.job.loader.whereabouts = Whereabouts(slots[1:])
    remote.job.collator.transforms_are_copies = remote.copied
    _show_dataset(remote.job.dataset)
    if remote.users_init is not None:
        remote.users_init(worker)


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


def _as_it_is(parcel: Parcel) -> Parcel:
    return parcel
