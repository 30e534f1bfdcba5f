"""The base class of all kinds of workers. By itself it loads in the calling thread, as with `num_workers=0`."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from threading import get_ident

from epochwise.loading.head_start import Foresee
from epochwise.loading.job import WorkerJob
from epochwise.loading.pinning import with_pinned_batch
from epochwise.sources.tasks import Result, Task, Whereabouts

StackOf = Callable[[int], str]  # from a thread's id to the text of its stack


class Workers:
    """Runs tasks in the calling thread. Subclasses give task number n to worker `n % count`."""

    count = 1
    lasting = False  # whether the workers can serve the next pass too

    def __init__(self, job: WorkerJob) -> None:
        self.job = job
        self.caller = get_ident()
        self.foresee: Foresee | None = None  # for the next call of `run`

    def run(self, tasks: Iterator[Task]) -> Iterator[Result]:
        """The results, in the order of the tasks."""
        return (run_here(self.job, task) for task in tasks)

    def whereabouts(self, worker: int) -> Whereabouts:
        return self.job.whereabouts

    def describe(self, worker: int, stack_of: StackOf) -> tuple[str, str]:
        """For a stall report: who this worker is, and its stack."""
        return f"the training process itself (pid {os.getpid()}{process_state(os.getpid())})", stack_of(self.caller)

    def abort(self) -> None:
        """Called from another thread when loading has stalled: do not wait for the workers again."""

    def close(self) -> None:
        """End the workers."""
        self.end_pass()

    def end_pass(self) -> None:
        """Let go of all that was loaded ahead."""
        self.job.reader = iter(())


def run_here(job: WorkerJob, task: Task) -> Result:
    """Run a task in a thread of the training process, and pin its batch, which a worker process could not do."""
    result = job.run(task)
    return with_pinned_batch(result) if job.pins else result


def process_state(pid: int) -> str:
    """The process's state on Linux, which tells a wait for a disk (state D, rising faults) from a deadlock (S)."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return ""
    meaning = {"R": "running", "S": "sleeping", "D": "waiting for a disk", "T": "stopped"}.get(fields[0], "other")
    return f", state {fields[0]}: {meaning}, {fields[9]} major page faults"
