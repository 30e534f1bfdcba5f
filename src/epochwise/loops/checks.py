"""Checks that a loop trains on each batch inside that batch's step, where the step's effects depend on it.

With `for batch in loader`, a step lasts until the next batch is asked for. Code that fetches ahead or replays batches
breaks that rule. Hooks observe which batch a DDP network gets, and in which step each backward pass runs.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.parallel import DistributedDataParallel

from epochwise.order.steps import Weights
from epochwise.step.running import Hook, Running, Setting, open_steps
from epochwise.step.weights import modules_of
from epochwise.utils.events import emit
from epochwise.utils.messages import EpochwiseError
from epochwise.utils.tensors import hookable, plain
from epochwise.utils.walk import leaves_of

USE_STEPS = "Fetch ahead with loader.steps(): `for step in prefetch(loader.steps()): with step: train(step.batch)`."
_BATCHES_BEFORE_A_SWEEP = 4


@dataclass(frozen=True)
class BackwardOutsideStep:
    """A loader's networks have had a backward pass, on a batch that is not known, while none of its steps was open."""

    setting: Setting


class _EndedBatches:
    """The weights of the step of each batch that the script still holds.

    A batch is known by its memory, also after it is sliced or viewed.
    """

    def __init__(self) -> None:
        self.weights: dict[StorageWeakRef, Weights] = {}
        self._sweep_at = _BATCHES_BEFORE_A_SWEEP

    def add(self, batch: object, weights: Weights) -> None:
        self.weights.update(dict.fromkeys(_storages(batch), weights))
        if len(self.weights) > self._sweep_at:
            self.weights = {storage: each for storage, each in self.weights.items() if not storage.expired()}
            self._sweep_at = 2 * len(self.weights) + _BATCHES_BEFORE_A_SWEEP


_ended = _EndedBatches()


class StepChecks:
    """The checks of one prepared loader. They go on after an epoch, because that is when a late backward pass comes."""

    def __init__(self) -> None:
        self.trains_late = False  # whether some epoch's first step trained nothing, and its second did
        self._setting: Setting | None = None
        self._running: Running | None = None
        self._steps = 0  # This and the next two are of the latest epoch.
        self._had_effects = False
        self._began_untouched = False
        self._hooks = contextlib.ExitStack()
        weakref.finalize(self, self._hooks.close).atexit = False

    def begin_epoch(self, setting: Setting) -> None:
        self._hooks.close()
        self._setting = setting
        self._steps = 0
        self._had_effects = self._began_untouched = False
        if setting.uneven == "free":
            return
        hook = functools.partial(_call_weakly, weakref.WeakMethod(self._on_gradient))
        for parameter in {id(each): each for net in setting.networks for each in net.parameters()}.values():
            with hookable(parameter) as can_be_hooked:
                if can_be_hooked:
                    self._hooks.enter_context(parameter.register_post_accumulate_grad_hook(hook))
        # Only the wrappers are hooked, because a hook on another module can break up a compiled graph.
        for wrapper in modules_of(setting.networks, DistributedDataParallel) if setting.weighs else ():
            self._hooks.enter_context(wrapper.register_forward_hook(Hook(self._on_forward)))

    @contextlib.contextmanager
    def step(self, running: Running) -> Iterator[None]:
        self._running = running
        self._had_effects |= running.has_effects
        self._steps += 1
        try:
            yield
        finally:
            if running.setting.weighs:
                _ended.add(running.step.data, running.weights)
            self._running = None
            self._began_untouched |= self._steps == 1 and not running.is_touched
            self.trains_late |= self._steps == 2 and self._began_untouched and running.is_trained
            if not (self._began_untouched or running.setting.invariant or running.setting.weighs):
                self._hooks.close()  # Nothing is left to check, and each hook costs time.

    def end_epoch(self) -> None:
        if not self._had_effects:
            self._hooks.close()

    def _on_forward(self, network: torch.nn.Module, arguments: tuple[object, ...], output: object) -> None:
        """Hook the graph of a forward pass, so that its weights are checked if and when the backward pass runs."""
        running, setting = self._running, self._setting
        if running is not None:
            running.had_forward = True
        nodes = [each.grad_fn for each in leaves_of(output) if isinstance(each, torch.Tensor) and each.grad_fn]
        if setting is None or not nodes or (running is None and not network.training):
            return
        if running is not None and running.has_effects and threading.get_ident() != running.thread:
            raise _out_of_step(setting.loader)
        built_in = _weighed_step()
        # The graph may outlive its step, and must not keep that step's batch alive.
        check = functools.partial(
            _check_backward,
            setting.loader,
            None if built_in is None else (weakref.ref(built_in), built_in.weights),
            _origins_of(arguments, setting),
        )
        for node in nodes:
            node.register_prehook(check)

    def _on_gradient(self) -> None:
        if self._running is not None:
            self._running.had_backward = True
            return
        setting = self._setting
        if setting is None or not self._had_effects or not any(each.training for each in setting.networks):
            return
        self._had_effects = False
        if any(each.setting.uneven != "free" for each in open_steps()):  # Another loader has taken over.
            return
        if self._began_untouched:
            raise EpochwiseError(
                f"With {'invariant=True' if setting.invariant else 'uneven ranks'}, a batch must be trained inside its "
                f"step, but a backward pass has run outside any step of {setting.loader}, after a step in which "
                f"nothing was trained. If you take one batch at a time, keep the iterator: `batches = iter(loader)`, "
                f"then `next(batches)`. {USE_STEPS}"
            )
        emit(BackwardOutsideStep(setting))


