"""`Checkpointer`, which saves and restores a job for `ResumeHandler` and for a plain loop alike."""

import contextlib
import os
import secrets
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from epochwise.ranks.control import ControlGroup
from epochwise.saving.files import CheckpointFiles, read_verified, write_unfinished
from epochwise.saving.generators import load_generators, save_generators, seed_afresh
from epochwise.saving.holdings import Holdings, require_savable
from epochwise.saving.lock import FolderLock, probe
from epochwise.saving.parts import Part
from epochwise.saving.plain import Devices, Unloadable, checksum, from_plain, to_plain
from epochwise.saving.preemption import Preemption
from epochwise.saving.shards import load_shards, remove_shards, save_shards, spread_like
from epochwise.saving.unsaved import UnsavedState
from epochwise.utils.messages import EpochwiseError, brief, is_path, require_count, summary, warn

Upgrade = Callable[[dict[str, Any]], dict[str, Any]]

_OWN_KEYS = ("format", "parts", "shards", "generators")  # In formats 1 and 2, all keys but these make up `extra`.


def checked_arguments(
    directory: Any, every: Any, parts: Any, also: tuple[type, ...] = ()
) -> tuple[Path, dict[str, Any]]:
    """The folder and the parts, from the arguments that `ResumeHandler` and a loader's `resume` share.

    `also` lists further types of part to accept, which the caller saves by itself.
    """
    require_count("every", every, 1, optional=True)
    if not is_path(directory) or os.path.isfile(directory):
        raise ValueError(f"directory must be the path of a folder, got {brief(directory)}.")
    if not isinstance(parts, Mapping | None):
        raise TypeError(f"parts must be a dict from names to what is saved, got {brief(parts)}.")
    for name, thing in (parts or {}).items():
        require_savable(name, None if isinstance(thing, also) else thing)
    return Path(directory).expanduser().absolute(), dict(parts or {})


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    format: int
    extra: dict[str, Any]  # as rank 0 gave it to `save`
    content: dict[str, Any]  # the rest, for the checkpointer


