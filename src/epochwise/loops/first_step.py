"""Observes what a loop that saves checkpoints does in its first step."""

import contextlib
import threading
from collections.abc import Callable, Iterable

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from epochwise.loops.steps import Loop
from epochwise.saving.parts import Part
from epochwise.saving.weights import weights_in
from epochwise.step.running import Hook


class FirstStep:
    """A plain `for` counts a batch as done when the next is taken, and a prefetcher takes the second before any work.

    So work in the first step proves that nothing fetches ahead. Work is training, a call of a module that has weights,
    or a change to one of `parts`.

    Args:
        loop: A loop whose first step is about to begin.
        parts: Those that only the loop's body changes.
        on_module: It gets each outermost module that runs. Without it, only the loader's networks are watched.
    """

    def __init__(self, loop: Loop, parts: Iterable[Part], on_module: Callable[[torch.nn.Module], None] | None) -> None:
        self._loop = loop
        self._marks = [(part, part.mark()) for part in parts]
        self._on_module = on_module
        self._called: set[torch.nn.Module] = set()
        self._hooks = contextlib.ExitStack()
        self.close = self._hooks.close
        if on_module is not None:
            self._hooks.enter_context(register_module_forward_pre_hook(_OutsideGraphs(self._note)))
        for network in loop.epoch.run.role.networks:
            if not isinstance(network, torch.jit.ScriptModule):  # It takes no hooks of its own.
                self._hooks.enter_context(network.register_forward_pre_hook(_OutsideGraphs(self._note)))

    def has_worked(self) -> bool:
        has_run = self._loop.outcome.has_trained or bool(self._called)
        return has_run or any(part.mark() != mark for part, mark in self._marks)

    def _note(self, module: torch.nn.Module, _: object) -> None:
        running = self._loop.running  # Between two steps, only the loader's own transforms run.
        if running is None or running.thread != threading.get_ident() or module in self._called:
            return
        if weights_in(module):
            if self._on_module is not None:
                self._on_module(module)
            self._called.update(module.modules())


class _OutsideGraphs(Hook):
    """A hook that does nothing inside a compiled graph, so that it breaks none up."""

    def __call__(self, module: object, *passed: object) -> None:
        if not torch.compiler.is_compiling():
            super().__call__(module, *passed)
