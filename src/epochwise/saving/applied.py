"""Tells which optimizers have applied their gradients, so that a checkpoint need not hold those."""

import weakref
from collections.abc import Mapping
from typing import Any

import torch

from epochwise.ranks.control import ControlGroup
from epochwise.saving.optimizers import Optimizer
from epochwise.saving.parts import Part
from epochwise.step.running import uncompiled


class AppliedGradients:
    """Tracks which gradients an optimizer has applied.

    A loop may step before its backward pass, so a gradient counts as applied only if it is unchanged since the step.
    """

    def __init__(self, parts: Mapping[str, Part]) -> None:
        # A wrapper that has not run `Optimizer.__init__` takes no hooks, so its gradients are always saved.
        self._optimizers = {
            name: part.thing
            for name, part in parts.items()
            if isinstance(part, Optimizer) and "_optimizer_step_post_hooks" in vars(part.thing)
        }
        self._at_step: dict[int, dict[int, tuple[weakref.ref[torch.Tensor], int]]] = {}  # by optimizer, then gradient
        self._has_stepped = False
        self._hooks = [each.register_step_post_hook(self._note) for each in self._optimizers.values()]

    def stepped(self, control: ControlGroup) -> set[int]:
        """The ids of the optimizers that have applied their gradients on every rank.

        This is a collective, because the ranks must agree on the optimizers whose gradients they average and save.
        """
        own = {name for name, optimizer in self._optimizers.items() if self._has_applied(optimizer)}
        return {id(self._optimizers[name]) for name in own.intersection(*control.exchange(own))}

    def is_accumulating(self) -> bool:
        """Whether gradients are waiting, and no optimizer has stepped since `begin_step`."""
        return not self._has_stepped and not all(map(self._has_applied, self._optimizers.values()))

    def begin_step(self) -> None:
        self._has_stepped = False

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    @uncompiled
    def _note(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self._has_stepped = True
        self._at_step[id(optimizer)] = {id(each): (weakref.ref(each), _version(each)) for each in _gradients(optimizer)}

    def _has_applied(self, optimizer: torch.optim.Optimizer) -> bool:
        noted = self._at_step.get(id(optimizer), {})

        def is_untouched(gradient: torch.Tensor) -> bool:
            reference, version = noted.get(id(gradient), (lambda: None, None))
            return reference() is gradient and version == _version(gradient)

        return all(is_untouched(each) or _is_zero(each) for each in _gradients(optimizer))


def _gradients(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [each.grad for group in optimizer.param_groups for each in group["params"] if each.grad is not None]


def _shard(gradient: torch.Tensor) -> torch.Tensor:
    """This rank's shard of the gradient. FSDP2 adds to it directly, so only the shard's version shows a change."""
    return getattr(gradient, "_local_tensor", gradient)


def _version(gradient: torch.Tensor) -> int:
    return _shard(gradient)._version


def _is_zero(gradient: torch.Tensor) -> bool:
    return not gradient.is_sparse and not _shard(gradient).any()
