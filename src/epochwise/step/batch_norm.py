"""BatchNorm over the real samples of all ranks. The module's own code runs, and only `F.batch_norm` is replaced."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.autograd.function import FunctionCtx, once_differentiable
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from epochwise.step.running import Forward, Running
from epochwise.utils.tensors import plain, with_meta


def over_all_ranks(
    running: Running, module: _BatchNorm, forward: Forward, *args: torch.Tensor, **kwargs: torch.Tensor
) -> torch.Tensor:
    if not module.training and module.running_mean is not None:
        return forward(*args, **kwargs)
    with _Mode(running, running.layers[id(module)][0]):
        # `SyncBatchNorm`'s own forward pass is bypassed, because it would count a filler's samples.
        synced = isinstance(module, torch.nn.SyncBatchNorm)
        return _BatchNorm.forward(module, *args, **kwargs) if synced else forward(*args, **kwargs)


class _Mode(TorchFunctionMode):
    def __init__(self, running: Running, layer: str) -> None:
        super().__init__()
        self._running = running
        self._layer = layer

    def __torch_function__(
        self, func: Forward, types: object, args: Sequence[object] = (), kwargs: dict[str, object] | None = None
    ) -> object:
        call: Forward = self._normalize if func is torch.nn.functional.batch_norm else func
        return call(*args, **kwargs or {})

    def _normalize(
        self,
        input: torch.Tensor,
        running_mean: torch.Tensor | None,
        running_var: torch.Tensor | None,
        weight: torch.Tensor | None = None,
        bias: torch.Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> torch.Tensor:
        values = plain(input)
        statistics = _statistics(values.detach(), self._running, self._layer)
        mean, variance, count = statistics
        if running_mean is not None and running_var is not None and count:
            unbiased = variance * (count / max(count - 1, 1))
            running_mean.lerp_(_as(mean, running_mean.dtype), momentum)
            running_var.lerp_(_as(unbiased, running_var.dtype), momentum)
        return with_meta(_Normalize.apply(values, weight, bias, statistics, eps, self._running, self._layer), input)


class _Statistics(NamedTuple):
    """The statistics of each channel, over all ranks."""

    mean: torch.Tensor
    variance: torch.Tensor
    size: int  # how many values a channel has


def _precise(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype == torch.float64 else torch.float32


def _as(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`tensor.to(dtype)`, but quicker if there is nothing to do.

    A deep network makes hundreds of these calls a step.
    """
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def _statistics(values: torch.Tensor, running: Running, layer: str) -> _Statistics:
    """Combine the means and variances of all ranks. Exchanging sums of squares would lose precision in float32."""
    dtype, channels = _precise(values.dtype), values.shape[1]
    size = 0 if running.step.filler else values.numel() // channels
    if size:
        own = torch.stack(torch.batch_norm_update_stats(_as(values, dtype), None, None, 0.0))
    else:
        own = values.new_zeros((2, channels), dtype=dtype)
    everyone, sizes = running.setting.channel.gather_with_count(layer, own, size)
    means, variances = everyone.unbind(1)
    total = sum(sizes)
    # There may be no sample for this layer on any rank.
    shares = torch.tensor([[each / max(total, 1)] for each in sizes], dtype=dtype, device="cpu")
    shares = shares.to(values.device, non_blocking=True)
    mean = (means * shares).sum(0)
    distances = means - mean
    return _Statistics(mean, variances.addcmul(distances, distances).mul_(shares).sum(0), total)


class _Context(FunctionCtx):
    statistics: _Statistics
    eps: float
    running: Running
    layer: str
    saved_tensors: tuple[torch.Tensor, torch.Tensor | None]
    needs_input_grad: tuple[bool, ...]


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _Context,
        values: torch.Tensor,
        weight: torch.Tensor | None,
        bias: torch.Tensor | None,
        statistics: _Statistics,
        eps: float,
        running: Running,
        layer: str,
    ) -> torch.Tensor:
        ctx.statistics, ctx.eps, ctx.running, ctx.layer = statistics, eps, running, layer
        ctx.save_for_backward(values, weight)  # type: ignore[arg-type]
        dtype = _precise(values.dtype) if weight is None else weight.dtype
        mean = _as(ctx.statistics.mean, dtype)
        variance = _as(ctx.statistics.variance, dtype)
        return _normalized(values, mean, variance, weight, bias, ctx.eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        values, weight = ctx.saved_tensors
        mean, variance, size = ctx.statistics
        precise_values = _as(values, mean.dtype)
        gradient = _as(plain(gradient), mean.dtype)
        inverse = (variance + ctx.eps).rsqrt_()
        of_weight, of_bias = _parameter_gradients(gradient, precise_values, mean, inverse)
        wants_values, wants_weight, wants_bias = ctx.needs_input_grad[:3]
        of_values = None
        if wants_values:
            sums = _sums_over_ranks(torch.stack([of_weight, of_bias]), ctx.running, ctx.layer)
            if ctx.running.step.filler or not values.numel():
                of_values = torch.zeros_like(values)
            else:
                # The gradient is scale * (gradient - (sums[0] * normalized values + sums[1]) / size).
                scale = inverse if weight is None else inverse * weight
                slope, offset = sums.mul_(scale).div_(-size * ctx.running.pending_weight).unbind()
                of_values = _normalized(precise_values, mean, variance, slope, offset, ctx.eps)
                of_values = _as(of_values.addcmul_(gradient, scale.view(-1, *[1] * (values.ndim - 2))), values.dtype)
        return of_values, of_weight if wants_weight else None, of_bias if wants_bias else None, *[None] * 4


def _normalized(
    values: torch.Tensor,
    mean: torch.Tensor,
    variance: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    eps: float,
) -> torch.Tensor:
    return torch.batch_norm(values, weight, bias, mean, variance, False, 0.0, eps, torch.backends.cudnn.enabled)


def _parameter_gradients(
    gradient: torch.Tensor, values: torch.Tensor, mean: torch.Tensor, inverse: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The gradients of the weight and the bias, from this rank's samples. `inverse` is 1 / standard deviation."""
    if not values.numel():  # The kernel would divide by zero.
        return torch.zeros_like(mean), torch.zeros_like(mean)
    any_weight = inverse  # The kernel wants one, but neither of these gradients depends on it.
    _, of_weight, of_bias = torch.ops.aten.native_batch_norm_backward.default(
        gradient, values, any_weight, None, None, mean, inverse, True, 0.0, [False, True, True]
    )
    return of_weight, of_bias


def _sums_over_ranks(own: torch.Tensor, running: Running, layer: str) -> torch.Tensor:
    """Sum over the ranks. A rank's gradients get their weight only later, so its term is multiplied by it here."""
    if running.step.filler:
        own = torch.zeros_like(own)
    elif running.pending_weight != 1:
        own = own * running.pending_weight
    return running.setting.channel.gather(f"the backward pass of {layer}", own).sum(0)
