"""Keeps the backward pass of an uneven step from overflowing in float16 where that of one process would not.

A rank's weight is its share of the samples times the number of ranks, so it can be far above 1. In such a step,
`scaler.scale(loss).backward()` divides by the number of ranks, and each parameter's gradient is multiplied by it again.
Any other use of the scaled loss is left alone, because there is no telling where its gradients begin and end.
"""

import contextlib
import functools
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from epochwise.step.running import Running, open_steps
from epochwise.step.sharding import unknown_wrapper
from epochwise.utils.walk import overridden

_PLAIN_FUNCTIONS = ("epochwise.", "torch.nn.", "torch.distributed.fsdp.", "torch._functorch.")
_LEAF = "torch::autograd::AccumulateGrad"


def with_headroom(running: Running, scaler: object) -> contextlib.AbstractContextManager[None]:
    """Wrap a step."""
    if not (running.is_weighed and isinstance(scaler, torch.amp.GradScaler) and scaler.is_enabled()):
        return contextlib.nullcontext()
    if unknown_wrapper(running.setting.networks):  # Its parameters may get their gradients unseen.
        return contextlib.nullcontext()
    stock_scale = scaler.scale

    def scale(outputs: torch.Tensor) -> object:
        scaled = stock_scale(outputs)
        if not (isinstance(scaled, torch.Tensor) and scaled.requires_grad):
            return scaled
        twin = scaled.as_subclass(torch.Tensor)  # A `MetaTensor` would pass the attribute on to its results.
        vars(twin)["backward"] = functools.partial(_backward, running, scaled)
        return twin

    return overridden(scaler, {"scale": scale})


def _backward(running: Running, scaled: torch.Tensor, *args: Any, **kwargs: Any) -> None:
    nodes, ranks = _nodes_of(scaled), len(running.step.counts)
    if any(map(_may_hide_leaves, nodes)) or running not in open_steps():
        return scaled.backward(*args, **kwargs)
    with contextlib.ExitStack() as lifting:
        lifting.enter_context(overridden(running, {"headroom": ranks}))
        # `weighing` lifts the networks' gradients. The step may train more than those, such as a loss with parameters.
        for node in nodes:
            leaf = node.variable if node.name() == _LEAF else None  # type: ignore[attr-defined]
            if leaf is not None and id(leaf) not in running.hooked:
                lifting.enter_context(leaf.register_hook(lambda each: None if each is None else each * ranks))
        return (scaled / ranks).backward(*args, **kwargs)


def _may_hide_leaves(node: Node) -> bool:
    """A function that is written in Python may run a backward pass of its own, as a reentrant checkpoint does."""
    return isinstance(node, BackwardCFunction) and not vars(type(node))["_forward_cls"].__module__.startswith(
        _PLAIN_FUNCTIONS
    )


def _nodes_of(tensor: torch.Tensor) -> list[Node]:
    nodes = [tensor.grad_fn] if tensor.grad_fn is not None else []
    seen = set(nodes)
    for node in nodes:
        earlier = {each for each, _ in node.next_functions if each is not None} - seen
        seen |= earlier
        nodes += earlier
    return nodes
