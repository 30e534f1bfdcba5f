"""Starts real commands, with a time limit: in a fresh interpreter, or forked from one that has done its imports."""

import contextlib
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from support.processes import family_of, kill_tree, survivors
from support.ranks import Failure, listens, run_ranks, wait_for

ROOT = Path(__file__).parents[2]
TORCHRUN = ("-m", "torch.distributed.run")
# A real process keeps a script's globals until it exits. If they are freed right after the last collective, DDP ends
# the process group while it holds the GIL, and waits forever for a thread of gloo that needs the GIL.
_KEPT_GLOBALS = []


def _environment():
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    return environment | {"PYTHONPATH": str(ROOT / "tests"), "PYTHONFAULTHANDLER": "1"}


def start(*arguments, cwd=ROOT):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(
        command, cwd=cwd, env=_environment(), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def finish(process, *, code=0, seconds=150):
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


def run_as_main(folder, arguments):
    """What `python ARGUMENTS` does, without the start of a fresh interpreter."""
    os.chdir(folder)
    if os.environ.get("RANK", "0") != "0":
        wait_for(lambda: listens(int(os.environ["MASTER_PORT"])))
    is_module = arguments[0] == "-m"
    sys.argv = arguments[is_module:]
    sys.path.insert(0, os.path.abspath("." if is_module else os.path.dirname(sys.argv[0])))
    run = runpy.run_module if is_module else runpy.run_path
    _KEPT_GLOBALS.append(run(sys.argv[0], run_name="__main__"))


def _forked(arguments, environment, ranks, output):
    if ranks:
        environment |= {name: os.environ[name] for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")}
        environment |= {"LOCAL_RANK": os.environ["RANK"], "LOCAL_WORLD_SIZE": str(ranks)}
    os.environ.clear()
    os.environ.update(environment)
    file = os.open(output, os.O_WRONLY | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(file, stream.fileno())
    try:
        run_as_main(ROOT, arguments)
    except SystemExit as ending:
        if isinstance(ending.code, int | None):
            return ending.code or 0
        print(ending.code, file=sys.stderr)
        return 1
    return 0


def forked(*arguments, ranks=None, code=0, seconds=150):
    """As `python`, or as torchrun with `ranks`, but seconds sooner.

    It shows nothing about imports or Python's exit, and a variable that a library reads on import comes too late.
    """
    with tempfile.NamedTemporaryFile("r") as file:
        job = (list(map(str, arguments)), _environment(), ranks, file.name)
        codes = run_ranks(ranks or 1, _forked, *job, group=False, may_fail=True, seconds=seconds)
        output = file.read()
    assert codes == [code] * len(codes), output + "".join(x.traceback for x in codes if isinstance(x, Failure))
    return output
