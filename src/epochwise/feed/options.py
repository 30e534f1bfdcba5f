"""The options of the four parts. A part that no handler has asked for is None."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar

import torch

from epochwise.cache.shared import SharedCache
from epochwise.utils.messages import brief, require_count

POLICIES = ("auto", "exact", "drop", "pad", "free")
WARN_AFTER = 120.0


@dataclass(frozen=True)
class EpochOptions:
    restart: Callable[[], Any] | None = None
    uneven: str = "auto"
    network: Any = None
    epoch_length: int | None = None
    roll_call_timeout: float | None = None
    invariant: bool = False
    max_skipped: int = 0

    def __post_init__(self) -> None:
        if self.restart is not None and not callable(self.restart):
            raise TypeError(f"restart must be a function that returns fresh data, got {brief(self.restart)}.")
        if self.uneven not in POLICIES:
            raise ValueError(f"uneven must be one of {', '.join(map(repr, POLICIES))}, got {self.uneven!r}.")
        if not all(isinstance(each, torch.nn.Module) for each in self.networks):
            raise TypeError(f"network must be a torch.nn.Module or a list of them, got {brief(self.network)}.")
        require_flag("invariant", self.invariant)
        if self.invariant and self.uneven in ("drop", "pad"):
            raise ValueError(
                f"invariant=True needs the same steps on any layout, which uneven={self.uneven!r} rules out."
            )
        require_count("max_skipped", self.max_skipped, 0)
        require_count("epoch_length", self.epoch_length, 1, optional=True)
        if self.roll_call_timeout is not None:
            _require_seconds("roll_call_timeout", self.roll_call_timeout)

    @property
    def networks(self) -> list[torch.nn.Module]:
        if isinstance(self.network, list | tuple | dict):
            return list(self.network.values() if isinstance(self.network, dict) else self.network)
        return [] if self.network is None else [self.network]


@dataclass(frozen=True)
class ShardOptions:
    seed: int | None = None
    presharded: bool = False
    key: Callable[[Any], Any] | None = None
    group: Any = None

    def __post_init__(self) -> None:
        require_count("seed", self.seed, 0, optional=True)
        require_flag("presharded", self.presharded)
        if self.key is not None and not callable(self.key):
            raise TypeError(f"key must be a function from a record to its identity, got {brief(self.key)}.")


@dataclass(frozen=True)
class CacheOptions:
    cache: SharedCache | None = None
    device_bytes: int = 0

    def __post_init__(self) -> None:
        if self.cache is not None and not isinstance(self.cache, SharedCache):
            raise TypeError(f"cache must be a SharedCache, got {brief(self.cache)}.")
        require_count("device_bytes", self.device_bytes, 0)


@dataclass(frozen=True)
class StallOptions:
    warn_after: float | None = WARN_AFTER
    abort_after: float | None = None

    def __post_init__(self) -> None:
        for name, seconds in vars(self).items():
            if seconds is not None:
                _require_seconds(name, seconds)


Part = TypeVar("Part", EpochOptions, ShardOptions, CacheOptions, StallOptions)


class Options:
    """What the handlers on one engine ask for. A single handler's options go before a `PipelineHandler`'s."""

    def __init__(self) -> None:
        self.local = False
        self._single: dict[type, Any] = {}
        self._pipeline: dict[type, Any] = {}

    @property
    def has_pipeline(self) -> bool:
        return bool(self._pipeline)

    def add(self, parts: list[Any], *, pipeline: bool, handler: str) -> None:
        table = self._pipeline if pipeline else self._single
        if any(type(part) in table for part in parts):
            raise ValueError(f"An engine takes one {handler}, and this one has it already. Put all options on one.")
        table.update({type(part): part for part in parts})

    def get(self, kind: type[Part]) -> Part | None:
        single, base = self._single.get(kind), self._pipeline.get(kind)
        if single is None or base is None:
            return single or base
        values = {field.name: (getattr(single, field.name), field.default) for field in fields(kind)}
        return replace(base, **{name: value for name, (value, default) in values.items() if value != default})


def require_flag(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {brief(value)}.")


def _require_seconds(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number of seconds, got {brief(value)}.")
    if not value > 0:
        raise ValueError(f"{name} must be more than 0 seconds, got {value!r}.")


def pipeline_parts(
    restart: Callable[[], Any] | None = None,
    *,
    cache: bool | SharedCache = False,
    local: bool = False,
    device_bytes: int = 0,
    **options: Any,
) -> list[Any]:
    """`PipelineHandler`'s options, checked and sorted into the parts."""
    require_flag("local", local)
    if not isinstance(cache, bool | SharedCache):
        raise TypeError(f"cache must be True, False or a SharedCache, got {brief(cache)}.")
    if local and options.get("group") is not None:
        raise ValueError(f"local=True is for one rank alone, so it takes no group, got group={options['group']!r}.")
    options["restart"] = restart
    parts: list[Any] = [
        kind(**{field.name: options.pop(field.name) for field in fields(kind) if field.name in options})
        for kind in (EpochOptions, ShardOptions, StallOptions)
    ]
    if options:
        raise TypeError(f"The options are those of PipelineHandler, got {', '.join(options)}.")
    caching = CacheOptions(cache if isinstance(cache, SharedCache) else None, device_bytes)
    return [*parts, caching] if cache or device_bytes else parts
