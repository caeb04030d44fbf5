"""What owners, the scheduler and workers say about gangs and their runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from dask.typing import Key

from dask_gang._channel.messages import Addressed, Latest, Message, Question
from dask_gang._data.parts import Dataset
from dask_gang._gangs.seating import Devices
from dask_gang._hosting.messages import Reply
from dask_gang._hosting.processes.messages import ForWorker
from dask_gang._leases.messages import Acquire
from dask_gang._leases.share import SentShare
from dask_gang._spec import GangSpec, seconds
from dask_gang._values.pieces import Packed

# Between the owner and the scheduler. ``id`` is the lease's.


class Reserve(Acquire):
    spec: GangSpec
    #: For each partition of the gang's data, the key of that partition in each collection.
    parts: Sequence[Sequence[Key]]
    #: The keys of other futures that have to finish before the request is queued.
    inputs: Sequence[Key] = ()
    #: Whether the owner has made this request before, as a retry does. A named worker that is
    #: unknown has then left the cluster, and is not a typing error.
    again: bool = False

    def __post_init__(self) -> None:
        self.name, self.priority = self.spec["name"], self.spec["priority"]
        self.timeout = seconds(self.spec["timeout"])

    @property
    def keys(self) -> list[Key]:
        return [*(key for part in self.parts for key in part), *self.inputs]


class Drain(Question[tuple[str, Sequence[str]]]):
    """Retire a worker once its gangs have ended. The answer is its address and their titles."""

    worker: str


class Homes(Addressed):
    """The member that gets each partition. The owner is sent this just before the grant."""

    homes: Sequence[str]


class RunRanks(Acquire):
    """A lease on all the members of the enclosing gang, whose grant starts the ranks."""

    data: Packed
    keys: Sequence[Key]
    datasets: Sequence[Dataset]
    #: Whether this is a ``launch``, whose ranks are processes whatever the gang's isolation.
    program: bool = False
    #: If the ranks store checkpoints themselves: a pickle of the store, and the files' prefix.
    storage: tuple[bytes, str] | None = None
    #: The ``retries`` of the job, for ``TORCHELASTIC_MAX_RESTARTS``.
    retries: int = 0


class QuietFor(Question[float]):
    """The answer is for how many seconds this gang has had no task, and no lease inside it."""

    gang: str


class GetStacks(Question[Sequence[str]]):
    #: The gang's id or name.
    gang: str


class Stalled(Addressed):
    """The details of the `StalledError` with which the run is about to end."""

    ranks: Sequence[int]
    stacks: Sequence[str]


class RankEnded(Addressed):
    """A rank's result, or the one exception that has ended the run."""

    index: int
    address: str
    reply: Reply
    #: Whether all the other ranks have returned.
    is_last: bool = False
    note: str = ""
    #: For an error: its traceback as text, and the exit code if the rank's process has ended.
    traceback: str = ""
    returncode: int | None = None
    #: Whether the error is the end of the rank's process. Its text then names the rank and worker.
    exited: bool = False


# Between the scheduler and a rank. ``id`` is that of the rank's host.


class Venue(NamedTuple):
    """What a run's ranks need for torchrun's variables. It arrives as a plain tuple."""

    port: int
    run_id: str
    #: The GPUs of each member, by its address.
    devices: Mapping[str, Devices]


class GetVenue(Question[Venue]):
    id: str


class HoldPorts(Question[Sequence[int]]):
    """Ask a worker to reserve free ports for the next runs of this gang."""

    gang: str
    count: int


class GetDevices(Question[Devices]):
    share: SentShare | None
    env: Mapping[str, str]


class OpenRank(Message):
    run: str
    index: int
    members: Sequence[str]
    label: str
    gang: str | None
    #: The gang's datasets, each with only this rank's partitions.
    datasets: Sequence[Dataset]
    attempt: int
    stall_timeout: float | None
    #: The gang's share of this worker, or None if it has the whole worker.
    share: SentShare | None = None
    preempted: bool = False
    #: The id of the ranks' connections. If it is that of the gang's last run, they are reused.
    mesh: str = ""
    #: As in `RunRanks`.
    storage: tuple[bytes, str] | None = None
    #: The job in whose log a rank on a thread keeps what it prints.
    job: str | None = None
    retries: int = 0
    #: "function", "program" or "driver".
    role: str = "function"
    #: None if the scheduler does not know it yet. The rank then asks with `GetVenue`.
    venue: Venue | None = None
    #: Whether earlier runs have left anything in this rank's ``rank.state``. None if the state
    #: cannot be lost while the gang lasts, or no later run could miss it.
    has_state: bool | None = None

    @property
    def id(self) -> str:
        return host_id(self.run, self.index)


class ForgetState(Message):
    """The gang has ended, so the worker drops its ``rank.state``, connections and ports."""

    gang: str


class StateChanged(Message):
    """A rank's function has ended with a state that contradicts `OpenRank.has_state`."""

    gang: str | None
    run: str
    index: int
    has_state: bool


class StateLost(Message):
    """A rank that should have a ``rank.state`` is in a new process."""

    id: str


class RankRaised(Message):
    """A rank's traceback, sent just before its pickled error, which the scheduler cannot read."""

    id: str
    traceback: str


class Pulse(Message, Latest):
    """A rank's heartbeat, which it sends only if its gang has a ``stall_timeout``."""

    id: str
    #: How many collectives the rank has entered. None while it imports libraries, which counts as
    #: starting, and once it has returned.
    collectives: int | None
    #: Whether the rank is writing a checkpoint to storage, or reading one.
    is_moving: bool = False


class Waiting(Message, Latest):
    """The rank has waited for a moment in a collective. ``number`` counts collectives from 1."""

    id: str
    number: int
    call: str


class Meet(Waiting):
    """The rank exchanges a value through the scheduler, and waits for `Met`."""

    value: Any


class Left(Message, Latest):
    """The rank has finished ``count`` collectives, and waits in none."""

    id: str
    count: int
    #: Whether the collective after those has failed, which leaves the rank's connections unusable.
    broken: bool = False

    def subject(self) -> str | None:
        return None if self.broken else self.id


class LateRank(Message, Latest):
    id: str
    #: A `pace.Late`, or None if no rank is late any more.
    late: tuple[int, int, int, float] | None


class Met(Message):
    id: str
    values: Sequence[Any]


class LeaveTorch(Question[bool]):
    """A rank is leaving ``torch_group()``. The answer is whether its peers left soon too.

    If they did not, they may be waiting for this rank in one of torch's collectives.
    """

    id: str


class GetPinnedStack(Question[str]):
    """The answer is the stack of a trainer's rank under one of these leases, or else empty."""

    turns: Sequence[str]


class ActorsAtWork(Message):
    """Whether the Dask actors of a gang on this worker are being called."""

    gang: str
    at_work: bool


class Drained(Message):
    """Whether cancelled tasks that were pinned under this lease still run on the worker."""

    lease: str
    running: bool


# Between a rank in a child and its worker


class Connect(Question[tuple[int, bytes]], ForWorker):
    """Ask the worker for a socket to the rank ``peer``.

    The answer is the number under which the child claims the socket's descriptor, and the bytes
    that have already been read from the socket.
    """

    id: str
    run: str
    own: int
    peer: int
    address: str


def host_id(run: str, index: int) -> str:
    return f"{run}/{index}"
