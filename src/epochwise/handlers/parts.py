"""The four handlers that `PipelineHandler` joins. Each also works alone, or beside it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from epochwise.cache.shared import SharedCache
from epochwise.feed.options import WARN_AFTER, Request
from epochwise.handlers.base import Handler
from epochwise.utils.messages import brief


class EpochHandler(Handler):
    """Makes each epoch one whole pass, keeps ranks in step, and saves the position in the engine's checkpoints.

    Args:
        restart: Returns what you would hand to `engine.run`. It is called for each pass after the first.
        uneven: What a rank does when it has fewer records than the others: `"exact"` weighs gradients and
            runs fillers, `"drop"` stops all ranks, `"pad"` repeats records, and `"free"` lets each rank go at
            its own pace. `"auto"` is `"exact"` for a MONAI trainer or with `network`, and `"free"` for a MONAI
            evaluator.
        network: The module or modules that are trained, if the engine has no `.network`.
        epoch_length: Steps per epoch. A pass then runs on across epochs, and restarts inside one.
        roll_call_timeout: Seconds to wait for the other ranks when the engine first runs. By default as long
            as the process group would, with a warning after 45 s.
    """

    def __init__(
        self,
        restart: Callable[[], Iterable[Any]] | None = None,
        *,
        uneven: str = "auto",
        network: torch.nn.Module | Sequence[torch.nn.Module] | None = None,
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
    """Deals records to ranks and workers, reshuffles each epoch, and seeds each record's random transforms.

    Args:
        seed: By default rank 0's, as `set_determinism` or `torch.manual_seed` left it, or the checkpoint's.
        presharded: Each rank's data is its own already, so it is not dealt again.
        key: Maps a record to its identity, for records such as paths that differ by machine.
        group: The process group whose ranks share the data. By default all.
    """

    def __init__(
        self,
        *,
        seed: int | None = None,
        presharded: bool = False,
        key: Callable[[Any], Any] | None = None,
        group: Any = None,
    ) -> None:
        values = {"seed": seed, "presharded": presharded, "key": key, "group": group}
        super().__init__(Request("ShardHandler", {**values, "seeds_order": True}))


class CacheHandler(Handler):
    """Routes deterministic transforms through a `SharedCache`, which it puts on `engine.state.runtime_cache`.

    Args:
        cache: By default the job's cache in memory, which trainer and evaluator share.
        device_bytes: How much of each rank's accelerator memory may hold deterministic results, if the
            pipeline moves its data there before the first random transform.
    """

    def __init__(self, cache: SharedCache | None = None, *, device_bytes: int = 0) -> None:
        if cache is not None and not isinstance(cache, SharedCache):
            raise TypeError(f"cache must be a SharedCache, got {brief(cache)}.")
        super().__init__(Request("CacheHandler", {"cache": cache or True, "device_bytes": device_bytes}))


class StallHandler(Handler):
    """Says who is stuck, on what, and where in the code. Slow steps and long validations are not stalls.

    Args:
        warn_after: Seconds of waiting for one batch after which a report is logged. None logs none.
        abort_after: Seconds after which the workers are ended and an error with that report is raised.
    """

    def __init__(self, warn_after: float | None = WARN_AFTER, abort_after: float | None = None) -> None:
        values = {"warn_after": warn_after, "abort_after": abort_after}
        super().__init__(Request("StallHandler", {**values, "reports_stalls": True}))
