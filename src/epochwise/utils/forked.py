"""Tries something on the user's objects in a copy of this process, so that the objects stay as they are."""

import contextlib
import gc
import os
import pickle
import signal
import sys
import warnings
from collections.abc import Callable
from multiprocessing import Pipe
from typing import TypeVar

import torch

T = TypeVar("T")

_PATIENCE = 120.0  # The seconds to wait for the child, which may have inherited a lock that nobody will release.


def in_a_copy(trial: Callable[[], T]) -> T | None:
    """Run `trial` in a forked child and return its result. None if it fails or hangs, or if there is no `fork`."""
    if not hasattr(os, "fork"):
        return None
    receiver, sender = Pipe(duplex=False)
    with receiver, sender:
        try:
            child = os.fork()
        except OSError:
            return None
        if child == 0:
            try:
                _detach()
                sender.send_bytes(pickle.dumps(trial()))
            finally:
                os._exit(0)
        sender.close()
        try:
            return pickle.loads(receiver.recv_bytes()) if receiver.poll(_PATIENCE) else None
        except EOFError:
            return None
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(child, signal.SIGKILL)  # The trial may have started workers.
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)


def _detach() -> None:
    os.setpgid(0, 0)
    gc.disable()  # The child must not run the finalizers of the parent's garbage.
    torch.set_num_threads(1)  # The threads of torch's pool do not survive a fork.
    warnings.simplefilter("ignore")
    sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115
