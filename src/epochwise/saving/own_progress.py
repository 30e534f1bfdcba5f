"""The progress of ranks that do not wait for each other, as in inference. Each rank keeps it in a file of its own.

The ranks save one checkpoint together when an epoch begins. A rank's file says how far that rank has come since. On
another number of ranks the cases are dealt differently, so the files are ignored and the epoch starts again.
"""

import secrets
import time
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from epochwise.saving.checkpointer import Checkpoint, Checkpointer
from epochwise.saving.generators import save_generators
from epochwise.utils.messages import EpochwiseError

_START = "start of the epoch"
_SIGNAL = "stopped by a signal"
_SECONDS_BETWEEN_LOOKS = 0.25


class OwnProgress:
    """Saves and restores this rank's file. It leaves out the parts in `constant`, which do not change in an epoch."""

    def __init__(self, checkpointer: Checkpointer, every: int | None, constant: Collection[str] = ()) -> None:
        self._checkpointer = checkpointer
        self._every = every
        self._constant = constant
        self._start: str | None = None  # the id of the checkpoint that the ranks' files build on
        self._unsaved = 0  # the cases since the last save
        self._next_look = 0.0

    @property
    def has_begun(self) -> bool:
        """Whether there is a checkpoint that the ranks' files can build on."""
        return self._start is not None

    def overlay(self, checkpoint: Checkpoint) -> Checkpoint:
        """The checkpoint, updated with what this rank has saved in its own file since."""
        control = self._checkpointer.control
        self._start = checkpoint.extra.get(_START)
        own = self._checkpointer.read_own().get(str(control.rank))
        if own is None or (own["start"], own["ranks"]) != (self._start, control.ranks):
            return checkpoint
        newer = {"parts": checkpoint.content["parts"] | own["parts"], "generators": [own["generators"]] * control.ranks}
        return replace(checkpoint, extra=checkpoint.extra | own["extra"], content=checkpoint.content | newer)

    def begin_epoch(self, extra: Mapping[str, Any]) -> None:
        """Save the common checkpoint at the start of an epoch.

        This is a collective. A resumed epoch does not call it.
        """
        checkpointer = self._checkpointer
        self._start = checkpointer.control.exchange(secrets.token_hex(8))[0]
        self._unsaved = 0
        checkpointer.save({**extra, _START: self._start})

    def is_due(self, coming: int) -> bool:
        """Whether to save now, so that no more than `every` cases run twice if the `coming` ones are interrupted."""
        return self._every is not None and self._unsaved > 0 and self._unsaved + coming > self._every

    def count(self, cases: int) -> None:
        self._unsaved += cases

    def save(self, extra: Mapping[str, Any]) -> None:
        checkpointer, holdings = self._checkpointer, self._checkpointer.holdings
        checkpointer.write_own(
            {
                "start": self._start,
                "ranks": checkpointer.control.ranks,
                "parts": {name: part.save() for name, part in holdings.parts.items() if name not in self._constant},
                "generators": save_generators(holdings.generators, checkpointer.devices),
                "extra": dict(extra),
            }
        )
        self.note_saved()

    def note_saved(self) -> None:
        self._unsaved = 0

    def signal(self) -> int:
        """The signal that this rank or another has received, or 0. It does not wait for the other ranks."""
        control, number = self._checkpointer.control, self._checkpointer.signals.heard()
        if control.ranks == 1 or (not number and time.monotonic() < self._next_look):
            return number
        self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
        try:
            if number:
                control.store.set(_SIGNAL, str(number))
            return number or (int(control.store.get(_SIGNAL)) if control.store.check([_SIGNAL]) else 0)
        except RuntimeError as error:
            if number:
                return number
            raise EpochwiseError("Lost contact with rank 0, which has exited. Start the job again to go on.") from error
