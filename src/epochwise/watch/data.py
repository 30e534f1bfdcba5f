"""Hints about the user's datasets and transforms."""

from collections import Counter
from types import FunctionType

from epochwise.feed.sameness import RanksHaveRead
from epochwise.loading.items import TRACK_META_RACE
from epochwise.loading.threads import ThreadsStarting
from epochwise.utils.code import is_library, nested_code
from epochwise.utils.events import on
from epochwise.utils.messages import warn
from epochwise.utils.walk import reachable


@on(ThreadsStarting)
def _look_for_the_name(event: ThreadsStarting) -> None:
    """A transform may set MONAI's one flag for all threads, and set it back before that is seen."""
    things = reachable(event.load, through_classes=True)
    functions = (each for each in things if isinstance(each, FunctionType) and not is_library(each.__module__))
    if any("set_track_meta" in code.co_names for each in functions for code in nested_code(each.__code__)):
        warn(TRACK_META_RACE)


@on(RanksHaveRead)
def _look_for_overlap(event: RanksHaveRead) -> None:
    """Data that draws with replacement repeats records within a rank too. Parts of different shuffles do not."""
    counts = Counter(mark for own in event.marks for mark in own)
    if any(count > 1 for count in counts.values()) and all(len(set(own)) == len(own) for own in event.marks):
        warn(
            "With presharded=True, some records have come on more than one rank. If your data shuffles all records and "
            "then takes its rank's part, others are lost: seed all ranks alike, as with "
            "monai.utils.set_determinism(seed), before the first epoch."
        )
