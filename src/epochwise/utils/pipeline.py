"""Cutting a MONAI pipeline in two, also inside a nested `Compose`, without changing what it computes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch
from monai.transforms import Compose, EnsureType, LazyTrait, RandomizableTrait, ToDevice, ToTensor, Transform
from monai.transforms.smooth_field.array import SmoothField

from epochwise.utils.walk import reachable, replaced

_RESAMPLING_MODULES = ("monai.transforms.spatial.", "monai.transforms.smooth_field.")


@dataclass(frozen=True)
class Leaf:
    """One transform of a flattened pipeline."""

    transform: Any
    lazy: bool  # whether it leaves its resampling pending
    context: tuple[object, ...]  # the options of the `Compose` objects around it that bear on its result

    @property
    def name(self) -> str:
        inner = getattr(self.transform, "name", None)  # TorchVision and its like wrap a named transform
        name = getattr(self.transform, "__name__", type(self.transform).__name__)
        return f"{name}({inner!r})" if isinstance(inner, str) else name


def is_deterministic(leaf: Leaf) -> bool:
    """Whether the leaf is deterministic, by MONAI's rule."""
    return isinstance(leaf.transform, Transform) and not isinstance(leaf.transform, RandomizableTrait)


def is_sequence(transform: object) -> TypeGuard[Compose]:
    """Whether it is a `Compose` that just runs its transforms in order, unlike `OneOf` or `SomeOf`."""
    return isinstance(transform, Compose) and type(transform).__call__ is Compose.__call__


def chain(*transforms: Callable[..., object], map_items: bool = False) -> Compose:
    """A `Compose` of these transforms, built without its constructor, which would reseed them."""
    return replaced(Compose(map_items=map_items, lazy=None), transforms=transforms)


def leaves(transform: object, lazy: bool | None = None, context: tuple[object, ...] = ()) -> list[Leaf]:
    if not is_sequence(transform):
        pending = isinstance(transform, LazyTrait) and bool(transform.lazy if lazy is None else lazy)
        return [Leaf(transform, pending, context)]
    lazy = transform.lazy if lazy is None else lazy
    overrides = (*context[2:], transform.overrides) if transform.overrides else context[2:]
    context = (transform.map_items, transform.unpack_items, *overrides)
    found = [leaf for inner in transform.transforms for leaf in leaves(inner, lazy, context)]
    if found and found[-1].lazy:  # a Compose applies what is pending when it ends
        found[-1] = Leaf(found[-1].transform, False, (*found[-1].context, "applies pending"))
    return found


def part(transform: Any, start: int, stop: int | None = None) -> Callable[[object], object]:
    """The pipeline with only its leaves from `start` up to `stop`. The leaves are shared, not copied."""
    stop = len(leaves(transform)) if stop is None else stop
    if not is_sequence(transform):
        return transform if start <= 0 < stop else chain()
    kept = []
    for inner in transform.transforms:
        count = len(leaves(inner))
        if max(start, 0) < min(stop, count):
            kept.append(part(inner, start, stop))
        start, stop = start - count, stop - count
    return replaced(transform, transforms=tuple(kept))


def safe_cut(flat: list[Leaf], cut: int) -> int:
    """The last cut up to `cut` that does not split a lazy run, which would then be resampled twice."""
    while 0 < cut < len(flat) and flat[cut - 1].lazy and not _applies_pending_first(flat[cut]):
        cut -= 1
    return cut


def _applies_pending_first(leaf: Leaf) -> bool:
    lazy = leaf.lazy or "applies pending" in leaf.context
    return not lazy or (not isinstance(leaf.transform, Compose) and leaf.transform.requires_current_data)


def targets_accelerator(root: object) -> bool:
    """Whether a transform or dataset holds a transform that moves data off the CPU, or computes there."""
    devices = (vars(each).get("device") for each in reachable(root) if _works_on_its_device(each))
    return any(isinstance(each, int) or torch.device(each or "cpu").type != "cpu" for each in devices)


def _works_on_its_device(thing: object) -> bool:
    """Whether it has a `device` that it works on. One such as `RandAffined` keeps that in the parts that it holds."""
    if not isinstance(thing, Transform | SmoothField):
        return False
    resamples = any(kind.__module__.startswith(_RESAMPLING_MODULES) for kind in type(thing).__mro__)
    return resamples or isinstance(thing, ToDevice | EnsureType | ToTensor)
