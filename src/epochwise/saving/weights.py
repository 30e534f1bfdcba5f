"""The weights that an inference runs with. Its progress holds their checksums, so that no two models' results mix."""

from collections.abc import Collection, Iterable
from pathlib import Path

import torch
from torch.nn.parameter import is_lazy

from epochwise.saving.parts import checksum
from epochwise.utils.messages import EpochwiseError
from epochwise.utils.tensors import is_sharded


def weights_in(*things: object) -> list[torch.Tensor]:
    """The parameters and buffers of the modules among the things."""
    modules = (each for each in things if isinstance(each, torch.nn.Module))
    return [each for module in modules for each in (*module.parameters(), *module.buffers())]


def checksums_of(values: Iterable[object]) -> set[int]:
    """A checksum for each tensor among the values. For sharded ones, it is a collective."""
    tensors = (each for each in values if isinstance(each, torch.Tensor) and not is_lazy(each) and not each.is_meta)
    return {checksum(getattr(each.detach(), "full_tensor")() if is_sharded(each) else each) for each in tensors}  # noqa: B009


def require_same_weights(now: set[int], saved: Collection[int] | None, folder: Path, more: str = "") -> None:
    if saved and (others := now.difference(saved)):
        raise EpochwiseError(
            f"All results of an inference must come from the same weights, but {len(others)} of this job's tensors are "
            f"not among those that the progress in {folder} was made with. Give the new weights another directory."
            + more
        )
