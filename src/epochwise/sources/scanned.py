"""Sources whose keys are cheap: the training process goes through them and deals them, and the workers load."""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import torch

from epochwise.cache.keys.describe import Fingerprinter
from epochwise.order.deal import Share, deal
from epochwise.order.seeds import fold
from epochwise.order.steps import Batch, Place
from epochwise.sources.holdings import Holdings, holdings_of
from epochwise.sources.indexed import parts_of
from epochwise.sources.load import Load, as_load
from epochwise.sources.protocol import Cursor, PassConfig, Source
from epochwise.sources.queues import require_index_matters
from epochwise.sources.survey import FIRST, Survey
from epochwise.sources.tasks import Delivery, Reader, ReaderJob, RecordFailed, Result, RunTasks, Task, Whereabouts
from epochwise.utils.messages import brief


@dataclass
class Scanned(Source):
    scan: Callable[[PassConfig, int], Iterable[object]] = lambda config, seed: ()
    record: Callable[[Any], object] | None = lambda key: key  # a key's record, if that is cheap and stable
    indexed: bool = False
    iterator: Iterator[object] | None = None
    generator: torch.Generator | None = None  # the one that the user's own sampler draws from
    grouped: bool = False  # whether each key is a list of indices, from a batch sampler
    size: Callable[[Any], int] | None = None  # counts a key's records, if one key stands for a whole batch
    ready_made: bool = False  # whether each key is a finished batch, so that there is nothing to load
    kept: int | None = None  # how many keys a `DistributedSampler` with `drop_last` keeps
    unknown: Any = None  # the map-style dataset, if `record` does not show all that it holds
    # If loading may write into records, this maps (key, text after loading) to the record's text before.
    rewritten: dict[tuple[str, str], str] | None = None
    users_order: bool = False  # whether `scan` runs the user's code
    loads_to_scan: bool = False

    kind = "scanned"
    dealt_first = True

    @property
    def order_is_users(self) -> bool:
        return self.users_order

    @property
    def has_cheap_keys(self) -> bool:
        return not self.ready_made and not self.loads_to_scan

    @property
    def hides_records(self) -> bool:
        return self.unknown is not None

    def keys(self, config: PassConfig) -> Iterable[object]:
        return self.scan(config, config.order_seed)

    def open(self, config: PassConfig, workers: int) -> Cursor:
        return _ScanCursor(self, config, workers)

    def facts(self, config: PassConfig) -> dict[str, object]:
        return super().facts(config) | {"source's length": self.length if self.indexed else None}

    def steps(self, config: PassConfig, workers: int) -> tuple[int | None, bool]:
        return super().steps(config, workers) if self.kept is None else (self.layout(config).steps(self.kept), True)

    def holdings(self) -> Holdings | None:
        if self.unknown is None:
            return None
        for part in parts_of(self.unknown):
            require_index_matters(part)
        return holdings_of(self.unknown)

    def for_workers(self, config: PassConfig) -> Callable[[Any], object] | None:
        return config.key if self.unknown is not None and config.ranks > 1 else None

    def probe(self, config: PassConfig) -> Reader | None:
        if self.unknown is not None:
            return _probe_records
        if not self.ready_made or self.iterator is not None:
            return None
        return lambda job: iter([Result(surveys=[Survey.of(self.scan(config, config.order_seed)) for _ in range(2)])])

    def every_record(self) -> Source:
        if not self.indexed or self.size is not None or not isinstance(self.load, Sized):
            return self
        count = len(self.load)
        return replace(self, scan=lambda config, seed: range(count), length=count, grouped=False, kept=None)

    def unloaded(self, config: PassConfig) -> tuple[Source, Callable[[Any], object] | None]:
        # `key` needs the record, and not just its index.
        return replace(self, load=Load()), self.record or (config.key and as_load(self.load).record)


