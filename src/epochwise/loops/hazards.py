"""Detects loops that are correct when they run through, but would be wrong after a resume."""

import gc
import inspect
import threading
from collections.abc import Collection

from epochwise.loops.steps import Loop
from epochwise.step.running import open_steps
from epochwise.utils.messages import EpochwiseError


class Hazards:
    """The checks for one loader that saves checkpoints. `saved_loaders` names the other loaders among its parts."""

    def __init__(self, saved_loaders: Collection[str]) -> None:
        self._saved_loaders = saved_loaders
        self._thread = threading.get_ident()

    def before_step(self, loop: Loop) -> None:
        if not loop.epoch.fetches_ahead and threading.get_ident() != self._thread:
            raise EpochwiseError(
                "With resume, a batch counts as done when the next is taken, but another thread takes those of "
                f"{loop.epoch.run.role.name}, so a restart would leave some out. Fetch ahead with loader.steps(): "
                "`for step in prefetch(loader.steps()): with step: ...`. If the whole loop runs in that thread, call "
                "resume there."
            )

    def before_save(self, loop: Loop) -> None:
        run = loop.epoch.run
        for other in open_steps():
            name = other.setting.loader
            if other.setting.uneven == "free" or not run.role.trains:
                continue
            if name not in self._saved_loaders:
                run.once.warn(f"{name} is read beside the one that saves, and would start anew. Add it to parts=.")
            elif not other.is_touched:
                run.once.warn(
                    f"A checkpoint is saved when {name} has given a batch that is not trained yet, so a restart "
                    "would leave that out. Call resume on the loader that comes first in a step."
                )

    def after_restart(self, loop: Loop) -> None:
        """Check a loop that resumes in the middle of an epoch."""
        if _is_enumerated():
            loop.epoch.run.once.warn(
                f"This epoch goes on after {loop.epoch.position.steps} steps, but enumerate counts from its start "
                "again. If its index decides anything, such as when the optimizer steps or a file's name, the result "
                "differs from that of a job that was not stopped. Count steps in a dict that is among the parts."
            )


def _is_enumerated() -> bool:
    """Whether the running call comes from an `enumerate`, perhaps through a `zip` or a progress bar."""
    level = [each for each in gc.get_objects() if type(each) is enumerate]
    for _ in range(3):
        level = [each for each in gc.get_referents(*level) if type(each) in (zip, tuple) or inspect.isgenerator(each)]
        if any(inspect.isgenerator(each) and each.gi_running for each in level):
            return True
    return False
