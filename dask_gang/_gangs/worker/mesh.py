"""A rank's sockets to its peers. The rank's own thread uses them directly, with no event loop."""

from __future__ import annotations

import selectors
import socket
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress

from dask_gang._dask.comms import close_in_children

#: A connected socket, and what has been read from it already.
Connection = tuple[socket.socket, bytes]

#: An exchange calls its ``on_idle`` whenever this many seconds pass without any traffic.
_IDLE = 0.05


class PeerLost(Exception):
    """The connection to a peer has broken. The argument is the peer's index."""


class Mesh:
    def __init__(self, id: str) -> None:
        self.id = id
        self._sockets: dict[int, socket.socket] = {}
        self._unread: dict[int, memoryview] = {}
        self._selector = selectors.DefaultSelector()

    def add(self, peer: int, connection: Connection) -> None:
        self._sockets[peer], self._unread[peer] = connection[0], memoryview(connection[1])
        connection[0].setblocking(False)
        close_in_children(connection[0])

    def has(self, peer: int) -> bool:
        """Whether the peer is still connected. Its process may have ended since the last run."""
        if (connection := self._sockets.get(peer)) is None:
            return False
        with suppress(OSError):
            try:
                if connection.recv(1, socket.MSG_PEEK):
                    return True
            except BlockingIOError:
                return True
        self._sockets.pop(peer).close()
        return False

    def close(self) -> None:
        self._selector.close()
        while self._sockets:
            self._sockets.popitem()[1].close()

    def exchange(
        self,
        sources: Mapping[int, Sequence[memoryview]],
        targets: Mapping[int, Iterator[memoryview]],
        on_idle: Callable[[], object],
    ) -> None:
        """Send each peer its ``sources`` and fill its ``targets``, all at once to avoid deadlock.

        The next target is asked for only when the last is full, so its size may depend on that.
        """
        flows = {
            peer: _Flow(sources.get(peer, ()), targets.get(peer, iter(())))
            for peer in {*sources, *targets}
        }
        ready, watched = list(flows), dict[int, int]()
        while True:
            for peer in ready:
                events, before = self._advance(peer, flows[peer]), watched.pop(peer, 0)
                if before and events != before:
                    self._selector.unregister(self._sockets[peer])
                if events and events != before:
                    self._selector.register(self._sockets[peer], events, peer)
                if events:
                    watched[peer] = events
            if not watched:
                return
            if not (ready := [key.data for key, _ in self._selector.select(_IDLE)]):
                on_idle()

    def _advance(self, peer: int, flow: _Flow) -> int:
        """Send and receive what does not block. Return the selector events that the rest needs."""
        connection, sources, events = self._sockets[peer], flow.sources, 0
        try:
            try:
                while sources:
                    if (count := connection.send(sources[0])) < len(sources[0]):
                        sources[0] = sources[0][count:]
                    else:
                        sources.popleft()
            except BlockingIOError:
                events = selectors.EVENT_WRITE
            while flow.target is not None:
                if not flow.target:
                    flow.target = next(flow.targets, None)
                else:
                    flow.target = flow.target[self._read(peer, flow.target) :]
        except BlockingIOError:
            events |= selectors.EVENT_READ
        except OSError as error:
            raise PeerLost(peer) from error
        return events

    def _read(self, peer: int, target: memoryview) -> int:
        if unread := self._unread[peer]:
            count = min(len(unread), len(target))
            target[:count], self._unread[peer] = unread[:count], unread[count:]
        elif not (count := self._sockets[peer].recv_into(target)):
            raise ConnectionResetError("it has closed the connection")
        return count


class _Flow:
    """What is left to send to one peer, and to receive from it."""

    __slots__ = ("sources", "target", "targets")

    def __init__(self, sources: Sequence[memoryview], targets: Iterator[memoryview]) -> None:
        self.sources = deque(filter(len, sources))
        self.targets = targets
        self.target = next(targets, None)
