"""The kinds of thing that hold training state, and how each gives and takes it."""

import contextlib
import functools
import shutil
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Engine
from ignite.handlers import Checkpoint
from torch.nn.parallel import DataParallel, DistributedDataParallel

from epochwise.resume.plain import from_plain, to_plain


class Part:
    """Anything with `state_dict` and `load_state_dict`."""

    def __init__(self, thing: Any) -> None:
        self.thing = thing

    @property
    def is_optional(self) -> bool:
        """Whether it can hold no training state, so that a checkpoint may lack it."""
        return not self.save()

    def save(self) -> Any:
        return to_plain(self.thing.state_dict())

    def load(self, saved: Any) -> None:
        if saved:  # a scaler that was disabled has none
            self.thing.load_state_dict(from_plain(saved, self.thing.state_dict()))

    def tensors(self) -> list[torch.Tensor]:
        """The parameters that it saves."""
        return list(self.thing.parameters()) if callable(getattr(self.thing, "parameters", None)) else []

    def like(self, path: tuple[Any, ...]) -> Any:
        """A tensor that is spread over the ranks as the one at `path` of the state should be."""


class Network(Part):
    """Its keys are the same with and without DDP or `torch.compile` around it, or around a part of it."""

    @property
    def is_optional(self) -> bool:
        return not self.tensors()

    def save(self) -> Any:
        return to_plain({self._bare(key): value for key, value in self.thing.state_dict().items()})

    def load(self, saved: Any) -> None:
        own, saved = self.thing.state_dict(), from_plain(saved)
        keys = {self._bare(key): key for key in own}
        state: Any = OrderedDict((keys.get(key, key), value) for key, value in saved.items())
        state._metadata = getattr(own, "_metadata", None)
        self.thing.load_state_dict(state)

    def like(self, path: tuple[Any, ...]) -> Any:
        return self._parameters.get(path[0])

    @functools.cached_property
    def _parameters(self) -> dict[str, Any]:
        return {self._bare(key): value for key, value in self.thing.state_dict().items()}

    @functools.cached_property
    def _wrappers(self) -> list[tuple[str, str]]:
        """Pairs of prefixes, with and without a wrapper's own name, the innermost first."""
        found = []
        for name, module in self.thing.named_modules(remove_duplicate=False):
            inner = "module" if isinstance(module, DistributedDataParallel | DataParallel) else "_orig_mod"
            if inner in dict(module.named_children()):
                found.append((f"{name}.{inner}.".lstrip("."), f"{name}.".lstrip(".")))
        return found[::-1]

    def _bare(self, key: str) -> str:
        for wrapped, bare in self._wrappers:
            key = bare + key.removeprefix(wrapped) if key.startswith(wrapped) else key
        return key


class Optimizer(Part):
    """With the gradients that it has yet to apply."""

    def __init__(self, thing: Any) -> None:
        super().__init__(thing)
        self.gradients: dict[int, torch.Tensor] = {}

    @property
    def is_optional(self) -> bool:
        return False

    @property
    def trained(self) -> list[torch.Tensor]:
        return [each for group in self.thing.param_groups for each in group["params"]]

    def save(self) -> Any:
        if hasattr(self.thing, "consolidate_state_dict"):  # ZeRO gives its state only to the rank that asked
            self.thing.consolidate_state_dict(0)
            if self.thing.rank != 0:
                return {}
        return to_plain({**self.thing.state_dict(), "gradients": self.gradients})

    def load(self, saved: Any) -> None:
        state = from_plain(saved, {"param_groups": self.thing.param_groups})
        gradients = state.pop("gradients", {})
        self.thing.load_state_dict(state)
        self.thing._opt_called = True  # else a scheduler that is next to step warns that it came first
        for index, parameter in enumerate(self.trained):
            parameter.grad = gradients[index].to(parameter.device, copy=True) if index in gradients else None

    def like(self, path: tuple[Any, ...]) -> Any:
        return self.trained[path[1]] if path[0] in ("state", "gradients") else None


class Tensor(Part):
    def save(self) -> Any:
        return {"value": self.thing.detach()}

    def load(self, saved: Any) -> None:
        self.thing.detach().copy_(saved["value"])

    def tensors(self) -> list[torch.Tensor]:
        return [self.thing]


class Scores(Part):
    """An engine's best score and latest metrics."""

    @property
    def is_optional(self) -> bool:
        return getattr(self.thing.state, "key_metric_name", None) is None

    def save(self) -> Any:
        state = vars(self.thing.state)
        return to_plain({name: state[name] for name in _SCORES if name in state}, lossy=True)

    def load(self, saved: Any) -> None:
        vars(self.thing.state).update(from_plain(saved))


class Saver(Part):
    """The list of files of an Ignite `Checkpoint`. Without it, the next validation would overwrite the best model."""

    @property
    def is_optional(self) -> bool:
        return self.thing.score_function is None or self.thing.score_name in ("final_iteration", "iteration", "epoch")

    def save(self) -> Any:
        return super().save() | {"folder": self._folder and str(self._folder)}

    def load(self, saved: Any) -> None:
        saved = dict(saved)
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
    kinds = {torch.nn.Module: Network, torch.optim.Optimizer: Optimizer, Engine: Scores, Checkpoint: Saver}
    for kind, part in kinds.items():
        if isinstance(thing, kind):
            return part(thing)
    stateful = all(callable(getattr(type(thing), name, None)) for name in ("state_dict", "load_state_dict"))
    return Part(thing) if stateful else None
