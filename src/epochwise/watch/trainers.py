"""Hints for when a trainer starts on several ranks."""

import torch
from ignite.engine import Engine, Events
from ignite.handlers.param_scheduler import BaseParamScheduler
from torch.optim.lr_scheduler import LRScheduler

from epochwise.engines.adapter import EngineStarted
from epochwise.engines.internals import handlers_on, own_step
from epochwise.feed.run import Role
from epochwise.step.global_loss import GlobalLoss
from epochwise.step.weights import batch_norms
from epochwise.utils.events import on
from epochwise.utils.walk import length_of, reachable

_LENGTHS = ("total_steps", "T_max", "total_iters", "t_total", "max_iters", "num_iter", "cycle_size", "T_0")


@on(EngineStarted)
def _give_notices(event: EngineStarted) -> None:
    engine, feed, run = event.engine, event.feed, event.feed.run
    if run.control.ranks == 1 or run.control.rank != 0 or not run.role.trains:
        return
    if not feed.epoch_length and (scheduler := _sized_by_length(engine, feed.fetcher.forecast)) is not None:
        feed.fetcher.check_length(f"{scheduler} seems to be sized by the loader")
    for limit in [] if run.options.invariant else _limits_of_equality(engine, run.role):
        if run.once.first(limit):
            text = f"the result will depend on the number of ranks: {limit}. To end that, pass invariant=True."
            engine.logger.warning(f"epochwise: {text}")


def _limits_of_equality(engine: Engine, role: Role) -> list[str]:
    """Why this training on several ranks will not equal that of one process."""
    limits = []
    loss = getattr(engine, "loss_function", None)
    parts = list(loss.modules()) if isinstance(loss, torch.nn.Module) and not isinstance(loss, GlobalLoss) else []
    if any(getattr(part, "batch", None) is True for part in parts):
        limits.append(f"{type(loss).__name__}(batch=True) is not a mean over samples")
    if role.reduction is None and any(getattr(part, "reduction", None) == "sum" for part in parts):
        limits.append(f"{type(loss).__name__}(reduction='sum') is not a mean over samples")
    by_class = [part for part in parts if isinstance(part, torch.nn.CrossEntropyLoss | torch.nn.NLLLoss)]
    if any(part.reduction == "mean" and (part.weight is not None or part.ignore_index != -100) for part in by_class):
        limits.append(f"{type(loss).__name__} with weight= or ignore_index= is not a mean over samples")
    if any(not isinstance(norm, torch.nn.SyncBatchNorm) for norm in batch_norms(role.networks)):
        limits.append("BatchNorm takes its statistics from each rank's part of the batch")
    return limits


def _sized_by_length(engine: Engine, steps: int | None) -> str | None:
    """The name of a scheduler that steps with each batch, and whose length comes from `len(loader)`."""
    length, epochs = length_of(engine.state.dataloader), engine.state.max_epochs or 1
    if not length or not steps:
        return None
    events = (Events.ITERATION_STARTED, Events.ITERATION_COMPLETED)
    handlers: list[object] = [each for event in events for each in handlers_on(engine, event)]
    for thing in reachable([*handlers, own_step(engine)]):
        if isinstance(thing, LRScheduler | BaseParamScheduler):
            sizes = [vars(thing).get(name) for name in _LENGTHS]
            if length * epochs in sizes and steps * epochs not in sizes:
                return type(thing).__name__
    return None
