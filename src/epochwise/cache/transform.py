"""A pipeline whose deterministic start is served from a `SharedCache`."""

import copy
import functools
import itertools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from monai.data import get_track_meta
from monai.transforms import Compose, RandomizableTrait, Transform

from epochwise.cache.crops.tail import Tail
from epochwise.cache.keys.code import HoldsRandomness, describe_record, describe_transform
from epochwise.cache.keys.describe import Undescribable, digest
from epochwise.cache.keys.drift import Drift
from epochwise.cache.pipeline import Leaf, is_sequence, leaves, part, safe_cut, targets_accelerator
from epochwise.cache.shared import SharedCache, handle_of
from epochwise.cache.store.handle import ABSENT, Handle, counts
from epochwise.cache.traces import release_traces
from epochwise.cache.tracking import differs, one_at_a_time, tracking
from epochwise.utils.generators import GlobalState
from epochwise.utils.walk import reachable

# The number of entries being computed in this process. While there is one, a changed variable is not the user's doing.
_running = 0
_running_lock = threading.Lock()


def is_deterministic(leaf: Leaf) -> bool:
    """Whether the leaf is deterministic, by MONAI's rule."""
    return isinstance(leaf.transform, Transform) and not isinstance(leaf.transform, RandomizableTrait)


@dataclass
class _Stretch:
    """Consecutive leaves that run in one call. A stretch with code that is not MONAI's is watched for random draws."""

    start: int
    stop: int
    run: Callable[[object], object]
    watched: str | None  # the names of the leaves to watch
    trusted: bool = False  # whether it has run in this process without a draw


class Started(NamedTuple):
    value: object
    done: int  # how many leaves the value has been through
    key: bytes | None = None  # set if the value came out of the cache


@dataclass
class _ServedEntry:
    """What the shortcuts after the cache may ask about the record that it has served."""

    handle: Handle
    key: bytes

    def remember(self, fact: str, work_out: Callable[[], bytes]) -> bytes:
        return self.handle.remember(self.key, fact, work_out)

    def read_again(self) -> object:
        return self.handle.peek(self.key)


