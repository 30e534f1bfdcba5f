"""The parts that only engines have."""

import contextlib
import functools
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path

from ignite.engine import Engine
from ignite.handlers import Checkpoint, EpochOutputStore
from ignite.handlers.param_scheduler import BaseParamScheduler, ParamGroupScheduler
from monai.handlers import ParamSchedulerHandler

from epochwise.engines.values import holds_numbers_only
from epochwise.feed.feed import DataFeed
from epochwise.formats.plain import KEPT, Devices, Unloadable, from_plain, refuse, to_plain
from epochwise.order.position import Position
from epochwise.saving import state
from epochwise.saving.optimizers import Optimizer
from epochwise.saving.parts import TORCH_SCHEDULERS, Part, Schedule
from epochwise.utils.messages import EpochwiseError, Once

SCHEDULERS = (*TORCH_SCHEDULERS, BaseParamScheduler)


class Scores(Part[Engine]):
    """An engine's best score and latest metrics."""

    prefix = ""  # how the names of this engine's parts begin
    left_out: Collection[str] = ()

    @property
    def is_optional(self) -> bool:
        return getattr(self.thing.state, "key_metric_name", None) is None

    def save(self) -> object:
        held = vars(self.thing.state)
        metrics = {}
        for key, value in held["metrics"].items():
            if (name := f"{self.prefix}state.metrics.{key}") not in self.left_out:
                try:
                    metrics[key] = to_plain(value)
                except Unloadable as error:
                    raise EpochwiseError(
                        f"A checkpoint must hold each metric, but {name} cannot be saved: {error}. Let it be a "
                        f"number or an array. To leave it out, pass parts={{{name!r}: None}} to ResumeHandler."
                    ) from None
        best = {name: held[name] for name in ("best_metric", "best_metric_epoch") if name in held}
        return to_plain(best | {"metrics": metrics})

    def load(self, saved: object, devices: Devices) -> None:
        vars(self.thing.state).update(from_plain(saved, None, devices))


class Runs(Part[DataFeed]):
    """How often an evaluator has gone through its data, which decides what its random transforms draw next."""

    is_optional = True

    def save(self) -> object:
        position = self.thing.position
        return {"run": position.run, "epoch": position.epoch, "seed": position.seed}

    def load(self, saved: object, devices: Devices) -> None:
        self.thing.progress.position = Position(**from_plain(saved))


class Choices(Part[Engine]):
    """Which of the saved optimizers each attribute of the trainer holds, as a handler may switch to another."""

    is_optional = True

    def __init__(self, engine: Engine, parts: Mapping[str, object]) -> None:
        super().__init__(engine)
        self._optimizers = {name: part.thing for name, part in parts.items() if isinstance(part, Optimizer)}

    def save(self) -> object:
        names = {id(each): name for name, each in self._optimizers.items()}
        return {attribute: names[id(each)] for attribute, each in vars(self.thing).items() if id(each) in names}

    def load(self, saved: object, devices: Devices) -> None:
        chosen = {attribute: self._optimizers.get(name) for attribute, name in from_plain(saved).items()}
        vars(self.thing).update({attribute: each for attribute, each in chosen.items() if each is not None})


class Saver(Part[Checkpoint]):
    """The list of files of an Ignite `Checkpoint`. Without it, the next validation would overwrite the best model."""

    @property
    def is_optional(self) -> bool:
        return self.thing.score_function is None or self.thing.score_name in ("final_iteration", "iteration", "epoch")

    def save(self) -> object:
        return to_plain({**self.thing.state_dict(), "folder": self._folder and str(self._folder)})

    def load(self, saved: object, devices: Devices) -> None:
        listing = from_plain(saved)
        before, handler = listing.pop("folder", None), self.thing.save_handler
        self.thing.load_state_dict(listing)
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
        return Path(folder).absolute() if folder else None


class IgniteSchedule(Schedule):
    def save(self) -> object:
        return to_plain(self.thing.state_dict(), lambda value: KEPT if _is_code(value) else refuse(value))


def _is_code(value: object) -> bool:
    return callable(value) or wrapped_scheduler(value) is not None


def wrapped_scheduler(thing: object) -> object:
    """The scheduler inside Ignite's stateless wrapper of `CosineAnnealingWarmRestarts`, which is saved apart."""
    inner = getattr(thing, "__dict__", {}).get("_lr_scheduler")
    return inner if isinstance(inner, TORCH_SCHEDULERS) else None


class Setter(Part[ParamSchedulerHandler]):
    """MONAI's `ParamSchedulerHandler`. The parameter that it sets may be anywhere, so it sets its last value again."""

    is_optional = True

    def save(self) -> object:
        return {key: each for key, each in self.thing._vc_kwargs.items() if key == "current_step"}

    def load(self, saved: object, devices: Devices) -> None:
        if saved:
            self.thing._vc_kwargs.update(from_plain(saved))
            self.thing._parameter_setter(self.thing._value_calculator(**self.thing._vc_kwargs))


class Outputs(Part[EpochOutputStore]):
    """Ignite's `EpochOutputStore`. Unless the user asks, it is saved only if it holds numbers and not records."""

    is_optional = True

    def __init__(self, thing: EpochOutputStore, *, is_asked_for: bool = False) -> None:
        super().__init__(thing)
        self._is_asked_for = is_asked_for
        self._once = Once()

    def save(self) -> object:
        may_be_saved = self._is_asked_for or holds_numbers_only(self.thing.data)
        return {"data": to_plain(self.thing.data) if may_be_saved else None}

    def load(self, saved: object, devices: Devices) -> None:
        data = from_plain(saved, None, devices)["data"]
        self.thing.data = data or []
        if data is None:
            self._once.warn(
                "A checkpoint holds no record's content, so an EpochOutputStore lacks the outputs from before the "
                "resume until its next epoch begins. To have them saved, add the store to parts=."
            )


def _remove_if_there(handler: object, filename: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        getattr(type(handler), "remove")(handler, filename)  # noqa: B009


def part_of(thing: object) -> Part | None:
    kinds: dict[type, type[Part]] = {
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
    return state.part_of(thing)
