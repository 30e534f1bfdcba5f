"""The variables of the code that has called `loader.resume`, in which to look for state that would not be saved."""

import sys
import weakref
from collections.abc import Callable, Collection
from types import FrameType
from typing import Any

import torch

_VALUES = (torch.Tensor, dict, list, tuple)


class Variables:
    """A callable that returns the current variables of one frame.

    A loop binds `batch` and `loss` to new values all the time. So a tensor or a container counts only while its name is
    still bound to the original object. The frame is not kept, as that would keep the loader alive.
    """

    def __init__(self, frame: FrameType, left_out: Collection[str]) -> None:
        self._frame_id = id(frame)
        self._code = frame.f_code
        self._left_out = left_out
        self._first = {name: _reference(each) for name, each in self._of(frame).items() if isinstance(each, _VALUES)}

    def __call__(self) -> dict[str, Any]:
        frame: FrameType | None = sys._getframe()
        while frame is not None and (id(frame) != self._frame_id or frame.f_code is not self._code):
            frame = frame.f_back
        if frame is None:  # That function has returned, or it runs in another thread.
            return {}
        now = self._of(frame)
        self._first = {name: first for name, first in self._first.items() if first() is now.get(name)}
        return {name: each for name, each in now.items() if name in self._first or not isinstance(each, _VALUES)}

    def _of(self, frame: FrameType) -> dict[str, Any]:
        used = {name: frame.f_globals[name] for name in self._code.co_names if name in frame.f_globals}
        found = used | dict(frame.f_locals)
        return {name: each for name, each in found.items() if not name.startswith("_") and name not in self._left_out}


def _reference(value: Any) -> Callable[[], Any]:
    return weakref.ref(value) if isinstance(value, torch.Tensor) else lambda: value
