"""The default seeds of prepared loaders. As with stock loaders, each gets its own order and augmentation."""

from collections import Counter

import torch

from epochwise.order.seeds import derive


class _Loaders:
    """Counts the loaders that have begun since `torch.manual_seed` was last called."""

    def __init__(self) -> None:
        self._seeding: tuple[object, ...] = ()
        self._begun = Counter[tuple[int, bool]]()

    def next_seed(self, *, trains: bool) -> int:
        """The first loader, and the first that trains, take torch's seed as it is. Later ones mix in their number."""
        seeding = _latest_seeding()
        if len(seeding) != len(self._seeding) or any(new is not old for new, old in zip(seeding, self._seeding)):
            self._seeding = seeding
            self._begun = Counter()
        seed = torch.initial_seed()
        number = self._begun[seed, True] + (0 if trains else self._begun[seed, False])
        self._begun[seed, trains] += 1
        return derive(seed, "training" if trains else "evaluation", number) if number else seed


def _latest_seeding() -> tuple[object, ...]:
    """Return objects that every call of `torch.manual_seed` replaces, even a call with the same seed.

    The generator's state cannot show such a call, and drawing from it would change the user's random numbers. But torch
    stores a callback for each kind of accelerator that is not in use, and no job uses both CUDA and XPU.
    """
    return tuple(module._lazy_seed_tracker.manual_seed_all_cb for module in (torch.cuda, torch.xpu))


def is_seeded() -> bool:
    """Whether the script has called `torch.manual_seed`."""
    return any(each is not None for each in _latest_seeding())


next_seed = _Loaders().next_seed
