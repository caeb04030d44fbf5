"""What the scheduler, a worker and its children say about processes. ``id`` is a host's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from dask.typing import Key

from dask_gang._channel.messages import Addressed, Expendable, Latest, Message, Question
from dask_gang._code.messages import Code
from dask_gang._hosting.processes.parcels import Parcel
from dask_gang._leases.share import SentShare

# From a gang's owner to the scheduler


class AwaitExits(Question[Sequence[str]]):
    """Asks the scheduler to answer once the processes of this released gang have ended.

    The answer has the workers that were given up, after ``patience`` seconds of silence.
    """

    gang: str
    patience: float


# Between the scheduler and a worker


class Isolate(Message):
    """The host with this id, which is opened next, is to run in a child."""

    id: str
    label: str
    env: Mapping[str, str]
    #: The seconds from being told to stop to being killed.
    grace: float
    #: The id of the lease or actor whose owner gets the child's output, and the prefix of each
    #: line.
    listener: str
    mark: str
    #: A rank's gang, which keeps the process for its next run, and the rank's index there.
    gang: str | None = None
    rank: int | None = None
    #: Whether the child is going to replace itself with a program.
    program: bool = False
    #: What the child may use of the worker, unless that is all of it.
    share: SentShare | None = None
    code: Code | None = None
    #: The job whose log keeps the child's output, and whether the owner is shown that output too.
    job: str | None = None
    is_shown: bool = True


class WarmUp(Message):
    """A gang has got this worker, and is going to need children."""

    env: Mapping[str, str]
    share: SentShare | None
    #: The vetted modules that the latest child with this ``env`` has imported, on any worker.
    libraries: Sequence[str]


class LibrariesUsed(Message):
    """The modules of `template.VETTED` that a child with this ``env`` has imported."""

    env: Mapping[str, str]
    libraries: Sequence[str]


#: The rank of a child whose exit has failed, its return code, and a description for the user.
FailedExit = tuple[int, int | None, str]


class EndProcesses(Question[FailedExit | None]):
    """Ends a gang's processes, and is answered once they are gone. A later run gets new ones."""

    gang: str
    #: Whether the processes end as scripts do. Otherwise they are killed after their grace.
    is_orderly: bool


class LetFinish(Message):
    """If the actor with this id is idle when it is stopped, its process ends as a script does."""

    id: str


class Finishing(Addressed):
    """An actor's process has begun to end as a script does. `HostStopped` follows its end."""


class PassSignal(Message):
    """A program is to get this signal, and may then take its time to end."""

    id: str
    number: int


class Warned(Message):
    """A program has been sent SIGTERM for a preemption, so its exit does not mean it is done."""

    id: str


class ProcessLost(Message):
    """One of a gang's processes has died or was killed, and its ``rank.state`` with it."""

    gang: str
    #: Which process it was and how it ended, as the end of a sentence.
    cause: str


class HostExited(Message):
    """A host's process has ended unasked."""

    id: str
    returncode: int | None
    text: str
    #: The number of the call for whose timeout it was killed.
    overdue: int | None = None


class Printed(Addressed, Expendable):
    """Lines that a child has printed. ``id`` is the `Isolate.listener`."""

    mark: str
    lines: Sequence[str]
    stderr: bool
    #: How many lines were left out here, because a process on their way took nothing in.
    dropped: int = 0

    def subject(self) -> tuple[str, str]:
        return self.id, self.mark

    def left_out(self, before: Printed | None) -> Printed:
        dropped = len(self.lines) + self.dropped + (0 if before is None else before.dropped)
        return Printed(self.id, self.mark, (), True, dropped)


class Printing(Addressed):
    """Tells the owner of a lease that children may print under it from now on, or no longer."""

    on: bool


class FetchesCode(Message):
    """Whether a host waits for its ``working_dir``."""

    id: str
    is_waiting: bool


class ProcessList(Message, Latest):
    """The label, process id and bytes of memory of each of a worker's children."""

    rows: Sequence[tuple[str, int, int]]


# Between a worker and its child


class ForWorker:
    """A child's message of this kind is not relayed. A service of the worker handles it."""


class SetUp(Message):
    env: Mapping[str, str]
    #: The entries of ``sys.path`` that come from the user's ``PYTHONPATH``.
    path: Sequence[str]
    directory: str
    #: A pickle of Dask's settings, the stand-in for the worker, and the classes of the services.
    data: bytes


class Enter(Message):
    """Gives a child its job and folder. The child starts no host before it has this message."""

    job: str | None
    #: The child's copy of a ``working_dir``.
    folder: str | None


class Finish(Message):
    """The child is to end as a script does."""


class GetLibraries(Question[Sequence[str]]):
    """Which of the modules that a template may import does the child have?"""


class SetImports(Message):
    """The worker's ``sys.path``, and the files that were uploaded since the last of these."""

    path: Sequence[str]
    uploads: Sequence[str]


class GetInputs(Question[tuple[bytes | None, Parcel]], ForWorker):
    """Asks the worker for a call's inputs.

    The answer has the pickled error of a failed input or None, and the values that the child lacks.
    """

    id: str
    keys: Sequence[Key]
    #: The keys whose values the child has kept from its last run.
    kept: Sequence[Key]


class LimitCall(Question[None], ForWorker):
    """The call with this number starts now. Unless it returns in time, the child is killed."""

    id: str
    number: int
    #: None stands for ``close``.
    method: str | None
    seconds: float


class StopClock(Message, ForWorker):
    """A call has returned in time. Its reply follows once the owner has taken its result."""

    id: str
    number: int


class LogEvent(Message, ForWorker):
    data: bytes
