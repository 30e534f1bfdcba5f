"""`LMDBRecords` beside a plain `lmdb` loop, on pickled records of about 300 bytes."""

import functools
import pickle
import random
import shutil
import tempfile
from collections import deque

import lmdb

from common import Figure, interleaved, timed
from epochwise import LMDBRecords


def key_of(index):
    return b"%08d" % index


def write(path, count):
    with lmdb.open(path, map_size=2**32) as database, database.begin(write=True) as transaction:
        for index in range(count):
            transaction.put(key_of(index), pickle.dumps({"id": index, "data": bytes(256)}), append=True)


class Plain:
    """The dataset that users write by hand."""

    def __init__(self, path):
        self.database = lmdb.open(path, readonly=True, lock=False, readahead=False)

    def __getitem__(self, index):
        with self.database.begin() as transaction:
            return pickle.loads(transaction.get(key_of(index)))

    def __iter__(self):
        with self.database.begin() as transaction:
            for _, value in transaction.cursor():
                yield pickle.loads(value)


def compare(folder, count):
    write(f"{folder}/ours", count)
    shutil.copytree(f"{folder}/ours", f"{folder}/plain")  # a process can open a path only once
    readers = {
        "plain": Plain(f"{folder}/plain"),
        "key order": LMDBRecords(f"{folder}/ours", pickle.loads),
        "a keys function": LMDBRecords(f"{folder}/ours", pickle.loads, keys=key_of),
    }
    indices = random.choices(range(count), k=100_000)

    def best(work):
        return interleaved(
            {name: functools.partial(timed, functools.partial(work, each)) for name, each in readers.items()}, 7
        )

    in_order = best(lambda reader: deque(reader, maxlen=0))
    at_random = best(lambda reader: deque(map(reader.__getitem__, indices), maxlen=0))
    yield Figure(
        f"{count:,} records in order, rate against a cursor loop",
        in_order["plain"] / in_order["key order"],
        "x",
    )
    for name in ("key order", "a keys function"):
        yield Figure(
            f"{count:,} records at random by {name}, rate against a get loop",
            at_random["plain"] / at_random[name],
            "x",
        )


def measure():
    for count in (100_000, 1_000_000):
        with tempfile.TemporaryDirectory() as folder:
            yield from compare(folder, count)
