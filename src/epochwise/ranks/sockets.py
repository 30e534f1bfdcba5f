"""Sends small rows between the ranks of one machine over Unix sockets, one for each pair of ranks.

Gloo hands each message from thread to thread, and each of those must wait for a core. Here the calling thread sends
and receives by itself, which matters when the ranks meet at every BatchNorm layer.
"""

import contextlib
import os
import secrets
import select
import socket
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import numpy as np

from epochwise.utils import shortcuts

LARGEST_ROW = 2**15  # bytes. A row is one packet, which must fit the socket's buffer.
_MOST_RANKS = 8  # Each rank sends to every other, so a larger group is better off with a tree.
_WORD_BYTES = 16

_meshes: "weakref.WeakSet[Mesh]" = weakref.WeakSet()


@dataclass
class _Link:
    """The socket to one other rank. No call on it ever blocks."""

    socket: socket.socket
    unsent: deque[bytes] = field(default_factory=deque)  # the rows that the socket had no room for
    due: deque[np.ndarray] = field(default_factory=deque)  # where the other rank's next rows belong
    is_closed: bool = False

    def send(self) -> None:
        while self.unsent:
            try:
                self.socket.send(self.unsent[0], socket.MSG_NOSIGNAL)
            except BlockingIOError:
                return
            except ConnectionError:
                pass  # The other rank has gone. This rank learns of that when a row fails to come.
            self.unsent.popleft()

    def receive(self) -> None:
        while self.due and not self.is_closed:
            try:
                # With MSG_TRUNC the size is that of the packet, so a row that is too long is not taken for a whole one.
                size = self.socket.recv_into(self.due[0].data, 0, socket.MSG_TRUNC)
            except BlockingIOError:
                return
            except ConnectionResetError:
                continue  # The other rank has exited with rows unread. What it had sent can still be read.
            if size == self.due[0].nbytes:
                self.due.popleft()
            else:
                self.is_closed = True


class Mesh:
    """This rank's sockets to all other ranks of a group. Any thread may use it."""

    def __init__(self, rank: int, sockets: dict[int, socket.socket]) -> None:
        self._rank = rank
        self._links = {other: _Link(each) for other, each in sockets.items()}
        self._rounds = 0
        self._lock = threading.RLock()  # A finalizer may use the mesh, in a thread that holds the lock already.
        self.close = weakref.finalize(self, _close, list(sockets.values()))
        self.close.atexit = False
        _meshes.add(self)

    def start_round(self, row: np.ndarray) -> tuple["SocketRound", np.ndarray]:
        """Send this rank's row. Returns what to wait for, and the array that will then hold the rows of all ranks."""
        rows = np.empty((len(self._links) + 1, len(row)), row.dtype)
        rows[self._rank] = row
        packet = row.tobytes()
        with self._lock:
            self._rounds += 1
            for other, link in self._links.items():
                link.unsent.append(packet)
                link.send()
                link.receive()  # A round that nobody waits for must not fill the socket.
                link.due.append(rows[other])
            return SocketRound(self, self._rounds), rows

    def lagging(self, number: int) -> list[_Link]:
        """The links that have yet to send or to receive their row of that round."""
        with self._lock:
            later_rounds = self._rounds - number
            for link in self._links.values():
                link.send()
                link.receive()
            return [each for each in self._links.values() if max(len(each.unsent), len(each.due)) > later_rounds]

    def disconnect(self) -> None:
        """End the waits of all ranks, this one included."""
        for link in self._links.values():
            with contextlib.suppress(OSError):  # Some systems refuse this once the other rank has gone.
                link.socket.shutdown(socket.SHUT_RDWR)


@dataclass
class SocketRound:
    """One round on a mesh, with the methods of torch's `Work`."""

    mesh: Mesh
    number: int

    def is_completed(self) -> bool:
        lagging = self.mesh.lagging(self.number)
        return not lagging or any(link.is_closed for link in lagging)

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        """Raises `RuntimeError` if a rank has gone, or if the round has not arrived in time."""
        deadline = time.monotonic() + timeout.total_seconds()
        while lagging := self.mesh.lagging(self.number):
            if any(link.is_closed for link in lagging):
                raise RuntimeError("A rank has closed its socket.")
            if (seconds_left := deadline - time.monotonic()) <= 0:
                raise RuntimeError("The round has not arrived yet.")
            sockets = select.poll()
            for link in lagging:
                sockets.register(link.socket, select.POLLIN * bool(link.due) | select.POLLOUT * bool(link.unsent))
            sockets.poll(seconds_left * 1000)
        return True


def connect_locally(rank: int, ranks: int, exchange: Callable[[Any], list[Any]]) -> Mesh | None:
    """A mesh if all ranks can reach each other's sockets, and else None. All ranks get the same answer.

    `exchange` returns every rank's value. Connecting is the test of whether the ranks share a machine, because a host's
    name says nothing about containers.
    """
    if ranks > _MOST_RANKS:
        return None
    address = f"\0epochwise-{secrets.token_hex(16)}"  # A name that begins with a zero leaves no file behind.
    word = secrets.token_bytes(_WORD_BYTES)  # Other users can see the address, so a rank proves itself with this.
    sockets: dict[int, socket.socket] = {}
    with contextlib.ExitStack() as listening, contextlib.ExitStack() as unless_linked:
        unless_linked.callback(_close, sockets.values())
        listener = _listen(address, listening)
        everyone = exchange((address, word) if listener else None)
        if listener is None or None in everyone:
            return None
        with contextlib.suppress(OSError):
            for other in range(rank):
                sockets[other] = _call(everyone[other][0], word)
        exchange(None)  # After this, every call that has succeeded is waiting to be accepted.
        _accept(listener, [each for _, each in everyone], sockets)
        if not all(exchange(len(sockets) == ranks - 1)):
            return None
        unless_linked.pop_all()
        return Mesh(rank, sockets)


def _new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)


def _listen(address: str, closing: contextlib.ExitStack) -> socket.socket | None:
    if sys.platform == "linux" and shortcuts.is_on("local_sockets"):
        with contextlib.suppress(OSError):
            listener = closing.enter_context(_new_socket())
            listener.bind(address)
            listener.listen()
            return listener
    return None


def _call(address: str, word: bytes) -> socket.socket:
    with contextlib.ExitStack() as unless_connected:
        caller = unless_connected.enter_context(_new_socket())
        caller.connect(address)
        caller.send(word, socket.MSG_NOSIGNAL)
        unless_connected.pop_all()
        return caller


def _accept(listener: socket.socket, words: list[bytes], sockets: dict[int, socket.socket]) -> None:
    with contextlib.suppress(OSError):  # It raises once nobody is left to accept.
        while True:
            with listener.accept()[0] as caller:
                caller.setblocking(False)
                if (word := caller.recv(_WORD_BYTES)) in words:
                    sockets[words.index(word)] = caller.dup()


def _close(sockets: Iterable[socket.socket]) -> None:
    for each in sockets:
        each.close()


def _close_inherited() -> None:
    """A worker that kept its rank's sockets open would hide that rank's death from the others."""
    for mesh in list(_meshes):
        mesh.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)
