"""Lets ranks evaluate at their own pace: DDP would broadcast its buffers in the forward pass, and wait."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel

from epochwise.ranks.control import ControlGroup
from epochwise.step.weights import batch_norms, modules_of


def share_buffers(networks: Sequence[torch.nn.Module], control: ControlGroup) -> None:
    """Give all ranks the buffers of rank 0, as DDP's broadcast would have."""
    owners = [*modules_of(networks, DistributedDataParallel), *batch_norms(networks)]
    buffers = list({id(buffer): buffer for owner in owners for buffer in owner.buffers()}.values())
    shared = control.broadcast(buffers, 0)
    if control.rank != 0:
        with torch.no_grad():
            for buffer, first in zip(buffers, shared):
                buffer.copy_(first)


@contextmanager
def no_buffer_broadcast(networks: Sequence[torch.nn.Module]) -> Iterator[None]:
    wrappers = modules_of(networks, DistributedDataParallel)
    # A forward pass changes this flag, so a rank with no batch would differ from the rest in the next step.
    flags = [wrapper.require_forward_param_sync for wrapper in wrappers]
    for wrapper in wrappers:
        # This replaces the method by one that returns False, as `bool()` does.
        vars(wrapper)["will_sync_module_buffers"] = bool
    try:
        yield
    finally:
        for wrapper, flag in zip(wrappers, flags):
            vars(wrapper).pop("will_sync_module_buffers", None)
            wrapper.require_forward_param_sync = flag


@contextmanager
def on_buffer_broadcast(act: Callable[[DistributedDataParallel], None]) -> Iterator[None]:
    """Call `act` with any DDP module that is about to broadcast its buffers. It slows every module down a little."""

    def look(module: torch.nn.Module, _: object) -> None:
        if isinstance(module, DistributedDataParallel) and module.will_sync_module_buffers():
            act(module)

    with register_module_forward_pre_hook(look):
        yield
