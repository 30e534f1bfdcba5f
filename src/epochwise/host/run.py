"""One `run` of one engine: the ranks that share it, and the options as they stood when it started."""

import contextlib
from typing import Any

import torch
import torch.distributed as dist
from ignite.engine import Engine

from epochwise.basics.job import has_group
from epochwise.basics.messages import EpochwiseError, Once
from epochwise.cache.shared import default_cache, handle_of
from epochwise.host.options import CacheOptions, EpochOptions, Options, ShardOptions, StallOptions
from epochwise.host.roles import limits_of_equality, role_of
from epochwise.loading.plan import Plan
from epochwise.loading.reading import layout_of
from epochwise.loading.stall import Watchdog
from epochwise.order.position import PassPosition, Position
from epochwise.order.seeds import derive
from epochwise.ranks.buffers import no_buffer_broadcast, share_buffers
from epochwise.ranks.roll_call import members_of
from epochwise.ranks.vote import Vote
from epochwise.ranks.weights import Weigher
from epochwise.sources.kinds import Sharded
from epochwise.sources.recipe import Recipe, recipe_of
from epochwise.sources.rewire import Caching


def ranks_of(options: Options) -> list[int]:
    """The ranks that run the engine together. A cache or a stall watch alone leaves each rank to itself."""
    shard = options.get(ShardOptions)
    if options.local or (shard is None and options.get(EpochOptions) is None):
        return [dist.get_rank() if has_group() else 0]
    return members_of(shard.group if shard else None)


class Run:
    def __init__(self, engine: Engine, options: Options, vote: Vote, once: Once) -> None:
        self._engine, self._once, self.vote = engine, once, vote
        epoch, self.shard, cache = options.get(EpochOptions), options.get(ShardOptions), options.get(CacheOptions)
        self.epoch = epoch or EpochOptions()
        self.role = role_of(engine, epoch, vote.ranks)
        self.in_lockstep = vote.ranks > 1 and self.role.uneven != "free"
        self.pools_metrics = (epoch or self.shard) is not None and has_group() and dist.get_world_size() > 1
        self.weigher = Weigher(self.role.networks)
        self.device_bytes = cache.device_bytes if cache else 0
        shared = (cache.cache or default_cache()) if cache else getattr(engine.state, "runtime_cache", None)
        self.caching = Caching(shared, everything=cache is not None)
        stall = options.get(StallOptions) or StallOptions(None, None)
        self.watchdog = Watchdog(stall.warn_after, stall.abort_after, vote, engine.logger)
        self._closing = contextlib.ExitStack()

    def recipe(self, data: Any) -> Recipe:
        with self._once.filtering():
            recipe = recipe_of(data, deal=self._deals, seeded=self.shard is not None, prepare=self.caching)
        if self.caching.cache is not None:
            self._engine.state.runtime_cache = self.caching.cache  # type: ignore[attr-defined]
            handle_of(self.caching.cache).join_job()
        return recipe

    def plan(self, position: Position) -> Plan:
        seed = derive(position.seed or 0, position.run) if position.run else position.seed or 0
        return Plan(
            seed,
            position.current,
            self.vote.rank,
            self.vote.ranks,
            deal=self._deals,
            seeded=self.shard is not None,
            uneven=self.role.uneven,
            key=self.shard.key if self.shard else None,
            shard_sizes=position.shard_sizes,
        )

    def forecast(self, recipe: Recipe) -> int | None:
        """The steps of a pass, if the source has a length. Only progress bars depend on it."""
        if not recipe.source.length:
            return None
        spread = self.vote.ranks if self._deals and isinstance(recipe.source, Sharded) else 1
        layout = layout_of(recipe, self.plan(Position(current=PassPosition())))
        return layout.steps(-(-recipe.source.length // spread)) * recipe.repeats

    def agree_on_start(self, position: Position) -> None:
        """Settle the seed, and check that all ranks are about to do the same."""
        state = self._engine.state
        explicit = None if self.shard is None or self.shard.seed is None else int(self.shard.seed)
        facts = {
            "uneven": self.role.uneven,
            "dealing (a ShardHandler without presharded)": self._deals,
            "seed": explicit,
            "epoch to start from": state.epoch,
            "iteration to start from": state.iteration if self.in_lockstep else None,
        }
        everyone = self.vote.exchange((facts, torch.initial_seed(), position.seed))
        for name, value in everyone[0][0].items():
            if odd_ones := [rank for rank, (theirs, _, _) in enumerate(everyone) if theirs[name] != value]:
                raise EpochwiseError(
                    f"All ranks must start alike, but the {name} is {value!r} on {self.vote.name([0])} and "
                    f"{everyone[odd_ones[0]][0][name]!r} on {self.vote.name(odd_ones)}. Give every rank the same "
                    "handlers and options, and load the same checkpoint on all of them."
                )
        _, first_seed, saved = everyone[0]
        if explicit is not None and saved not in (None, explicit):
            raise EpochwiseError(
                f"The seed has changed since the checkpoint: it was {saved}, and now it is {explicit}. Pass "
                f"seed={saved}, or seed=None to take the checkpoint's."
            )
        position.seed = next(seed for seed in (explicit, saved, first_seed) if seed is not None)

    def start(self) -> None:
        self.watchdog.start()
        self._closing.callback(self.watchdog.stop)
        if self.vote.ranks > 1 and self.role.trains and self.vote.rank == 0:
            for limit in filter(self._once.first, limits_of_equality(self._engine, self.role)):
                self._engine.logger.warning(f"epochwise: the result will depend on the number of ranks: {limit}.")
        if self.pools_metrics and not self.in_lockstep:
            if self.vote.ranks > 1:
                share_buffers(self.role.networks, self.vote)
            self._closing.enter_context(no_buffer_broadcast(self.role.networks))

    def close(self) -> None:
        self._closing.close()

    @property
    def _deals(self) -> bool:
        return self.shard is not None and not self.shard.presharded
