"""Hints on what escapes `invariant=True`: draws from a global generator, and layers that epochwise cannot reach."""

import contextlib
import weakref
from collections.abc import Iterator, Mapping

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from epochwise.feed.run import RunOpen
from epochwise.step.draws import LayerDrew
from epochwise.step.effects import StepRunning, layer_names
from epochwise.step.running import Hook, Setting, open_steps, steps_in_force
from epochwise.utils.events import on
from epochwise.utils.generators import GlobalState, device_states
from epochwise.watch.instances import instances_of


class _Observed:
    """What is known of one run with `invariant=True`."""

    def __init__(self, setting: Setting) -> None:
        names = layer_names(setting)
        fused = [name for layer, name in names.items() if _draws_inside(layer)]
        self.draws = None if fused else _StrayDraws(setting, names)
        self.norms = _StrayNorms(setting) if setting.in_lockstep else None
        # For each (layer, number of the call), the sizes that its input has had, each with the step's count of samples.
        self.sizes: dict[tuple[str, int], dict[int, int]] = {}
        if fused:
            setting.once.warn(
                f"{fused[0]} draws inside one of torch's kernels, where invariant=True cannot give each sample "
                "its own numbers, so the result depends on the number of ranks. Set its dropout to 0."
            )
        if setting.in_lockstep and (apart := [name for layer, name in names.items() if _keeps_own_statistics(layer)]):
            setting.once.warn(
                f"{apart[0]} keeps statistics that invariant=True cannot share, so the result depends on the number of "
                "ranks. Train without TorchScript, and without track_running_stats in InstanceNorm."
            )


_observed: weakref.WeakValueDictionary[int, _Observed] = weakref.WeakValueDictionary()  # by the id of its `Setting`


@on(RunOpen)
def _watch_run(event: RunOpen) -> Iterator[None]:
    setting = event.run.effects.setting
    if setting.invariant:
        observed = _observed[id(setting)] = _Observed(setting)
        yield
        if observed.draws is not None:
            observed.draws.close()


@on(StepRunning)
def _watch_step(event: StepRunning) -> Iterator[None]:
    setting = event.running.setting
    if (observed := _observed.get(id(setting))) is not None:
        with contextlib.ExitStack() as watching:
            if observed.draws is not None:
                watching.enter_context(observed.draws.watching())
            if observed.norms is not None:
                watching.enter_context(observed.norms.watching(setting.channel.step))
            yield


@on(LayerDrew)
def _check_folding(event: LayerDrew) -> None:
    """Warn unless the axis holds the samples one after the other, each perhaps as several windows."""
    running, size, count = event.running, event.size, event.running.step.count
    if not count or (observed := _observed.get(id(running.setting))) is None:
        return
    seen = observed.sizes.setdefault((event.layer, event.call), {})
    ignores_count = seen.setdefault(size, count) != count and size != count and len(seen) == 1
    is_foreign = running.foreign_input and event.layer != "per_sample"
    if (size % count or ignores_count or is_foreign) and running.setting.once.first("folding"):
        running.setting.once.warn(
            f"{event.layer} gets a tensor whose first axis does not seem to hold the step's samples one after the "
            "other, so its draws may depend on the number of ranks."
        )


def _draws_inside(module: torch.nn.Module) -> bool:
    """Whether the layer draws random numbers in a kernel that cannot be given one sample at a time."""
    fused = isinstance(module, torch.nn.MultiheadAttention | torch.nn.RNNBase) and module.dropout > 0
    return fused or isinstance(module, torch.nn.RReLU)


def _keeps_own_statistics(module: torch.nn.Module) -> bool:
    """Whether the layer takes statistics over the batch that ranks cannot share, as inside TorchScript."""
    kind = getattr(module, "original_name", type(module).__name__)
    if isinstance(module, torch.jit.ScriptModule) and kind.startswith("BatchNorm"):
        return all(each.requires_grad for each in module.parameters())  # A frozen layer is taken to keep no statistics.
    return kind.startswith("InstanceNorm") and getattr(module, "running_mean", None) is not None


