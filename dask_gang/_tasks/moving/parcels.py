"""Pickles the calls and the outcomes of children that move to another worker.

A large argument *travels alone*: it is pickled and sent once, and calls refer to it by name.
"""

from __future__ import annotations

import gc
import io
import pickle
import uuid
from collections.abc import Callable, Container, Iterator, Mapping, MutableMapping, Sequence
from functools import partial
from itertools import chain
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, Literal, NamedTuple

from distributed import Future, get_worker

from dask_gang._dask import parking
from dask_gang._dask.worker import client_of
from dask_gang._errors import GangError
from dask_gang._hosting import call
from dask_gang._runtime import nests, signals
from dask_gang._tasks.arguments import (
    LARGE,
    SCALARS,
    Shared,
    Sharing,
    is_large_array,
    is_long,
    survey,
    without_futures,
)
from dask_gang._tasks.chains import Chain
from dask_gang._tasks.handle import Handle
from dask_gang._tasks.inherited import Inherited
from dask_gang._tasks.job import Arguments, Job
from dask_gang._tasks.waiting import RESOLVED
from dask_gang._values import payload, pickling, pieces
from dask_gang._values.memory import Block
from dask_gang._values.pickling import Frames
from dask_gang._values.pieces import Bulk, Reference

#: A kind, its data, the seconds that the call took, and whether it had children. "unfit" means that
#: the call or its outcome could not be sent, and "returned" that the call is still to be run. The
#: data of a large value is `Frames` within a process, and a `Reference` in a message.
Outcome = tuple[Literal["value", "error", "unfit", "returned"], Any, float, bool]
RETURNED: Outcome = ("returned", None, 0, False)

_COLLECTIONS = frozenset({list, tuple, dict, set, frozenset})
#: Every call has values of these types, and they never travel alone.
_INLINE = SCALARS | {FunctionType, Inherited}
_CODE = (type, FunctionType, BuiltinFunctionType, ModuleType)


class Call(NamedTuple):
    fn: Callable[..., Any]
    arguments: Arguments
    inherited: Inherited
    retries: int
    priority: float
    backwards: bool


def arguments_of(job: Job) -> Arguments:
    """Return the arguments of ``job``, with results in the place of handles.

    Raises if the child behind a handle has failed or has not finished.
    """

    def result_of(handle: Handle[object]) -> object:
        if not handle._job.done:
            raise TypeError(f"{handle!r} has not finished")
        return handle._job.outcome()

    job.share_memos()
    if (arguments := job.arguments) is None:
        raise GangError("the call was cancelled")
    if not job.has_futures:
        return arguments
    skip = without_futures(job.shared, RESOLVED)
    return nests.replace(arguments, (Handle,), result_of, skip)  # type: ignore[no-any-return]


def _is_flat(shared: Shared) -> bool:
    """Whether a collection holds no objects whose identity could matter to anything else."""
    if shared.is_flat is None:
        value = shared.value
        items = chain(value, value.values()) if type(value) is dict else value
        shared.is_flat = not any(map(gc.is_tracked, items))
    return shared.is_flat


def _is_variable_of(fn: object, value: object) -> bool:
    if isinstance(fn, Chain):
        return any(_is_variable_of(part, value) for part in fn.functions())
    if not isinstance(fn, FunctionType):
        return False
    return id(value) in map(
        id, [*gc.get_referents(*fn.__closure__ or ()), *fn.__globals__.values()]
    )


