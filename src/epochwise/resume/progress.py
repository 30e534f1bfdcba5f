"""State that differs by rank: random generators, gradients that were not shared yet, and the open epoch's metrics."""

from collections.abc import Sequence
from typing import Any

import torch
from monai.transforms import Randomizable

from epochwise.order.seeds import derive
from epochwise.ranks.control import ControlGroup
from epochwise.resume.parts import Optimizer
from epochwise.resume.plain import from_plain, to_plain
from epochwise.step.sharding import is_sharded
from epochwise.utils.generators import GlobalState, get_state, seed_globals, set_state


def save_generators(own: Sequence[Any]) -> dict[str, Any]:
    python, numpy, _ = GlobalState.capture()
    devices = [each.get_state() for each in torch.cuda.default_generators]
    others = [(type(each).__name__, get_state(_generator(each))) for each in own]
    return to_plain({"python": python, "numpy": numpy, "torch": torch.get_rng_state(), "cuda": devices, "own": others})


def load_generators(everyone: list[dict[str, Any]], own: Sequence[Any], rank: int, iteration: int) -> None:
    if rank >= len(everyone):  # a new rank must not repeat the draws that the job began with
        return seed_globals(derive(torch.initial_seed(), iteration, rank))
    saved = from_plain(everyone[rank])
    GlobalState(saved["python"], saved["numpy"], saved["torch"].numpy()).restore()
    for generator, state in zip(torch.cuda.default_generators, saved["cuda"]):
        generator.set_state(state)
    if [kind for kind, _ in saved["own"]] == [type(each).__name__ for each in own]:
        for each, (_, state) in zip(own, saved["own"]):
            set_state(_generator(each), state)
    return None


def _generator(thing: Any) -> Any:
    return thing.R if isinstance(thing, Randomizable) else thing


def open_gradients(optimizer: Optimizer, control: ControlGroup) -> dict[int, Any]:
    """Under `no_sync` each rank has its own. Their mean gives the same step on any layout."""
    own = {index: each.grad for index, each in enumerate(optimizer.trained) if each.grad is not None}
    whole = {index: each for index, each in own.items() if not is_sharded(each)}
    if control.ranks == 1 or len(set(control.exchange(repr([each.sum().item() for each in whole.values()])))) == 1:
        return own
    everyone = control.exchange(whole)
    indices = sorted({index for each in everyone for index in each})
    return own | {index: sum(each[index] for each in everyone if index in each) / len(everyone) for index in indices}
