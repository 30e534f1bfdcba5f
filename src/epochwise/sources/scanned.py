"""Sources whose keys are cheap: the training process goes through them and deals them, and the workers load."""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import torch
from torch.utils.data import IterableDataset

from epochwise.cache.keys.describe import Fingerprinter
from epochwise.order.deal import Share, deal
from epochwise.order.position import Facts, PassPosition
from epochwise.order.seeds import derive, fold
from epochwise.order.shuffle import buffered
from epochwise.order.steps import Batch, Place
from epochwise.sources.epochs import set_epoch
from epochwise.sources.indexed import load_of, records_in
from epochwise.sources.load import Load, as_load
from epochwise.sources.protocol import MOST_MARKS, Cursor, Identify, Order, PassConfig, Source, Split
from epochwise.sources.tasks import Arrival, RecordFailed, RunTasks, Task, Whereabouts
from epochwise.utils.code import is_users
from epochwise.utils.generators import isolated
from epochwise.utils.messages import brief
from epochwise.utils.walk import length_of

_SAMPLED = 4
_LENGTH = "source's length"


@dataclass(kw_only=True)
class Scanned(Source):
    scan: Callable[[Order], Iterable[object]]
    record: Callable[[object], object] | None = lambda key: key  # a key's record, if that is cheap and stable
    indexed: bool = False
    iterator: Iterator[object] | None = None
    generator: torch.Generator | None = None  # the one that the user's own sampler draws from
    grouped: bool = False  # whether each key is a list of indices, from a batch sampler
    size: Callable[[object], int] | None = None  # counts a key's records, if one key stands for a whole batch
    kept: int | None = None  # how many keys a `DistributedSampler` with `drop_last` keeps
    hidden: int = 0  # This field and the next are as in `Records`.
    rewritten: dict[tuple[str, str], str] | None = None

    kind = "scanned"
    dealt_first = has_fingerprint = True

    def open(self, config: PassConfig, workers: int) -> Cursor:
        return _ScanCursor(self, config, workers)

    def facts(self, config: PassConfig) -> Facts:
        return super().facts(config) | {_LENGTH: self.length if self.indexed else None}

    def steps(self, split: Split, workers: int) -> tuple[int | None, bool]:
        return super().steps(split, workers) if self.kept is None else (self.layout(split).steps(self.kept), True)

    def first_tasks(self, config: PassConfig, count: int) -> list[Task]:
        if not (self.indexed and config.split.seeded) or self.users_order or self.hidden:
            return []
        return list(islice(_ScanCursor(replace(self, record=None), config, 1).tasks(), count))

    def sample(self) -> Source | None:
        if not self.hidden:
            return None
        indices = sorted({step * (self.hidden - 1) // (_SAMPLED - 1) for step in range(_SAMPLED)})
        return replace(self._of(indices), batch_size=1, drop_last=False, size=None, generator=None)

    def every_record(self) -> Source:
        if not self.indexed or self.size is not None or not isinstance(self.load, Sized):
            return self
        return self._of(range(len(self.load)))

    def unloaded(self, config: PassConfig) -> tuple[Source, Identify | None]:
        # `key` needs the record, and not just its index.
        return replace(self, load=Load()), self.record or (config.key and as_load(self.load).record)

    def _of(self, indices: Sequence[int]) -> "Scanned":
        return replace(self, scan=lambda order: indices, length=len(indices), grouped=False, kept=None)


def scan_of(data: Any, start: PassPosition | None = None) -> Scanned:
    """The scan for any data. Indexable data is scanned by index, so that a rank fetches only its own records."""
    has_begun_by_index = start is not None and start.begun and start.source.get(_LENGTH) is not None
    if _is_indexable(data) and (has_begun_by_index or not _iterates_in_its_own_way(data)):
        length, records = len(data), records_in(data)
        return Scanned(
            load=load_of(data),
            length=length,
            scan=lambda order: range(length),
            record=records.find,
            indexed=True,
            hidden=records.hidden,
            rewritten=records.rewritten,
        )

    def scan(order: Order) -> Iterable[object]:
        set_epoch(data, order.epoch)
        return isolated(data, order.seeds) if isinstance(data, IterableDataset) or order.isolates else data

    iterator = data if isinstance(data, Iterator) else None
    return Scanned(load=Load(), length=length_of(data), scan=scan, iterator=iterator, users_order=True)


def shuffled(source: Scanned, size: int) -> Scanned:
    if size < 2:
        return source
    depth = source.shuffle  # This goes into the seed, because two buffers in a row must not draw the same numbers.

    def scan(order: Order) -> Iterable[object]:
        return buffered(source.scan(order), size, derive(order.seed, "shuffle", depth))

    return replace(source, scan=scan, shuffle=depth + size)


def _is_indexable(data: object) -> bool:
    if isinstance(data, IterableDataset | Iterator | Mapping) or hasattr(data, "iloc"):  # pandas indexes by label
        return False
    return hasattr(data, "__len__") and hasattr(data, "__getitem__")


def _iterates_in_its_own_way(data: object) -> bool:
    """An `__iter__` of the user's may filter or shuffle, so it need not give what the indices give."""
    module = next((base.__module__ for base in type(data).__mro__ if "__iter__" in vars(base)), "builtins")
    return is_users(module)


class _ScanCursor(Cursor):
    source: Scanned

    def __init__(self, source: Scanned, config: PassConfig, workers: int) -> None:
        super().__init__(source, config, workers)
        self.iterator = source.iterator
        self._fingerprinter = Fingerprinter()
        self._fingerprint = 0
        self._sent: deque[tuple[Share[object], Task, int, list[str]]] = deque()
        self._scan_error: Exception | None = None
        self._scanning = False
        self._positions: list[int] = []  # in the whole pass, if cases are left out. They keep each record's seed.
        self._shares = self._resumed() if config.start.begun else None

    def arrivals(self, run: RunTasks) -> Iterator[Arrival]:
        for result in run(self.tasks()):
            share, task, fingerprint, texts = self._sent.popleft()
            name = functools.partial(self._name, task.keys or ())
            if isinstance(result.error, RecordFailed):
                raise result.error.named(name) from result.error.__cause__
            if result.error is not None:
                raise result.error
            fetched = replace(
                result.fetched,
                places=task.places,
                keys=task.keys if self.source.indexed else None,
                own_items=len(self._flattened(share.own)[0]) if share.padding else None,
                records=None if self.source.size is None else self._count(share),
                taken=len(share.step) if self.config.split.shared else 0,
                fingerprint=fingerprint,
            )
            yield Arrival(fetched, name, functools.partial(self._note_rewritten, share, texts))
        if self._scan_error is not None:
            raise self._scan_error

    def records_left(self, batches: Iterator[Batch]) -> int:
        return sum(map(self._count, [*(share for share, *_ in self._sent), *(self._shares or ())]))

    def doing(self, worker: Whereabouts) -> str | None:
        keys = None if self._scanning or not self._sent else self._sent[0][1].keys
        return f"loading {self._name(keys, min(worker.loading, len(keys) - 1)).rstrip(',')}" if keys else None

    def _resumed(self) -> Iterator[Share[object]]:
        start, keys = self.config.start, self._scan()
        count, ranks = start.taken, self.layout.ranks
        if not self.config.split.shared:
            shares = deal(keys, self.layout)
            for share in islice(shares, start.steps):
                self._add_to_fingerprint(() if share.dropped else share.step, share.start)
            self.replayed = 0, self._fingerprint
            return shares
        rest, passed, spares = (key for key in keys), 0, []
        for passed, key in enumerate(islice(rest, count), 1):
            self._add_to_fingerprint([key], passed - 1)
            if passed <= ranks:
                spares.append(key)
        self.replayed = passed, self._fingerprint
        return deal(rest if passed == count else (), self.layout, count, spares)

    def _scan(self) -> Iterable[object]:
        generator = self.source.generator
        # The sampler makes its own order, which a resume can repeat only from the generator's state.
        if generator is not None:
            if (saved := self.config.start.sampler_state) is not None:
                generator.set_state(torch.frombuffer(bytearray.fromhex(saved), dtype=torch.uint8))
            self.sampler_state = generator.get_state().numpy().tobytes().hex()
        keys = self.source.scan(self.config.order)
        if left_out := set(self.config.start.left_out):
            kept_keys = {position: key for position, key in enumerate(keys) if key not in left_out}
            keys, self._positions = kept_keys.values(), list(kept_keys)
        kept = self.source.kept
        return keys if kept is None else islice(keys, kept)

    def tasks(self) -> Iterator[Task]:
        try:
            self._scanning = True
            self._shares = self._shares or deal(self._scan(), self.layout)
            for share in self._shares:
                texts = self._add_to_fingerprint(share.step, share.start)
                if share.dropped:
                    self.dropped += self._count(share)
                    continue
                task = Task(*self._flattened(share.own + share.padding), self.config.record_seed)
                self._sent.append((share, task, self._fingerprint, texts))
                self._scanning = False
                yield task
                self._scanning = True
            if self.source.kept is not None and self.config.split.rank == 0:
                self.dropped += (self.source.length or 0) - self.source.kept
        except Exception as error:  # The error is raised later, after the batches that are already being loaded.
            self._scan_error = error
        self._scanning = False

    def _flattened(self, dealt: list[tuple[int, Any]]) -> tuple[list[object], list[Place]]:
        if self.source.grouped:
            places = [(position, index) for position, group in dealt for index in range(len(group))]
            return [key for _, group in dealt for key in group], [*places]
        return [key for _, key in dealt], [(self._positions[at] if self._positions else at,) for at, _ in dealt]

    def _add_to_fingerprint(self, keys: Sequence[object], start: int) -> list[str]:
        """Add the keys to the fingerprint of the pass, and return the text that stands for each key's record."""
        record, is_simple = self.source.record, self.config.key is None and not self.source.grouped
        texts = self._fingerprinter.texts(list(map(record, keys))) if record and is_simple else []
        texts = texts or [self._text(key) for key in (keys if record else ())]
        if self.source.rewritten:
            texts = [self.source.rewritten.get((repr(key), text), text) for key, text in zip(keys, texts)]
        self._fingerprint = fold(self._fingerprint, start, texts)
        split = self.config.split
        if split.presharded and self.source.users_order:
            own = texts or [self._text(key) for key in keys]
            self.marks += map(derive, own[: MOST_MARKS - len(self.marks)])
        elif self._fingerprinter.blind and split.deal and split.ranks > 1:
            reader = Fingerprinter(reads_devices=True)
            self.marks += (derive(reader.text(self._identity(key))) for key in keys[: _SAMPLED - len(self.marks)])
        return texts

    def _note_rewritten(self, share: Share[object], texts: list[str]) -> None:
        """Note how loading has changed a record, so that this rank's fingerprint still matches those of the others."""
        if self.source.rewritten is not None:
            for position, key in share.own:
                if (now := self._text(key)) != texts[position - share.start]:
                    self.source.rewritten[repr(key), now] = texts[position - share.start]

    def _text(self, key: Any) -> str:
        return self._fingerprinter.text(list(map(self._identity, key)) if self.source.grouped else self._identity(key))

    def _identity(self, key: object) -> object:
        record = self.source.record(key) if self.source.record else key
        # If the dataset shows only an index, there is no record to apply `key` to.
        bare_index = self.source.indexed and isinstance(record, int)
        return record if self.config.key is None or bare_index else self.config.key(record)

    def _count(self, share: Share[object]) -> int:
        size: Callable[[Any], int] | None = len if self.source.grouped else self.source.size
        return len(share.own) if size is None else sum(size(key) for _, key in share.own)

    def _name(self, keys: Sequence[object], index: int) -> str:
        record = key = keys[index]
        with contextlib.suppress(Exception):  # The look-up may fail, as the index may be the very thing that is wrong.
            record = self.source.record(key) if self.source.record else key
        if not self.source.indexed:
            return f"the record {brief(record)}"
        return f"record {key}" if record is key else f"record {key}, {brief(record)},"
