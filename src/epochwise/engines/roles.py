"""Works out what kind of engine this is, which networks it runs, and how its ranks handle uneven data."""

import torch
from ignite.engine import Engine
from monai.engines import Evaluator, GanTrainer, IterationEvents, SupervisedTrainer, Trainer

from epochwise.engines.internals import handlers_on, knows_event, own_step
from epochwise.feed.options import Options, networks_in
from epochwise.feed.run import Role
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
        else:
            raise EpochwiseError(
                f"On {ranks} ranks, a plain Engine must say what a rank does when it runs out of records first. "
                "Give its PipelineHandler or an EpochHandler network=your_model for training, or uneven='free' for "
                "evaluation."
            )
    if uneven == "exact" and ranks > 1 and not networks:
        raise EpochwiseError(
            f"uneven='exact' weighs gradients, but {engine.__class__.__name__} has no .network to take them from. Pass "
            "network=your_model, or a list of all the trained ones. For evaluation, pass uneven='free'."
        )
    trains = isinstance(engine, Trainer) or (uneven != "free" and not isinstance(engine, Evaluator))
    reduction = options.reduction
    # Under invariant=True the loss is computed over all ranks, so each rank has the whole sum already.
    if reduction is None and not options.invariant and _sums(engine):
        if _takes_loss_as_it_is(engine):
            reduction = "sum"
        elif trains and ranks > 1 and uneven != "free":
            raise EpochwiseError(
                f"On {ranks} ranks, epochwise must know what the loss is. The loss_function sums, but a step or a "
                "LOSS_COMPLETED handler of your own may change its result. Pass reduction='sum' if you train on that "
                "sum, or reduction='mean' if you divide it by the number of samples."
            )
    # The engine is behind a weak proxy, so `type` would give the proxy's name.
    name = f"the {'training' if trains else 'evaluating'} {engine.__class__.__name__}"
    return Role(name, uneven, trains, tuple(networks), accumulation_steps(engine) > 1, reduction)


def accumulation_steps(engine: Engine) -> int:
    return getattr(engine, "accumulation_steps", 1)


def shows_loss(engine: Engine) -> bool:
    """Whether the engine can fire LOSS_COMPLETED. A step function of the user's own may still leave it out."""
    return knows_event(engine, IterationEvents.LOSS_COMPLETED) and not isinstance(engine, GanTrainer)


def loss_in(output: object) -> object:
    """The loss in a step's output, which may be a dict, a list of decollated dicts, or the loss itself."""
    first = output[0] if isinstance(output, list) and output and isinstance(output[0], dict) else output
    return first.get("loss") if isinstance(first, dict) else first


def _takes_loss_as_it_is(engine: Engine) -> bool:
    """Whether only MONAI's code lies between the loss and its backward pass. The user's may turn a sum into a mean."""
    is_stock = getattr(engine.__class__, "_iteration", None) is SupervisedTrainer._iteration
    return is_stock and own_step(engine) is None and not handlers_on(engine, IterationEvents.LOSS_COMPLETED)


def _sums(engine: Engine) -> bool:
    """Whether the loss is a sum over samples. A class of the user's own could do anything with the losses inside it."""
    loss = getattr(engine, "loss_function", None)
    parts = list(loss.modules()) if isinstance(loss, torch.nn.Module) else []
    if not all(type(each).__module__.startswith(("torch.nn.", "monai.losses.")) for each in parts):
        return False
    # MONAI's sums of losses pass their reduction on to their parts, unless they reduce the result themselves.
    inner = {getattr(each, "reduction", "none") for each in parts if not list(each.children())} - {"none"}
    return (inner or {getattr(loss, "reduction", None)}) == {"sum"} and not any(
        getattr(each, "batch", False) for each in parts
    )


def _is_networks(value: object) -> bool:
    return all(isinstance(each, torch.nn.Module) for each in (value if isinstance(value, list | tuple) else [value]))
