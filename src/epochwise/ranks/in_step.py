"""The exchanges inside a step, for BatchNorm and losses. Each says what it is for, so ranks never mix two of them.

    frame:  checksum of the purpose and the size | the purpose, as text | the tensor, if it fits

Gloo needs frames of one size on all ranks, even from ranks that have come for different purposes. So the size depends
only on what the ranks have agreed on before: it is the size that followed the previous exchange the last time.
"""

from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist

from epochwise.order.seeds import derive
from epochwise.ranks.control import ControlGroup
from epochwise.utils.messages import EpochwiseError

T = TypeVar("T")

_CHECKSUM, _HEADER, _COUNT = 8, 192, 8
_LEAST, _MOST = 64, 2**16  # bytes of a tensor in a frame


class StepChannel:
    """The exchanges inside the steps of one run."""

    def __init__(self, group: ControlGroup, device_group: dist.ProcessGroup | None = None) -> None:
        self.device_group = device_group  # the user's group, if it can carry tensors that are on an accelerator
        self.rank = group.rank
        self.ranks = group.ranks
        self.step = 0
        self._group = group
        self._previous = ""
        self._room_after: dict[str, int] = {}

    def gather(self, purpose: str, tensor: torch.Tensor) -> torch.Tensor:
        """Every rank's tensor of one shape, stacked."""
        return self.gather_with_count(purpose, tensor, 0)[0]

    def gather_with_count(self, purpose: str, tensor: torch.Tensor, count: int) -> tuple[torch.Tensor, list[int]]:
        """As `gather`, and every rank's count. Counts stay on the host, so using one never waits for a GPU."""
        count_bytes = np.array([count], np.int64).view(np.uint8)
        own = tensor.detach().resolve_conj().contiguous()
        # The tensor travels as bytes, because NCCL and numpy lack some dtypes.
        data = own.as_strided((own.numel(),), (1,)).view(torch.uint8)
        if own.is_cpu or self.device_group is None or not own.numel():
            rows = self.send(purpose, np.concatenate([count_bytes, data.cpu().numpy()]))()
            everyone = torch.from_numpy(rows[:, _COUNT:].flatten()).to(own.device)
        else:
            rows = self.send(f"{purpose} ({own.nbytes} bytes)", count_bytes)()
            everyone = data.new_empty(self.ranks * data.numel())
            dist.all_gather(list(everyone.chunk(self.ranks)), data, self.device_group)
        counts = rows[:, :_COUNT].flatten().view(np.int64).tolist()
        shape = (self.ranks, *own.shape)
        return everyone.view(own.dtype).view(shape) if own.numel() else own.new_empty(shape), counts

    def exchange(self, purpose: str, value: T) -> list[T]:
        """Every rank's value, of any size."""
        self.send(purpose, np.empty(0, np.uint8))()  # This checks that all ranks have come for the same purpose.
        return self._group.exchange(value)

    def send(self, purpose: str, data: np.ndarray) -> Callable[[], np.ndarray]:
        """Send bytes, and return a function that waits for a row from each rank.

        For more than 64 bytes, call that function at once: data that does not fit the frame is sent by it, in a second
        round.
        """
        room = self._room_after.get(self._previous, _LEAST)
        self._room_after[self._previous] = max(len(data), _LEAST) if len(data) <= _MOST else _LEAST
        self._previous = purpose
        described = f"{purpose} in step {self.step}"
        frame = np.zeros(_HEADER + room, np.uint8)
        header = derive(described, len(data)).to_bytes(_CHECKSUM, "little") + f"{described}, {len(data)} bytes".encode()
        frame[: min(len(header), _HEADER)] = np.frombuffer(header[:_HEADER], np.uint8)
        if len(data) <= room:
            frame[_HEADER : _HEADER + len(data)] = data
        sent = self._group.post(frame)

        def receive() -> np.ndarray:
            frames = self._group.collect(sent, f"in {described}")
            if (frames[:, :_CHECKSUM] != frame[:_CHECKSUM]).any():
                raise self._mix_up(frames)
            if len(data) <= room:
                return frames[:, _HEADER : _HEADER + len(data)]
            return self._group.collect(self._group.post(data), f"in {described}")

        return receive

    def _mix_up(self, frames: np.ndarray) -> EpochwiseError:
        ranks: dict[str, list[int]] = {}
        for rank, frame in enumerate(frames):
            ranks.setdefault(frame[_CHECKSUM:_HEADER].tobytes().rstrip(b"\0").decode(errors="replace"), []).append(rank)
        found = "; ".join(f"{self._group.name(each)} is at {purpose}" for purpose, each in ranks.items())
        return EpochwiseError(
            f"All ranks must run the same BatchNorm layers and global losses in the same order, but {found}. Run every "
            "such layer on every rank, if need be on an empty tensor. That must come from the graph, as x[mask] "
            "does, and its output must reach the loss. For a pass on one rank alone, call eval() first."
        )
