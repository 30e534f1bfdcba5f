"""The steps that are running, for code inside the network and the loss. Several may be open, as under `zip`."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import torch

from epochwise.order.steps import Step
from epochwise.ranks.in_step import StepChannel
from epochwise.utils.messages import Once

# It is not local to a thread, as autograd runs a GPU's backward pass, and what that recomputes, in threads of its own.
_open: list["Running"] = []

# torch.compile must not trace what reseeds or talks to other ranks. `torch.compiler.disable` is slow to import.
uncompiled = torch._disable_dynamo

Around = Callable[..., Any]  # It is called as `around(running, module, forward, ...)` in place of a layer's `forward`.


@dataclass(frozen=True)
class Setting:
    """What all steps of one run have in common."""

    loader: str  # its name, for messages
    networks: tuple[torch.nn.Module, ...]
    channel: StepChannel
    once: Once
    uneven: str
    in_lockstep: bool  # The other ranks run the other parts of the very same steps.
    invariant: bool
    draw_sizes: dict[tuple[str, int], dict[int, int]] = field(default_factory=dict)  # by draw: its sizes, at what count

    @property
    def weighs(self) -> bool:
        return self.in_lockstep and self.uneven == "exact"


@dataclass(eq=False)
class Running:
    step: Step
    setting: Setting
    thread: int = field(default_factory=threading.get_ident)
    optimizers: set[int] = field(default_factory=set)  # the ids of those that have begun to step
    had_forward: bool = False  # These two are noted only where a loop is watched.
    had_backward: bool = False
    weight_left: float | None = None  # In the backward pass of a weighed loss: the factor that parameters still need.
    hooked: set[int] = field(default_factory=set)  # the ids of the tensors whose gradients it scales
    hooks: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)  # They are removed after the step.
    layers: dict[int, tuple[str, Around]] = field(default_factory=dict)  # by a module's id: its name and its stand-in
    global_loss: str | None = None  # the name of the one that is running
    foreign_input: bool = False  # The network has got another number of samples than the step has.
    first_call: int = 0
    untrained_inside: dict[str, list[Fraction]] = field(default_factory=dict)  # by loader: the shares of such a step
    follows: list["Running"] = field(default_factory=list)  # open steps that had been trained when this one began

    @functools.cached_property
    def ids(self) -> list[int]:
        return self.step.ids

    @functools.cached_property
    def parameters(self) -> set[int]:
        return {id(each) for network in self.setting.networks for each in network.parameters()}

    @property
    def is_trained(self) -> bool:
        return self.had_backward or bool(self.optimizers)

    @property
    def is_touched(self) -> bool:
        return self.is_trained or self.had_forward

    @property
    def is_weighed(self) -> bool:
        return self.setting.weighs and not self.step.is_even

    @property
    def has_effects(self) -> bool:
        """Whether it matters, on any rank, that the user's code runs inside this step."""
        return bool(self.layers) or self.is_weighed

    @property
    def pending_weight(self) -> float:
        """In a backward pass: the factor that this rank's gradients have yet to get."""
        left = weight_left()
        return self.step.weight if left is None else left

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        if self.setting.uneven != "free":
            self.follows = [each for each in _open if each.is_trained and each.parameters & self.parameters]
        _open.append(self)
        try:
            yield
        finally:
            _open.remove(self)
            self.follows = []

    @contextlib.contextmanager
    def replacing(self, layers: Mapping[torch.nn.Module, str], around: Around) -> Iterator[None]:
        """Have `around` called in place of the `forward` of each of these layers, which come with their names."""
        for module, name in layers.items():
            self.layers[id(module)] = name, around
            if not isinstance(own := vars(module).get("forward"), _StandIn):
                vars(module)["forward"] = _StandIn(module, own)
        try:
            yield
        finally:
            for module in layers:
                self.layers.pop(id(module), None)
                stand_in = vars(module).get("forward")
                if isinstance(stand_in, _StandIn) and not any(id(module) in each.layers for each in _open):
                    del vars(module)["forward"]
                    vars(module).update({} if stand_in.own is None else {"forward": stand_in.own})


def open_steps() -> list[Running]:
    """The newest last."""
    return list(_open)


def weight_left() -> float | None:
    """None unless the running backward pass comes from a loss that has been weighed."""
    return next((each.weight_left for each in _open if each.weight_left is not None), None)


def steps_in_force() -> list[Running]:
    """The open steps that the code that runs now belongs to, the newest last.

    A step stays open until its loop asks for the next batch. Once it has been trained, it gives way to a later step for
    the same network. While the network is evaluated, a training step also gives way to a later step of an evaluation.
    """
    steps = [each for each in _open if not any(each in later.follows for later in _open)]
    training = [each for each in steps if each.setting.uneven != "free"]
    is_training = torch.is_grad_enabled() and any(net.training for each in training for net in each.setting.networks)
    return steps[-1:] if not training or (steps[-1] is not training[-1] and not is_training) else training


def current() -> Running | None:
    steps = steps_in_force()
    return steps[-1] if steps else None


class _StandIn:
    """A layer's `forward` while a step runs. A copy of the network takes it along, and there it does nothing."""

    def __init__(self, module: torch.nn.Module, own: Callable[..., Any] | None) -> None:
        self.module, self.own = module, own

    @uncompiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        forward = self.own or functools.partial(type(module).forward, module)
        running = next((each for each in reversed(steps_in_force()) if id(module) in each.layers), None)
        if running is None:
            return forward(*args, **kwargs)
        return running.layers[id(module)][1](running, module, forward, *args, **kwargs)
