"""Puts a rank's weight at the root of each backward pass, for a step that says when its loss is complete.

The weight then also reaches what the network exchanges with other ranks, as SyncBatchNorm does. It can be far above 1,
which could overflow float16 where one process would not. So under a scaler the root is also divided by the number of
ranks, and each parameter's gradient is multiplied by that again.
"""

import contextlib
from collections.abc import Callable, Sequence

import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode

from epochwise.step.running import Running
from epochwise.step.sharding import unknown_wrapper
from epochwise.utils.walk import leaves_of, overridden

_PLAIN_FUNCTIONS = ("epochwise.", "torch.nn.", "torch.distributed.fsdp.", "torch._functorch.")
_LEAF = "torch::autograd::AccumulateGrad"


class WeighedBackward(TorchFunctionMode):
    def __init__(self, running: Running, scaler: object) -> None:
        super().__init__()
        self._running = running
        is_scaled = isinstance(scaler, torch.amp.GradScaler) and scaler.is_enabled()
        # The parameters of an unknown wrapper may get their gradients unseen.
        self._wants_headroom = is_scaled and not unknown_wrapper(running.setting.networks)

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        running = self._running
        # After DDP has averaged some gradients, only the hooks on the parameters know which of them need the weight.
        if (func is not torch.Tensor.backward and func is not torch.autograd.backward) or running.averaged:
            return func(*args, **kwargs or {})
        roots = [each for each in leaves_of(args[0]) if isinstance(each, torch.Tensor)]
        nodes = _nodes_of(roots) if self._wants_headroom else []
        headroom = len(running.weights) if nodes and not any(map(_may_hide_leaves, nodes)) else 1
        with overridden(running, {"loss_is_weighed": True, "headroom": headroom}), contextlib.ExitStack() as hooks:
            # `weighing` lifts the networks' gradients. The step may train more, such as a loss with parameters.
            for node in nodes if headroom != 1 else ():
                leaf = node.variable if node.name() == _LEAF else None  # type: ignore[attr-defined]
                if leaf is not None and id(leaf) not in running.hooked:
                    hooks.enter_context(leaf.register_hook(lambda each: None if each is None else each * headroom))
            with torch.enable_grad():
                weighed = [root * (running.weight / headroom) for root in roots]
            return func(weighed[0] if func is torch.Tensor.backward else weighed, *args[1:], **kwargs or {})


def _may_hide_leaves(node: Node) -> bool:
    """A function that is written in Python may run a backward pass of its own, as a reentrant checkpoint does."""
    if not isinstance(node, BackwardCFunction):
        return False
    return not vars(type(node))["_forward_cls"].__module__.startswith(_PLAIN_FUNCTIONS)


def _nodes_of(tensors: list[torch.Tensor]) -> list[Node]:
    nodes = [each.grad_fn for each in tensors if each.grad_fn is not None]
    seen = set(nodes)
    for node in nodes:
        earlier = {each for each, _ in node.next_functions if each is not None} - seen
        seen |= earlier
        nodes += earlier
    return nodes