class Checkpointer:
    """One job's checkpoints in one folder. All ranks call `open`, `restore_parts` and `save` together.

        checkpointer = Checkpointer(folder, {"network": network, "progress": progress}, control)
        if (checkpoint := checkpointer.open()) is not None:
            checkpointer.restore_parts(checkpoint)
            checkpointer.restore_generators(checkpoint)
            position = checkpoint.extra["position"]
        checkpointer.signals.listen()
        ...
        number = max(control.numbers(checkpointer.signals.heard()))
        checkpointer.save({"position": position}, stepped={id(optimizer)})
        if number:
            checkpointer.signals.exit(number)
        ...
        checkpointer.close()

    `watch` warns of state that is in no part. Ranks that do not wait for each other use `write_own` and `read_own`,
    which are not collectives.

    Args:
        folder: As `checked_arguments` gives it.
        parts: By name: a module, an optimizer, anything with `state_dict` and `load_state_dict`, a tensor, a random
            generator, a dict or a list, which is filled in place, or a `Part`. None is ignored.
        control: The ranks of the job. It may be replaced later, through the attribute of that name.
        generators: More random generators.
        left_out: Parts that the user does not want saved. Training their parameters is then no error.
    """

    def __init__(
        self,
        folder: Path,
        parts: Mapping[str, Any],
        control: ControlGroup,
        *,
        generators: Iterable[Any] = (),
        left_out: Iterable[Part] = (),
    ) -> None:
        self.folder = folder
        self.control = control
        self.holdings = Holdings(parts, generators, left_out)
        self.signals = Preemption()
        self._files = CheckpointFiles(folder)
        self._lock: FolderLock | None = None
        self._shards: list[str | None] = []  # of the checkpoints that are kept
        self._unsaved: UnsavedState | None = None
        self._saves = 0  # of this job, in all its starts

    def open(
        self, *, each_rank_writes: bool = False, classes: Sequence[Any] = (), upgrade: Upgrade | None = None
    ) -> Checkpoint | None:
        """Check the parts, probe and lock the folder, and return its last whole checkpoint. Nothing is restored yet.

        `classes` and `upgrade` are for format 1, which only engines wrote.
        """
        self.holdings.check()
        try:
            with self._together():
                if self.control.rank == 0 or each_rank_writes:
                    probe(self.folder, self.control.rank)
                if self.control.rank == 0:
                    self._lock = FolderLock(self.folder)
            checkpoint = self._read(classes, upgrade)
            self._require_same_on_all_ranks(checkpoint)
        except BaseException:
            self.close()
            raise
        return checkpoint

    def restore_parts(self, checkpoint: Checkpoint) -> None:
        states = checkpoint.content["parts"]
        if self.control.rank == 0:
            self.holdings.compare_settings(checkpoint.content.get("settings", {}))
        self.holdings.prepare(states, self.folder)
        states = checkpoint.content["parts"] = spread_like(states, self.holdings.parts)
        self.holdings.load(states, self.devices, self.folder)

    @contextlib.contextmanager
    def undoing_changes(self, checkpoint: Checkpoint) -> Iterator[None]:
        """Wrap code that runs again after `restore_parts`, although the checkpoint holds what it did the first time.

        The parts that the code changes are restored again, and the others are not touched. This is not a collective.
        """
        parts = self.holdings.parts
        marks = {name: part.mark() for name, part in parts.items()}
        yield
        saved = checkpoint.content["parts"]
        changed = {name: saved.get(name) for name, part in parts.items() if part.mark() != marks[name]}
        self.holdings.prepare(changed, self.folder)
        self.holdings.load(changed, self.devices, self.folder)

    def watch(self, roots: Callable[[], Mapping[str, Any]]) -> None:
        """From now on, a save warns of tensors and modules that have changed and are in no part.

        `roots` returns what the job's code refers to, by name. Call this after restoring, and before the first step.
        """
        if self.control.rank == 0:
            self._unsaved = UnsavedState(roots, [*self.holdings.parts.values(), *self.holdings.left_out])

    def restore_generators(self, checkpoint: Checkpoint) -> None:
        """Restore this rank's random generators, or seed them anew if the checkpoint has fewer ranks. No collective."""
        everyone, rank = checkpoint.content.get("generators"), self.control.rank
        if everyone is not None and rank < len(everyone):
            load_generators(everyone[rank], self.holdings.generators, self.devices)
        elif everyone is not None:
            seed_afresh(self.holdings.generators, checksum(everyone[0]), self._saves, rank)

    def save(self, extra: Mapping[str, Any], *, stepped: Collection[int] = ()) -> None:
        """Save a checkpoint, which rank 0 writes. `stepped` has the ids of the optimizers whose gradients are applied.

        The gradients of all other optimizers are saved, as they may belong to an open accumulation window.
        """
        with self.signals.saving():
            if self._unsaved is not None:
                self._unsaved.before_save()
            states = self.holdings.save(self.control, stepped)
            states, shards = save_shards(states, self.folder, self.control)
            self._saves += 1
            content = {
                "id": secrets.token_hex(8),
                "saves": self._saves,
                "parts": states,
                "parts by rank": self._parts_by_rank(states),
                "shards": shards,
                "settings": self.holdings.constant_settings(),
                "generators": self.control.exchange(save_generators(self.holdings.generators, self.devices)),
                "extra": _plain_extra(extra),
            }
            with self._together():
                if self.control.rank == 0:
                    self._require_lock()
                    self._files.write(content)
                    self._shards = [*self._shards[-1:], shards]
                    remove_shards(self.folder, keep=self._shards)

    def write_own(self, state: Mapping[str, Any], name: str | None = None) -> None:
        """Replace a small file of this rank's own, atomically. Its name is the rank's number unless one is given."""
        path = self._own_file(str(self.control.rank) if name is None else name)
        with self.signals.saving():
            if self._unsaved is not None:
                self._unsaved.before_save()
            os.replace(write_unfinished({"state": to_plain(dict(state))}, path), path)

    def read_own(self) -> dict[str, dict[str, Any]]:
        """What `write_own` has written on any rank, also in earlier starts, by name. A damaged file is left out."""
        found = {}
        for path in sorted(self.folder.glob(self._own_file("*").name)):
            try:
                state = read_verified(path)["state"]
            except Exception as error:
                if path.exists():
                    warn(f"{path} is damaged ({summary(error).splitlines()[0]}), so the work that it lists runs again.")
                continue
            # A part decodes its own state, as only it knows the objects that were kept out.
            found[path.stem.removeprefix("rank-")] = {
                key: each if key == "parts" else from_plain(each, None, self.devices) for key, each in state.items()
            }
        return found

    def close(self) -> None:
        """Unlock the folder, and stop listening for signals.

        That forgets any signal, so call `signals.heard()` first.
        """
        self.signals.close()
        if self._lock is not None:
            self._lock.release()

    @property
    def devices(self) -> Devices:
        """This rank's devices, by type."""
        of_parts = {each.device.type: each.device for each in reversed(self.holdings.tensors().values())}
        return of_parts | self.control.devices

    def _own_file(self, name: str) -> Path:
        return self.folder / f"rank-{name}.pt"

    def _read(self, classes: Sequence[Any], upgrade: Upgrade | None) -> Checkpoint | None:
        for path, content in self._files.read(classes):
            version = content["format"]
            if version == 1 and upgrade is not None:
                content = upgrade(content)
            states, by_rank = content["parts"], content.get("parts by rank", ())
            if len(by_rank) == self.control.ranks:
                states = states | by_rank[self.control.rank]
            self.holdings.require_all_in(states, path)
            shards = content.get("shards")
            try:
                states = load_shards(states, self.holdings.parts, shards and self.folder / shards, self.control)
            except OSError as error:
                self._files.reject(path, error)
                continue
            self._shards = [shards]
            self._saves = content.get("saves", 0)
            extra = content["extra"] if version > 2 else {key: content[key] for key in content.keys() - _OWN_KEYS}
            return Checkpoint(path, version, from_plain(extra, None, self.devices), content | {"parts": states})
        return None

    def _parts_by_rank(self, states: dict[str, Any]) -> list[dict[str, Any]]:
        """For each rank, the states that differ from those of rank 0, such as a sum of its own losses."""
        if self.control.ranks == 1:
            return []
        own = {name: checksum(states[name]) for name, part in self.holdings.parts.items() if part.may_differ_by_rank}
        everyone = self.control.exchange(own)
        first, mine = everyone[0], everyone[self.control.rank]
        if all(each.items() <= first.items() for each in everyone):
            return []
        return self.control.exchange({name: states[name] for name in mine if mine[name] != first.get(name)})

    def _require_lock(self) -> None:
        if self._lock is None or not self._lock.is_held:
            raise EpochwiseError(
                f"A checkpoint folder serves one job at a time, but another job of this process has taken over "
                f"{self.folder}. Give each job a directory of its own."
            )

    def _require_same_on_all_ranks(self, checkpoint: Checkpoint | None) -> None:
        everyone = self.control.exchange(checkpoint and checkpoint.content.get("id", checkpoint.path.name))
        if odd_ones := [rank for rank, each in enumerate(everyone) if each != everyone[0]]:
            raise EpochwiseError(
                f"All ranks must go on from the same checkpoint, but {self.control.name(odd_ones)} and "
                f"{self.control.name([0])} do not find the same one in {self.folder}. Give a directory that all ranks "
                "can read."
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


def _plain_extra(extra: Mapping[str, Any]) -> Any:
    try:
        return to_plain(dict(extra))
    except Unloadable as error:
        raise EpochwiseError(
            f"A checkpoint must load with weights_only=True, but this job's own state does not: {error}. Let it hold "
            "tensors, arrays, numbers, strings, lists and dicts only."
        ) from None
