"""What workers and the scheduler tell each other in order to move children to idle slots."""

from dask_gang._channel.messages import Message


class EngineReport(Message):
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


class GiveChildren(Message):
    """To a worker: move children of these gangs, and end the first one's key with the ticket."""

    taker: str
    ticket: str
    gangs: list[str]
    #: How many threads the cluster has.
    threads: int


class NothingToGive(Message):
    ticket: str


class BatchRunningOut(Message):
    """From a giver: the taker has only a few children of its batch left."""

    taker: str
    left: int
