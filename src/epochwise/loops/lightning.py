"""Keeps the epoch's mean of Lightning's `self.log(..., sync_dist=True)` right when the ranks' shares are unequal.

Lightning divides the ranks' mean sum by their mean count, but keeps that count as an integer, which rounds 2.5 down. It
would also count the samples of a filler. A step's own value cannot be synced if a rank may lack that step.
"""

import functools
import sys
from typing import Any

from epochwise.step.running import current
from epochwise.utils.messages import EpochwiseError

_MODULES = [f"{name}.trainer.connectors.logger_connector.result" for name in ("lightning.pytorch", "pytorch_lightning")]


def mend_logged_means() -> None:
    for name in _MODULES:
        if (logged := getattr(sys.modules.get(name), "_ResultMetric", None)) is not None:
            _wrap_update(logged)


@functools.cache
def _wrap_update(logged: Any) -> None:
    original = logged.update

    @functools.wraps(original)
    def update(metric: Any, value: object, batch_size: int) -> None:
        running = current()
        if running is not None and running.setting.uneven == "free" and running.setting.channel.ranks > 1:
            _require_no_sync_in_step(metric, running.setting.loader)
        is_filler = metric.meta.fx == "training_step" and running is not None and running.step.filler
        original(metric, value, 0 if is_filler else batch_size)
        if hasattr(metric, "cumulated_batch_size"):
            metric.cumulated_batch_size = metric.cumulated_batch_size.float()

    logged.update = update


def _require_no_sync_in_step(metric: Any, loader: str) -> None:
    """The collective of a rank's extra step would be matched with another one of the other ranks."""
    meta = metric.meta
    if metric.is_tensor and meta.on_step and meta.sync.should and not meta.sync.rank_zero_only:
        raise EpochwiseError(
            f"Ranks may have different numbers of steps of {loader}, but self.log({meta.name!r}, on_step=True, "
            "sync_dist=True) waits for all of them in each step. Pass on_step=False. To see each step's value, log it "
            "under another name without sync_dist."
        )
