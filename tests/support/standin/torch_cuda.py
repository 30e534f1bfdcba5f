"""The functions of `torch.cuda`, which a CPU build has only as stubs that raise."""

import contextlib
from types import SimpleNamespace

import torch

from support.standin.library import native

_GENERATORS = (torch.Generator(), torch.Generator())
_PROPERTIES = SimpleNamespace(name="stand-in", major=8, minor=0, total_memory=2**32)


def _index_of(device=None):
    index = device if isinstance(device, int | None) else torch.device(device).index
    return native.standin_current_device() if index is None else index


def _exchange_device(index):
    before = native.standin_current_device()
    if index >= 0:
        native.standin_set_device(index)
    return before


def _stream_of(device=None):
    return torch.Stream(device=f"cuda:{_index_of(device)}")


def _returning(value):
    return lambda *args, **kwargs: value


def _clone_storage(storage):
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).clone().untyped_storage()


vars(torch.cuda).update(
    is_available=_returning(True),
    is_bf16_supported=_returning(True),
    device_count=_returning(len(_GENERATORS)),
    get_device_capability=_returning((_PROPERTIES.major, _PROPERTIES.minor)),
    get_device_properties=_returning(_PROPERTIES),
    default_generators=_GENERATORS,
    # Starting CUDA.
    init=_returning(None),
    _lazy_init=_returning(None),
    _lazy_call=lambda call, **_: call(),
    _initialized=True,
    is_initialized=lambda: bool(native.standin_has_been_used() and not native.standin_is_bad_fork()),
    _is_in_bad_fork=lambda: bool(native.standin_is_bad_fork()),
    # The current device.
    current_device=_index_of,
    set_device=lambda device: native.standin_set_device(_index_of(device)),
    _exchange_device=_exchange_device,
    _maybe_exchange_device=_exchange_device,
    # Streams, of which there is one.
    current_stream=_stream_of,
    default_stream=_stream_of,
    Stream=_stream_of,
    stream=contextlib.nullcontext,
    is_current_stream_capturing=_returning(False),
    synchronize=_returning(None),
    empty_cache=_returning(None),
)
for _name in ("_lazy_call", "_lazy_init", "current_device", "device_count", "is_initialized"):
    setattr(torch.cuda.random, _name, getattr(torch.cuda, _name))  # That module has imported the stubs already.
torch.Tensor.record_stream = _returning(None)
torch._C._cuda_getDevice = _index_of
torch.UntypedStorage.clone = _clone_storage
for _index, _generator in enumerate(_GENERATORS):
    torch.ops.standin.set_generator(_index, _generator)
