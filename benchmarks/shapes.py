"""Whole warm epochs through an engine, for each shape of pipeline in `zoo.py`, in wall time and in CPU time."""

import functools
import statistics
import tempfile
import time
from collections import defaultdict

import numpy as np
import psutil
import torch
from ignite.engine import Engine
from matplotlib.figure import Figure as Chart
from monai import data as D

from common import KEYS, Figure, interleaved, timed
from epochwise import PipelineHandler, SharedCache
from zoo import SHAPES, write_data

STOCK, TUNED, OURS, FLOOR = "CacheDataset", "hand-tuned MONAI", "epochwise", "floor"
WORKERS = (0, 2)
FLOOR_SECONDS = 0.1


def cpu_seconds():
    """Of this process and all of its workers, in user space and in the kernel."""
    workers = (each.cpu_times() for each in psutil.Process().children(recursive=True))
    return time.process_time() + sum(each.user + each.system for each in workers)


def epoch_of(shape, dataset, workers, *handlers):
    """A function that runs one more epoch. The first has run, so caches are full and workers have started."""
    order = [number % len(dataset) for number in range(shape.epoch)]
    options = {"num_workers": workers, "persistent_workers": workers > 0}
    loader = D.DataLoader(dataset, batch_size=shape.batch, sampler=order, **options)
    engine = Engine(lambda engine, batch: None)
    for handler in handlers:
        handler.attach(engine)
    engine.run(loader)
    return lambda: engine.run(loader)


def floor_of(shape, records):
    """An epoch that only copies the cropped voxels into a batch that exists."""
    keys = [key for key in KEYS if isinstance(records[0][key], torch.Tensor)]
    volumes = [[record[key].as_tensor().contiguous() for key in keys] for record in records]
    rows, draw = shape.batch * shape.samples, np.random.RandomState(0)
    batch = [each.new_zeros(rows, len(each), *shape.size) for each in volumes[0]]

    def epoch():
        for sample in range(shape.epoch * shape.samples):
            record = volumes[sample // shape.samples % len(volumes)]
            starts = [draw.randint(whole - part + 1) for whole, part in zip(record[0].shape[1:], shape.size)]
            window = (slice(None), *(slice(start, start + part) for start, part in zip(starts, shape.size)))
            for stack, volume in zip(batch, record):
                stack[sample % rows].copy_(volume[window])

    return epoch


def per_record(shape, epochs):
    """The mean milliseconds of each contender, by clock. They take turns, so that a drift hits all alike."""
    totals = defaultdict(lambda: np.zeros(3))
    for _ in range(shape.turns):
        for who, epoch in epochs.items():
            cpu, began, records = cpu_seconds(), time.perf_counter(), 0
            while time.perf_counter() - began < (FLOOR_SECONDS if who == FLOOR else shape.turn_seconds):
                epoch()
                records += shape.epoch
            totals[who] += time.perf_counter() - began, cpu_seconds() - cpu, records
    return {
        (clock, who): 1000 * total[column] / total[2]
        for column, clock in enumerate(("wall", "CPU"))
        for who, total in totals.items()
    }


def compare(shape, data):
    stock = D.CacheDataset(data, shape.steps(False), progress=False)
    tuned = D.CacheDataset(data, shape.steps(True), progress=False, copy_cache=False)
    unedited = D.Dataset(data, shape.steps(False))
    with SharedCache() as cache:
        for workers in WORKERS:
            epochs = {
                STOCK: epoch_of(shape, stock, workers),
                TUNED: epoch_of(shape, tuned, workers),
                OURS: epoch_of(shape, unedited, workers, PipelineHandler(cache=cache, warn_after=None)),
                FLOOR: floor_of(shape, stock._cache),
            }
            times = per_record(shape, epochs)
            del epochs  # which ends their workers
            yield workers, times


def first_epoch(shape, data, cached):
    with SharedCache(max_bytes=2**32) as cache:
        engine = Engine(lambda engine, batch: None)
        if cached:
            PipelineHandler(cache=cache).attach(engine)
        return timed(lambda: engine.run(D.DataLoader(D.Dataset(data, shape.steps(False)), batch_size=shape.batch)))


def name_of(shape, workers, clock, who):
    return f"{shape.name}, {workers} workers, {clock} time: {who}"


def gain(ms, shape, workers, clock, who=OURS):
    return ms[name_of(shape, workers, clock, STOCK)] / ms[name_of(shape, workers, clock, who)]


def measure():
    ms = {}
    with tempfile.TemporaryDirectory() as folder:
        data = write_data(folder)
        for shape in SHAPES:
            for workers, times in compare(shape, data[shape.data]):
                ms |= {name_of(shape, workers, *key): each for key, each in times.items()}
        first = functools.partial(first_epoch, SHAPES[0], data[SHAPES[0].data])
        cold = interleaved({cached: functools.partial(first, cached) for cached in (False, True)}, SHAPES[0].turns)
    yield from (Figure(name, each, "ms") for name, each in ms.items())
    for workers in WORKERS:
        for clock in ("CPU", "wall"):
            gains = [gain(ms, shape, workers, clock) for shape in SHAPES if shape.is_in_mean]
            for name, summary in (("geometric mean", statistics.geometric_mean), ("least", min), ("most", max)):
                yield Figure(f"Six 3D shapes, {workers} workers, gain in {clock} time: {name}", summary(gains), "x")
    yield Figure(f"{SHAPES[0].name}: first epoch against no cache", cold[True] / cold[False], "x")


def tables(figures):
    """As docs/benchmarks.md has them."""
    ms = {each.name: each.value for each in figures}
    lines = []
    for clock in ("CPU", "wall"):
        lines += [f"| ms of {clock} time per record | Workers | `{STOCK}` | Hand-tuned | {OURS} | Floor | Gain |"]
        lines += ["|---" * 7 + "|"]
        for shape in SHAPES:
            for workers in WORKERS:
                times = [ms[name_of(shape, workers, clock, who)] for who in (STOCK, TUNED, OURS, FLOOR)]
                cells = [f"{each:.{0 if each >= 100 else 1 if each >= 2 else 2}f}" for each in times]
                row = [shape.name if workers == 0 else "", str(workers), *cells]
                lines += [f"| {' | '.join(row)} | {gain(ms, shape, workers, clock):.1f} x |"]
        lines += [""]
    summaries = [each.row() for each in figures if each.unit != "ms"]
    return "\n".join([*lines, "| Measure | Result |", "|---|---|", *summaries])


def plot(figures, path):
    ms = {each.name: each.value for each in figures}
    chart = Chart(figsize=(8, 4), layout="constrained")
    axes, places = chart.subplots(), np.arange(len(SHAPES))
    for who, shift, color in ((OURS, -0.2, "#1b7f79"), (TUNED, 0.2, "#a8adb3")):
        gains = [gain(ms, shape, WORKERS[-1], "CPU", who) for shape in SHAPES]
        axes.bar_label(axes.barh(places + shift, gains, 0.4, color=color, label=who), fmt="%.1f", padding=3)
    axes.axvline(1, color="black", linewidth=0.8, linestyle=":", label=STOCK)
    axes.set_yticks(places, [shape.name for shape in SHAPES])
    axes.set_xlabel(f"Times less CPU per warm record than {STOCK}, with {WORKERS[-1]} workers")
    axes.invert_yaxis()
    axes.margins(x=0.08)
    axes.legend(frameon=False, loc="lower right")
    axes.spines[["top", "right"]].set_visible(False)
    chart.savefig(path, dpi=110)
