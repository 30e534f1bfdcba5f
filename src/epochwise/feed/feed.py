"""`DataFeed`: when passes and epochs begin and end. Nothing else writes the position."""

import contextlib
import functools
import logging
import operator
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from epochwise.cache.shared import SharedCache, default_cache, handle_of
from epochwise.feed.options import CacheOptions, EpochOptions, Options
from epochwise.feed.passes import Pass, PassSummary, TimedBatches
from epochwise.feed.report import EpochCounts, check_not_empty, compare_passes, log_report, report_of
from epochwise.feed.run import Role, Run, pass_config, ranks_of
from epochwise.feed.skips import log_skipped, require_few
from epochwise.loading.pool import WorkerPool, close_all_pools
from epochwise.loading.reader import BatchReader
from epochwise.order.position import PassPosition, Position
from epochwise.order.steps import Batch, Step, StopRequest
from epochwise.ranks.control import ControlGroup, Round
from epochwise.ranks.deadlock import watch_this_thread
from epochwise.ranks.roll_call import roll_call
from epochwise.sources.epochs import EpochTeller
from epochwise.sources.protocol import PassConfig
from epochwise.sources.rewire import Caching
from epochwise.sources.samplers import is_distributed
from epochwise.sources.scans import continues, length_of
from epochwise.sources.spec import LoaderSpec, spec_of, uses_processes
from epochwise.step.replicas import compare_replicas
from epochwise.step.weights import ddp_groups
from epochwise.utils.distributed import gloo_groups, has_group, is_broken, users_groups
from epochwise.utils.messages import EpochwiseError, Once, brief, summary, warn


