"""Refuses a loss for which no weight gives the gradient of one process."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch.nn.parallel import DistributedDataParallel

from epochwise.step.running import Hook, Setting, uncompiled
from epochwise.step.sharding import fsdp_modules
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
        self._after_forward: int | None = None  # the count of collectives, while a backward pass is due
        self._at_start = 0
        self._has_seen_one = False

    @contextlib.contextmanager
    def refused(self) -> Iterator[None]:
        networks = self._setting.networks
        with contextlib.ExitStack() as hooks:
            for network in modules_of(networks, DistributedDataParallel) or networks:
                if not isinstance(network, torch.jit.ScriptModule):  # TorchScript takes no hooks.
                    # These come first, because FSDP2's own hooks begin collectives.
                    hooks.enter_context(network.register_forward_pre_hook(Hook(self._look), prepend=True))
                    hooks.enter_context(network.register_forward_hook(Hook(self._note_forward), prepend=True))
                # The loss may be computed inside the network. DDP's own collectives come before its module runs.
                if isinstance(network, DistributedDataParallel) and _has_no_collectives(network.module):
                    hooks.enter_context(network.module.register_forward_pre_hook(Hook(self._note_start)))
                    hooks.enter_context(network.module.register_forward_hook(Hook(self._note_end)))
            yield
        self._after_forward, self._has_seen_one = None, False  # The graph's hooks may outlive the step.

    def _count(self) -> int:
        return collectives_begun(users_groups()) - self._setting.channel.device_collectives

    def _look(self, *_: object) -> None:
        self._has_seen_one |= self._after_forward not in (None, self._count())

    def _note_start(self, *_: object) -> None:
        self._at_start = self._count()

    def _note_end(self, module: torch.nn.Module, arguments: object, output: object) -> None:
        """A collective inside a network is part of a layer, unless the network returns a loss: a single number."""
        if any(each.ndim == 0 for each in _with_graphs(output)):
            self._has_seen_one |= self._count() != self._at_start

    def _note_forward(self, network: torch.nn.Module, arguments: object, output: object) -> None:
        graphs = _with_graphs(output)
        for each in graphs:
            each.register_hook(self._before_backward)
        if graphs or self._after_forward is not None:
            self._after_forward = self._count()

    @uncompiled
    def _before_backward(self, _: torch.Tensor) -> None:
        self._look()
        self._after_forward = None
        if self._has_seen_one:
            raise EpochwiseError(
                "The weight of an uneven step depends on what the loss is. Your code runs a collective in or after "
                f"the forward pass and before the backward pass, and a step of {self._setting.loader} has "
                f"{' + '.join(map(str, self._counts))} samples on its ranks. If the loss is divided by a count from "
                "all ranks, pass reduction='global'. If the collective is no part of the loss, pass reduction='mean'."
            )


def _with_graphs(output: object) -> list[torch.Tensor]:
    return [each for each in leaves_of(output) if isinstance(each, torch.Tensor) and each.grad_fn is not None]


def _has_no_collectives(module: torch.nn.Module) -> bool:
    """Whether it can be hooked, and has none of torch's layers that talk to other ranks."""
    is_synced = modules_of([module], torch.nn.SyncBatchNorm) or fsdp_modules([module])
    return not (is_synced or isinstance(module, torch.jit.ScriptModule))
