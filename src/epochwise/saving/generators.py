"""One rank's random generators: the global ones, those of its GPUs, and those of the job's own."""

from collections.abc import Sequence
from typing import Any

import torch
from monai.transforms import Randomizable

from epochwise.order.seeds import derive
from epochwise.saving.plain import Devices, from_plain, to_plain
from epochwise.utils.generators import GENERATOR_TYPES, GlobalState, get_state, seed_generator, seed_globals, set_state


def is_generator(thing: Any) -> bool:
    return isinstance(thing, (*GENERATOR_TYPES, Randomizable))


def save_generators(own: Sequence[Any], devices: Devices) -> dict[str, Any]:
    python, numpy, _ = GlobalState.capture()
    state = {"python": python, "numpy": numpy, "torch": torch.get_rng_state()}
    state["cuda"] = [each.get_state() for each in torch.cuda.default_generators]
    state["own gpu"] = _own_gpu(devices) if state["cuda"] else None
    state["own"] = [(type(each).__name__, get_state(_generator(each))) for each in own]
    return to_plain(state)


def load_generators(plain: dict[str, Any], own: Sequence[Any], devices: Devices) -> None:
    saved = from_plain(plain)
    GlobalState(saved["python"], saved["numpy"], saved["torch"].numpy()).restore()
    if saved["cuda"] and torch.cuda.is_available():
        _load_gpus(saved["cuda"], saved.get("own gpu"), devices)
    if [kind for kind, _ in saved["own"]] == [type(each).__name__ for each in own]:
        for each, (_, state) in zip(own, saved["own"]):
            set_state(_generator(each), state)


def seed_afresh(own: Sequence[Any], *salt: int) -> None:
    """Seed a rank that the checkpoint does not know, so that it does not repeat the draws that the job began with."""
    seed = derive(torch.initial_seed(), *salt)
    seed_globals(seed)
    for number, each in enumerate([*map(_generator, own), *torch.cuda.default_generators]):
        seed_generator(each, derive(seed, number))


def _load_gpus(states: list[torch.Tensor], index_before: int | None, devices: Devices) -> None:
    """Restore the GPUs' generators. If this rank now has a GPU with another index, its state moves to that one."""
    index = _own_gpu(devices)
    by_index = dict(enumerate(states))
    if index_before is not None:
        by_index[index] = states[index_before]
    for number, generator in enumerate(torch.cuda.default_generators):
        if number in by_index:
            generator.set_state(by_index[number])


def _own_gpu(devices: Devices) -> int:
    current = torch.cuda.current_device()  # This also creates the generators.
    return devices["cuda"].index if "cuda" in devices else current


def _generator(thing: Any) -> Any:
    return thing.R if isinstance(thing, Randomizable) else thing
