"""The one way to pack a call, to resolve the Dask futures in it, and to read its reply."""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

from dask.typing import Key
from distributed import Client, Future

from dask_gang._channel.client import channel_of
from dask_gang._dask.client import settled
from dask_gang._hosting.isolation import NEEDS_PROCESS
from dask_gang._hosting.kept import Kept
from dask_gang._hosting.messages import Admit, Reply
from dask_gang._runtime import clients, nests
from dask_gang._values import payload, pickling, pieces
from dask_gang._values.client import Transfers
from dask_gang._values.pickling import Frames, Hook, Splitter
from dask_gang._values.pieces import Bulk, Known, Packed

Futures = dict[Key, "Future[Any]"]

_values: ContextVar[Mapping[Key, Any]] = ContextVar("dask_gang.values")


class Call(NamedTuple):
    #: The pickle, which `load` turns into the target, the arguments and the keyword arguments.
    data: bytes | Bulk
    #: The Dask futures whose values the call gets.
    inputs: Futures
    #: All Dask futures in the call, such as those of collections. They must outlive the call.
    kept: Futures

    @property
    def packed(self) -> Packed:
        """``data`` in the form for a message. Keep the call until the message is answered."""
        return pieces.packed(self.data)


class Prefix(NamedTuple):
    """Large objects that are pickled once for several calls, and the pickler's memo of them."""

    bulk: Bulk
    memo: object


def pack(
    target: object,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    what: str,
    *,
    anywhere: bool = False,
    snapshot: bool = True,
    known: Known | None = None,
    many: bool = False,
    prefix: Prefix | None = None,
) -> Call:
    """Pack a call of ``target``, which is a function or the name of a method.

    Dask futures among the arguments, also in lists, tuples and dicts, arrive as their values, and
    collections arrive as collections. With ``anywhere``, every future arrives as its value,
    whatever object it is in. Without ``snapshot``, large arrays are not copied, so the caller must
    not go on until the call has ended, and calls with the same ``known`` share equal pieces.
    ``many`` says that several workers will get the call.
    """

    def write(value: object, hook: Hook | None) -> bytes | Frames:
        splitter = Splitter(hook)
        if prefix is not None:
            splitter.pickler.memo = prefix.memo
        splitter.add(value, what)
        return splitter.result() if prefix is None else splitter.frames()

    call = (target, tuple(args), dict(kwargs or {}))
    futures: Futures = {}
    kept: Futures = {}
    frames, inputs = write(call, leaving_gaps(futures, kept)), futures
    kept.update(futures)
    if futures and not anywhere:
        inputs = {future.key: future for future in nests.find(call, (Future,))}
        frames = write(nests.replace(call, (Future,), lambda x: Gap(x.key)), None)
    if isinstance(frames, bytes):
        return Call(frames, inputs, kept)
    data = pieces.name(frames, snapshot, known, prefix.bulk if prefix else None)
    return Call(data.for_many() if many else data, inputs, kept)


def pack_prefix(objects: Sequence[object], snapshot: bool, known: Known) -> Prefix | None:
    """Pickle ``objects`` once, for the ``prefix`` of several calls of `pack`.

    Returns None if they are small, hold futures, or cannot be pickled. `pack` reports the last.
    """
    futures: Futures = {}
    splitter = Splitter(leaving_gaps(futures, futures))
    try:
        splitter.add(objects, "an argument")
    except TypeError:
        return None
    if futures or isinstance(frames := splitter.result(), bytes):
        return None
    return Prefix(pieces.name(frames, snapshot, known), splitter.pickler.memo)


def leaving_gaps(futures: Futures, kept: Futures | None = None) -> Hook:
    """A pickling hook that writes a `Gap` for each Dask future, and adds the future to ``futures``.

    ``kept`` gets the futures that have to outlive the pickle, but whose values it does not need.
    """

    def reduce(obj: object) -> object:
        if isinstance(obj, Future):
            futures[obj.key] = obj
            return Gap(obj.key).__reduce__()
        if kept is not None and isinstance(obj, Kept):
            kept.update({future.key: future for future in obj.futures})
        return None

    return reduce


def load(data: bytes | Frames, values: Mapping[Key, Any]) -> Any:
    """Unpickle, and fill the gap of each future with what ``values`` has for its key."""
    token = _values.set(values)
    try:
        return pickling.unsplit(data)
    finally:
        _values.reset(token)


def read_reply(
    reply: Reply, who: str = "the call", transfers: Transfers | None = None
) -> tuple[Any, Exception | None]:
    """The call's result and None, or None and its exception."""
    data, failure = reply
    if failure:
        assert isinstance(data, bytes)
        error = payload.raisable(cause := payload.load_error(data), who)
        if error is not cause and NEEDS_PROCESS in getattr(cause, "__notes__", ()):
            error.args = (f"{error}. {NEEDS_PROCESS}",)
        return None, error
    try:
        if isinstance(data, bytes):
            return pickle.loads(data), None
        assert transfers is not None
        return transfers.take(data).load(), None
    except Exception as unreadable:
        return None, payload.caused_by(unreadable, f"the result of {who} cannot be unpickled here:")


async def wait_for_inputs(client: Client, futures: Iterable[Future[Any]], gang: str | None) -> None:
    """Wait until the futures that ``gang`` needs have finished, or raise the error of one.

    A future that came in a pickle has no client to watch it, and is taken to have finished.
    """
    pending = [f for f in futures if f.client is not None and f.status != "finished"]
    if pending and gang is not None:
        (await channel_of(client)).send(Admit(gang, [future.key for future in pending]))
    for future in pending:
        await clients.call_async(future.client, partial(settled, future))


def _value_of(key: Key) -> Any:
    return _values.get()[key]


class Gap:
    """Stands for a future in a pickle, and unpickles as the value that `load` has for its key."""

    def __init__(self, key: Key) -> None:
        self._key = key

    def __reduce__(self) -> tuple[object, ...]:
        return _value_of, (self._key,)
