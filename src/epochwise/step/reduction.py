"""Refuses a loss for which no weight gives the gradient of one process."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch.nn.parallel import DistributedDataParallel

from epochwise.step.running import Hook, Setting, uncompiled
from epochwise.step.sharding import fsdp_modules, unknown_wrapper
from epochwise.step.weights import modules_of
from epochwise.utils.distributed import collectives_begun, users_groups
from epochwise.utils.messages import EpochwiseError
from epochwise.utils.walk import leaves_of


def require_no_filler(counts: Sequence[int]) -> None:
    if not all(counts):
        raise EpochwiseError(
            f"With reduction='global', each rank needs samples of its own in each step, or your count would include a "
            f"repeated batch. But a step has {' + '.join(map(str, counts))} on its ranks. Pass drop_last=True, or "
            "choose a batch size that leaves the last step a record for each rank."
        )


class OwnCollectives:
    """Sees whether the user's code runs a collective from the start of a forward pass to its backward pass.

    The loss may then depend on the samples of other ranks, so it cannot be taken for a mean over this rank's.
    """

    def __init__(self, setting: Setting, counts: Sequence[int]) -> None:
        self._setting = setting
        self._counts = counts
        self._allowed: int | None = None  # the count of collectives, while a backward pass may be due
        self._has_seen_one = False

    @contextlib.contextmanager
    def refused(self) -> Iterator[None]:
        networks = self._setting.networks
        look, start, allow = Hook(self._look), Hook(self._start), Hook(self._allow)
        hooks = []
        for network in filter(_takes_hooks, modules_of(networks, DistributedDataParallel) or networks):
            # These come first, because FSDP2's own hooks begin collectives.
            hooks.append(network.register_forward_pre_hook(look, prepend=True))
            hooks.append(network.register_forward_hook(Hook(self._note_output), prepend=True))
            # DDP's own collectives come before its module runs.
            inner = network.module if isinstance(network, DistributedDataParallel) else network
            if _takes_hooks(inner) and not unknown_wrapper([inner]):
                hooks += [inner.register_forward_pre_hook(start), inner.register_forward_hook(look, prepend=True)]
        for layer in fsdp_modules(networks):
            hooks += [layer.register_forward_pre_hook(look, prepend=True), layer.register_forward_pre_hook(allow)]
        for layer in modules_of(networks, torch.nn.SyncBatchNorm):
            hooks += [layer.register_forward_pre_hook(look), layer.register_forward_hook(allow)]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()
            self._allowed, self._has_seen_one = None, False  # The graph's hooks may outlive the step.

    def _count(self) -> int:
        return collectives_begun(users_groups()) - self._setting.channel.device_collectives

    def _look(self, *_: object) -> None:
        self._has_seen_one |= self._allowed not in (None, self._count())

    def _start(self, *_: object) -> None:
        """A pass without gradients, as of a validation inside the step, makes no backward pass due."""
        if torch.is_grad_enabled() or self._allowed is not None:
            self._allowed = self._count()

    def _allow(self, *_: object) -> None:
        """The collectives since the last look are torch's own. A layer may also run again in the backward pass."""
        if self._allowed is not None:
            self._start()

    def _note_output(self, network: torch.nn.Module, arguments: object, output: object) -> None:
        self._start()
        for each in leaves_of(output):
            if isinstance(each, torch.Tensor) and each.grad_fn is not None:
                each.register_hook(self._before_backward)

    @uncompiled
    def _before_backward(self, _: torch.Tensor) -> None:
        self._look()
        self._allowed = None
        if self._has_seen_one:
            raise EpochwiseError(
                "The weight of an uneven step depends on what the loss is. Your code runs a collective in or after "
                f"the forward pass and before the backward pass, and a step of {self._setting.loader} has "
                f"{' + '.join(map(str, self._counts))} samples on its ranks. If the loss is divided by a count from "
                "all ranks, pass reduction='global'. If the collective is no part of the loss, pass reduction='mean'."
            )


def _takes_hooks(module: torch.nn.Module) -> bool:
    return not isinstance(module, torch.jit.ScriptModule)
