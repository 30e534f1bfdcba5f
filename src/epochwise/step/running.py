"""The steps that are running, for code inside the network and the loss. Several may be open, as under `zip`."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import torch

from epochwise.order.steps import Step, Weights, weights_of
from epochwise.ranks.in_step import StepChannel
from epochwise.utils.messages import Once

# The list is not thread-local, because autograd runs a GPU's backward pass, and what that recomputes, in threads of its
# own.
_open: list["Running"] = []

# torch.compile must not trace code that reseeds or talks to other ranks. The public `torch.compiler.disable` is slow to
# import.
uncompiled = torch._disable_dynamo

Forward = Callable[..., torch.Tensor]
Around = Forward  # It is called as `around(running, module, forward, ...)` in place of a layer's `forward`.


@dataclass(frozen=True)
class Setting:
    """What all steps of one run have in common."""

    loader: str  # the loader's name, for messages
    networks: tuple[torch.nn.Module, ...]
    channel: StepChannel
    once: Once
    uneven: str
    in_lockstep: bool  # whether the other ranks run their parts of the very same steps
    invariant: bool
    reduction: str | None  # None if nobody has said what the loss is

    @property
    def weighs(self) -> bool:
        return self.in_lockstep and (self.uneven == "exact" or self.reduction == "sum")


@dataclass(eq=False)
class Running:
    step: Step
    setting: Setting
    thread: int = field(default_factory=threading.get_ident)
    optimizers: set[int] = field(default_factory=set)  # the ids of the optimizers that have begun to step
    had_forward: bool = False  # This and `had_backward` are set only in a plain loop, by its `StepChecks`.
    had_backward: bool = False
    loss_is_weighed: bool = False  # This and `headroom` are set during a backward pass.
    headroom: int = 1  # what the pass's gradients have been divided by, so that they do not overflow
    hooked: set[int] = field(default_factory=set)  # the ids of the tensors whose gradients this step scales
    averaged: set[int] = field(default_factory=set)  # those that DDP has averaged since their latest forward pass
    layers: dict[int, tuple[str, Around]] = field(default_factory=dict)  # by a module's id: its name and its stand-in
    global_loss: str | None = None  # the name of the `GlobalLoss` that is running
    foreign_input: bool = False  # The network has got another number of samples than the step has.
    first_call: int = 0
    follows: list["Running"] = field(default_factory=list)  # open steps that had been trained when this one began

    @functools.cached_property
    def ids(self) -> list[int]:
        return self.step.ids

    @functools.cached_property
    def weights(self) -> Weights:
        return weights_of(self.step.counts, self.setting.uneven, self.setting.reduction)

    @property
    def weight(self) -> float:
        return self.weights[self.setting.channel.rank if self.setting.in_lockstep else 0]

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
        return self.setting.weighs and set(self.weights) != {1}

    @property
    def has_effects(self) -> bool:
        """Whether it matters, on any rank, that the user's code runs inside this step."""
        return bool(self.layers) or self.is_weighed

    @property
    def pending_weight(self) -> float:
        """In a backward pass: the factor that this rank's gradients have yet to get."""
        return 1.0 if loss_is_weighed() else self.weight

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
        """Call `around` in place of the `forward` of each of these layers. `layers` maps each layer to its name."""
        for module, name in layers.items():
            self.layers[id(module)] = name, around
            if not isinstance(own := vars(module).get("forward"), _ForwardInStep):
                vars(module)["forward"] = _ForwardInStep(module, own)
        try:
            yield
        finally:
            for module in layers:
                self.layers.pop(id(module), None)
                stand_in = vars(module).get("forward")
                if isinstance(stand_in, _ForwardInStep) and not any(id(module) in each.layers for each in _open):
                    del vars(module)["forward"]
                    if stand_in.own is not None:
                        vars(module)["forward"] = stand_in.own


def open_steps() -> list[Running]:
    """The open steps, the newest last."""
    return list(_open)


def loss_is_weighed() -> bool:
    """Whether the running backward pass comes from a loss that has got its weight."""
    return any(each.loss_is_weighed for each in _open)


def steps_in_force() -> list[Running]:
    """The open steps that the code that runs now belongs to, the newest last.

    A step stays open until its loop asks for the next batch. Once it has been trained, it gives way to a later step for
    the same network. While the network is evaluated, a training step also gives way to a later step of an evaluation.
    """
    steps = [each for each in _open if not any(each in later.follows for later in _open)]
    training = [each for each in steps if each.setting.uneven != "free"]
    is_training = torch.is_grad_enabled() and any(net.training for each in training for net in each.setting.networks)
    if not training or (steps[-1] is not training[-1] and not is_training):
        return steps[-1:]
    return training


def current() -> Running | None:
    steps = steps_in_force()
    return steps[-1] if steps else None


class _ForwardInStep:
    """Replaces a layer's `forward` while a step runs. In a copy of the network, it just calls the real one."""

    def __init__(self, module: torch.nn.Module, own: Forward | None) -> None:
        self.module = module
        self.own = own

    @uncompiled
    def __call__(self, *args: object, **kwargs: object) -> object:
        module = self.module
        forward = self.own or functools.partial(type(module).forward, module)
        running = next((each for each in reversed(steps_in_force()) if id(module) in each.layers), None)
        if running is None:
            return forward(*args, **kwargs)
        return running.layers[id(module)][1](running, module, forward, *args, **kwargs)


class Hook:
    """A module's hook that calls a method. It keeps no object alive, and does nothing in a copy of the module."""

    def __init__(self, method: Callable[..., None] | None = None) -> None:
        self._method = None if method is None else weakref.WeakMethod(method)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Hook, ()

    @uncompiled
    def __call__(self, module: object, *passed: object) -> None:
        if self._method is not None and (method := self._method()) is not None:
            method(module, *passed)
