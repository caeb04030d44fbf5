"""What the owner of a pool and the scheduler tell each other. ``id`` is always the pool's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from dask.typing import Key

from dask_gang._channel.messages import Addressed, Latest, Question


class OpenPool(Addressed, Question[None]):
    name: str
    size: int | None
    gang: str | None
    per_worker: int
    workers: Sequence[str | int] | None
    resources: Mapping[str, float]
    #: For a pool that takes its isolation from its gang: the name of an argument that needs
    #: ``isolation="process"``, if there is one.
    needs_processes: str | None


class AskForWorkers(Addressed):
    """Asks for a new `PoolWorkers`, because a worker that the pool dropped may be usable again."""


class PoolState(Addressed, Latest):
    #: The worker of each actor, and how many actors are still in their constructors.
    addresses: Sequence[str] = ()
    building: int = 0
    backlog: int = 0
    in_flight: int = 0


class PoolUsedInGang(Addressed):
    """Items were submitted in this gang's block, so the pool may use its members."""

    gang: str


class ClosePool(Addressed):
    pass


class IsAdaptive(Question[bool]):
    """Whether an adaptive cluster has lately asked how many workers it should have."""


class FindStranded(Question[Mapping[Key, str]]):
    """Which of these tasks can only go on with a worker that has left, and which worker that is."""

    keys: Sequence[Key]


class PoolWorkers(Addressed, Latest):
    #: The workers that may get an actor, the best first.
    addresses: Sequence[str]
    #: The members of exclusive gangs, which get neither new actors nor items.
    excluded: Sequence[str]
    #: What is wrong with a worker that cannot load the package, if there is one.
    unfit: str | None
