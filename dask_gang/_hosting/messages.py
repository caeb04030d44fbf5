"""What owners, the scheduler and workers say about hosts. ``id`` is the host's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dask.typing import Key

from dask_gang._channel.messages import Addressed, Ended, Message, Problem, Question
from dask_gang._values.pieces import Packed

#: A pickled result and "", or a pickled exception and its description. In place of a large result
#: there is the ticket under which the owner has collected it.
Reply = tuple[bytes | str, str]


class Manner(NamedTuple):
    """How an actor runs its calls. In a message it arrives as a plain tuple."""

    #: What `actor_index` gives.
    number: int | None = None
    concurrency: int = 1
    timeout: float | None = None
    #: Whether its object's ``close()`` is called at the end.
    closes: bool = False


# From the owner, through the scheduler or on a link, to the worker


class OpenActor(Message):
    id: str
    address: str
    label: str
    gang: str | None
    #: None stands for that of its gang, and outside a gang for a thread.
    isolation: str | None = None
    env: Mapping[str, str] | None = None
    manner: Manner = Manner()
    #: The digest of its ``working_dir`` and the id of its pool, unless it has that of its gang.
    code: tuple[str, str] | None = None
    #: The job whose log gets what it prints on a thread. The scheduler fills it in.
    job: str | None = None


class RunCall(Message):
    id: str
    data: Packed
    #: The keys of the Dask futures whose values it needs.
    keys: Sequence[Key]
    #: Whether later calls wait for its end, even on an actor that runs several at once.
    barrier: bool = False


class SkipCall(Message):
    id: str
    number: int


class StopHost(Question[None]):
    """No more calls start, and what the running one waits for raises ``problem``.

    An answer shows only that the worker is alive. `HostStopped` says when the code has ended.
    """

    id: str
    problem: Problem | None = None


class GetStack(Question[str]):
    id: str


# From the worker


class Replies(Addressed):
    replies: Sequence[Reply]
    #: The calls that they answer. A host counts its calls from 0, in the order of their arrival.
    numbers: Sequence[int] = (0,)


class HostStopped(Addressed):
    """Its thread has ended, or its process is idle or gone."""


class FindInputs(Question[tuple[bytes | None, Mapping[Key, Sequence[str]], Sequence[int]]]):
    """The answer waits for these keys. It is one's error, or each one's holders and bytes."""

    id: str
    keys: Sequence[Key]


# Between the scheduler and the owner


class AwaitInputs(Addressed, Question[bytes | None]):
    """The answer waits for the futures of the call with these. It is the error of one of them."""

    keys: Sequence[Key]


class ActorBusy(Question[None]):
    """After the answer and until `ActorIdle`, the owner may send calls on its link.

    Meanwhile the scheduler takes the actor to be in a call.
    """

    id: str


class ActorIdle(Message):
    id: str


class LinkBroke(Message):
    """Calls or replies may be missing, so the actor is lost, whether or not its worker is."""

    id: str


class ActorLost(Ended):
    #: How many of the unanswered calls that went through the scheduler may have reached the actor.
    delivered: int
    #: That of its process, if the problem is that this has ended.
    returncode: int | None = None
    #: The number of the call for whose timeout its process was killed.
    overdue: int | None = None


class Admit(Message):
    """A gang waits for these tasks, so they may run on its members even if it is exclusive."""

    gang: str
    keys: Sequence[Key]
