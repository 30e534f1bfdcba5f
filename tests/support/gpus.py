"""Runs a job on GPUs: on real ones if there are any, and else on the stand-in for CUDA."""

import contextlib
import os
import sys
import warnings
from collections import Counter

import pytest
import torch

from support.ranks import join_group, run_ranks

IS_REAL = "support.standin" not in sys.modules and torch.cuda.is_available()
NCCL = "nccl" if IS_REAL else "standin_nccl"
_GPUS = torch.cuda.device_count() if IS_REAL else 2

needs_a_real_gpu = pytest.mark.skipif(not IS_REAL, reason="the stand-in has no streams, and never lags behind")
needs_two_gpus = pytest.mark.skipif(_GPUS < 2, reason="needs a second GPU")


def run_on_gpus(count, function, *args, backend=NCCL, first_gpu=0, **kwargs):
    """As `run_ranks`, but each rank has a GPU."""
    return run_ranks(count, _main, backend, first_gpu, function, *args, group=False, seconds=120, **kwargs)


def _main(backend, first_gpu, function, *args, **kwargs):
    assert torch.cuda.is_available(), "the stand-in could not be loaded: importing support.standin shows why"
    torch.cuda.set_device((first_gpu + int(os.environ["RANK"])) % _GPUS)
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    if int(os.environ["WORLD_SIZE"]) > _GPUS:
        # NCCL refuses two ranks on one GPU, unless it takes them to be on different hosts.
        os.environ["NCCL_HOSTID"] = f"rank {os.environ['RANK']}"
    join_group(backend)
    torch.manual_seed(0)
    return function(*args, **kwargs)


def host_waits():
    """Gives a counter of how often the host waits for the device inside the block, by the line that caused it."""
    if IS_REAL:
        return _waits_that_torch_reports()
    from support.standin import waits

    return waits.host_waits()


@contextlib.contextmanager
def _waits_that_torch_reports():
    waits = Counter()

    def note(message, category, filename, lineno, *_):
        if "called a synchronizing" in str(message):
            waits[f"{os.path.basename(filename)}:{lineno}"] += 1

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = note
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode("default")


def own_gpu():
    return torch.device("cuda", torch.cuda.current_device())
