"""`ignite.distributed`, which Ignite's and MONAI's metrics and savers use to find their rank and to gather."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import ignite.distributed.utils as utils
import torch.distributed as dist
from ignite.distributed.comp_models import _SerialModel

from epochwise.utils.distributed import default_store, has_group


@contextmanager
def alone() -> Iterator[None]:
    """Make it act as if there were one process."""
    before = utils._model, utils._need_to_sync
    utils._model, utils._need_to_sync = _SerialModel(), False
    try:
        yield
    finally:
        utils._model, utils._need_to_sync = before


@contextmanager
def pretending(rank: int, ranks: int) -> Iterator[None]:
    """For a dry run: `torch.distributed` answers as one rank of a job, and talks to nobody."""
    if has_group() or ranks == 1:
        yield
        return
    import torch.testing._internal.distributed.fake_pg  # noqa: F401 (it registers the backend)

    before = utils._model, utils._need_to_sync, sys.excepthook
    dist.init_process_group("fake", store=dist.HashStore(), rank=rank, world_size=ranks)
    try:
        yield
    finally:
        dist.destroy_process_group()
        utils._model, utils._need_to_sync, sys.excepthook = before


def introduce() -> None:
    """Its first use in a process is a collective of all ranks, however harmless the call looks."""
    utils.get_rank()


def join_waiting_rank() -> None:
    """A handler that is built on rank 0 alone, such as `EarlyStopHandler`, waits in that first use for the rest."""
    if isinstance(utils._model, _SerialModel) and hasattr(store := default_store(), "list_keys"):
        next_group = f"{dist.get_pg_count()}/"
        if any(key.startswith(next_group) for key in store.list_keys()):
            introduce()
