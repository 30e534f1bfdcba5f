"""Real gloo ranks on loopback, forked from a process that has imported the slow libraries already."""

import contextlib
import multiprocessing
import os
import pickle
import random
import signal
import socket
import tempfile
import threading
import time
import traceback
import warnings
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing import forkserver
from pathlib import Path

import torch
import torch.distributed as dist

CONTEXT = multiprocessing.get_context("forkserver")
# Older Pythons do not give a fork server our `sys.path`, and it ignores a module that it cannot find.
_TESTS = str(Path(__file__).parents[1])
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), _TESTS]))
# torch's store asks a name server about each connection, even on loopback, and a lost answer costs five seconds.
# So the resolver is told to ask nobody, and torch not to warn of that.
os.environ.update(RES_OPTIONS="attempts:0", TORCH_CPP_LOG_LEVEL="ERROR")
# Under mp.spawn there is none, which is the harder case. `make oldest` sets this, as torchrun would.
WITH_LOCAL_RANK = bool(os.environ.get("WITH_LOCAL_RANK"))

# Odd ranks come from a server of their own, so that they have another hash seed, as ranks of a real job do.
_ODD_SERVER = forkserver.ForkServer()
_STARTING = threading.Lock()  # the choice of a server holds for the whole process


def preload(*modules):
    """Says what the servers import, before the first rank is started."""
    for server in (CONTEXT, _ODD_SERVER):
        server.set_forkserver_preload(list(modules))


preload("support.warm")


@dataclass
class Failure:
    """What a rank raised."""

    kind: str
    message: str
    causes: list
    traceback: str


def free_port():
    """From below the ports that the system hands out, so that no other job's gloo takes it before we do."""
    for port in random.SystemRandom().sample(range(10_000, 32_000), 100):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise OSError("no port is free")


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def join_group(backend="gloo"):
    if os.environ["RANK"] != "0":  # torch would pause for up to a second if the store were not there yet
        wait_for(lambda: listens(int(os.environ["MASTER_PORT"])))
    dist.init_process_group(backend, timeout=timedelta(seconds=600))


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def world():
    return dist.get_world_size() if dist.is_initialized() else 1


def _main(index, count, port, folder, group, function, args, kwargs):
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "This DataLoader will create")
    warnings.filterwarnings("ignore", "Local rank information")
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ.update(RANK=str(index), WORLD_SIZE=str(count))
    if WITH_LOCAL_RANK:
        os.environ.update(LOCAL_RANK=str(index), LOCAL_WORLD_SIZE=str(count))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # no test talks to another host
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


def start_ranks(count, folder, function, *args, group=True, **kwargs):
    """Each rank leaves its result in a file in `folder` that has the rank's number for a name."""
    shared = (count, free_port(), folder, group, function, args, kwargs)
    processes = [CONTEXT.Process(target=_main, args=(index, *shared)) for index in range(count)]
    with _STARTING:
        if count > 1:
            _ODD_SERVER.ensure_running()  # so that both servers import at the same time
        for index, process in enumerate(processes):
            usual = forkserver.connect_to_new_process
            forkserver.connect_to_new_process = _ODD_SERVER.connect_to_new_process if index % 2 else usual
            try:
                process.start()
            finally:
                forkserver.connect_to_new_process = usual
    return processes


def run_ranks(count, function, *args, group=True, may_fail=False, seconds=60, **kwargs):
    """Each rank's return value. With `may_fail`, a `Failure` for one that raised and None for one that died."""
    with tempfile.TemporaryDirectory() as folder:
        processes = start_ranks(count, folder, function, *args, group=group, **kwargs)
        deadline = time.monotonic() + seconds
        for process in processes:
            process.join(max(deadline - time.monotonic(), 0))
        hung = [index for index, process in enumerate(processes) if process.is_alive()]
        for index in hung:
            processes[index].kill()  # Its workers end with it.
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


def wait_for(condition, seconds=60, pause=0.005):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(pause)
