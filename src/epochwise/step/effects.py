"""`Effects`: all that epochwise turns on around the user's step."""

import contextlib
import functools
import threading
from collections.abc import Iterator, Sequence

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from epochwise.order.steps import Step
from epochwise.step.batch_norm import over_all_ranks
from epochwise.step.draws import counting_calls, dropping, is_dropout, sequence_first
from epochwise.step.reduction import OwnCollectives, require_no_filler
from epochwise.step.running import Running, Setting
from epochwise.step.sharding import unknown_wrapper
from epochwise.step.weights import batch_norms, modules_of, weighing
from epochwise.utils.messages import EpochwiseError


class Effects:
    """The effects on the steps of one run."""

    def __init__(self, setting: Setting) -> None:
        self.setting = setting
        names = _layer_names(setting) if setting.invariant else {}
        self._dropouts = {layer: name for layer, name in names.items() if is_dropout(layer)}
        self._dropping = functools.partial(dropping, sequence_first(setting.networks))
        shares_norms = setting.invariant and setting.in_lockstep
        self._norms: dict[torch.nn.Module, str] = {x: names[x] for x in batch_norms(setting.networks) if shares_norms}
        self._foreseen: Sequence[int] = ()

    def foresee(self, counts: Sequence[int]) -> None:
        """Take each rank's records in the last step of a pass, so that an error need not wait for that step."""
        if self.setting.weighs and self.setting.reduction == "global":
            require_no_filler(counts)
        self._foreseen = counts

    @contextlib.contextmanager
    def around(self, step: Step, number: int) -> Iterator[Running]:
        setting, running = self.setting, Running(step, self.setting)
        setting.channel.step = number
        with contextlib.ExitStack() as effects:
            if setting.weighs:
                effects.enter_context(self._checking_the_loss(step))
            effects.enter_context(running.opened())
            effects.enter_context(register_optimizer_step_pre_hook(functools.partial(_note_optimizer, running)))
            if running.is_weighed:
                effects.enter_context(weighing(running))
            if setting.invariant:
                effects.enter_context(counting_calls(running))
                effects.enter_context(running.replacing(self._dropouts, self._dropping))
                effects.enter_context(running.replacing(self._norms, over_all_ranks))
            yield running

    def _checking_the_loss(self, step: Step) -> contextlib.AbstractContextManager[None]:
        reduction = self.setting.reduction
        foreseen, self._foreseen = self._foreseen, ()
        if reduction == "global":
            require_no_filler(step.counts)
        elif reduction != "sum" and len(set(step.counts)) > 1:
            _require_count(step)
        uneven = next((counts for counts in (step.counts, foreseen) if len(set(counts)) > 1), None)
        if reduction is None and uneven is not None:
            return OwnCollectives(self.setting, uneven).refused()
        return contextlib.nullcontext()

    def refuse_without_loss(self, remedy: str) -> None:
        """Raise if the networks need the weight on the loss, for a step that does not show its loss to epochwise."""
        networks = self.setting.networks
        synced = not self.setting.invariant and modules_of(networks, torch.nn.SyncBatchNorm)
        if name := unknown_wrapper(networks) or ("SyncBatchNorm" if synced else None):
            other = "pass invariant=True" if name == "SyncBatchNorm" else "use DDP or FSDP2's fully_shard"
            raise EpochwiseError(
                f"With {name}, uneven='exact' must weigh the loss, but this step does not show it. Either {other}, "
                f"{remedy}or use uneven='drop' or 'pad'."
            )


def _layer_names(setting: Setting) -> dict[torch.nn.Module, str]:
    names = {}
    for number, network in enumerate(setting.networks, 1):
        suffix = f" of network {number}" if len(setting.networks) > 1 else ""
        names.update({layer: f"{type(layer).__name__} '{name}'{suffix}" for name, layer in network.named_modules()})
    return names


def _require_count(step: Step) -> None:
    if step.batch.unclear:
        raise EpochwiseError(
            "In an uneven step, a rank's gradient is weighed by its number of samples, but the arrays of this batch "
            "differ in their first axis, and none has a row for each record. Let collate_fn return an array with one "
            "row for each sample, or pass drop_last=True."
        )


def _note_optimizer(running: Running, optimizer: torch.optim.Optimizer, *_: object) -> None:
    if threading.get_ident() == running.thread:
        running.optimizers.add(id(optimizer))
