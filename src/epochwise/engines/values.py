"""The values that handlers keep on an engine's `state`."""

import pickle
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from numbers import Number

import numpy as np
import torch
from ignite.engine import Engine
from ignite.handlers import EpochOutputStore

from epochwise.engines.internals import all_handlers
from epochwise.formats.plain import KEPT, Devices, Unloadable, from_plain, has_state, is_late_number, to_plain
from epochwise.saving.parts import Part, checksum, filled
from epochwise.utils.messages import EpochwiseError
from epochwise.utils.walk import map_leaves

_IGNITES = ("iteration", "epoch", "epoch_length", "max_epochs", "max_iters", "output", "batch", "metrics", "dataloader")
_MONAIS = ("rank", "device", "key_metric_name", "best_metric", "best_metric_epoch", "metric_details")
_OURS = ("filler", "data_report", "step_loss", "step_records", "runtime_cache")
_NOT_THE_USERS = frozenset((*_IGNITES, "seed", "times", *_MONAIS, *_OURS))


class Values(Part[Engine]):
    """The values on `state` that training has changed, and those in `state_dict_user_keys`.

    A value that is only set at the start, such as a time or a folder's name, stays as the new job has it. A new text or
    array may come from a record, so it is an error unless the user has said whether to save it.

    Args:
        engine: The owner of the state.
        prefix: How the names of this engine's parts begin.
        left_out: The names in `parts=` whose value is None.
        saved_apart: The ids of the objects that are parts of their own.
    """

    is_optional = True

    def __init__(self, engine: Engine, prefix: str, left_out: Collection[str], saved_apart: Collection[int]) -> None:
        super().__init__(engine)
        self._prefix = f"{prefix}state."
        self._left_out = left_out
        self._saved_apart = saved_apart
        self._set_up: dict[str, int | None] | None = None  # the mark of each value when training began
        self._texts: set[str] = set()  # those that were there before any record was
        self._changed: set[str] = set()

    def note_set_up(self) -> None:
        values = self._all()
        self._set_up = {name: _mark(value) for name, value in values.items()}
        self._texts = {each for each in _contents(list(values.values())) if isinstance(each, str)}

    def numbers(self) -> dict[str, float]:
        return {name: value for name, value in self._all().items() if isinstance(value, int | float)}

    def rewind(self, numbers: Mapping[str, float]) -> None:
        """Put back the values that `numbers` returned before a handler that is about to run again."""
        vars(self.thing.state).update({name: value for name, value in numbers.items() if name in self._changed})

    def save(self) -> object:
        values, saved = self._all(), {}
        for name, value in values.items():
            if self._set_up is not None and name not in self._changed and self._has_changed(name, value, self._set_up):
                self._changed.add(name)
            if name in self._changed or name in self.thing.state_dict_user_keys:
                saved[name] = self._plain(name, value)
        return saved

    def load(self, saved: object, devices: Devices) -> None:
        state = vars(self.thing.state)
        for name, value in from_plain(saved, state, devices).items():
            if self._prefix + name not in self._left_out:
                state[name] = filled(state.get(name), value)
                self._changed.add(name)

    def _all(self) -> dict[str, object]:
        """An `EpochOutputStore` shows its outputs on the state. Unless they are numbers, they are left to it."""
        stores = {
            getattr(each, "name", None) for each in all_handlers(self.thing) if isinstance(each, EpochOutputStore)
        }
        asked_for = self.thing.state_dict_user_keys
        return {
            name: map_leaves(value, self._kept_if_apart)
            for name, value in vars(self.thing.state).items()
            if name not in _NOT_THE_USERS and self._prefix + name not in self._left_out
            if name not in stores or name in asked_for or holds_numbers_only(value)
        }

    def _kept_if_apart(self, leaf: object) -> object:
        is_parameter = isinstance(leaf, torch.Tensor) and leaf.requires_grad and leaf.is_leaf
        return KEPT if callable(leaf) or is_parameter or (has_state(leaf) and id(leaf) in self._saved_apart) else leaf

    def _has_changed(self, name: str, value: object, set_up: Mapping[str, int | None]) -> bool:
        mark = _mark(value)
        return value is not KEPT and (mark is None or mark != set_up.get(name))

    def _plain(self, name: str, value: object) -> object:
        leave_out = f"pass parts={{{self._prefix + name!r}: None}} to ResumeHandler"
        try:
            plain = to_plain(value)
        except (Unloadable, RecursionError) as error:
            raise EpochwiseError(
                f"A checkpoint must hold all that training changes, but {self._prefix}{name} cannot be saved: {error}. "
                f"Let it hold tensors, arrays, numbers and strings, in lists and dicts. To leave it out, {leave_out}."
            ) from None
        # Ignite's schedulers keep their rates in `param_history`, under the names of those.
        is_asked_for = self._set_up is None or name in (*self.thing.state_dict_user_keys, "param_history")
        if not is_asked_for and not holds_numbers_only(value, self._texts):
            raise EpochwiseError(
                f"A checkpoint holds no name or image of a record unless you ask, but training has put a text or an "
                f"array in {self._prefix}{name}, which may be one. To have it saved, add {name!r} to the engine's "
                f"state_dict_user_keys. To leave it out, {leave_out}."
            )
        return plain


def holds_numbers_only(value: object, texts: Collection[str] | None = None) -> bool:
    """Whether it holds single numbers only, in lists and dicts. With `texts`, its keys and texts must be among them."""
    return all(
        (each is None or isinstance(each, Number | np.bool_) or is_late_number(each))
        or (isinstance(each, torch.Tensor | np.ndarray) and each.ndim == 0)
        or (isinstance(each, str) and each in (texts or ()))
        for each in _contents(value, with_keys=texts is not None)
    )


def _contents(value: object, *, with_keys: bool = True) -> Iterator[object]:
    stack = [value]
    seen: dict[int, object] = {id(KEPT): KEPT}  # This holds each object, so that its id is not used again.
    while stack:
        if id(each := stack.pop()) in seen:
            continue
        if isinstance(each, Mapping):
            stack += [*each.values(), *(each if with_keys else ())]
        elif isinstance(each, list | tuple | set | frozenset | deque):
            stack += each
        elif has_state(each):
            stack.append(each.state_dict())
        else:
            yield each
            continue
        seen[id(each)] = each


def _mark(value: object) -> int | None:
    """A checksum, also of a value that no checkpoint can hold. None if not even pickle can show what is in it."""
    try:
        return checksum(to_plain(value, pickle.dumps))
    except Exception:
        return None
