"""Hooks that watch a network and change nothing."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from epochwise.step.running import uncompiled


class Hook:
    """Calls a method with what a module's hook gets. It keeps no object alive, and does nothing in a module's copy."""

    def __init__(self, method: Callable[..., None] | None = None) -> None:
        self._method = None if method is None else weakref.WeakMethod(method)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Hook, ()

    @uncompiled
    def __call__(self, module: torch.nn.Module, arguments: tuple[Any, ...], *output: Any) -> None:
        if self._method is not None and (method := self._method()) is not None:
            method(module, arguments, *output)
