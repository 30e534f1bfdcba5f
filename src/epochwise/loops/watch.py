"""Checks that a loop trains on each batch inside that batch's step, where the step's effects depend on it.

With `for batch in loader`, a step lasts until the next batch is asked for. Code that fetches ahead breaks that rule,
and shows it by two signs: nothing is trained in its first step, and its last backward pass runs when no step is open.
"""

import contextlib
import functools
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook

from epochwise.loops.origins import check_optimizer, follow_graph, note_end, storages
from epochwise.step.hooks import Hook
from epochwise.step.running import Running, Setting, open_steps
from epochwise.step.weights import modules_of
from epochwise.utils.messages import EpochwiseError
from epochwise.utils.tensors import hookable

_REMEMBERED_BATCHES = 16
_REMEDY = "Fetch ahead with loader.steps(): `for step in prefetch(loader.steps()): with step: train(step.batch)`."


class Watch:
    """Watches one prepared loader.

    It keeps watching after an epoch, because that is when a late backward pass comes.
    """

    def __init__(self) -> None:
        # A rank with a filler cannot detect this, and would be left waiting in DDP if the others raised. So the flag is
        # only set here, and all ranks raise together after the step.
        self.is_out_of_step = False
        self._setting: Setting | None = None
        self._running: Running | None = None
        self._is_first_step = True
        self._had_effects = False  # in this epoch
        self._began_untouched = False  # Nothing was trained in this epoch's first step.
        self._may_lag = False  # An earlier epoch began with an untrained step too, and then went on.
        self._earlier: deque[set[StorageWeakRef]] = deque(maxlen=_REMEMBERED_BATCHES)
        self._on_gradients = contextlib.ExitStack()
        self._on_inputs = contextlib.ExitStack()
        weakref.finalize(self, self._on_gradients.close).atexit = False
        weakref.finalize(self, self._on_inputs.close).atexit = False

    def begin_epoch(self, setting: Setting) -> None:
        self.close()
        self._setting = setting
        self._is_first_step = True
        self._had_effects = self._began_untouched = self.is_out_of_step = False
        if setting.uneven == "free":
            return
        hook = functools.partial(_call_weakly, weakref.WeakMethod(self._on_gradient))
        for parameter in {id(each): each for net in setting.networks for each in net.parameters()}.values():
            with hookable(parameter) as can_be_hooked:
                if can_be_hooked:
                    self._on_gradients.enter_context(parameter.register_post_accumulate_grad_hook(hook))
        # Hook only the modules that need it, because a hook can break up a compiled graph.
        hooked = setting.networks if setting.invariant else modules_of(setting.networks, DistributedDataParallel)
        if setting.invariant or setting.weighs:
            for network in hooked:
                if not isinstance(network, torch.jit.ScriptModule):
                    self._on_inputs.enter_context(network.register_forward_pre_hook(Hook(self._on_input)))
        if setting.weighs:
            for wrapper in modules_of(setting.networks, DistributedDataParallel):
                self._on_inputs.enter_context(wrapper.register_forward_hook(Hook(self._on_output)))

    @contextlib.contextmanager
    def step(self, running: Running) -> Iterator[None]:
        self._running = running
        self._had_effects |= running.has_effects
        hook = functools.partial(check_optimizer, running)
        try:
            with register_optimizer_step_pre_hook(hook) if running.is_weighed else contextlib.nullcontext():
                yield
        finally:
            note_end(running)
            self._running = None
            self._began_untouched |= self._is_first_step and not running.is_touched
            self._is_first_step = False
            if self._began_untouched or self._may_lag:
                self._earlier.append(storages(running.step.data))
            elif not (running.setting.invariant or running.setting.weighs):
                self._on_gradients.close()  # The first step has trained, so this loop does not fetch ahead.

    def end_epoch(self, *, was_left: bool) -> None:
        self._on_inputs.close()
        self._may_lag |= self._began_untouched and not was_left and len(self._earlier) > 1
        if not self._had_effects:
            self._on_gradients.close()

    def check_checkpoint(self) -> None:
        """Warn if `state_dict` is called in a loop that seems to fetch ahead.

        The signs are that an epoch began with an untrained step, and that the script still holds the previous batch.
        """
        running = self._running
        if running is None or not running.is_trained or not (self._began_untouched or self._may_lag):
            return
        if self._earlier and self._earlier[-1] and not any(each.expired() for each in self._earlier[-1]):
            running.setting.once.warn(
                f"The loop over {running.setting.loader} seems to fetch ahead of its training. Then this state "
                f"counts batches that have not been trained on, and a resume would leave them out. {_REMEDY}"
            )

    def close(self) -> None:
        self._on_gradients.close()
        self._on_inputs.close()

    def _on_input(self, network: torch.nn.Module, arguments: tuple[Any, ...]) -> None:
        running = self._running
        if running is None:
            return
        running.had_forward = True
        if not (running.has_effects and network.training and torch.is_grad_enabled()):
            return
        loader = running.setting.loader
        if not (self._began_untouched or self._may_lag):
            return
        steps = [each.step for each in open_steps()]
        given = storages(arguments) - storages([step.data for step in steps])
        if threading.get_ident() != running.thread or any(given & earlier for earlier in self._earlier):
            self.is_out_of_step = True
            return
        first = arguments[0] if arguments else None
        counts = [step.count for step in steps]
        is_other_size = isinstance(first, torch.Tensor) and first.ndim > 0 and len(first) not in [*counts, sum(counts)]
        if is_other_size and not running.step.filler and not running.step.is_even:
            running.setting.once.warn(
                f"The network has got another number of samples than the open step of {loader} has. If the loop "
                f"fetches ahead, gradients get the weights of other batches. {_REMEDY}"
            )

    def _on_output(self, network: torch.nn.Module, arguments: tuple[Any, ...], output: Any) -> None:
        if self._running is not None and torch.is_grad_enabled():
            follow_graph(arguments, output)

    def _on_gradient(self) -> None:
        if self._running is not None:
            self._running.had_backward = True
            return
        setting = self._setting
        if setting is None or not self._had_effects or not any(each.training for each in setting.networks):
            return
        if any(each.setting.uneven != "free" for each in open_steps()):
            self._had_effects = self._began_untouched = False  # Another loader has taken over.
            return
        rule = (
            f"With {'invariant=True' if setting.invariant else 'uneven ranks'}, a batch must be trained inside its step"
        )
        if self._began_untouched:
            self._had_effects = False
            raise EpochwiseError(
                f"{rule}, but a backward pass has run outside any step of {setting.loader}, after a step in which "
                f"nothing was trained. If you take one batch at a time, keep the iterator: `batches = iter(loader)`, "
                f"then `next(batches)`. {_REMEDY}"
            )
        setting.once.warn(
            f"{rule}, but a backward pass has run outside any step of {setting.loader}. If it was on a batch of that "
            "loader, as under itertools.cycle, the result depends on the number of ranks. Then loop over the loader "
            "again for each pass, or use loader.steps()."
        )


def out_of_step(loader: str) -> str:
    return f"A batch must be trained inside its step, but {loader} is read ahead of the training. {_REMEDY}"


def _call_weakly(method: "weakref.WeakMethod[Any]", _: torch.Tensor) -> None:
    if (alive := method()) is not None:
        alive()