class BatchPickler(pickling.Pickler):
    """Packs calls one after another, so that what they have in common is in the pickle once.

    The arguments that travel alone are added to ``names``. Once `add` has raised, the pickler is of
    no further use.
    """

    def __init__(self, names: MutableMapping[str, Shared]) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file)
        self.shared: dict[str, Shared] = {}
        self._names = names
        self._own: dict[int, Shared] = {}
        self._used: list[Shared] = []
        self._sharing = Sharing()
        self._fn: object = None

    def add(self, job: Job) -> None:
        arguments = arguments_of(job)
        self._sharing = job.noted_in or Sharing()
        own = list(job.shared)
        if job.has_futures:
            own += survey(arguments, RESOLVED, self._sharing.share)[1]
        if type(job.fn) is not FunctionType:
            own += survey(_parts_of(job.fn), RESOLVED, self._sharing.share_inner)[1]
        self._own = {id(x.value): x for x in own if self._travels_alone(x)}
        # A child that moves runs its descendants in the opposite order to the one that it came
        # from. Otherwise, in a lopsided tree, the deep branch would be left over for the next idle
        # worker at every level. This way it moves once and then runs in place, whichever side it is
        # on.
        rest = job.inherited, job.retries, job.priority, not job.backwards
        self._used, self._fn = own, job.fn
        self.dump((job.fn, arguments, *rest))
        with job.engine.lock:
            job.shared = () if job.done else own

    def size(self, without: Container[str]) -> int:
        """The bytes so far, with those of the large arguments that are not in ``without``."""
        if (size := self.file.tell()) > payload.MAX_BYTES:
            raise ValueError("the call is too large for a message")
        new = (shared for name, shared in self.shared.items() if name not in without)
        return size + sum(shared.bulk.reference.count_bytes() for shared in new if shared.bulk)

    def persistent_id(self, value: Any) -> tuple[str, int] | None:
        if (kind := type(value)) in _INLINE:
            return None
        shared, index = self._own.get(id(value)), -1
        if shared is None:
            if kind in _COLLECTIONS and len(value) < LARGE // 8:
                return None
            for whole in self._own.values():
                if whole.member_indexes and id(value) in whole.member_indexes:
                    shared, index = whole, whole.member_indexes[id(value)]
                    break
            else:
                if not (kind in _COLLECTIONS or isinstance(value, Future) or is_large_array(value)):
                    return None
                self._used.append(shared := self._sharing.share_inner(value))
                # A collection deep inside an object may refer back to that object. Pickling it
                # separately would break that reference.
                if kind in _COLLECTIONS and not (
                    _is_variable_of(self._fn, value) or _is_flat(shared)
                ):
                    return None
                if not self._travels_alone(shared):
                    return None
        assert shared.name
        self.shared[shared.name] = shared
        return shared.name, index

    def _travels_alone(self, shared: Shared) -> bool:
        if isinstance(value := shared.value, Future):
            _check_movable(value)
        elif shared.is_unpicklable:
            raise TypeError("an argument cannot be pickled")
        elif shared.name is None:
            if shared.uses < 2 and not (is_long(value) or is_large_array(value)):
                return False
            if isinstance(value, _CODE) or shared.has_futures(RESOLVED) or not _freeze(shared):
                shared.name = ""
        if shared.name is None:
            shared.name = uuid.uuid4().hex
            self._names[shared.name] = shared
        return bool(shared.name)


def _parts_of(fn: object) -> tuple[object, ...]:
    if isinstance(fn, Chain):
        return tuple(part for function in fn.functions() for part in _parts_of(function))
    if isinstance(fn, partial):
        return *_parts_of(fn.func), *fn.args, *fn.keywords.values()
    return (fn.__self__ if isinstance(fn, MethodType) else fn,)


def _check_movable(future: Future[Any]) -> None:
    # The scheduler may not even know the key of a pending one yet.
    if future.client is not None and future.status != "finished":
        raise TypeError(f"{future!r} has no result")
    clients = future.client, client_of(get_worker())
    if len({client.scheduler.address for client in clients if client and client.scheduler}) > 1:
        raise TypeError(f"{future!r} belongs to another cluster")


