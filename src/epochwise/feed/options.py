"""The options of one engine or loader, resolved once into one frozen object."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, Literal, cast, get_args

import torch
import torch.distributed as dist

from epochwise.cache.shared import SharedCache
from epochwise.utils.messages import brief, require_count

Uneven = Literal["auto", "exact", "drop", "pad", "free"]
Reduction = Literal["mean", "sum", "global"]
Restart = Callable[[], Iterable[object]] | None
Networks = torch.nn.Module | Sequence[torch.nn.Module] | Mapping[str, torch.nn.Module] | None
Key = Callable[[Any], object] | None
Device = torch.device | str | int | bool | None
Group = dist.ProcessGroup | Sequence[int] | None

POLICIES = get_args(Uneven)
WARN_AFTER = 120.0


@dataclass(frozen=True)
class PipelineOptions:
    """The arguments of `PipelineHandler` and `prepare`, which take their signatures from here."""

    restart: Restart = None
    _: KW_ONLY
    cache: bool | SharedCache = False
    local: bool = False
    invariant: bool = False
    max_skipped: int = 0
    uneven: Uneven = "auto"
    network: Networks = None
    reduction: Reduction | None = None
    epoch_length: int | None = None
    roll_call_timeout: float | None = None
    seed: int | None = None
    presharded: bool = False
    key: Key = None
    group: Group = None
    device: Device = None
    device_bytes: int = 0
    warn_after: float | None = WARN_AFTER
    abort_after: float | None = None

    def __post_init__(self) -> None:
        if self.restart is not None and not callable(self.restart):
            raise TypeError(f"restart must be a function that returns fresh data, got {brief(self.restart)}.")
        if self.key is not None and not callable(self.key):
            raise TypeError(f"key must be a function from a record to its identity, got {brief(self.key)}.")
        if self.uneven not in POLICIES:
            raise ValueError(f"uneven must be one of {', '.join(map(repr, POLICIES))}, got {self.uneven!r}.")
        if self.reduction not in (None, *get_args(Reduction)):
            raise ValueError(f"reduction must be 'mean', 'sum' or 'global', got {self.reduction!r}.")
        if not all(isinstance(each, torch.nn.Module) for each in self.networks):
            raise TypeError(f"network must be a torch.nn.Module or a list of them, got {brief(self.network)}.")
        if not isinstance(self.cache, bool | SharedCache):
            raise TypeError(f"cache must be True, False or a SharedCache, got {brief(self.cache)}.")
        for name in ("invariant", "presharded", "local"):
            _require_flag(name, getattr(self, name))
        for name in ("roll_call_timeout", "warn_after", "abort_after"):
            _require_seconds(name, getattr(self, name))
        if self.device is not True:
            device_named(self.device)
        require_count("max_skipped", self.max_skipped, 0)
        require_count("epoch_length", self.epoch_length, 1, optional=True)
        require_count("seed", self.seed, 0, optional=True)
        require_count("device_bytes", self.device_bytes, 0)
        if self.invariant and self.uneven in ("drop", "pad"):
            raise ValueError(
                f"invariant=True needs the same steps on any layout, which uneven={self.uneven!r} rules out."
            )
        if self.local and self.group is not None:
            raise ValueError(f"local=True is for one rank alone, so it takes no group, got group={self.group!r}.")

    @property
    def networks(self) -> list[torch.nn.Module]:
        return networks_in(self.network)

    @property
    def caches(self) -> bool:
        return bool(self.cache or self.device_bytes)

    @property
    def own_cache(self) -> SharedCache | None:
        return self.cache if isinstance(self.cache, SharedCache) else None


@dataclass(frozen=True, kw_only=True)
class Options(PipelineOptions):
    """The options of all handlers on an engine, and which features these turn on."""

    keeps_epochs: bool = False
    seeds_order: bool = False
    reports_stalls: bool = False

    @property
    def deals(self) -> bool:
        """Whether all ranks go through one source and split it."""
        return self.seeds_order and not self.presharded

    @property
    def involves_ranks(self) -> bool:
        """Whether the ranks must coordinate. A cache or stall reports alone do not need that."""
        return self.keeps_epochs or self.seeds_order


_DEFAULTS = {each.name: each.default for each in fields(Options)}


@dataclass(frozen=True)
class Request:
    """The options that one handler asks for. The values are checked when the request is made."""

    handler: str
    values: Mapping[str, object]
    is_pipeline: bool = False

    def __post_init__(self) -> None:
        resolve([self])


def pipeline_request(options: PipelineOptions) -> Request:
    """The request of `PipelineHandler` and `prepare`, which turn on all features."""
    features = {"keeps_epochs": True, "seeds_order": True, "reports_stalls": True}
    return Request("PipelineHandler", vars(options) | features, is_pipeline=True)


def resolve(requests: Sequence[Request]) -> Options:
    """Merge the handlers' options. What a specific handler sets overrides what a `PipelineHandler` sets."""
    values: dict[str, Any] = {}
    for request in sorted(requests, key=lambda each: not each.is_pipeline):
        for name, value in request.values.items():
            is_default = value == _DEFAULTS[name] or (name == "cache" and value is True and values.get(name))
            if name not in values or not is_default:
                values[name] = value
    return Options(**values)


def device_named(given: Device) -> torch.device | None:
    """The device for `device=`. It does not start CUDA, so a GPU may still lack its number."""
    if given is None or given is False:
        return None
    rule = f"device must be the CPU or a CUDA device, such as 'cuda', got {brief(given)}"
    try:
        device = torch.device("cuda", given) if type(given) is int else torch.device(given)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"{rule}.") from error
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"{rule}. Leave out device=, and move the batch in the step.")
    return device


def networks_in(given: object) -> list[torch.nn.Module]:
    if isinstance(given, list | tuple | dict):
        return list(given.values() if isinstance(given, dict) else given)
    return [] if given is None else [cast(torch.nn.Module, given)]


def _require_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {brief(value)}.")


def _require_seconds(name: str, value: object) -> None:
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number of seconds, got {brief(value)}.")
    if not value > 0:
        raise ValueError(f"{name} must be more than 0 seconds, got {value!r}.")
