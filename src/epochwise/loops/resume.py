"""`loader.resume`: tells the saving policy where a plain loop stands."""

import functools
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from monai.metrics import Cumulative

from epochwise.feed.feed import DataFeed
from epochwise.feed.run import Role
from epochwise.formats.position import read_position
from epochwise.formats.resume import Job, Place
from epochwise.loops.steps import Loop
from epochwise.order.position import Position
from epochwise.order.steps import Step
from epochwise.saving.checkpointer import Checkpointer
from epochwise.saving.policy import FirstStepIsNext, Policy
from epochwise.saving.preemption import signal_in
from epochwise.saving.state import JobState
from epochwise.utils.events import emit
from epochwise.utils.messages import EpochwiseError, Once


@dataclass(frozen=True)
class LoopResumed:
    """A plain loop is about to run its first step after a restart."""

    state: JobState
    once: Once
    epochs_done: int
    steps_done: int  # in this epoch
    is_counted: bool  # whether `loader.epochs` numbers the epochs


@dataclass(frozen=True)
class LoopSaves:
    """A plain loop that trains is saving a checkpoint just before a step."""

    state: JobState
    once: Once


class MetricRows:
    """The state of one of MONAI's cumulative metrics, which have no `state_dict`."""

    def __init__(self, metric: Cumulative) -> None:
        self._metric = metric

    def state_dict(self) -> dict[str, object]:
        return {"rows": self._metric._buffers}

    def load_state_dict(self, state: Mapping[str, list[list[torch.Tensor]] | None]) -> None:
        self._metric.reset()
        self._metric._buffers = state["rows"]


