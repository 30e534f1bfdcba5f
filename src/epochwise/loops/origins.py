"""Checks that a backward pass gets the weights of the batches that it was computed from.

A gradient gets the weight of the step that is open. That is wrong if its graph was built in an earlier step, or from
the batch of another step, and that step was split differently among the ranks. This module only warns and raises, and
never changes a result.
"""

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.parallel import DistributedDataParallel

from epochwise.order.steps import Shares
from epochwise.step.running import Running, open_steps
from epochwise.utils.instances import instances_of
from epochwise.utils.messages import EpochwiseError
from epochwise.utils.tensors import plain
from epochwise.utils.walk import leaves_of

_BATCHES_BEFORE_A_SWEEP = 256


@dataclass(frozen=True)
class _Origin:
    """What is kept of a step once it has ended."""

    loader: str
    shares: Shares | None  # None if the ranks were not in lockstep, and so did not know each other's counts.


class _EndedBatches:
    """The step of each batch that the script still holds."""

    def __init__(self) -> None:
        self.origins: dict[StorageWeakRef, _Origin] = {}
        self._sweep_at = _BATCHES_BEFORE_A_SWEEP

    def add(self, batch: Any, origin: _Origin) -> None:
        self.origins.update(dict.fromkeys(storages(batch), origin))
        if len(self.origins) > self._sweep_at:
            self.origins = {storage: each for storage, each in self.origins.items() if not storage.expired()}
            self._sweep_at = 2 * len(self.origins) + _BATCHES_BEFORE_A_SWEEP


_ended = _EndedBatches()


def storages(value: Any) -> set[StorageWeakRef]:
    """Weak references to the memory of a batch's tensors. They identify the batch even after it is sliced or viewed."""
    tensors = (each for each in leaves_of(value) if isinstance(each, torch.Tensor) and each.layout == torch.strided)
    return {StorageWeakRef(plain(each).untyped_storage()) for each in tensors}


def note_end(running: Running) -> None:
    if not running.setting.weighs:
        return
    _ended.add(running.step.data, _origin_of(running))
    if running.is_touched:
        return
    # This step ended untrained, as under `next(iter(other))`. Its batch, or a copy, is likely to be trained in the step
    # around it.
    for outer in open_steps():
        if outer is not running and outer.setting.weighs and outer.parameters & running.parameters:
            outer.untrained_inside[running.setting.loader] = running.step.shares


def follow_graph(arguments: tuple[Any, ...], output: Any) -> None:
    """Hook the graph of a forward pass, so that its weights are checked if and when the backward pass runs."""
    built_in = _weighed_for()
    graphs = (each.grad_fn for each in leaves_of(output) if isinstance(each, torch.Tensor))
    nodes = [each for each in graphs if each is not None]
    if built_in is None or not nodes:
        return
    origins = _origins_of(arguments) + [_Origin(*each) for each in built_in.untrained_inside.items()]
    # Refer to the step weakly, because the graph may outlive it and must not keep its batch alive.
    forward_step = weakref.ref(built_in)
    own = _origin_of(built_in)
    once = built_in.setting.once

    def check(_: object) -> None:
        weighed_for = _weighed_for()
        shares = _even(own) if weighed_for is None else weighed_for.step.shares
        if shares != own.shares and forward_step() not in open_steps():
            raise EpochwiseError(
                "With uneven ranks, a batch's backward pass must run in the step of its forward pass, but a step of "
                f"{own.loader} ended between the two. Call backward() before you leave the step or take the next "
                "batch: gradients add up. Or pass drop_last=True, so that every step is full."
            )
        for origin in origins:
            if origin.shares != shares:
                once.warn(_other_batch(origin, own))

    for node in nodes:
        node.register_prehook(check)


def check_optimizer(running: Running, optimizer: torch.optim.Optimizer, *_: object) -> None:
    """Warn if an uneven step trains a DDP network that is not in `network=`, as its gradients get no weight."""
    named = {id(x) for each in open_steps() for network in each.setting.networks for x in network.parameters()}
    stepped = {id(x) for group in optimizer.param_groups for x in group["params"] if x.grad is not None}
    others = stepped - named
    if not others or not running.setting.once.first(f"other parameters {id(optimizer)}"):
        return
    for wrapper in instances_of(DistributedDataParallel):
        if "module" in vars(wrapper).get("_modules", ()) and others & set(map(id, wrapper.parameters())):
            running.setting.once.warn(
                f"A {type(wrapper.module).__name__} is trained in an uneven step of {running.setting.loader}, but is "
                "not in its network=, so its gradient is not weighed. Pass all networks that are trained, as a list."
            )


def _weighed_for() -> Running | None:
    steps = [each for each in open_steps() if each.setting.weighs]
    return steps[-1] if steps else None


def _origin_of(running: Running) -> _Origin:
    return _Origin(running.setting.loader, running.step.shares if running.setting.in_lockstep else None)


def _origins_of(arguments: tuple[Any, ...]) -> list[_Origin]:
    """The steps that the arguments come from. Open training steps are left out, because their weights are combined."""
    given, origins = storages(arguments), []
    if _ended.origins.keys().isdisjoint(given) and all(each.setting.uneven != "free" for each in open_steps()):
        return []  # This is the usual case, which needs no look at the open steps' batches.
    for running in open_steps():
        own = given & storages(running.step.data)
        given -= own
        if own and running.setting.uneven == "free":
            origins.append(_origin_of(running))
    return origins + [_ended.origins[each] for each in given if each in _ended.origins]


def _even(like: _Origin) -> Shares:
    return (1,) * len(like.shares or ())


def _other_batch(origin: _Origin, step: _Origin) -> str:
    if origin.shares is None:
        return (
            f"A batch of {origin.loader} is trained on, but with uneven='free' its samples are not weighed, so the "
            "result depends on the number of ranks. Prepare a loader that trains with network=."
        )
    return (
        f"A batch of {origin.loader} seems to be trained after its own step, in a step of {step.loader} that is split "
        "otherwise among the ranks. Then it gets the wrong weight. That happens under itertools.cycle, under "
        "next(iter(loader)) and behind a prefetcher. Give the loaders drop_last=True, so that every step is full."
    )
