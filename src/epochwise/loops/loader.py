"""`prepare`, and the loader that it returns."""

import contextlib
import logging
import os
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import TracebackType
from typing import Any, cast

import torch
from monai.metrics import Cumulative

from epochwise.feed.feed import DataFeed
from epochwise.feed.options import PipelineOptions, pipeline_request
from epochwise.feed.replay import NEEDS_INDEX, replayed
from epochwise.feed.run import Role, pass_config, ranks_of
from epochwise.feed.signatures import function_with
from epochwise.formats.position import read_position
from epochwise.loops.epochs import Epochs
from epochwise.loops.lightning import mend_logged_means
from epochwise.loops.resume import LoopSaver, MetricRows
from epochwise.loops.steps import FetchedStep, Loop, Seen
from epochwise.order.position import KEY
from epochwise.order.steps import in_record_order
from epochwise.ranks.control import ControlGroup
from epochwise.saving.parts import entries_of
from epochwise.saving.policy import checked_arguments, checked_names
from epochwise.sources.spec import spec_of
from epochwise.step.step_loss import StepLoss, is_loss
from epochwise.utils.events import emit
from epochwise.utils.generators import own_turn
from epochwise.utils.messages import EpochwiseError, Once, brief, collecting, require_count


@dataclass(frozen=True)
class StateTaken:
    """The script has asked for the position inside a `for` over a loader."""

    loader: str
    once: Once
    trains_late: bool  # whether an epoch's first step trained nothing, and its second did


@function_with(PipelineOptions)
def prepare(loader: Iterable[object], options: PipelineOptions) -> "PreparedLoader":
    """Give a loop without an engine all that `PipelineHandler` gives an engine. Call it on every rank.

    It returns a `PreparedLoader`. Each `for` over that is one epoch.

    Args:
        loader: A `DataLoader`, or any other iterable of batches. One that is prepared already is closed, and its
            original is prepared anew.
        network: The module or modules that the loop trains. For evaluation, pass `uneven="free"` instead.
        **options: Each other option of `PipelineHandler`, by name.

    Example:
        for batch in epochwise.prepare(loader, network=network, cache=True):
            optimizer.zero_grad()
            loss(network(batch["image"]), batch["label"]).backward()
            optimizer.step()
    """
    if isinstance(loader, PreparedLoader):  # as when a notebook's cell runs again
        loader.close()
        loader = loader._loader
    mend_logged_means()
    file, line, *_ = logging.getLogger().findCaller(stacklevel=3)  # The name is for messages and observers only.
    kind = "evaluation loader" if options.uneven == "free" else "loader"  # One line may prepare both.
    return PreparedLoader(loader, options, f"the {kind} prepared at {Path(file).name}:{line}")


@function_with(PipelineOptions)
def steps_per_epoch(loader: Iterable[object], options: PipelineOptions) -> int | None:
    """Return the number of steps that an epoch will have on these ranks, or `None` if it cannot be known beforehand.

    Use it in place of `len(loader)`, which does not know that the records will be split between ranks.

    Args:
        loader: The data, as the engine will get it.
        **options: The options that the engine's `PipelineHandler` will get. With `presharded=True`, call this function
            on every rank.

    Example:
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10 * epochwise.steps_per_epoch(loader))
    """
    return _step_count(_feed_for(loader, options), "exact" if options.uneven == "auto" else options.uneven)


