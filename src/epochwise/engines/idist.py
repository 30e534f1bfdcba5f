"""Controls `ignite.distributed`, which Ignite's and MONAI's metrics and savers use to find their rank and gather."""

import functools
import sys
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager

import ignite.distributed.utils as utils
import torch
import torch.distributed as dist
from ignite.distributed.comp_models import _SerialModel

from epochwise.ranks.control import ControlGroup
from epochwise.utils.distributed import has_group, in_background


@contextmanager
def alone() -> Iterator[None]:
    """Make `ignite.distributed` act as if there were one process."""
    before = utils._model, utils._need_to_sync
    utils._model = _SerialModel()
    utils._need_to_sync = False
    try:
        yield
    finally:
        utils._model, utils._need_to_sync = before


@contextmanager
def pretending(rank: int, ranks: int) -> Iterator[None]:
    """Make `torch.distributed` answer as one rank of a job without talking to any other, for a dry run."""
    if has_group() or ranks == 1:
        yield
        return
    import torch.testing._internal.distributed.fake_pg  # noqa: F401 (it registers the backend)

    before = utils._model, utils._need_to_sync, sys.excepthook
    # The store is a file, because torch has no in-memory store on Windows.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        dist.init_process_group("fake", store=dist.FileStore(f"{folder}/store", 1), rank=rank, world_size=ranks)
        try:
            yield
        finally:
            dist.destroy_process_group()
            utils._model, utils._need_to_sync, sys.excepthook = before


def introduce() -> None:
    """Initialize `ignite.distributed`. Its first use in a process is a collective, however harmless the call looks."""
    utils.get_rank()


class Introduction:
    """Avoids a hang when only some ranks have begun to initialize `ignite.distributed`.

    A handler that is built on rank 0 alone, such as `EarlyStopHandler`, waits in that collective for the other ranks.
    They cannot see this. So a rank that has waited at the roll call for a while joins the collective from a thread.
    """

    def __init__(self, members: Sequence[int]) -> None:
        self._needed = has_group() and len(members) == dist.get_world_size() and isinstance(utils._model, _SerialModel)
        self._begun: Future[None] | None = None

    def while_waiting(self, seconds: float) -> None:
        if self._needed and self._begun is None and seconds >= 2:
            self._begun = in_background(
                functools.partial(_quietly, torch.cuda.is_initialized() and torch.cuda.current_device())
            )

    def finish(self, control: ControlGroup) -> None:
        """Complete the initialization on all ranks, if any of them has begun it."""
        if not any(control.numbers(self._begun is not None)):
            return
        if self._begun:
            self._begun.result()
        else:
            _quietly(False)


def _quietly(device: int) -> None:
    if device:  # A new thread starts on the first GPU, so select this rank's again.
        torch.cuda.set_device(device)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Local rank information")
        introduce()
