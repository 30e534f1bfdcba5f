"""Works out what kind of engine this is, which networks it runs, and how its ranks handle uneven data."""

from typing import Any

import torch
from ignite.engine import Engine
from monai.engines import Evaluator, GanTrainer, IterationEvents, Trainer
from torch.nn.parallel import DistributedDataParallel

from epochwise.engines.internals import knows_event, step_values
from epochwise.feed.options import Options, networks_in
from epochwise.feed.run import Role
from epochwise.step.sharding import fsdp_modules
from epochwise.step.weights import modules_of
from epochwise.utils.messages import EpochwiseError


def role_of(engine: Engine, options: Options, ranks: int) -> Role:
    own = getattr(engine, "network", getattr(engine, "networks", None))
    networks = options.networks or networks_in(own if _is_networks(own) else None)
    uneven = options.uneven
    if uneven == "auto":
        if isinstance(engine, Evaluator):
            uneven = "free"
        elif isinstance(engine, Trainer) or networks or ranks == 1:
            uneven = "exact"
        elif not options.keeps_epochs:
            # A `ShardHandler` alone has no `uneven` option, so guess from the step function.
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
    # The engine is behind a weak proxy, so `type` would give the proxy's name.
    name = f"the {'training' if trains else 'evaluating'} {engine.__class__.__name__}"
    return Role(name, uneven, trains, tuple(networks or _wrapped_networks(engine)), accumulation_steps(engine) > 1)


def accumulation_steps(engine: Engine) -> int:
    return getattr(engine, "accumulation_steps", 1)


def shows_loss(engine: Engine) -> bool:
    """Whether the engine can fire LOSS_COMPLETED. A step function of the user's own may still leave it out."""
    return knows_event(engine, IterationEvents.LOSS_COMPLETED) and not isinstance(engine, GanTrainer)


def loss_in(output: Any) -> Any:
    """The loss in a step's output, which may be a dict, a list of decollated dicts, or the loss itself."""
    first = output[0] if isinstance(output, list) and output and isinstance(output[0], dict) else output
    return first.get("loss") if isinstance(first, dict) else first


def _is_networks(value: Any) -> bool:
    return all(isinstance(each, torch.nn.Module) for each in (value if isinstance(value, list | tuple) else [value]))


def _wrapped_networks(engine: Engine) -> list[torch.nn.Module]:
    """The DDP and FSDP2 modules that the step function refers to, as `create_supervised_evaluator`'s does."""
    modules = [each for each in step_values(engine) if isinstance(each, torch.nn.Module)]
    return [*modules_of(modules, DistributedDataParallel), *(each for each in modules if fsdp_modules([each]))]
