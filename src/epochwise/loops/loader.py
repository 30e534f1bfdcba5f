"""`prepare`, and the loader that it returns."""

import itertools
import logging
import weakref
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any

import torch

from epochwise.feed.feed import DataFeed
from epochwise.feed.options import EpochOptions, pipeline_parts
from epochwise.feed.run import Role, pass_config, ranks_of
from epochwise.loops.gather import Seen, gather
from epochwise.order.position import KEY, Position
from epochwise.order.steps import Step
from epochwise.ranks.control import Round, wait_until
from epochwise.ranks.deadlock import watch_this_thread
from epochwise.sources.spec import spec_of
from epochwise.step.step_loss import StepLoss, is_loss
from epochwise.utils.messages import EpochwiseError, brief, collecting, require_count, summary

_loaders: "weakref.WeakValueDictionary[int, PreparedLoader]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


def prepare(
    loader: Any, *, network: torch.nn.Module | Sequence[torch.nn.Module] | None = None, **options: Any
) -> "PreparedLoader":
    """Wrap the loader of a loop that has no engine. Each `for` over the result is one epoch. Call it on every rank.

    Args:
        loader: Any data that an engine takes.
        network: The module or modules that the loop trains. For evaluation, pass `uneven="free"` instead.
        **options: Those of `PipelineHandler`.
    """
    return PreparedLoader(loader, {"network": network, **options})


def steps_per_epoch(loader: Any, **options: Any) -> int | None:
    """The steps that an epoch will have on these ranks, or None if that cannot be known before it has run.

    Args:
        loader: The data, as the engine will get it.
        **options: Those that its `PipelineHandler` will get. With `presharded=True`, call it on every rank.
    """
    if options.get("uneven", "auto") == "auto":
        options["uneven"] = "exact"
    return _steps(_feed_for(loader, options), options["uneven"])