class DataFeed:
    """The data of one engine or loader. Its user calls, in this order:

    begin_run, start, (begin_epoch, (next_step, running, commit, agree_after_step)*, end_epoch)*, end_run
    """

    def __init__(self) -> None:
        self.options = Options()
        self.once = Once()
        self.position = Position()
        self.data: Any = None  # of the open pass, or of the next
        self.cache: SharedCache | None = None
        self.epoch_length: int | None = None  # the user's own
        self.forecast: int | None = None  # the steps of the latest pass, if its source has a length
        self.prompt = False  # a request to stop is heard before another step runs
        self.stop = 0  # this rank's request, which the other ranks have yet to agree to
        self.report: dict[str, Any] = {}
        self.control: ControlGroup | None = None
        self.active: Run | None = None
        self.role = Role()  # of the latest run
        self._pool: WorkerPool | None = None
        self._pass: Pass | None = None
        self._summary: PassSummary | None = None  # of this epoch's latest pass
        self._counts = EpochCounts()
        self._teller = EpochTeller()
        self._began = 0.0
        self._resumed = False
        self._saved_source: dict[str, Any] = {}
        self._unused = True  # `data` has served no pass yet
        self._restarting = False  # the next pass follows one that has ended
        self._spent: Any = None  # the iterator that the last pass used up

    @property
    def run(self) -> Run:
        assert self.active is not None
        return self.active

    def meet(self, meanwhile: Callable[[float], None] | None = None) -> ControlGroup:
        members = ranks_of(self.options)
        watch_this_thread()
        if not has_group() and not self.options.local and (size := os.environ.get("WORLD_SIZE", "1")) != "1":
            self.once.warn(
                f"WORLD_SIZE is {size}, but there is no process group, so each process runs on all the records. Call "
                "torch.distributed.init_process_group first, or pass local=True."
            )
        if self.control is None or not self.control.serves(members):
            seconds = (self.options.get(EpochOptions) or EpochOptions()).roll_call_timeout
            self.control = roll_call(members, seconds, meanwhile)
        return self.control

    def spec(self, data: Any, config: PassConfig) -> LoaderSpec:
        asked = self.options.get(CacheOptions)
        caching = Caching((asked.cache or default_cache()) if asked else self.cache, everything=asked is not None)
        caching.spares_devices = not uses_processes(data) and not (asked and asked.device_bytes)
        with self.once.filtering():
            spec = spec_of(data, config, caching)
        self.cache = caching.cache
        if self.cache is not None:
            handle_of(self.cache).join_job()
        return spec

    def read(self, spec: LoaderSpec, config: PassConfig) -> Iterator[Batch]:
        """One pass as `config` describes it, with no other rank and no position."""
        pool = WorkerPool()
        try:
            with self.once.filtering():
                batches = BatchReader(spec, config, pool).batches()
            while True:
                with self.once.filtering():
                    batch = next(batches, None)
                if batch is None:
                    return
                yield batch
        finally:
            pool.close()

    def begin_run(self, data: Any, role: Role, logger: logging.Logger, iteration: int | None = None) -> None:
        """At iteration 0, a trainer that has run before starts again, and does not repeat its order."""
        self.end_run()
        self.role, self.stop, self._restarting = role, 0, False
        self.active = Run(self.options, role, self.meet(), logger, self.once)
        self._pool = self._pool or WorkerPool((self.options.get(CacheOptions) or CacheOptions()).device_bytes)
        self._teller.look(data)
        if data is not self.data:
            self.data, self._unused = data, True
            self._close_pass()
        if self._pass is not None:
            self._pass.batches.watchdog = self.run.watchdog
        if iteration is None or (self._resumed and iteration == self.position.iteration):
            return
        current = self.position.current
        current.done |= self._pass is None
        if iteration == 0:
            run = self.position.run + (role.trains and self.position.epoch > 0)
            self.position = Position(run=run, current=current if self._pass else PassPosition())
            self._resumed, self._saved_source = False, {}

    def start(self, epoch: int, iteration: int) -> None:
        """A checkpoint may have been loaded since `begin_run`."""
        self.position.seed = self.run.agree_on_start(self.position.seed, epoch, iteration)
        self.run.start()

    def begin_epoch(self, epoch: int, iteration: int) -> bool:
        """Whether this goes on with an epoch that a checkpoint was taken in."""
        position = self.position
        going_on = self._resumed and not position.epoch_done and position.epoch == epoch
        self._counts, self._began = EpochCounts(), time.perf_counter()
        self._summary = self._pass.summary if self._pass else None
        if not going_on:
            position.begin_epoch(epoch, iteration)
            if self._pass is None and not self.epoch_length:
                position.current = self._following(epoch)
        if self._resumed and position.current.number + position.current.done > 1:
            self._restarting, self._unused = True, False  # the data that was given is that of the first pass
        self._resumed = False
        return going_on

    def epoch_is_over(self) -> bool:
        if self.epoch_length:
            return self.position.steps >= self.epoch_length or bool(self._counts.empty_pass)
        return self.position.current.done

    def next_step(self, *, pause: bool = False) -> Step | None:
        """None when the epoch is over. With `pause`, also once before the data starts again."""
        while not self.epoch_is_over():
            if self._pass is None:
                if pause and self._restarting:
                    self._restarting = False
                    return None
                self._begin_pass()
            step = self._draw()
            if step is None:
                self._counts.empty_pass = not self.position.current.begun
                self._end_pass()
            elif any(step.counts):
                require_few([*self.position.skipped, *step.skipped], self.run.epoch.max_skipped, self.position.epoch)
                return step
            else:
                self.commit(step)
        return None

    @contextlib.contextmanager
    def running(self, step: Step) -> Iterator[None]:
        """Around the user's step."""
        run = self.run
        run.watchdog.step_began = time.monotonic()
        try:
            with run.effects.around(step, self.position.iteration):
                yield
        finally:
            run.watchdog.step_began = None

    def commit(self, step: Step, *, failed: bool = False) -> None:
        """Count the step as done. If it has `failed` since, the other ranks are not asked anything."""
        position, current, source, ran = self.position, self.position.current, self._pass, any(step.counts)
        position.iteration += ran
        position.steps += ran or not (self.run.in_lockstep or self.run.control.ranks == 1)  # free ranks count alike
        position.fillers += step.counts.count(0) if ran else 0
        if step.skipped:
            position.skipped += step.skipped
            speaks = self.run.control.rank == 0 or not self.run.in_lockstep
            log_skipped(self.run.logger, list(filter(self.once.first, step.skipped)) if speaks else [])
            require_few(position.skipped, self.run.epoch.max_skipped, position.epoch)
        self._counts.hits += step.batch.hits
        self._counts.misses += step.batch.misses
        if source is None:  # the step itself has called `set_data`
            position.records += step.records
            return
        current.sampler_state = source.cursor.sampler_state
        current.repeats = (current.repeats + 1) % source.spec.repeats
        if current.repeats == 0:
            position.records += step.records
            current.steps += 1
            current.taken += step.taken
            current.fingerprint = step.fingerprint
            current.shards.consume(step.origins)
        if step.last and not (step.empty_after and (self.epoch_length or failed)):
            for _ in range(step.empty_after):
                self.commit(self._draw() or step)
            self._end_pass()

    def request_stop(self, stop: int) -> None:
        """A rank that stopped on its own would leave the others waiting in DDP, so it asks them first."""
        self.stop |= stop

    def agree(self) -> int:
        """The request that all ranks act on now. It waits for them, so it is for the edges of an epoch."""
        stop, self.stop = self.stop, 0
        return functools.reduce(operator.or_, self.run.control.numbers(stop))

    def agree_after_step(self) -> int:
        if self._pass is None or self.epoch_is_over():
            return self.agree()  # no status of a batch follows that could carry it
        if stop := self._pass.lockstep.agree_on_stop(self.stop):
            self.stop = 0
        return stop

    def end_epoch(self, stop: int = 0, *, needs_steps: bool = False) -> int:
        """Make the report, and return what the ranks have asked for. `needs_steps`: the run is measured in steps."""
        run, position = self.run, self.position
        counts = self.hear_counts(self._send_counts(stop))
        with self.once.filtering():
            if run.control.ranks > 1 and not any(each.left for each in counts):
                if not run.in_lockstep and self.report["skipped"]:
                    everyone = [each for names in run.control.exchange(position.skipped) for each in names]
                    require_few(everyone, run.epoch.max_skipped, position.epoch)
                compare_passes(self._summary, position.current, run.control, whole=all(each.whole for each in counts))
                if run.in_lockstep and run.role.trains:
                    compare_replicas(run.role.networks, run.control)
            needs_steps |= run.role.trains and bool(self.epoch_length)
            check_not_empty(counts, run.role, position.epoch, needs_steps=needs_steps)
        if run.control.rank == 0 and (run.control.members == [0] or run.control.ranks > 1 or self.options.local):
            if self.report["skipped"] and not run.role.trains:
                cases = self.report["records"] + self.report["skipped"]
                run.logger.warning(
                    f"epochwise: the scores lack {self.report['skipped']} of {cases} cases, which failed to load."
                )
            log_report(run.logger, self.once, position.epoch, self.report, time.perf_counter() - self._began)
        return functools.reduce(operator.or_, (each.stop for each in counts))

    def leave_epoch(self) -> Round:
        """End the epoch in its middle, without waiting for the other ranks. `hear_counts` makes the report later."""
        if self.run.in_lockstep and self._pass is not None and not self.epoch_is_over():
            self._pass.lockstep.send_stop(StopRequest.END_EPOCH)
        elif self.run.in_lockstep:
            self.run.control.post([StopRequest.END_EPOCH])
        self.cut_epoch_short()
        self._counts.left = True
        sent = self._send_counts(StopRequest.END_EPOCH)
        if self.run.in_lockstep:
            self.run.control.go_on_without(sent)
        return sent

    def hear_counts(self, sent: Round) -> list[EpochCounts]:
        counts = [EpochCounts(*row) for row in self.meet().collect(sent).tolist()]
        self.report = report_of(counts, self.role)
        return counts

    def check_length(self, reason: str) -> None:
        """`reason` says why `len(loader)` is taken to matter."""
        length = length_of(self.data)
        if self.forecast and length not in (None, self.forecast) and self.once.first("len(loader)"):
            warn(
                f"{reason}, but len(loader) is {length} while an epoch has {self.forecast} steps on these ranks. Size "
                "schedules by epochwise.steps_per_epoch(loader), and not by len(loader)."
            )

    def cut_epoch_short(self, *, failed: bool = False) -> None:
        self._close_pass() if failed else self._abandon_pass()
        self.position.current.done |= self._pass is None

    def set_data(self, data: Any) -> None:
        if self._pass is not None:
            self._close_pass()
            self.position.current = PassPosition(self.position.current.number + bool(self.epoch_length), done=False)
        elif not self.position.current.begun:  # the user's choice of data is no change to report
            self.position.current.source = self._saved_source = {}
        self.data, self._unused, self._restarting = data, True, False

    def state_dict(self) -> dict[str, Any]:
        return replace(self.position, epoch_length=self.epoch_length).to_plain()

    def restore(self, position: Position) -> None:
        self._close_pass()
        self.position, self._resumed, self._saved_source = position, True, position.current.source
        self.epoch_length = position.epoch_length or self.epoch_length

    def fail(self, error: BaseException) -> BaseException | None:
        """Stop the other ranks. If one of them is the reason for this error, return an error that says so."""
        control, self.control, role = self.control, None, self.role
        self.close()
        if control is None or control.ranks == 1:
            return None
        close_all_pools()
        blocking = gloo_groups(ddp_groups(role.networks)) if has_group() and role.uneven != "free" else []
        lost_peer = type(error) is RuntimeError and has_group() and any(map(is_broken, gloo_groups(users_groups())))
        explained = control.failure() if lost_peer else None
        control.leave(summary(explained or error), blocking, patient=not lost_peer)
        return explained

    def end_run(self) -> None:
        if self.active is not None:
            self._abandon_pass()
            run, self.active = self.active, None
            run.closing.close()

    def close(self) -> None:
        self._close_pass()
        self.end_run()
        if self._pool is not None:
            self._pool.close()

    def _following(self, number: int) -> PassPosition:
        """The first pass after a resume is compared with the checkpoint's source."""
        return PassPosition(number, done=False, source=self._saved_source)

    def _begin_pass(self) -> None:
        run, position = self.run, self.position
        assert self._pool is not None
        if position.current.done:
            position.current = self._following(position.current.number + 1)
        if not self._unused and run.epoch.restart is not None:
            if not hasattr(data := run.epoch.restart(), "__iter__"):
                raise TypeError(f"restart() must return what you would hand to engine.run, got {brief(data)}.")
            self.data = data
        self._unused = self._restarting = False
        config = pass_config(self.options, position, run.role.uneven)
        told = self._teller.tell(self.data, position.current.number)
        spec = replace(self.spec(self.data, config), epoch=told)
        self.forecast = spec.steps(config)[0]
        if run.role.trains and config.deal and config.rank == 0 and not self.epoch_length and is_distributed(self.data):
            self.check_length("The loader has a DistributedSampler")
        with self.once.filtering():
            batches = TimedBatches(BatchReader(spec, config, self._pool), self.once, run.watchdog)
            self._pass = Pass(batches, run.control, prompt=self.prompt)
        position.current.source, position.current.layout = self._pass.source_facts, self._pass.layout_facts
        self._summary, self._saved_source = self._pass.summary, {}
        self._pass.prime()

    def _draw(self) -> Step | None:
        assert self._pass is not None
        iterator = self._pass.cursor.iterator
        doubtful = iterator is not None and iterator is self._spent and not self.position.current.begun
        try:
            step = self._pass.lockstep.next(self.stop, needs_last=self.role.accumulates)
        except Exception as error:
            if doubtful and not isinstance(error, EpochwiseError):
                raise _spent_error(iterator) from error
            raise
        if doubtful and step is None:
            raise _spent_error(iterator)
        return step

    def _end_pass(self) -> None:
        source, position = self._pass, self.position
        assert source is not None
        cursor, config = source.cursor, source.config
        if config.uneven == "drop" and config.ranks > 1 and not cursor.dealt:
            self._counts.dropped += source.lockstep.unused_records()
            if not self.epoch_length:  # else another rank's stream may be endless
                self._counts.dropped += cursor.records_left(source.batches)
        elif config.uneven != "free" or config.ranks == 1:
            position.shard_sizes = cursor.shard_sizes(position.current.shards) or position.shard_sizes
        position.current.done, self._restarting = True, True
        self._spent = cursor.iterator if position.current.begun or cursor.iterator is self._spent else None
        self._close_pass()

    def _abandon_pass(self) -> None:
        """An iterator that cannot rewind goes on later, as it would in Ignite."""
        if self._pass is not None and (self.run.epoch.restart is not None or not continues(self._pass.cursor.iterator)):
            self._close_pass()

    def _close_pass(self) -> None:
        self._take_counts()
        if self._pass is not None and self._pool is not None:
            source, self._pass = self._pass, None
            self._pool.release()
            source.batches.close()

    def _take_counts(self) -> None:
        """Move what the open pass has counted into this epoch's counts."""
        if (source := self._pass) is not None:
            self._counts.dropped += source.cursor.dropped
            self._counts.wait_microseconds += int(source.batches.seconds * 1e6)
            source.cursor.dropped, source.batches.seconds = 0, 0.0
            source.summary.survey = source.cursor.survey

    def _send_counts(self, stop: int) -> Round:
        self._take_counts()
        position, whole = self.position, not stop and self.epoch_is_over()
        position.epoch_done = stop < StopRequest.END_RUN
        own = replace(self._counts, records=position.records, steps=position.steps, fillers=position.fillers)
        own.skipped = len(position.skipped)
        return self.run.control.post(list(vars(replace(own, stop=stop, whole=whole)).values()))


def _spent_error(iterator: Any) -> EpochwiseError:
    return EpochwiseError(
        f"Each pass needs data that starts again, but {brief(iterator)} is a one-shot iterator, and the last pass has "
        "spent it. Pass restart=, a function that returns fresh data, or give epochwise.Stream a function."
    )
