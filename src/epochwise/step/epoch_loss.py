"""The mean of `step_loss` over an epoch's samples."""

import math
from dataclasses import dataclass

from epochwise.order.position import LossSum
from epochwise.step.step_loss import StepLoss
from epochwise.utils.messages import EpochwiseError

_MOST_UNREAD = 128


@dataclass(frozen=True)
class EpochLoss:
    """The latest losses are left unread, because reading one waits for the other ranks and for the GPU."""

    read: LossSum = (0.0, 0)
    unread: tuple[tuple[StepLoss, int, int], ...] = ()  # each with its factor and its samples

    def plus(self, loss: StepLoss, samples: int, *, is_a_sum: bool) -> "EpochLoss":
        unread = (*self.unread, (loss, 1 if is_a_sum else samples, samples))
        if len(unread) < _MOST_UNREAD:
            return EpochLoss(self.read, unread)
        return EpochLoss(EpochLoss(self.read, unread[:-2]).total(), unread[-2:])

    def total(self) -> LossSum:
        total, count = self.read
        for loss, factor, samples in self.unread:
            try:
                total += loss.item() * factor
            except EpochwiseError:  # A rank has died before it sent this loss. The position must be saved all the same.
                total = math.nan
            count += samples
        return total, count
