"""The operations of a plan, but for resampling. Each runs on a stack of samples, on any device.

No result depends on which samples share the stack, and no operation makes the host wait for the device.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch.nn import functional

Shape = tuple[int, ...]
ALONE = 2**17  # On the CPU, a sample of this many voxels runs alone, and smaller ones in stacks of about this size.


class MeasuredStack(NamedTuple):
    """A result, and a function that writes what was measured into the traces once the device has done its work."""

    values: torch.Tensor
    note: Callable[[], None]


@dataclass(frozen=True)
class Kernel:
    """Its fields are the settings that all samples of a stack share. Each sample has drawn `numbers` of its own."""

    is_pointwise: ClassVar[bool] = False  # If so, it may as well run after a later crop, flip or turn.

    def pack(self, numbers: list[Any], shape: Shape) -> Sequence[object]:
        """The arguments of `run` for these samples. Arrays among them arrive as tensors on the stack's device."""
        return ()

    run: ClassVar[Callable[..., torch.Tensor | MeasuredStack]]  # It takes the stack, which it may overwrite, and those.


def spread(numbers: torch.Tensor, stack: torch.Tensor) -> torch.Tensor:
    return numbers.view(*numbers.shape, *[1] * (stack.ndim - numbers.ndim))


@dataclass(frozen=True)
class Cast(Kernel):
    dtype: torch.dtype
    is_pointwise = True

    def run(self, stack: torch.Tensor) -> torch.Tensor:
        return stack.to(self.dtype)


@dataclass(frozen=True)
class Turn(Kernel):
    """Flips some axes of a sample, and then swaps two."""

    flipped: tuple[int, ...]
    swapped: tuple[int, ...]

    def run(self, stack: torch.Tensor) -> torch.Tensor:
        stack = stack.flip([axis + 1 for axis in self.flipped])
        return stack.transpose(self.swapped[0] + 1, self.swapped[1] + 1).contiguous() if self.swapped else stack


@dataclass(frozen=True)
class Window(Kernel):
    size: Shape

    def pack(self, numbers: list[tuple[slice, ...]], shape: Shape) -> Sequence[object]:
        return [numbers]

    def run(self, stack: torch.Tensor, windows: list[tuple[slice, ...]]) -> torch.Tensor:
        return torch.stack([sample[window] for sample, window in zip(stack, windows)])


@dataclass(frozen=True)
class Border(Kernel):
    widths: tuple[tuple[int, int], ...]
    value: float

    def run(self, stack: torch.Tensor) -> torch.Tensor:
        return functional.pad(stack, [width for pair in reversed(self.widths) for width in pair], value=self.value)


@dataclass(frozen=True)
class Arithmetic(Kernel):
    """Multiplies by a number for each channel, or adds one."""

    multiplies: bool
    is_pointwise = True

    def pack(self, numbers: list[Sequence[float]], shape: Shape) -> Sequence[object]:
        return [np.array(numbers, np.float32)]

    def run(self, stack: torch.Tensor, numbers: torch.Tensor) -> torch.Tensor:
        return self.apply(stack, spread(numbers, stack))

    def apply(self, values: torch.Tensor, number: torch.Tensor | float) -> torch.Tensor:
        return values.mul_(number) if self.multiplies else values.add_(number)


@dataclass(frozen=True)
class Rescale(Kernel):
    old: tuple[float, float]
    new: tuple[float | None, float | None]
    clips: bool
    is_pointwise = True

    def run(self, stack: torch.Tensor) -> torch.Tensor:
        low, high = self.new
        stack.sub_(self.old[0]).div_(self.old[1] - self.old[0])
        if low is not None and high is not None:
            stack.mul_(high - low).add_(low)
        return stack.clamp_(low, high) if self.clips else stack


