"""`Checkpointer`, which moves a job's state to and from its folder. `policy.py` decides when."""

import contextlib
import secrets
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import cast

from epochwise.formats.plain import Devices, Unloadable, from_plain, to_plain
from epochwise.formats.resume import FORMAT, Job, Place, RankFile, ResumeFile
from epochwise.ranks.control import ControlGroup
from epochwise.saving.folder import Folder
from epochwise.saving.generators import load_generators, save_generators, seed_afresh
from epochwise.saving.optimizers import Optimizer
from epochwise.saving.parts import Network, checksum
from epochwise.saving.settings import BuiltWith
from epochwise.saving.shards import load_shards, remove_shards, save_shards, spread_like
from epochwise.saving.state import JobState
from epochwise.utils.generators import own_turn
from epochwise.utils.messages import EpochwiseError, summary


class Checkpointer:
    """One job's checkpoints in one folder. All ranks call `open`, `restore` and `save` together."""

    def __init__(self, path: Path, state: JobState, control: ControlGroup, fresh: Collection[str] = ()) -> None:
        self.state = state
        self.built_with = BuiltWith(state.parts, fresh, state.unwanted)
        self.control = control
        self.folder = Folder(path)
        self.loaded: ResumeFile | None = None  # kept until the job has gone on from it
        self._marks: dict[str, object] = {}  # of the parts as they were restored
        self._shards: list[str | None] = []  # of the checkpoints that are kept
        self._id: str | None = None  # of the latest checkpoint
        self._saves = 0
        self._job = Job()

    def open(self, job: Job, *, each_rank_writes: bool = False) -> None:
        """Check the parts, probe and lock the folder, and read its last whole checkpoint. Nothing is restored yet.

        With `each_rank_writes`, what this rank has saved in its own file since that checkpoint is read too.
        """
        self.state.check()
        job = self._job = replace(
            job, rank=self.control.rank, parts=self.state.parts, generators=self.state.all_generators
        )
        with self._together():
            if self.control.rank == 0 or each_rank_writes:
                self.folder.probe(self.control.rank)
            if self.control.rank == 0:
                self.folder.lock()
        self._read(job)
        self._require_same_on_all_ranks()
        if each_rank_writes and self.loaded is not None and not self.loaded["place"].get("by_case"):
            self._read_own(self.loaded, job)

    def close(self) -> None:
        """Call it also if `open` has raised."""
        self.folder.unlock()
        self.built_with.note_end()

    def as_stored(self) -> ResumeFile:
        """The latest checkpoint, read again."""
        return next(content for _, content in self.folder.read(self._job) if content["id"] == self._id)

    def go_on_from(self, stored: ResumeFile, own: RankFile | None, weights: list[int]) -> None:
        """Take these in place of what `open` has read. This is a collective."""
        loaded = self._adopt(stored, self.folder.path / "resume.pt")
        if own is not None:
            self._take_own(loaded, own)
        loaded["place"]["weights"] = weights

    def rewrite(self, content: ResumeFile | None, new_id: str) -> None:
        """Make rank 0's `content` the latest checkpoint. This is a collective."""
        with self._together():
            if content is not None:
                self.folder.write(content)
        self._id = new_id

    def restore(self) -> None:
        assert self.loaded is not None
        self.state.prepare(self.loaded["parts"], self.folder.path)
        self.loaded["parts"] = spread_like(self.loaded["parts"], self.state.parts)
        self.state.load(self.loaded["parts"], self.devices, self.folder.path)
        self._marks = {name: part.mark() for name, part in self.state.parts.items()}

    def undo_changes(self) -> None:
        """Restore the parts that have changed since `restore`, and the random generators. This is not a collective.

        Some of the script runs again after a restart, although the checkpoint holds what it did the first time.
        """
        assert self.loaded is not None
        parts, saved = self.state.parts, self.loaded["parts"]
        changed = {name: saved.get(name) for name, part in parts.items() if part.mark() != self._marks[name]}
        self.state.prepare(changed, self.folder.path)
        self.state.load(changed, self.devices, self.folder.path)
        self._marks |= {name: parts[name].mark() for name in changed}
        self.restore_generators()

    def restore_generators(self) -> None:
        """Restore this rank's random generators, or seed them anew if the checkpoint has fewer ranks."""
        assert self.loaded is not None
        everyone, rank = self.loaded["generators"], self.control.rank
        with own_turn():
            if rank < len(everyone):
                load_generators(everyone[rank], self.state.generators, self.devices)
            elif everyone:
                seed_afresh(self.state.generators.values(), checksum(everyone[0]), self._saves, rank)

    def save(self, place: Place, stepped: Collection[int] = (), *, keeps_start: bool = False) -> None:
        """Save a checkpoint, which rank 0 writes. `stepped` has the ids of the optimizers whose gradients are applied.

        The gradients of all other optimizers are saved, as they may belong to an open accumulation window.
        With `keeps_start`, the file also holds the checkpoint that it replaces.
        """
        control = self.control
        start = self.as_stored() if keeps_start and control.rank == 0 else None
        states, shards = save_shards(self.state.save(control, stepped), self.folder.path, control)
        everyone = control.exchange((secrets.token_hex(8), save_generators(self.state.generators, self.devices)))
        self._id = everyone[0][0]
        self._saves += 1
        content = ResumeFile(
            format=FORMAT,
            id=self._id,
            saves=self._saves,
            parts=states,
            parts_by_rank=self._parts_by_rank(states),
            shards=shards,
            settings=self.built_with.settings,
            generators=[generators for _, generators in everyone],
            place=_plain(place),
        )
        if start is not None:
            content["start"] = start
        with self._together():
            if control.rank == 0:
                self.folder.write(content)
                self._shards = [*self._shards[-1:], shards]
                remove_shards(self.folder.path, keep=self._shards)

    def save_own(self, place: Place, *, with_networks: bool) -> None:
        """Save what this rank has done since the latest checkpoint. This is not a collective."""
        is_needed = with_networks or self.state.things(Optimizer)
        names = [name for name, part in self.state.parts.items() if is_needed or not isinstance(part, Network)]
        content = RankFile(
            format=FORMAT,
            since=self._id,
            ranks=self.control.ranks,
            parts={name: self.state.state_of(name) for name in names},
            generators=save_generators(self.state.generators, self.devices),
            place=_plain(place),
        )
        self.folder.write_own(self.control.rank, content)

    @property
    def devices(self) -> Devices:
        """This rank's devices, by type."""
        parts = [*self.state.parts.values(), *self.state.left_out]
        tensors = [each for part in parts for each in part.tensors().values()]
        of_parts = {each.device.type: each.device for each in reversed(tensors)}
        return of_parts | self.control.devices

    def _read(self, job: Job) -> None:
        for path, content in self.folder.read(job):
            try:
                self._adopt(content, path)
                return
            except OSError as error:
                self.folder.reject(path, error)

    def _adopt(self, stored: ResumeFile, path: Path) -> ResumeFile:
        content, by_rank = stored.copy(), stored["parts_by_rank"]
        parts = stored["parts"] | (by_rank[self.control.rank] if len(by_rank) == self.control.ranks else {})
        parts = self.built_with.states_to_load(parts, content["settings"], path)
        generators = content["generators"][self.control.rank :]
        self.state.require_all_in(parts, generators[0]["named"] if generators else None, path)
        shards = self.folder.path / content["shards"] if content["shards"] else None
        content["parts"] = load_shards(parts, self.state.parts, shards, self.control)
        content["place"] = from_plain(content["place"], None, self.devices)
        self._shards, self._id, self._saves = [content["shards"]], content["id"], content["saves"]
        self.loaded = content
        return content

    def _read_own(self, loaded: ResumeFile, job: Job) -> None:
        """A position holds only for the same ranks. A metric that was added since needs all cases again, too."""
        own = self.folder.read_own(self.control.rank, job, loaded)
        if own and (own["ranks"], own["place"].get("metric_names", [])) == (self.control.ranks, job.metric_names):
            self._take_own(loaded, own)

    def _take_own(self, loaded: ResumeFile, own: RankFile) -> None:
        loaded["parts"] |= own["parts"]
        loaded["generators"] = [own["generators"]] * self.control.ranks
        loaded["place"].update(from_plain(own["place"], None, self.devices))

    def _parts_by_rank(self, states: dict[str, object]) -> list[dict[str, object]]:
        """For each rank, the states that differ from those of rank 0, such as a sum of its own losses."""
        if self.control.ranks == 1:
            return []
        own = {name: checksum(states[name]) for name, part in self.state.parts.items() if part.may_differ_by_rank}
        everyone = self.control.exchange(own)
        first, mine = everyone[0], everyone[self.control.rank]
        if all(each.items() <= first.items() for each in everyone):
            return []
        return self.control.exchange({name: states[name] for name in mine if mine[name] != first.get(name)})

    def _require_same_on_all_ranks(self) -> None:
        everyone = self.control.exchange(self._id)
        if odd_ones := [rank for rank, each in enumerate(everyone) if each != everyone[0]]:
            raise EpochwiseError(
                f"All ranks must go on from the same checkpoint, but {self.control.name(odd_ones)} and "
                f"{self.control.name([0])} do not find the same one in {self.folder.path}. Give a directory that all "
                "ranks can read."
            )

    @contextlib.contextmanager
    def _together(self) -> Iterator[None]:
        """If the block fails on one rank, it fails on all, for the same reason."""
        failure = None
        try:
            yield
        except EpochwiseError as error:
            failure = error
        if reason := next(filter(None, self.control.exchange(failure and summary(failure))), None):
            raise failure or EpochwiseError(reason)


def _plain(place: Place) -> Place:
    try:
        return cast(Place, to_plain(place))
    except Unloadable as error:
        raise EpochwiseError(
            f"A checkpoint must load with weights_only=True, but the engine's or a metric's state does not: {error}. "
            "Let it hold tensors, arrays, numbers, strings, lists and dicts only."
        ) from None
