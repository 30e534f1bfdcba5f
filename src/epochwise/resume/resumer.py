"""Saves and restores one run of a trainer, at the points that the engine's adapter offers."""

import signal
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ignite.engine import Engine, Events
from ignite.handlers import EarlyStopping

from epochwise.engines.adapter import Adapter
from epochwise.engines.companion import Companion
from epochwise.engines.internals import Fire, fire_plainly
from epochwise.order.steps import StopRequest
from epochwise.resume import format_1
from epochwise.resume.discovery import Inventory
from epochwise.resume.validation import Validations
from epochwise.saving.checkpointer import Checkpointer
from epochwise.saving.plain import drop, to_plain
from epochwise.utils.messages import EpochwiseError

_REQUESTS: dict[int, int] = {signal.SIGTERM: StopRequest.SIGTERM, signal.SIGINT: StopRequest.SIGINT}


class Resumer(Companion):
    def __init__(
        self, trainer: Engine, adapter: Adapter, folder: Path, every: int | None, given: Mapping[str, Any], built: Any
    ) -> None:
        self._trainer, self._adapter, self._feed, self._every = trainer, adapter, adapter.feed, every
        self._control, self._folder = adapter.feed.run.control, folder
        self._in_step = self._control.ranks == 1 or adapter.feed.run.in_lockstep  # so it can save in mid-epoch
        if every is not None and not self._in_step:
            raise EpochwiseError(f"every={every} needs ranks that keep in step, but they run with uneven='free'.")
        inventory = Inventory(trainer, given)
        inventory.check()
        self._checkpointer = Checkpointer(
            folder, inventory.parts, self._control, generators=inventory.generators, left_out=inventory.left_out
        )
        self._parts = parts = self._checkpointer.holdings.parts
        self._preemption = self._checkpointer.signals
        self._validations = Validations(trainer, self._control, self._preemption)
        self._saved = self._checkpointer.open(
            classes=format_1.classes_in(parts), upgrade=lambda content: format_1.upgrade(content, parts, built)
        )
        self._checkpoint = self._saved.extra if self._saved else None  # until the job has gone on from it

    def started(self, fire: Fire) -> None:
        self._preemption.listen()
        if self._checkpoint is None:
            with self._validations.watched(Events.STARTED, lambda label: None):
                return fire()
        self._restore(position=True)
        with self._validations.left_out(Events.STARTED):
            fire()
        self._restore(position=True)  # a handler may have loaded pretrained weights
        state, stoppers = self._trainer.state, [part.thing for part in self._parts.values()]
        self._trainer.logger.info(f"epochwise: resuming from {self._folder} at iteration {state.iteration}")
        stopped = any(isinstance(each, EarlyStopping) and each.counter >= each.patience for each in stoppers)
        if stopped and not self._checkpoint.get("pending"):
            self._trainer.terminate()
        if self._feed.position.epoch_done:
            self._checkpoint = None
        return None

    def epoch_started(self, fire: Fire) -> None:
        if self._checkpoint is None:
            return fire()
        with self._validations.left_out(Events.EPOCH_STARTED):
            return fire()

    def epoch_entered(self) -> None:
        """The checkpoint already holds all that the handlers of this epoch's start have just done again."""
        if (checkpoint := self._checkpoint) is None:
            return
        self._restore(position=False)
        event = (checkpoint.get("pending") or [None])[0]
        if event == Events.ITERATION_COMPLETED.name:
            self.firing(Events.ITERATION_COMPLETED, lambda: fire_plainly(self._trainer, Events.ITERATION_COMPLETED))
        if not self._adapter.epoch_is_over:
            self._checkpoint = None

    def firing(self, event: Any, fire: Fire) -> None:
        checkpoint = self._checkpoint or {}
        pending_event, label = checkpoint.pop("pending", None) or (None, None)
        vars(self._trainer.state).update(checkpoint.get("last step", {}))
        if event == Events.EPOCH_COMPLETED:
            self._checkpoint = None
        elif not self._in_step:
            return fire()
        with self._validations.watched(event, lambda label: self._save((event.name, label)), pending_event and label):
            fire()
        if self._control.ranks > 1:
            self._feed.run.request_stop(_REQUESTS.get(self._preemption.heard(), 0))
        return None

    def settled(self, event: Any, stop: int) -> None:
        stop |= _REQUESTS.get(self._preemption.heard(), 0) if self._control.ranks == 1 else 0
        number = next((number for number, request in _REQUESTS.items() if stop & request), 0)
        if event == Events.ITERATION_COMPLETED:
            ends_run = stop & (StopRequest.END_RUN | StopRequest.SKIP_COMPLETED)
            if not self._in_step or (stop & StopRequest.OF_ENGINE and not ends_run):  # the epoch's end follows at once
                return self._feed.run.request_stop(stop & ~StopRequest.OF_ENGINE)
            state = self._trainer.state
            due = state.iteration == state.max_iters or (self._every and state.iteration % self._every == 0)
            if not (due or number or ends_run):
                return None
        self._save(None)
        return self._preemption.exit(number) if number else None

    def close(self, *, failed: bool) -> None:
        number = self._preemption.heard()
        self._checkpointer.close()
        if number and not failed:  # it came after the last checkpoint
            self._preemption.exit(number)

    def _save(self, pending: tuple[str, str] | None) -> None:
        """All ranks take part, and rank 0 writes. `pending` is the event and handler that have yet to run."""
        state = self._trainer.state
        checkpoint: dict[str, Any] = {"pending": pending}
        checkpoint["trainer"] = self._adapter.checkpoints.exact(epoch_open=pending is not None)
        is_open = bool(pending) or not self._feed.position.epoch_done
        checkpoint["metrics"] = to_plain(self._adapter.save_metrics(epoch_open=is_open), drop)
        if pending or (is_open and self._adapter.epoch_is_over):  # handlers that read these have yet to run
            checkpoint["last step"] = to_plain({"batch": state.batch, "output": state.output}, drop)
        self._checkpointer.save(checkpoint, stepped=self._adapter.stepped)

    def _restore(self, *, position: bool) -> None:
        checkpoint, state = self._checkpoint, self._trainer.state
        assert checkpoint is not None and self._saved is not None
        if position:
            limits = {"max_epochs": state.max_epochs, "max_iters": state.max_iters}  # the job may ask for more by now
            saved = checkpoint["trainer"]
            self._trainer.load_state_dict({name: None if name in limits else each for name, each in saved.items()})
            vars(state).update(limits)
        self._checkpointer.restore_parts(self._saved)
        if "metrics" in checkpoint:
            self._adapter.resume_metrics(checkpoint["metrics"])
        self._checkpointer.restore_generators(self._saved)
