"""What workers tell the scheduler about their jobs, and what it tells them to do."""

from typing import NamedTuple

from dask.typing import Key

from dask_gang._channel.messages import Latest, Message


class Origin(NamedTuple):
    """What every worker knows of a tree. Like the other named tuples, it arrives as a plain one."""

    id: str
    label: str
    #: The address of the root's worker, and the key of the Dask task there, if it is one.
    home: str
    key: Key | None
    gang: str | None


class Counts(NamedTuple):
    """One worker's part of a tree."""

    #: The children that were spawned there, wherever they run.
    finished: int
    unfinished: int
    #: The children that have a thread there, and whether the root has one.
    running: int
    root_runs: bool


class EngineReport(Message, Latest):
    """From a worker, whenever its jobs have changed."""

    #: Whether it has any job.
    active: bool
    #: How many slots are taken, whether or not Dask knows.
    load: int
    #: The gangs of the children that could move, with "" for none.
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
    """From the root's worker to the scheduler, and from there to the others that took part."""

    tree: str


class TakeFrom(Message, Latest):
    """To an idle worker: it may ask this giver for children of these gangs, until `StopTaking`."""

    giver: str
    gangs: list[str]
    #: How many threads could run those children.
    threads: int

    def subject(self) -> str:
        return self.giver


class StopTaking(Message, Latest):
    """To a worker: ask for no more children, and give back those that have not started."""


class GiverOrTakerLost(Message):
    """The scheduler has given this worker up, which may be frozen with its connections open."""

    address: str