def _probe_records(job: ReaderJob[Callable[[Any], object] | None]) -> Iterator[Result]:
    assert isinstance(job.load, Sized)
    indices = sorted({step * (len(job.load) - 1) // 5 for step in range(6)})
    places, identity = [(index,) for index in indices], job.context or (lambda item: item)
    yield Result(surveys=[Survey.of(map(identity, job.items(indices, places, 0))) for _ in range(2)])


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
        self._shares = self._resumed() if config.start.begun else None

    def deliveries(self, run: RunTasks) -> Iterator[Delivery]:
        for result in run(self._tasks()):
            share, task, fingerprint, texts = self._sent.popleft()
            name = self._namer(task)
            if isinstance(result.error, RecordFailed):
                raise result.error.named(name) from result.error.__cause__
            if result.error is not None:
                raise result.error
            fetched = replace(
                result.fetched,
                places=task.places,
                own_items=len(self._flattened(share.own)[0]) if share.padding else None,
                records=None if self.source.size is None else self._count(share),
                taken=len(share.step) if self.config.shared else 0,
                fingerprint=fingerprint,
            )
            yield Delivery(fetched, name, functools.partial(self._note_rewritten, share, texts))
        if self._scan_error is not None:
            raise self._scan_error

    def records_left(self, batches: Iterator[Batch]) -> int:
        return sum(map(self._count, [*(share for share, *_ in self._sent), *(self._shares or ())]))

    def doing(self, worker: Whereabouts) -> str | None:
        keys = None if self._scanning or not self._sent else self._sent[0][1].keys
        return f"loading {self._name(keys[min(worker.loading, len(keys) - 1)]).rstrip(',')}" if keys else None

    def _resumed(self) -> Iterator[Share[object]]:
        start, keys = self.config.start, self._scan()
        count, ranks = start.taken, self.layout.ranks
        if not self.config.shared:
            shares = deal(keys, self.layout)
            for share in islice(shares, start.steps):
                self._add_to_fingerprint(() if share.dropped else share.step, share.start)
            self.replayed = 0, self._fingerprint
            return shares
        if isinstance(keys, range) and self.source.record is None:
            self.replayed = min(count, len(keys)), 0
            return deal(keys[count:], self.layout, count, keys[:ranks])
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
        keys = self.source.scan(self.config, self.config.order_seed)
        kept = self.source.kept
        return keys if kept is None else islice(keys, kept)

    def _tasks(self) -> Iterator[Task]:
        seed = self.config.record_seed if self.config.seeds_records and not self.source.ready_made else None
        try:
            self._scanning = True
            self._shares = self._shares or deal(self._scan(), self.layout)
            for share in self._shares:
                texts = self._add_to_fingerprint(share.step, share.start)
                if share.dropped:
                    self.dropped += self._count(share)
                    continue
                task = Task(*self._flattened(share.own + share.padding), seed)
                self._sent.append((share, task, self._fingerprint, texts))
                self._scanning = False
                yield task
                self._scanning = True
            if self.source.kept is not None and self.config.rank == 0:
                self.dropped += (self.source.length or 0) - self.source.kept
        except Exception as error:  # The error is raised later, after the batches that are already being loaded.
            self._scan_error = error
        self._scanning = False

    def _flattened(self, dealt: list[tuple[int, Any]]) -> tuple[list[object], list[Place]]:
        if self.source.grouped:
            places = [(position, index) for position, group in dealt for index in range(len(group))]
            return [key for _, group in dealt for key in group], [*places]
        return [key for _, key in dealt], [(position,) for position, _ in dealt]

    def _add_to_fingerprint(self, keys: Sequence[object], start: int) -> list[str]:
        """Add the keys to the fingerprint of the pass, and return the text that stands for each key's record."""
        record, is_simple = self.source.record, self.config.key is None and not self.source.grouped
        texts = self._fingerprinter.texts(list(map(record, keys))) if record and is_simple else []
        texts = texts or [self._text(key) for key in (keys if record else ())]
        if self.source.rewritten:
            texts = [self.source.rewritten.get((repr(key), text), text) for key, text in zip(keys, texts)]
        self._fingerprint = fold(self._fingerprint, start, texts)
        if (self._fingerprinter.blind or self.source.ready_made) and self.config.deal and self.config.ranks > 1:
            self.survey = self.survey or Survey()
            for key in keys[: max(FIRST - self.survey.count, 0)]:
                self.survey.add(self._identity(key))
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

    def _namer(self, task: Task) -> Callable[[int], str]:
        return lambda index: self._name((task.keys or [])[index])

    def _name(self, key: object) -> str:
        record = key
        with contextlib.suppress(Exception):  # The look-up may fail, as the index may be the very thing that is wrong.
            record = self.source.record(key) if self.source.record else key
        if not self.source.indexed:
            return f"the record {brief(record)}"
        return f"record {key}" if record is key else f"record {key}, {brief(record)},"
