"""`loader.resume`: when a plain loop saves a checkpoint, and when it restores one.

A checkpoint is saved just before a step, and when `epochs` moves on. None is saved between an epoch's last step and
the code that follows the inner loop. So a resumed epoch always has a step left, and that code runs once for each epoch.
While gradients are accumulated, a save waits for the optimizer's step, as the loop's own count of them would be lost.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from monai.metrics import Cumulative

from epochwise.feed.feed import DataFeed
from epochwise.formats.position import read_position
from epochwise.loops.hazards import Hazards
from epochwise.loops.steps import Loop
from epochwise.loops.variables import Variables
from epochwise.order.position import Position
from epochwise.order.steps import Step
from epochwise.saving.applied import AppliedGradients
from epochwise.saving.checkpointer import Checkpoint, Checkpointer
from epochwise.saving.finished import data_mark, warn_of_other_data
from epochwise.saving.own_progress import OwnProgress
from epochwise.saving.preemption import signal_in
from epochwise.utils.generators import own_turn
from epochwise.utils.messages import EpochwiseError
from epochwise.utils.walk import leaves_of


class MetricRows:
    """The state of one of MONAI's cumulative metrics, which have no `state_dict`."""

    def __init__(self, metric: Cumulative) -> None:
        self._metric = metric

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self._metric._buffers}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._metric.reset()
        self._metric._buffers = state["rows"]


def with_networks(parts: Mapping[str, Any], networks: Sequence[torch.nn.Module]) -> dict[str, Any]:
    """Add the networks to `parts`, except those that it holds already, with or without their wrapper."""
    named = {id(each) for part in parts.values() if isinstance(part, torch.nn.Module) for each in part.parameters()}
    own = {}
    for number, network in enumerate(networks, 1):
        parameters = {id(each) for each in network.parameters()}
        if not parameters or not parameters <= named:
            name = "network" if number == 1 else f"network {number}"
            own[name if parts.get(name) is None else f"prepared {name}"] = network
    return {**own, **parts}


