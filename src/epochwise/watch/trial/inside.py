"""The guard inside each process of a trial: it moves epochwise's files to the scratch folder, and cuts passes short."""

import functools
import importlib
import inspect
import os
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch.distributed as dist

from epochwise.cache.store.handle import Handle
from epochwise.loading.reader import BatchReader
from epochwise.order.seeds import derive
from epochwise.order.steps import Batch
from epochwise.saving.folder import Folder
from epochwise.sources.protocol import PassConfig
from epochwise.sources.scanned import Scanned
from epochwise.sources.spec import LoaderSpec
from epochwise.utils.distributed import has_group
from epochwise.watch.trial.notes import give_up, note, this_trial

Call = Callable[..., Any]

USES_CHECKPOINTS = "uses checkpoints"
STARTS_RANKS = "starts its own ranks"

_most_batches: "weakref.WeakValueDictionary[tuple[int, int], LoaderSpec]" = weakref.WeakValueDictionary()


def wrap(owner: object, name: str, around: Call) -> None:
    """Have `around(original, ...)` called in place of a function or a method, in this process."""
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: around(original, *args, **kwargs)))


def join_trial() -> None:
    wrap(Folder, "__init__", _checkpoints_in_scratch)
    wrap(Handle, "__init__", _cache_in_scratch)
    wrap(BatchReader, "batches", _few_batches)
    wrap(dist, "init_process_group", _on_the_trials_ranks)
    importlib.import_module(this_trial().observer)


def cut(spec: LoaderSpec, config: PassConfig, keys: int) -> None:
    """End the pass after so many keys. If the workers find the keys, it ends after the step that would reach them."""
    if isinstance(source := spec.source, Scanned):
        spec.source = replace(source, scan=lambda order: islice(source.scan(order), keys))
    else:
        steps = -(-keys // (source.batch_size * config.split.share[1]))
        _most_batches[id(spec), max(steps - config.start.steps, 0) * spec.repeats] = spec


def require_group() -> None:
    if (ranks := this_trial().ranks) > 1 and not has_group():
        give_up(
            f"With WORLD_SIZE={ranks}, the script has no process group. Call torch.distributed.init_process_group "
            "first. If it is meant for one process only, pass --ranks 1."
        )


def _few_batches(batches: Call, reader: BatchReader) -> Iterator[Batch]:
    most = next((most for (_, most), spec in _most_batches.items() if spec is reader.spec), None)
    yield from islice(batches(reader), most)


def _in_scratch(path: str | Path) -> Path:
    return this_trial().home / f"{derive(str(path)):x}"


def _checkpoints_in_scratch(init: Call, folder: Folder, path: Path) -> None:
    require_group()
    note(USES_CHECKPOINTS)
    init(folder, _in_scratch(path))


def _cache_in_scratch(init: Call, handle: Handle, max_bytes: int | None, directory: str | None, *rest: object) -> None:
    init(handle, max_bytes, directory and str(_in_scratch(directory)), *rest)


def _on_the_trials_ranks(init: Call, *args: object, **kwargs: object) -> None:
    """A script that starts its own processes has only as many of them join the group as the trial is to have."""
    call, wanted = inspect.signature(init).bind(*args, **kwargs), this_trial().ranks
    if os.getpid() != os.getpgid(0):  # The command makes each process that it starts the leader of a group.
        note(STARTS_RANKS)
        rank, size = (call.arguments.get(name, os.environ[name.upper()]) for name in ("rank", "world_size"))
        if int(size) < wanted:
            give_up(f"The script starts its own processes, {size} of them, and not {wanted}. Pass --ranks {size}.")
        if int(rank) >= wanted:
            os._exit(0)
        call.arguments.update(rank=int(rank), world_size=wanted)
        os.environ["WORLD_SIZE"] = str(wanted)
    init(*call.args, **call.kwargs)