def _out_of_step(loader: str) -> EpochwiseError:
    return EpochwiseError(
        f"With uneven ranks, a batch must be trained inside its step, but one is trained while {loader} has moved on. "
        f"{USE_STEPS} In place of itertools.cycle, loop over the loader again. Or pass drop_last=True, so that every "
        "step is full."
    )


def _check_backward(
    loader: str,
    forward: tuple[Callable[[], Running | None], Weights] | None,
    origins: list[Weights],
    _: object,
) -> None:
    in_force = _weighed_step()

    def fits(weights: Weights) -> bool:
        return set(weights) == {1} if in_force is None else weights == in_force.weights

    if forward is not None and forward[0]() not in open_steps() and not fits(forward[1]):
        raise EpochwiseError(
            "With uneven ranks, a batch's backward pass must run in the step of its forward pass, but a step of "
            f"{loader} ended between the two. Call backward() before you leave the step or take the next batch: "
            "gradients add up. Or pass drop_last=True, so that every step is full."
        )
    if not all(map(fits, origins)):
        raise _out_of_step(loader)


def _weighed_step() -> Running | None:
    return next((each for each in reversed(open_steps()) if each.setting.weighs), None)


def _call_weakly(method: Callable[[], Callable[[], None] | None], _: torch.Tensor) -> None:
    if (alive := method()) is not None:
        alive()


def _origins_of(arguments: object, setting: Setting) -> list[Weights]:
    """The weights of the ended steps that the arguments come from. It warns if they come from an evaluation."""
    given = _storages(arguments)
    if _ended.weights.keys().isdisjoint(given) and all(each.setting.uneven != "free" for each in open_steps()):
        return []  # This is the usual case, which needs no look at the open steps' batches.
    for running in open_steps():
        own = given & _storages(running.step.data)
        given -= own
        if own and running.setting.uneven == "free" and any(each.training for each in setting.networks):
            setting.once.warn(
                f"A batch of {running.setting.loader} is trained on, but with uneven='free' its samples are not "
                "weighed, so the result depends on the number of ranks. Prepare a loader that trains with network=."
            )
    return [_ended.weights[each] for each in given if each in _ended.weights]


def _storages(value: object) -> set[StorageWeakRef]:
    tensors = (each for each in leaves_of(value) if isinstance(each, torch.Tensor) and each.layout == torch.strided)
    return {StorageWeakRef(plain(each).untyped_storage()) for each in tensors}
