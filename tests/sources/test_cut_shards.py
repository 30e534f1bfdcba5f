"""A shard that fails or stops short is read again, or it is an error. A size that is only wrong loses nothing."""

import contextlib
import http.server
import pathlib
import tarfile
import threading
import urllib.request

import fsspec
import pytest
import requests
from torch.utils.data import DataLoader

from epochwise import PipelineHandler, Stream
from support.toys import batches_of, flat, outcome, plain, write_tars

EVERYTHING = list(range(20))
INSIDE_HEADER, BEFORE_HEADER = 10 * 1024 + 100, 10 * 1024  # Each record takes a header and a block.


def numbers_in(file):
    with tarfile.open(fileobj=file, mode="r|*") as archive:
        for member in archive:
            assert type(member) is tarfile.TarInfo
            yield int(archive.extractfile(member).read())


def read_file(path):
    with open(path, "rb") as file:
        yield from numbers_in(file)


def read_with_fsspec(url):
    with fsspec.open(url, block_size=0) as file:
        yield from numbers_in(file)


def read_with_requests(url):
    with requests.Session() as session:
        session.trust_env = False
        with session.get(url, stream=True, timeout=10) as response:
            response.raise_for_status()
            yield from numbers_in(response.raw)


def read_with_urllib(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=10) as response:
        yield from numbers_in(response)


@pytest.fixture
def tar(tmp_path):
    return pathlib.Path(write_tars(tmp_path, [EVERYTHING])[0])


@contextlib.contextmanager
def serving(body, faults):
    """A server on loopback that spends one of the faults on each request, until none is left."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self, status=200):
            self.send_response(status)
            self.send_header("Content-Length", str(len(body) if status == 200 else 0))
            self.end_headers()

        def do_GET(self):
            fault = faults.pop(0) if faults else None
            self.do_HEAD(503 if fault == "busy" else 200)
            self.wfile.write({"busy": b"", "cut": body[:INSIDE_HEADER], None: body}[fault])

        def log_message(self, *args):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/0.tar"
        finally:
            server.shutdown()


def epochs_of(stream, epochs=1, workers=0):
    def run():
        return flat(map(plain, batches_of(DataLoader(stream, num_workers=workers), PipelineHandler(), epochs=epochs)))

    return outcome(run)


@pytest.mark.parametrize("read", [read_with_fsspec, read_with_requests, read_with_urllib])
@pytest.mark.parametrize("fault", ["busy", "cut"])
def test_a_failure_over_http_is_retried(tar, read, fault):
    faults = [fault]
    with serving(tar.read_bytes(), faults) as url:
        assert epochs_of(Stream.from_shards([url], read, retries=3)) == (EVERYTHING, [])
    assert faults == []


@pytest.mark.parametrize(("length", "lanes", "workers"), [(INSIDE_HEADER, None, 1), (BEFORE_HEADER, 1, 0)])
def test_a_cut_tar_is_an_error_unless_it_has_the_size_that_was_given(tar, length, lanes, workers):
    tar.write_bytes(tar.read_bytes()[:length])
    error, _ = epochs_of(Stream.from_shards([tar], read_file, sizes=[20], lanes=lanes), workers=workers)
    assert "cut off after 10 of 20 records" in error
    error, _ = epochs_of(Stream.from_shards([tar], read_file, lanes=lanes), workers=workers)
    assert "without the mark of its end" in error
    assert epochs_of(Stream.from_shards([tar], read_file, sizes=[10])) == (EVERYTHING[:10], [])


@pytest.mark.parametrize("lanes", [None, 1])
def test_a_shard_that_is_shorter_than_in_an_earlier_pass_is_an_error(tar, lanes):
    def read_and_cut(path):
        yield from read_file(path)
        tar.write_bytes(tar.read_bytes()[:INSIDE_HEADER])

    assert "cut off after 10 of 20" in epochs_of(Stream.from_shards([tar], read_and_cut, lanes=lanes), epochs=2)[0]
    lengths = [20, 10]
    stream = Stream.from_shards(["lines"], lambda shard: range(lengths.pop(0)), lanes=lanes)
    assert "ends after 10 records, but an earlier pass found 20" in epochs_of(stream, epochs=2)[0]


def test_a_size_that_is_too_large_loses_nothing(tar):
    assert epochs_of(Stream.from_shards([tar], read_file, sizes=[50])) == (EVERYTHING, [])
    found, said = epochs_of(Stream.from_shards([20], range, sizes=[50], retries=1), epochs=2)
    assert found == EVERYTHING * 2
    assert ["ends after 20 records, but sizes= gives it 50" in text for text in said] == [True]


def test_sizes_of_other_shards_prove_nothing():
    def restart():
        return Stream.from_shards([3], range)

    found = outcome(batches_of, Stream.from_shards([5], range), PipelineHandler(restart), epochs=2)
    assert found == ([0, 1, 2, 3, 4, 0, 1, 2], [])


@pytest.mark.parametrize(
    ("again", "expected", "warns"),
    [
        ([0, 1, 0, 1], [0, 1, 0, 1], False),  # Records may be equal.
        ([1, 0, 2, 3], [0, 1, 2, 3], True),
        ([8, 9, 2, 3], [0, 1, 2, 3], True),
        ([3, 2, 1, 0], None, None),
    ],
)
def test_a_shard_that_comes_in_another_order_after_a_failure(again, expected, warns):
    openings = []

    def read(shard):
        openings.append(shard)
        yield from again if len(openings) > 1 else [0, 1]
        if len(openings) == 1:
            raise ConnectionError

    loader = DataLoader(Stream.from_shards(["only"], read, retries=2))
    found, said = outcome(lambda: flat(map(plain, batches_of(loader, PipelineHandler()))))
    if expected is None:
        assert "its record 2 is one that it has given before" in found
    else:
        assert found == expected
        assert ["gave other records" in text for text in said] == [True] * warns
    assert len(openings) == 2
