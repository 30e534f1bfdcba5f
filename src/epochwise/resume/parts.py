"""The parts that only engines have."""

import contextlib
import functools
import shutil
from pathlib import Path
from typing import Any

from ignite.engine import Engine
from ignite.handlers import Checkpoint
from ignite.handlers.param_scheduler import BaseParamScheduler

from epochwise.saving import holdings
from epochwise.saving.parts import TORCH_SCHEDULERS, Part, Schedule
from epochwise.saving.plain import Devices, drop, from_plain, to_plain

SCHEDULERS = (*TORCH_SCHEDULERS, BaseParamScheduler)


class Scores(Part):
    """An engine's best score and latest metrics."""

    @property
    def is_optional(self) -> bool:
        return getattr(self.thing.state, "key_metric_name", None) is None

    def save(self) -> Any:
        state = vars(self.thing.state)
        return to_plain({name: state[name] for name in _SCORES if name in state}, drop)

    def load(self, saved: Any, devices: Devices) -> None:
        vars(self.thing.state).update(from_plain(saved, None, devices))


class Saver(Part):
    """The list of files of an Ignite `Checkpoint`. Without it, the next validation would overwrite the best model."""

    @property
    def is_optional(self) -> bool:
        return self.thing.score_function is None or self.thing.score_name in ("final_iteration", "iteration", "epoch")

    def save(self) -> Any:
        return to_plain(dict(self.thing.state_dict())) | {"folder": self._folder and str(self._folder)}

    def load(self, saved: Any, devices: Devices) -> None:
        saved = from_plain(saved)
        before, handler = saved.pop("folder", None), self.thing.save_handler
        self.thing.load_state_dict(saved)
        if self._folder is None:
            return
        # A job that was killed may have replaced a listed file since.
        vars(handler)["remove"] = functools.partial(_remove_if_there, handler)
        if before is not None and Path(before) != self._folder and not self.is_optional:  # as when it holds the time
            for _, listed in self.thing._saved:
                name = getattr(handler, "filename", None) or listed
                if Path(before, name).exists() and not (self._folder / name).exists():
                    shutil.copy2(Path(before, name), self._folder / name)

    @property
    def _folder(self) -> Path | None:
        folder = getattr(self.thing.save_handler, "dirname", None)
        return folder and Path(folder).absolute()


_SCORES = ("best_metric", "best_metric_epoch", "metrics")


def _remove_if_there(handler: Any, filename: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        type(handler).remove(handler, filename)


def part_of(thing: Any) -> Part | None:
    for kind, part in {Engine: Scores, Checkpoint: Saver, BaseParamScheduler: Schedule}.items():
        if isinstance(thing, kind):
            return part(thing)
    return holdings.part_of(thing)
