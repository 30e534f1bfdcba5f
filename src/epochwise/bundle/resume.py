"""Makes a bundle's training resumable. Bundles save their network, but not what it takes to go on."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from ignite.engine import Events
from monai.engines import Evaluator, Trainer
from monai.handlers import CheckpointSaver
from torch.nn.parallel import DataParallel, DistributedDataParallel

from epochwise.utils.distributed import has_group

FORMAT = 1


class _BestMetric:
    def __init__(self, evaluator: Evaluator) -> None:
        self._state = evaluator.state

    def state_dict(self) -> dict[str, Any]:
        return {"best_metric": float(self._state.best_metric), "best_metric_epoch": self._state.best_metric_epoch}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        vars(self._state).update(saved)


class Resumer:
    """Keeps one checkpoint in a folder, written by rank 0, and starts from it if it is there."""

    def __init__(self, folder: str | os.PathLike[str], every: int | None, built: Mapping[str, Any]) -> None:
        self.path = Path(folder, "resume.pt")
        self._every = every
        self._built = built  # all that the config has built so far, by id

    def attach(self, trainer: Trainer) -> None:
        trainer.add_event_handler(Events.STARTED, self._start)

    def _start(self, trainer: Trainer) -> None:
        if self.path.exists():
            self._load(trainer)
        # Attached this late to be the last handlers, after each scheduler and validation.
        if (not has_group() or dist.get_rank() == 0) and not trainer.has_event_handler(self._save):
            trainer.add_event_handler(Events.EPOCH_COMPLETED, self._save)
            if self._every is not None:
                trainer.add_event_handler(Events.ITERATION_COMPLETED(every=self._every), self._save)

    def _save(self, trainer: Trainer) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = self.path.with_suffix(".part")
        saved = {name: part.state_dict() for name, part in self._parts(trainer).items()}
        with open(unfinished, "wb") as file:
            torch.save({"format": FORMAT, "parts": saved}, file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(unfinished, self.path)

    def _load(self, trainer: Trainer) -> None:
        try:
            checkpoint = torch.load(self.path, map_location="cpu", weights_only=True)
            version, saved = checkpoint["format"], checkpoint["parts"]
        except Exception as error:
            raise ValueError(f"{self.path} is not a checkpoint to resume from. Remove it to start afresh.") from error
        if version > FORMAT:
            raise ValueError(f"{self.path} has format {version}, but this epochwise reads up to {FORMAT}. Upgrade it.")
        max_epochs = trainer.state.max_epochs
        for name, part in self._parts(trainer).items():
            if name in saved:
                part.load_state_dict(saved[name])
        trainer.state.max_epochs = max_epochs  # the config may ask for more epochs by now
        trainer.logger.info(f"epochwise: resuming from {self.path} at iteration {trainer.state.iteration}")

    def _parts(self, trainer: Trainer) -> dict[str, Any]:
        parts: dict[str, Any] = {"trainer": trainer}
        for name, value in vars(trainer).items():
            if name.endswith(("network", "optimizer", "scaler")) and value is not None:
                parts[name] = value.module if isinstance(value, DistributedDataParallel | DataParallel) else value
        # A reference gives one object several ids. All are kept, as another layout's config may lack some.
        for name, value in self._built.items():
            if (part := _part_of(value)) is not None:
                parts[f"@{name}"] = part
        return parts


def _part_of(built: Any) -> Any:
    if isinstance(built, torch.optim.lr_scheduler.LRScheduler | torch.optim.lr_scheduler.ReduceLROnPlateau):
        return built
    if isinstance(built, Evaluator):
        return _BestMetric(built)
    return _best_so_far(built) if isinstance(built, CheckpointSaver) else None


def _best_so_far(saver: CheckpointSaver) -> Any:
    """Without it, the first validation after a resume would overwrite the best model."""
    return saver._key_metric_checkpoint
