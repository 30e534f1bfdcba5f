"""Hints for scripts that are right when they run through, but would be wrong after a resume."""

import gc
import inspect

from epochwise.loops.resume import LoopResumed
from epochwise.saving.parts import Container
from epochwise.utils.events import on
from epochwise.utils.walk import leaves_of


@on(LoopResumed)
def _epochs_that_nothing_counts(event: LoopResumed) -> None:
    containers = event.state.things(Container)
    if event.epochs_done > 0 and not event.is_counted and not any(type(each) is int for each in leaves_of(containers)):
        event.once.warn(
            f"The job goes on after {event.epochs_done} whole epochs, but a loop over range(n) would run n more. Loop "
            "over loader.epochs(n), or count epochs or steps in a dict that is among the parts."
        )


@on(LoopResumed)
def _index_that_starts_again(event: LoopResumed) -> None:
    if event.steps_done > 0 and _is_enumerated():
        event.once.warn(
            f"This epoch goes on after {event.steps_done} steps, but enumerate counts from its start again. If its "
            "index decides anything, such as when the optimizer steps or a file's name, the result differs from that "
            "of a job that was not stopped. Count steps in a dict that is among the parts."
        )


def _is_enumerated() -> bool:
    """Whether the running call comes from an `enumerate`, perhaps through a `zip` or a progress bar."""
    level = [each for each in gc.get_objects() if type(each) is enumerate]
    for _ in range(3):
        level = [each for each in gc.get_referents(*level) if type(each) in (zip, tuple) or inspect.isgenerator(each)]
        if any(inspect.isgenerator(each) and each.gi_running for each in level):
            return True
    return False