class CachedTransform:
    """Calls `transform`, with the part before its first random transform computed once per machine.

    With `track_meta`, that part runs under this setting of `set_track_meta`, whatever the setting is by then.
    """

    # There is no `__dict__`, because MONAI's loaders reseed whatever they reach through one, and would follow `_drift`
    # into modules.
    __slots__ = (
        "_drift",
        "_handle",
        "_has_other_code",
        "_leaves",
        "_stretches",
        "_tails",
        "_texts",
        "cache",
        "track_meta",
        "transform",
    )

    def __init__(self, transform: object, cache: SharedCache, track_meta: bool | None = None) -> None:
        self.track_meta = track_meta
        self.transform = transform
        self.cache = cache
        self._handle = handle_of(cache)
        self._plan()

    def __getstate__(self) -> dict[str, object]:
        self._refresh()
        return {"transform": self.transform, "cache": self.cache, "_texts": self._texts, "track_meta": self.track_meta}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A copy of a used transform would be described differently, so the keys travel with it.
        self.transform = state["transform"]
        self.cache = state["cache"]
        self._texts = state["_texts"]
        self.track_meta = state["track_meta"]
        self._handle = handle_of(self.cache)
        self._drift: Drift | None = None

    @property
    def configuration(self) -> str:
        """A text that identifies the cached part as it is now."""
        self._refresh()
        return self._prefix(len(self._texts))

    def walked_parts(self) -> list[object]:
        return [self.transform]

    def __call__(self, record: object) -> object:
        return self.finish(self.start(record))

    def start(self, record: object, *, wait: bool = True) -> Started:
        """The record after the cached part."""
        with tracking(self.track_meta):
            return self._start(record, wait=wait)

    def _start(self, record: object, *, wait: bool) -> Started:
        self._refresh()
        stretches = self._stretches  # another thread may shorten them meanwhile
        if not stretches:
            return Started(record, 0)
        try:
            described = describe_record(record, files=self._handle.directory is not None)
        except Undescribable as reason:
            self._handle.warn_once(f"Records are not cached: they hold {reason}, so they have no reliable key.")
            return Started(record, 0)
        done = stretches[-1].stop

        def compute() -> tuple[object, bytes | None]:
            nonlocal done
            value, done = self._compute(record, stretches)
            # The value holds a random draw, or nothing is cached any more, so it is not stored.
            if not self._stretches or done != self._stretches[-1].stop:
                return value, None
            release_traces(value)
            return value, self._key(done, described)

        key = self._key(done, described)
        value = self._handle.fetch(key, compute, wait=wait, compact=lambda value: self._tail(done).compact(value))
        return Started(value, done, key if counts.served and done == stretches[-1].stop else None)

    def finish(self, started: Started, *, for_stacking: bool = False) -> object:
        if not differs(self.track_meta):
            return self._finish(started, for_stacking=for_stacking)
        with one_at_a_time():
            # Caching may have ended early, but `CacheDataset` would have run all of the deterministic start.
            end = safe_cut(self._leaves, len(list(itertools.takewhile(is_deterministic, self._leaves))))
            if started.done < end:
                with tracking(self.track_meta):
                    rest = Tail(part(self.transform, started.done, end))
                    started = Started(rest(started.value, None, for_stacking=False), end)
            return self._finish(started, for_stacking=for_stacking)

    def _finish(self, started: Started, *, for_stacking: bool) -> object:
        value, done, key = started
        entry = None if key is None else _ServedEntry(self._handle, key)
        return self._tail(done)(value, entry, for_stacking=for_stacking)

    def _tail(self, done: int) -> Tail:
        if done not in self._tails:
            self._tails[done] = Tail(part(self.transform, done))
        return self._tails[done]

    def _key(self, cut: int, described_record: str) -> bytes:
        return digest(f"{self._prefix(cut)}{get_track_meta()}{described_record}{self._handle.version}")

    def _prefix(self, cut: int) -> str:
        return "".join(self._texts[:cut])

    def _refresh(self) -> None:
        if self._drift is None:
            self._plan(self._texts)
        elif not _running and self._drift.changed():
            self._plan()

    def _plan(self, known_texts: list[str] | None = None) -> None:
        self._drift = Drift()
        # Watch each `Compose` too, because the user may replace its transforms.
        for sequence in filter(is_sequence, reachable(self.transform)):
            self._drift.describe(sequence, functools.partial(_contents, sequence), lambda _: "")
        self._leaves = leaves(self.transform)
        self._texts = []
        self._has_other_code: list[bool] = []
        self._tails: dict[int, Tail] = {}
        for index, leaf in enumerate(self._leaves):
            if not is_deterministic(leaf) or targets_accelerator(leaf.transform):
                break
            try:
                text, has_other_code = describe_transform((leaf.transform, leaf.lazy, leaf.context), self._drift)
            except Undescribable as reason:
                risk = "its result may be random" if isinstance(reason, HoldsRandomness) else "it has no reliable key"
                self._handle.warn_once(f"Caching ends before {leaf.name}: it holds {reason}, so {risk}.")
                break
            self._texts.append(known_texts[index] if known_texts and index < len(known_texts) else text)
            self._has_other_code.append(has_other_code)
        self._cut_at(len(self._texts))
        if self._leaves and not isinstance(first := self._leaves[0].transform, Transform | RandomizableTrait):
            self._handle.warn_once(
                f"Nothing is cached, because the pipeline starts with {self._leaves[0].name}, a {type(first).__name__} "
                "that MONAI cannot know to be deterministic. If it is, wrap it in monai.transforms.Lambda or Lambdad, "
                "or derive it from monai.transforms.Transform."
            )

    def _cut_at(self, limit: int) -> None:
        cut = safe_cut(self._leaves, limit)
        # A stretch ends on both sides of a leaf that is not MONAI's, unless that would split a lazy run.
        edges = {edge for index in range(cut) if self._has_other_code[index] for edge in (index, index + 1)}
        bounds = sorted({0, cut} | {edge for edge in edges if safe_cut(self._leaves, edge) == edge})
        self._stretches = []
        for start, stop in itertools.pairwise(bounds):
            names = " or ".join(self._leaves[index].name for index in range(start, stop) if self._has_other_code[index])
            if names and self._handle.knows(self._draws(start)):
                self._end_before(start, names)
                return
            self._stretches.append(_Stretch(start, stop, part(self.transform, start, stop), names or None))

    def _draws(self, start: int) -> str:
        return f"draws {self._prefix(start + 1)}"

    def _end_before(self, start: int, names: str) -> None:
        self._stretches = [stretch for stretch in self._stretches if stretch.start < start]
        self._handle.warn_once(
            f"Caching ends before {names}: a global random generator moved while it ran, and a cached result "
            "would freeze that augmentation."
        )

    def _compute(self, record: object, stretches: list[_Stretch]) -> tuple[object, int]:
        """Run the cached part. Returns the record, and the number of leaves that it has been through."""
        global _running
        with _running_lock:
            _running += 1
        try:
            return self._run_stretches(record, stretches)
        finally:
            with _running_lock:
                assert self._drift is not None
                self._drift.pin_changes()
                _running -= 1

    def _run_stretches(self, value: object, stretches: list[_Stretch]) -> tuple[object, int]:
        for stretch in stretches:
            if stretch.watched is None:
                value = stretch.run(value)
                continue
            # The first time, keep a copy of the input. If the stretch draws, the work before it can then still be
            # cached.
            spare = ABSENT if stretch.trusted else _copy_of(value)
            generators = GlobalState.capture()
            value = stretch.run(value)
            if generators.moved():
                self._handle.mark(self._draws(stretch.start))
                self._end_before(stretch.start, stretch.watched)
                if spare is ABSENT:
                    return value, stretch.stop
                generators.restore()
                return spare, stretch.start
            stretch.trusted = True
        return value, stretches[-1].stop


def _contents(sequence: Compose) -> dict[str, object]:
    return {"transforms": sequence.transforms, "lazy": sequence.lazy}


def _copy_of(value: object) -> object:
    try:
        return copy.deepcopy(value)
    except (TypeError, RuntimeError, copy.Error):  # such as an open file on its way to the next transform
        return ABSENT
