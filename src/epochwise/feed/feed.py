"""`DataFeed`: the data of one engine or loader, from run to run and from epoch to epoch."""

import copy
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from epochwise.feed.epoch import Epoch
from epochwise.feed.fetcher import Fetcher, Fetching, PassState
from epochwise.feed.journal import Journal, Progress
from epochwise.feed.opener import Opener
from epochwise.feed.options import Options, Request, resolve
from epochwise.feed.run import Role, Run, ranks_of, remember
from epochwise.formats.position import write_position
from epochwise.loading.pool import close_all_pools
from epochwise.order.position import Facts, OwnProgress, PassPosition, Position
from epochwise.ranks.control import ControlGroup
from epochwise.ranks.roll_call import roll_call
from epochwise.step.step_loss import EpochLoss
from epochwise.utils.distributed import gloo_groups, has_group, lost_peers, users_groups
from epochwise.utils.events import emit
from epochwise.utils.messages import summary


@dataclass(frozen=True)
class FeedInUse:
    """A script has set up an engine or a loader, or is about to run one."""


class DataFeed:
    """The data of one engine or loader. Call `begin_run`, then `begin_epoch` for each epoch, and then `end_run`."""

    def __init__(self) -> None:
        self.options = Options()
        self.requests: list[Request] = []
        self.opener = Opener()
        self.fetcher = Fetcher(self.opener)
        self.progress = Progress()
        self.epoch_length: int | None = None  # only if the user has set one
        self.control: ControlGroup | None = None
        self._run: Run | None = None

    @property
    def position(self) -> Position:
        return self.progress.position

    @property
    def is_running(self) -> bool:
        return self._run is not None

    @property
    def run(self) -> Run:
        assert self._run is not None
        return self._run

    def add(self, request: Request) -> None:
        if any(each.handler == request.handler for each in self.requests):
            raise ValueError(
                f"An engine takes one {request.handler}, and this one has it already. Put all options on one."
            )
        self.options = resolve([*self.requests, request])
        self.requests.append(request)
        if not self.options.local:
            remember(self.options.networks)
        emit(FeedInUse())

    def meet(self, meanwhile: Callable[[float], None] | None = None) -> ControlGroup:
        members = ranks_of(self.options)
        emit(FeedInUse())
        if not has_group() and not self.options.local and (size := os.environ.get("WORLD_SIZE", "1")) != "1":
            self.opener.once.warn(
                f"WORLD_SIZE is {size}, but there is no process group, so each process runs on all the records. Call "
                "torch.distributed.init_process_group first, or pass local=True."
            )
        if self.control is None or not self.control.serves(members):
            self.control = roll_call(members, self.options.roll_call_timeout, meanwhile)
        return self.control

    def begin_run(self, data: object, role: Role, logger: logging.Logger) -> Run:
        self._run = Run(self.options, role, self.meet(), logger, self.opener.once)
        if not self.options.local:
            remember(role.networks)
        self.fetcher.use(data)
        return self._run

    def start_at(self, epoch: int, iteration: int) -> None:
        """Set the position for a run that starts after `epoch` and `iteration`.

        At iteration 0 the position is reset. An engine that comes back to an epoch's number then gets a new order of
        records and new draws. An evaluator that is told its trainer's epoch needs none, as that number seeds it.
        """
        position = self.position
        is_open = self.fetcher.state is PassState.OPEN
        if self.progress.is_restored and iteration == position.iteration:
            return
        position.current.done |= not is_open
        if iteration == 0:
            has_run = position.epoch > 0 or (position.seed is not None and not self.run.role.trains)
            run = position.run + (has_run and epoch < position.epoch)
            self.progress.position = Position(run=run, current=position.current if is_open else PassPosition())
            self.progress.is_restored = False
            self.fetcher.saved_source = {}

    def resumes(self, epoch: int) -> bool:
        """Whether a checkpoint from inside this epoch has just been loaded."""
        return self.progress.is_restored and not self.position.epoch_done and self.position.epoch == epoch

    def start_of(self, epoch: int, iteration: int, after: Position, first_pass: int | None = None) -> Position:
        """The position at which an epoch begins, given the position `after` the epoch before.

        A new pass takes the number of the epoch, or `first_pass` if that is given. A pass that continues keeps its
        number.
        """
        start = copy.deepcopy(after)
        is_restored = self.progress.is_restored and after is self.position
        if is_restored and self.resumes(epoch):
            start = self._for_this_rank(start)
            if self.run.role.uneven == "free" and not self.epoch_length:
                # All ranks must open the pass together, even a rank that has nothing left to read in it.
                start.current.done = False
        else:
            start.begin_epoch(epoch, iteration)
            if self.fetcher.state is not PassState.OPEN and not self.epoch_length:
                start.current = self.fetcher.following(first_pass or epoch)
        if is_restored and start.current.number + start.current.done > 1:
            self.fetcher.skip_first_pass()
        return start

    def begin_epoch(self, start: Position, *, syncs_each_step: bool, ahead_on: ControlGroup | None = None) -> Epoch:
        """Begin an epoch.

        If `ahead_on` is given, steps may be fetched ahead, and the ranks agree on them in that group.
        """
        run = self.run
        if run.control.ranks > 1 and not run.in_lockstep and start.own is None:
            start = replace(start, own=OwnProgress(run.control.rank, run.control.ranks, copy.deepcopy(start)))
        fetching = Fetching(
            run, ahead_on or run.control, Journal(self.progress, start), self.epoch_length, syncs_each_step
        )
        return Epoch(self.progress, self.fetcher, fetching, fetches_ahead=ahead_on is not None)

    def _for_this_rank(self, saved: Position) -> Position:
        """The position from which this rank resumes.

        If the ranks were not in lockstep, `saved` holds only for the rank that saved it. Any other rank goes back to
        the last common position, so that none of its records is skipped.
        """
        run, own = self.run, saved.own
        if own is None:
            return saved
        is_mine = not run.in_lockstep and (own.rank, own.ranks) == (run.control.rank, run.control.ranks)
        return saved if is_mine else own.common

    def replace_data(self, data: object) -> None:
        """Change the data between epochs. The user chose this change, so it is not reported as a changed source."""
        current = self.position.current
        if self.fetcher.state is PassState.OPEN:
            self.position.current = PassPosition(current.number + bool(self.epoch_length), done=False)
        elif not current.begun:
            current.source = {}
        self.fetcher.replace_data(data)

    def state_dict(self, position: Position | None = None) -> dict[str, Any]:
        return self.state_dict_for_later(position)()

    def state_dict_for_later(self, position: Position | None = None) -> Callable[[], dict[str, Any]]:
        """The state as it is now. Only the later call waits for the latest losses."""
        stored, loss = (
            write_position(replace(position or self.position, epoch_length=self.epoch_length)),
            self.progress.loss,
        )
        return lambda: stored | {"loss": loss.total()}

    def restore(self, position: Position) -> None:
        self.fetcher.close_pass()
        self.fetcher.saved_source = position.current.source
        self.progress.position = position
        self.progress.loss = EpochLoss(position.loss)
        self.progress.is_restored = True
        self.epoch_length = position.epoch_length or self.epoch_length

    def sources(self, control: ControlGroup) -> list[Facts]:
        """What each presharded rank's data is like, which a position says of one rank only. This is a collective."""
        return control.exchange(self.position.current.source) if self.options.presharded else []

    def restore_source(self, sources: list[Facts], control: ControlGroup) -> None:
        if len(sources) == control.ranks:
            self.position.current.source = self.fetcher.saved_source = sources[control.rank]

    def fail(self, error: BaseException) -> BaseException | None:
        """Stop the other ranks.

        If another rank's failure or a deadlock caused `error`, return an error that says so.
        """
        control, self.control = self.control, None
        self.close()
        if control is None or control.ranks == 1:
            return None
        close_all_pools()
        lost_peer = type(error) is RuntimeError and has_group() and any(map(lost_peers, gloo_groups(users_groups())))
        # Whatever the user's code has made of an interrupted wait, the interruption is the cause.
        was_interrupted = isinstance(error, Exception) and control.interruption not in (None, error)
        explained = control.failure() if lost_peer or was_interrupted else None
        control.leave(summary(explained or error), patient=not lost_peer)
        return explained

    def end_run(self) -> None:
        if self._run is not None:
            run, self._run = self._run, None
            self.fetcher.abandon_pass(run)
            run.close()

    def close(self) -> None:
        self.fetcher.close_pass()
        self.end_run()
        self.fetcher.close()
