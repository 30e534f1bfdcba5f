"""Hints on why a training on several ranks may differ from that of one process."""

import torch
from ignite.engine import Engine, Events
from ignite.handlers.param_scheduler import BaseParamScheduler
from monai.data import DistributedWeightedRandomSampler
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DistributedSampler

from epochwise.engines.adapter import EngineStarted
from epochwise.engines.internals import handlers_on, own_step
from epochwise.feed.fetcher import PassOpening
from epochwise.feed.run import Role, Run
from epochwise.step.global_loss import GlobalLoss
from epochwise.step.weights import batch_norms
from epochwise.utils.events import on
from epochwise.utils.messages import warn
from epochwise.utils.walk import length_of, reachable

_LENGTHS = ("total_steps", "T_max", "total_iters", "t_total", "max_iters", "num_iter", "cycle_size", "T_0")


@on(EngineStarted)
def _give_notices(event: EngineStarted) -> None:
    engine, feed, run = event.engine, event.feed, event.feed.run
    if run.control.ranks == 1 or run.control.rank != 0 or not run.role.trains:
        return
    if not feed.epoch_length and (scheduler := _sized_by_length(engine, feed.fetcher.forecast)) is not None:
        _check_length(run, feed.fetcher.data, feed.fetcher.forecast, f"{scheduler} seems to be sized by the loader")
    for limit in [] if run.options.invariant else _limits_of_equality(engine, run.role):
        if run.once.first(limit):
            text = f"the result will depend on the number of ranks: {limit}. To end that, pass invariant=True."
            engine.logger.warning(f"epochwise: {text}")


@on(PassOpening)
def _look_at_samplers(event: PassOpening) -> None:
    run, loader = event.run, event.spec.data
    sampler = next((each for each in event.samplers if isinstance(each, DistributedSampler)), None)
    if sampler is None or event.config.split.rank != 0:
        return
    if run.role.trains and run.options.deals:
        _check_length(run, loader, event.steps, "The loader has a DistributedSampler")
    if run.options.presharded and (padding := _padding_of(sampler)) > 0:
        run.once.warn(
            f"With presharded=True, the loader's DistributedSampler pads each epoch, which repeats {padding} of the "
            "records. Drop presharded=True, or use MONAI's DistributedSampler with even_divisible=False."
        )


def _check_length(run: Run, loader: object, steps: int | None, reason: str) -> None:
    """Warn if `len(loader)` is not the number of steps in an epoch. `reason` says why the user may rely on it."""
    length = length_of(loader)
    if steps and length not in (None, steps) and run.once.first("len(loader)"):
        warn(
            f"{reason}, but len(loader) is {length} while an epoch has {steps} steps on these ranks. Size schedules by "
            "epochwise.steps_per_epoch(loader), and not by len(loader)."
        )


def _padding_of(sampler: DistributedSampler) -> int:
    """How many records it repeats in each pass, so that all ranks get the same number."""
    size = length_of(getattr(sampler, "dataset", None))
    if size is None or isinstance(sampler, DistributedWeightedRandomSampler):
        return 0
    return getattr(sampler, "total_size", size) - size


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
