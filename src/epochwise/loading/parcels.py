"""How a result travels from a worker process to the training process."""

import copy
import io
import pickle
import traceback
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor

from epochwise.formats.codec import ALSO_IN_NUMPY, decode, encode
from epochwise.loading.pinning import with_pinned_batch
from epochwise.loading.shared_buffers import ReceivedBuffers, Ticket, WorkerBuffers
from epochwise.sources.tasks import Result
from epochwise.utils.messages import EpochwiseError, causes

_LARGE = 2**16  # bytes


@dataclass
class Parcel:
    """A pickled `Result` on its way to the training process, with its large tensors in shared memory.

    The dozens of small tensors in MONAI's metadata go as bytes, because each tensor in shared memory costs a file
    descriptor.
    """

    data: bytes
    large: list[torch.Tensor | Ticket]
    receiver: int  # the number of the training process's `ReceivedBuffers`

    @classmethod
    def of(cls, result: Result, buffers: WorkerBuffers | None, receiver: int) -> "Parcel":
        chain = _portable(result.error)
        result.error = None
        packer = _Packer(file := io.BytesIO())
        try:
            packer.dump((result, chain))
        except (pickle.PicklingError, TypeError, AttributeError, ValueError, RuntimeError) as error:
            raise EpochwiseError(
                f"A batch must be picklable to leave its worker, but it cannot be pickled ({error})."
            ) from None
        large = [(buffers and buffers.hand_over(each)) or _shared(each) for each in packer.large]
        return cls(file.getvalue(), large, receiver)

    def open(self) -> Result:
        large = ReceivedBuffers.with_number(self.receiver).redeem(self.large)
        result, chain = _Unpacker(self.data, large).load()
        result.error = _rebuilt(chain) if chain else None
        return result

    def pin_memory(self) -> Result:
        """torch's pinning thread calls this as soon as the parcel arrives, so the training thread has nothing to do."""
        return with_pinned_batch(self.open())


def _shared(tensor: torch.Tensor) -> torch.Tensor:
    """Move a tensor to shared memory now. If the loader's queue failed to, it would only print that, and hang."""
    if tensor.untyped_storage().nbytes() > 2 * tensor.nbytes:  # Sending a small view would send its whole volume.
        tensor = tensor.clone()
    try:
        return tensor.share_memory_()
    except RuntimeError as error:
        raise EpochwiseError(
            f"A worker hands over its batch through shared memory (/dev/shm), but {tensor.nbytes:,} bytes do not fit "
            f"({error}). Enlarge it (docker run --shm-size=...), free some, or use fewer workers."
        ) from error


def _portable(error: BaseException | None) -> list[tuple[BaseException, str]]:
    """The error and its causes in a form that can be pickled, each with the text of its traceback.

    Pickling drops an error's cause and traceback, and some errors do not survive it at all.
    """
    chain = []
    for each in causes(error) if error else ():
        try:
            twin = pickle.loads(pickle.dumps(copy.copy(each)))
        except Exception:
            twin = RuntimeError(f"{type(each).__name__}: {each}")
        chain.append((twin, "".join(traceback.format_tb(each.__traceback__))))
    return chain


def _rebuilt(chain: list[tuple[BaseException, str]]) -> BaseException:
    for (error, _), (cause, _) in zip(chain, chain[1:]):  # noqa: RUF007
        error.__cause__ = cause
    innermost, where = chain[-1]
    innermost.__context__ = RuntimeError(f"It was raised in a worker process, at:\n{where}")
    innermost.__suppress_context__ = False
    return chain[0][0]


class _Packer(pickle.Pickler):
    """The codec would do, but it calls Python for each key of each trace, which takes longer than the transforms."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=5)
        self.large: list[torch.Tensor] = []

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray and value.dtype == np.float64 and value.nbytes < _LARGE:
            return _array, _fields(value)  # Traces hold many matrices, and numpy's own way takes three times as long.
        if type(value) is MetaTensor:
            return _meta_tensor, (value.as_tensor(), vars(value))
        if type(value) is not torch.Tensor or (value.is_cpu and (value.layout != torch.strided or value.is_quantized)):
            return NotImplemented
        if not value.is_cpu or value.nbytes >= _LARGE:
            self.large.append(value)
            return _large_tensor, (len(self.large) - 1,)
        if value.dtype in ALSO_IN_NUMPY and value.numel() and not value.requires_grad:
            return _small_tensor, _fields(value.numpy(force=True))
        return decode, (b"".join(encode(value, None)), None)


class _Unpacker(pickle.Unpickler):
    def __init__(self, data: bytes, large: list[torch.Tensor]) -> None:
        super().__init__(io.BytesIO(data))
        self._large = large

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._large.__getitem__ if found is _large_tensor else found


def _fields(array: np.ndarray) -> tuple[tuple[int, ...], str, bytes]:
    return array.shape, array.dtype.char, array.tobytes()


def _array(shape: tuple[int, ...], dtype: str, data: bytes) -> np.ndarray:
    return np.ndarray(shape, dtype, bytearray(data))


def _small_tensor(shape: tuple[int, ...], dtype: str, data: bytes) -> torch.Tensor:
    return torch.from_numpy(_array(shape, dtype, data))


def _large_tensor(number: int) -> None:
    """Stands in a pickle for the look-up of a tensor that travels beside it."""


def _meta_tensor(values: torch.Tensor, attributes: dict[str, object]) -> MetaTensor:
    tensor = values.as_subclass(MetaTensor)
    vars(tensor).update(attributes)
    return tensor
