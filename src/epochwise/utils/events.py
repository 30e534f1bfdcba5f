"""How the core tells the observers in `watch/` what happens, without knowing them.

An event is a frozen dataclass that stands beside the code that emits it. An observer returns nothing, so it can only
report.
"""

import logging
from collections import defaultdict
from collections.abc import Callable
from typing import TypeVar, cast

E = TypeVar("E")

_observers: defaultdict[type, list[Callable[[object], None]]] = defaultdict(list)


def on(kind: type[E]) -> Callable[[Callable[[E], None]], Callable[[E], None]]:
    """A decorator that has a function called with each event of this kind."""

    def subscribe(observer: Callable[[E], None]) -> Callable[[E], None]:
        _observers[kind].append(cast(Callable[[object], None], observer))
        return observer

    return subscribe


def emit(event: object) -> None:
    for observer in _observers[type(event)]:
        try:
            observer(event)
        except Warning:  # The user has asked for warnings to be errors.
            raise
        except Exception:
            logging.getLogger("epochwise").exception("epochwise: a hint could not be given. The job is not affected.")
