"""What the two commands share: their arguments, the question before they start, and the scratch folder."""

import argparse
import contextlib
import os
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn

from epochwise.watch.trial.launch import Launcher

COULD_NOT = 2  # an exit status

NEVER_USED = (
    "The script ran no step through epochwise. Pass its loader through epochwise.prepare, or attach a PipelineHandler."
)
_CAUTION = """This runs the script for a few steps. epochwise's own checkpoints and caches go to a scratch folder.
But the script writes its own files as always, so it could overwrite a best model or a log.
To avoid that, give it {scratch} as its output folder."""


def count_from(least: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"must be a whole number from {least} up, got {text!r}")
        return int(text)

    return count


def add_script_arguments(
    parser: argparse.ArgumentParser, run: Callable[[argparse.Namespace], None], steps: int
) -> None:
    parser.set_defaults(run=run)
    parser.allow_abbrev = False  # One of the script's own options may begin like several of ours.
    add = parser.add_argument
    add("--yes", action="store_true", help="start without asking")
    add("--steps", type=count_from(2), default=steps, metavar="N", help=f"steps in an epoch (default: {steps})")
    add("--timeout", type=count_from(1), default=300, metavar="SECONDS", help="longest wait for a step (default: 300)")
    add("-m", dest="is_module", action="store_true", help="SCRIPT is the name of a module, as for python -m")
    add("script", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS...]", help="{scratch} is a new folder in each run")


@contextlib.contextmanager
def launcher_for(options: argparse.Namespace, ranks: int) -> Iterator[Launcher]:
    if not options.script or not (options.is_module or os.path.exists(options.script[0])):
        refuse(f"SCRIPT must be a Python file, or a module after -m, got {' '.join(options.script[:1])!r}.")
    if not hasattr(os, "fork"):
        refuse(f"This command needs Linux or macOS, got {sys.platform}. Run it under WSL.")
    # All runs have the same number of threads, because that bears on the rounding.
    given = os.environ.get("OMP_NUM_THREADS", "")
    threads = max(int(given) if given.isdecimal() else cores() // ranks, 1)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        if not options.yes and not _agrees():
            refuse("Nothing was run. To start without this question, pass --yes.")
        with tempfile.TemporaryDirectory(prefix="epochwise-", ignore_cleanup_errors=True) as scratch:
            yield Launcher(("-m",) * options.is_module + tuple(options.script), Path(scratch), options.timeout, threads)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except Exception:  # Python's own status for an error would read as a difference.
        refuse(f"The command itself has failed.\n{traceback.format_exc()}")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _agrees() -> bool:
    print(f"{_CAUTION} Go on? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def refuse(reason: str) -> NoReturn:
    print(f"error: {reason}", file=sys.stderr)
    sys.exit(COULD_NOT)
