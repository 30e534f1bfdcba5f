"""A loss over the real samples of all ranks.

Every rank gets the whole value. Its gradient flows only into that rank's own samples. The gradient is scaled so that,
after the step's weight and DDP's mean over ranks, the result is the sum of all ranks' parts.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from monai import losses
from torch.autograd.function import FunctionCtx
from torch.overrides import TorchFunctionMode

from epochwise.order.steps import in_record_order
from epochwise.step.running import Forward, Running, current, uncompiled
from epochwise.utils.messages import EpochwiseError
from epochwise.utils.tensors import plain
from epochwise.utils.walk import leaves_of, map_leaves, overridden

T = TypeVar("T")

_OVERLAPS = (losses.DiceLoss, losses.GeneralizedDiceLoss, losses.TverskyLoss)
_BY_SAMPLE = (*_OVERLAPS, losses.FocalLoss, torch.nn.MSELoss, torch.nn.L1Loss, torch.nn.BCEWithLogitsLoss)
_SUMS_OF_PARTS = (losses.DiceCELoss, losses.DiceFocalLoss, losses.GeneralizedDiceFocalLoss, losses.DeepSupervisionLoss)


class GlobalLoss(torch.nn.Module):
    """Computes a loss over the samples of all ranks, with the value and gradient of one process. Call it on every rank.

    Use it for a loss that is not a mean over samples, such as Dice with `batch=True`. Each tensor argument must have
    this rank's samples, or rows of them, along its first axis. Bind other tensors with `functools.partial`. Outside a
    training step on several ranks, such as in evaluation, it just calls the loss.

    Args:
        loss: A module or a function. For MONAI's Dice family and for cross-entropy, ranks exchange a few sums.
            For any other loss, they exchange its arguments.

    Example:
        whole_loss = epochwise.GlobalLoss(torch.nn.MSELoss(reduction="sum"))
        for batch in epochwise.prepare(loader, network=network, invariant=True):
            whole_loss(network(batch["image"]), batch["label"]).backward()
    """

    def __init__(self, loss: Callable[..., Any]) -> None:
        if not callable(loss):
            raise TypeError(f"loss must be a module or a function, got {loss!r}.")
        super().__init__()
        self.loss = loss

    @uncompiled
    def forward(self, *args: object, **kwargs: object) -> Any:
        running = current()
        # A `GlobalLoss` inside another has nothing to add, because the outer one covers all ranks already.
        if running is None or not running.setting.in_lockstep or running.global_loss:
            return self.loss(*args, **kwargs)
        name = f"GlobalLoss({getattr(self.loss, '__name__', type(self.loss).__name__)})"
        with overridden(running, {"global_loss": name}):
            return _whole(running, self.loss, self.loss, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "loss" or name.startswith("_"):
                raise
            return getattr(self.loss, name)


def _whole(running: Running, loss: Any, call: Forward, *args: Any, **kwargs: object) -> torch.Tensor:
    kind, reduction = type(loss), getattr(loss, "reduction", None)
    # If `loss` is a plain attribute, it is a function and not a child module, so it could not be replaced.
    if kind in _SUMS_OF_PARTS and "loss" not in vars(loss):
        with running.replacing(dict.fromkeys(loss.children(), ""), _whole):
            return call(*args, **kwargs)
    if kind is torch.nn.CrossEntropyLoss and reduction != "none" and not kwargs and not args[1].is_floating_point():
        return _cross_entropy(running, loss, call, *args)
    if kind in _OVERLAPS and loss.batch:
        # With these options MONAI takes norms and not sums, which `_SumsOverRanks` would miss.
        if not (getattr(loss, "soft_label", False) or getattr(loss, "squared_pred", False)):
            with _SumsOverRanks(running):
                return call(*args, **kwargs)
    elif kind in _BY_SAMPLE and reduction in ("mean", "sum") and getattr(loss, "ignore_index", None) is None:
        share = running.step.count / sum(running.step.counts) if reduction == "mean" else 1
        return _total(running, call(*args, **kwargs) * share)
    gathered_args, gathered_kwargs = _gathered(running, (args, kwargs))
    return call(*gathered_args, **gathered_kwargs)


def _own_part(running: Running, tensor: torch.Tensor) -> torch.Tensor:
    """The same values, with a gradient that is scaled to cancel this rank's weight and DDP's mean over ranks."""
    step = running.step
    return _Scaled.apply(plain(tensor), 0.0 if step.filler else len(step.counts) / running.weight)


class _Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, tensor: torch.Tensor, factor: float) -> torch.Tensor:
        vars(ctx)["factor"] = factor
        # A filler gets zeros, because its values may not be finite.
        return tensor.view_as(tensor) if factor else torch.zeros_like(tensor)

    @staticmethod
    def backward(ctx: FunctionCtx, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient * vars(ctx)["factor"], None


def _total(running: Running, tensor: torch.Tensor) -> torch.Tensor:
    own = _own_part(running, tensor)
    total = running.setting.channel.gather(f"a sum for {running.global_loss}", own).sum(0, dtype=own.dtype)
    return total + (own - own.detach()) if own.requires_grad else total


class _SumsOverRanks(TorchFunctionMode):
    """A sum over the batch and space becomes a sum over all ranks' batches."""

    def __init__(self, running: Running) -> None:
        super().__init__()
        self._running = running

    def __torch_function__(
        self, func: Forward, types: object, args: Sequence[object] = (), kwargs: dict[str, object] | None = None
    ) -> object:
        result = func(*args, **kwargs or {})
        axes = (kwargs or {}).get("dim", args[1] if len(args) > 1 else None) if func is torch.sum else None
        return _total(self._running, result) if isinstance(axes, list) and 0 in axes else result


