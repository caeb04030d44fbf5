"""What owners, the scheduler and workers say about hosts. ``id`` is the host's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dask.typing import Key

from dask_gang._channel.messages import Addressed, Ended, Message, Problem, Question
from dask_gang._values.pieces import Packed

#: The outcome of a call: a pickled result and "", or a pickled exception and its description. In
#: place of a large result there is a ticket, the string under which the owner has collected it.
Reply = tuple[bytes | str, str]


class Manner(NamedTuple):
    """How an actor runs its calls. In a message it arrives as a plain tuple."""

    #: What `actor_index` gives.
    number: int | None = None
    concurrency: int = 1
    timeout: float | None = None
    #: Whether the ``close()`` of the actor's object is called at the end.
    closes: bool = False


# From the owner, through the scheduler or on a link, to the worker


class OpenActor(Message):
    id: str
    address: str
    label: str
    gang: str | None
    #: None stands for the isolation of the actor's gang, and outside a gang for a thread.
    isolation: str | None = None
    env: Mapping[str, str] | None = None
    manner: Manner = Manner()
    #: The digest of the actor's ``working_dir`` and the id of its pool. None if it uses its gang's.
    code: tuple[str, str] | None = None
    #: The job whose log gets what the actor prints on a thread. The scheduler fills this in.
    job: str | None = None


class RunCall(Message):
    id: str
    data: Packed
    #: The keys of the Dask futures whose values the call needs.
    keys: Sequence[Key]
    #: Whether later calls wait for this one's end, even on an actor that runs several at once.
    barrier: bool = False


class SkipCall(Message):
    id: str
    number: int


class StopHost(Question[None]):
    """Stops a host: no more calls start, and a wait of the running call raises ``problem``.

    An answer shows only that the worker is alive. `HostStopped` says when the code has ended.
    """

    id: str
    problem: Problem | None = None


class GetStack(Question[str]):
    id: str


# From the worker


class Replies(Addressed):
    replies: Sequence[Reply]
    #: The number of the call that each reply answers. A host counts its calls from 0, in the order
    #: of their arrival.
    numbers: Sequence[int] = (0,)


class HostStopped(Addressed):
    """The host's thread has ended, or its process is idle or gone."""


class FindInputs(Question[tuple[bytes | None, Mapping[Key, Sequence[str]], Sequence[int]]]):
    """Asks the scheduler where a call's inputs are. It answers once all are computed.

    The answer has the pickled error of a failed input or None, each key's holders, and its bytes.
    """

    id: str
    keys: Sequence[Key]


# Between the scheduler and the owner


class AwaitInputs(Addressed, Question[bytes | None]):
    """Asks an actor's owner to wait for the futures of the call that has these keys.

    The answer is the pickled error of a failed future, or None.
    """

    keys: Sequence[Key]


class ActorBusy(Question[None]):
    """After the answer and until `ActorIdle`, the owner may send calls on the actor's link.

    Meanwhile the scheduler takes the actor to be in a call.
    """

    id: str


class ActorIdle(Message):
    id: str


class LinkBroke(Message):
    """An actor's link broke. Messages may be lost, so the actor ends even if its worker lives."""

    id: str


class ActorLost(Ended):
    #: How many of the unanswered calls that went through the scheduler may have reached the actor.
    delivered: int
    #: The return code of the actor's process, if the problem is that the process has ended.
    returncode: int | None = None
    #: The number of the call whose timeout had the actor's process killed.
    overdue: int | None = None


class Admit(Message):
    """A gang waits for these tasks, so they may run on its members even if it is exclusive."""

    gang: str
    keys: Sequence[Key]
