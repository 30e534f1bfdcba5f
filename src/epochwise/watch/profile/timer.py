"""Inside a profiled run: cuts two passes to the same few records, and times steps, waits, loads and transforms."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, cast

import monai.transforms.transform
import torch
from monai.transforms import RandomizableTrait, Transform

from epochwise.cache.checks import checking
from epochwise.feed.epoch import StepInEpoch
from epochwise.feed.fetcher import PassOpening
from epochwise.feed.passes import TimedBatches
from epochwise.loading.job import WorkerJob
from epochwise.plan.events import PlansExecuted, TransformPlanned
from epochwise.sources.protocol import Order
from epochwise.sources.scanned import Scanned
from epochwise.utils.batches import STACKING_COLLATES
from epochwise.utils.events import on
from epochwise.utils.pipeline import Leaf, is_sequence
from epochwise.utils.walk import leaves_of, reachable
from epochwise.watch.profile.spans import Nature, Span, TimedPass
from epochwise.watch.trial.inside import Call, cut, wrap
from epochwise.watch.trial.notes import halt, note, surely, this_trial

_STEPS_FOR_A_WORKER = 4  # Each worker's first batch is ready early, so fewer steps would hide the wait.


class _Thread(threading.local):
    held: list[Span] | None = None  # During a load, spans are written at its end, so as not to slow it down.
    is_in_transform = False


@dataclass
class _Loader:
    keys: list[object] = field(default_factory=list)
    finished: int = 0
    latest: TimedPass | None = None


_thread = _Thread()
_loaders: dict[str, _Loader] = {}


@contextlib.contextmanager
def _timed(kind: Any, name: str, device: str = "cpu", **more: Any) -> Iterator[list[Span]]:
    """The list holds the span once the block has ended."""
    in_worker = torch.utils.data.get_worker_info() or threading.current_thread() is not threading.main_thread()
    where = "on the device" if device != "cpu" else "in a worker" if in_worker else "in the training process"
    _catch_up(device != "cpu")
    start, spans = time.monotonic(), list[Span]()
    try:
        yield spans
    finally:
        _catch_up(kind == "step" or device != "cpu")
        spans.append(Span(kind, name, start, time.monotonic(), os.getpid(), threading.get_native_id(), where, **more))
        note(*spans) if _thread.held is None else _thread.held.extend(spans)


def _catch_up(is_needed: bool) -> None:
    """A GPU lags behind the host, so its work would count for whatever waits for it next."""
    if is_needed and torch.cuda.is_initialized():
        torch.cuda.synchronize()


@on(PassOpening)
def _open(event: PassOpening) -> None:
    spec, role, source = event.spec, event.run.role, event.spec.source
    loader = _loaders.setdefault(role.name, _Loader())

    def scan(order: Order) -> Iterator[object]:
        """The warm pass has the records of the cold one, as only those are in the cache."""
        if loader.finished:
            yield from loader.keys
            return
        loader.keys = []
        for key in cast(Scanned, source).scan(order):
            loader.keys.append(key)
            yield key

    with surely():
        if isinstance(source, Scanned) and not source.ready_made:
            spec.source = replace(source, scan=scan)
        spec.following = None  # Workers must not load the warm pass early, as its time would count for the cold one.
        steps = max(cast(int, this_trial().orders), _STEPS_FOR_A_WORKER * spec.workers)
        is_aside = not role.trains and any(each.latest and each.latest.trains for each in _loaders.values())
        cut(spec, event.config, source.batch_size * (2 if is_aside else steps))
        own = frozenset(id(each) for each in reachable(source.dataset) if callable(each))
        on_gpu = any(each.is_cuda for network in role.networks for each in network.parameters())
        could_ship = on_gpu and spec.device is None and spec.batched and spec.collate in STACKING_COLLATES
        facts = spec.workers, event.run.options.caches, on_gpu, could_ship, own
        loader.latest = TimedPass(role.name, role.trains, time.monotonic(), (), 0, 0, *facts)


@on(StepInEpoch)
def _time_step(event: StepInEpoch) -> Iterator[None]:
    loader, step = _loaders[event.run.role.name], event.running.step
    with _timed("step", "step" if event.run.role.trains else "evaluation step") as spans:
        yield
    timed = cast(TimedPass, loader.latest)
    records, misses = timed.records + step.records, timed.misses + step.batch.misses
    loader.latest = replace(timed, steps=(*timed.steps, *spans), records=records, misses=misses)
    if step.last:
        note(loader.latest)
        loader.finished += 1
        if loader.finished == 2 and timed.trains:
            halt()


def _time_wait(take: Call, batches: TimedBatches) -> object:
    with _timed("wait", "wait for data"):
        return take(batches)


def _time_load(run: Call, job: WorkerJob, task: object) -> object:
    _thread.held = held = list[Span]()
    try:
        with _timed("load", "load a batch"):
            return run(job, task)
    finally:
        _thread.held = None
        note(*held)


def _nature_of(transform: object) -> Nature:
    if isinstance(transform, RandomizableTrait):
        return "random"
    return "deterministic" if isinstance(transform, Transform) else "unknown"


def _time_transform(apply: Call, transform: object, data: object, *args: object, **kwargs: object) -> object:
    if is_sequence(transform) or type(transform).__module__.startswith("epochwise."):
        return apply(transform, data, *args, **kwargs)
    device = "cuda" if any(getattr(each, "is_cuda", False) for each in leaves_of(data)) else "cpu"
    with _timed_transform(transform, device):
        return apply(transform, data, *args, **kwargs)


@on(TransformPlanned)
def _time_plan(event: TransformPlanned) -> Iterator[None]:
    with _timed_transform(event.transform, is_planned=True):
        yield


@on(PlansExecuted)
def _time_execution(event: PlansExecuted) -> Iterator[None]:
    with _timed_once(" + ".join(event.names), event.device):
        yield


def _timed_transform(transform: object, device: str = "cpu", **facts: Any) -> contextlib.AbstractContextManager[None]:
    facts |= {"nature": _nature_of(transform), "identity": id(transform)}
    return _timed_once(Leaf(transform, False, ()).name, device, **facts)


@contextlib.contextmanager
def _timed_once(name: str, device: str, **facts: Any) -> Iterator[None]:
    """What a transform calls counts as its own time. The cache's checks happen only once in a job."""
    if _thread.is_in_transform or checking.is_on:
        yield
        return
    _thread.is_in_transform = True
    try:
        with _timed("transform", name, device, **facts):
            yield
    finally:
        _thread.is_in_transform = False


wrap(TimedBatches, "__next__", _time_wait)
wrap(WorkerJob, "run", _time_load)
wrap(monai.transforms.transform, "_apply_transform", _time_transform)
