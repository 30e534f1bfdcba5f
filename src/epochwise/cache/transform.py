"""A pipeline whose deterministic start is served from a `SharedCache`."""

import contextlib
import functools
import itertools
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from monai.data import get_track_meta
from monai.transforms import Compose, RandomizableTrait, Transform

from epochwise.cache.checks import ROUNDING, are_alike, as_a_check, checking, private_copy
from epochwise.cache.keys.code import HoldsRandomness, describe_record, describe_transform
from epochwise.cache.keys.describe import Undescribable, digest
from epochwise.cache.keys.drift import Drift
from epochwise.cache.keys.files import named_files
from epochwise.cache.keys.opened import noting_reads
from epochwise.cache.served import ServedEntry
from epochwise.cache.shared import SharedCache, handle_of
from epochwise.cache.store.handle import ABSENT, Computed, counts
from epochwise.cache.tracking import differs, one_at_a_time, tracking
from epochwise.formats.codec import Narrowed
from epochwise.plan.narrow import widened
from epochwise.plan.tail import Delivery, Tail
from epochwise.utils.generators import GlobalState
from epochwise.utils.messages import brief
from epochwise.utils.pipeline import is_deterministic, is_sequence, leaves, part, safe_cut, targets_accelerator
from epochwise.utils.tensors import release_traces
from epochwise.utils.walk import reachable

# The number of entries being computed in this process. While there is one, a changed variable is not the user's doing.
_running = 0
_running_lock = threading.Lock()


@dataclass
class _Stretch:
    """Consecutive leaves that run in one call. A stretch with code that is not MONAI's is watched for random draws."""

    start: int
    stop: int
    run: Callable[[object], object]
    names: str  # of the leaves that are not MONAI's, or else of all
    is_watched: bool
    trusted: bool = False  # whether it has run in this process without a draw, and is known to repeat its result


