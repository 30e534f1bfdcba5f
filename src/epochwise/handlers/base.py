"""What the handlers have in common."""

import weakref

from ignite.engine import Engine

from epochwise.cache.shared import default_cache
from epochwise.engines.adapter import adapter_of
from epochwise.feed.options import Request


class Handler:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._engine: weakref.ref[Engine] | None = None

    def attach(self, engine: Engine) -> None:
        """Attach to one engine, in any order with other handlers. Every rank that runs the engine must do so."""
        name = type(self).__name__
        if self._engine is not None:
            if self._engine() is engine:
                return
            raise ValueError(f"One {name} serves one engine, and this one is attached already. Make another.")
        feed = adapter_of(engine).feed
        feed.add(self._request)
        if feed.options.caches:
            vars(engine.state)["runtime_cache"] = feed.options.own_cache or default_cache()
        self._engine = weakref.ref(engine)
