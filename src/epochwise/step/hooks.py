"""Hooks that watch a network and change nothing."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from epochwise.step.running import uncompiled


class Hook:
    """A module's hook that calls a method. It keeps no object alive, and does nothing in a copy of the module."""

    def __init__(self, method: Callable[..., None] | None = None) -> None:
        self._method = None if method is None else weakref.WeakMethod(method)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Hook, ()

    @uncompiled
    def __call__(self, module: torch.nn.Module, arguments: tuple[Any, ...], *output: Any) -> None:
        if self._method is not None and (method := self._method()) is not None:
            method(module, arguments, *output)
