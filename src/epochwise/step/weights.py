"""Weighs one rank's gradient for one step, so that DDP's mean over ranks is the mean over records."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

from epochwise.step.optimizers import optimizer_steps
from epochwise.step.sharding import fsdp_modules, is_sharded
from epochwise.utils.messages import EpochwiseError


def modules_of(networks: Sequence[torch.nn.Module], kind: Any) -> list[Any]:
    return list({id(each): each for net in networks for each in net.modules() if isinstance(each, kind)}.values())


def batch_norms(networks: Sequence[torch.nn.Module]) -> list[torch.nn.Module]:
    return modules_of(networks, _BatchNorm)


def ddp_groups(networks: Sequence[torch.nn.Module]) -> list[dist.ProcessGroup]:
    """The groups on which DDP may be waiting for this rank."""
    return [wrapper.process_group for wrapper in modules_of(networks, DistributedDataParallel)]


class Weigher:
    """Scales the loss's gradient where the engine shows the loss, and else each parameter's gradient."""

    def __init__(self, networks: Sequence[torch.nn.Module]) -> None:
        self._networks = networks
        self._weight = 1.0
        self._loss_scaled = self._reached = False

    @property
    def pending(self) -> float:
        """In a backward pass: the factor that this rank's gradients have yet to get."""
        return 1.0 if self._loss_scaled else self._weight

    @contextmanager
    def step(self, weight: float, *, keep_statistics: bool) -> Iterator[None]:
        """With `keep_statistics`, a filler does not move BatchNorm's."""
        self._weight, self._loss_scaled, self._reached = weight, False, False
        parameters = {id(each): each for net in self._networks for each in net.parameters() if each.requires_grad}
        norms = batch_norms(self._networks) if weight == 0 and keep_statistics else []
        statistics = [(buffer, buffer.clone()) for norm in norms for buffer in norm.buffers()]
        sharded = fsdp_modules(self._networks)
        with ExitStack() as hooks, optimizer_steps() as stepped:

            def hook_gathered(module: torch.nn.Module, _: Any) -> None:
                """FSDP2 has just put the tensors that autograd runs on in place of its shards."""
                for each in module.parameters():
                    if each.requires_grad and id(each) not in parameters:
                        parameters[id(each)] = each
                        hooks.enter_context(each.register_hook(self._parameter_gradient))

            for each in parameters.values():
                if not (sharded and is_sharded(each)):
                    hooks.enter_context(each.register_hook(self._parameter_gradient))
            for module in sharded:
                hooks.enter_context(module.register_forward_pre_hook(hook_gathered))
            try:
                yield
            finally:
                self._weight = 1.0
                for buffer, before in statistics:
                    buffer.detach().copy_(before)
        if stepped and parameters and not self._reached:
            raise EpochwiseError(
                f"This step's gradient must be weighed, but none reached the parameters of "
                f"{', '.join(type(each).__name__ for each in self._networks)}. Pass the module that is trained as "
                "network=. If it is a wrapper that trains other tensors than its own, use uneven='drop' or 'pad'."
            )

    def weigh_loss(self, loss: Any) -> None:
        if self._weight != 1.0 and isinstance(loss, torch.Tensor) and loss.requires_grad:
            loss.register_hook(self._loss_gradient)

    def backward_ended(self) -> None:
        self._loss_scaled = False

    def _loss_gradient(self, gradient: torch.Tensor) -> torch.Tensor:
        self._loss_scaled = self._reached = True
        return gradient * self._weight

    def _parameter_gradient(self, gradient: torch.Tensor | None) -> torch.Tensor | None:
        if gradient is None:  # under `find_unused_parameters`
            return None
        self._reached = True
        if self._weight != 0:
            return gradient if self._loss_scaled else gradient * self._weight
        if self._loss_scaled and not gradient.is_sparse:
            # Zero times NaN is NaN. What is finite came from other ranks, through SyncBatchNorm, and stays.
            return torch.nan_to_num(gradient, nan=0.0, posinf=0.0, neginf=0.0)
        return gradient.clone().zero_()
