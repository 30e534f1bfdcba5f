"""An optimizer as a part: its state, its parameter groups, and the gradients that it has yet to apply."""

from collections.abc import Mapping
from functools import reduce
from typing import Any

import torch

from epochwise.ranks.control import ControlGroup
from epochwise.saving.parts import Part
from epochwise.saving.plain import Devices, checksum, drop, from_plain, to_plain
from epochwise.step.sharding import is_sharded
from epochwise.utils.tensors import plain


class Optimizer(Part):
    may_differ_by_rank = False

    def __init__(self, thing: torch.optim.Optimizer) -> None:
        super().__init__(thing)
        self._groups_at_start: list[list[int]] | None = self._groups()
        self._additions: dict[str, Any] = {}

    @property
    def is_optional(self) -> bool:
        return False

    @property
    def trained(self) -> list[torch.Tensor]:
        return [each for group in self.thing.param_groups for each in group["params"]]

    def collect(self, names: Mapping[int, str], control: ControlGroup, *, has_stepped: bool) -> None:
        """Gather the gradients on all ranks, before `save`. `names` maps the ids of saved parameters to their names.

        Gradients that have been applied are saved as zeros. They must not come back as None, because an optimizer
        applies its momentum and weight decay only to parameters that have a gradient.
        """
        present = {index: each.grad for index, each in enumerate(self.trained) if each.grad is not None}
        pending = {} if has_stepped else _mean_over_ranks(present, self.trained, control)
        zeros = [index for index, each in present.items() if index not in pending and not each.is_sparse]
        self._additions = {"gradients": pending, "zero gradients": zeros}
        if self._groups() != self._groups_at_start:
            self._additions["members"] = [[names.get(each) for each in group] for group in self._groups()]

    def save(self) -> Any:
        additions, self._additions = self._additions, {}
        if hasattr(self.thing, "consolidate_state_dict"):  # ZeRO gives its state only to the rank that asked.
            self.thing.consolidate_state_dict(0)
            if self.thing.rank != 0:
                return {}
        state = {**self.thing.state_dict(), **additions}
        # An optimizer puts the state of each parameter on that parameter's device by itself.
        return {key: to_plain(each, with_devices=key not in ("state", "gradients")) for key, each in state.items()}

    def mark(self) -> object:
        options = [{key: each for key, each in group.items() if key != "params"} for group in self.thing.param_groups]
        state = [options, list(self.thing.state.values()), [each.grad for each in self.trained]]
        return self._groups(), checksum(to_plain(state, drop))

    def prepare(self, saved: Any, tensors: Mapping[str, torch.Tensor]) -> None:
        """Add the parameters and groups that the job had added by the time of the checkpoint."""
        if "members" not in saved:
            return
        groups = self.thing.param_groups
        for number, names in enumerate(saved["members"]):
            if None in names and number < len(groups) and len(names) == len(groups[number]["params"]):
                continue  # These parameters are in a part that was left out.
            parameters = [tensors[name] for name in names]
            if number < len(groups):
                groups[number]["params"] = parameters
            else:
                self.thing.add_param_group({"params": parameters})
        del groups[len(saved["members"]) :]
        self._groups_at_start = None

    def load(self, saved: Any, devices: Devices) -> None:
        state = from_plain(saved, {"param_groups": self.thing.param_groups}, devices)
        gradients, zeros = state.pop("gradients", {}), set(state.pop("zero gradients", ()))
        state.pop("members", None)
        self.thing.load_state_dict(state)
        # Without this, a scheduler that steps next warns that it ran before the optimizer.
        self.thing._opt_called = True
        for index, parameter in enumerate(self.trained):
            if index in gradients:
                parameter.grad = gradients[index].to(parameter.device, copy=True)
            else:
                parameter.grad = torch.zeros_like(parameter) if index in zeros else None

    def like(self, path: tuple[Any, ...]) -> Any:
        is_of_a_parameter = path[0] in ("state", "gradients") and isinstance(path[1], int)
        return self.trained[path[1]] if is_of_a_parameter and path[1] < len(self.trained) else None

    def _groups(self) -> list[list[int]]:
        return [list(map(id, group["params"])) for group in self.thing.param_groups]


def _mean_over_ranks(
    own: dict[int, torch.Tensor], trained: list[torch.Tensor], control: ControlGroup
) -> dict[int, torch.Tensor]:
    """Average the gradients, which differ between ranks under `no_sync`. The mean resumes alike on any layout."""
    whole = {index: each for index, each in own.items() if not is_sharded(each)}
    if control.ranks == 1 or len(set(control.exchange(repr([each.sum().item() for each in whole.values()])))) == 1:
        return own
    sparse = {index: each for index, each in whole.items() if each.is_sparse}
    everyone = control.exchange((list(whole.keys() - sparse.keys()), sparse))
    dense = sorted({index for indices, _ in everyone for index in indices})  # A rank may not have used a parameter.
    gradients = [whole[index] if index in whole else torch.zeros_like(trained[index]) for index in dense]
    sums = dict(zip(dense, _added_up(gradients, control)))
    for _, theirs in everyone:
        sums.update({index: sums[index] + each if index in sums else each for index, each in theirs.items()})
    return own | {index: (total / control.ranks).to(trained[index].dtype) for index, total in sums.items()}


def _added_up(tensors: list[torch.Tensor], control: ControlGroup) -> list[torch.Tensor]:
    """Sum the tensors over the ranks in one all-reduce, so that no rank has to hold the tensors of all ranks."""
    if not tensors:
        return []
    dtype = reduce(torch.promote_types, (each.dtype for each in tensors), torch.float32)
    flat = torch.cat([plain(each).detach().to("cpu", dtype).flatten() for each in tensors])
    control.add_up(torch.view_as_real(flat) if flat.is_complex() else flat)
    return [part.view(each.shape) for part, each in zip(flat.split([each.numel() for each in tensors]), tensors)]
