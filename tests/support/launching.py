"""Starts real commands, with a time limit."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil

from support.processes import family_of, kill_tree, survivors

ROOT = Path(__file__).parents[2]
TORCHRUN = ("-m", "torch.distributed.run")


def start(*arguments, cwd=ROOT):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    environment |= {"PYTHONPATH": str(ROOT / "tests"), "PYTHONFAULTHANDLER": "1"}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(
        command, cwd=cwd, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def finish(process, *, code=0, seconds=110):
    try:
        output, _ = process.communicate(timeout=seconds)
    except subprocess.TimeoutExpired:
        raise AssertionError(f"It still ran after {seconds} s:\n{_stacks_of(process)}") from None
    finally:
        if process.poll() is None:
            kill_tree(process.pid)
    assert process.returncode == code, output
    return output


def _stacks_of(process):
    """Ends the command. With PYTHONFAULTHANDLER set, each of its processes prints its threads as it aborts."""
    family = family_of([process])
    for number in (signal.SIGSTOP, signal.SIGABRT):  # All are stopped first, or one's end would free the others.
        for member in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.send_signal(number)
    for member in reversed(family):
        with contextlib.suppress(psutil.NoSuchProcess):
            member.resume()
        survivors([member], seconds=2)
    return process.communicate(timeout=10)[0]


def python(*arguments, **options):
    return finish(start(*arguments), **options)
