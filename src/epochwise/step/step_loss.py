"""The step's loss over the real samples of all ranks, for logging."""

import math
from array import array
from collections.abc import Callable
from typing import Any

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
    return isinstance(value, float) or (torch.is_tensor(value) and value.numel() == 1 and value.is_floating_point())


class LossChannel:
    """Sums the ranks' losses. At their first step, the ranks agree on whether they all have one, and how to send it."""

    def __init__(self, channel: StepChannel, control: ControlGroup, *, shared: bool) -> None:
        self._channel = channel
        self._control = control
        self._shared = shared
        self._device: torch.device | None = None
        self._is_open: bool | None = None
        self._kept: KeptNumbers | None = None

    def keep(self, loss: Any, step: Step) -> StepLoss | None:
        """As `send`, for a loss that may never be read. Nothing is sent in a step until some rank has asked for one."""
        if step.loss_is_read or not self._shared:
            self.add_up_kept()
            return self.send(loss, step)
        if not self._agree(loss):
            return None
        self._kept = self._kept or KeptNumbers(self._control, "step_loss")
        return StepLoss(self._kept.keep(*_part_of(loss, step)))

    def send(self, loss: Any, step: Step) -> StepLoss | None:
        if not self._shared:
            own = _number(loss)
            return StepLoss(lambda: own) if is_loss(loss) and not getattr(loss, "is_meta", False) else None
        if not self._agree(loss):
            return None
        value, share = _part_of(loss, step)
        if self._device is None:
            receive = self._channel.send("step_loss", array("d", [float(value) * share]).tobytes())
            return StepLoss(lambda: sum(array("d", receive()[0])))
        total = torch.zeros((), device=self._device, dtype=torch.float64).add_(value, alpha=share)
        work = dist.all_reduce(total, group=self._channel.device_group, async_op=True)
        return StepLoss(lambda: (work.wait(), total)[1])

    def add_up_kept(self) -> None:
        """Give every rank the losses that were kept, so that they can be read at any later time. All ranks call it."""
        if self._kept is not None:
            self._kept.add_up(self._channel)
            self._kept = None

    def close(self) -> None:
        if self._kept is not None:
            self._kept.close()

    def _agree(self, loss: Any) -> bool:
        """Whether all ranks have a loss."""
        if self._is_open is None:
            kind = is_loss(loss) and (loss.device.type if torch.is_tensor(loss) else "cpu")
            kinds = self._channel.exchange("step_loss", kind)
            self._is_open = all(kinds) and "meta" not in kinds
            self._device = loss.device if self._channel.device_group and set(kinds) == {"cuda"} else None
        return self._is_open


def _number(loss: Any) -> torch.Tensor | float:
    """A loss on an accelerator stays a tensor, because reading it would wait for that device."""
    if not is_loss(loss):
        return math.nan
    if not torch.is_tensor(loss):
        return loss
    return plain(loss).item() if loss.is_cpu else plain(loss).detach().reshape(())


def _part_of(loss: Any, step: Step) -> tuple[torch.Tensor | float, float]:
    """This rank's loss and its share of the step. A filler's loss is left out, because it may be NaN."""
    return (0.0, 0.0) if step.filler else (_number(loss), step.count / sum(step.counts))