class Resumer:
    """Saves and restores a loop whose ranks are in lockstep, or a loop in one process."""

    _is_free = False

    def __init__(
        self,
        feed: DataFeed,
        folder: Path,
        every: int | None,
        parts: Mapping[str, Any],
        variables: Variables,
        hazards: Hazards,
    ) -> None:
        self._feed = feed
        self._every = every
        self._parts = parts
        self._variables = variables
        self._hazards = hazards
        self._uneven = "exact" if feed.options.uneven == "auto" else feed.options.uneven
        self._data_mark = data_mark(feed, feed.fetcher.data, self._uneven)
        self._checkpointer = Checkpointer(folder, parts, feed.meet())
        self._signals = self._checkpointer.signals
        self._loaded: Checkpoint | None = None  # kept until the job has continued from it
        self._is_save_due = False
        self._in_epochs = False
        self._has_run = False  # whether the loop has done more than look at the first batch
        self._applied = AppliedGradients(self._checkpointer.holdings.parts)
        self._undoing = contextlib.ExitStack()  # Closing this undoes all changes to the parts since they were restored.

    def open(self) -> Position | None:
        """Restore the state of the latest checkpoint, if there is one, and return its position."""
        self._loaded = self._open_folder()
        self._signals.listen()
        if self._loaded is None:
            return None
        if "position" not in self._loaded.extra:
            self.close()
            raise EpochwiseError(
                f"A plain loop can go on only from its own checkpoints, but {self._loaded.path} is an engine's. Give "
                "another directory."
            )
        self._checkpointer.restore_parts(self._loaded)
        self._restore_generators()
        self._note_restored()
        return read_position(self._extra["position"])

    def compare_finished_job(self) -> None:
        """Warn if a finished job had other data. No epoch is left, so no step would notice that."""
        if self._loaded is not None and self._checkpointer.control.rank == 0:
            marks = self._extra.get("data"), self._data_mark
            warn_of_other_data(self._feed, self._feed.fetcher.data, self._uneven, self._checkpointer.folder, marks)

    def epochs(self, numbers: range) -> Iterator[int]:
        self._in_epochs = True
        self._signals.listen()
        try:
            if self._loaded is not None and self._feed.position.epoch_done:
                self._restore_generators()
                self._loaded = None
            for number in numbers:
                before = self._feed.position.epoch - (not self._feed.position.epoch_done)
                yield number
                self._after_epochs_code(passes=self._feed.position.epoch - before)
        finally:
            self._in_epochs = False
            self._stop_listening()

    def before_first_step(self, loop: Loop) -> None:
        self._checkpointer.control = loop.epoch.run.control
        self._signals.listen()
        if self._loaded is not None and not self._in_epochs:
            self._check_epoch_count()
        if self._goes_on_in_epoch:
            self._undoing.close()  # The code at the top of the epoch has run a second time, and may have reset a sum.
            self._restore_generators()
            # Be ready to undo changes again, in case this loop is only a look at the first batch.
            self._note_restored()
            self._hazards.after_restart(loop)
            if (seen := self._extra.get("seen")) is not None and (self._is_free or loop.epoch.run.control.ranks == 1):
                loop.take_over(seen)
        if not self._has_run:
            self._checkpointer.watch(self._variables)

    def request(self) -> int:
        """The request to stop that this rank sends to the others after a step."""
        return self._signals.request()

    def before_step(self, loop: Loop, step: Step, *, is_last: bool) -> None:
        self._hazards.before_step(loop)
        if loop.begun > 0:
            self._go_on()
            is_at_interval = self._every is not None and self._feed.position.iteration % self._every == 0
            self._is_save_due |= is_last or is_at_interval or bool(signal_in(loop.signals))
        if self._is_save_due and not self._is_accumulating():
            self._hazards.before_save(loop)
            self._save(loop, signal_in(loop.signals) if loop.begun > 0 else self._agreed_signal())
        self._applied.begin_step()

    def before_end(self, loop: Loop) -> None:
        """Called when this rank has run all its steps, before it waits for the others."""

    def after_epoch(self, loop: Loop, *, counts: bool) -> None:
        if counts:
            self._go_on()
            self._is_save_due = True
        if self._in_epochs:
            return
        if not loop.was_left and (number := signal_in(loop.signals) or self._signals.heard()):
            self._signals.exit(number)  # The checkpoint from before the last step is the one to resume from.
        self._stop_listening()

    def close(self, *, failed: bool = False) -> None:
        number = self._signals.heard()
        self._applied.close()
        self._checkpointer.close()
        if number and not failed:
            self._signals.exit(number)

    @property
    def _extra(self) -> Mapping[str, Any]:
        assert self._loaded is not None
        return self._loaded.extra

    def _open_folder(self) -> Checkpoint | None:
        return self._checkpointer.open()

    @property
    def _goes_on_in_epoch(self) -> bool:
        return self._loaded is not None and not read_position(self._extra["position"]).epoch_done

    def _note_restored(self) -> None:
        if self._loaded is not None and self._goes_on_in_epoch:
            self._undoing.enter_context(self._checkpointer.undoing_changes(self._loaded))

    def _go_on(self) -> None:
        """Note that a step has run: changes to the parts are no longer undone, and the checkpoint's memory is freed."""
        self._loaded = None
        self._has_run = True
        self._undoing = contextlib.ExitStack()

    def _restore_generators(self) -> None:
        assert self._loaded is not None
        with own_turn():
            self._checkpointer.restore_generators(self._loaded)

    def _state(self, loop: Loop | None) -> dict[str, Any]:
        """What to save beside the parts. Inference in one process also saves its steps so far, which `gather` needs."""
        keeps_seen = self._checkpointer.control.ranks == 1 and not self._feed.options.networks
        return {"position": self._feed.state_dict(), "seen": loop.seen_so_far() if loop and keeps_seen else None}

    def _save(self, loop: Loop | None, signal: int) -> None:
        with own_turn():
            stepped = self._applied.stepped(self._checkpointer.control)
            self._checkpointer.save(self._state(loop) | {"data": self._data_mark}, stepped=stepped)
        self._is_save_due = False
        if signal:
            self._signals.exit(signal)

    def _is_accumulating(self) -> bool:
        return any(self._checkpointer.control.numbers(self._applied.is_accumulating(), "to save a checkpoint"))

    def _agreed_signal(self) -> int:
        return max(self._checkpointer.control.numbers(self._signals.heard(), "to save a checkpoint"))

    def _after_epochs_code(self, *, passes: int) -> None:
        if passes != 1:
            self._feed.opener.once.warn(
                f"With resume, each epoch of loader.epochs() must go through the loader once, but one has done so "
                f"{passes} times. A resumed job would miscount its epochs. Prepare another loader for other passes."
            )
        self._save(None, self._agreed_signal())

    def _stop_listening(self) -> None:
        """Give signals their usual effect outside the loop.

        If one has arrived, keep listening, so as to obey it later.
        """
        if not self._signals.heard():
            self._signals.close()

    def _check_epoch_count(self) -> None:
        position = self._feed.position
        done = position.epoch - 1
        containers = [part for part in self._parts.values() if isinstance(part, dict | list)]
        counters = {each for each in leaves_of(containers) if type(each) is int}
        counts_epochs = not counters.isdisjoint({done - 1, done, done + 1})
        # Under accumulation, the optimizer's steps are a whole fraction of the loader's.
        counts_steps = any(
            each == position.iteration + 1 or (each > 1 and position.iteration % each == 0) for each in counters
        )
        if done > 0 and not counts_epochs and not counts_steps:
            self._feed.opener.once.warn(
                f"The job goes on after {done} whole epochs, but a loop over range(n) would run n more. Loop over "
                "loader.epochs(n), or count epochs or steps in a dict that is among the parts."
            )


