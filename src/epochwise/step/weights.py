"""Weighs one rank's gradient for one step, so that DDP's mean over ranks is the mean over records."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel


def modules_of(networks: Sequence[torch.nn.Module], kind: Any) -> list[Any]:
    return list({id(each): each for net in networks for each in net.modules() if isinstance(each, kind)}.values())


def batch_norms(networks: Sequence[torch.nn.Module]) -> list[torch.nn.Module]:
    return modules_of(networks, _BatchNorm)


def gloo_groups(networks: Sequence[torch.nn.Module]) -> list[Any]:
    """The groups on which DDP may be waiting for this rank."""
    groups = (wrapper.process_group for wrapper in modules_of(networks, DistributedDataParallel))
    return [group for group in groups if "gloo" in group.name()]


class Weigher:
    """Scales the loss's gradient where the engine shows the loss, and else each parameter's gradient."""

    def __init__(self, networks: Sequence[torch.nn.Module]) -> None:
        self._networks = networks
        self._weight = 1.0
        self._loss_scaled = False

    @contextmanager
    def step(self, weight: float) -> Iterator[None]:
        self._weight, self._loss_scaled = weight, False
        parameters = {id(each): each for net in self._networks for each in net.parameters() if each.requires_grad}
        hooks = [parameter.register_hook(self._parameter_gradient) for parameter in parameters.values()]
        # A filler must not move BatchNorm's statistics either.
        norms = batch_norms(self._networks) if weight == 0 else []
        statistics = [(buffer, buffer.clone()) for norm in norms for buffer in norm.buffers()]
        try:
            yield
        finally:
            self._weight = 1.0
            for hook in hooks:
                hook.remove()
            for buffer, before in statistics:
                buffer.copy_(before)

    def weigh_loss(self, loss: Any) -> None:
        if self._weight != 1.0 and isinstance(loss, torch.Tensor) and loss.requires_grad:
            loss.register_hook(self._loss_gradient)

    def backward_ended(self) -> None:
        self._loss_scaled = False

    def _loss_gradient(self, gradient: torch.Tensor) -> torch.Tensor:
        self._loss_scaled = True
        return gradient * self._weight

    def _parameter_gradient(self, gradient: torch.Tensor | None) -> torch.Tensor | None:
        if gradient is None:  # under `find_unused_parameters`
            return None
        if self._weight != 0:
            return gradient if self._loss_scaled else gradient * self._weight
        if self._loss_scaled and not gradient.is_sparse:
            # Zero times NaN is NaN. What is finite came from other ranks, through SyncBatchNorm, and stays.
            return torch.nan_to_num(gradient, nan=0.0, posinf=0.0, neginf=0.0)
        return gradient.clone().zero_()
