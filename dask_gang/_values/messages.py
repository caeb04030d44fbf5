"""The messages about pieces. The field ``address`` is always a worker's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dask_gang._channel.messages import Addressed, Message, Question
from dask_gang._values.memory import Place
from dask_gang._values.pieces import Label, Reference

#: The name of the Dask RPC handler that moves pieces. Unlike our streams, Dask's RPCs do not copy
#: buffers. A worker serves the handler, and the scheduler relays it.
HANDLER = "gang_bulk"
#: Among the sources that have failed, this stands for the owner's memory.
OWNER = ""


class Sources(NamedTuple):
    """Where a worker finds the pieces that their owner has not written to it."""

    #: By the ids of pieces: their places in the owner's memory, and the workers to get others from.
    places: Mapping[str, Place]
    holders: Mapping[str, str]
    #: The pieces that the worker keeps until `DropPiece`, or until the client ``keeper`` leaves.
    kept: Sequence[str]
    keeper: str | None


# From a host, which runs users' code, to its owner. ``id`` is the host's id, which the scheduler
# replaces with that of the owner's listener. The answer is None if the listener has ended. The
# field ``host`` is the worker's machine, as `memory.host` names it.


class Supply(Addressed, Question[Sources | None]):
    """The worker needs these pieces, and has tried the sources in ``failed`` in vain."""

    address: str
    host: str | None
    labels: Sequence[Label]
    failed: Sequence[str]


class Collect(Addressed, Question[bool | None]):
    """Asks the owner to fetch a result's pieces, which the worker keeps until the answer.

    The call's reply will then carry only ``ticket``. The answer says whether the owner has borrowed
    the worker's memory.
    """

    address: str
    host: str | None
    reference: Reference
    ticket: str
    #: Where the pieces are, for an owner that has borrowed before. That saves it a request.
    places: Sequence[Place] | None = None


# To the scheduler


class DropPiece(Message):
    """Tells a worker, through the scheduler, to stop keeping a piece."""

    address: str
    piece: str


class AwaitLeaving(Question[None]):
    """The answer comes when this client is not, or no longer, in the cluster."""

    client: str


class PingWorker(Question[bool]):
    """Asks whether the worker is in the cluster, and answers a ping within ``seconds``."""

    address: str
    seconds: float
