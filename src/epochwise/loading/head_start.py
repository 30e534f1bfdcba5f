"""Lets persistent workers load the first batches of the next pass while this one ends.

The tasks are only foreseen. Their results count if the next pass begins with those very tasks, on the same workers, and
no file that they have read has changed. Otherwise they are thrown away. Nothing is loaded early by a pipeline that
could read anything else.
"""

from collections.abc import Callable
from itertools import chain

from epochwise.cache.keys.describe import Undescribable
from epochwise.cache.keys.files import named_files, stamp
from epochwise.cache.keys.opened import noting_reads
from epochwise.cache.keys.reach import reads_only_seen_files
from epochwise.loading.job import WorkerJob
from epochwise.sources.indexed import records_in
from epochwise.sources.protocol import PassConfig
from epochwise.sources.spec import LoaderSpec
from epochwise.sources.tasks import Collated, Result, Task
from epochwise.utils.walk import leaves_of, parts_in, reachable

Foresee = Callable[[int], list[Task]]  # It gives that many of the next pass's first tasks, or fewer if it cannot.


def first_tasks(spec: LoaderSpec, config: PassConfig, count: int) -> list[Task]:
    tasks = spec.source.first_tasks(config, count) if spec.epoch is None else []
    find = records_in(spec.source.dataset).find
    if not tasks or find is None:
        return []
    records = [find(key) for task in tasks for key in task.keys or ()]
    things = reachable((spec.source.load, spec.collate, spec.options["worker_init_fn"]), through_classes=True)
    held = chain.from_iterable(parts_in(each, through_classes=False)[0] for each in things)
    return tasks if reads_only_seen_files(chain(leaves_of(records), held)) else []


def run_early(job: WorkerJob, task: Task) -> Result:
    """In a worker: the result, with a stamp of each file that its records name or that was opened for it."""
    find = records_in(job.dataset).find
    assert find is not None
    try:
        stamps = {path: stamp(path) for key in task.keys or () for path in named_files(find(key))}
    except Undescribable as too_many_files:
        return Result(error=too_many_files)
    with noting_reads(stamps):
        result = job.run(task)
    result.stamps = stamps
    return result


def still_holds(result: Result) -> bool:
    content = result.fetched.content
    has_failed = result.error is not None or (isinstance(content, Collated) and bool(content.failures))
    return not has_failed and all(stamp(path) == before for path, before in result.stamps.items())
