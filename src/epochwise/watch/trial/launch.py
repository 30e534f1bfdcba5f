"""Starts a trial's processes with the variables that torchrun would set, watches them, and ends them all."""

import contextlib
import os
import pickle
import random
import runpy
import signal
import socket
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import numpy as np
import torch
from monai.transforms import Randomizable

from epochwise.watch.trial import VARIABLE
from epochwise.watch.trial.inside import join_trial
from epochwise.watch.trial.notes import Trial, notes_in, this_trial

_LINES_OF_OUTPUT = 12
_kept: list[object] = []  # A real process keeps the script's globals until it exits, and DDP relies on that.


@dataclass(frozen=True)
class Finished:
    notes: list[object]
    failure: str | None  # why it did not run to its end, or to where it was to stop


@dataclass
class Launcher:
    """Makes the trials of one command, each with a folder of its own below `scratch`."""

    target: tuple[str, ...]
    scratch: Path
    timeout: float
    threads: int
    runs: int = 0

    def run(
        self,
        title: str,
        observer: str,
        orders: object,
        *,
        ranks: int = 1,
        processes: int | None = None,
        is_restart: bool = False,
        is_fresh: bool = False,
    ) -> Finished:
        """With `is_fresh`, it runs in a new interpreter, which orders sets of strings in another way."""
        self.runs += 1
        folder, home = self.scratch / f"notes-{self.runs}", self.scratch / str(self.runs - is_restart)
        for each in (folder, home / "tmp", home / "scratch"):
            each.mkdir(parents=True, exist_ok=True)
        target = tuple(each.replace("{scratch}", str(home / "scratch")) for each in self.target)
        trial = Trial(observer, orders, target, folder, home, ranks, self.threads)
        (folder / "trial").write_bytes(pickle.dumps(trial))
        # A fork saves the seconds that the imports take, but CUDA and macOS do not survive one.
        forks = not is_fresh and sys.platform == "linux" and not torch.cuda.device_count()
        print(f"run {self.runs}: {title}", end="", file=sys.stderr, flush=True)
        began, pids = time.monotonic(), []
        try:
            for variables in _variables(trial, processes or ranks, is_restart=is_restart):
                pids.append(_start(folder, variables, forks=forks))
            failure = self._wait(trial, pids)
        finally:
            _kill(pids)
            print(f" ({time.monotonic() - began:.0f} s)", file=sys.stderr, flush=True)
        return Finished(list(notes_in(folder)), failure)

    def _wait(self, trial: Trial, pids: list[int]) -> str | None:
        folder, running = trial.folder, dict(enumerate(pids))
        while running and len(list(folder.glob("*.halted"))) < trial.ranks - len(pids) + len(running):
            for path in folder.glob("*.refused"):
                return path.read_text()
            for rank, pid in list(running.items()):
                done, status = os.waitpid(pid, os.WNOHANG)
                if code := os.waitstatus_to_exitcode(status):
                    return (
                        f"The script ended with status {code}{f' on rank {rank}' * (len(pids) > 1)}.{_output(folder)}"
                    )
                if done:
                    del running[rank]
            if time.time() - max(each.stat().st_mtime for each in [folder, *folder.glob("*.notes")]) > self.timeout:
                found = f"The script made no step for {self.timeout:g} s. If it is only slow, raise --timeout."
                return found + _output(folder)
            time.sleep(0.05)
        return None


def _variables(trial: Trial, processes: int, *, is_restart: bool) -> list[dict[str, str]]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    common = {VARIABLE: trial.folder / "trial", "TMPDIR": trial.home / "tmp", "OMP_NUM_THREADS": trial.threads}
    common |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": processes, "LOCAL_WORLD_SIZE": processes}
    common |= {"GROUP_RANK": 0, "TORCHELASTIC_RESTART_COUNT": int(is_restart), "PYTHONUNBUFFERED": 1}
    everyone = (common | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(processes))
    return [{name: str(value) for name, value in each.items()} for each in everyone]


def _start(folder: Path, variables: dict[str, str], *, forks: bool) -> int:
    sys.stdout.flush()
    if pid := os.fork():
        return pid
    try:
        os.setsid()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        os.environ.update(variables)
        output = os.open(folder / "output", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        for number, opened in enumerate((os.open(os.devnull, os.O_RDONLY), output, output)):
            os.dup2(opened, number)
        if not forks:
            os.execv(sys.executable, [sys.executable, "-c", f"import {__name__} as it; it.run_script()"])
        sys.stdout, sys.stderr = (open(number, "w", buffering=1, closefd=False) for number in (1, 2))  # noqa: SIM115
        tempfile.tempdir = None
        # A new interpreter would not have the generators of the one before, and that is what `repeat` must see.
        for generator in (random, np.random, Randomizable.R, torch.default_generator):
            generator.seed()
        join_trial()
        run_script()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def run_script() -> NoReturn:
    trial, code = this_trial(), 0
    torch.set_num_threads(trial.threads)
    is_module = trial.target[0] == "-m"
    sys.argv = list(trial.target[is_module:])
    sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(sys.argv[0]))
    try:
        if is_module:
            _kept.append(runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True))
        else:
            _kept.append(runpy.run_path(os.path.abspath(sys.argv[0]), run_name="__main__"))
    except SystemExit as ending:
        if not isinstance(ending.code, int | None):
            print(ending.code, file=sys.stderr)
        code = ending.code if isinstance(ending.code, int) else int(ending.code is not None)
    except BaseException:
        traceback.print_exc()
        code = 1
    os._exit(code)


def _kill(pids: list[int]) -> None:
    """End each process with all that it has started. A second Ctrl-C waits until that is done."""
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
    for pid in pids:
        with contextlib.suppress(ChildProcessError):
            if not os.waitpid(pid, os.WNOHANG)[0]:  # It may not have made its group yet.
                os.kill(pid, signal.SIGKILL)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)
    for pid in pids:
        with contextlib.suppress(ChildProcessError):
            os.waitpid(pid, 0)
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def _output(folder: Path) -> str:
    lines = (folder / "output").read_text(errors="replace").strip().splitlines()[-_LINES_OF_OUTPUT:]
    return "".join(f"\n| {line}" for line in lines)
