"""The progress of an inference, by case: a restart runs just the cases that are not done, on any number of ranks.

A rank's file lists the cases that its parts hold the results of. If all those cases are still in the data, and each
file's rank is there again, the ranks keep their files. Otherwise rank 0 takes over what is left of all results, and one
new checkpoint makes the old files void.
"""

import logging
import secrets
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

from epochwise.cache.keys.describe import Describer, Undescribable, digest
from epochwise.cache.keys.files import file_stamps
from epochwise.feed.feed import DataFeed
from epochwise.feed.run import pass_config
from epochwise.formats.plain import from_plain, to_plain
from epochwise.formats.position import read_position
from epochwise.formats.resume import FORMAT, Job, Place, RankFile, ResumeFile
from epochwise.order.position import KEY, PassPosition, Position
from epochwise.order.steps import Step
from epochwise.saving.checkpointer import Checkpointer
from epochwise.saving.joining import Collected, Inseparable, joined_part
from epochwise.sources.samplers import samplers_of
from epochwise.sources.scanned import Scanned
from epochwise.sources.spec import spec_of
from epochwise.utils.messages import EpochwiseError, collecting, warn
from epochwise.utils.walk import length_of

Marks = dict[int, int]  # for each index of the dataset, in the order of the pass, the number that stands for its case
JoinMetrics = Callable[[Sequence[dict[str, Any]], Collection[int]], dict[str, Any]]


class _Takeover(NamedTuple):
    """What rank 0 has made of the folder."""

    marks: Marks | None
    done: list[int]
    weights: list[int]
    id: str  # of the checkpoint that the ranks' files will belong to
    is_complete: bool  # whether the files cover just today's cases, as far as that can be seen