class Started(NamedTuple):
    value: object
    done: int  # how many leaves the value has been through
    origin: ServedEntry | None = None  # set if the value came out of the cache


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
        "_is_checked",
        "_leaves",
        "_stretches",
        "_tails",
        "_texts",
        "cache",
        "track_meta",
        "transform",
    )

    _stretches: list[_Stretch]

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

    def expect(self, data: Any, count: int) -> None:
        """Say how many records of `data` are to be cached, so that a full cache can tell how much room they need."""
        first = brief(data[0]) if count and isinstance(data, list | tuple | range) else ""
        self._handle.expected[digest(f"{self._prefix(len(self._texts))} {count} {first}")] = count

    def walked_parts(self) -> list[object]:
        return [self.transform]

    def __call__(self, record: object) -> object:
        return self.finish(self.start(record))

    def start(self, record: object, *, wait: bool = True, whole: bool = False) -> Started:
        """The record after the cached part. Unless it is `whole`, only `finish` may look at its voxels."""
        with tracking(self.track_meta):
            return self._start(record, wait=wait, whole=whole)

    def hit(self, record: object) -> Started | None:
        """What `start` gives, if that needs no transform to run."""
        with tracking(self.track_meta):
            started = self._start(record, wait=False, whole=False, computes=False)
        return None if started.value is ABSENT else started

    def fill(self, record: object, *, wait: bool) -> bool:
        """Store the record and its label index. False if another process is at it."""
        value, done, origin = self.start(record, wait=wait)
        if origin is not None and self._handle.directory is not None:
            self._tail(done).index(value, origin)
        return value is not ABSENT

    def _start(self, record: object, *, wait: bool, whole: bool, computes: bool = True) -> Started:
        self._refresh()
        stretches = self._stretches  # another thread may shorten them meanwhile
        if not stretches:
            return self._uncached(record)
        try:
            described = describe_record(record, lasting=self._handle.directory is not None)
        except Undescribable as reason:
            self._handle.warn_once(f"Records are not cached: they hold {reason}, so they have no reliable key.")
            return self._uncached(record)
        done, is_hit = stretches[-1].stop, True

        def compute() -> Computed:
            nonlocal done, is_hit
            is_hit = False
            opened: dict[str, str] = {}
            value, done = self._compute(record, stretches, opened)
            # The value holds a random draw, or nothing is cached any more, so it is not stored.
            if not self._stretches or done != self._stretches[-1].stop:
                return Computed(value, None, {})
            release_traces(value)
            named = named_files(record) if opened else ()
            others = {path: stamp for path, stamp in opened.items() if path not in named}
            return Computed(value, self._key(done, described), others)

        key, tail = self._key(done, described), self._tail(done)
        spare = tail.cropped_first if tail.crops_first and not whole else None
        value = self._handle.fetch(
            key,
            compute if computes else None,
            wait=wait,
            compact=lambda value: self._tail(done).compact(value),
            spare=spare,
            opens_files=any(self._has_other_code),
        )
        entry, reader, counts.reader = counts.served, counts.reader, None
        if entry is None or done != stretches[-1].stop:
            return Started(value, done)
        unread = {} if reader is None else tail.cropped_first(value)
        origin = ServedEntry(self._handle, entry, tail, unread, reader, lambda: self.start(record, whole=True).value)
        if is_hit and not self._is_checked and not self._passes_check(record, value, origin, stretches):
            return self._uncached(record)
        return Started(value, done, origin)

    def _uncached(self, record: object) -> Started:
        """`CacheDataset` runs the deterministic start once, so a script does not notice if that writes in place."""
        is_run_again = self._leaves and is_deterministic(self._leaves[0])
        return Started(private_copy(record)[0] if is_run_again else record, 0)

    def _passes_check(self, record: object, stored: object, origin: ServedEntry, stretches: list[_Stretch]) -> bool:
        """Compute a hit afresh, once in a job for each pipeline and environment. If it differs, caching ends."""

        def compare() -> bytes:
            with as_a_check():
                fresh, done = self._compute(record, stretches, {})
            release_traces(fresh)
            origin.load()
            whole = widened(stored.value, stored.dtypes) if isinstance(stored, Narrowed) else stored
            return b"same" if done != stretches[-1].stop or are_alike(fresh, whole, ROUNDING) else b"stale"

        pipeline = f"{self._prefix(stretches[-1].stop)}{self._handle.version}"
        if not self._handle.is_distrusted(pipeline):
            if self._handle.remember(f"a hit of {pipeline} {sorted(os.environ.items())}", compare) == b"same":
                self._is_checked = True
                return self._stretches is stretches  # If not, a transform has been seen to draw.
            self._handle.distrust(pipeline)
        self._stretches = []
        self._handle.warn_once(
            f"The cache is not used for the pipeline that starts with {self._leaves[0].name}: a cached record differs "
            "from a fresh one. A transform depends on something that a key cannot see, such as an environment "
            f"variable. To cache it again, clear {brief(self.cache)} or give it a new version=."
        )
        return False

    def finish(self, started: Started, delivery: Delivery = Delivery.TENSORS) -> object:
        if not differs(self.track_meta):
            return self._finish(started, delivery)
        with one_at_a_time():
            # Caching may have ended early, but `CacheDataset` would have run all of the deterministic start.
            end = safe_cut(self._leaves, len(list(itertools.takewhile(is_deterministic, self._leaves))))
            if started.done < end:
                if started.origin is not None:
                    started.origin.load()
                with tracking(self.track_meta):
                    started = Started(part(self.transform, started.done, end)(started.value), end)
            return self._finish(started, delivery)

    def _finish(self, started: Started, delivery: Delivery) -> object:
        value, done, origin = started
        return self._tail(done)(value, origin, delivery)

    def _tail(self, done: int) -> Tail:
        if done not in self._tails:
            self._tails[done] = Tail(self.transform, done)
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
        self._is_checked = False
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
        self._tail(len(self._texts))  # Workers then inherit its trials.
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
            others = [self._leaves[index] for index in range(start, stop) if self._has_other_code[index]]
            names = " or ".join(leaf.name for leaf in others or self._leaves[start:stop])
            if self._handle.knows(self._draws(stop)):
                self._end_before(start, names)
                return
            self._stretches.append(_Stretch(start, stop, part(self.transform, start, stop), names, bool(others)))

    def _draws(self, stop: int) -> str:
        return f"draws {self._prefix(stop)}"

    def _end_before(self, start: int, names: str) -> None:
        self._stretches = [stretch for stretch in self._stretches if stretch.start < start]
        self._handle.warn_once(
            f"Caching ends before {names}: a global random generator moved while it ran, or it gave two results for "
            "one record. A cached result would freeze that augmentation."
        )

    def _compute(self, record: object, stretches: list[_Stretch], opened: dict[str, str]) -> tuple[object, int]:
        """Run the cached part on a copy. Returns that, and the number of leaves that it has been through."""
        global _running
        with _running_lock:
            _running += 1
        try:
            is_watched = any(stretch.is_watched for stretch in stretches)
            with noting_reads(opened) if is_watched else contextlib.nullcontext():
                return self._run_stretches(private_copy(record)[0], stretches)
        finally:
            with _running_lock:
                assert self._drift is not None
                self._drift.pin_changes()
                _running -= 1

    def _run_stretches(self, value: object, stretches: list[_Stretch]) -> tuple[object, int]:
        for stretch in stretches:
            if stretch.trusted and not stretch.is_watched:
                value = stretch.run(value)
                continue
            needs_spare = checking.shares_generators or not stretch.trusted
            spare, has_spare = private_copy(value) if needs_spare else (None, False)
            generators = GlobalState.capture()
            value = stretch.run(value)
            has_drawn = stretch.is_watched and generators.moved()
            if has_drawn and has_spare and checking.shares_generators:
                has_drawn = all(_moves_generators(stretch, spare) for _ in range(3))
            if has_drawn or (has_spare and not stretch.trusted and not self._repeats(stretch, spare, value)):
                self._handle.mark(self._draws(stretch.stop))
                self._end_before(stretch.start, stretch.names)
                return value, stretch.stop
            stretch.trusted = True
        return value, stretches[-1].stop

    def _repeats(self, stretch: _Stretch, given: object, result: object) -> bool:
        """Whether the stretch gives the same result a second time. One record of a job shows it for the machine."""

        def compare() -> bytes:
            first = private_copy(result)[0]  # A transform may fill the same buffer in each call.
            with as_a_check():
                second = stretch.run(private_copy(given)[0])
            release_traces((first, second))
            return b"same" if are_alike(first, second) else b"random"

        return self._handle.remember(f"a second run of {self._prefix(stretch.stop)}", compare) == b"same"


def _moves_generators(stretch: _Stretch, given: object) -> bool:
    """Run it again. A transform that draws does so each time, while another thread's draw was a coincidence."""
    generators = GlobalState.capture()
    with as_a_check():
        release_traces(stretch.run(private_copy(given)[0]))
    return generators.moved()


def _contents(sequence: Compose) -> dict[str, object]:
    return {"transforms": sequence.transforms, "lazy": sequence.lazy}
