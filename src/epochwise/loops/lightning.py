"""Keeps the epoch's mean of Lightning's `self.log(..., sync_dist=True)` right when the ranks' shares are unequal.

Lightning divides the ranks' mean sum by their mean count, but keeps that count as an integer, which rounds 2.5 down. It
would also count the samples of a filler.
"""

import functools
import sys
from typing import Any

from epochwise.step.running import current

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
        is_filler = metric.meta.fx == "training_step" and (running := current()) is not None and running.step.filler
        original(metric, value, 0 if is_filler else batch_size)
        if hasattr(metric, "cumulated_batch_size"):
            metric.cumulated_batch_size = metric.cumulated_batch_size.float()

    logged.update = update
