"""A small LMDB database."""

import lmdb

N = 43


def write(path, *, subdir=True):
    with lmdb.open(str(path), subdir=subdir, map_size=2**24) as database, database.begin(write=True) as transaction:
        for number in range(N):
            transaction.put(str(number).encode(), str(number).encode())
        for bookkeeping in (b"__len__", b"15_notes", b"!first"):
            transaction.put(bookkeeping, b"not a number")
    return path
