"""Connects an engine's events to a `DataFeed`. All handlers on one engine share one adapter."""

import contextlib
import inspect
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, cast

import torch
from ignite.engine import DeterministicEngine, Engine, Events, State
from ignite.handlers.param_scheduler import BaseParamScheduler
from monai.engines import IterationEvents
from monai.handlers import LrScheduleHandler

from epochwise.engines import internals
from epochwise.engines.checkpoints import Checkpoints
from epochwise.engines.counters import Counters
from epochwise.engines.idist import Introduction
from epochwise.engines.internals import Fire
from epochwise.engines.metrics import EpochMetrics, without_metrics
from epochwise.engines.resume import EngineSaver
from epochwise.engines.roles import loss_in, role_of, shows_loss
from epochwise.feed.epoch import Epoch
from epochwise.feed.feed import DataFeed
from epochwise.feed.run import pass_config, ranks_of
from epochwise.order.steps import Step, StopRequest
from epochwise.step.backward import WeighedBackward
from epochwise.step.global_loss import GlobalLoss
from epochwise.step.running import Running
from epochwise.utils.events import emit
from epochwise.utils.messages import EpochwiseError, warn
from epochwise.utils.walk import overridden


@dataclass(frozen=True)
class EngineStarted:
    engine: Engine
    feed: DataFeed


def adapter_of(engine: object) -> "Adapter":
    if not isinstance(engine, Engine):
        raise TypeError(f"attach takes an Ignite or MONAI engine, got {engine!r}.")
    if isinstance(engine, DeterministicEngine):
        raise TypeError(
            "A DeterministicEngine seeds and replays its data by itself, so it cannot take this handler. Use a plain "
            "Engine: with PipelineHandler its data is repeatable too."
        )
    if not isinstance(engine, _Adapted):
        vars(engine)["_epochwise"] = Adapter(engine)
        internals.extend(engine, _Adapted)
        internals.wrap_step(engine, lambda engine, step: adapter_of(engine).run_step(step))
    return vars(engine)["_epochwise"]


def has_pipeline_handler(engine: Engine) -> bool:
    return isinstance(engine, _Adapted) and any(each.is_pipeline for each in adapter_of(engine).feed.requests)


class _Adapted(Engine):
    """The mixin whose methods override an engine's own once it has a handler."""

    _epochwise: "Adapter"

    def run(self, *args: Any, **kwargs: Any) -> State:
        arguments = inspect.signature(super().run).bind(*args, **kwargs).arguments
        self._epochwise.counters.before_run(arguments.get("epoch_length"), arguments.get("data"))
        try:
            result = super().run(*args, **kwargs)
        except BaseException as error:
            internals.forget_failed_run(self)
            if (explained := self._epochwise.fail(error)) is not None:
                raise explained from error
            raise
        if not internals.is_paused(self):
            self._epochwise.end_run()
        return result

    def set_data(self, data: Iterable[object]) -> None:
        self.state.dataloader = data
        self._dataloader_iter = self._epochwise
        self._epochwise.set_data(data)

    def state_dict(self) -> OrderedDict[str, object]:
        return self._epochwise.checkpoints.save(super().state_dict())

    def _stock_state_dict(self) -> OrderedDict[str, object]:
        return super().state_dict()

    def load_state_dict(self, state_dict: Mapping[str, object]) -> None:
        self._epochwise.checkpoints.load(state_dict, super().load_state_dict)
        self._epochwise.forget_fetched()

    def _fire_event(self, event_name: object, *args: object, **kwargs: object) -> None:
        fire = super()._fire_event
        self._epochwise.on_event(event_name, lambda: fire(event_name, *args, **kwargs))

    def _setup_dataloader_iter(self) -> None:
        # The engine iterates over the adapter, while `state.dataloader` stays the user's own object.
        self._dataloader_iter = self._epochwise

    def _get_data_length(self, data: Iterable[object]) -> int | None:
        # A length of 0 counts as unknown, because one rank may well have no data.
        return super()._get_data_length(data) or None

    def _is_done(self, state: State) -> bool:  # type: ignore[override]
        return self._epochwise.counters.is_done()


