"""Saves and restores one run of a trainer, at the points that the engine's adapter offers.

The position and the parts are restored once, before the handlers of STARTED. Those handlers run again, and in
mid-epoch so do those of EPOCH_STARTED. What they change of the saved state is undone, and then the metrics and the
random generators are restored.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ignite.engine import Engine, Events
from ignite.handlers import EarlyStopping

from epochwise.engines.adapter import Adapter
from epochwise.engines.hooks import EngineHooks
from epochwise.engines.internals import Fire, fire_plainly
from epochwise.order.steps import StopRequest
from epochwise.resume import format_1, format_2, records
from epochwise.resume.discovery import Inventory, referred_to_by
from epochwise.resume.starts import Starts
from epochwise.resume.validation import Validations
from epochwise.resume.values import Values
from epochwise.saving.checkpointer import Checkpoint, Checkpointer
from epochwise.saving.finished import data_mark, warn_of_other_data
from epochwise.saving.plain import checksum, drop, has_state, to_plain
from epochwise.saving.preemption import signal_in
from epochwise.step.step_loss import StepLoss
from epochwise.utils.messages import EpochwiseError, warn

Pending = tuple[str, str]  # an event's name, and the label of the first of its handlers that has yet to run


class Resumer(EngineHooks):
    _each_rank_saves = False

    def __init__(
        self, trainer: Engine, adapter: Adapter, folder: Path, every: int | None, given: Mapping[str, Any], built: Any
    ) -> None:
        self._trainer = trainer
        self._adapter = adapter
        self._feed = adapter.feed
        self._every = every
        self._control = adapter.feed.run.control
        self._given = given
        # Only ranks that run the same step can save together in mid-epoch.
        self._in_step = self._control.ranks == 1 or adapter.feed.run.in_lockstep
        if every is not None and not (self._in_step or self._each_rank_saves):
            raise EpochwiseError(
                f"To train with every={every}, ranks must keep in step, but they run with uneven='free'. Leave out "
                "either of the two."
            )
        inventory = Inventory(trainer, given)
        inventory.check()
        self._checkpointer = Checkpointer(
            folder, inventory.parts, self._control, generators=inventory.generators, left_out=inventory.left_out
        )
        self._signals = self._checkpointer.signals
        self._parts = parts = self._checkpointer.holdings.parts
        self._values = [part for part in parts.values() if isinstance(part, Values)]
        self._validations = Validations(trainer, self._control, self._signals)
        self._starts = Starts(trainer, parts, self._validations)
        self._data_mark = data_mark(self._feed, trainer.state.dataloader, self._feed.run.role.uneven)
        # `_pending` and `_last_step` come from the checkpoint, and are cleared once they have been used.
        self._pending: Pending | None = None
        self._last_step: dict[str, Any] = {}
        self._has_seen_a_batch = False
        self._checkpoint = self._checkpointer.open(  # The checkpoint is kept until the job has continued from it.
            each_rank_writes=self._each_rank_saves,
            classes=format_1.classes_in(parts),
            upgrade=lambda content: format_1.upgrade(content, parts, built),
        )

    def started(self, fire: Fire) -> None:
        self._signals.listen()
        if self._checkpoint is None:
            self._starts.fire_first(Events.STARTED, fire)
        else:
            self._resume(self._checkpoint, fire)
        for values in self._values:
            values.note_set_up()
        self._checkpointer.watch(lambda: referred_to_by(self._trainer))

    def epoch_started(self, fire: Fire) -> None:
        if self._checkpoint is None:
            return self._starts.fire_first(Events.EPOCH_STARTED, fire)
        with self._checkpointer.undoing_changes(self._checkpoint):
            return self._starts.fire_again(Events.EPOCH_STARTED, fire)

    def epoch_entered(self) -> None:
        if self._checkpoint is None:
            return
        self._go_on_from(self._checkpoint)
        if self._pending is not None and self._pending[0] == Events.ITERATION_COMPLETED.name:
            self.firing(Events.ITERATION_COMPLETED, lambda: fire_plainly(self._trainer, Events.ITERATION_COMPLETED))
        if not self._adapter.epoch_is_over:
            self._last_step = {}

    def firing(self, event: Any, fire: Fire) -> None:
        pending, self._pending = self._pending, None
        vars(self._trainer.state).update(self._last_step)
        if event == Events.EPOCH_COMPLETED:
            self._last_step = {}
        elif not self._in_step:
            return fire()
        start = pending[1] if pending else None
        with self._validations.watched(event, lambda label: self._save((event.name, label)), start):
            fire()
        if self._control.ranks > 1:
            self._feed.run.request_stop(self._signals.request())
        return None

    def settled(self, event: Any, stop: int) -> None:
        stop |= self._signals.request() if self._control.ranks == 1 else 0
        number = signal_in(stop)
        if event == Events.ITERATION_COMPLETED:
            self._note_first_batch()
            ends_run = stop & (StopRequest.END_RUN | StopRequest.SKIP_COMPLETED)
            # No save is made here. The epoch's end saves and obeys any signal, and it is next if a handler has ended
            # the epoch.
            if not self._in_step or (stop & StopRequest.OF_ENGINE and not ends_run):
                return self._feed.run.request_stop(stop & ~StopRequest.OF_ENGINE)
            state = self._trainer.state
            if not (state.iteration == state.max_iters or self._is_due() or number or ends_run):
                return None
        self._save(None)
        return self._signals.exit(number) if number else None

    def close(self, *, failed: bool) -> None:
        try:
            if (number := self._signals.heard()) and not failed:  # A signal has arrived after the last checkpoint.
                self._signals.exit(number)
        finally:
            self._checkpointer.close()

    def _is_due(self) -> bool:
        return self._every is not None and self._trainer.state.iteration % self._every == 0

    def _save(self, pending: Pending | None) -> None:
        """Save a checkpoint. This is a collective."""
        self._checkpointer.save(self._extra(pending), stepped=self._adapter.stepped)

    def _notes(self) -> dict[str, Any]:
        """What this rank saves about its handlers and its last step. `_take_notes` reads it after a resume."""
        state = self._trainer.state
        return {
            "starts": self._starts.observed,
            "batch": records.outline(state.batch),
            "output": records.outline_with_losses(state.output, state.batch),
        }

    def _extra(self, pending: Pending | None) -> dict[str, Any]:
        self._look_for_records()
        step_loss = vars(self._trainer.state).get("step_loss")
        return {
            "trainer": self._adapter.exact_state(epoch_open=pending is not None),
            "pending": pending,
            "by rank": self._control.exchange(to_plain(self._notes())),
            "step loss": float(step_loss) if isinstance(step_loss, StepLoss) else None,
            "data": self._data_mark,
            **self._metrics(pending),
        }

    def _note_first_batch(self) -> None:
        """Look for copies of the first batch now, because a later save could no longer recognise them."""
        if not self._has_seen_a_batch:
            self._has_seen_a_batch = True
            self._look_for_records()

    def _look_for_records(self) -> None:
        for values in self._values:
            values.look_for_records()

    def _metrics(self, pending: Pending | None) -> dict[str, Any]:
        """What the metrics have seen in this epoch, if they have yet to give their results."""
        is_open = pending is not None or not self._feed.position.epoch_done
        if pending is not None and pending[0] == Events.EPOCH_COMPLETED.name:
            is_open = any(self._control.numbers(self._validations.candidates[pending[0]][pending[1]].has_metrics_after))
        metrics = self._adapter.save_metrics(epoch_open=is_open)
        owners = self._adapter.metric_owners()
        lacking = []
        for name, whole in list(metrics["pooled"].items()):
            is_asked_for = any(owners[name] is each for each in self._given.values())
            if not is_asked_for and (allowed := records.without_records(owners[name], whole)) is not whole:
                lacking.append(name)
                del metrics["pooled"][name]
                if allowed is not None:
                    metrics["pooled"][name] = allowed
        return {"metrics": to_plain(metrics, drop), "metrics that lack records": lacking}

    def _resume(self, checkpoint: Checkpoint, fire: Fire) -> None:
        self._take_notes(checkpoint)
        self._restore_position(checkpoint)
        self._checkpointer.restore_parts(checkpoint)
        self._trainer.logger.info(
            f"epochwise: resuming from {self._checkpointer.folder} at iteration {self._trainer.state.iteration}"
        )
        stoppers = [part.thing for part in self._parts.values() if isinstance(part.thing, EarlyStopping)]
        has_stopped = self._pending is None and any(each.counter >= each.patience for each in stoppers)
        if (has_stopped or self._adapter.counters.is_done()) and self._control.rank == 0:
            data = self._trainer.state.dataloader
            marks = (checkpoint.extra.get("data"), self._data_mark)
            warn_of_other_data(self._feed, data, self._feed.run.role.uneven, self._checkpointer.folder, marks)
        position = self._mark_of_position()
        with self._checkpointer.undoing_changes(checkpoint):
            self._starts.fire_again(Events.STARTED, fire)
            if self._mark_of_position() != position:  # A handler has loaded a checkpoint of its own.
                self._restore_position(checkpoint)
        vars(self._trainer.state).update(self._last_step)
        if has_stopped:
            self._trainer.terminate()
        if self._feed.position.epoch_done:
            self._go_on_from(checkpoint)
            self._last_step = {}

    def _take_notes(self, checkpoint: Checkpoint) -> None:
        """Read which handlers had run before the checkpoint, and rebuild the last step for those that had not."""
        extra, devices = checkpoint.extra, self._checkpointer.devices
        self._pending = extra.get("pending")
        if checkpoint.format < 3:
            self._last_step = extra.get("last step", {})
            user_keys = {name: extra["trainer"].get(name) for name in self._trainer.state_dict_user_keys}
            checkpoint.content["parts"].setdefault("values", to_plain(user_keys, drop))
            if self._pending is not None:
                event, label = self._pending
                self._pending = event, format_2.label_today(label, self._validations.candidates[event])
            return
        own = extra["by rank"][self._control.rank if self._control.rank < len(extra["by rank"]) else 0]
        self._starts.observed = own["starts"]
        for name in ("batch", "output"):
            asked_for = name in extra["trainer"]  # through `state_dict_user_keys`
            self._last_step[name] = extra["trainer"][name] if asked_for else records.blank(own[name], devices)
        if (loss := extra["step loss"]) is not None:
            self._last_step["step_loss"] = StepLoss(lambda: loss)

    def _restore_position(self, checkpoint: Checkpoint) -> None:
        state = self._trainer.state
        # Keep this job's limits, because it may ask for more epochs than the one that saved.
        limits = {"max_epochs": state.max_epochs, "max_iters": state.max_iters}
        saved = {name: None if name in limits else each for name, each in checkpoint.extra["trainer"].items()}
        own_parts = {name: each for name, each in vars(state).items() if name in saved and has_state(each)}
        self._trainer.load_state_dict(saved | own_parts)
        vars(state).update(limits)

    def _mark_of_position(self) -> tuple[int, int, int]:
        state = self._trainer.state
        return state.epoch, state.iteration, checksum(to_plain(self._adapter.exact_state(epoch_open=False), drop))

    def _go_on_from(self, checkpoint: Checkpoint) -> None:
        """Restore the metrics and the random generators, once no repeated handler can reset them or draw from them."""
        self._checkpoint = None
        self._restore_metrics(checkpoint)
        self._checkpointer.restore_generators(checkpoint)

    def _restore_metrics(self, checkpoint: Checkpoint) -> None:
        extra = checkpoint.extra
        lacking = extra.get("metrics that lack records", [])
        if "metrics" in extra:
            is_whole = all(name in extra["metrics"]["pooled"] for name in lacking)
            self._adapter.resume_metrics(extra["metrics"], is_whole=is_whole, is_on_devices=checkpoint.format >= 3)
        if lacking and self._control.rank == 0:
            warn(
                f"A checkpoint holds no record's content, so for this one epoch {', '.join(map(repr, lacking))} lacks "
                "the names or images of the records from before the resume. To have them saved, add it to parts=."
            )
