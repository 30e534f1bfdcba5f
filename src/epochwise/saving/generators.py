"""One rank's random generators: the global ones, those of its GPUs, and those of the job's own."""

from collections.abc import Iterable, Mapping
from typing import TypeGuard

import torch
from monai.transforms import Randomizable

from epochwise.formats.plain import Devices, from_plain, to_plain
from epochwise.formats.resume import Generators
from epochwise.order.seeds import derive
from epochwise.utils.generators import (
    GENERATOR_TYPES,
    GlobalState,
    RandomGenerator,
    get_state,
    seed_generator,
    seed_globals,
    set_state,
)

Drawing = RandomGenerator | Randomizable


def is_generator(thing: object) -> TypeGuard[Drawing]:
    return isinstance(thing, (*GENERATOR_TYPES, Randomizable))


def save_generators(own: Mapping[str, Drawing], devices: Devices) -> Generators:
    python, numpy, _ = GlobalState.capture()
    cuda = [each.get_state() for each in torch.cuda.default_generators]
    return Generators(
        python=to_plain(python),
        numpy=to_plain(numpy),
        torch=torch.get_rng_state(),
        cuda=cuda,
        own_gpu=_own_gpu(devices) if cuda else None,
        named={name: to_plain(get_state(_generator(each))) for name, each in own.items()},
    )


def load_generators(saved: Generators, own: Mapping[str, Drawing], devices: Devices) -> None:
    GlobalState(from_plain(saved["python"]), from_plain(saved["numpy"]), saved["torch"].numpy()).restore()
    if saved["cuda"] and torch.cuda.is_available():
        _load_gpus(saved["cuda"], saved["own_gpu"], devices)
    for name, each in own.items():
        if (state := saved["named"].get(name)) is not None:
            set_state(_generator(each), from_plain(state))


def seed_afresh(own: Iterable[Drawing], *salt: int) -> None:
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


def _generator(thing: Drawing) -> RandomGenerator:
    return thing.R if isinstance(thing, Randomizable) else thing
