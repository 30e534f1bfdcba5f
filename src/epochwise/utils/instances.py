"""Finds objects that nobody has handed to us."""

import gc
from typing import TypeVar

T = TypeVar("T")


def instances_of(kind: type[T]) -> list[T]:
    """All that exist in this process, perhaps with some garbage. They are found as what refers to their classes."""
    classes = [kind]
    for each in classes:
        classes += [subclass for subclass in each.__subclasses__() if subclass not in classes]
    return [each for each in gc.get_referrers(*classes) if type(each) in classes]
