"""Keeps the backward pass of an uneven step from overflowing in float16 where that of one process would not.

A rank's weight is its share of the samples times the number of ranks, so it can be far above 1. In such a step, all
that the scaler scales is also divided by the number of ranks, and each parameter's gradient is multiplied by it again.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from epochwise.step.running import Running
from epochwise.step.sharding import unknown_wrapper
from epochwise.utils.walk import map_leaves, overridden


def with_headroom(running: Running, scaler: object) -> contextlib.AbstractContextManager[None]:
    """Wrap an uneven step. The caller must reset `running.headroom` after the backward pass."""
    if not (isinstance(scaler, torch.amp.GradScaler) and scaler.is_enabled()):
        return contextlib.nullcontext()
    if unknown_wrapper(running.setting.networks):  # Its parameters may get their gradients unseen.
        return contextlib.nullcontext()
    stock_scale = scaler.scale

    def scale(outputs: Any) -> Any:
        return map_leaves(stock_scale(outputs), lambda each: _lowered(running, each))

    return overridden(scaler, {"scale": scale})


def _lowered(running: Running, scaled: object) -> object:
    if not (isinstance(scaled, torch.Tensor) and scaled.requires_grad):
        return scaled
    ranks = len(running.step.counts)

    def lower(gradient: torch.Tensor) -> torch.Tensor:
        running.headroom = ranks
        return gradient / ranks

    def lift(gradient: torch.Tensor | None) -> torch.Tensor | None:
        return None if gradient is None else gradient * running.headroom

    scaled.register_hook(lower)
    # `weighing` lifts the networks' gradients. But the step may train more than those, such as a loss with parameters.
    for leaf in _leaves_of_graph(scaled):
        if id(leaf) not in running.hooked:
            running.hooked.add(id(leaf))
            running.hooks.enter_context(leaf.register_hook(lift))
    return scaled


def _leaves_of_graph(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    nodes = [tensor.grad_fn] if tensor.grad_fn is not None else []
    seen = set(nodes)
    for node in nodes:
        if node.name() == "torch::autograd::AccumulateGrad":
            yield node.variable  # type: ignore[attr-defined]
        earlier = {each for each, _ in node.next_functions if each is not None} - seen
        seen |= earlier
        nodes += earlier
