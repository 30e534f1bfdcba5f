"""Hints on what escapes `invariant=True`: draws from a global generator, and layers that epochwise cannot reach."""

from collections.abc import Iterator

import torch

from epochwise.feed.run import RunOpen
from epochwise.step.effects import StepRunning, layer_names
from epochwise.utils.events import on
from epochwise.utils.generators import GlobalState, device_states

_DRAWS = "draws that escape"


@on(RunOpen)
def _look_at_the_layers(event: RunOpen) -> None:
    setting = event.run.effects.setting
    names = layer_names(setting) if setting.invariant else {}
    if (fused := [name for layer, name in names.items() if _draws_inside(layer)]) and setting.once.first(_DRAWS):
        setting.once.warn(
            f"{fused[0]} draws inside one of torch's kernels, where invariant=True cannot give each sample "
            "its own numbers, so the result depends on the number of ranks. Set its dropout to 0."
        )


@on(StepRunning)
def _look_for_stray_draws(event: StepRunning) -> Iterator[None]:
    setting = event.running.setting
    if not setting.invariant or setting.once.has(_DRAWS):
        return
    host, devices = GlobalState.capture(), device_states()
    yield
    if (host.moved(but_for_the_seed=True) or device_states()[: len(devices)] != devices) and setting.once.first(_DRAWS):
        setting.once.warn(
            "A global random generator has moved in a step with invariant=True, so the result depends on the number of "
            "ranks. Use torch's dropout layers and MONAI's DropPath, pass every network as network=, and draw other "
            "numbers with epochwise.per_sample. `epochwise verify` names the layer."
        )


def _draws_inside(module: torch.nn.Module) -> bool:
    """Whether the layer draws random numbers in a kernel that cannot be given one sample at a time."""
    fused = isinstance(module, torch.nn.MultiheadAttention | torch.nn.RNNBase) and module.dropout > 0
    return fused or isinstance(module, torch.nn.RReLU)
