"""Hints that a gradient may have got the weight of another batch, where a copy hides which batch it came from."""

import functools
import gc
from collections.abc import Iterator

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook

from epochwise.feed.epoch import StepInEpoch
from epochwise.loops.checks import USE_STEPS, BackwardOutsideStep
from epochwise.loops.loader import StateTaken
from epochwise.loops.steps import FillerRan
from epochwise.step.running import Running, open_steps
from epochwise.utils.events import on


@on(BackwardOutsideStep)
def _suspect_a_replay(event: BackwardOutsideStep) -> None:
    event.setting.once.warn(
        f"A backward pass has run outside any step of {event.setting.loader}. If it was on a batch of that loader, as "
        "under itertools.cycle, the result depends on the number of ranks. Then loop over the loader again for each "
        "pass, or use loader.steps()."
    )


@on(StateTaken)
def _suspect_a_prefetcher(event: StateTaken) -> None:
    if event.trains_late:
        event.once.warn(
            f"The loop over {event.loader} seems to fetch ahead of its training. Then this state counts batches that "
            f"have not been trained on, and a resume would leave them out. {USE_STEPS}"
        )


@on(FillerRan)
def _say_how_to_log(event: FillerRan) -> None:
    run = event.run
    if run.speaks and not run.losses.is_used and run.once.first("filler"):
        run.logger.warning(
            "epochwise: a rank had no record in this step, and repeated a batch with a weight of 0. If you add up the "
            "ranks' losses for a log, use loader.step_loss(loss), which leaves that batch out."
        )


@on(StepInEpoch)
def _watch_step(event: StepInEpoch) -> Iterator[None]:
    running = event.running
    if running.is_weighed:
        with register_optimizer_step_pre_hook(functools.partial(_look_for_other_networks, running)):
            yield
    else:
        yield
    if running.setting.weighs and not running.is_touched:
        _suspect_a_borrowed_batch(running)


def _suspect_a_borrowed_batch(running: Running) -> None:
    """A step that ends untrained inside another, as under `next(iter(other))`, is likely to be trained in that one."""
    steps = open_steps()
    for outer in steps[: steps.index(running)]:
        if outer.setting.weighs and outer.parameters & running.parameters and outer.weights != running.weights:
            outer.setting.once.warn(
                f"A batch of {running.setting.loader} seems to be trained after its own step, in a step of "
                f"{outer.setting.loader} that is split otherwise among the ranks, as under next(iter(loader)). Then it "
                "gets the wrong weight. Give the loaders drop_last=True, so that every step is full."
            )


def _look_for_other_networks(running: Running, optimizer: torch.optim.Optimizer, *_: object) -> None:
    """Warn if an uneven step trains a DDP network that is not in `network=`, as its gradients get no weight."""
    stepped = {id(x) for group in optimizer.param_groups for x in group["params"] if x.grad is not None}
    others = stepped.difference(*(each.parameters for each in open_steps()))
    if not others or not running.setting.once.first(f"other parameters {id(optimizer)}"):
        return
    for wrapper in _all_wrappers():
        if "module" in vars(wrapper).get("_modules", ()) and others & set(map(id, wrapper.parameters())):
            running.setting.once.warn(
                f"A {type(wrapper.module).__name__} is trained in an uneven step of {running.setting.loader}, but is "
                "not in its network=, so its gradient is not weighed. Pass all networks that are trained, as a list."
            )


def _all_wrappers() -> list[DistributedDataParallel]:
    """Those of this process, perhaps with some garbage. Each is found by its reference to its class."""
    classes = [DistributedDataParallel]
    for each in classes:
        classes += [subclass for subclass in each.__subclasses__() if subclass not in classes]
    return [each for each in gc.get_referrers(*classes) if type(each) in classes]