class LoopSaver:
    def __init__(
        self, feed: DataFeed, role: Role, folder: Path, every: int | None, parts: Mapping[str, object]
    ) -> None:
        self._feed = feed
        self._is_free = not role.trains
        state = JobState(_with_networks(parts, role.networks) if role.trains else parts)
        self._checkpointer = Checkpointer(folder, state, feed.meet())
        self._policy = Policy(
            self._checkpointer, every, counts_cases=self._is_free, apart=self._is_free, by_engine=False
        )
        self._signals = self._policy.signals
        self._thread = threading.get_ident()
        self._in_epochs = False
        self._has_run = False  # whether the loop has done more than look at the first batch
        self._goes_on_in_epoch = False

    def open(self) -> Position | None:
        """Restore the state of the latest checkpoint, if there is one, and return its position."""
        if (place := self._policy.open(Job())) is None:
            return None
        if "position" not in place:
            self.close()
            raise EpochwiseError(
                f"A plain loop can go on only from its own checkpoints, but {self._checkpointer.folder.path} holds an "
                "engine's. Give another directory."
            )
        self._checkpointer.restore()
        self._checkpointer.restore_generators()
        position = read_position(place["position"])
        self._goes_on_in_epoch = not position.epoch_done
        return position

    def epochs(self, numbers: range) -> Iterator[int]:
        self._in_epochs = True
        self._signals.listen()
        try:
            if self._checkpointer.loaded is not None and self._feed.position.epoch_done:
                self._checkpointer.restore_generators()
                self._checkpointer.loaded = None
                if not numbers:
                    self._policy.report_finished()
            for number in numbers:
                before = self._feed.position.epoch - (not self._feed.position.epoch_done)
                yield number
                if (passes := self._feed.position.epoch - before) != 1:
                    self._feed.opener.once.warn(
                        f"With resume, each epoch of loader.epochs() must go through the loader once, but one has done "
                        f"so {passes} times. A resumed job would miscount its epochs. Prepare another loader for other "
                        "passes."
                    )
                self._policy.save(self._place)
        finally:
            self._in_epochs = False
            self._stop_listening()

    def before_first_step(self, loop: Loop) -> None:
        checkpointer, position = self._checkpointer, self._feed.position
        checkpointer.control = loop.epoch.run.control
        self._signals.listen()
        if (loaded := checkpointer.loaded) is not None:
            once = self._feed.opener.once
            emit(LoopResumed(checkpointer.state, once, position.epoch - 1, position.steps, self._in_epochs))
        if loaded is not None and self._goes_on_in_epoch:
            # The code at the top of the epoch has run a second time, and may have reset a sum.
            checkpointer.undo_changes()
            seen = loaded["place"].get("seen")
            if seen is not None and (self._is_free or checkpointer.control.ranks == 1):
                loop.outcome.seen, loop.outcome.lacks_steps = list(seen), False
        else:
            self._policy.begin_epoch(self._place)
        if not self._has_run:
            emit(FirstStepIsNext(checkpointer.state, ()))

    def request(self) -> int:
        """The request to stop that this rank sends to the others after a step."""
        return 0 if self._is_free else self._signals.request()

    def before_step(self, loop: Loop, step: Step, *, is_last: bool) -> None:
        if not loop.epoch.fetches_ahead and threading.get_ident() != self._thread:
            raise EpochwiseError(
                "With resume, a batch counts as done when the next is taken, but another thread takes those of "
                f"{loop.epoch.run.role.name}, so a restart would leave some out. Fetch ahead with loader.steps(): "
                "`for step in prefetch(loader.steps()): with step: ...`. If the whole loop runs in that thread, call "
                "resume there."
            )
        if loop.outcome.begun > 0:
            self._go_on()
        self._policy.before_step(
            functools.partial(self._place, loop),
            steps=self._feed.position.iteration if loop.outcome.begun > 0 else None,
            cases=step.records,
            is_last=is_last,
            signal=signal_in(loop.outcome.signals),
        )

    def before_end(self, loop: Loop) -> None:
        self._policy.after_steps(functools.partial(self._place, loop))

    def after_epoch(self, loop: Loop, *, counts: bool) -> None:
        if counts:
            self._go_on()
            self._policy.save_before_next_step()
        if self._in_epochs:
            self._signals.listen()
        elif not loop.outcome.was_left and (number := signal_in(loop.outcome.signals) or self._signals.heard()):
            self._signals.exit(number)  # The checkpoint from before the last step is the one to resume from.
        else:
            self._stop_listening()

    def close(self, *, failed: bool = False) -> None:
        self._policy.close(failed=failed)

    def _go_on(self) -> None:
        """A step has run, so changes to the parts are no longer undone, and the checkpoint's memory is freed."""
        self._checkpointer.loaded = None
        self._has_run = True

    def _place(self, loop: Loop | None = None) -> Place:
        """Inference also saves this rank's steps so far, which `gather` needs."""
        if loop is not None and not self._is_free:
            emit(LoopSaves(self._checkpointer.state, self._feed.opener.once))
        keeps_seen = self._is_free or (self._checkpointer.control.ranks == 1 and not self._feed.options.networks)
        seen = loop.outcome.seen if loop and keeps_seen and not loop.outcome.lacks_steps else None
        return Place(position=self._feed.state_dict(), seen=seen and [(number, list(rows)) for number, rows in seen])

    def _stop_listening(self) -> None:
        """Give signals their usual effect outside the loop, unless one has arrived and is yet to be obeyed."""
        if not self._signals.heard():
            self._signals.close()


def _with_networks(parts: Mapping[str, object], networks: Sequence[torch.nn.Module]) -> dict[str, object]:
    """Add the networks to `parts`, except those that it holds already, with or without their wrapper."""
    named = {id(each) for part in parts.values() if isinstance(part, torch.nn.Module) for each in part.parameters()}
    own = {}
    for number, network in enumerate(networks, 1):
        parameters = {id(each) for each in network.parameters()}
        if not parameters or not parameters <= named:
            name = "network" if number == 1 else f"network {number}"
            own[name if parts.get(name) is None else f"prepared {name}"] = network
    return {**own, **parts}
