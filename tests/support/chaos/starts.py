"""One start of a job on real ranks, which either runs to its end or is stopped by a signal."""

import contextlib
import pickle
import signal
import time
from dataclasses import dataclass

import psutil

from support.chaos.job import Outcome, run_job
from support.chaos.journal import SIGNAL_SENT, History, read_history
from support.processes import family_of, survivors
from support.ranks import Failure, run_ranks, start_ranks, wait_for

SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT)


@dataclass
class Stop:
    signal: signal.Signals
    history: History
    is_clean: bool  # every process had the time to end by itself


def run_to_end(plan, layout, checkpoints, folder):
    """Each rank's `Outcome`, and the `History`."""
    folder.mkdir(parents=True)
    outcomes = run_ranks(layout.ranks, run_job, plan, layout, checkpoints, folder, may_fail=True, seconds=120)
    assert all(isinstance(each, Outcome) for each in outcomes), f"the job failed: {_tracebacks(outcomes)}"
    return outcomes, read_history(folder)


def run_until_signal(plan, layout, checkpoints, folder, draw, steps):
    """Signals a random rank or worker at a random moment of a job that has this many steps.

    The job waits for the signal in its last step but one, so it cannot end first. The result is None if it went on
    to its end none the less: a worker may have done all its work, and a process that is starting may miss Ctrl-C.
    """
    number = draw.choice(SIGNALS)
    step = draw.randrange(steps)  # 0 stands for the job's start-up
    delay = draw.random() * (0.1 if step else 0.6)
    choice = draw.random()

    results = folder / "results"
    results.mkdir(parents=True)
    ranks = start_ranks(layout.ranks, results, run_job, plan, layout, checkpoints, folder, gate=steps - 1)

    def latest_step():
        return max(read_history(folder).steps, default=0)

    def a_rank_has_ended():
        return not all(each.is_alive() for each in ranks)

    family = []
    try:
        wait_for(lambda: latest_step() >= step or a_rank_has_ended(), seconds=120, pause=0.02)
        time.sleep(delay)
        assert not a_rank_has_ended(), f"the job failed before its signal: {_tracebacks(_read(results))}"
        family = family_of(ranks)
        victim = family[int(choice * len(family))]
        must_stop = latest_step() > 0 and victim.pid in [each.pid for each in ranks]
        with contextlib.suppress(psutil.NoSuchProcess):
            victim.send_signal(number)
        (folder / SIGNAL_SENT).touch()

        # Before the first step the ranks may not know each other yet. Then it is the launcher's job to end the rest.
        wait_for(lambda: latest_step() > 0 or a_rank_has_ended(), pause=0.02)
        has_begun = latest_step() > 0
        left = survivors(family + family_of(ranks), 30 if has_begun else 0.5)
        assert not (left and has_begun), f"{len(left)} processes outlived {number.name} after step {latest_step()}"
    finally:
        survivors(family + family_of(ranks), 0)
        for each in ranks:
            each.join(10)

    history = read_history(folder)
    if sum(isinstance(each, Outcome) for each in _read(results)) == layout.ranks:
        assert not must_stop, f"the job ignored {number.name} to a rank"
        assert not history.faults, f"wrong voxels: {history.faults[0]}"
        return None
    return Stop(number, history, is_clean=number != signal.SIGKILL and not left)


def _read(results):
    found = []
    for path in results.iterdir():
        with contextlib.suppress(EOFError, pickle.UnpicklingError):  # the signal came while it was written
            found.append(pickle.loads(path.read_bytes()))
    return found


def _tracebacks(outcomes):
    return "\n".join(each.traceback for each in outcomes if isinstance(each, Failure)) or "a rank died"
