"""The tar example's reader against a real S3 server on loopback, which goes away in mid-epoch."""

import functools
import json
import socket
import sys
import threading

import pytest
from ignite.engine import Events
from monai.data import DataLoader

from epochwise import PipelineHandler, Stream
from support.launching import ROOT, python, start
from support.ranks import free_port, run_alone, wait_for
from support.toys import echo, flat, watch, write_tars

sys.path.insert(0, str(ROOT / "examples"))
pytestmark = pytest.mark.slow

# moto keeps its objects in memory, so the server stores the folder's files before it listens.
SERVER = """
import pathlib, sys, threading
from moto.core import DEFAULT_ACCOUNT_ID
from moto.s3.models import s3_backends
from moto.server import ThreadedMotoServer

store = s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
store.create_bucket("scans", "us-east-1")
for path in pathlib.Path(sys.argv[2]).glob("*.tar"):
    store.put_object("scans", path.name, path.read_bytes())
ThreadedMotoServer("127.0.0.1", int(sys.argv[1]), verbose=False).start()
threading.Event().wait()
"""


def options_for(port):
    """With keys and a region, the client asks no other host for them."""
    client = {"client_kwargs": {"region_name": "us-east-1"}, "config_kwargs": {"retries": {"max_attempts": 0}}}
    return {"key": "test", "secret": "test", "endpoint_url": f"http://127.0.0.1:{port}", **client}


class Server:
    def __init__(self, folder):
        self.folder, self.port = folder, free_port()

    def start(self):
        self.process = start("-c", "import logging; logging.disable()" + SERVER, self.port, self.folder)
        wait_for(self.listens)

    def listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def stop(self):
        self.process.kill()
        self.process.communicate()


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    server = Server(tmp_path)
    yield server
    server.stop()


def read_noting_openings(folder, options, shard):
    from tar_shards import read

    with open(folder / "opened", "a") as log:
        print(shard, file=log)
    return read(shard, **options)


def read_through_an_outage(folder, port):
    options = options_for(port) | {"default_block_size": 10240, "default_cache_type": "none"}
    read = functools.partial(read_noting_openings, folder, options)
    shards = [f"s3://scans/{shard}.tar" for shard in range(4)]
    stream = Stream.from_shards(shards, read, lambda sample: int(sample["cls"]), shuffle=4, lanes=2, retries=8)
    engine = echo(PipelineHandler())
    seen = watch(engine)

    @engine.on(Events.ITERATION_COMPLETED(once=3))
    def wait_for_the_outage():
        (folder / "reading").touch()
        wait_for((folder / "down").exists)

    engine.run(DataLoader(stream, batch_size=4, num_workers=2))
    return flat(seen[0])


def test_nothing_is_lost_or_repeated_when_the_server_stops_and_starts(tmp_path, server):
    write_tars(tmp_path, [range(start, start + 60) for start in range(0, 240, 60)])
    server.start()

    def disturb():
        wait_for((tmp_path / "reading").exists)
        server.stop()
        (tmp_path / "down").touch()
        wait_for(lambda: len((tmp_path / "opened").read_text().split()) > 4)
        server.start()

    outage = threading.Thread(target=disturb)
    outage.start()
    try:
        assert sorted(run_alone(read_through_an_outage, tmp_path, server.port, seconds=150)) == list(range(240))
    finally:
        outage.join()
    assert len((tmp_path / "opened").read_text().split()) > 4


def test_the_example_takes_an_s3_url(server, monkeypatch):
    server.start()
    monkeypatch.setenv("FSSPEC_S3", json.dumps(options_for(server.port)))
    assert python("examples/tar_shards.py", "s3://scans/shards", seconds=150).count("'records': 136") == 3