class Adapter:
    """Acts before and after all handlers of an event, and is the iterator that the engine takes its batches from."""

    def __init__(self, engine: Engine) -> None:
        self._real = weakref.ref(engine)
        self._engine = cast(Any, weakref.proxy(engine))
        self.feed = DataFeed()
        self.counters = Counters(self._engine, self.feed)
        self.checkpoints = Checkpoints(self._engine, self.feed, self.counters)
        self.metrics: EpochMetrics | None = None
        self.make_saver: Callable[[Engine, Adapter], EngineSaver | None] | None = None
        self._saver: EngineSaver | None = None
        self._epoch: Epoch | None = None  # the latest of this run
        self._running: Running | None = None
        self._step: Step | None = None  # the step whose batch the engine has taken, but not yet run
        # The number, the rows and the counts of the latest step.
        self._latest: tuple[int, Sequence[int], tuple[int, ...]] = 0, (), ()
        # The ranks' request to stop from when the epoch closed, or None while an epoch is open.
        self._stops: int | None = 0
        self._resumed_at: int | None = None  # the iteration at which this epoch resumed from a checkpoint
        # Whether DATALOADER_STOP_ITERATION has fired since the last batch. To Ignite, a second one ends the data.
        self._announced = False
        self._loss: object = None
        self._loss_seen = False
        self._backward = contextlib.ExitStack()  # It is open from LOSS_COMPLETED to the end of the step.
        vars(engine.state).update(filler=False, data_report={}, step_loss=None, step_records=None)
        self.counters.read_users_length(None, getattr(engine, "data_loader", None))

    def __iter__(self) -> "Adapter":
        return self

    def __next__(self) -> object:
        feed, epoch, state = self.feed, self.epoch, self._engine.state
        if self._step is not None:  # A handler has kept the engine from running the previous step.
            epoch.journal.commit()
        feed.fetcher.data = state.dataloader
        epoch.fetching.length = feed.epoch_length
        step = self._step = epoch.fetch(pause=not self._announced and state.dataloader is not None)
        epoch.journal.catch_up()
        state.dataloader = feed.fetcher.data
        self._announced = step is None
        if step is None:
            if epoch.is_over:
                self.counters.end_at_stop_iteration()
            else:
                self.counters.go_on_at_stop_iteration()
            raise StopIteration
        is_last = feed.position.steps + 1 >= feed.epoch_length if feed.epoch_length else step.last
        if self._saver is not None:
            self._saver.before_step(step, is_last=is_last)
        self.counters.before_step(last=is_last)
        vars(state).update(filler=step.filler, step_records=step.indices)
        self._show_cache()
        return step.data

    @property
    def epoch(self) -> Epoch:
        assert self._epoch is not None
        return self._epoch

    def forget_fetched(self) -> None:
        """Discard the steps that were fetched, because a checkpoint has been loaded, perhaps in the middle of a run."""
        if self._epoch is not None:
            self._epoch.journal.drop_waiting()

    def set_data(self, data: object) -> None:
        if self._epoch is not None and self._stops is None:
            self._epoch.replace_data(data)
        else:
            self.feed.replace_data(data)
        self.feed.fetcher.saved_source = {}

    def on_event(self, event: object, fire: Fire) -> None:
        route = _ROUTES.get(event) if self.feed.is_running or event is Events.STARTED else None
        return route(self, fire) if route else fire()

    def run_step(self, step_function: Callable[[], object]) -> object:
        feed = self.feed
        step, self._step = self._step, None
        if not feed.is_running or step is None:  # The user's own code is calling the step function.
            return step_function()
        self.checkpoints.before_step()
        cases = self._saver and self._saver.by_case
        self._latest = (
            (0, cases.in_step(step), step.counts) if cases else (feed.position.steps, step.batch.rows, step.counts)
        )
        try:
            with (
                self.epoch.running(step, retries=True) as self._running,
                self._global_loss(),
                self._backward,
            ):
                output = step_function()
        except BaseException:
            # The weights may have changed, so the step must not run again after a resume.
            if self._running is not None and self._running.optimizers:
                self._engine.logger.warning(
                    f"epochwise: step {feed.position.iteration} raised after its optimizer had begun. It counts as "
                    "done, but its ITERATION_COMPLETED handlers, such as a scheduler, have not run."
                )
            raise
        finally:
            self._running = None
        loss = loss_in(output) if self._loss is None else self._loss
        self._loss = None
        if not self._loss_seen:
            self._require_no_loss()
        if feed.run.role.trains:
            vars(self._engine.state)["step_loss"] = self.epoch.step_loss(loss, step)
        return output

    def fail(self, error: BaseException) -> BaseException | None:
        explained = self.feed.fail(error)
        self.end_run(failed=True)
        return explained

    def end_run(self, *, failed: bool = False) -> None:
        self._step = self._loss = self.metrics = self._epoch = None
        self.feed.end_run()
        self.counters.end_run()
        if self.feed.control is not None:
            self.feed.control.settle()
        saver, self._saver = self._saver, None
        if saver is not None:
            saver.close(failed=failed)

    def exact_state(self) -> Mapping[str, object]:
        """The engine's `state_dict` with the true position, for `ResumeHandler`, which saves accumulated gradients."""
        return self.checkpoints.with_position(self._engine._stock_state_dict(), self.feed.state_dict())

    def epoch_metrics(self) -> EpochMetrics:
        run = self.feed.run
        return self.metrics or EpochMetrics(self._engine, run.control, in_lockstep=run.in_lockstep)

    def _require_no_loss(self) -> None:
        self._loss_seen = True
        if self.feed.run.effects.setting.weighs and self.feed.run.role.trains:
            remedy = "fire IterationEvents.LOSS_COMPLETED with state.output['loss'] before the backward pass, "
            self.feed.run.effects.refuse_without_loss(remedy)

    def _global_loss(self) -> AbstractContextManager[None]:
        loss, run = vars(self._engine).get("loss_function"), self.feed.run
        if run.options.invariant and run.in_lockstep and callable(loss):
            return overridden(self._engine, {"loss_function": GlobalLoss(loss)})
        return contextlib.nullcontext()

    def _show_cache(self) -> None:
        if self.feed.opener.cache is not None:
            vars(self._engine.state)["runtime_cache"] = self.feed.opener.cache

    def _started(self, fire: Fire) -> None:
        engine, feed, state = self._engine, self.feed, self._engine.state
        self.end_run()
        introduction = Introduction(ranks_of(feed.options))
        control = feed.meet(introduction.while_waiting)
        introduction.finish(control)
        role = role_of(engine, feed.options, control.ranks)
        feed.opener.engines_device = getattr(state, "device", None)
        feed.opener.cache = getattr(state, "runtime_cache", None)
        self._stops = 0
        self._announced = False
        run = feed.begin_run(state.dataloader, role, engine.logger)
        feed.start_at(state.epoch, state.iteration)
        if not shows_loss(engine):
            self._require_no_loss()
        self.counters.begin_run()
        self.counters.read_users_length(run.options.epoch_length, state.dataloader)
        config = pass_config(run.options, feed.position, role.uneven)
        feed.fetcher.forecast = feed.opener.spec(state.dataloader, config, run.options).steps(config)[0]
        self.counters.forecast(feed.fetcher.forecast)
        self._show_cache()
        self._saver = self.make_saver(cast(Engine, self._real()), self) if self.make_saver else None
        self._saver.started(fire) if self._saver else fire()  # A handler may load a checkpoint during this call.
        facts = {"epoch to start from": state.epoch, "iteration to start from": run.in_lockstep and state.iteration}
        feed.position.seed = run.agree_on_start(facts, feed.position.seed, torch.initial_seed(), control)
        run.start(control)
        emit(EngineStarted(cast(Engine, self._real()), feed))
        self._agree()

    def _epoch_started(self, fire: Fire) -> None:
        engine, feed, run = self._engine, self.feed, self.feed.run
        resumed = feed.resumes(engine.state.epoch)
        start = feed.start_of(engine.state.epoch, engine.state.iteration, feed.position)
        self._epoch = feed.begin_epoch(start, syncs_each_step=self.make_saver is not None)
        self._step = None
        self._epoch.journal.begin(start.iteration)
        self._stops = None
        self._announced = False
        self._resumed_at = engine.state.iteration if resumed else None
        self.counters.read_users_length(run.options.epoch_length, engine.state.dataloader)
        self.counters.begin_epoch(feed.position.steps)
        # Skip the schedulers in a resumed epoch, because they have stepped for it before the checkpoint was saved.
        with internals.rerouted(engine, Events.EPOCH_STARTED, _skip_scheduler) if resumed else contextlib.nullcontext():
            self._saver.epoch_started(fire) if self._saver else fire()
        self.counters.read_users_length(run.options.epoch_length, engine.state.dataloader)
        self._epoch.fetching.length = feed.epoch_length
        internals.enter_epoch(engine, self, feed.position.steps)
        self.metrics = None
        infers = self._saver is not None and not run.role.trains
        self.metrics = self.epoch_metrics() if run.in_job or infers else None
        if self._saver is not None and self._saver.epoch_entered():
            self._resumed_at = None  # The restored metrics have seen batches, so they can be computed.
        if self.metrics is not None and self._saver is not None and self._saver.by_case is not None:
            self.metrics.order_by(self._saver.by_case.order)
        self._agree()

    def _loss_completed(self, fire: Fire) -> None:
        fire()
        self._loss = loss_in(self._engine.state.output)
        self._loss_seen = True
        if self._running is not None and self._running.is_weighed:
            self._backward.close()
            self._backward.enter_context(WeighedBackward(self._running, getattr(self._engine, "scaler", None)))

    def _iteration_completed(self, fire: Fire) -> None:
        feed, state = self.feed, self._engine.state
        with self.metrics.step_completed(*self._latest) if self.metrics else contextlib.nullcontext():
            self._hold_back_stop(fire)
        if self._saver is not None:
            if self._saver.by_case is not None:
                self._saver.by_case.own += self._latest[1]
            self._saver.pass_on_signal()
        stop = _stop_of(self._engine)
        if feed.run.in_lockstep:
            stop = feed.run.agree() if state.iteration == state.max_iters else self.epoch.agree_after_step()
            if stop:  # `_hold_back_stop` has cleared the engine's own request.
                _set_stop(self._engine, stop)
        if self._saver is not None:
            self._saver.after_step(stop, was_last=self.epoch.is_over)
        if not feed.run.in_lockstep:
            feed.run.control.look_for_failure()

    def _hold_back_stop(self, fire: Fire) -> None:
        fire()
        if self.feed.run.in_lockstep and (stop := _stop_of(self._engine)):
            self.feed.run.request_stop(stop)
            _set_stop(self._engine, 0)

    def _agree(self) -> None:
        if self.feed.run.control.ranks > 1:
            self.feed.run.request_stop(_stop_of(self._engine))
            _set_stop(self._engine, self.feed.run.agree())

    def _epoch_terminated(self, fire: Fire) -> None:
        self.epoch.cut_short()
        self._close_epoch()
        fire()

    def _terminated(self, fire: Fire) -> None:
        if not self.feed.run.in_lockstep and self.feed.run.control.ranks > 1:
            self._close_epoch()  # The other ranks will wait for this one at the end of the epoch.
        fire()

    def _close_epoch(self) -> int:
        if self._stops is None:
            engine = self._engine
            self._step = None
            self.counters.end_epoch()
            vars(engine.state)["filler"] = False
            is_cut = _stop_of(engine) or engine.state.iteration == engine.state.max_iters
            if self._saver is not None and self.epoch.is_over and not is_cut:
                self._saver.after_steps()
            self._stops = self.epoch.end(_stop_of(engine), needs_steps=engine.state.max_iters is not None)
            if self._stops >= StopRequest.SKIP_EPOCH_COMPLETED:
                _set_stop(engine, self._stops)
            vars(engine.state)["data_report"] = self.epoch.report
        return self._stops

    def _epoch_completed(self, fire: Fire) -> None:
        engine = self._engine
        several = self.feed.run.control.ranks > 1
        if self._close_epoch() >= StopRequest.SKIP_EPOCH_COMPLETED and several:
            return
        context = self.metrics.epoch_completed() if self.metrics else contextlib.nullcontext()
        with without_metrics(engine) if self._resumed_at == engine.state.iteration else context:
            self._saver.epoch_completed(fire) if self._saver else fire()
        if several:
            engine.should_terminate_single_epoch = False  # this epoch is over anyway
        self._agree()
        if self._saver is not None:
            self._saver.after_epoch()

    def _exception_raised(self, fire: Fire) -> None:
        """A user's handler may swallow the error, and Ignite then goes on with the next epoch."""
        fire()
        if self.feed.run.control.ranks == 1:
            self._step = None
            if self._epoch is not None:
                self._epoch.cut_short(failed=True)
        else:
            if not self._engine.should_terminate:
                warn(
                    "A handler on EXCEPTION_RAISED has swallowed an error. One process would go on with the next "
                    "epoch, but on several ranks the run ends here. To go past a bad record, pass max_skipped=."
                )
            self.fail(EpochwiseError("A handler on EXCEPTION_RAISED has swallowed the error. That rank's log has it."))
            self._engine.terminate()


