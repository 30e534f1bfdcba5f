"""Networks whose parameters are spread over the ranks."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from epochwise.utils.walk import overridden

# Gradients cannot be weighed under these wrappers, because autograd does not run on their `parameters()`.
_UNKNOWN = ("FullyShardedDataParallel", "DeepSpeedEngine")


def fsdp_modules(networks: Sequence[torch.nn.Module]) -> list[Any]:
    # Importing FSDP takes a second, and a job that uses it has done so already.
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    return list(dict.fromkeys(each for network in networks for each in network.modules() if isinstance(each, kind)))


def unknown_wrapper(networks: Sequence[torch.nn.Module]) -> str | None:
    names = (base.__name__ for network in networks for each in network.modules() for base in type(each).__mro__)
    return next((name for name in names if name in _UNKNOWN), None)


@contextlib.contextmanager
def kept_whole(networks: Sequence[torch.nn.Module]) -> Iterator[None]:
    """Gather FSDP2's parameters once. Then ranks can evaluate at their own pace, on any number of windows."""
    modules = fsdp_modules(networks)
    with contextlib.ExitStack() as stack:
        for module in modules:
            module.unshard()
            stack.callback(module.reshard)
            for group in _parameter_groups(module):
                stack.enter_context(overridden(group, {"reshard": lambda: None}))
        yield


def _parameter_groups(module: Any) -> list[Any]:
    state = module._get_fsdp_state()
    return getattr(state, "_fsdp_param_groups", None) or list(filter(None, [state._fsdp_param_group]))
