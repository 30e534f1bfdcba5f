"""Which step a tensor comes from. A batch is known by its memory, also after it is sliced or viewed."""

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from epochwise.order.steps import Weights
from epochwise.step.running import Running, Setting, open_steps
from epochwise.utils.tensors import plain
from epochwise.utils.walk import leaves_of

_BATCHES_BEFORE_A_SWEEP = 4


class _EndedBatches:
    """The weights of the step of each batch that the script still holds."""

    def __init__(self) -> None:
        self.weights: dict[StorageWeakRef, Weights] = {}
        self._sweep_at = _BATCHES_BEFORE_A_SWEEP

    def add(self, batch: object, weights: Weights) -> None:
        self.weights.update(dict.fromkeys(_storages(batch), weights))
        if len(self.weights) > self._sweep_at:
            self.weights = {storage: each for storage, each in self.weights.items() if not storage.expired()}
            self._sweep_at = 2 * len(self.weights) + _BATCHES_BEFORE_A_SWEEP


_ended = _EndedBatches()


def note_end(running: Running) -> None:
    if running.setting.weighs:
        _ended.add(running.step.data, running.weights)


def origins_of(arguments: object, setting: Setting) -> list[Weights]:
    """The weights of the ended steps that the arguments come from. It warns if they come from an evaluation."""
    given = _storages(arguments)
    if _ended.weights.keys().isdisjoint(given) and all(each.setting.uneven != "free" for each in open_steps()):
        return []  # This is the usual case, which needs no look at the open steps' batches.
    for running in open_steps():
        own = given & _storages(running.step.data)
        given -= own
        if own and running.setting.uneven == "free" and any(each.training for each in setting.networks):
            setting.once.warn(
                f"A batch of {running.setting.loader} is trained on, but with uneven='free' its samples are not "
                "weighed, so the result depends on the number of ranks. Prepare a loader that trains with network=."
            )
    return [_ended.weights[each] for each in given if each in _ended.weights]


def _storages(value: object) -> set[StorageWeakRef]:
    tensors = (each for each in leaves_of(value) if isinstance(each, torch.Tensor) and each.layout == torch.strided)
    return {StorageWeakRef(plain(each).untyped_storage()) for each in tensors}
