"""The step that is running, for code inside the network and the loss."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from epochwise.order.steps import Step
from epochwise.ranks.in_step import StepChannel
from epochwise.step.weights import Weigher
from epochwise.utils.messages import Once

# Not local to a thread, as autograd runs a GPU's backward pass, and what that recomputes, in threads of its own.
_stack: list["Running"] = []

# torch.compile must not trace what reseeds or talks to other ranks. `torch.compiler.disable` is slow to import.
uncompiled = torch._disable_dynamo


@dataclass
class Running:
    step: Step
    channel: StepChannel
    weigher: Weigher
    once: Once
    invariant: bool
    shared: bool  # the other ranks run the other parts of this very step
    calls: dict[tuple[str, int], dict[int, int]]  # for each draw: the sizes that it has had, and at what count
    replaced: dict[int, str] = field(default_factory=dict)  # by a module's id: its name
    foreign_input: bool = False  # the network has got another number of samples than the step has
    first_call: int = 0
    loss: str = ""  # the name of the global loss that is running

    @functools.cached_property
    def ids(self) -> list[int]:
        return self.step.ids

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        _stack.append(self)
        try:
            yield
        finally:
            _stack[:] = [each for each in _stack if each is not self]

    @contextlib.contextmanager
    def replacing(self, modules: Sequence[tuple[str, torch.nn.Module]], around: Callable[..., Any]) -> Iterator[None]:
        """Have `around(running, module, forward, ...)` called in place of each module's `forward`."""
        before = [(module, vars(module).get("forward")) for _, module in modules]
        self.replaced.update((id(module), name) for name, module in modules)
        for module, own in before:
            vars(module)["forward"] = functools.partial(_forward, around, module, own)
        try:
            yield
        finally:
            for module, own in before:
                vars(module).pop("forward", None)
                vars(module).update({} if own is None else {"forward": own})


def current() -> Running | None:
    return _stack[-1] if _stack else None


@uncompiled
def _forward(around: Callable[..., Any], module: torch.nn.Module, own: Any, *args: Any, **kwargs: Any) -> Any:
    """A copy of the network that is made during a step takes this along. There it does nothing."""
    forward, running = own or functools.partial(type(module).forward, module), current()
    if running is None or id(module) not in running.replaced:
        return forward(*args, **kwargs)
    return around(running, module, forward, *args, **kwargs)
