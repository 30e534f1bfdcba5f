"""Real gloo ranks on loopback, forked from a process that has imported the slow libraries already."""

import multiprocessing
import os
import pickle
import socket
import tempfile
import time
import traceback
import warnings
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["epochwise", "torch._dynamo", "monai.bundle", "pytest", "sklearn.metrics", "psutil"])


@dataclass
class Failure:
    """What a rank raised."""

    kind: str
    message: str
    causes: list
    traceback: str


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def join_group():
    dist.init_process_group("gloo", timeout=timedelta(seconds=600))


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def world():
    return dist.get_world_size() if dist.is_initialized() else 1


def _main(index, count, port, folder, group, function, args, kwargs):
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "This DataLoader will create")
    os.environ.update(RANK=str(index), LOCAL_RANK=str(index), WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    try:
        if group:
            join_group()
        result = function(*args, **kwargs)
    except BaseException as error:
        causes, cause = [], error.__cause__
        while cause is not None:
            causes.append(repr(cause))
            cause = cause.__cause__
        result = Failure(type(error).__name__, str(error), causes, traceback.format_exc())
    Path(folder, str(index)).write_bytes(pickle.dumps(result))


def run_ranks(count, function, *args, group=True, may_fail=False, seconds=60, **kwargs):
    """Each rank's return value. With `may_fail`, a `Failure` for one that raised and None for one that died."""
    with tempfile.TemporaryDirectory() as folder:
        shared = (count, free_port(), folder, group, function, args, kwargs)
        processes = [CONTEXT.Process(target=_main, args=(index, *shared)) for index in range(count)]
        for process in processes:
            process.start()
        deadline = time.monotonic() + seconds
        for process in processes:
            process.join(max(deadline - time.monotonic(), 0))
        hung = [index for index, process in enumerate(processes) if process.is_alive()]
        for index in hung:
            kill_tree(processes[index].pid)
        files = [Path(folder, str(index)) for index in range(count)]
        results = [pickle.loads(file.read_bytes()) if file.exists() else None for file in files]
    failures = [each.traceback for each in results if isinstance(each, Failure)]
    assert not hung, f"ranks {hung} still ran after {seconds} s\n" + "\n".join(failures)
    if not may_fail:
        assert not failures, "\n".join(failures)
        assert [process.exitcode for process in processes] == [0] * count
    return results


def run_alone(function, *args, **kwargs):
    """In a fresh process with no group."""
    return run_ranks(1, function, *args, group=False, **kwargs)[0]


def kill_tree(pid):
    try:
        family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    except psutil.NoSuchProcess:
        return
    for process in family:
        try:
            process.kill()
        except psutil.NoSuchProcess:
            continue
