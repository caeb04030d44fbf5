"""What workers tell the scheduler about their jobs, and what it tells them to do.

A *giver* is a worker with children to spare, and a *taker* is an idle worker that runs them.
"""

from typing import NamedTuple

from dask.typing import Key

from dask_gang._channel.messages import Latest, Message


class Origin(NamedTuple):
    """Identifies a tree on every worker. Like any named tuple, it arrives as a plain tuple."""

    id: str
    label: str
    #: The address of the root's worker, and the key of the Dask task there, if it is one.
    home: str
    key: Key | None
    gang: str | None


class Counts(NamedTuple):
    """One worker's part of a tree."""

    #: How many of the children that the worker has spawned have ended, and how many have not,
    #: wherever they run.
    finished: int
    unfinished: int
    #: How many children are running on the worker's threads, and whether the root is.
    running: int
    root_runs: bool


class EngineReport(Message, Latest):
    """From a worker, whenever its jobs have changed."""

    #: Whether the worker has any job.
    active: bool
    #: How many slots are taken, whether or not Dask knows.
    load: int
    #: The gangs of the children that could move, where "" stands for children outside any gang.
    gangs: tuple[str, ...]
    parked: int
    #: How many children have not started.
    spare: int


class TreeReport(Message, Latest):
    origin: Origin
    #: How many seconds ago the root started, or None if this part is not the root's.
    age: float | None
    counts: Counts

    def subject(self) -> str:
        return self.origin[0]


class TreeOver(Message):
    """A tree has ended. The root's worker tells the scheduler, which tells the other workers."""

    tree: str


class TakeFrom(Message, Latest):
    """To an idle worker: ask ``giver`` for children of these gangs, until `StopTaking`."""

    giver: str
    gangs: list[str]
    #: How many threads could run those children.
    threads: int

    def subject(self) -> str:
        return self.giver


class StopTaking(Message, Latest):
    """To a worker: ask for no more children, and give back those that have not started."""


class GiverOrTakerLost(Message):
    """The worker at ``address`` is gone from the cluster, though its connections may be open."""

    address: str
