"""`PipelineHandler`, which most users need, and the four handlers that it joins. Each works alone, or beside it."""

import weakref

from ignite.engine import Engine

from epochwise.cache.shared import SharedCache, default_cache
from epochwise.engines.adapter import adapter_of
from epochwise.feed.options import (
    WARN_AFTER,
    Group,
    Key,
    Networks,
    PipelineOptions,
    Request,
    Restart,
    Uneven,
    pipeline_request,
)
from epochwise.feed.signatures import method_with
from epochwise.utils.messages import brief


class Handler:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._engine: weakref.ref[Engine] | None = None

    def attach(self, engine: Engine) -> None:
        """Attach to one engine, in any order with other handlers. Every rank that runs the engine must do so."""
        name = type(self).__name__
        if self._engine is not None:
            if self._engine() is engine:
                return
            raise ValueError(f"One {name} serves one engine, and this one is attached already. Make another.")
        feed = adapter_of(engine).feed
        feed.add(self._request)
        if feed.options.caches:
            vars(engine.state)["runtime_cache"] = feed.options.own_cache or default_cache()
        self._engine = weakref.ref(engine)


class PipelineHandler(Handler):
    """Makes every epoch of an engine hold every record exactly once, on any number of ranks and workers.

    Attach one to each engine, on every rank. After each epoch, `engine.state.data_report` says what the epoch held.
    It does the work of `EpochHandler`, `ShardHandler`, `CacheHandler` and `StallHandler` together.

    Args:
        restart: A function that returns fresh data, as you would give it to `engine.run`. It is called for each pass
            over the data after the first. Use it when the data is a one-shot iterator.
        cache: `True`, or a `SharedCache`, caches the results of the deterministic transforms. What a `CacheDataset`
            has computed moves there. One with `runtime_cache` uses the shared cache even without this option.
        local: Set it if this rank runs the engine alone, such as an evaluator on rank 0.
        invariant: Makes dropout, BatchNorm and a MONAI trainer's loss give the results of one process, on any number
            of ranks. The ranks then exchange a few numbers for each BatchNorm layer and for the loss.
        max_skipped: How many records of an epoch, on all ranks together, may fail to load and be left out.
        uneven: What happens when one rank has fewer records than the others. `"exact"` scales each rank's gradient by
            its share of the samples, `"drop"` ends the epoch on all ranks, `"pad"` repeats records, and `"free"` lets
            each rank go at its own pace. `"auto"` means `"exact"` for a MONAI trainer or with `network`, and `"free"`
            for a MONAI evaluator.
        network: The module or modules that are trained. It is needed if the engine has no `.network`.
        reduction: What a rank's loss is: the `"mean"` or the `"sum"` over its samples, or `"global"` for a sum that you
            divide by the ranks' mean count, as in detection. `None` means `"mean"`, unless a MONAI trainer's loss is
            one of torch's or MONAI's that sums.
        epoch_length: A fixed number of steps for each epoch. The data then continues from one epoch into the next,
            and starts again when it runs out.
        roll_call_timeout: How many seconds to wait for the other ranks when the engine first runs. `None` waits as
            long as the process group would, with a warning after 45 s.
        seed: The seed of the shuffle and of the random transforms. `None` takes the checkpoint's seed, or else the
            one that `set_determinism` or `torch.manual_seed` has set on rank 0.
        presharded: Set it if each rank has data of its own already, so that epochwise does not split it again.
        key: A function from a record to what must be equal on all ranks. Use it if records differ between machines,
            as paths may.
        group: The process group whose ranks share the data. `None` means all ranks.
        device: Deliver batches on this device, such as `"cuda"`, and run the random transforms there. `True` means the
            device of a MONAI engine.
        device_bytes: How many bytes of each rank's GPU may hold cached results. It applies if the pipeline moves its
            data to the GPU before the first random transform.
        warn_after: After waiting this many seconds for one batch, log where loading is stuck. `None` logs nothing.
        abort_after: After waiting this many seconds for one batch, end the workers and raise an error. `None` waits
            without a limit.

    Example:
        handlers = [epochwise.PipelineHandler(cache=True)]
        SupervisedTrainer(device, 2, loader, network, optimizer, loss, train_handlers=handlers).run()
    """

    @method_with(PipelineOptions)
    def __init__(self, options: PipelineOptions) -> None:
        super().__init__(pipeline_request(options))


