"""The values that handlers keep on an engine's `state`."""

from typing import Any

from ignite.engine import Engine
from ignite.handlers import EpochOutputStore

from epochwise.engines.internals import all_handlers
from epochwise.resume.records import RecordContent, holds_numbers_only
from epochwise.saving.parts import Part, filled, is_part_of_its_own
from epochwise.saving.plain import Devices, Unloadable, checksum, from_plain, to_plain
from epochwise.utils.messages import Once, warn
from epochwise.utils.walk import leaves_of

_IGNITES = ("iteration", "epoch", "epoch_length", "max_epochs", "max_iters", "output", "batch", "metrics", "dataloader")
_MONAIS = ("rank", "device", "key_metric_name", "best_metric", "best_metric_epoch", "metric_details")
_OURS = ("filler", "data_report", "step_loss", "runtime_cache")
_NOT_THE_USERS = frozenset((*_IGNITES, "seed", "times", *_MONAIS, *_OURS))


class Values(Part):
    """The values on `state` that training has changed, and those in `state_dict_user_keys`.

    A value that is only set at the start, such as a time or a folder's name, stays as the new job has it.
    """

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._set_up: dict[str, int] | None = None  # the checksum of each value when training began
        self._unfit_at_set_up: set[str] = set()
        self._changed: set[str] = set()
        self._withheld: set[str] = set()
        self._once = Once()

    @property
    def is_optional(self) -> bool:
        return True

    def note_set_up(self) -> None:
        self._set_up = {name: checksum(value) for name, value in self._savable().items()}
        self._unfit_at_set_up = set(self._all()) - set(self._set_up)

    def numbers(self) -> dict[str, Any]:
        return {name: value for name, value in self._all().items() if type(value) in (int, float, bool)}

    def rewind(self, numbers: dict[str, Any]) -> None:
        """Put back the values that `numbers` returned before a handler that is about to run again."""
        vars(self.thing.state).update({name: value for name, value in numbers.items() if name in self._changed})

    def look_for_records(self) -> None:
        """Mark the values that hold a record's content, so that they are never saved. The engine must have a batch."""
        state, asked_for = self.thing.state, self.thing.state_dict_user_keys
        values = {name: each for name, each in self._all().items() if name not in (*asked_for, *self._withheld)}
        values = {name: each for name, each in values.items() if not isinstance(each, int | float | None)}
        if not values or self._set_up is None:
            return
        content = RecordContent(state.batch, state.output)
        stores = [each for each in all_handlers(self.thing) if isinstance(each, EpochOutputStore)]
        for name, value in values.items():
            if any(name == getattr(each, "name", None) for each in stores) and not holds_numbers_only(value):
                self._withheld.add(name)
            elif content.is_in(value) and self._set_up.get(name) != checksum(self._plain(value)):
                self._withheld.add(name)
                warn(
                    f"A checkpoint holds no record's content, so it will lack state.{name}, which holds a part of a "
                    f"batch. To have it saved, add {name!r} to the engine's state_dict_user_keys."
                )

    def save(self) -> Any:
        values = self._savable()
        if self._set_up is not None:
            self._changed |= {name for name, value in values.items() if checksum(value) != self._set_up.get(name)}
            self._warn_of_unfit(set(self._all()) - set(values) - self._withheld - self._unfit_at_set_up)
        wanted = (self._changed | set(self.thing.state_dict_user_keys)) - self._withheld
        return {name: value for name, value in values.items() if name in wanted}

    def load(self, saved: Any, devices: Devices) -> None:
        state = vars(self.thing.state)
        for name, value in saved.items():
            state[name] = filled(state.get(name), from_plain(value, state.get(name), devices))
        self._changed |= set(saved)

    def _warn_of_unfit(self, names: set[str]) -> None:
        """Training has put these values on `state`, and a resumed job would lack them."""
        for name in sorted(names):
            if not _holds_parts_or_code(getattr(self.thing.state, name)):
                self._once.warn(
                    f"A checkpoint should hold all that training changes, but it will lack state.{name}, which holds "
                    "an object that torch.load would refuse. If a resumed job needs it, let it hold tensors, arrays, "
                    "numbers and strings, in lists and dicts."
                )

    def _all(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self.thing.state).items() if name not in _NOT_THE_USERS}

    def _savable(self) -> dict[str, Any]:
        values = {name: self._plain(value) for name, value in self._all().items() if name not in self._withheld}
        return {name: value for name, value in values.items() if value is not _UNFIT}

    def _plain(self, value: Any) -> Any:
        """The value in a savable form, or `_UNFIT`, as for a writer, or for a module, which is saved as its
        own part.
        """
        if _holds_parts_or_code(value):
            return _UNFIT
        try:
            return to_plain(value, _refuse)
        except (Unloadable, RecursionError):
            return _UNFIT


_UNFIT = ("unfit",)


def _holds_parts_or_code(value: Any) -> bool:
    return any(is_part_of_its_own(each) or callable(each) for each in leaves_of(value))


def _refuse(value: Any) -> Any:
    raise Unloadable(type(value).__name__)
