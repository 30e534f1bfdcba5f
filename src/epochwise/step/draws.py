"""Random numbers that belong to a sample, and not to its place in some rank's batch.

The layer's own code runs once for each sample, with the generator seeded from that sample's id and the number of the
call. That number is kept in the seed field of torch's generator, which activation checkpointing saves and restores. So
a call that is recomputed gets the same number, and the same draws, as the first time.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence

import torch
from monai.networks.layers import DropPath
from torch.nn.modules.dropout import _DropoutNd

from epochwise.order.seeds import derive
from epochwise.step.running import Forward, Running, current, steps_in_force, uncompiled
from epochwise.utils.code import loaded
from epochwise.utils.generators import globals_kept, seed_globals
from epochwise.utils.tensors import plain, with_meta
from epochwise.utils.walk import overridden

_MOST_CALLS = 2**24


@uncompiled
def per_sample(draw: Callable[..., torch.Tensor], *tensors: torch.Tensor) -> torch.Tensor:
    """Return `draw(*tensors)`, with random numbers that do not depend on how the batch is split between ranks.

    Under `invariant=True`, `draw` gets one sample at a time, as a batch of one, with the global generators seeded
    for that sample. The results are concatenated. Elsewhere it is called once.

    Args:
        draw: A function that draws random numbers, such as `torch.randn_like`.
        *tensors: One or more tensors, each with this rank's samples along its first axis.

    Example:
        for batch in epochwise.prepare(loader, network=network, invariant=True):
            noisy = batch["image"] + epochwise.per_sample(torch.randn_like, batch["image"])
            loss(network(noisy), batch["label"]).backward()
    """
    if not tensors or not all(torch.is_tensor(each) and each.ndim for each in tensors):
        raise TypeError("per_sample takes a function and at least one tensor with the samples on its first axis.")
    running = current()
    if running is None or not running.setting.invariant:
        return draw(*tensors)
    return _by_sample(running, draw, tensors, 0, everything=True)


def is_dropout(module: torch.nn.Module) -> bool:
    # A job that uses timm's or torchvision's layer has imported it.
    others = (loaded("timm.layers", "DropPath"), loaded("torchvision.ops", "StochasticDepth"))
    return isinstance(module, (_DropoutNd, DropPath, *others))


def sequence_first(networks: Sequence[torch.nn.Module]) -> set[int]:
    """The ids of the layers that have the samples on their second axis."""
    kinds = (torch.nn.TransformerEncoderLayer, torch.nn.TransformerDecoderLayer)
    parents = (each for net in networks for each in net.modules() if isinstance(each, kinds))
    return {id(x) for each in parents if getattr(each.self_attn, "batch_first", None) is False for x in each.children()}


def dropping(
    second_axis: set[int],
    running: Running,
    module: torch.nn.Module,
    forward: Forward,
    *args: torch.Tensor,
    **kwargs: torch.Tensor,
) -> torch.Tensor:
    if not module.training or not getattr(module, "p", getattr(module, "drop_prob", 1)):
        return forward(*args, **kwargs)
    if not args:
        args = (kwargs.pop(next(iter(inspect.signature(forward).parameters))),)
    values, *rest = args
    axis = int(id(module) in second_axis)
    with overridden(module, {"inplace": False}):
        return with_meta(_by_sample(running, lambda each: forward(each, *rest, **kwargs), [values], axis), values)


@contextlib.contextmanager
def counting_calls(running: Running) -> Iterator[None]:
    """Wrap a step, to number its draws in the seed field of torch's generator, and to restore that field afterwards."""
    seed = running.first_call = torch.initial_seed()
    with contextlib.ExitStack() as hooks:
        for network in running.setting.networks:
            if not isinstance(network, torch.jit.ScriptModule):  # TorchScript takes no hooks.
                hooks.enter_context(network.register_forward_pre_hook(_note_input))
        try:
            yield
        finally:
            # Any other difference means that the step has set a seed of its own, which must stay.
            if 0 < (torch.initial_seed() - seed) % 2**64 < _MOST_CALLS:
                _set_seed_field(torch.get_rng_state(), seed)


@uncompiled
def _note_input(network: torch.nn.Module, args: tuple[object, ...]) -> None:
    if args and isinstance(args[0], torch.Tensor) and args[0].ndim:
        for running in steps_in_force():
            running.foreign_input = len(args[0]) != running.step.count


def _owner(running: Running, size: int) -> Running:
    """The open step that a draw belongs to: the one whose batch the network has got, or else one of this size."""
    steps = [each for each in steps_in_force() if each.setting.invariant and each.step.count]
    fitting = [each for each in steps if not each.foreign_input]
    if len(fitting) != 1:
        fitting = [each for each in steps if each.step.count == size]
    return fitting[-1] if fitting and len(steps) > 1 else running


def _set_seed_field(state: torch.Tensor, value: int) -> None:
    state.numpy()[:8].view("uint64")[0] = value % 2**64
    torch.set_rng_state(state)


def _by_sample(
    running: Running, draw: Forward, tensors: Sequence[torch.Tensor], axis: int, *, everything: bool = False
) -> torch.Tensor:
    state, field = torch.get_rng_state(), torch.initial_seed()
    running = _owner(running, tensors[0].shape[axis])
    call = (field - running.first_call) % 2**64
    ids = running.ids
    size = tensors[0].shape[axis]
    # A filler, or a tensor that cannot be split by sample, is drawn for in one piece.
    if not ids or size % len(ids) or not size:
        ids = [derive(running.step.seed, *ids)]
    device = tensors[0].device
    generator = torch.cuda.default_generators[device.index or 0] if device.type == "cuda" else torch.default_generator
    before, results = generator.get_state(), []
    try:
        with globals_kept() if everything else contextlib.nullcontext():
            for sample, *pieces in zip(ids, *(plain(each).tensor_split(len(ids), axis) for each in tensors)):
                seed = derive(sample, call)
                generator.manual_seed(seed)
                if everything:
                    seed_globals(seed)
                results.append(draw(*(piece.contiguous() for piece in pieces)))
    finally:
        generator.set_state(before)
        _set_seed_field(state, field + 1)
    return results[0] if len(results) == 1 else torch.cat(results, axis)