class PreparedLoader:
    """What `prepare` returns. Other attributes, such as `dataset` and `batch_size`, are the loader's own.

    Under `with`, an error in the block reaches the other ranks by name, and the workers end with the block.
    """

    def __init__(self, loader: Any, options: dict[str, Any]) -> None:
        self._step: Step | None = None
        self._loader = loader
        self._feed = _feed_for(loader, options)
        self._seen: Seen = []
        self._unheard: Round | None = None  # the counts of an epoch that this rank has left by `break`
        self._loop: weakref.ref[Any] | None = None
        uneven = self._role().uneven
        # Ranks with data of their own must ask each other, and `len` may be called on one rank alone.
        self._agreed_steps = [_steps(self._feed, uneven)] if options.get("presharded") else []
        _loaders[next(_numbers)] = self
        watch_this_thread()

    def __iter__(self) -> Iterator[Any]:
        self._close_loop()
        loop = self._epoch()
        self._loop = weakref.ref(loop)
        return loop

    def __len__(self) -> int:
        (steps,) = self._agreed_steps or [_steps(self._feed, self._role().uneven)]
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

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self._close_loop()
        try:
            if error is None and self._feed.control is not None:
                self._feed.control.numbers(0)  # another rank may yet fail
        except BaseException as raised:
            self._fail(raised)
            raise
        if error is not None:
            self._fail(error)
        self.close()

    @property
    def filler(self) -> bool:
        """Whether the current batch is a repeat, which this rank runs only to keep up with the others."""
        return self._step is not None and self._step.filler

    def step_loss(self, loss: torch.Tensor | float) -> StepLoss | None:
        """The mean of `loss` over the real samples of all ranks. Call it on every rank, in the loop's body.

        It waits for nothing. The result does when it is read, by `float(...)`, `.item()` or formatting.
        """
        if self._step is None or not is_loss(loss):
            raise ValueError(f"step_loss takes the loss of the current step, as one number, got {brief(loss)}.")
        return self._feed.run.effects.losses.send(loss, self._step)

    @property
    def report(self) -> dict[str, Any]:
        """What the last epoch held, for all ranks together."""
        if self._unheard is not None:
            sent, self._unheard = self._unheard, None
            self._feed.hear_counts(sent)
        return self._feed.report

    def epochs(self, count: int) -> Iterator[int]:
        """The numbers of the epochs that are left of 1 to `count`.

        After a checkpoint from an epoch's last step, that epoch comes again with no steps, so that the code behind
        the inner loop still runs for it.
        """
        require_count("count", count, 0)
        return iter(range(self._next_epoch(), count + 1))

    def gather(self, values: Any) -> Any:
        """Give every rank the values of all ranks, in the order of the records. Call it on every rank.

        Args:
            values: One for each record, or each sample, that this rank has had in the last epoch. The result is a
                list. A MONAI cumulative metric is pooled in place and returned, ready for `aggregate()`.
        """
        self._close_loop()
        return gather(values, self._seen, self._feed.meet())

    def state_dict(self) -> dict[str, Any]:
        """The position, the same on every rank. In the loop's body, the current step counts as done."""
        return {KEY: self._feed.state_dict()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a `state_dict`, on any number of ranks. Call it on every rank."""
        if not isinstance(state_dict, Mapping) or KEY not in state_dict:
            raise ValueError(f"load_state_dict takes what state_dict() returned, got {brief(state_dict)}.")
        position = Position.from_plain(state_dict[KEY])
        self._close_loop()
        self._feed.restore(position)

    def close(self) -> None:
        """End the workers. Another `for` starts them again."""
        self._close_loop()
        self._feed.close()

    def _next_epoch(self) -> int:
        return self._feed.position.epoch + self._feed.position.epoch_done

    def _role(self) -> Role:
        given, ranks = self._feed.options.get(EpochOptions) or EpochOptions(), len(ranks_of(self._feed.options))
        if given.uneven in ("auto", "exact") and ranks > 1 and not given.networks:
            raise EpochwiseError(
                f"On {ranks} ranks, prepare must know what a rank does when it runs out of records first. For "
                "training, pass network=your_model. For evaluation, pass uneven='free'."
            )
        uneven, networks = "exact" if given.uneven == "auto" else given.uneven, given.networks
        if uneven == "free" and not networks:  # DDP must not wait for a rank that has no batch
            networks = [each for loader in list(_loaders.values()) for each in loader._feed.role.networks]
        return Role(uneven, uneven != "free", tuple(dict.fromkeys(networks)))

    def _epoch(self) -> Generator[Any, None, None]:
        feed, stop = self._feed, 0
        self._seen, self._unheard = [], None
        try:
            feed.begin_run(feed.data, self._role(), logging.getLogger("epochwise"))
            epoch = self._next_epoch()
            feed.run.watchdog.nesting = _nesting
            if feed.run.in_lockstep and feed.role.uneven == "exact":
                feed.run.effects.refuse_without_loss("")
            feed.epoch_length = feed.run.epoch.epoch_length or feed.epoch_length
            feed.start(epoch, feed.position.iteration)
            feed.begin_epoch(epoch, feed.position.iteration)
            while not stop and (step := feed.next_step()) is not None:
                self._seen += [] if step.filler else [(feed.position.steps, step.batch.rows)]
                feed.commit(step)
                self._step = step
                with feed.running(step):
                    yield step.data
                if feed.run.in_lockstep:
                    stop = feed.agree_after_step()
                else:
                    feed.run.control.look_for_failure()
            if stop:
                feed.cut_epoch_short()
            feed.end_epoch(stop)
        except GeneratorExit:
            # That may be an error in the body, with the others inside DDP, so this rank must not insist on an answer.
            self._unheard = feed.leave_epoch()
            wait_until(self._unheard.arrived, 1.0)
        except BaseException as error:
            self._fail(error)
            raise
        finally:
            self._step = None
            feed.end_run()

    def _close_loop(self) -> None:
        if self._loop is not None and (loop := self._loop()) is not None and not loop.gi_running:
            loop.close()

    def _fail(self, error: BaseException) -> None:
        """The other ranks may be waiting in any of the job's loaders."""
        others = [each._feed.control for each in list(_loaders.values()) if each is not self and self._feed.control]
        for control in filter(None, others):
            if control.ranks > 1:
                control.blame(control.rank, summary(error))
        self._unheard = None
        if (explained := self._feed.fail(error)) is not None:
            raise explained from error


def _feed_for(loader: Any, options: dict[str, Any]) -> DataFeed:
    if not hasattr(loader, "__iter__") or isinstance(loader, PreparedLoader):
        raise TypeError(f"loader must be a DataLoader or another iterable that is not prepared, got {brief(loader)}.")
    feed = DataFeed()
    feed.options.add(pipeline_parts(**options), pipeline=True, handler="prepare")
    feed.options.local, feed.data, feed.prompt = options.get("local", False), loader, True
    return feed


def _steps(feed: DataFeed, uneven: str) -> int | None:
    if fixed := (feed.options.get(EpochOptions) or EpochOptions()).epoch_length or feed.epoch_length:
        return fixed
    config = pass_config(feed.options, feed.position, uneven)
    with collecting([]):  # the first pass gives the warnings
        steps, exact = spec_of(feed.data, config, lambda load: load).steps(config)
    steps = steps if exact else None
    if config.shared or uneven == "free":
        return steps
    everyone = feed.meet().exchange(steps)
    return None if None in everyone else (min if uneven == "drop" else max)(everyone)


def _nesting(thread: int) -> int:
    return sum(each._feed.active is not None for each in list(_loaders.values()))