class _Snapshot:
    """The state of all global generators at one moment."""

    def __init__(self) -> None:
        self._host = GlobalState.capture()
        self._devices = device_states()

    def have_moved(self) -> bool:
        return self._host.moved(but_for_the_seed=True) or device_states()[: len(self._devices)] != self._devices


class _StrayDraws:
    """Warns of draws from a global generator. After a step with one, the next step is traced to find the module."""

    def __init__(self, setting: Setting, names: Mapping[torch.nn.Module, str]) -> None:
        self._once = setting.once
        self._names = names
        self._has_moved = False
        self._calls: list[_Snapshot] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        if self._once.has("stray draws"):
            yield
            return
        is_following, before = self._has_moved, _Snapshot()
        with contextlib.ExitStack() as hooks:
            if is_following:
                for module in self._names:
                    if not isinstance(module, torch.jit.ScriptModule):  # TorchScript takes no hooks.
                        hooks.enter_context(module.register_forward_pre_hook(Hook(self._enter)))
                        hooks.enter_context(module.register_forward_hook(Hook(self._exit)))
            yield
        if before.have_moved():
            self._has_moved = True
            if is_following:
                self._warn(", outside the networks")

    def close(self) -> None:
        if self._has_moved:
            self._warn("")

    def _enter(self, module: torch.nn.Module, _: object) -> None:
        self._calls.append(_Snapshot())

    def _exit(self, module: torch.nn.Module, *_: object) -> None:
        if self._calls and self._calls.pop().have_moved() and module in self._names:
            self._warn(f", in the forward pass of {self._names[module]}")

    def _warn(self, place: str) -> None:
        if self._once.first("stray draws"):
            self._once.warn(
                f"A global random generator has moved in a step with invariant=True{place}, so the result depends on "
                "the number of ranks. Use torch's dropout layers and MONAI's DropPath, pass every network as network=, "
                "and draw other numbers with epochwise.per_sample."
            )


class _StrayNorms:
    """Looks for BatchNorm layers in training mode that belong to none of the networks, such as a teacher's."""

    def __init__(self, setting: Setting) -> None:
        self._setting = setting

    @contextlib.contextmanager
    def watching(self, step: int) -> Iterator[None]:
        # Going through all objects takes a few hundredths of a second, so it is done in steps 1, 2, 4, 8 and so on.
        is_due = self._setting.once.first(f"stray norms {step.bit_length()}")
        with contextlib.ExitStack() as hooks:
            if is_due and not self._setting.once.has("stray norms"):
                own = {id(each) for network in self._setting.networks for each in network.modules()}
                for norm in instances_of(_BatchNorm):
                    if id(norm) not in own and "_forward_pre_hooks" in vars(norm):
                        hooks.enter_context(norm.register_forward_pre_hook(Hook(self._check)))
            yield

    def _check(self, norm: torch.nn.Module, _: object) -> None:
        is_ours = any(each.setting is self._setting for each in steps_in_force())
        is_covered = any(id(norm) in each.layers for each in open_steps())
        if norm.training and is_ours and not is_covered and self._setting.once.first("stray norms"):
            self._setting.once.warn(
                f"{_name_of(norm)} runs in training mode, but is in no network that invariant=True knows, so its "
                "statistics depend on the number of ranks. Add that module to network=, or call eval() on it."
            )


def _name_of(layer: torch.nn.Module) -> str:
    """A name for the layer, from its path in the outermost module that holds it."""
    modules = (each for each in instances_of(torch.nn.Module) if "_modules" in vars(each))
    paths = [(name, owner) for owner in modules for name, each in owner.named_modules() if each is layer]
    name, owner = max(paths, key=lambda pair: len(pair[0]), default=("", layer))
    return f"{type(layer).__name__} '{name}' of a {type(owner).__name__}" if name else f"A {type(layer).__name__}"
