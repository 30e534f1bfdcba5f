"""The parts that only engines have."""

import contextlib
import functools
import shutil
from pathlib import Path
from typing import Any

from ignite.engine import Engine
from ignite.handlers import Checkpoint, EpochOutputStore
from ignite.handlers.param_scheduler import BaseParamScheduler, ParamGroupScheduler
from monai.handlers import ParamSchedulerHandler

from epochwise.resume.records import holds_numbers_only
from epochwise.saving import holdings
from epochwise.saving.parts import TORCH_SCHEDULERS, Part, Schedule
from epochwise.saving.plain import KEPT, Devices, drop, from_plain, refuse, to_plain
from epochwise.utils.messages import warn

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
        # A killed job may have deleted a listed file after the checkpoint, so removing it again must not fail.
        vars(handler)["remove"] = functools.partial(_remove_if_there, handler)
        # The folder has changed, as when its name holds the time, so copy the best models into the new one.
        if before is not None and Path(before) != self._folder and not self.is_optional:
            for _, listed in self.thing._saved:
                name = getattr(handler, "filename", None) or listed
                if Path(before, name).exists() and not (self._folder / name).exists():
                    shutil.copy2(Path(before, name), self._folder / name)

    @property
    def _folder(self) -> Path | None:
        folder = getattr(self.thing.save_handler, "dirname", None)
        return folder and Path(folder).absolute()


class IgniteSchedule(Schedule):
    def save(self) -> Any:
        return to_plain(self.thing.state_dict(), lambda value: KEPT if _is_code(value) else refuse(value))


def _is_code(value: Any) -> bool:
    return callable(value) or wraps_scheduler(value)


def wraps_scheduler(thing: Any) -> bool:
    """Whether this is Ignite's stateless wrapper of `CosineAnnealingWarmRestarts`, whose scheduler is saved apart."""
    return isinstance(getattr(thing, "__dict__", {}).get("_lr_scheduler"), TORCH_SCHEDULERS)


class Setter(Part):
    """MONAI's `ParamSchedulerHandler`. The parameter that it sets may be anywhere, so it sets its last value again."""

    def save(self) -> Any:
        return {key: each for key, each in self.thing._vc_kwargs.items() if key == "current_step"}

    @property
    def is_optional(self) -> bool:
        return True

    def load(self, saved: Any, devices: Devices) -> None:
        if saved:
            self.thing._vc_kwargs.update(saved)
            self.thing._parameter_setter(self.thing._value_calculator(**self.thing._vc_kwargs))


class Outputs(Part):
    """Ignite's `EpochOutputStore`. Unless the user asks, it is saved only if it holds numbers and not records."""

    def __init__(self, thing: EpochOutputStore, *, is_asked_for: bool = False) -> None:
        super().__init__(thing)
        self._is_asked_for = is_asked_for
        self._has_warned = False

    @property
    def is_optional(self) -> bool:
        return True

    def save(self) -> Any:
        may_be_saved = self._is_asked_for or holds_numbers_only(self.thing.data)
        return {"data": to_plain(self.thing.data, drop) if may_be_saved else None}

    def load(self, saved: Any, devices: Devices) -> None:
        self.thing.data = from_plain(saved["data"] or [], None, devices)
        if saved["data"] is None and not self._has_warned:
            self._has_warned = True
            warn(
                "A checkpoint holds no record's content, so an EpochOutputStore lacks the outputs from before the "
                "resume until its next epoch begins. To have them saved, add the store to parts=."
            )


_SCORES = ("best_metric", "best_metric_epoch", "metrics")


def _remove_if_there(handler: Any, filename: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        type(handler).remove(handler, filename)


def part_of(thing: Any) -> Part | None:
    kinds = {
        Engine: Scores,
        Checkpoint: Saver,
        BaseParamScheduler: IgniteSchedule,
        ParamGroupScheduler: IgniteSchedule,
        ParamSchedulerHandler: Setter,
        EpochOutputStore: Outputs,
    }
    for kind, part in kinds.items():
        if isinstance(thing, kind):
            return part(thing)
    return holdings.part_of(thing)
