"""`Run`: the ranks and options of one run, and the check that all ranks start it alike."""

import contextlib
import functools
import logging
import operator
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count, islice

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from epochwise.feed.options import Options
from epochwise.loading.stall import Activity
from epochwise.order.position import Position
from epochwise.order.seeds import derive
from epochwise.ranks.control import ControlGroup
from epochwise.ranks.in_step import StepChannel
from epochwise.ranks.roll_call import members_of
from epochwise.sources.protocol import PassConfig, Split
from epochwise.step.buffers import no_buffer_broadcast, on_buffer_broadcast, share_buffers
from epochwise.step.effects import Effects
from epochwise.step.running import Setting
from epochwise.step.sharding import fsdp_modules, kept_whole
from epochwise.step.step_loss import LossChannel
from epochwise.step.weights import ddp_groups
from epochwise.utils.distributed import device_group, gloo_groups, has_group
from epochwise.utils.events import during
from epochwise.utils.messages import EpochwiseError, Once

# The networks that the user has named to any engine or loader, for an evaluation that names none. Their syncing must be
# turned off, or they would wait for a rank that has run out of batches.
_named: "weakref.WeakValueDictionary[int, torch.nn.Module]" = weakref.WeakValueDictionary()
_numbers = count()


@dataclass(frozen=True)
class Role:
    """Whether a loop trains, which networks it runs, and how its ranks handle uneven data."""

    name: str  # for messages, such as "the loader prepared at train.py:12"
    uneven: str = "exact"
    trains: bool = True
    networks: tuple[torch.nn.Module, ...] = ()
    # Whether gradients are accumulated. If so, the last step of an epoch must apply those of an incomplete window.
    accumulates: bool = False
    reduction: str | None = None


def ranks_of(options: Options) -> list[int]:
    """The ranks that run the loop together."""
    if options.local or not options.involves_ranks:
        return [dist.get_rank() if has_group() else 0]
    return members_of(options.group)


def pass_config(options: Options, position: Position, uneven: str) -> PassConfig:
    members, seed, start = ranks_of(options), position.seed or 0, position.current
    rank = members.index(dist.get_rank()) if len(members) > 1 else 0
    split = Split(rank, len(members), options.deals, uneven, options.seeds_order)
    seed = derive(seed, position.run) if position.run else seed
    return PassConfig(start, split, options.key, options.max_skipped > 0, position.shard_sizes).with_seeds(
        seed, position.seeding.offset or 0
    )


@dataclass(frozen=True)
class RunOpen:
    run: "Run"


