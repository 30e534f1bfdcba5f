"""`PipelineHandler`: the one handler that most users need."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from epochwise.cache.shared import SharedCache
from epochwise.feed.options import WARN_AFTER, pipeline_request
from epochwise.handlers.base import Handler


class PipelineHandler(Handler):
    """`EpochHandler`, `ShardHandler`, `CacheHandler` and `StallHandler` in one, with their options.

    After each epoch, `engine.state.data_report` holds what happened, for all ranks together.

    Args:
        cache: `True`, or a `SharedCache`, caches the deterministic transforms. A dataset that asks for a
            runtime cache itself gets the shared one in any case.
        local: This rank runs the engine alone, such as an evaluator on rank 0.
        invariant: Dropout, BatchNorm and a MONAI trainer's loss come out as in one process, on any layout. It
            costs a small exchange for each BatchNorm layer and for the loss.
        max_skipped: How many records of an epoch, on all ranks together, may fail to load and be left out.
    """

    def __init__(
        self,
        restart: Callable[[], Iterable[Any]] | None = None,
        *,
        cache: bool | SharedCache = False,
        local: bool = False,
        invariant: bool = False,
        max_skipped: int = 0,
        uneven: str = "auto",
        network: torch.nn.Module | Sequence[torch.nn.Module] | None = None,
        epoch_length: int | None = None,
        roll_call_timeout: float | None = None,
        seed: int | None = None,
        presharded: bool = False,
        key: Callable[[Any], Any] | None = None,
        group: Any = None,
        device_bytes: int = 0,
        warn_after: float | None = WARN_AFTER,
        abort_after: float | None = None,
    ) -> None:
        options = {name: value for name, value in locals().items() if name not in ("self", "__class__")}
        super().__init__(pipeline_request(options))
