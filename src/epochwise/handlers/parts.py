"""The four handlers that `PipelineHandler` joins. Each also works alone, or beside it."""

from epochwise.cache.shared import SharedCache
from epochwise.feed.options import WARN_AFTER, Group, Key, Networks, Request, Restart, Uneven
from epochwise.handlers.base import Handler
from epochwise.utils.messages import brief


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