_ROUTES: dict[object, Callable[[Adapter, Fire], None]] = {
    Events.STARTED: Adapter._started,
    Events.EPOCH_STARTED: Adapter._epoch_started,
    Events.GET_BATCH_STARTED: Adapter._hold_back_stop,
    Events.GET_BATCH_COMPLETED: Adapter._hold_back_stop,
    Events.DATALOADER_STOP_ITERATION: Adapter._hold_back_stop,
    Events.ITERATION_STARTED: Adapter._hold_back_stop,
    IterationEvents.LOSS_COMPLETED: Adapter._loss_completed,
    Events.ITERATION_COMPLETED: Adapter._iteration_completed,
    Events.TERMINATE_SINGLE_EPOCH: Adapter._epoch_terminated,
    Events.TERMINATE: Adapter._terminated,
    Events.EPOCH_COMPLETED: Adapter._epoch_completed,
    Events.EXCEPTION_RAISED: Adapter._exception_raised,
}


def _skip_scheduler(handler: object) -> Callable[..., None] | None:
    return internals.skip if isinstance(internals.owner_of(handler), BaseParamScheduler | LrScheduleHandler) else None


def _stop_of(engine: Engine) -> int:
    """`terminate` and `terminate_epoch` as a request that ranks can agree on."""
    if engine.should_terminate:
        return StopRequest.SKIP_COMPLETED if engine.should_terminate == "skip_completed" else StopRequest.END_RUN
    if engine.should_terminate_single_epoch == "skip_epoch_completed":
        return StopRequest.SKIP_EPOCH_COMPLETED
    return StopRequest.END_EPOCH if engine.should_terminate_single_epoch else 0


def _set_stop(engine: Engine, stop: int) -> None:
    stop &= StopRequest.OF_ENGINE
    engine.should_terminate = "skip_completed" if stop & StopRequest.SKIP_COMPLETED else stop >= StopRequest.END_RUN
    ends_epoch = "skip_epoch_completed" if stop & StopRequest.SKIP_EPOCH_COMPLETED else bool(stop)
    engine.should_terminate_single_epoch = not engine.should_terminate and ends_epoch
