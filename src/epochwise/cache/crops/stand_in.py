"""`StandIn` takes the place of one of MONAI's transforms in the part of a pipeline after the cache."""

from collections.abc import Callable, Hashable
from typing import Any

from monai import transforms as T

from epochwise.cache.crops.deferred import Deferred, computed


class StandIn(T.LazyTrait):
    """Replaces a transform. `Compose` treats it as it would the transform, and errors name the transform."""

    def __init__(self, transform: Any) -> None:
        self.transform = transform
        # Says which volumes may stay deferred, because the transforms that follow do not need their voxels.
        self.may_wait: Callable[[Hashable, Deferred], bool] | None = None

    lazy = property(lambda self: getattr(self.transform, "lazy", False))
    requires_current_data = property(lambda self: getattr(self.transform, "requires_current_data", True))

    def __repr__(self) -> str:
        return repr(self.transform)

    def __call__(self, record: object, lazy: bool | None = None) -> object:
        is_lazy = isinstance(self.transform, T.LazyTrait) and (self.lazy if lazy is None else lazy)
        return computed(self.run(record, bool(is_lazy)), self.may_wait)

    def run(self, record: object, lazy: bool) -> object:
        raise NotImplementedError


def is_stock(transform: object, kinds: dict[type, dict[str, type]]) -> bool:
    """Whether the transform is of one of these classes, and holds no code but the parts listed for its class."""
    if type(transform) not in kinds:
        return False
    parts = {name: each for name, each in vars(transform).items() if callable(each)}
    return {name: type(each) for name, each in parts.items()} == kinds[type(transform)] and not any(
        hasattr(type(part), name) for part in parts.values() for name, each in vars(part).items() if callable(each)
    )
