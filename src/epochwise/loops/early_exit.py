"""A rank that leaves the loop before its forward pass, while the others have gone into DDP and wait for it."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from epochwise.feed.run import Run
from epochwise.ranks.control import disconnect
from epochwise.step.weights import gloo_groups, modules_of

# Not on the hook, which a copy of the network would take along.
_entered: "weakref.WeakSet[torch.nn.Module]" = weakref.WeakSet()


def _note(module: torch.nn.Module, _: Any) -> None:
    if torch.is_grad_enabled():
        _entered.add(module)


class EarlyExit:
    def __init__(self, run: Run) -> None:
        self._control, self._logger = run.control, run.logger
        self._wrappers = modules_of(run.role.networks, DistributedDataParallel) if run.in_lockstep else []
        self._key = ""
        for wrapper in self._wrappers:
            run.closing.callback(wrapper.register_forward_pre_hook(_note).remove)
            run.watchdog.during_step = self._look

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        _entered.difference_update(self._wrappers)
        self._key = f"left in round {self._control.rounds}"
        try:
            yield
        except GeneratorExit:
            if self._wrappers and _entered.isdisjoint(self._wrappers):
                self._control.store.set(self._key, str(self._control.rank))
            raise

    def _look(self) -> None:
        key, control = self._key, self._control
        if not _entered.isdisjoint(self._wrappers) and control.store.check([key]):
            rank = int(control.store.get(key))
            reason = (
                "It left the loop before its forward pass, while other ranks ran theirs. Break on all ranks, or after "
                "the optimizer's step."
            )
            self._logger.error(f"epochwise: stopping because of {control.name([rank])}. {reason}")
            control.blame(rank, reason)
            self._key = ""
            for group in gloo_groups(self._wrappers):
                disconnect(group)
