"""The checkpoints in a folder: the last, and the one before it."""

import contextlib
import os
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from epochwise.utils.messages import EpochwiseError, summary, warn

FORMAT = 3


def write_unfinished(content: dict[str, Any], path: Path) -> Path:
    """Write a file beside `path`, for the caller to rename."""
    unfinished = path.with_suffix(".part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(unfinished, "wb") as file:
            torch.save({"format": FORMAT, **content}, file)
            file.flush()
            os.fsync(file.fileno())
    except (OSError, RuntimeError) as error:
        with contextlib.suppress(OSError):
            unfinished.unlink()
        reason = error.__context__ if isinstance(error.__context__, OSError) else error
        raise EpochwiseError(
            f"The checkpoint could not be written to {path.parent} ({summary(reason)}). The earlier ones are "
            "intact. Make room or mend the folder, and start the job again."
        ) from error
    return unfinished


def read_verified(path: Path, classes: Sequence[Any] = ()) -> dict[str, Any]:
    with zipfile.ZipFile(path) as archive:  # torch does not verify the checksums that it writes.
        if archive.testzip() is not None:
            raise ValueError("a checksum is wrong")
    with torch.serialization.safe_globals(list(classes)):
        return torch.load(path, map_location="cpu", weights_only=True)


class CheckpointFiles:
    def __init__(self, folder: Path) -> None:
        self.last = folder / "resume.pt"
        self.previous = folder / "resume.previous.pt"
        self._damaged: dict[Path, str] = {}

    def write(self, checkpoint: dict[str, Any]) -> None:
        """Replace the last checkpoint, in such a way that one of the two names holds a whole one at any moment."""
        unfinished = write_unfinished(checkpoint, self.last)
        if self.last.exists():
            os.replace(self.last, self.last.with_suffix(".damaged.pt") if self.last in self._damaged else self.previous)
        os.replace(unfinished, self.last)
        self._damaged.clear()

    def read(self, classes: Sequence[Any]) -> Iterator[tuple[Path, dict[str, Any]]]:
        """Yield each undamaged checkpoint, the newest first. Format 1 may hold objects of the job's own `classes`."""
        for path in filter(Path.exists, (self.last, self.previous)):
            try:
                checkpoint = read_verified(path, classes)
                version, _ = checkpoint["format"], checkpoint["parts"]
            except Exception as error:
                self.reject(path, error)
                continue
            if version > FORMAT:
                raise ValueError(f"{path} has format {version}, but this epochwise reads up to {FORMAT}. Upgrade it.")
            if self._damaged:
                warn(f"{self.last} is damaged ({self._damaged[self.last]}), so the job goes on from {path}.")
            yield path, checkpoint
        if self._damaged:
            found = "; ".join(f"{path}: {reason}" for path, reason in self._damaged.items())
            raise EpochwiseError(
                f"No checkpoint in {self.last.parent} can be read ({found}). Restore one from a backup, or give "
                "another directory to start afresh."
            )

    def reject(self, path: Path, error: BaseException) -> None:
        self._damaged[path] = summary(error).splitlines()[0][:120]
