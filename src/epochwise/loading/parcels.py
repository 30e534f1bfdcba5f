"""A worker process's result on its way to the training process."""

import copy
import pickle
import traceback
from dataclasses import dataclass

import torch

from epochwise.formats.codec import decode, encode
from epochwise.loading.pinning import with_pinned_batch
from epochwise.loading.shared_buffers import ReceivedBuffers, Ticket, WorkerBuffers
from epochwise.sources.tasks import Result
from epochwise.utils.messages import EpochwiseError, causes


@dataclass
class Parcel:
    """A pickled `Result`, with its large tensors in shared memory.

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
        large: list[torch.Tensor] = []
        data = b"".join(encode((result, chain), None, large))
        return cls(data, [(buffers and buffers.hand_over(each)) or _shared(each) for each in large], receiver)

    def open(self) -> Result:
        large = ReceivedBuffers.with_number(self.receiver).redeem(self.large)
        result, chain = decode(self.data, None, outside=large)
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