@dataclass(frozen=True)
class GivenNoise(Kernel):
    def pack(self, numbers: list[np.ndarray], shape: Shape) -> Sequence[object]:
        return [np.stack(numbers)]

    def run(self, stack: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
        return stack.add_(noise)


@dataclass(frozen=True)
class SeededNoise(Kernel):
    def pack(self, numbers: list[tuple[int, float, float]], shape: Shape) -> Sequence[object]:
        return [numbers]

    def run(self, stack: torch.Tensor, draws: list[tuple[int, float, float]]) -> torch.Tensor:
        shared = torch.cuda.default_generators[stack.device.index] if stack.is_cuda else torch.default_generator
        noise, generator = torch.empty_like(stack), shared.clone_state()
        for row, (seed, mean, deviation) in zip(noise, draws):
            row.normal_(mean, deviation, generator=generator.manual_seed(seed))
        return stack.add_(noise)


@dataclass(frozen=True)
class Contrast(Kernel):
    inverts: bool
    keeps_statistics: bool

    def pack(self, numbers: list[float], shape: Shape) -> Sequence[object]:
        return [np.array(numbers, np.float32)[:, None]]

    def run(self, stack: torch.Tensor, gamma: torch.Tensor) -> torch.Tensor:
        flat = (stack.neg_() if self.inverts else stack).flatten(1)
        before = _mean_and_deviation(flat) if self.keeps_statistics else None
        low = flat.amin(1, keepdim=True)
        width = flat.amax(1, keepdim=True) - low
        # `pow` would take another way for a stack of one sample, and round differently.
        flat.sub_(low).div_(width + 1e-7).log_().mul_(gamma).exp_().mul_(width).add_(low)
        if before is not None:
            mean, deviation = _mean_and_deviation(flat)
            flat.sub_(mean).div_(deviation + 1e-8).mul_(before[1]).add_(before[0])
        return (flat.neg_() if self.inverts else flat).view(stack.shape)


@dataclass(frozen=True)
class Normalization(Kernel):
    """Each sample's `numbers` are the part of its trace that is to hold what was measured, or None."""

    nonzero: bool
    parts: int  # the number of channels if each is normalised by itself, and else 1
    subtrahends: tuple[float, ...] | None
    divisors: tuple[float, ...] | None

    def pack(self, numbers: list[dict[str, object] | None], shape: Shape) -> Sequence[object]:
        given = (self.subtrahends, self.divisors)
        return [numbers, *(each and np.array(each, np.float32)[:, None] for each in given)]

    def run(
        self, stack: torch.Tensor, traces: list[Any], subtrahend: torch.Tensor | None, divisor: torch.Tensor | None
    ) -> torch.Tensor | MeasuredStack:
        flat = stack.reshape(len(stack), self.parts, -1)
        # The mask is of floats, because torch's operations on booleans are several times slower on the CPU.
        mask = torch.ne(flat, 0, out=torch.empty_like(flat)) if self.nonzero else None
        count = flat.new_full((len(stack), self.parts, 1), flat.shape[2]) if mask is None else _count(mask)
        share = count.clamp(min=1)
        mean = (_sum(flat) / share).float()
        if divisor is None:
            centred = flat - mean if mask is None else torch.addcmul(flat, mask, mean, value=-1)
            divisor = (_sum(centred.square_()) / share).sqrt_().float()
        divisor = divisor.masked_fill(divisor == 0, 1).expand_as(mean)
        mean = mean if subtrahend is None else subtrahend.expand_as(mean)
        (flat.sub_(mean) if mask is None else flat.addcmul_(mask, mean, value=-1)).div_(divisor)
        if not any(each is not None for each in traces):
            return flat.view(stack.shape)
        zeroed = None if mask is None else mask.mul_(torch.eq(flat, 0, out=torch.empty_like(flat)))
        facts = torch.cat([mean, divisor, count, count if zeroed is None else _count(zeroed)], 2)
        facts = facts.to("cpu", non_blocking=True)
        return MeasuredStack(flat.view(stack.shape), lambda: self._note(traces, facts, zeroed))

    def _note(self, traces: list[Any], facts: torch.Tensor, zeroed: torch.Tensor | None) -> None:
        for row, (trace, parts) in enumerate(zip(traces, facts.tolist())):
            for part, (mean, divisor, count, lost) in enumerate(parts if trace is not None else ()):
                trace["sub"].append(0.0 if not count else self.subtrahends[part] if self.subtrahends else mean)
                trace["div"].append(1.0 if not count else (self.divisors[part] or 1.0) if self.divisors else divisor)
                if zeroed is not None:  # Hardly ever does a voxel equal the mean, so this hardly ever waits.
                    found = zeroed[row, part].nonzero()[:, 0].cpu() if lost else facts.new_empty(0, dtype=torch.int64)
                    trace["zeroed_idx"].append(found)


def _sum(flat: torch.Tensor) -> torch.Tensor:
    """The order of a sum depends on the size of the stack. In float64, that does not show in a float32 result."""
    is_alone = flat.is_cpu and flat.shape[-1] >= ALONE
    return flat.sum(-1, keepdim=True, dtype=None if is_alone else torch.float64)


def _count(mask: torch.Tensor) -> torch.Tensor:
    return _sum(mask).float()


def _mean_and_deviation(flat: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    mean = (_sum(flat) / flat.shape[-1]).float()
    return mean, (_sum((flat - mean).square_()) / (flat.shape[-1] - 1)).sqrt_().float()
