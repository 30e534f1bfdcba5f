"""What kind of engine this is, which networks it runs, and so how its ranks deal with uneven data."""

from typing import Any

import torch
from ignite.engine import Engine
from monai.engines import Evaluator, GanTrainer, IterationEvents, Trainer
from torch.nn.parallel import DistributedDataParallel

from epochwise.engines.internals import knows_event, step_values
from epochwise.feed.options import EpochOptions
from epochwise.feed.run import Role
from epochwise.step.weights import modules_of
from epochwise.utils.messages import EpochwiseError


def role_of(engine: Engine, options: EpochOptions | None, ranks: int) -> Role:
    given = options or EpochOptions()
    own = getattr(engine, "network", getattr(engine, "networks", None))
    networks = given.networks or EpochOptions(network=own if _is_networks(own) else None).networks
    uneven = given.uneven
    if uneven == "auto":
        if isinstance(engine, Evaluator):
            uneven = "free"
        elif isinstance(engine, Trainer) or networks or ranks == 1:
            uneven = "exact"
        elif options is None:  # a ShardHandler on its own has nowhere to say it
            networks = _wrapped_networks(engine)
            uneven = "exact" if networks else "free"
        else:
            raise EpochwiseError(
                f"On {ranks} ranks, a plain Engine must say what a rank does when it runs out of records first. "
                "For training, pass network=your_model (uneven='exact'). For evaluation, pass uneven='free'."
            )
    if uneven == "exact" and ranks > 1 and not networks:
        raise EpochwiseError(
            f"uneven='exact' weighs gradients, but {engine.__class__.__name__} has no .network to take them from. Pass "
            "network=your_model, or a list of all the trained ones. For evaluation, pass uneven='free'."
        )
    trains = isinstance(engine, Trainer) or (uneven != "free" and not isinstance(engine, Evaluator))
    role = Role(uneven, trains, tuple(networks or _wrapped_networks(engine)))
    if ranks > 1 and (isinstance(engine, GanTrainer) or not knows_event(engine, IterationEvents.LOSS_COMPLETED)):
        refuse_sync_batch_norm(role)
    return role


def refuse_sync_batch_norm(role: Role) -> None:
    """For an engine that does not show its loss."""
    if role.uneven == "exact" and role.trains and modules_of(role.networks, torch.nn.SyncBatchNorm):
        raise EpochwiseError(
            "With SyncBatchNorm, uneven='exact' must weigh the loss, but this engine's step does not fire "
            "IterationEvents.LOSS_COMPLETED. Fire it with the loss in state.output['loss'] before the backward "
            "pass, or use uneven='drop' or 'pad'."
        )


def _is_networks(value: Any) -> bool:
    return all(isinstance(each, torch.nn.Module) for each in (value if isinstance(value, list | tuple) else [value]))


def _wrapped_networks(engine: Engine) -> list[torch.nn.Module]:
    """The DDP modules that the step function refers to, as the one from `create_supervised_evaluator` does."""
    return modules_of(
        [each for each in step_values(engine) if isinstance(each, torch.nn.Module)], DistributedDataParallel
    )