class Run:
    """One call of an engine's `run`, or one `for` over a prepared loader."""

    def __init__(self, options: Options, role: Role, control: ControlGroup, logger: logging.Logger, once: Once) -> None:
        if options.invariant and role.trains and not role.networks:
            raise EpochwiseError("invariant=True must know the layers that are trained. Pass network=your_model.")
        if role.reduction == "sum" and role.trains and control.ranks > 1 and not role.networks:
            raise EpochwiseError("reduction='sum' must know the networks that are trained. Pass network=your_model.")
        self.options = options
        self.role = role
        self.control = control
        self.logger = logger
        self.once = once
        self.in_lockstep = control.ranks > 1 and role.uneven != "free"
        self.in_job = options.involves_ranks and has_group() and dist.get_world_size() > 1
        self.has_read = False  # Ranks that are not in lockstep begin only their first pass together.
        self.knows_no_network = False  # whether ranks evaluate apart, with a network that nobody has named
        self.stop = 0  # this rank's request, which the other ranks have yet to agree to
        firsts = (each for network in role.networks for each in islice(network.parameters(), 1))
        control.devices = {each.device.type: each.device for each in firsts}
        control.users_groups = gloo_groups(ddp_groups(role.networks)) if self.in_lockstep else []
        channel = StepChannel(control.in_step or control, device_group(options.group) if self.in_lockstep else None)
        setting = Setting(
            role.name, role.networks, channel, once, role.uneven, self.in_lockstep, options.invariant, role.reduction
        )
        self.effects = Effects(setting)
        self.losses = LossChannel(setting)
        self.activity = Activity()
        self._closing = contextlib.ExitStack()
        self.close = weakref.finalize(self, self._closing.close)
        self.close.atexit = False

    @property
    def speaks(self) -> bool:
        """Whether this rank logs what concerns all ranks of the run."""
        alone_by_choice = self.control.members == [0] or self.options.local
        return self.control.rank == 0 and (self.control.ranks > 1 or alone_by_choice)

    def agree_on_start(
        self, facts: Mapping[str, object], saved_seed: int | None, default_seed: int, control: ControlGroup
    ) -> int:
        """Check that all ranks are about to do the same, and settle the seed."""
        explicit = None if self.options.seed is None else int(self.options.seed)
        own = {
            "uneven": self.role.uneven,
            "dealing (a ShardHandler without presharded)": self.options.deals,
            "seed": explicit,
            "option max_skipped": self.options.max_skipped,
            "option invariant": self.options.invariant,
            "reduction": self.role.reduction,
            **facts,
        }
        everyone = control.exchange((own, default_seed, saved_seed), "to begin an epoch")
        first, default_seed, saved_seed = everyone[0]
        for name, value in first.items():
            if odd_ones := [rank for rank, (theirs, _, _) in enumerate(everyone) if theirs.get(name) != value]:
                raise EpochwiseError(
                    f"All ranks must start alike, but the {name} is {value!r} on {control.name([0])} and "
                    f"{everyone[odd_ones[0]][0].get(name)!r} on {control.name(odd_ones)}. Give every rank the same "
                    "handlers and options, and load the same checkpoint on all of them."
                )
        if explicit is not None and saved_seed not in (None, explicit):
            raise EpochwiseError(
                f"The seed has changed since the checkpoint: it was {saved_seed}, and now it is {explicit}. Pass "
                f"seed={saved_seed}, or seed=None to take the checkpoint's."
            )
        return next(seed for seed in (explicit, saved_seed, default_seed) if seed is not None)

    def start(self, control: ControlGroup) -> None:
        """Open the run. If ranks are not in lockstep, keep DDP and FSDP2 from syncing the networks."""
        # The reference is weak, because a run is closed when it is dropped.
        self._closing.enter_context(during(RunOpen(weakref.proxy(self))))
        if not self.in_job or self.in_lockstep:
            return
        evaluated = self.role.networks or _remembered(control)
        if control.ranks > 1:
            share_buffers(evaluated, control)
            self._closing.enter_context(kept_whole(evaluated))
        elif fsdp_modules(self.role.networks) and not self.role.trains:
            raise EpochwiseError(
                "Under FSDP2 each rank holds a part of the weights, so one rank cannot evaluate alone. Drop "
                "local=True, and evaluate on all ranks."
            )
        closing = self._closing
        closing.enter_context(no_buffer_broadcast(evaluated))
        self.knows_no_network = not evaluated
        if self.knows_no_network and control.ranks == 1:  # No other rank would join a broadcast.
            closing.enter_context(on_buffer_broadcast(lambda each: closing.enter_context(no_buffer_broadcast([each]))))

    def refuse_broadcasts(self, idle: str) -> None:
        """Raise if an unknown DDP network is about to wait for the `idle` ranks, which have no batch."""

        def refuse(wrapper: DistributedDataParallel) -> None:
            raise EpochwiseError(
                f"DDP shares the buffers of {type(wrapper.module).__name__} in its forward pass, and would wait for "
                f"{idle}, which has no batch. Pass that network as network=, beside uneven='free'."
            )

        self._closing.enter_context(on_buffer_broadcast(refuse))

    def request_stop(self, stop: int) -> None:
        """A rank that stopped on its own would leave the others waiting in DDP, so it asks them first."""
        self.stop |= stop

    def agree(self) -> int:
        """Wait for the other ranks, and return the request to stop that all of them act on now."""
        stop, self.stop = self.stop, 0
        return functools.reduce(operator.or_, self.control.numbers(stop))


def remember(networks: Sequence[torch.nn.Module]) -> None:
    """Number the networks. All ranks name the same ones in the same order, so a number means the same on each."""
    for network in networks:
        if not any(each is network for each in _named.values()):
            _named[next(_numbers)] = network


def _remembered(control: ControlGroup) -> tuple[torch.nn.Module, ...]:
    """The remembered networks that exist on every rank. This is a collective."""
    named = dict(_named)
    everyone = control.exchange({number: _outline(network) for number, network in named.items()})
    # A network that the script has dropped may have been collected on some ranks only.
    common = [
        number for number in named if all(each.get(number) == everyone[control.rank][number] for each in everyone)
    ]
    return tuple(named[number] for number in common)


def _outline(network: torch.nn.Module) -> tuple[str, list[str]]:
    return type(network).__name__, [name for name, _ in network.named_buffers()]
