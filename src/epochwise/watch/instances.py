"""Finds objects that the user has not passed to epochwise, through the garbage collector."""

import gc
from typing import TypeVar

T = TypeVar("T")


def instances_of(kind: type[T]) -> list[T]:
    """All instances of `kind` in this process, perhaps with some garbage.

    Each is found by its reference to its class.
    """
    classes = [kind]
    for each in classes:
        classes += [subclass for subclass in each.__subclasses__() if subclass not in classes]
    return [each for each in gc.get_referrers(*classes) if type(each) in classes]
