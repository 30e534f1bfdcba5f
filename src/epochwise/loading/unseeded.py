"""Seeding three generators takes longer than loading a trivial record. So records that draw nothing are not seeded.

That is a bet, which is checked after each batch. If a generator has moved, the batch is loaded again with its seeds,
and there are no more bets. So the result is always that of seeding.
"""

import re
import time
from collections.abc import Callable
from typing import Any

from epochwise.order.steps import Batch
from epochwise.sources.holdings import hands_out_in_turn
from epochwise.utils.code import functions_of, mentions
from epochwise.utils.generators import GlobalState
from epochwise.utils.walk import reachable

_TRIVIAL_SECONDS = 1e-4  # for a record
_TRIAL_RECORDS = 256
# Code that reads a generator's state, or draws and puts the state back, would win the bet falsely.
_SUSPECT = re.compile(r"seed|rng|rand|get_?state", re.IGNORECASE)


class Unseeded:
    def __init__(self, pipeline: Any, *, has_generators: bool) -> None:
        self._pipeline = pipeline
        self._left = -1 if has_generators else _TRIAL_RECORDS  # until the bets begin; below 0 there are none

    def fetch(self, count: int, seeded: Callable[[], Batch], unseeded: Callable[[], Batch]) -> Batch:
        if self._left == 0:
            before = GlobalState.capture()
            try:
                batch = unseeded()
            except Exception:  # it may have drawn first, so it must fail with its seeds too
                batch = None
            if batch is not None and not before.moved():
                return batch
            before.restore()
            self._left = -1
        began = time.perf_counter()
        batch = seeded()
        if self._left > 0:
            self._left = max(self._left - count, 0)
            slow = time.perf_counter() - began > count * _TRIVIAL_SECONDS
            if self._left == 0 and (slow or any(map(_is_suspect, reachable(self._pipeline)))):
                self._left = -1
        return batch


def _is_suspect(thing: Any) -> bool:
    return (bool(functions_of(thing)) and mentions(thing, _SUSPECT)) or hands_out_in_turn(thing)
