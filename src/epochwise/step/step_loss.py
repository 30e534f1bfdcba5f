"""The step's loss over the real samples of all ranks, for logging."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from epochwise.order.steps import Step
from epochwise.ranks.in_step import StepChannel


class StepLoss:
    """A number that may still be on its way. Only `float(...)`, `.item()` or formatting it waits."""

    def __init__(self, read: Callable[[], Any]) -> None:
        self._read = read

    def item(self) -> float:
        return float(self._read())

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

    def __init__(self, channel: StepChannel, *, shared: bool) -> None:
        self._channel = channel
        self._shared = shared
        self._device: torch.device | None = None
        self._is_open: bool | None = None

    def send(self, loss: Any, step: Step) -> StepLoss | None:
        value = loss.detach().as_subclass(torch.Tensor).reshape(()) if torch.is_tensor(loss) and is_loss(loss) else loss
        if not self._shared:
            return StepLoss(lambda: value) if is_loss(value) and not getattr(value, "is_meta", False) else None
        if self._is_open is None:
            kind = is_loss(value) and (value.device.type if torch.is_tensor(value) else "cpu")
            kinds = self._channel.exchange("step_loss", kind)
            self._is_open = all(kinds) and "meta" not in kinds
            self._device = value.device if self._channel.device_group and set(kinds) == {"cuda"} else None
        if not self._is_open:
            return None
        part = 0.0 if step.filler else (value if is_loss(value) else math.nan) * (step.count / sum(step.counts))
        if self._device is None:
            receive = self._channel.send("step_loss", np.float64(float(part)).tobytes())
            return StepLoss(lambda: np.frombuffer(receive()[0]).sum())
        total = torch.zeros((), device=self._device, dtype=torch.float64).add_(part)
        work = dist.all_reduce(total, group=self._channel.device_group, async_op=True)
        return StepLoss(lambda: (work.wait(), total)[1])
