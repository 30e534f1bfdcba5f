"""Saves and restores an engine that evaluates with `uneven="free"`, case by case.

Several ranks save one checkpoint together when the epoch begins, and then each keeps its progress in a file of its own.
A job with a single rank saves whole checkpoints, so that any number of ranks can resume from them.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ignite.engine import Engine, Events
from ignite.handlers import EpochOutputStore

from epochwise.engines.adapter import Adapter
from epochwise.engines.internals import Fire, all_handlers
from epochwise.order.steps import StopRequest
from epochwise.resume import records
from epochwise.resume.resumer import Pending, Resumer
from epochwise.saving.checkpointer import Checkpoint
from epochwise.saving.optimizers import Optimizer
from epochwise.saving.own_progress import OwnProgress
from epochwise.saving.parts import Network
from epochwise.saving.plain import drop, to_plain
from epochwise.utils.messages import EpochwiseError, warn


class EvaluationResumer(Resumer):
    _each_rank_saves = True

    def __init__(
        self, engine: Engine, adapter: Adapter, folder: Path, every: int | None, given: Mapping[str, Any], built: Any
    ) -> None:
        super().__init__(engine, adapter, folder, every, given, built)
        is_trained = any(isinstance(part, Optimizer) for part in self._parts.values())
        constant = [name for name, part in self._parts.items() if isinstance(part, Network) and not is_trained]
        self._progress = OwnProgress(self._checkpointer, every, constant)
        owners = adapter.metric_owners()
        self._metric_names = sorted(owners)
        stores = [("EpochOutputStore", each) for each in all_handlers(engine) if isinstance(each, EpochOutputStore)]
        asked_for = {id(each) for each in given.values()}
        self._not_asked_for = [(name, each) for name, each in (*owners.items(), *stores) if id(each) not in asked_for]
        self._keeps_progress = True
        self._largest_batch = 0
        if self._checkpoint is not None:
            own = self._progress.overlay(self._checkpoint)
            # If a metric was added since the save, it has seen none of this rank's cases, so they must run again.
            if own.extra.get("metric names") == self._metric_names:
                self._checkpoint = own

    def started(self, fire: Fire) -> None:
        self._check_collectors()
        super().started(fire)

    def epoch_entered(self) -> None:
        goes_on = self._checkpoint is not None and self._progress.has_begun
        super().epoch_entered()
        if self._control.ranks > 1 and not goes_on:
            self._progress.begin_epoch(self._extra(None))

    def steps_done(self) -> None:
        if self._control.ranks > 1:
            self._save_and_obey(is_due=True)
            self._signals.close()  # While this rank waits for the others, a signal may end it at once.

    def firing(self, event: Any, fire: Fire) -> None:
        self._signals.listen()
        super().firing(event, fire)

    def settled(self, event: Any, stop: int) -> None:
        if event != Events.ITERATION_COMPLETED:
            return super().settled(event, stop)
        self._check_collectors()
        self._progress.count(self._adapter.latest_records)
        self._largest_batch = max(self._largest_batch, self._adapter.latest_records)
        if self._control.ranks == 1 and self._keeps_progress:
            return super().settled(event, stop)
        state = self._trainer.state
        if stop & StopRequest.OF_ENGINE or state.iteration == state.max_iters:
            return None  # This step is not saved, so that it ends the epoch again after a resume.
        self._note_first_batch()
        return self._save_and_obey(is_due=self._is_due())

    def _is_due(self) -> bool:
        return self._progress.is_due(self._largest_batch)

    def _save(self, pending: Pending | None) -> None:
        """Save a whole checkpoint, except one that would hold only rank 0's position, or lack what a metric needs."""
        if pending is None or (self._control.ranks == 1 and self._keeps_progress):
            super()._save(pending)
            self._progress.note_saved()

    def _save_and_obey(self, *, is_due: bool) -> None:
        try:
            number = self._progress.signal()
            if not number:
                self._control.look_for_failure()
        except EpochwiseError:
            self._save_own()
            raise
        if is_due or number:
            self._save_own()
        if number:
            self._signals.exit(number)

    def _save_own(self) -> None:
        if not self._keeps_progress:
            return
        self._look_for_records()
        self._progress.save(
            {
                "trainer": self._adapter.exact_state(epoch_open=True),
                "by rank": [to_plain(self._notes())],
                "own metrics": to_plain(self._adapter.save_own_metrics(), drop),
                "metric names": self._metric_names,
            }
        )

    def _restore_metrics(self, checkpoint: Checkpoint) -> None:
        if "own metrics" in checkpoint.extra:
            self._adapter.resume_own_metrics(checkpoint.extra["own metrics"])
        else:
            super()._restore_metrics(checkpoint)

    def _check_collectors(self) -> None:
        """Scores and files must cover all cases, so progress is kept only if all that collects them can be saved."""
        withheld = sorted({name for name, owner in self._not_asked_for if records.collects_records(owner)})
        if not withheld or not self._keeps_progress:
            return
        self._keeps_progress = False
        rule = (
            f"A checkpoint holds no record's content unless you ask, but {', '.join(map(repr, withheld))} needs the "
            "names or images of all cases"
        )
        remedy = f"To have them saved, pass parts={{{withheld[0]!r}: that_object}} to ResumeHandler."
        if self._every is not None and self._control.ranks > 1:
            raise EpochwiseError(f"{rule}, so every={self._every} cannot keep each rank's progress. {remedy}")
        if self._control.rank == 0:
            warn(f"{rule}, so after a stop this evaluation starts its epoch again. {remedy}")