class CaseProgress:
    """The cases of the running pass. `marks` is None if the data does not show them, so that a position must do.

    An engine gives `join_metrics` and its `last_epoch`. A finished pass is opened again only if no epoch follows it.
    """

    def __init__(
        self,
        checkpointer: Checkpointer,
        feed: DataFeed,
        join_metrics: JoinMetrics | None = None,
        last_epoch: int | None = None,
    ) -> None:
        self.marks: Marks | None = None
        self.order: dict[int, int] = {}  # for each mark, its place in the pass
        self.own: list[int] = []  # the mark of each sample that this rank's parts hold the result of
        self._checkpointer = checkpointer
        self._feed = feed
        self._join_metrics = join_metrics
        self._last_epoch = last_epoch or 0
        self._data = feed.fetcher.data
        self._done: Collection[int] | None = None  # in earlier starts, if this one goes on by case
        self._records: tuple[Position, Marks | None] | None = None  # the cases when the folder was read
        self._rewritten: ResumeFile | None = None
        self._new_id: str | None = None

    def begin(self) -> None:
        """List the cases of a new pass. This is a collective."""
        # A restart looks at the data before any handler runs, so it would not see data that a handler has set.
        lists = self._checkpointer.control.rank == 0 and self._feed.fetcher.data is self._data
        marks = marks_of(self._feed, self._feed.position, with_files=True) if lists else None
        self._take(self._checkpointer.control.broadcast(marks, 0))
        self.own, self._done, self._records = [], None, None

    def in_step(self, step: Step) -> list[int]:
        """The mark of each of this rank's samples."""
        assert self.marks is not None and step.batch.keys is not None
        marks = [self.marks[int(step.batch.keys[row])] for row in step.batch.rows[: step.count]]
        # If `collate_fn` has left records out, nothing shows which. No case has a negative mark, so these run again.
        is_clear = len(set(marks)) + len(step.batch.failures) == len(step.batch.keys)
        return marks if is_clear else [~each for each in marks]

    def place(self) -> Place:
        return Place(cases=self.own, loss=self._feed.progress.loss.total())

    def take_over(self, job: Job) -> None:
        """Turn the checkpoint that was read into this rank's start. It writes nothing, and is a collective."""
        checkpointer, rank = self._checkpointer, self._checkpointer.control.rank
        if (loaded := checkpointer.loaded) is None or not (loaded.get("start") or loaded)["place"].get("by_case"):
            return
        start = loaded.get("start") or checkpointer.as_stored()
        place = from_plain(start["place"])
        position = read_position(place.get("position") or place["trainer"][KEY])
        is_finished = "start" in loaded
        if is_finished and position.epoch < self._last_epoch:
            return
        planned = self._planned(start, position, job, is_finished) if rank == 0 else None
        takeover = cast(_Takeover, checkpointer.control.broadcast(planned, 0))
        if is_finished and takeover.is_complete:
            return
        own = checkpointer.folder.read_own(rank, job, start) if takeover.id == start["id"] else None
        if is_finished or takeover.id != start["id"]:
            self._new_id = takeover.id
        if rank == 0 and takeover.id != start["id"]:
            own = cast(ResumeFile, self._rewritten).get("carried")
        checkpointer.go_on_from(start, own, weights=takeover.weights)
        self._take(takeover.marks)
        self._done, self._records = set(takeover.done), (position, marks_of(self._feed, position, with_files=False))
        if rank == 0 and takeover.marks is not None:
            text = f"{len(takeover.done)} of {len(takeover.marks)} cases are done in {checkpointer.folder.path}"
            logging.getLogger("epochwise").info(f"epochwise: {text}")

    def start_from(self, saved: Position) -> Position:
        """The position of a pass that begins again, without the cases that are done."""
        if self._done is None or self._checkpointer.loaded is None:
            return saved
        place, done, current = self._checkpointer.loaded["place"], self._done, saved.current
        left_out = tuple(index for index, mark in (self.marks or {}).items() if mark in done)
        current = PassPosition(current.number, done=False, left_out=left_out)
        records, loss = len(set(place.get("cases", ()))), place.get("loss", (0.0, 0))
        return replace(saved, current=current, skipped=[], own=None, records=records, loss=loss)

    def require_same_data(self) -> None:
        if self._records is not None and marks_of(self._feed, self._records[0], with_files=False) != self._records[1]:
            raise EpochwiseError(
                f"The cases must be settled when {self._checkpointer.folder.path} is read, but they have changed "
                "since. List them before you call resume or run the engine."
            )

    def go_on(self) -> None:
        """Call it before the first step of a resumed pass, once the weights are checked. This is a collective."""
        assert self._checkpointer.loaded is not None
        self.own, self._records = list(self._checkpointer.loaded["place"].get("cases", ())), None
        if self._new_id is not None:
            self._checkpointer.rewrite(self._rewritten, self._new_id)
            self._new_id = self._rewritten = None

    def _planned(self, start: ResumeFile, position: Position, job: Job, is_finished: bool) -> _Takeover:
        folder, ranks = self._checkpointer.folder, self._checkpointer.control.ranks
        marks = marks_of(self._feed, position, with_files=True)
        files = {rank: own for rank in folder.ranks() if (own := folder.read_own(rank, job, start)) is not None}
        weights = sorted({each for own in (start, *files.values()) for each in own["place"].get("weights", ())})
        files = {rank: own for rank, own in files.items() if own["place"].get("cases")}
        had = {mark for own in files.values() for mark in own["place"]["cases"]}
        stale = had.difference((marks or {}).values())
        is_complete = marks is None or had == set(marks.values())
        fitting = all(own["place"].get("metric_names", []) == job.metric_names for own in files.values())
        keeps_files = marks is not None and fitting and not stale and all(rank < ranks for rank in files)
        if keeps_files or (is_finished and is_complete):
            self._rewritten = start
            return _Takeover(marks, sorted(had), weights, start["id"], is_complete)
        new = self._rewritten = start.copy()
        new.update({"id": secrets.token_hex(8), "place": start["place"] | {"weights": weights, "by_case": bool(marks)}})
        new.pop("carried", None)
        try:
            if had and not fitting:
                raise Inseparable("a metric that is new or gone")
            if had - stale:
                new["carried"] = self._joined(new, list(files.values()), stale)
        except Inseparable as reason:
            warn(
                f"All cases run again, because cases or ranks have changed, and {reason} does not show what each case "
                "has added to it. Keep one entry for each case in a list, a dict or a MONAI metric, and add them up "
                "after gather."
            )
            had = set()
        return _Takeover(marks, sorted(had - stale), weights, new["id"], is_complete)

    def _joined(self, start: ResumeFile, files: list[RankFile], stale: Collection[int]) -> RankFile:
        places: list[Place] = [from_plain(own["place"], None, self._checkpointer.devices) for own in files]
        parts = {}
        for name, part in self._checkpointer.state.parts.items():
            if all(name in own["parts"] for own in files):
                collected = [Collected(own["parts"][name], own["place"]["cases"]) for own in files]
                parts[name] = joined_part(repr(name), part, start["parts"].get(name), collected, stale)
        totals, samples = zip(*(each["loss"] for each in places))
        if stale and any(samples):
            raise Inseparable('report["loss"]')
        place = Place(
            cases=[mark for each in places for mark in each["cases"] if mark not in stale],
            loss=(sum(totals), sum(samples)),
            metric_names=places[0].get("metric_names", []),
        )
        if self._join_metrics is not None:
            place["own_metrics"] = self._join_metrics([each["own_metrics"] for each in places], stale)
        generators, plain = files[0]["generators"], cast(Place, to_plain(place))
        return RankFile(format=FORMAT, since=start["id"], ranks=1, parts=parts, generators=generators, place=plain)

    def _take(self, marks: Marks | None) -> None:
        self.marks = marks or None
        self.order = {each: place for place, mark in enumerate((marks or {}).values()) for each in (mark, ~mark)}


