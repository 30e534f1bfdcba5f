"""`ResumeHandler`: tells the saving policy where an engine stands, and brings the engine back there.

The position and the parts are restored before the handlers of STARTED. Those handlers run again, and in mid-epoch so do
those of EPOCH_STARTED. What they change of the saved state is undone, and then the metrics are restored.
"""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Protocol

from ignite.engine import Engine, Events
from ignite.handlers import EarlyStopping, EpochOutputStore
from ignite.metrics import EpochMetric
from monai.handlers import ClassificationSaver, MetricsSaver

from epochwise.engines.counters import Counters
from epochwise.engines.internals import (
    Fire,
    all_handlers,
    fire_plainly,
    handlers_on,
    own_step,
    owner_of,
    rerouted,
    skip,
)
from epochwise.engines.inventory import SAVERS, engines_in, state_of
from epochwise.engines.metrics import EpochMetrics
from epochwise.engines.starts import Starts, name_of
from epochwise.engines.values import Values, holds_numbers_only
from epochwise.feed.feed import DataFeed
from epochwise.formats.plain import has_state
from epochwise.formats.resume import Job, Place
from epochwise.order.steps import Step, StopRequest
from epochwise.saving.cases import CaseProgress
from epochwise.saving.checkpointer import Checkpointer
from epochwise.saving.optimizers import Optimizer
from epochwise.saving.parts import Network
from epochwise.saving.policy import FirstStepIsNext, Policy
from epochwise.saving.preemption import signal_in
from epochwise.saving.weights import checksums_of, require_same_weights, weights_in
from epochwise.utils.events import emit
from epochwise.utils.messages import EpochwiseError, warn
from epochwise.utils.walk import leaves_of


class Host(Protocol):
    """The engine's adapter."""

    feed: DataFeed
    counters: Counters

    def exact_state(self) -> Mapping[str, object]: ...

    def epoch_metrics(self) -> EpochMetrics: ...


