"""The exchanges inside a step, for BatchNorm and losses. Each says what it is for, so ranks never mix two of them.

    frame:  checksum of the text | the purpose and the size, as text | a count | the tensor, if it fits

Gloo needs frames of one size on all ranks, even from ranks that have come for different purposes. So the size depends
only on what the ranks have agreed on before: it is the size that followed the previous exchange the last time.
"""

import contextlib
import struct
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist

from epochwise.formats.codec import byte_view, raw_bytes
from epochwise.ranks.control import ControlGroup
from epochwise.utils.distributed import collectives_begun
from epochwise.utils.messages import EpochwiseError

T = TypeVar("T")

_HEADER = struct.Struct("<I180sq")
_LEAST, _MOST = 64, 2**16  # bytes of a tensor in a frame


class StepChannel:
    """The exchanges inside the steps of one run."""

    def __init__(self, group: ControlGroup, device_group: dist.ProcessGroup | None = None) -> None:
        self.device_group = device_group  # the user's group, if it can carry tensors that are on an accelerator
        self.rank = group.rank
        self.ranks = group.ranks
        self.step = 0
        self.device_collectives = 0  # how many epochwise has run in that group
        self._group = group
        self._previous = ""
        self._room_after: dict[str, int] = {}

    def gather(self, purpose: str, tensor: torch.Tensor) -> torch.Tensor:
        """Every rank's tensor of one shape, stacked."""
        return self.gather_with_count(purpose, tensor, 0)[0]

    def gather_with_count(self, purpose: str, tensor: torch.Tensor, count: int) -> tuple[torch.Tensor, list[int]]:
        """As `gather`, and every rank's count. Counts stay on the host, so using one never waits for a GPU."""
        shape = (self.ranks, *tensor.shape)
        # The tensor travels as bytes, because NCCL and numpy lack some dtypes.
        if tensor.is_cpu or self.device_group is None or not tensor.numel():
            data, counts = self.send(purpose, raw_bytes(tensor).tobytes(), count)()
            if not data:
                return tensor.new_empty(shape), counts
            everyone = torch.frombuffer(data, dtype=tensor.dtype).view(shape)
            return everyone if tensor.is_cpu else everyone.to(tensor.device), counts
        _, counts = self.send(f"{purpose} ({tensor.nbytes} bytes)", b"", count)()
        everyone = tensor.new_empty(shape)
        with self.on_device_group() as group:
            dist.all_gather(list(byte_view(everyone).chunk(self.ranks)), byte_view(tensor), group)
        return everyone, counts

    @contextlib.contextmanager
    def on_device_group(self) -> Iterator[dist.ProcessGroup]:
        """Count the collectives in the block as those of epochwise, so that they are not taken for the user's."""
        assert self.device_group is not None
        before = collectives_begun([self.device_group])
        yield self.device_group
        self.device_collectives += collectives_begun([self.device_group]) - before

    def exchange(self, purpose: str, value: T) -> list[T]:
        """Every rank's value, of any size."""
        self.send(purpose, b"")()  # This checks that all ranks have come for the same purpose.
        return self._group.exchange(value)

    def send(self, purpose: str, data: bytes, count: int = 0) -> Callable[[], tuple[bytearray, list[int]]]:
        """Send bytes and a count. Returns a function that waits for the bytes of all ranks, joined, and their counts.

        For more than 64 bytes, call that function at once: data that does not fit the frame is sent by it, in a second
        round.
        """
        room = self._room_after.get(self._previous, _LEAST)
        self._room_after[self._previous] = max(len(data), _LEAST) if len(data) <= _MOST else _LEAST
        self._previous = purpose
        fits = len(data) <= room
        described = f"{purpose} in step {self.step}"
        text = f"{described}, {len(data)} bytes".encode()
        checksum = zlib.crc32(text)  # The header may hold only the start of a long text.
        frame = _HEADER.pack(checksum, text, count) + (data if fits else b"").ljust(room, b"\0")
        sent = self._group.post(_as_row(frame))

        def receive() -> tuple[bytearray, list[int]]:
            frames = self._group.collect(sent, f"in {described}").tobytes()
            starts = range(0, len(frames), len(frame))
            checksums, texts, counts = zip(*(_HEADER.unpack_from(frames, start) for start in starts))
            if len({*zip(checksums, texts)}) > 1:
                raise self._mix_up(texts)
            if fits:
                pieces = (frames[start + _HEADER.size : start + _HEADER.size + len(data)] for start in starts)
                return bytearray().join(pieces), list(counts)
            return bytearray(self._group.collect(self._group.post(_as_row(data)), f"in {described}")), list(counts)

        return receive

    def _mix_up(self, texts: Sequence[bytes]) -> EpochwiseError:
        ranks: dict[str, list[int]] = {}
        for rank, text in enumerate(texts):
            ranks.setdefault(text.rstrip(b"\0").decode(errors="replace"), []).append(rank)
        found = "; ".join(f"{self._group.name(each)} is at {purpose}" for purpose, each in ranks.items())
        if all(purpose.startswith("step_loss") for purpose in ranks):
            return EpochwiseError(
                f"All ranks must call step_loss in the same steps, but {found}. Call it on every rank, also on one "
                "that runs a filler."
            )
        return EpochwiseError(
            f"All ranks must run the same BatchNorm layers and global losses in the same order, but {found}. Run every "
            "such layer on every rank, if need be on an empty tensor. That must come from the graph, as x[mask] "
            "does, and its output must reach the loss. For a pass on one rank alone, call eval() first."
        )


def _as_row(data: bytes) -> np.ndarray:
    return np.frombuffer(bytearray(data), np.uint8)  # Torch wants an array that it may write to.
