"""The operators whose CPU kernels do not do what CUDA's do."""

import functools

import torch

_aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")


def _dropout(values, probability, train):
    """The CPU's kernel would draw from the CPU's generator."""
    kept = torch.empty_like(values, dtype=torch.float32).bernoulli_(1 - probability).bool()
    return values * kept / (1 - probability), kept


def _like(tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)


def _softmax(operator, values, axis, half_to_float):
    """Only CUDA's kernel takes float16 and gives float32, which autocast asks for."""
    values = values.float() if half_to_float else values
    return operator.out(values, axis, False, out=_like(values))


def _softmax_backward(operator, name_of_result, gradient, output, axis, dtype):
    return operator.out(gradient, output, axis, output.dtype, **{name_of_result: _like(output)}).to(dtype)


_KERNELS = {
    "native_dropout": _dropout,
    "_softmax": functools.partial(_softmax, _aten._softmax),
    "_log_softmax": functools.partial(_softmax, _aten._log_softmax),
    "_softmax_backward_data": functools.partial(_softmax_backward, _aten._softmax_backward_data, "grad_input"),
    "_log_softmax_backward_data": functools.partial(_softmax_backward, _aten._log_softmax_backward_data, "out"),
}
for _name, _kernel in _KERNELS.items():
    _library.impl(_name, _kernel, "CUDA")
