"""What the plan tells observers. The transforms that it takes are not called, so nobody could time them otherwise."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TransformPlanned:
    """Lasts while a transform draws for one record, and its work is noted."""

    transform: object


@dataclass(frozen=True)
class PlansExecuted:
    """Lasts while one operation runs for some samples. On a GPU, that is only until it has been queued."""

    names: tuple[str, ...]  # of the transforms' classes
    samples: int
    device: str
