"""What owners, the scheduler and workers say about hosts. ``id`` is the host's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from dask.typing import Key

from dask_gang._channel.messages import Addressed, Ended, Message, Problem, Question

#: A pickled result and "", or a pickled exception and its description.
Reply = tuple[bytes, str]

# From the owner, through the scheduler, to the worker


class OpenActor(Message):
    id: str
    address: str
    label: str
    gang: str | None
    #: None stands for that of its gang, and outside a gang for a thread.
    isolation: str | None = None
    env: Mapping[str, str] | None = None


class RunCall(Message):
    id: str
    data: bytes
    #: The keys of the Dask futures whose values it needs.
    keys: Sequence[Key]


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


class HostStopped(Addressed):
    """Its thread has ended, or its process is idle or gone."""


class FindInputs(Question[tuple[bytes | None, Mapping[Key, Sequence[str]]]]):
    """The answer waits for these keys. It is the error of one of them, or who holds each."""

    id: str
    keys: Sequence[Key]


# Between the scheduler and the owner


class AwaitInputs(Addressed, Question[bytes | None]):
    """The answer waits for the futures of the running call. It is the error of one of them."""


class ActorLost(Ended):
    #: How many of the unanswered calls may have reached the actor.
    delivered: int
    #: That of its process, if the problem is that this has ended.
    returncode: int | None = None


class Admit(Message):
    """A gang waits for these tasks, so they may run on its members even if it is exclusive."""

    gang: str
    keys: Sequence[Key]