class EpochHandler(Handler):
    """The part of `PipelineHandler` that makes each epoch one whole pass over the data.

    It also keeps the ranks in step, and puts the position in the data into the engine's `state_dict`.

    Args:
        restart: As for `PipelineHandler`.
        uneven: As for `PipelineHandler`.
        network: As for `PipelineHandler`.
        epoch_length: As for `PipelineHandler`.
        roll_call_timeout: As for `PipelineHandler`.

    Example:
        engine = Engine(train_step)
        epochwise.EpochHandler(restart=lambda: iter(loader)).attach(engine)
        engine.run(iter(loader), max_epochs=2)
    """

    def __init__(
        self,
        restart: Restart = None,
        *,
        uneven: Uneven = "auto",
        network: Networks = None,
        epoch_length: int | None = None,
        roll_call_timeout: float | None = None,
    ) -> None:
        values = {
            "restart": restart,
            "uneven": uneven,
            "network": network,
            "epoch_length": epoch_length,
            "roll_call_timeout": roll_call_timeout,
        }
        super().__init__(Request("EpochHandler", {**values, "keeps_epochs": True}))


class ShardHandler(Handler):
    """The part of `PipelineHandler` that splits the records between ranks and workers.

    It also shuffles anew in each epoch, and seeds the random transforms of each record. On several ranks, a plain
    Ignite engine needs an `EpochHandler` beside it, to say whether it trains.

    Args:
        seed: As for `PipelineHandler`.
        presharded: As for `PipelineHandler`.
        key: As for `PipelineHandler`.
        group: As for `PipelineHandler`.

    Example:
        epochwise.ShardHandler(seed=7).attach(Engine(train_step))
    """

    def __init__(
        self,
        *,
        seed: int | None = None,
        presharded: bool = False,
        key: Key = None,
        group: Group = None,
    ) -> None:
        values = {"seed": seed, "presharded": presharded, "key": key, "group": group}
        super().__init__(Request("ShardHandler", {**values, "seeds_order": True}))


class CacheHandler(Handler):
    """The part of `PipelineHandler` that caches the results of the deterministic transforms.

    Args:
        cache: The `SharedCache` to use. `None` means the job's cache in memory, which the trainer and the evaluator
            share. You find the cache on `engine.state.runtime_cache`.
        device_bytes: As for `PipelineHandler`.

    Example:
        epochwise.CacheHandler(epochwise.SharedCache(max_bytes=2**30)).attach(Engine(train_step))
    """

    def __init__(self, cache: SharedCache | None = None, *, device_bytes: int = 0) -> None:
        if cache is not None and not isinstance(cache, SharedCache):
            raise TypeError(f"cache must be a SharedCache, got {brief(cache)}.")
        super().__init__(Request("CacheHandler", {"cache": cache or True, "device_bytes": device_bytes}))


class StallHandler(Handler):
    """The part of `PipelineHandler` that reports a late batch, with the rank, the worker, the record and the stack.

    Only the time spent waiting for a batch counts. Slow steps and long validations do not.

    Args:
        warn_after: As for `PipelineHandler`.
        abort_after: As for `PipelineHandler`.

    Example:
        epochwise.StallHandler(warn_after=60, abort_after=600).attach(Engine(train_step))
    """

    def __init__(self, warn_after: float | None = WARN_AFTER, abort_after: float | None = None) -> None:
        values = {"warn_after": warn_after, "abort_after": abort_after}
        super().__init__(Request("StallHandler", {**values, "reports_stalls": True}))