class EngineSaver:
    """Saves and restores one run of an engine. Its adapter calls the public methods in their order here."""

    def __init__(
        self,
        engine: Engine,
        host: Host,
        folder: Path,
        every: int | None,
        given: Mapping[str, object],
        fresh: Collection[str],
        config: Mapping[str, object],
    ) -> None:
        self._engine = engine
        self._host = host
        self._run = run = host.feed.run
        self._asked_for = {id(each) for each in given.values()}
        self._infers = run.role.uneven == "free" and not run.role.trains
        saves_in_epoch = self._infers or run.in_lockstep or run.control.ranks == 1
        if every is not None and not saves_in_epoch:
            raise EpochwiseError(
                f"To train with every={every}, ranks must keep in step, but they run with uneven='free'. Leave out "
                "either of the two."
            )
        state = state_of(engine, given)
        self._values = [part for part in state.parts.values() if isinstance(part, Values)]
        # An inference's networks are the script's own. They are compared with those of the checkpoint, and not saved.
        is_fixed = self._infers and not state.things(Optimizer)
        self._fixed = state.things(Network) if is_fixed else {}
        state.left_out += map(state.parts.pop, self._fixed)
        self._networks = [*self._fixed.values(), *(run.role.networks if is_fixed else ())]
        self._weights: set[int] = set()
        self._starts = Starts(engine, state)
        self._unfired: tuple[str, int] | None = None
        self._has_stepped = False  # since the run began, or since the end of the last epoch was saved
        self._last_step: dict[str, object] = {}  # the batch and the output, which an old checkpoint brings back
        self._has_checked_values = False
        metrics = host.epoch_metrics()
        stores = [("EpochOutputStore", each) for each in all_handlers(engine) if isinstance(each, EpochOutputStore)]
        self._collectors = [each for each in (*metrics.owners.items(), *stores) if id(each[1]) not in self._asked_for]
        job = Job(handlers=_handlers_of(engine), metric_devices=metrics.device_types(), config=config)
        self._checkpointer = Checkpointer(folder, state, run.control, fresh)
        self._cases = (
            CaseProgress(self._checkpointer, host.feed, metrics.joined, engine.state.max_epochs)
            if self._infers
            else None
        )
        self._policy = Policy(self._checkpointer, job, every, self._cases, by_engine=True)
        self._policy.saves_in_epoch = saves_in_epoch

    @property
    def by_case(self) -> CaseProgress | None:
        return self._policy.by_case

    def started(self, fire: Fire) -> None:
        self._check_collectors()
        if (loaded := self._checkpointer.loaded) is None:
            self._starts.fire_first(Events.STARTED, fire)
        else:
            self._resume(loaded["place"], fire)
        for values in self._values:
            values.note_set_up()
        emit(FirstStepIsNext(self._checkpointer.state, (own_step(self._engine), *all_handlers(self._engine))))

    def epoch_started(self, fire: Fire) -> None:
        self._policy.before_epoch()
        if self._checkpointer.loaded is None:
            self._starts.fire_first(Events.EPOCH_STARTED, fire)
        else:
            self._starts.fire_again(Events.EPOCH_STARTED, fire)

    def epoch_entered(self) -> bool:
        """Called after the metrics have been reset. Returns whether it has given them all that they had seen."""
        self._take_weights()
        if (loaded := self._checkpointer.loaded) is None:
            self._policy.before_fetching(resumes=False)
            self._policy.begin_epoch(self._place)
            return False
        self._checkpointer.undo_changes()
        self._last_step = {name: getattr(self._engine.state, name) for name in ("batch", "output")}
        self._policy.before_fetching(resumes=True)
        if self._cases is not None:
            self._cases.go_on()
        are_whole = self._restore_metrics(loaded["place"])
        if not loaded["place"].get("is_fetched"):
            self._checkpointer.loaded = None
        self._fire_rest(Events.ITERATION_COMPLETED, lambda: fire_plainly(self._engine, Events.ITERATION_COMPLETED))
        return are_whole

    def before_step(self, step: Step, *, is_last: bool) -> None:
        if self._checkpointer.loaded is not None:  # The handlers of GET_BATCH_STARTED have run a second time.
            self._checkpointer.undo_changes()
            self._checkpointer.loaded = None
        self._policy.before_step(
            self._own_place if self._policy.apart else lambda: self._place() | {"is_fetched": True},
            steps=self._engine.state.iteration if self._has_stepped else None,
            cases=step.records,
            is_last=is_last and not self._infers,
            signal=0 if self._run.in_lockstep else self._policy.signals.heard(),
        )
        self._has_stepped = True

    def pass_on_signal(self) -> None:
        """Called after a step's handlers, before the ranks agree on whether to stop."""
        if self._run.in_lockstep:
            self._run.request_stop(self._policy.signals.request())

    def after_step(self, stop: int, *, was_last: bool) -> None:
        self._check_collectors()
        if not self._has_checked_values:  # A value that cannot be saved is an error now, and not an epoch later.
            self._has_checked_values = True
            for values in self._values:
                values.save()
        state = self._engine.state
        ends_run = stop & (StopRequest.END_RUN | StopRequest.SKIP_COMPLETED) or state.iteration == state.max_iters
        # A job that stops here need not wait for its next batch.
        stops = ends_run or (signal_in(stop) if self._run.in_lockstep else self._policy.signals.heard())
        if stops and not was_last and self._policy.saves_in_epoch and not self._policy.apart:
            self._policy.save(self._place)

    def after_steps(self) -> None:
        self._policy.after_steps(lambda: self._own_place() | {"is_fetched": False})

    def epoch_completed(self, fire: Fire) -> None:
        self._checkpointer.loaded = None
        self._policy.signals.listen()
        if not self._has_stepped:  # Ignite 0.5.0 clears both when it asks for a batch, even if none is left.
            vars(self._engine.state).update(self._last_step)
        self._last_step = {}
        if not self._fire_rest(Events.EPOCH_COMPLETED, fire):
            fire()

    def after_epoch(self) -> None:
        self._has_stepped = False
        self._policy.before_epoch()
        self._policy.save(self._place, ends_job=self._host.counters.is_done())

    def close(self, *, failed: bool) -> None:
        self._policy.close(failed=failed)

    def _take_weights(self) -> None:
        """Call it after the handlers that may load the weights."""
        self._weights = checksums_of(weights_in(*dict.fromkeys(self._networks)))
        if (loaded := self._checkpointer.loaded) is not None:
            held = leaves_of([loaded["parts"].get(name) for name in self._fixed])
            saved = loaded["place"].get("weights") or checksums_of(held)
            require_same_weights(self._weights, saved, self._checkpointer.folder.path)

    def _place(self) -> Place:
        """Where all ranks stand. This is a collective."""
        metrics = self._host.epoch_metrics()
        saved, incomplete = metrics.state_dict(epoch_open=not self._host.feed.position.epoch_done), []
        for name, whole in list(saved["pooled"].items()):
            owner = metrics.owners[name]
            if id(owner) in self._asked_for:
                continue
            if isinstance(owner, SAVERS) and (count := len(whole["_filenames"])):
                incomplete.append(name)
                saved["pooled"][name] = whole | {
                    "_filenames": [f"record {at} before the resume" for at in range(count)]
                }
            elif isinstance(owner, EpochMetric) and any(row.ndim > 2 for rows in whole.values() for row in rows):
                incomplete.append(name)
                del saved["pooled"][name]
        return Place(
            weights=sorted(self._weights),
            sources=self._host.feed.sources(self._run.control),
            trainer=self._host.exact_state(),
            starts=self._run.control.exchange(self._starts.notes),
            metrics=saved,
            incomplete_metrics=incomplete,
        )

    def _own_place(self) -> Place:
        metrics = self._host.epoch_metrics()
        return Place(
            trainer=self._host.exact_state(),
            is_fetched=True,
            starts=[self._starts.notes],
            own_metrics=metrics.own_state(),
            metric_names=sorted(metrics.owners),
        )

    def _resume(self, place: Place, fire: Fire) -> None:
        engine, checkpointer = self._engine, self._checkpointer
        self._unfired = place.get("unfired")
        if everyone := place.get("starts"):
            self._starts.notes = (everyone[self._run.control.rank :] or everyone)[0]
        self._restore_position(place)
        checkpointer.restore()
        engine.logger.info(f"epochwise: resuming from {checkpointer.folder.path} at iteration {engine.state.iteration}")
        stoppers = [each.thing for each in checkpointer.state.parts.values() if isinstance(each.thing, EarlyStopping)]
        has_stopped = self._unfired is None and any(each.counter >= each.patience for each in stoppers)
        if has_stopped or self._host.counters.is_done():
            self._policy.report_finished()
        position, counters = self._host.feed.position, (engine.state.epoch, engine.state.iteration)
        self._starts.fire_again(Events.STARTED, fire)
        # A handler may have loaded a checkpoint of its own.
        if self._host.feed.position is not position or (engine.state.epoch, engine.state.iteration) != counters:
            self._restore_position(place)
        checkpointer.undo_changes()
        if has_stopped:
            engine.terminate()
        if self._host.feed.position.epoch_done:
            if self._host.counters.is_done():
                self._take_weights()
            self._restore_metrics(place)
            checkpointer.loaded = None

    def _restore_position(self, place: Place) -> None:
        state, saved = self._engine.state, place["trainer"]
        # Keep this job's limits, because it may ask for more epochs than the one that saved.
        limits = {"max_epochs": state.max_epochs, "max_iters": state.max_iters}
        own_parts = {name: each for name, each in vars(state).items() if name in saved and has_state(each)}
        # A key that the script has gained since the checkpoint keeps its value.
        gained = {name: getattr(state, name, None) for name in self._engine.state_dict_user_keys}
        self._engine.load_state_dict(
            gained | {name: None if name in limits else saved[name] for name in saved} | own_parts
        )
        vars(state).update(limits)
        if self._cases is not None:
            self._host.feed.restore(self._cases.start_from(self._host.feed.position))
        self._host.feed.restore_source(place.get("sources", []), self._run.control)

    def _restore_metrics(self, place: Place) -> bool:
        if "own_metrics" in place:
            self._host.epoch_metrics().load_own_state(place["own_metrics"])
            return True
        if "metrics" not in place:
            return False
        position = self._host.feed.position
        metrics, has_seen = self._host.epoch_metrics(), position.steps > 0 and not position.epoch_done
        if has_seen and self._infers and (unseen := metrics.unseen_in(place["metrics"])):
            raise EpochwiseError(
                f"A metric must cover all cases, but {unseen[0]!r} has not seen those that are done according to "
                f"{self._checkpointer.folder.path}. Build the job as it was, or give another directory."
            )
        metrics.load_state_dict(place["metrics"], has_seen=has_seen)
        if (incomplete := place.get("incomplete_metrics", [])) and self._run.control.rank == 0:
            warn(
                f"A checkpoint holds no record's content, so for this one epoch {', '.join(map(repr, incomplete))} "
                "lacks the names or images of the records from before the resume. To have them saved, add it to "
                "parts=."
            )
        return all(name in place["metrics"]["pooled"] for name in incomplete)

    def _fire_rest(self, event: Events, fire: Fire) -> bool:
        """If the checkpoint stands between the handlers of this event, run those that are left."""
        if self._unfired is None or self._unfired[0] != event.name:
            return False
        done = {id(handler) for handler, _ in handlers_on(self._engine, event)[: self._unfired[1]]}
        self._unfired = None
        with rerouted(self._engine, event, lambda handler: skip if id(handler) in done else None):
            fire()
        return True

    def _check_collectors(self) -> None:
        """Scores and files must cover all of an epoch's cases. An inference can start again instead of saving them."""
        if not self._policy.saves_in_epoch:
            return
        names = {name for name, owner in self._collectors if _collects_records(owner)}
        if not (withheld := sorted(names if self._infers else names - self._checkpointer.state.unwanted)):
            return
        self._policy.saves_in_epoch = False
        rule = (
            f"A checkpoint holds no record's content unless you ask, but {', '.join(map(repr, withheld))} needs the "
            "names or images of all cases"
        )
        remedy = f"To have them saved, pass parts={{{withheld[0]!r}: that_object}} to ResumeHandler."
        if not self._infers:
            raise EpochwiseError(
                f"{rule}. {remedy} To let it lack those from before a resume, pass parts={{{withheld[0]!r}: None}}."
            )
        if self._policy.every is not None and self._run.control.ranks > 1:
            raise EpochwiseError(f"{rule}, so every={self._policy.every} cannot keep each rank's progress. {remedy}")
        if self._run.control.rank == 0:
            warn(f"{rule}, so after a stop this evaluation starts its epoch again. {remedy}")


def _collects_records(owner: object) -> bool:
    """Whether a saver keeps names, or a metric or a store has kept more than scores of the latest step."""
    if isinstance(owner, MetricsSaver):
        return owner.metric_details is not None
    if isinstance(owner, EpochMetric):
        return any(batch.ndim > 2 for batch in (*owner._predictions[-1:], *owner._targets[-1:]))
    if isinstance(owner, EpochOutputStore):
        return not holds_numbers_only(getattr(owner, "data", [])[-1:])
    return isinstance(owner, ClassificationSaver)


def _handlers_of(engine: Engine) -> dict[str, list[tuple[str, bool]]]:
    return {
        event.name: [
            (name_of(handler), any(each is not engine for each in engines_in([owner_of(handler), args])))
            for handler, args in handlers_on(engine, event)
        ]
        for event in (Events.ITERATION_COMPLETED, Events.EPOCH_COMPLETED)
    }
