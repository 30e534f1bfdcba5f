"""The loss that one process would have in a step, and its mean over an epoch's samples, for logging."""

import math
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from typing import SupportsFloat, TypeGuard

import numpy as np
import torch
import torch.distributed as dist

from epochwise.order.position import LossSum
from epochwise.order.steps import Step, weights_of
from epochwise.step.running import Setting
from epochwise.utils.messages import EpochwiseError
from epochwise.utils.tensors import plain

_MOST_UNREAD = 128
Loss = torch.Tensor | float | np.floating


class StepLoss:
    """A number that may still be on its way. Only `float(...)`, `.item()` or formatting it waits."""

    def __init__(self, read: Callable[[], SupportsFloat]) -> None:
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

    def __reduce__(self) -> tuple[type, tuple[float]]:
        return float, (self.item(),)


def is_loss(value: object) -> TypeGuard[Loss]:
    if isinstance(value, torch.Tensor):
        return value.numel() == 1 and value.is_floating_point()
    return isinstance(value, float | np.floating)


class LossChannel:
    """Sends each step's loss to all ranks, and waits for none of them.

    The loss cannot wait for the next status, because a handler on one rank may read it before the others send that. A
    loss on a GPU is summed there, as a status would make the host wait for it.
    """

    def __init__(self, setting: Setting) -> None:
        self._setting = setting
        self._channel = setting.channel
        self._device: torch.device | None = None
        self._is_open: bool | None = None
        self._has_had_a_loss = False

    @property
    def is_used(self) -> bool:
        return self._is_open is not None

    def send(self, loss: object, step: Step) -> StepLoss | None:
        own = _number(loss)
        if not self._setting.in_lockstep:
            return None if own is None else StepLoss(lambda: own)
        if not self._agree(own):
            return None
        share = weights_of(step.counts, "exact", self._setting.reduction)[self._channel.rank] / len(step.counts)
        # A filler's loss is left out, because it may be NaN.
        read = self._sum(0.0 if step.filler else math.nan if own is None else own, share)
        # A step that returns no loss has none, as in one process. But a filler need not return its own.
        is_there = own is not None or (step.filler and self._has_had_a_loss)
        self._has_had_a_loss |= is_there
        return StepLoss(read) if is_there else None

    def _sum(self, value: torch.Tensor | float, share: float) -> Callable[[], SupportsFloat]:
        if self._device is None:
            receive = self._channel.send("step_loss", array("d", [float(value) * share]).tobytes())
            return lambda: sum(array("d", receive()[0]))
        total = torch.zeros((), device=self._device, dtype=torch.float64).add_(value, alpha=share)
        with self._channel.on_device_group() as group:
            work = dist.all_reduce(total, group=group, async_op=True)
        return lambda: (work.wait(), total)[1]

    def _agree(self, own: torch.Tensor | float | None) -> bool:
        """Whether the ranks are alike at their first step. If none has a loss yet, a later step may bring one."""
        if self._is_open is None:
            device = own.device if isinstance(own, torch.Tensor) else torch.device("cpu")
            kinds = self._channel.exchange("step_loss", own is not None and device.type)
            self._is_open = all(kinds) or not any(kinds)
            self._device = device if self._channel.device_group and set(kinds) == {"cuda"} else None
        return self._is_open


def _number(loss: object) -> torch.Tensor | float | None:
    """A loss on an accelerator stays a tensor, because reading it would wait for that device."""
    if not is_loss(loss):
        return None
    if not isinstance(loss, torch.Tensor):
        return float(loss)
    if loss.is_meta:
        return None
    return plain(loss).item() if loss.is_cpu else plain(loss).detach().reshape(())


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
