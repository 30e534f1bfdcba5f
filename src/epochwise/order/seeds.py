"""Seeds and checksums that are the same in every process."""

from hashlib import blake2b

_MASK = 2**63 - 1  # a result must fit a signed 64-bit tensor


def derive(*parts: int | str) -> int:
    """Hash the parts into one number. Adding them would give (epoch 1, record 2) the seed of (2, 1)."""
    digest = blake2b(repr(parts).encode(errors="backslashreplace"), digest_size=8).digest()
    return int.from_bytes(digest, "little") & _MASK


def fold(fingerprint: int, position: int, identity: str) -> int:
    """Add one record to the fingerprint of a pass. The result depends on the order but not on the batch size."""
    return (fingerprint + derive(position, identity)) & _MASK
