"""Seeds and checksums that are the same in every process."""

from collections.abc import Iterable
from hashlib import blake2b
from typing import NamedTuple

_MASK = 2**63 - 1  # a result must fit a signed 64-bit tensor


def derive(*parts: int | str) -> int:
    """Hash the parts into one number. Adding them would give (epoch 1, record 2) the seed of (2, 1)."""
    digest = blake2b(repr(parts).encode(errors="backslashreplace"), digest_size=8).digest()
    return int.from_bytes(digest, "little") & _MASK


class Seeds(NamedTuple):
    """A seed for each global generator. They differ only between presharded ranks that share some of them."""

    python: int
    numpy: int
    torch: int

    @classmethod
    def equal(cls, seed: int) -> "Seeds":
        return cls(seed, seed, seed)

    def derived(self, *parts: int | str) -> "Seeds":
        return Seeds(*(derive(seed, *parts) for seed in self))


def fold(fingerprint: int, start: int, identities: Iterable[str]) -> int:
    """Add records to the fingerprint of a pass. The result depends on the order but not on the batch size."""
    # Each term is `derive(position, identity)`, written out for speed.
    for position, identity in enumerate(identities, start):
        text = f"({position}, {identity!r})".encode("utf-8", "backslashreplace")
        fingerprint += int.from_bytes(blake2b(text, digest_size=8).digest(), "little")
    return fingerprint & _MASK
