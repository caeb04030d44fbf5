"""What is said about pieces. ``address`` is always a worker's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dask_gang._channel.messages import Addressed, Message, Question
from dask_gang._values.memory import Place
from dask_gang._values.pieces import Label, Reference

#: The operation that moves pieces. It is one of Dask's own kind, whose buffers are never copied.
#: A worker serves it, and the scheduler passes it on.
HANDLER = "gang_bulk"
#: Among the sources that have failed, this stands for the owner's memory.
OWNER = ""


class Sources(NamedTuple):
    """Where a worker finds the pieces that their owner has not written to it."""

    #: By their ids: those in the owner's memory, and those that another worker has or is getting.
    places: Mapping[str, Place]
    holders: Mapping[str, str]
    #: The pieces that the worker keeps until `DropPiece`, or until the client ``keeper`` leaves.
    kept: Sequence[str]
    keeper: str | None


# From a host to its owner. ``id`` is the host's, and from the scheduler on that of the listener.
# The answer is None if that has ended. ``host`` is what `memory.host` gives on the worker.


class Supply(Addressed, Question[Sources | None]):
    """The worker needs these pieces, and has tried the sources in ``failed`` in vain."""

    address: str
    host: str | None
    labels: Sequence[Label]
    failed: Sequence[str]


class Collect(Addressed, Question[bool | None]):
    """The worker offers the pieces of a result until the answer. Its reply will be ``ticket``.

    The answer says whether the owner has borrowed the worker's memory.
    """

    address: str
    host: str | None
    reference: Reference
    ticket: str
    #: Where the pieces lie, for an owner that has borrowed before. That saves it a request.
    places: Sequence[Place] | None = None


# To the scheduler


class DropPiece(Message):
    """The scheduler passes it on to the worker."""

    address: str
    piece: str


class AwaitLeaving(Question[None]):
    """The answer comes when this client is not, or no longer, in the cluster."""

    client: str


class PingWorker(Question[bool]):
    """Whether the worker is in the cluster, and its loop runs within so many seconds."""

    address: str
    seconds: float
