"""Private names of Dask's futures, actor futures and persisted collections."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import dask
from dask._task_spec import Alias, DataNode, GraphNode
from dask.core import flatten
from dask.typing import Key
from distributed import Client, Future, Scheduler, actor
from distributed.actor import ActorFuture, BaseActorFuture

from dask_gang._dask.client import loop_of, runs_on

#: Callbacks as the keys of a dict, which keeps their order and from which popping is atomic.
Listeners = dict[Callable[[], object], bool]


def loop_of_future(future: Future[Any] | ActorFuture[Any]) -> asyncio.AbstractEventLoop:
    """The loop on which a future that is not yet done will be completed."""
    if isinstance(future, Future):
        return loop_of(future.client)
    loop: asyncio.AbstractEventLoop = future._io_loop.asyncio_loop  # type: ignore[attr-defined]
    return loop


def event_of(future: Future[Any] | ActorFuture[Any]) -> asyncio.Event:
    """The event that is set while the future is done. Call it on the future's loop."""
    if isinstance(future, ActorFuture):
        return future._event
    assert future._state is not None
    event: asyncio.Event = future._state._get_event()
    return event


def listeners_of(future: Future[Any] | ActorFuture[Any]) -> Listeners:
    """The callbacks that a pending future calls when it is done. Call it on the future's loop."""
    event: Any = event_of(future)
    if not isinstance(event.set, _SetAndTell):
        event.set = _SetAndTell()
        event.set.event = event
    return event.set


def call_listeners(listeners: Listeners, *_: object) -> None:
    """Call each listener once, in order, even if several threads do this at the same time."""
    for listener in listeners.copy():
        if listeners.pop(listener, False):
            listener()


class _SetAndTell(Listeners):
    """The listeners of a Dask future, which stand in for the ``set`` of its event until it is done.

    An asyncio task that waited for the event would need further turns of the loop, which a closing
    client may not run.
    """

    __slots__ = ("event",)
    event: asyncio.Event

    def __call__(self) -> None:
        del self.event.set
        self.event.set()
        call_listeners(self)


def cancel_if_client_closes(future: Future[Any]) -> bool:
    """Cancel the future if its client is closing or closed, and return whether the client is.

    A closing client still takes submissions after it has cancelled its futures.
    """
    if future.client.status not in ("closing", "closed"):
        return False
    if future._state is not None and not future.done():
        future._state.cancel(reason="client-closed", msg="The client was closed.")
    return True


def failure_of(future: Future[Any]) -> BaseException:
    """The error of a future that has failed or been cancelled, on any thread."""
    assert future._state is not None
    error: Any = future._state.exception
    assert isinstance(error, BaseException)
    return error.with_traceback(future._state.traceback)


def actor_result(future: BaseActorFuture[Any]) -> Any:
    """The result of an actor future that is done, on any thread."""
    if not isinstance(future, ActorFuture):
        return future.result()
    assert future._out is not None
    return future._out.unwrap()


def fail_actor_future(future: ActorFuture[Any], error: Exception) -> None:
    if not future.done():
        future._set_result(actor._Error(error))


def is_lost_actor(handle: actor.Actor, error: BaseException | None) -> bool:
    """Whether a Dask actor has lost its worker. A call may fail before the client has heard so."""
    if isinstance(error, OSError) and str(error) == "Unable to contact Actor's worker":
        return True
    return handle._future is not None and handle._future.status not in ("finished", "pending")


def client_of_actor(handle: actor.Actor) -> Client | None:
    client: Client | None = handle._client
    return client


def departed_worker_needed(scheduler: Scheduler, key: Key) -> str | None:
    """A worker that has left, to which this task, or one that it waits for, is restricted."""
    tasks = [scheduler.tasks[key]] if key in scheduler.tasks else []
    seen = set(tasks)
    for task in tasks:
        allowed = task.worker_restrictions or ()
        # A worker that is yet to join has no events under its address.
        left = (name not in scheduler.workers and scheduler.get_events(name) for name in allowed)
        if task.state == "no-worker" and allowed and all(left):
            return str(min(allowed))
        tasks += (unseen := set(task.waiting_on or ()) - seen)
        seen |= unseen
    return None


def clients_on(loop: asyncio.AbstractEventLoop) -> list[Client]:
    """The clients that run on ``loop``. An actor future knows only its client's loop."""
    while True:
        with suppress(RuntimeError):  # Another thread may make a client meanwhile.
            return [client for client in Client._instances if runs_on(client, loop)]


def actor_futures_of(client: Client) -> Iterator[ActorFuture[Any]]:
    """The futures of the client's actor calls that are under way. Call it on the client's loop.

    This is the only code that looks into frames, because Dask keeps those futures nowhere else.
    """
    for task in asyncio.all_tasks():
        coroutine: Any = task.get_coro()
        while (frame := getattr(coroutine, "cr_frame", None)) is not None:
            if frame.f_code.co_name == "wait_then_set_result":
                call = frame.f_locals["run_actor_function_on_worker"]
                if inspect.getclosurevars(call).nonlocals["self"]._client is client:
                    yield frame.f_locals["actor_future"]
            coroutine = coroutine.cr_await


def persisted_futures(collection: Any) -> list[Future[Any]] | None:
    """The futures of a collection's partitions, or None if one of them is yet to be computed."""
    # Building the graph of a lazy DataFrame may compute, for instance to find its divisions.
    expression = getattr(collection, "_expr", None) if hasattr(type(collection), "expr") else None
    kind = type(expression).__name__
    if expression is not None and kind not in ("FromGraph", "HeldPartitions"):
        return None
    graph = collection.__dask_graph__()
    if graph is None:
        return []  # Such as an xarray object that holds NumPy arrays.
    if not all(layer.is_materialized() for layer in getattr(graph, "layers", {}).values()):
        return None
    graph = dict(graph)
    futures = []
    keys = flatten(collection.__dask_keys__())
    if kind == "FromGraph" and hasattr(collection, "divisions"):
        # If planning has joined partitions, ``client.persist`` leaves the frame its old count.
        keys = collection.expr.operand("keys")
    for key in keys:
        if (future := _follow_aliases(graph, key)) is None:
            return None
        futures.append(future)
    return futures


def _follow_aliases(graph: Mapping[Any, Any], key: Any) -> Future[Any] | None:
    for _ in range(len(graph)):
        try:
            node = graph[key]
        except (KeyError, TypeError):
            break
        if isinstance(node, DataNode):
            return node.value if isinstance(node.value, Future) else None
        if isinstance(node, Future):
            return node
        key = node.target if isinstance(node, Alias) else node
    return None


def has_future(client: Client, key: Key) -> bool:
    return key in client.futures


def keys_behind(data: Any) -> set[Key]:
    """The keys of the futures in a list, or all that a collection's graph refers to."""
    if isinstance(data, Future):
        return {data.key}
    if isinstance(data, list | tuple):
        return {key for item in data for key in keys_behind(item)}
    if isinstance(data, Mapping):
        # Optimising a graph can move its futures into the arguments of its tasks.
        tasks = (task for task in data.values() if isinstance(task, GraphNode))
        return {*data, *(key for task in tasks for key in task.dependencies)}
    if hasattr(type(data), "expr"):  # Building the graph of a lazy DataFrame may compute.
        operands = (operand for node in data.expr.walk() for operand in node.operands)
        return keys_behind([one for one in operands if not hasattr(type(one), "walk")])
    return keys_behind(data.__dask_graph__()) if dask.is_dask_collection(data) else set()
