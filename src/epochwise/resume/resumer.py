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
from epochwise.resume.files import CheckpointFiles
from epochwise.resume.plain import from_plain, to_plain
from epochwise.resume.preemption import Preemption
from epochwise.resume.progress import load_generators, open_gradients, save_generators
from epochwise.resume.shards import load_shards, remove_shards, save_shards
from epochwise.resume.validation import Validations
from epochwise.utils.messages import EpochwiseError, summary

_REQUESTS: dict[int, int] = {signal.SIGTERM: StopRequest.SIGTERM, signal.SIGINT: StopRequest.SIGINT}


class Resumer(Companion):
    def __init__(
        self, trainer: Engine, adapter: Adapter, folder: Path, every: int | None, given: Mapping[str, Any], built: Any
    ) -> None:
        self._trainer, self._adapter, self._feed, self._every = trainer, adapter, adapter.feed, every
        self._control, self._folder, self._files = adapter.feed.run.control, folder, CheckpointFiles(folder)
        self._in_step = self._control.ranks == 1 or adapter.feed.run.in_lockstep  # so it can save in mid-epoch
        if every is not None and not self._in_step:
            raise EpochwiseError(f"every={every} needs ranks that keep in step, but they run with uneven='free'.")
        self._inventory = Inventory(trainer, given)
        self._inventory.check()
        self._preemption = Preemption()
        self._validations = Validations(trainer, self._control, self._preemption)
        self._shards: list[str | None] = []  # of the checkpoints that are kept
        self._checkpoint = self._read(built)  # until the job has gone on from it

    def started(self, fire: Fire) -> None:
        self._preemption.listen()
        if self._checkpoint is None:
            with self._validations.watched(Events.STARTED, lambda label: None):
                return fire()
        self._restore(position=True)
        with self._validations.left_out(Events.STARTED):
            fire()
        self._restore(position=True)  # a handler may have loaded pretrained weights
        state, stoppers = self._trainer.state, [part.thing for part in self._inventory.parts.values()]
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
        vars(self._trainer.state).update(from_plain(checkpoint.get("last step", {})))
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
        self._preemption.close()
        if number and not failed:  # it came after the last checkpoint
            self._preemption.exit(number)

    def _save(self, pending: tuple[str, str] | None) -> None:
        """All ranks take part, and rank 0 writes. `pending` is the event and handler that have yet to run."""
        control, state, failure = self._control, self._trainer.state, None
        for part in self._inventory.optimizers:
            part.gradients = {} if id(part.thing) in self._adapter.stepped else open_gradients(part, control)
        states = {name: part.save() for name, part in self._inventory.parts.items()}
        states, shards = save_shards(states, self._folder, control)
        checkpoint: dict[str, Any] = {"parts": states, "shards": shards, "pending": pending}
        checkpoint["trainer"] = to_plain(self._adapter.checkpoints.exact(epoch_open=pending is not None))
        checkpoint["generators"] = control.exchange(save_generators(self._inventory.generators))
        is_open = bool(pending) or not self._feed.position.epoch_done
        checkpoint["metrics"] = to_plain(self._adapter.save_metrics(epoch_open=is_open), lossy=True)
        if pending or (is_open and self._adapter.epoch_is_over):  # handlers that read these have yet to run
            checkpoint["last step"] = to_plain({"batch": state.batch, "output": state.output}, lossy=True)
        if control.rank == 0:
            try:
                self._files.write(checkpoint)
                self._shards = [*self._shards[-1:], shards]
                remove_shards(self._folder, keep=self._shards)
            except EpochwiseError as error:
                failure = error
        if reason := control.exchange(failure and summary(failure))[0]:
            raise failure or EpochwiseError(reason)

    def _read(self, built: Mapping[str, Any]) -> dict[str, Any] | None:
        parts = self._inventory.parts
        for path, checkpoint in self._files.read(format_1.classes_in(parts)):
            if checkpoint["format"] == 1:
                checkpoint = format_1.upgrade(checkpoint, parts, built)
            if lacking := [name for name in parts if name not in checkpoint["parts"] and not parts[name].is_optional]:
                raise EpochwiseError(
                    f"{path} holds no state for {', '.join(map(repr, lacking))}, which would start afresh in the "
                    f"middle of training. It holds {', '.join(map(repr, checkpoint['parts']))}. Build the job as it "
                    f"was, or go on without that state by passing parts={{{lacking[0]!r}: None}}."
                )
            self._shards = [shards := checkpoint.get("shards")]
            try:
                return checkpoint | {"parts": load_shards(checkpoint["parts"], parts, shards and self._folder / shards)}
            except OSError as error:
                self._files.reject(path, error)
        return None

    def _restore(self, *, position: bool) -> None:
        checkpoint, state = self._checkpoint, self._trainer.state
        assert checkpoint is not None
        if position:
            limits = {"max_epochs": state.max_epochs, "max_iters": state.max_iters}  # the job may ask for more by now
            saved = from_plain(checkpoint["trainer"])
            self._trainer.load_state_dict({name: None if name in limits else each for name, each in saved.items()})
            vars(state).update(limits)
        for name, part in self._inventory.parts.items():
            try:
                if checkpoint["parts"].get(name) is not None:
                    part.load(checkpoint["parts"][name])
            except (RuntimeError, ValueError, KeyError) as error:
                raise EpochwiseError(
                    f"The state of {name!r} in {self._folder} does not fit this job. Build the job as it was, or give "
                    f"another directory to start afresh. {summary(error)}"
                ) from error
        if "metrics" in checkpoint:
            self._adapter.resume_metrics(from_plain(checkpoint["metrics"]))
        if "generators" in checkpoint:
            load_generators(checkpoint["generators"], self._inventory.generators, self._control.rank, state.iteration)