class FreeResumer(Resumer):
    """For `uneven="free"`: each rank saves its own progress, and none waits for another."""

    _is_free = True

    def __init__(
        self,
        feed: DataFeed,
        folder: Path,
        every: int | None,
        parts: Mapping[str, Any],
        variables: Variables,
        hazards: Hazards,
    ) -> None:
        super().__init__(feed, folder, every, parts, variables, hazards)
        self._progress = OwnProgress(self._checkpointer, every)

    def before_first_step(self, loop: Loop) -> None:
        super().before_first_step(loop)
        if not self._goes_on_in_epoch:
            self._progress.begin_epoch({"position": self._feed.state_dict()})

    def request(self) -> int:
        return 0

    def before_step(self, loop: Loop, step: Step, *, is_last: bool) -> None:
        self._hazards.before_step(loop)
        if loop.begun > 0:
            self._go_on()
        self._save_own(loop, is_due=self._progress.is_due(step.records))
        self._progress.count(step.records)

    def before_end(self, loop: Loop) -> None:
        self._save_own(loop, is_due=True)
        self._signals.close()  # While this rank waits for the others, a signal may end it at once.

    def after_epoch(self, loop: Loop, *, counts: bool) -> None:
        if self._in_epochs:
            self._signals.listen()
        super().after_epoch(loop, counts=counts)

    def _open_folder(self) -> Checkpoint | None:
        checkpoint = self._checkpointer.open(each_rank_writes=True)
        return None if checkpoint is None else self._progress.overlay(checkpoint)

    def _save_own(self, loop: Loop, *, is_due: bool) -> None:
        try:
            signal = self._progress.signal()
        except EpochwiseError:
            self._progress.save(self._state(loop))
            raise
        if is_due or signal:
            self._progress.save(self._state(loop))
        if signal:
            self._signals.exit(signal)

    def _state(self, loop: Loop | None) -> dict[str, Any]:
        return {"position": self._feed.state_dict(), "seen": loop and loop.seen_so_far()}