class PreparedLoader:
    """The loader that `prepare` returns. Attributes such as `dataset` and `batch_size` are those of your own loader.

    `len` gives the number of steps in an epoch, or raises a `TypeError` if that cannot be known beforehand. Use the
    loader in a `with` block to have the workers end with the block, and an error in it raised on the other ranks too.

    Example:
        with epochwise.prepare(loader, uneven="free") as prepared:
            ids = [each for batch in prepared for each in batch["id"].tolist()]
            print(prepared.gather(ids), prepared.report)
    """

    def __init__(self, loader: Iterable[object], options: PipelineOptions, name: str) -> None:
        self._loader = loader
        self._name = name
        self._feed = _feed_for(loader, options)
        self._epochs = Epochs(self._feed)
        self._has_numbered = False  # whether `epochs` has been called
        role = self._role()
        # Presharded ranks need a collective to count the steps. Do it now, as `len` may be called on one rank alone.
        self._agreed_steps = [_step_count(self._feed, role.uneven)] if self._feed.options.presharded else []

    def __iter__(self) -> Iterator[Any]:
        self._epochs.close("iter(loader)")
        return self._batches()

    def __len__(self) -> int:
        (steps,) = self._agreed_steps or [_step_count(self._feed, self._role().uneven)]
        if steps is None:
            raise TypeError("The steps of this data are known only once it has run. To fix them, pass epoch_length=.")
        return steps

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __enter__(self) -> "PreparedLoader":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is not None:
            self._epochs.fail(error)
            return
        self._epochs.close()
        try:
            if self._feed.control is not None:
                # Wait for the other ranks, so that an error that one of them has yet to raise reaches this rank.
                self._feed.control.numbers(0, "to leave the with block")
        except BaseException as raised:
            self._epochs.fail(raised)
            raise
        self.close()

    def steps(self) -> Iterator[FetchedStep]:
        """Yield one epoch as `FetchedStep` objects, for code that fetches batches before it trains on them.

        You may fetch any number of steps ahead, also in another thread. Run each once and in order, by `with step:`.
        """
        for loop in [each for each in self._epochs.open if each.was_left_to_another_thread]:
            loop.close()
        self._feed.meet()
        return self._steps(fetches_ahead=True, cause="loader.steps()")

    @property
    def filler(self) -> bool:
        """Whether the running step's batch is a repeat, which this rank runs only to keep up with the others."""
        loop = self._running_loop()
        return loop is not None and loop.running is not None and loop.running.step.filler

    @property
    def step_records(self) -> list[int]:
        """The indices in the dataset of this rank's records in the running step. A filler has none."""
        loop = self._running_loop()
        if loop is None or loop.running is None:
            raise EpochwiseError(
                f"step_records belongs to a running step, but {self._name} has none. Read it in the loop."
            )
        if (indices := loop.running.step.indices) is None:
            raise EpochwiseError(f"step_records {NEEDS_INDEX}")
        return indices

    def replay(self, epoch: int, step: int) -> Any:
        """Load this rank's batch of one step again, with the same augmentation. It moves no position.

        On one rank with the job's global batch size, it gives the batch of all ranks. It returns `None` if this rank
        has had no record in that step. In a new process, call `resume` or `load_state_dict` first, or give `prepare`
        the job's `seed`.

        Args:
            epoch: The epoch, counted from 1.
            step: The step within that epoch, counted from 1.
        """
        require_count("epoch", epoch, 1)
        require_count("step", step, 1)
        role = self._role()
        if (seed := self._epochs.known_seed(role)) is None:
            raise EpochwiseError(
                "replay needs the job's seed, but this loader has none yet. Call resume or load_state_dict first, or "
                "give prepare the seed= that `epochwise checkpoint info` shows."
            )
        with own_turn():
            return replayed(self._feed, role.uneven, seed, epoch, step)

    def step_loss(self, loss: torch.Tensor | float) -> StepLoss | None:
        """Return the loss over the samples of all ranks, for logging. Call it on every rank, inside the step.

        A rank that runs a filler must call it too. The first call of each step counts for `report["loss"]`.

        The call does not wait for the other ranks. Reading the result does, by `float(...)`, `.item()` or formatting.

        Args:
            loss: This rank's loss in the running step, as one number.
        """
        loop = self._running_loop()
        if loop is None or loop.running is None or not is_loss(loss):
            raise ValueError(f"step_loss takes the loss of the current step, as one number, got {brief(loss)}.")
        return loop.epoch.step_loss(loss, loop.running.step)

    @property
    def report(self) -> dict[str, float]:
        """What the last epoch held, for all ranks together. It is there from that epoch's last step on."""
        return cast(dict[str, float], dict(self._epochs.report or {}))

    def epochs(self, count: int, start: int = 1) -> Iterator[int]:
        """Yield the epoch numbers. After a resume, it starts at the epoch that was interrupted.

        If you have loaded a `state_dict` from an epoch's last step, that epoch comes again with no steps, so that the
        code after the inner loop still runs for it.

        Args:
            count: The number of epochs of the whole job, including those that this loader has been through.
            start: The number of the job's first epoch.
        """
        require_count("count", count, 0)
        require_count("start", start, 0)
        self._epochs.close("loader.epochs()")
        self._epochs.forget_looks()
        position, counted = self._feed.position, self._epochs.counted
        done = position.epoch - (not position.epoch_done)
        if counted is not None and not self._has_numbered and done > 0:
            self._feed.opener.once.warn(
                f"epochs({count}) leaves out {min(done, count)}, because {self._name} has been through that many "
                f"already. If those were no part of the training, loop over range({count})."
            )
        elif counted is not None and self._has_numbered and 0 < count <= done:
            self._feed.opener.once.warn(
                f"epochs({count}) yields nothing, because its count is a total, and {self._name} has been through "
                f"{done} already. For {count} more, call epochs({done + count})."
            )
        self._has_numbered = True
        numbers, resumer = range(start + done, start + count), self._epochs.resumer
        return iter(numbers) if resumer is None else resumer.epochs(numbers)

    def resume(
        self,
        directory: str | os.PathLike[str],
        *,
        every: int | None = None,
        parts: Mapping[str, object] | None = None,
        fresh: Sequence[str] = (),
    ) -> None:
        """Load the checkpoint in `directory`, if there is one, and save there from now on. Call it on every rank.

        It saves after each epoch of `epochs`, before each epoch's last step, and on SIGTERM or Ctrl-C.

        Args:
            directory: The folder for the checkpoints. Every rank must be able to read it.
            every: Also save after every so many steps. With `uneven="free"`, it counts the cases of each rank.
            parts: All other state to save, by name: optimizers, schedulers, scalers and anything else with a
                `state_dict`, tensors, MONAI's metrics, and dicts and lists, which are filled in place. The networks
                that you passed to `prepare` for training are saved without this. A value of `None` leaves a part out.
            fresh: Names of parts, such as `["optimizer", "scheduler"]`. If the script builds any of them with other
                settings than were saved, they all start afresh. Without this, other settings are an error.
        """
        if isinstance(parts, Mapping):
            parts = {name: MetricRows(each) if isinstance(each, Cumulative) else each for name, each in parts.items()}
        folder, parts = checked_arguments(directory, every, parts)
        if self._epochs.resumer is not None or self._running_loop() is not None:
            raise ValueError(f"Call resume once, before the loop, but {self._name} has had it or is inside a step.")
        parts = {name: each for name, each in parts.items() if each is not self}
        held = [
            x
            for each in parts.values()
            for x in (entries_of(each).values() if isinstance(each, dict | list) else [each])
        ]
        others = {each._name for each in held if isinstance(each, PreparedLoader)}
        resumer = LoopSaver(self._feed, self._role(), folder, every, parts, checked_names(fresh), others)
        resumer.restore(self._epochs.restore)
        self._epochs.resumer = resumer

    def gather(self, values: Any) -> Any:
        """Give every rank the values of all ranks, in the order of the records. Call it on every rank, after the loop.

        Args:
            values: One for each record, or each sample, that this rank has had in the last epoch. The result is a
                list. A MONAI cumulative metric is pooled in place and returned, ready for `aggregate()`.
        """
        self._epochs.close("loader.gather()")
        latest, control = self._epochs.latest, self._feed.meet()
        if any(control.numbers(latest is not None and latest.outcome.lacks_steps, "in gather")):
            text = (
                "This epoch was resumed in its middle, so gather cannot cover the records before that. To keep them, "
                "use loader.resume with uneven='free', and name the list or the metric in parts=."
            )
            if self._feed.options.uneven == "free":
                raise EpochwiseError(text)
            self._feed.opener.once.warn(text)
        return _gathered(values, latest.outcome.seen if latest else [], control)

    def state_dict(self) -> dict[str, Any]:
        """Return the position in the data, for a saver of your own. A step that is running counts as done."""
        loop, counted = self._running_loop(), self._epochs.counted
        if loop is not None:
            if not loop.epoch.fetches_ahead:
                emit(StateTaken(self._name, self._feed.opener.once, self._epochs.checks.trains_late))
            return {KEY: self._feed.state_dict(loop.epoch.journal.after_next_step())}
        was_cut = counted is not None and counted is self._epochs.latest and not counted.outcome.is_whole
        if counted is not None and was_cut and self._feed.opener.once.first("state after a break"):
            self._feed.opener.once.warn(
                f"The loop was left after {counted.outcome.begun} steps, so that epoch counts as ended, and a resume "
                "from this state starts the next. To go on with the rest, call state_dict() before you leave."
            )
        return {KEY: self._feed.state_dict()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue from a saved position, also on another number of ranks. Call it on every rank.

        Args:
            state_dict: What `state_dict()` returned.
        """
        if not isinstance(state_dict, Mapping) or KEY not in state_dict:
            raise ValueError(f"load_state_dict takes what state_dict() returned, got {brief(state_dict)}.")
        self._epochs.restore(read_position(state_dict[KEY]))

    def close(self) -> None:
        """End the workers and the saving of checkpoints. Another `for` starts the workers again."""
        with self._epochs.none_beginning():
            self._epochs.close()
            self._feed.close()
        self._epochs.stop_saving()

    def _batches(self) -> Generator[Any, None, None]:
        with contextlib.closing(self._steps(fetches_ahead=False, cause="iter(loader)")) as steps:
            for step in steps:
                with step:
                    yield step.batch

    def _steps(self, *, fetches_ahead: bool, cause: str) -> Generator[FetchedStep, None, None]:
        yield from self._epochs.begin(self._role(), fetches_ahead=fetches_ahead, cause=cause).steps()

    def _running_loop(self) -> Loop | None:
        latest = self._epochs.latest
        return latest if latest is not None and latest.running is not None else None

    def _role(self) -> Role:
        options = self._feed.options
        ranks = len(ranks_of(options))
        if options.uneven in ("auto", "exact") and ranks > 1 and not options.networks:
            raise EpochwiseError(
                f"On {ranks} ranks, prepare must know what a rank does when it runs out of records first. For "
                "training, pass network=your_model. For evaluation, pass uneven='free'."
            )
        uneven = "exact" if options.uneven == "auto" else options.uneven
        return Role(
            self._name, uneven, uneven != "free", tuple(dict.fromkeys(options.networks)), reduction=options.reduction
        )


def _feed_for(loader: object, options: PipelineOptions) -> DataFeed:
    loader = loader._loader if isinstance(loader, PreparedLoader) else loader
    if not hasattr(loader, "__iter__"):
        raise TypeError(f"loader must be a DataLoader or another iterable, got {brief(loader)}.")
    feed = DataFeed()
    feed.add(pipeline_request(options))
    feed.fetcher.replace_data(loader)
    return feed


def _step_count(feed: DataFeed, uneven: str) -> int | None:
    if fixed := feed.options.epoch_length or feed.epoch_length:
        return fixed
    config = pass_config(feed.options, feed.position, uneven)
    with collecting([]):  # Drop any warnings, because the first pass gives them again.
        steps, exact = spec_of(feed.fetcher.data, config).steps(config)
    steps = steps if exact else None
    if config.split.shared or uneven == "free":
        return steps
    everyone = feed.meet().exchange(steps)
    known = [each for each in everyone if each is not None]
    if len(known) < len(everyone):
        return None
    return min(known) if uneven == "drop" else max(known)


def _gathered(values: Any, seen: Seen, control: ControlGroup) -> Any:
    if not isinstance(values, Cumulative):
        return _in_order(list(values), seen, control)
    rows = _in_order(list(zip(*values._buffers or ())), seen, control)
    # Mark the metric as synced, so that `aggregate` does not gather again. This rank's own rows stay as they are.
    values._synced_tensors = [torch.stack(column) for column in zip(*rows)] or None
    values._synced = True
    return values


def _in_order(values: list[Any], seen: Seen, control: ControlGroup) -> list[Any]:
    samples = [(step, row) for step, rows in seen for row in rows]
    records = list(dict.fromkeys(samples))
    everyone = control.exchange(
        (samples if len(values) == len(samples) else records, values), "in gather", any_class=True
    )
    for rank, (places, theirs) in enumerate(everyone):
        if len(places) != len(theirs):
            raise EpochwiseError(
                f"gather takes one value for each record of this epoch, but {control.name([rank])} has had "
                f"{len(places)} records and gives {len(theirs)} values. Leave out steps in which loader.filler is "
                "true, and reset a metric before each epoch. With resume, name the list or the metric in parts=."
            )
    order = in_record_order([places for places, _ in everyone])
    return [everyone[rank][1][index] for rank, index in order]
