"""An optimizer as a part: its state, its parameter groups, and the gradients that it has yet to apply."""

import weakref
from collections.abc import Mapping
from functools import reduce

import torch

from epochwise.formats.plain import Devices, drop, from_plain, to_plain
from epochwise.ranks.control import ControlGroup
from epochwise.saving.parts import Part, checksum
from epochwise.step.running import uncompiled
from epochwise.utils.tensors import is_sharded, local_part, plain


def trained_by(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


class Optimizer(Part[torch.optim.Optimizer]):
    may_differ_by_rank = False
    is_optional = False

    def __init__(self, thing: torch.optim.Optimizer) -> None:
        super().__init__(thing)
        self._groups_at_start: list[list[int]] | None = self._groups()
        self._additions: dict[str, object] = {}

    @property
    def trained(self) -> list[torch.Tensor]:
        return trained_by(self.thing)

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

    def save(self) -> object:
        additions, self._additions = self._additions, {}
        if hasattr(self.thing, "consolidate_state_dict"):  # ZeRO gives its state only to the rank that asked.
            self.thing.consolidate_state_dict(0)
            if vars(self.thing)["rank"] != 0:
                return {}
        state = {**self.thing.state_dict(), **additions}
        # An optimizer puts the state of each parameter on that parameter's device by itself.
        return {key: to_plain(each, with_devices=key not in ("state", "gradients")) for key, each in state.items()}

    def mark(self) -> object:
        options = [{key: each for key, each in group.items() if key != "params"} for group in self.thing.param_groups]
        state = [options, list(self.thing.state.values()), [each.grad for each in self.trained]]
        return self._groups(), checksum(to_plain(state, drop))

    def prepare(self, saved: object, tensors: Mapping[str, torch.Tensor]) -> None:
        """Add the parameters and groups that the job had added by the time of the checkpoint."""
        if not isinstance(saved, dict) or "members" not in saved:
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

    def load(self, saved: object, devices: Devices) -> None:
        state = from_plain(saved, {"param_groups": self.thing.param_groups}, devices)
        gradients, zeros = state.pop("gradients", {}), set(state.pop("zero gradients", ()))
        state.pop("members", None)
        self.thing.load_state_dict(state)
        # Without this, a scheduler that steps next warns that it ran before the optimizer.
        vars(self.thing)["_opt_called"] = True
        for index, parameter in enumerate(self.trained):
            own = self.thing.state.get(parameter, {})
            own.update({key: _laid_out_like(parameter, each) for key, each in own.items() if torch.is_tensor(each)})
            if index in gradients:
                parameter.grad = _laid_out_like(parameter, gradients[index].to(parameter.device, copy=True))
            else:
                parameter.grad = torch.zeros_like(parameter) if index in zeros else None

    def like(self, path: tuple[object, ...]) -> object:
        match path:
            case ("state" | "gradients", int(index), *_) if index < len(self.trained):
                return self.trained[index]
        return None

    def _groups(self) -> list[list[int]]:
        return [list(map(id, group["params"])) for group in self.thing.param_groups]


class AppliedGradients:
    """Tracks which gradients an optimizer has applied.

    A loop may step before its backward pass, so a gradient counts as applied only if it is unchanged since the step.
    """

    def __init__(self, optimizers: Mapping[str, torch.optim.Optimizer]) -> None:
        # A wrapper that has not run `Optimizer.__init__` takes no hooks, so its gradients are always saved.
        self._optimizers = {
            name: each for name, each in optimizers.items() if "_optimizer_step_post_hooks" in vars(each)
        }
        self._at_step: dict[int, dict[int, tuple[weakref.ref[torch.Tensor], int]]] = {}  # by optimizer, then gradient
        self._has_stepped = False
        self._hooks = [each.register_step_post_hook(self._note) for each in self._optimizers.values()]

    def stepped(self, control: ControlGroup) -> set[int]:
        """The ids of the optimizers that have applied their gradients on every rank.

        This is a collective, because the ranks must agree on the optimizers whose gradients they average and save.
        """
        own = {name for name, optimizer in self._optimizers.items() if self._has_applied(optimizer)}
        return {id(self._optimizers[name]) for name in own.intersection(*control.exchange(own))}

    def is_accumulating(self) -> bool:
        """Whether gradients are waiting, and no optimizer has stepped since `begin_step`."""
        return not self._has_stepped and not all(map(self._has_applied, self._optimizers.values()))

    def begin_step(self) -> None:
        self._has_stepped = False

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    @uncompiled
    def _note(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self._has_stepped = True
        self._at_step[id(optimizer)] = {id(each): (weakref.ref(each), _version(each)) for each in _gradients(optimizer)}

    def _has_applied(self, optimizer: torch.optim.Optimizer) -> bool:
        noted = self._at_step.get(id(optimizer), {})

        def is_untouched(gradient: torch.Tensor) -> bool:
            reference, version = noted.get(id(gradient), (lambda: None, None))
            return reference() is gradient and version == _version(gradient)

        return all(is_untouched(each) or _is_zero(each) for each in _gradients(optimizer))


def _laid_out_like(parameter: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """A fused optimizer takes for granted that gradients and moments lie in memory as their parameter does."""
    is_dense = tensor.layout == parameter.layout == torch.strided and type(tensor) is torch.Tensor
    if not is_dense or tensor.shape != parameter.shape or tensor.stride() == parameter.stride():
        return tensor
    return torch.empty_like(parameter, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def _gradients(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [each.grad for each in trained_by(optimizer) if each.grad is not None]


def _version(gradient: torch.Tensor) -> int:
    """FSDP2 adds to a gradient's shard directly, so only the shard's version shows a change."""
    return local_part(gradient)._version


def _is_zero(gradient: torch.Tensor) -> bool:
    return not gradient.is_sparse and not local_part(gradient).any()


def _mean_over_ranks(
    own: dict[int, torch.Tensor], trained: list[torch.Tensor], control: ControlGroup
) -> dict[int, torch.Tensor]:
    """Average the gradients, which differ between ranks under `no_sync`. The mean resumes alike on any layout."""
    if control.ranks == 1:
        return own
    whole = {index: each for index, each in own.items() if not is_sharded(each)}
    coalesced = {index: each.coalesce() for index, each in whole.items() if each.is_sparse}
    sparse = {index: (each.indices(), each.values()) for index, each in coalesced.items()}
    if len(set(control.exchange(checksum(whole | sparse)))) == 1:
        return own
    everyone = control.exchange((list(whole.keys() - sparse.keys()), sparse))
    dense = sorted({index for indices, _ in everyone for index in indices})  # A rank may not have used a parameter.
    gradients = [whole[index] if index in whole else torch.zeros_like(trained[index]) for index in dense]
    sums = dict(zip(dense, _added_up(gradients, control)))
    for _, theirs in everyone:
        for index, (indices, values) in theirs.items():
            each = torch.sparse_coo_tensor(indices, values, trained[index].shape, check_invariants=True)
            sums[index] = sums[index] + each if index in sums else each
    return own | {index: (total / control.ranks).to(trained[index].dtype) for index, total in sums.items()}


def _added_up(tensors: list[torch.Tensor], control: ControlGroup) -> list[torch.Tensor]:
    """Sum the tensors over the ranks in one all-reduce, so that no rank has to hold the tensors of all ranks."""
    if not tensors:
        return []
    dtype = reduce(torch.promote_types, (each.dtype for each in tensors), torch.float32)
    flat = torch.cat([plain(each).detach().to("cpu", dtype).flatten() for each in tensors])
    control.add_up(torch.view_as_real(flat) if flat.is_complex() else flat)
    return [part.view(each.shape) for part, each in zip(flat.split([each.numel() for each in tensors]), tensors)]
