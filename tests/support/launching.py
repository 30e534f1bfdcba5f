"""Starts real commands, with a time limit."""

import os
import subprocess
import sys
from pathlib import Path

from support.ranks import kill_tree

ROOT = Path(__file__).parents[2]
TORCHRUN = ("-m", "torch.distributed.run")


def start(*arguments, cwd=ROOT):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    environment["PYTHONPATH"] = str(ROOT / "tests")
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(
        command, cwd=cwd, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def finish(process, *, code=0, seconds=110):
    try:
        output, _ = process.communicate(timeout=seconds)
    finally:
        if process.poll() is None:
            kill_tree(process.pid)
    assert process.returncode == code, output
    return output


def python(*arguments, **options):
    return finish(start(*arguments), **options)
