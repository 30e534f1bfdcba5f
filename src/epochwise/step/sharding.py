"""Networks whose parameters are spread over the ranks."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, cast

import torch

from epochwise.utils.code import loaded
from epochwise.utils.walk import overridden

if TYPE_CHECKING:
    from torch.distributed.fsdp import FSDPModule


def fsdp_modules(networks: Sequence[torch.nn.Module]) -> list[torch.nn.Module]:
    kind = loaded("torch.distributed.fsdp", "FSDPModule")
    return list(dict.fromkeys(each for network in networks for each in network.modules() if isinstance(each, kind)))


def unknown_wrapper(networks: Sequence[torch.nn.Module]) -> str | None:
    """The name of a wrapper under which gradients cannot be weighed, as autograd does not run on its `parameters()`."""
    kinds = loaded("torch.distributed.fsdp", "FullyShardedDataParallel"), loaded("deepspeed", "DeepSpeedEngine")
    return next((type(x).__name__ for network in networks for x in network.modules() if isinstance(x, kinds)), None)


@contextlib.contextmanager
def kept_whole(networks: Sequence[torch.nn.Module]) -> Iterator[None]:
    """Gather FSDP2's parameters once. Then ranks can evaluate at their own pace, on any number of windows."""
    modules = cast(list["FSDPModule"], fsdp_modules(networks))
    with contextlib.ExitStack() as stack:
        for module in modules:
            module.unshard()
            stack.callback(module.reshard)
            for group in _parameter_groups(module):
                stack.enter_context(overridden(group, {"reshard": lambda: None}))
        yield


def _parameter_groups(module: "FSDPModule") -> list[object]:
    state = module._get_fsdp_state()
    return getattr(state, "_fsdp_param_groups", None) or list(filter(None, [state._fsdp_param_group]))
