"""Connects an engine's events to the rooms below. All handlers on one engine share one driver."""

import contextlib
import functools
import inspect
import time
from collections.abc import Callable
from typing import Any

from ignite.engine import DeterministicEngine, Engine, Events
from monai.engines import IterationEvents

from epochwise.basics.messages import EpochwiseError, Once, summary
from epochwise.host import engine as host
from epochwise.host import wishes
from epochwise.host.checkpoints import Checkpoints, is_scheduler
from epochwise.host.counters import Counters, EpochLength
from epochwise.host.engine import Fire
from epochwise.host.feed import Feed
from epochwise.host.idist import join_waiting_rank
from epochwise.host.metrics import EpochMetrics, without_metrics
from epochwise.host.options import EpochOptions, Options
from epochwise.host.passes import Pass
from epochwise.host.report import Account, check_not_empty, close_epoch, log_report, report_of
from epochwise.host.roles import refuse_sync_batch_norm
from epochwise.host.run import Run, ranks_of
from epochwise.loading.crew import Crew, dismiss_all
from epochwise.order.position import Position
from epochwise.ranks.roll_call import roll_call
from epochwise.ranks.vote import Vote
from epochwise.ranks.weights import gloo_groups

_ATTRIBUTE = "_epochwise"


def driver_of(engine: Engine) -> "Driver":
    if not isinstance(engine, Engine):
        raise TypeError(f"attach takes an Ignite or MONAI engine, got {engine!r}.")
    if isinstance(engine, DeterministicEngine):
        raise TypeError(
            "A DeterministicEngine seeds and replays its data by itself, so it cannot take this handler. Use a plain "
            "Engine: with PipelineHandler its data is repeatable too."
        )
    if _ATTRIBUTE not in vars(engine):
        vars(engine)[_ATTRIBUTE] = Driver(engine)
    return vars(engine)[_ATTRIBUTE]


def has_pipeline_handler(engine: Engine) -> bool:
    return _ATTRIBUTE in vars(engine) and driver_of(engine).options.has_pipeline


