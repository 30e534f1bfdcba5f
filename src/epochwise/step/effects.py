"""All that is done around the user's step."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

import torch

from epochwise.order.steps import Step
from epochwise.ranks.in_step import StepChannel
from epochwise.step.batch_norm import keeps_own_statistics, over_all_ranks
from epochwise.step.draws import counting_calls, draws_inside, dropping, is_dropout, sequence_first
from epochwise.step.running import Running
from epochwise.step.sharding import unknown_wrapper
from epochwise.step.step_loss import LossChannel
from epochwise.step.weights import Weigher, batch_norms, modules_of
from epochwise.utils.messages import EpochwiseError, Once


class Effects:
    """For the steps of one run."""

    def __init__(
        self, networks: Sequence[torch.nn.Module], channel: StepChannel, once: Once, *, shared: bool, invariant: bool
    ) -> None:
        self._networks, self._channel, self._once = networks, channel, once
        self._shared, self.invariant = shared, invariant
        self.weigher, self.losses = Weigher(networks), LossChannel(channel, shared=shared)
        self._calls: dict[tuple[str, int], dict[int, int]] = {}
        self._layers = {
            layer: f"{type(layer).__name__} '{name}'" + (f" of network {number}" if len(networks) > 1 else "")
            for number, network in enumerate(networks if invariant else (), 1)
            for name, layer in network.named_modules()
        }
        self._dropouts = [(name, layer) for layer, name in self._layers.items() if is_dropout(layer)]
        self._norms = [(self._layers[layer], layer) for layer in batch_norms(networks)] if invariant and shared else []
        self._dropping = functools.partial(dropping, sequence_first(networks))
        self._fused = [name for layer, name in self._layers.items() if draws_inside(layer)]
        if self._fused:
            once.warn(
                f"{self._fused[0]} draws inside one of torch's kernels, where invariant=True cannot give each sample "
                "its own numbers, so the result depends on the number of ranks. Set its dropout to 0."
            )
        if shared and (apart := [name for layer, name in self._layers.items() if keeps_own_statistics(layer)]):
            once.warn(
                f"{apart[0]} keeps statistics that invariant=True cannot share, so the result depends on the number of "
                "ranks. Train without TorchScript, and without track_running_stats in InstanceNorm."
            )

    @contextlib.contextmanager
    def around(self, step: Step, number: int) -> Iterator[None]:
        self._channel.step = number
        running = Running(step, self._channel, self.weigher, self._once, self.invariant, self._shared, self._calls)
        with contextlib.ExitStack() as effects:
            effects.enter_context(running.entered())
            if step.batch.unclear and self._shared and step.weight != 1.0:
                self._once.warn(
                    f"A rank's gradient is weighed by its number of samples, which is taken to be {step.count} here. "
                    "But the arrays of this batch differ in their first axis, so that may be wrong. Let collate_fn "
                    "put an array with one row for each sample first."
                )
            if step.weight != 1.0:
                effects.enter_context(self.weigher.step(step.weight, keep_statistics=not self.invariant))
            if self.invariant:
                effects.enter_context(counting_calls(running, self._networks, watch=not self._fused))
                effects.enter_context(running.replacing(self._dropouts, self._dropping))
                effects.enter_context(running.replacing(self._norms, over_all_ranks))
            yield

    def refuse_without_loss(self, remedy: str) -> None:
        """For a step that does not show its loss, so that each parameter's gradient is weighed."""
        synced = not self.invariant and modules_of(self._networks, torch.nn.SyncBatchNorm)
        if name := unknown_wrapper(self._networks) or ("SyncBatchNorm" if synced else None):
            other = "pass invariant=True" if name == "SyncBatchNorm" else "use DDP or FSDP2's fully_shard"
            raise EpochwiseError(
                f"With {name}, uneven='exact' must weigh the loss, but this step does not show it. Either {other}, "
                f"{remedy}or use uneven='drop' or 'pad'."
            )
