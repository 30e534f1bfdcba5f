"""The step's loss over the real samples of all ranks, for logging."""

import math
from array import array
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from epochwise.order.steps import Step
from epochwise.ranks.control import ControlGroup
from epochwise.ranks.in_step import StepChannel
from epochwise.ranks.kept import KeptNumbers
from epochwise.utils.tensors import plain


class StepLoss:
    """A number that may still be on its way. Only `float(...)`, `.item()` or formatting it waits."""

    def __init__(self, read: Callable[[], Any]) -> None:
        self._read = read

    def item(self) -> float:
        value = float(self._read())
        self._read = lambda: value  # A second read needs no other rank.
        return value

    __float__ = item

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec)

    def __repr__(self) -> str:
        return repr(self.item())

    def __reduce__(self) -> tuple[Any, ...]:
        return float, (self.item(),)


def is_loss(value: Any) -> bool:
    if torch.is_tensor(value):
        return value.numel() == 1 and value.is_floating_point()
    return isinstance(value, float | np.floating)


class LossChannel:
    """Sums the ranks' losses. At their first step, the ranks agree on whether they can, and how to send them."""

    def __init__(self, channel: StepChannel, control: ControlGroup, *, shared: bool) -> None:
        self._channel = channel
        self._control = control
        self._shared = shared
        self._device: torch.device | None = None
        self._is_open: bool | None = None
        self._has_had_a_loss = False
        self._kept: KeptNumbers | None = None

    def keep(self, loss: Any, step: Step) -> StepLoss | None:
        """As `send`, for a loss that may never be read. Nothing is sent in a step until some rank has asked for one."""
        if step.loss_is_read or not self._shared:
            self.add_up_kept()
            return self.send(loss, step)
        if not self._agree(loss):
            return None
        self._kept = self._kept or KeptNumbers(self._control, "step_loss")
        return self._if_there_is_one(loss, step, self._kept.keep(*_part_of(loss, step)))

    def send(self, loss: Any, step: Step) -> StepLoss | None:
        if not self._shared:
            own = _number(loss)
            return StepLoss(lambda: own) if _has_a_value(loss) else None
        if not self._agree(loss):
            return None
        value, share = _part_of(loss, step)
        if self._device is None:
            receive = self._channel.send("step_loss", array("d", [float(value) * share]).tobytes())
            return self._if_there_is_one(loss, step, lambda: sum(array("d", receive()[0])))
        total = torch.zeros((), device=self._device, dtype=torch.float64).add_(value, alpha=share)
        work = dist.all_reduce(total, group=self._channel.device_group, async_op=True)
        return self._if_there_is_one(loss, step, lambda: (work.wait(), total)[1])

    def add_up_kept(self) -> None:
        """Give every rank the losses that were kept, so that they can be read at any later time. All ranks call it."""
        if self._kept is not None:
            self._kept.add_up(self._channel)
            self._kept = None

    def close(self) -> None:
        if self._kept is not None:
            self._kept.close()

    def _agree(self, loss: Any) -> bool:
        """Whether the ranks are alike. If none has a loss yet, as in a warm-up, a later step may bring one."""
        if self._is_open is None:
            kind = _has_a_value(loss) and (loss.device.type if torch.is_tensor(loss) else "cpu")
            kinds = self._channel.exchange("step_loss", kind)
            self._is_open = all(kinds) or not any(kinds)
            self._device = loss.device if self._channel.device_group and set(kinds) == {"cuda"} else None
        return self._is_open

    def _if_there_is_one(self, loss: Any, step: Step, read: Callable[[], Any]) -> StepLoss | None:
        """A step that returns no loss has none, as in one process. But a filler need not return its own."""
        is_there = _has_a_value(loss) or (step.filler and self._has_had_a_loss)
        self._has_had_a_loss |= is_there
        return StepLoss(read) if is_there else None


def _has_a_value(loss: Any) -> bool:
    return is_loss(loss) and not getattr(loss, "is_meta", False)


def _number(loss: Any) -> torch.Tensor | float:
    """A loss on an accelerator stays a tensor, because reading it would wait for that device."""
    if not _has_a_value(loss):
        return math.nan
    if not torch.is_tensor(loss):
        return float(loss)
    return plain(loss).item() if loss.is_cpu else plain(loss).detach().reshape(())


def _part_of(loss: Any, step: Step) -> tuple[torch.Tensor | float, float]:
    """This rank's loss and its share of the step. A filler's loss is left out, because it may be NaN."""
    return (0.0, 0.0) if step.filler else (_number(loss), step.count / sum(step.counts))