def marks_of(feed: DataFeed, position: Position, *, with_files: bool) -> Marks | None:
    """The cases of the pass at `position`, or None if the data does not show them before they load.

    A mark shows neither the name nor the content of its case.
    """
    data, options = feed.fetcher.data, feed.options
    config = pass_config(options, position, "free")
    if feed.epoch_length or options.epoch_length or options.restart or not config.split.shared:
        return None
    with collecting([]):  # The pass gives the same warnings.
        spec = spec_of(data, config)
    source = spec.source
    if not isinstance(source, Scanned) or not source.indexed or source.record is None or source.hidden:
        return None
    takes_all_once = spec.repeats == 1 and not source.drop_last and source.kept is None
    takes_all_once &= not any(getattr(each, "replacement", False) for each in samplers_of(data))
    if source.users_order or source.grouped or not spec.batched or not takes_all_once:
        return None
    indices: list[int] = list(source.scan(config.order))  # type: ignore[arg-type]
    if sorted(indices) != list(range(length_of(source.load) or 0)):
        return None
    marks, seen = {}, Counter[bytes]()
    try:
        for index in sorted(indices):
            record = source.record(index)
            # A mark changes with its record, and with the size or time of a file that the record names.
            stamps = [each[1:] for each in file_stamps(record, lasting=True)] if with_files else []
            identity = record if options.key is None or isinstance(record, int) else options.key(record)
            name = digest(Describer().text((identity, stamps)))
            seen[name] += 1  # A record that is listed twice runs twice.
            marks[index] = _mark(f"{name.hex()} {seen[name]}")
    except (Undescribable, RecursionError):
        return None
    if source.rewritten is not None:
        # The user's own `__getitem__` need not take item i from record i, so a change to any record may touch any case.
        everything = digest(repr(marks)).hex()
        marks = {index: _mark(f"{everything} {index}") for index in marks}
    return {int(index): marks[index] for index in indices}


def _mark(text: str) -> int:
    return int.from_bytes(digest(text)[:8], "little") >> 1
