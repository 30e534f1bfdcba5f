"""Keeps the score of Lightning's `self.log(..., sync_dist=True)` right when the ranks' shares are unequal.

Lightning divides the ranks' mean sum by their mean count, but keeps that count as an integer, which rounds 2.5 down.
"""

import functools
import sys
from typing import Any

_MODULES = [f"{name}.trainer.connectors.logger_connector.result" for name in ("lightning.pytorch", "pytorch_lightning")]


def count_in_floats() -> None:
    for name in _MODULES:
        if (logged := getattr(sys.modules.get(name), "_ResultMetric", None)) is not None:
            _wrap_update(logged)


@functools.cache
def _wrap_update(logged: Any) -> None:
    original = logged.update

    @functools.wraps(original)
    def update(metric: Any, *arguments: object, **options: object) -> None:
        original(metric, *arguments, **options)
        if hasattr(metric, "cumulated_batch_size"):
            metric.cumulated_batch_size = metric.cumulated_batch_size.float()

    logged.update = update
