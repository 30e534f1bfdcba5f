"""One run: the ranks that share it, the options as they stood when it started, and what must agree by then."""

import contextlib
import logging
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist

from epochwise.feed.options import EpochOptions, Options, ShardOptions, StallOptions
from epochwise.loading.stall import Watchdog
from epochwise.order.position import Position
from epochwise.order.seeds import derive
from epochwise.ranks.control import ControlGroup
from epochwise.ranks.in_step import StepChannel
from epochwise.ranks.roll_call import members_of
from epochwise.sources.protocol import PassConfig
from epochwise.step.buffers import no_buffer_broadcast, share_buffers
from epochwise.step.effects import Effects
from epochwise.step.sharding import fsdp_modules, kept_whole
from epochwise.utils.distributed import device_group, has_group
from epochwise.utils.messages import EpochwiseError, Once


@dataclass(frozen=True)
class Role:
    """Whether a loop trains, which networks it runs, and so how its ranks deal with uneven data."""

    uneven: str = "exact"
    trains: bool = True
    networks: tuple[torch.nn.Module, ...] = ()
    accumulates: bool = False  # so the last step of an epoch differs: it applies the gradients of a short window


def ranks_of(options: Options) -> list[int]:
    """The ranks that run the loop together. A cache or a stall watch alone leaves each rank to itself."""
    shard = options.get(ShardOptions)
    if options.local or (shard is None and options.get(EpochOptions) is None):
        return [dist.get_rank() if has_group() else 0]
    return members_of(shard.group if shard else None)


def pass_config(options: Options, position: Position, uneven: str) -> PassConfig:
    members, shard = ranks_of(options), options.get(ShardOptions)
    return PassConfig(
        derive(position.seed or 0, position.run) if position.run else position.seed or 0,
        position.current,
        members.index(dist.get_rank()) if len(members) > 1 else 0,
        len(members),
        deal=shard is not None and not shard.presharded,
        seeded=shard is not None,
        uneven=uneven,
        key=shard.key if shard else None,
        shard_sizes=position.shard_sizes,
        rank_seeds=position.rank_seeds,
        skips=(options.get(EpochOptions) or EpochOptions()).max_skipped > 0,
    )


class Run:
    def __init__(self, options: Options, role: Role, control: ControlGroup, logger: logging.Logger, once: Once) -> None:
        self.role, self.control, self.logger = role, control, logger
        self.epoch, self.shard = options.get(EpochOptions) or EpochOptions(), options.get(ShardOptions)
        self.in_lockstep = control.ranks > 1 and role.uneven != "free"
        self.in_job = bool(options.get(EpochOptions) or self.shard) and has_group() and dist.get_world_size() > 1
        control.devices = {
            each.device.type: each.device for net in role.networks for each in islice(net.parameters(), 1)
        }
        if self.epoch.invariant and role.trains and not role.networks:
            raise EpochwiseError("invariant=True must know the layers that are trained. Pass network=your_model.")
        on_device = device_group(self.shard and self.shard.group) if self.in_lockstep else None
        channel = StepChannel(control.in_step or control, on_device)
        self.effects = Effects(role.networks, channel, once, shared=self.in_lockstep, invariant=self.epoch.invariant)
        stall = options.get(StallOptions) or StallOptions(None, None)
        self.watchdog = Watchdog(stall.warn_after, stall.abort_after, control, logger)
        self.closing = contextlib.ExitStack()

    def agree_on_start(self, saved: int | None, epoch: int, iteration: int) -> int:
        """Check that all ranks are about to do the same, and settle the seed. `saved` is the checkpoint's."""
        explicit = None if self.shard is None or self.shard.seed is None else int(self.shard.seed)
        facts: dict[str, Any] = {
            "uneven": self.role.uneven,
            "dealing (a ShardHandler without presharded)": self.shard is not None and not self.shard.presharded,
            "seed": explicit,
            "option max_skipped": self.epoch.max_skipped,
            "option invariant": self.epoch.invariant,
            "epoch to start from": epoch,
            "iteration to start from": iteration if self.in_lockstep else None,
        }
        everyone = self.control.exchange((facts, torch.initial_seed(), saved))
        for name, value in everyone[0][0].items():
            if odd_ones := [rank for rank, (theirs, _, _) in enumerate(everyone) if theirs[name] != value]:
                raise EpochwiseError(
                    f"All ranks must start alike, but the {name} is {value!r} on {self.control.name([0])} and "
                    f"{everyone[odd_ones[0]][0][name]!r} on {self.control.name(odd_ones)}. Give every rank the same "
                    "handlers and options, and load the same checkpoint on all of them."
                )
        _, first_seed, saved = everyone[0]
        if explicit is not None and saved not in (None, explicit):
            raise EpochwiseError(
                f"The seed has changed since the checkpoint: it was {saved}, and now it is {explicit}. Pass "
                f"seed={saved}, or seed=None to take the checkpoint's."
            )
        return next(seed for seed in (explicit, saved, first_seed) if seed is not None)

    def start(self) -> None:
        self.watchdog.start()
        self.closing.callback(self.watchdog.stop)
        if self.in_job and not self.in_lockstep:
            if self.control.ranks > 1:
                share_buffers(self.role.networks, self.control)
                self.closing.enter_context(kept_whole(self.role.networks))
            elif fsdp_modules(self.role.networks) and not self.role.trains:
                raise EpochwiseError(
                    "Under FSDP2 each rank holds a part of the weights, so one rank cannot evaluate alone. Drop "
                    "local=True, and evaluate on all ranks."
                )
            self.closing.enter_context(no_buffer_broadcast(self.role.networks))