def _cross_entropy(
    running: Running, loss: torch.nn.CrossEntropyLoss, call: Forward, scores: torch.Tensor, target: torch.Tensor
) -> torch.Tensor:
    with overridden(loss, {"reduction": "sum"}):
        summed = plain(call(scores, target))
    counted = plain(target) != loss.ignore_index
    # Ignored targets are multiplied away. Picking the others out by their mask would make the host wait for a GPU.
    masses = counted if loss.weight is None else loss.weight[(plain(target) * counted).long()] * counted
    summed, mass = _total(running, torch.stack([summed, masses.sum().to(summed.dtype)]))
    return summed / mass if loss.reduction == "mean" else summed


def _gathered(running: Running, arguments: T) -> T:
    """The arguments, with each tensor holding the rows of all ranks in the order that one process would have."""
    step, channel = running.step, running.setting.channel
    tensors = [each for each in leaves_of(arguments) if torch.is_tensor(each) and each.ndim]
    own = list(step.batch.rows[: step.count]), [tuple(each.shape) for each in tensors]
    everyone = channel.exchange(f"the shapes for {running.global_loss}", own)
    if len({tuple(shape[1:] for shape in shapes) for _, shapes in everyone}) > 1:
        found = [shapes for _, shapes in everyone]
        raise EpochwiseError(f"A loss over all ranks needs tensors that differ in their first axis only, got {found}.")
    order = in_record_order([[(row,) for row in rows] for rows, _ in everyone])
    results = []
    for number, tensor in enumerate(tensors):
        sizes = [shapes[number][0] if rows else 0 for rows, shapes in everyone]
        mine = _own_part(running, tensor)[: sizes[channel.rank]]
        padded = torch.cat([mine.detach(), mine.new_zeros((max(sizes) - len(mine), *mine.shape[1:]))])
        gathered = channel.gather(f"an argument of {running.global_loss}", padded)
        parts = [each[:size] for each, size in zip(gathered, sizes)]
        parts[channel.rank] = mine
        if all(size % len(rows) == 0 for size, (rows, _) in zip(sizes, everyone) if rows):
            samples = [part.tensor_split(len(rows) or 1) for part, (rows, _) in zip(parts, everyone)]
            parts = [mine[:0], *(samples[rank][index] for rank, index in order)]
        results.append(torch.cat(parts))
    left = iter(results)
    return map_leaves(arguments, lambda each: next(left) if torch.is_tensor(each) and each.ndim else each)
