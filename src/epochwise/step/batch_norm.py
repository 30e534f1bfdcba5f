"""BatchNorm over the real samples of all ranks. The module's own code runs, and only `F.batch_norm` is another."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import once_differentiable
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from epochwise.step.running import Running
from epochwise.utils.tensors import plain, with_meta


def over_all_ranks(running: Running, module: Any, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not module.training and module.running_mean is not None:
        return forward(*args, **kwargs)
    with _Mode(running, running.layers[id(module)][0]):
        synced = isinstance(module, torch.nn.SyncBatchNorm)  # it would count a filler's samples
        return _BatchNorm.forward(module, *args, **kwargs) if synced else forward(*args, **kwargs)


def keeps_own_statistics(module: torch.nn.Module) -> bool:
    """Whether it takes statistics over the batch where they cannot be shared, as inside TorchScript."""
    kind = getattr(module, "original_name", type(module).__name__)
    if isinstance(module, torch.jit.ScriptModule) and kind.startswith("BatchNorm"):
        return all(each.requires_grad for each in module.parameters())  # else it is frozen
    return kind.startswith("InstanceNorm") and getattr(module, "running_mean", None) is not None


class _Mode(TorchFunctionMode):
    def __init__(self, running: Running, layer: str) -> None:
        super().__init__()
        self._running, self._layer = running, layer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._normalize if func is torch.nn.functional.batch_norm else func)(*args, **kwargs or {})

    def _normalize(
        self,
        input: torch.Tensor,
        running_mean: Any,
        running_var: Any,
        weight: Any = None,
        bias: Any = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> torch.Tensor:
        mean, variance, count = _statistics(plain(input).detach(), self._running, self._layer)
        if running_mean is not None:
            rate = ((count > 0).to(count.dtype) * momentum).to(running_mean.dtype)
            running_mean.lerp_(mean.to(running_mean.dtype), rate)
            running_var.lerp_((variance * count / (count - 1).clamp(min=1)).to(running_var.dtype), rate)
        statistics = mean, variance, count, eps
        return with_meta(_Normalize.apply(plain(input), weight, bias, *statistics, self._running, self._layer), input)


def _precise(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _statistics(values: torch.Tensor, running: Running, layer: str) -> tuple[torch.Tensor, ...]:
    """Ranks exchange means and variances. Sums of squares would cancel in float32."""
    own = values.new_zeros((3, values.shape[1]), dtype=torch.float64)
    if not running.step.filler and values.numel():
        own[0], own[1] = torch.batch_norm_update_stats(values.to(_precise(values.dtype)), None, None, 0.0)
        own[2] = values.numel() // values.shape[1]
    means, variances, counts = running.setting.channel.gather(layer, own).unbind(1)
    count = counts.sum(0)
    divisor = count.clamp(min=1)  # No rank may have a sample for this layer.
    mean = (means * counts).sum(0) / divisor
    return mean, ((variances + (means - mean) ** 2) * counts).sum(0) / divisor, count


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, weight: Any, bias: Any, *rest: Any) -> torch.Tensor:
        mean, variance, ctx.count, ctx.eps, ctx.running, ctx.layer = rest
        dtype = _precise(values.dtype) if weight is None else weight.dtype
        ctx.mean, ctx.variance = mean.to(dtype), variance.to(dtype)
        ctx.save_for_backward(values, weight)
        return torch.nn.functional.batch_norm(values, ctx.mean, ctx.variance, weight, bias, False, 0.0, ctx.eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        (values, weight), running = ctx.saved_tensors, ctx.running
        dtype, shape = _precise(values.dtype), (1, -1, *[1] * (values.ndim - 2))
        mean, variance = ctx.mean.to(dtype), ctx.variance.to(dtype)
        inverse = (variance + ctx.eps).rsqrt()
        scale = inverse if weight is None else inverse * weight
        whole, gradient = values.to(dtype), plain(gradient).to(dtype)
        along, across = torch.zeros_like(mean), torch.zeros_like(mean)
        if values.numel():  # The kernel would divide by zero.
            _, along, across = torch.ops.aten.native_batch_norm_backward(
                gradient, whole, torch.ones_like(mean), None, None, mean, inverse, True, ctx.eps, [False, True, True]
            )
        result = None
        if ctx.needs_input_grad[0]:
            # Each rank's gradient gets its weight later, so the others' sums are put on this rank's scale.
            own, pending = torch.stack([along, across]), running.pending_weight
            own = torch.zeros_like(own) if running.step.filler else own * pending
            sums = running.setting.channel.gather(f"the backward pass of {ctx.layer}", own).sum(0)
            result = torch.zeros_like(values) if running.step.filler or not values.numel() else None
            if result is None:
                slope, offset = (sums * scale / (ctx.count * pending)).to(dtype)
                result = torch.nn.functional.batch_norm(whole, mean, variance, -slope, -offset, False, 0.0, ctx.eps)
                result = result.addcmul_(gradient, scale.to(dtype).view(shape)).to(values.dtype)
        wanted = ctx.needs_input_grad
        return result, along if wanted[1] else None, across if wanted[2] else None, *[None] * 6
