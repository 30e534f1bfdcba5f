"""Weighs one rank's gradient for one step, so that DDP's mean over ranks is the mean over records."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TypeVar

import torch
import torch.distributed as dist
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

from epochwise.step.running import Hook, Running, loss_is_weighed, open_steps
from epochwise.step.sharding import fsdp_modules
from epochwise.utils.messages import EpochwiseError
from epochwise.utils.tensors import hookable, is_sharded

M = TypeVar("M", bound=torch.nn.Module)


def modules_of(networks: Sequence[torch.nn.Module], kind: type[M]) -> list[M]:
    return list({id(each): each for net in networks for each in net.modules() if isinstance(each, kind)}.values())


def batch_norms(networks: Sequence[torch.nn.Module]) -> list[_BatchNorm]:
    return modules_of(networks, _BatchNorm)


def ddp_groups(networks: Sequence[torch.nn.Module]) -> list[dist.ProcessGroup]:
    """The groups on which DDP may be waiting for this rank."""
    return [wrapper.process_group for wrapper in modules_of(networks, DistributedDataParallel)]


@contextmanager
def weighing(running: Running) -> Iterator[None]:
    """Scale each parameter's gradient by this rank's weight, in a step whose ranks differ in their samples."""
    networks = running.setting.networks
    hooked = running.hooked
    reached: set[int] = set()
    with ExitStack() as hooks:

        def hook_parameters(module: torch.nn.Module, _: object = None) -> None:
            for parameter in module.parameters():
                if id(parameter) not in hooked and not is_sharded(parameter):
                    # Frozen parameters are hooked too, because the step may still unfreeze them.
                    with hookable(parameter) as can_be_hooked:
                        if can_be_hooked:
                            hooked.add(id(parameter))
                            scale = functools.partial(_scaled, running, id(parameter), reached)
                            hooks.enter_context(parameter.register_hook(scale))

        for network in networks:
            hook_parameters(network)
        for module in fsdp_modules(networks):  # FSDP2 puts other tensors in place of its shards before each pass.
            hooks.enter_context(module.register_forward_pre_hook(hook_parameters))
        for wrapper in modules_of(networks, DistributedDataParallel):
            hooks.enter_context(_Averaging(running, wrapper).noted())
        if running.step.filler and not running.setting.invariant:
            hooks.enter_context(_statistics_kept(running))
        yield
    trainable = any(each.requires_grad for network in networks for each in network.parameters())
    if running.optimizers and trainable and not reached:
        raise EpochwiseError(
            f"This step's gradient must be weighed, but none reached the parameters of "
            f"{', '.join(type(each).__name__ for each in networks)}. Pass the module that is trained as "
            "network=. If it is a wrapper that trains other tensors than its own, use uneven='drop' or 'pad'."
        )


class _Averaging:
    """DDP averages one backward pass for each forward pass. A further one, as for a penalty, must get no weight."""

    def __init__(self, running: Running, wrapper: DistributedDataParallel) -> None:
        self._running = running
        self._wrapper = wrapper
        self._parameters = [each for each in wrapper.parameters() if each.requires_grad]

    @contextmanager
    def noted(self) -> Iterator[None]:
        with ExitStack() as hooks:
            if not self._wrapper.static_graph:  # With that option, one pass may reach a parameter several times.
                hooks.enter_context(self._wrapper.register_forward_pre_hook(Hook(self._forget)))
                for each in self._parameters:
                    hooks.enter_context(each.register_post_accumulate_grad_hook(self._note))
            yield

    def _forget(self, *_: object) -> None:
        if torch.is_grad_enabled():
            self._running.averaged.difference_update(map(id, self._parameters))

    def _note(self, parameter: torch.Tensor) -> None:
        if self._wrapper.require_backward_grad_sync and self._wrapper.require_forward_param_sync:
            self._running.averaged.add(id(parameter))


@contextmanager
def _statistics_kept(running: Running) -> Iterator[None]:
    """Restore BatchNorm's running statistics after a filler, which must not change them."""
    saved = [(buffer, buffer.clone()) for norm in batch_norms(running.setting.networks) for buffer in norm.buffers()]
    try:
        yield
    finally:
        if not any(running in later.follows and later.is_trained for later in open_steps()):
            for buffer, before in saved:
                buffer.detach().copy_(before)


def _scaled(running: Running, parameter: int, reached: set[int], gradient: torch.Tensor | None) -> torch.Tensor | None:
    if gradient is None:  # This happens under `find_unused_parameters`.
        return None
    reached.add(parameter)
    if parameter in running.averaged:
        return gradient
    if running.headroom != 1:
        gradient = gradient * running.headroom
    steps = open_steps()
    if len(steps) > 1 and _deciding_step(running, parameter, steps) is not running:
        return gradient
    if running.weight != 0:
        return gradient * running.pending_weight
    if loss_is_weighed() and not gradient.is_sparse:
        # A filler's loss has the weight 0, but zero times NaN is NaN. Any finite gradient has come from other ranks,
        # through SyncBatchNorm, and is kept.
        return torch.nan_to_num(gradient, nan=0.0, posinf=0.0, neginf=0.0)
    return gradient.clone().zero_()


def _deciding_step(running: Running, parameter: int, steps: list[Running]) -> Running:
    """Of the open steps that train a parameter, the one whose weight it gets. One weight must serve them all."""
    sharing = [each for each in steps if each is running or (each.setting.weighs and parameter in each.parameters)]
    in_force = [each for each in sharing if not any(each in later.follows for later in sharing)]
    deciding = in_force[-1]
    for other in sharing:
        if other.weights == deciding.weights:
            continue
        found = (
            f"{other.setting.loader} has {_per_rank(other)} samples on its ranks in this step, and "
            f"{deciding.setting.loader} has {_per_rank(deciding)}"
        )
        if other in in_force:
            raise EpochwiseError(
                f"Batches that are trained together need one weight for each rank, but {found}. Give both loaders "
                "drop_last=True, so that every step is full."
            )
        if deciding.setting.once.first(f"follows {other.setting.loader}"):
            deciding.setting.once.warn(
                f"Two steps are open: {found}. The gradient is weighed for the second, because the first has been "
                "trained already. If this pass uses both batches, give both loaders drop_last=True."
            )
    return deciding


def _per_rank(running: Running) -> str:
    return " + ".join(map(str, running.step.counts))
