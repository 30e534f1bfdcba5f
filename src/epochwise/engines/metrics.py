"""Gives every rank the metrics that one process would have computed, and lets savers write each case once.

The libraries' own gathers need every rank to have had a batch, and Ignite's need equal shapes. So the ranks
pool the state on epochwise's group, and each then computes as if it were alone.
"""

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from ignite.engine import Engine, Events
from ignite.metrics import Metric, MetricsLambda, RunningAverage

from epochwise.cache.keys.describe import Fingerprinter
from epochwise.engines.idist import alone, introduce
from epochwise.engines.internals import EventHandler, handlers_on, owner_of, rerouted, skip
from epochwise.engines.metric_state import Attributes, MetricPool, is_best_metric_check, pool_of, state_of_metric
from epochwise.ranks.control import ControlGroup
from epochwise.saving.joining import Inseparable
from epochwise.utils.distributed import has_group
from epochwise.utils.messages import EpochwiseError
from epochwise.utils.walk import overridden


class EpochMetrics:
    """The metrics and savers of one epoch, in a job with several ranks."""

    def __init__(self, engine: Engine, control: ControlGroup, *, in_lockstep: bool) -> None:
        self._engine = engine
        self._control = control
        self._in_lockstep = in_lockstep and control.ranks > 1
        self._pools: dict[str, MetricPool] = {}
        self._unknown: dict[str, Metric] = {}
        self._had_records = False
        for handler, args in handlers_on(engine, Events.EPOCH_COMPLETED):
            owner = owner_of(handler)
            if isinstance(owner, Metric) and getattr(handler, "__name__", "") == "completed":
                self._add(owner, str(args[-1]))
            elif not isinstance(owner, Metric) and pool_of(owner) is not None:
                self._add(owner, type(owner).__name__)
        self._owners = {id(pool.owner) for pool in self._pools.values()}
        stepwise = (owner_of(handler) for handler, _ in handlers_on(engine, Events.ITERATION_COMPLETED))
        others = {id(each): each for each in stepwise if isinstance(each, Metric) and id(each) not in self._owners}
        self._others = list(others.values())
        self._averages = [each for each in self._others if isinstance(each, RunningAverage)]

    @property
    def owners(self) -> dict[str, object]:
        return {name: pool.owner for name, pool in self._pools.items()}

    @contextmanager
    def step_completed(self, step: int, rows: Sequence[int], counts: tuple[int, ...]) -> Iterator[None]:
        """Wrap the handlers of ITERATION_COMPLETED, to keep fillers out of the pooled metrics.

        Without lockstep, it also keeps every metric from waiting for the other ranks.
        """
        filler = not counts[self._control.rank if self._in_lockstep else 0]
        averages = self._averages if len(set(counts)) > 1 else []
        spared = self._owners | {id(each.src) for each in averages if pool_of(each.src)}

        def choose(handler: EventHandler) -> EventHandler | None:
            owner = owner_of(handler)
            if id(owner) in spared:
                return skip if filler else None
            return _as_if_alone(handler) if isinstance(owner, Metric) and not self._in_lockstep else None

        with ExitStack() as stack:
            if filler or (self._others and not self._in_lockstep):
                stack.enter_context(rerouted(self._engine, Events.ITERATION_COMPLETED, choose))
            for each in averages:
                stack.enter_context(overridden(each, {"update": functools.partial(self._average, each, counts)}))
            self._had_records |= not filler
            yield
        if not filler:
            for pool in self._pools.values():
                pool.note_step(step, rows)

    def state_dict(self, *, epoch_open: bool) -> dict[str, Any]:
        """What the metrics have seen on all ranks. This is a collective."""
        matters = epoch_open and (self._had_records or self._control.ranks == 1)
        own = {name: pool.own() for name, pool in self._pools.items()} if matters else None
        everyone = self._control.exchange((own, [state_of_metric(each) for each in self._others]))
        parts = [each for each, _ in everyone if each is not None]
        pooled = {name: pool.pooled([part[name] for part in parts]) for name, pool in self._pools.items() if parts}
        return {"pooled": pooled, "others": [others for _, others in everyone]}

    def unseen_in(self, saved: dict[str, Any]) -> list[str]:
        """The metrics that have no state in a checkpoint from mid-epoch."""
        are_alike = len(saved["others"][0]) == len(self._others)
        return [*(name for name in self._pools if name not in saved["pooled"]), *(() if are_alike else self._unknown)]

    def load_state_dict(self, saved: dict[str, Any], *, has_seen: bool) -> None:
        """Restore the metrics. Rank 0 takes all pooled state, and each rank its own state of the other metrics.

        `has_seen` says that they were saved in mid-epoch, with some of its records.
        """
        rank, before = self._control.rank, len(saved["others"])
        if has_seen and self._unknown and before > self._control.ranks:
            name, metric = next(iter(self._unknown.items()))
            raise EpochwiseError(
                f"A metric must cover the whole epoch, but {name!r} ({type(metric).__name__}) was saved in parts for "
                f"{before} ranks, which only its own compute() can join, and this job has {self._control.ranks}. "
                f"Finish this epoch on {before} ranks, or without that metric."
            )
        for name, pool in self._pools.items():
            if rank == 0 and name in saved["pooled"]:
                pool.take(saved["pooled"][name])
                self._had_records = True
        for index, metric in enumerate(self._others):
            theirs = saved["others"][0 if isinstance(metric, RunningAverage) else rank :]
            if theirs and len(theirs[0]) == len(self._others):
                vars(metric).update(theirs[0][index])

    def own_state(self) -> dict[str, Any]:
        """What the metrics have seen on this rank. This is no collective."""
        pools = {name: pool.own() for name, pool in self._pools.items()} if self._had_records else {}
        return {
            "had records": self._had_records,
            "pools": pools,
            "others": [state_of_metric(each) for each in self._others],
        }

    def load_own_state(self, saved: dict[str, Any]) -> None:
        self._had_records = saved["had records"]
        for name, pool in self._pools.items():
            if name in saved["pools"]:
                pool.take_own(saved["pools"][name])
        if len(saved["others"]) == len(self._others):
            for metric, attributes in zip(self._others, saved["others"]):
                vars(metric).update(attributes)

    def joined(self, states: Sequence[dict[str, Any]], stale: Collection[int]) -> dict[str, Any]:
        """What `own_state` would be on one rank that has had the cases of all, but for the stale ones."""
        if self._others:
            raise Inseparable(repr(next(iter(self._unknown), type(self._others[0]).__name__)))
        pools = {
            name: pool.joined([each["pools"][name] for each in states], stale) for name, pool in self._pools.items()
        }
        if lacking := [name for name, state in pools.items() if state is None]:
            raise Inseparable(repr(lacking[0]))
        return {"had records": True, "pools": pools, "others": []}

    def order_by(self, order: Mapping[int, int]) -> None:
        """The steps name their rows by the marks of their cases, and `order` has the place of each."""
        for pool in self._pools.values():
            pool.order = order

    def device_types(self) -> dict[str | int, str]:
        """Where each metric keeps its tensors: by name for the pooled ones, and by number for the others."""
        devices: dict[str | int, Any] = {name: self._device_of(pool) for name, pool in self._pools.items()}
        devices.update({index: metric._device for index, metric in enumerate(self._others)})
        return {key: torch.device(device or "cpu").type for key, device in devices.items()}

    def _device_of(self, pool: MetricPool) -> Any:
        if pool.holder is pool.owner:
            return getattr(pool.owner, "_device", None)
        return getattr(self._engine.state, "device", None)

    def _average(self, average: RunningAverage, counts: tuple[int, ...], output: Any) -> None:
        """Update a `RunningAverage` with the mean over the real samples, in place of Ignite's mean over the ranks."""
        update = functools.partial(type(average).update, average)
        pool = pool_of(average.src)
        if average.src is not None and pool is None:
            update(output)
            return
        output = output.detach() if pool is None and torch.is_tensor(output) else output
        everyone = self._control.exchange(pool.own() if pool else output)
        real: list[tuple[int, Any]] = [(count, each) for count, each in zip(counts, everyone) if count]
        if pool is None:
            _as_if_alone(update)(sum(count * each for count, each in real) / sum(counts))
            return
        _as_if_alone(update, pool.holder, pool.pooled([each for _, each in real]))(output)
        pool.owner.reset()

    @contextmanager
    def epoch_completed(self) -> Iterator[None]:
        names = self._control.exchange(sorted([*self._pools, *self._unknown]))
        self._require_same(names)
        if self._pools and has_group() and self._control.ranks == dist.get_world_size():
            introduce()  # The stock metrics would have done this, and a later handler on one rank may rely on it.
        own = {name: pool.own() for name, pool in self._pools.items()} if self._had_records else None
        everyone = self._control.exchange(own) if names[0] else []
        parts = [each for each in everyone if each is not None]
        if self._unknown and not self._in_lockstep and 0 < len(parts) < len(everyone):
            self._refuse_unknown([rank for rank, each in enumerate(everyone) if each is None])
        savers: dict[int, Attributes] = {}  # the pooled state of each, by its id
        with ExitStack() as stack:
            for name, pool in self._pools.items():
                state = pool.pooled([part[name] for part in parts]) if parts else {}
                if isinstance(pool.owner, Metric):
                    compute = _as_if_alone(pool.owner.compute, pool.holder, state)
                    stack.enter_context(overridden(pool.owner, {"compute": compute}))
                else:
                    savers[id(pool.owner)] = state
            if self._control.ranks == 1:
                for metric in self._unknown.values():
                    stack.enter_context(overridden(metric, {"compute": _as_if_alone(metric.compute)}))
            stack.enter_context(rerouted(self._engine, Events.EPOCH_COMPLETED, functools.partial(self._saving, savers)))
            yield
        self._compare_unknown()

    def _add(self, owner: object, name: str) -> None:
        if any(owner is each for each in (*(pool.owner for pool in self._pools.values()), *self._unknown.values())):
            return
        while name in self._pools or name in self._unknown:
            name += "'"
        if isinstance(owner, MetricsLambda):
            for index, inner in enumerate((*owner.args, *owner.kwargs.values())):
                if isinstance(inner, Metric):
                    self._add(inner, f"{name}[{index}]")
        elif (pool := pool_of(owner)) is not None:
            self._pools[name] = pool
        elif isinstance(owner, Metric) and not isinstance(owner, RunningAverage):
            self._unknown[name] = owner

    def _saving(self, savers: dict[int, Attributes], handler: EventHandler) -> EventHandler | None:
        saver: Any = owner_of(handler)
        if (state := savers.get(id(saver))) is None:
            return None
        mine = self._control.ranks == 1 or self._control.members[self._control.rank] == saver.save_rank
        return _as_if_alone(handler, saver, state | {"save_rank": 0}) if mine else skip

    def _require_same(self, names: list[list[str]]) -> None:
        for name in sorted({name for each in names for name in each}):
            if lacking := [rank for rank, each in enumerate(names) if name not in each]:
                raise EpochwiseError(
                    f"A metric or saver needs the cases of all ranks, but {name!r} is not attached on "
                    f"{self._control.name(lacking)}. Attach it on every rank. A saver writes on its save_rank only."
                )

    def _refuse_unknown(self, empty: list[int]) -> None:
        name, metric = next(iter(self._unknown.items()))
        raise EpochwiseError(
            f"The metric {name!r} ({type(metric).__name__}) cannot be made exact, because {self._control.name(empty)} "
            "got no record, and epochwise does not know where that metric keeps its state. Evaluate on no more ranks "
            "than there are records, or build the metric on MONAI's CumulativeIterationMetric or Ignite's EpochMetric."
        )

    def _compare_unknown(self) -> None:
        if not self._unknown:
            return
        values = {name: Fingerprinter().text(self._engine.state.metrics.get(name)) for name in self._unknown}
        everyone = self._control.exchange(values)
        for name in values:
            if any(each.get(name) != values[name] for each in everyone):
                raise EpochwiseError(
                    f"A metric must cover all records, but {name!r} has another value on each rank. Decorate its "
                    "compute() with ignite.metrics.metric.sync_all_reduce, or pass local=True to let each rank "
                    "evaluate all records."
                )


def without_metrics(engine: Engine) -> AbstractContextManager[None]:
    """Skip the metrics in an EPOCH_COMPLETED right after a resume. None has seen a batch, so each would raise."""

    def choose(handler: EventHandler) -> EventHandler | None:
        owner = owner_of(handler)
        return skip if isinstance(owner, Metric) or pool_of(owner) or is_best_metric_check(handler) else None

    return rerouted(engine, Events.EPOCH_COMPLETED, choose)


def _as_if_alone(function: EventHandler, holder: object = None, state: Attributes | None = None) -> EventHandler:
    def call(*args: object, **kwargs: object) -> object:
        with alone(), overridden(holder, state) if state else nullcontext():
            return function(*args, **kwargs)

    return call
