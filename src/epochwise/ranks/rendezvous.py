"""Lets ranks meet in a store that an earlier attempt of the job has used, as under `torchrun --max_restarts`."""

import contextlib
import secrets
from collections.abc import Iterator, Sequence
from datetime import timedelta

import torch.distributed as dist

from epochwise.order.seeds import derive
from epochwise.ranks.control import wait_until
from epochwise.utils.messages import EpochwiseError, name_ranks


class Handshake:
    """Finds out whether all ranks are present, although an entry in the store may be from a dead process.

    Each rank posts a random word, and counts as present only once it has posted the checksum of all current words. That
    checksum then serves as a prefix that nobody has used in the store.
    """

    def __init__(self, store: "dist.Store", members: Sequence[int], own: int) -> None:
        self._store = store
        self._members = members
        self._own = f"checksum {own}"
        self._words, self._sums = ([f"{kind} {each}" for each in members] for kind in ("word", "checksum"))
        self.checksum = ""
        store.set(self._own, "")
        store.set(f"word {own}", secrets.token_hex(8))

    def is_complete(self) -> bool:
        if not self._store.check(self._words):
            return False
        self.checksum = str(derive(*(word.decode() for word in self._store.multi_get(self._words))))
        self._store.set(self._own, self.checksum)
        return set(self._store.multi_get(self._sums)) == {self.checksum.encode()}

    def absent(self) -> str:
        store = self._store
        silent = [member for member, word in zip(self._members, self._words) if not store.check([word])]
        stale = (member for member, each in zip(self._members, self._sums) if store.get(each) != store.get(self._own))
        return name_ranks(silent or stale)


def register_rendezvous() -> None:
    """Makes `init_process_group(init_method="epochwise://")` work. It is `env://`, but safe after a restart."""
    if dist.is_available():
        with contextlib.suppress(RuntimeError):  # This raises if the package has been imported before.
            dist.register_rendezvous_handler("epochwise", _rendezvous)


def _rendezvous(
    url: str, timeout: timedelta = timedelta(minutes=30), **_: object
) -> Iterator[tuple["dist.Store", int, int]]:
    store, rank, size = next(dist.rendezvous(url.replace("epochwise:", "env:", 1), timeout=timeout))
    handshake = Handshake(dist.PrefixStore("epochwise attempt", store), range(size), rank)
    if not wait_until(handshake.is_complete, timeout.total_seconds()):
        raise EpochwiseError(f"All ranks must join the process group, but {handshake.absent()} did not in {timeout}.")
    # After an error, NCCL sets this key outside any prefix. A later attempt would take it for its own, and abort.
    store.delete_key("exception_dump")
    yield dist.PrefixStore(handshake.checksum, store), rank, size
