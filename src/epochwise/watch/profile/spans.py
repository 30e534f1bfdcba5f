"""What a profiled run notes, and the timeline that is made of it."""

from dataclasses import dataclass
from typing import Literal

Nature = Literal["deterministic", "random", "unknown"]


@dataclass(frozen=True)
class Span:
    """Something that took time. All processes of a machine share the monotonic clock."""

    kind: Literal["step", "wait", "load", "transform"]
    name: str
    start: float
    end: float
    process: int
    thread: int
    where: str
    nature: Nature = "unknown"  # This and the next two are for transforms.
    is_planned: bool = False  # whether the plan has taken it
    identity: int = 0  # 0 for the work that the plan does for a transform

    @property
    def seconds(self) -> float:
        return self.end - self.start


@dataclass(frozen=True)
class TimedPass:
    """A pass that has run to its last step."""

    loader: str
    trains: bool
    start: float
    steps: tuple[Span, ...]
    records: int
    misses: int
    workers: int
    caches: bool
    on_gpu: bool
    could_ship: bool  # whether `device=` is still to be passed, and would bring the batch's plans to a GPU
    transforms: frozenset[int]  # the identities of those in its dataset


def timeline(spans: list[Span]) -> dict[str, object]:
    """The spans in the Trace Event Format, which is also what `torch.profiler` exports."""
    zero = min(each.start for each in spans)
    training = {each.process for each in spans if each.kind == "step"}
    events: list[dict[str, object]] = [
        {"ph": "M", "name": "process_name", "pid": each, "args": {"name": "training" if each in training else "worker"}}
        for each in {each.process for each in spans}
    ]
    for each in sorted(spans, key=lambda each: each.start):
        place = {"pid": each.process, "tid": each.thread, "ts": 1e6 * (each.start - zero), "dur": 1e6 * each.seconds}
        events.append({"ph": "X", "cat": each.kind, "name": each.name, **place})
    return {"traceEvents": events, "displayTimeUnit": "ms"}
