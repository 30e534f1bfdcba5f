"""Finds and ends the processes that a test has started."""

import contextlib
import time

import psutil


def family_of(processes):
    """These processes and all that they have started."""
    family = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            family += [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    return family


def survivors(family, seconds):
    """Waits for the processes to end, and kills and returns those that do not."""

    def is_running(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return False

    deadline = time.monotonic() + seconds
    while (left := list(filter(is_running, family))) and time.monotonic() < deadline:
        time.sleep(0.02)
    for process in left:
        kill_tree(process.pid)
    return left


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