class Driver:
    def __init__(self, engine: Engine) -> None:
        self.options = Options()
        self._engine = engine
        self._once = Once()
        self._counters = Counters(engine)
        self._feed = Feed(engine, self._counters, self._open_pass)
        self._checkpoints = Checkpoints(engine, self._feed, self._counters, self._once)
        self._wishes = wishes.Wishes(engine, self._feed)
        self._vote: Vote | None = None
        self._crew: Crew | None = None
        self._active: Run | None = None
        self._metrics: EpochMetrics | None = None
        self._accounts: list[Account] | None = None  # of the closed epoch; None while one is open
        self._epoch_began = (0.0, 0)  # time and iteration
        self._resumed_epoch = False
        self._step_records = 0
        self._loss_seen = False
        self._routes: dict[Any, Callable[[Fire], None]] = {
            Events.EPOCH_STARTED: self._epoch_started,
            Events.GET_BATCH_STARTED: self._hold_back_wish,
            Events.GET_BATCH_COMPLETED: self._hold_back_wish,
            Events.DATALOADER_STOP_ITERATION: self._hold_back_wish,
            Events.ITERATION_STARTED: self._hold_back_wish,
            IterationEvents.LOSS_COMPLETED: self._loss_completed,
            IterationEvents.BACKWARD_COMPLETED: self._backward_completed,
            Events.ITERATION_COMPLETED: self._iteration_completed,
            Events.TERMINATE_SINGLE_EPOCH: self._epoch_terminated,
            Events.TERMINATE: self._terminated,
            Events.EPOCH_COMPLETED: self._epoch_completed,
        }
        vars(engine.state).update(filler=False, data_report={})
        self._counters.read_users_length(None, getattr(engine, "data_loader", None))
        host.wrap_events(engine, self._on_event)
        host.wrap_step(engine, self._step)
        host.feed_from(engine, self._feed, self._feed.set_data)
        host.decide_end_of_run(engine, self._counters.is_done)
        vars(engine)["run"] = functools.wraps(engine.run)(functools.partial(self._wrapped_run, engine.run))

    @property
    def _run(self) -> Run:
        assert self._active is not None
        return self._active

    def _wrapped_run(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        state = self._engine.state
        length = inspect.signature(run).bind(*args, **kwargs).arguments.get("epoch_length")
        if length is not None and isinstance(state.epoch_length, EpochLength):
            state.epoch_length = length  # Ignite would refuse it for differing from our forecast
        try:
            result = run(*args, **kwargs)
        except BaseException as error:
            explained = self._fail(error)
            host.forget_failed_run(self._engine)
            self._end_run()
            if explained is not None:
                raise explained from error
            raise
        if not host.is_paused(self._engine):
            self._end_run()
        return result

    def _on_event(self, event: Any, fire: Fire) -> None:
        if event is Events.STARTED:
            self._started(fire)
        elif self._active is None:
            fire()
        elif event is Events.EXCEPTION_RAISED:
            self._exception_raised(fire)
        else:
            self._routes.get(event, _just)(fire)

    def _started(self, fire: Fire) -> None:
        engine, feed = self._engine, self._feed
        self._end_run()
        members = ranks_of(self.options)
        if self._vote is None or not self._vote.serves(members):
            seconds = (self.options.get(EpochOptions) or EpochOptions()).roll_call_timeout
            self._vote = roll_call(members, seconds, join_waiting_rank)
        run = self._active = Run(engine, self.options, self._vote, self._once)
        self._accounts, feed.wish, feed.restart = [], 0, run.epoch.restart
        self._crew = self._crew or Crew(run.device_bytes)
        feed.on_pass_closed = self._crew.pass_ended
        feed.begin_run(reshuffle=run.role.trains)
        self._counters.begin_run()
        self._counters.read_users_length(run.epoch.epoch_length, engine.state.dataloader)
        self._counters.forecast(run.forecast(run.recipe(engine.state.dataloader)))
        fire()  # a checkpoint may be loaded in here
        run.agree_on_start(feed.position)
        run.start()
        self._wishes.agree(self._run.vote)

    def _epoch_started(self, fire: Fire) -> None:
        engine, feed = self._engine, self._feed
        self._resumed_epoch = feed.begin_epoch()
        self._accounts, self._epoch_began = None, (time.perf_counter(), engine.state.iteration)
        self._counters.read_users_length(self._run.epoch.epoch_length, engine.state.dataloader)
        self._counters.begin_epoch(feed.position.steps)
        # The checkpoint holds what a scheduler did at this epoch's first start.
        repeated = host.rerouted(engine, Events.EPOCH_STARTED, _skip_scheduler)
        with repeated if self._resumed_epoch else contextlib.nullcontext():
            fire()
        self._counters.read_users_length(self._run.epoch.epoch_length, engine.state.dataloader)
        host.enter_epoch(engine, feed, feed.position.steps)
        if self._run.pools_metrics:
            self._metrics = EpochMetrics(engine, self._run.vote, in_lockstep=self._run.in_lockstep, once=self._once)
        self._wishes.agree(self._run.vote)

    def _open_pass(self, data: Any, position: Position) -> Pass:
        assert self._crew is not None
        run = self._run
        recipe = run.recipe(data)
        self._counters.forecast(run.forecast(recipe))
        with self._once.filtering():
            return Pass(
                data,
                recipe,
                run.plan(position),
                self._crew,
                run.vote,
                once=self._once,
                watch=lambda: self._run.watchdog,
            )

    def _step(self, step_function: Callable[[], Any]) -> Any:
        step = self._feed.step
        if self._active is None or step is None:  # the user's own code calls the step function
            return step_function()
        run = self._run
        self._checkpoints.before_step()
        self._step_records, run.watchdog.step_began = step.batch.records, time.monotonic()
        with contextlib.nullcontext() if step.weight == 1.0 else run.weigher.step(step.weight):
            output = step_function()
        run.watchdog.step_began = None
        if run.in_lockstep and not self._loss_seen:
            self._loss_seen = True
            refuse_sync_batch_norm(run.role)
        self._feed.commit(step)
        return output

    def _loss_completed(self, fire: Fire) -> None:
        fire()  # first, as a handler may add a term to the loss
        output = self._engine.state.output
        self._loss_seen = True
        self._run.weigher.weigh_loss(output.get("loss") if isinstance(output, dict) else output)

    def _backward_completed(self, fire: Fire) -> None:
        self._run.weigher.backward_ended()
        fire()

    def _iteration_completed(self, fire: Fire) -> None:
        engine, feed, run = self._engine, self._feed, self._run
        if self._metrics is None:
            return fire()
        filler = vars(engine.state)["filler"]
        with self._metrics.step_completed(feed.position.steps, self._step_records, filler=filler):
            self._hold_back_wish(fire)
        return self._wishes.agree_after_step(run.vote) if run.in_lockstep else run.vote.look_for_failure()

    def _hold_back_wish(self, fire: Fire) -> None:
        fire()
        if self._run.in_lockstep:
            self._wishes.hold_back()

    def _epoch_terminated(self, fire: Fire) -> None:
        self._feed.cut_epoch_short()
        self._close_epoch()
        fire()

    def _terminated(self, fire: Fire) -> None:
        if not self._run.in_lockstep and self._accounts is None and self._run.vote.ranks > 1:
            self._close_epoch()  # the other ranks will wait there
        fire()

    def _close_epoch(self) -> list[Account]:
        if self._accounts is not None:
            return self._accounts
        engine, run, counters = self._engine, self._run, self._counters
        counters.end_epoch()
        wish = wishes.wish_of(engine)
        self._feed.position.epoch_done = wish < wishes.END_RUN
        vars(engine.state)["filler"] = False
        names = self._metrics.names() if self._metrics else []
        with self._once.filtering():
            accounts = self._accounts = close_epoch(self._feed, run.vote, run.role, wish=wish, metrics=names)
            needs_steps = engine.state.max_iters is not None or (run.role.trains and bool(counters.fixed))
            check_not_empty(accounts, run.role, engine.state.epoch, needs_steps=needs_steps)
        if (strongest := max(each.wish for each in accounts)) > max(wish, wishes.END_EPOCH):
            wishes.set_wish(engine, strongest)
        report = vars(engine.state)["data_report"] = report_of(accounts, run.role)
        if run.vote.rank == 0 and (run.vote.members == [0] or run.vote.ranks > 1 or self.options.local):
            seconds = time.perf_counter() - self._epoch_began[0]
            log_report(engine.logger, self._once, engine.state.epoch, report, seconds)
        return accounts

    def _epoch_completed(self, fire: Fire) -> None:
        engine = self._engine
        accounts = self._close_epoch()
        if self._run.vote.ranks > 1 and max(each.wish for each in accounts) >= wishes.SKIP_EPOCH_COMPLETED:
            return
        if self._resumed_epoch and self._feed.latest is None:
            context = without_metrics(engine)
        elif self._metrics is not None:
            context = self._metrics.epoch_completed([each.metrics for each in accounts])
        else:
            context = contextlib.nullcontext()
        with context:
            fire()
        if self._run.vote.ranks > 1:
            engine.should_terminate_single_epoch = False  # this epoch is over anyway
            self._wishes.agree(self._run.vote)

    def _exception_raised(self, fire: Fire) -> None:
        """A user's handler may swallow the error, and Ignite then goes on with the next epoch."""
        run = self._run
        run.watchdog.step_began = None
        fire()
        if run.vote.ranks == 1:
            self._feed.fail()
            self._feed.cut_epoch_short()
            return
        self._fail(EpochwiseError("A handler on EXCEPTION_RAISED has swallowed the error. That rank's log has it."))
        self._end_run()
        self._engine.terminate()

    def _fail(self, error: BaseException) -> BaseException | None:
        """Stop the other ranks. If one of them is the reason for this error, return an error that says so."""
        self._feed.fail()
        vote, self._vote = self._vote, None
        if self._crew is not None:
            self._crew.dismiss()
        if vote is None or vote.ranks == 1:
            return None
        dismiss_all()
        lost_peer = type(error) is RuntimeError and "gloo" in str(error)
        explained = vote.failure() if lost_peer else None
        networks = self._active.role.networks if self._active and self._active.in_lockstep else ()
        vote.leave(summary(error), gloo_groups(networks), patient=not lost_peer)
        return explained

    def _end_run(self) -> None:
        run, self._active, self._metrics = self._active, None, None
        if run is None:
            return
        run.close()
        self._feed.abandon()
        self._counters.end_run()
        if self._vote is not None:
            self._vote.settle()


def _just(fire: Fire) -> None:
    fire()


def _skip_scheduler(handler: Any) -> Callable[..., None] | None:
    return host.skip if is_scheduler(host.owner_of(handler)) else None
