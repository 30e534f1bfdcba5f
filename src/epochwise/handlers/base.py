"""What the handlers have in common."""

import weakref
from typing import Any

from ignite.engine import Engine

from epochwise.cache.shared import default_cache
from epochwise.engines.adapter import adapter_of
from epochwise.feed.options import CacheOptions
from epochwise.ranks.deadlock import watch_this_thread


class Handler:
    _is_pipeline = False

    def __init__(self, *parts: Any, local: bool = False) -> None:
        self._parts = list(parts)
        self._local = local
        self._engine: weakref.ref[Engine] | None = None

    def attach(self, engine: Engine) -> None:
        """Attach to one engine, in any order with other handlers. Every rank that runs the engine must do so."""
        name = type(self).__name__
        if self._engine is not None:
            if self._engine() is engine:
                return
            raise ValueError(f"One {name} serves one engine, and this one is attached already. Make another.")
        options = adapter_of(engine).feed.options
        options.add(self._parts, pipeline=self._is_pipeline, handler=name)
        options.local |= self._local
        if (caching := options.get(CacheOptions)) is not None:
            vars(engine.state)["runtime_cache"] = caching.cache or default_cache()
        self._engine = weakref.ref(engine)
        watch_this_thread()
