"""What is said about pieces. ``address`` is always the worker's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from dask_gang._bulk.packing import Label, Reference
from dask_gang._channel.messages import Addressed, Message, Question

#: The operation that moves pieces. It is one of Dask's own kind, whose buffers are never copied.
#: A worker serves it, and the scheduler passes it on.
HANDLER = "gang_bulk"

# From a host to its owner. ``id`` is the host's, and from the scheduler on that of the listener.
# The answer is None if that has ended.


class Supply(Addressed, Question[Mapping[str, str] | None]):
    """The worker needs these pieces. The answer has those that it is to get from another worker."""

    address: str
    labels: Sequence[Label]
    #: Whether it may name other workers, which it may not after one of those has failed.
    may_refer: bool


class Collect(Addressed, Question[bool | None]):
    """The worker offers the pieces of a result until the answer. Its reply will be ``ticket``."""

    address: str
    reference: Reference
    ticket: str


# From a client, through the scheduler, to a worker


class DropPiece(Message):
    address: str
    piece: str


# About clients for which workers keep pieces


class KeepsPieces(Message):
    pass


class KeeperLeft(Message):
    keeper: str