def _freeze(shared: Shared) -> bool:
    """Pickle ``shared.value``, and return whether it can travel alone: large, without futures."""
    # `members` are the objects in the value that compare by identity, such as the nodes of a graph.
    # Other arguments may refer to them, and must still do so after the move.
    members: list[object] = []
    futures: list[object] = []

    def note(value: object) -> object:
        if isinstance(value, Future):
            futures.append(value)
            return int, ()
        if type(value).__hash__ is object.__hash__ and not isinstance(value, _CODE):
            members.append(value)
        return None

    splitter = pickling.Splitter(note)
    try:
        splitter.add(shared.value, "an argument")
    except TypeError:
        shared.is_unpicklable = True
        raise
    known = list(shared.members or members)
    splitter.add(known, "an argument")
    frames = splitter.frames()
    if futures or (not shared.name and frames.nbytes < LARGE):
        return False
    shared.bulk = pieces.name(frames).for_many()
    shared.set_members(known)
    return True


def reference_to(shared: Shared) -> Reference:
    """Return the reference by which another worker reads an argument that travels alone.

    An argument that itself came from another worker is pickled anew.
    """
    if isinstance(shared.value, Future):
        return Bulk([pickle.dumps(_FutureOf(shared.value.key))]).reference
    if shared.bulk is None:
        _freeze(shared)
    assert shared.bulk is not None
    return shared.bulk.reference


class _FutureOf(NamedTuple):
    key: Any


def thaw(shared: Shared, reference: Reference, blocks: Sequence[Block]) -> None:
    """Unpickle into ``shared`` the argument that `reference_to` has offered on another worker."""
    value, *members = reference.frames(blocks).load_all()
    if type(value) is _FutureOf:
        value = parking.future_for(client_of(get_worker()), value.key)
    else:
        shared.set_members(*members)
    shared.arrive(value)


class _BatchUnpickler(pickle.Unpickler):
    def __init__(self, data: bytes, names: Mapping[str, Shared]) -> None:
        super().__init__(io.BytesIO(data))
        self._names = names
        self.used: list[Shared] = []

    def persistent_load(self, reference: tuple[str, int]) -> object:
        self.used.append(shared := self._names[reference[0]])
        return shared.value if reference[1] < 0 else shared.members[reference[1]]


def unpack_calls(
    data: bytes, count: int, names: Mapping[str, Shared]
) -> Iterator[tuple[Call, list[Shared]]]:
    """Yield each call of a batch, with those of its arguments that travelled alone."""
    unpickler = _BatchUnpickler(data, names)
    for _ in range(count):
        unpickler.used = []
        with signals.UNPICKLING:
            fields = unpickler.load()
        yield Call(*fields), unpickler.used


def pack_outcome(value: Any, error: BaseException | None, seconds: float, parent: bool) -> Outcome:
    if error is not None:
        return "error", (payload.dump_error(error), type(error).__name__), seconds, parent
    if type(value) in SCALARS:
        return "value", pickle.dumps(value), seconds, parent
    futures: call.Futures = {}
    try:
        data = pickling.split(value, "its result", call.leaving_gaps(futures))
    except TypeError as problem:
        return "unfit", str(problem), seconds, parent
    if futures:
        return "unfit", "its result holds futures, which end with the task", seconds, parent
    return "value", data, seconds, parent


def size_of(outcome: Outcome) -> int:
    """About how many bytes ``outcome`` takes."""
    return outcome[1].nbytes if isinstance(outcome[1], Frames) else len(outcome[1])


def unpack_outcome(outcome: Outcome, *, exact: bool) -> tuple[Any, BaseException | None]:
    """The child's result and exception. Raises `GangError` if they did not arrive intact.

    Without ``exact``, an exception that could not be pickled comes as a stand-in with its text.
    """
    kind, data = outcome[:2]
    if kind == "unfit":
        raise GangError(data)
    if kind == "error":
        error = payload.load_error(data[0])
        if exact and type(error).__name__ != data[1]:
            raise GangError("its exception cannot be pickled")
        return None, error
    try:
        return pickling.unsplit(data), None
    except Exception as error:
        raise GangError(f"its result cannot be unpickled: {error}") from error
