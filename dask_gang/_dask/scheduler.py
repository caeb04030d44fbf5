"""Private names of ``distributed.Scheduler`` that the hub needs."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import dask.config
import distributed.scheduler
from dask.typing import Key
from distributed import Scheduler
from distributed.diskutils import WorkSpace
from distributed.scheduler import TaskState
from tornado.ioloop import PeriodicCallback

from dask_gang._dask.patches import Feature, Name, handling, is_available, patched, patched_handler

#: The key of our one entry at the end of the scheduler's log of transitions.
_ACTIVITY = "dask-gang-activity"
#: The milliseconds between two such entries while there is work.
_ACTIVITY_INTERVAL = 250


def on_submission(
    scheduler: Scheduler, hook: Callable[[Key | None, Mapping[str, Any]], None]
) -> AbstractContextManager[None]:
    """Before the plugins hear of a graph, give ``hook`` its submitting task and its annotations.

    Dask's ``update_graph`` hook tells neither: it has annotations only for tasks that are new.
    """

    def create(original: Callable[..., Any], **graph: Any) -> Any:
        hook(graph["submitting_task"], graph["global_annotations"] or {})
        return original(**graph)

    return patched(Feature.GANGS, {Name.TAKE_GRAPH: create}, on=scheduler)


def module_of(task: TaskState) -> str | None:
    """The module of the function that was submitted as this task."""
    return getattr(getattr(task.run_spec, "func", None), "__module__", None)


def keep(scheduler: Scheduler, holder: str, keys: Collection[Key]) -> None:
    """Keep tasks and their values, as a client's futures would, until `release`."""
    if keys:
        scheduler.client_desires_keys(keys, holder)


def release(scheduler: Scheduler, holder: str) -> None:
    if (client := scheduler.clients.get(holder)) is not None:
        scheduler.client_releases_keys([task.key for task in client.wants_what], holder)
        del scheduler.clients[holder]


@contextmanager
def scratch_folder(prefix: str) -> Iterator[str]:
    """A temporary folder, which Dask deletes later if this process is killed."""
    base = dask.config.get("temporary-directory") or tempfile.gettempdir()
    folder = WorkSpace(os.path.join(base, "dask-scratch-space")).new_work_dir(prefix=prefix)
    try:
        yield folder.dir_path
    finally:
        folder.release()


def reset_idle_clock(scheduler: Scheduler) -> None:
    scheduler.idle_since = None
    if "gateway" in scheduler.services and Name.TRANSITION.exists():
        # Dask Gateway takes the time of the last entry of this log for the last activity.
        log, now = scheduler.transition_log, scheduler.loop.time()
        if log and log[-1].key == _ACTIVITY:
            log.pop()
        entry = distributed.scheduler.Transition(_ACTIVITY, "released", "released", {}, "", now)
        log.append(entry)


@contextmanager
def staying_awake(scheduler: Scheduler, busy: Callable[[], bool]) -> Iterator[None]:
    """While ``busy()``, the scheduler is not idle, for its own timeout or for Dask Gateway's."""

    def check_idle(original: Callable[[], float | None]) -> float | None:
        if not busy():
            return original()
        reset_idle_clock(scheduler)
        return None

    def show_gateway() -> None:
        if "gateway" in scheduler.services and busy():
            reset_idle_clock(scheduler)

    if not is_available(Feature.ACTIVITY):
        yield
        return
    timer = scheduler.periodic_callbacks["idle-timeout"]
    with (
        patched_handler(Feature.ACTIVITY, Name.IDLE_SINCE, check_idle, scheduler),
        handling(vars(timer), "callback", scheduler.check_idle),
    ):
        # Gateway never calls check_idle, and its service may be added after the plugin.
        showing = PeriodicCallback(show_gateway, _ACTIVITY_INTERVAL)
        showing.start()
        try:
            yield
        finally:
            showing.stop()


def on_resources(scheduler: Scheduler, hook: Callable[[str], None]) -> AbstractContextManager[None]:
    """Give ``hook`` each worker that declares resources, of which Dask tells no plugin."""

    def add_resources(original: Callable[..., str], worker: str, *args: Any, **kwargs: Any) -> str:
        answer = original(worker, *args, **kwargs)
        hook(worker)
        return answer

    name = Name.ADD_RESOURCES
    return patched_handler(Feature.RESOURCES, name, add_resources, scheduler, "set_resources")


def on_unregister(
    scheduler: Scheduler, plugin: str, hook: Callable[[], None]
) -> AbstractContextManager[None]:
    """Call ``hook`` when ``plugin`` is unregistered, which Dask does not tell the plugin."""

    def remove_plugin(original: Callable[..., None], name: str | None = None) -> None:
        original(name)
        if name == plugin:
            hook()

    return patched(Feature.UNREGISTERING, {Name.REMOVE_PLUGIN: remove_plugin}, on=scheduler)


def on_unregister_from_workers(
    scheduler: Scheduler, plugin: str, hook: Callable[[], None]
) -> AbstractContextManager[None]:
    """Call ``hook`` just before the worker plugin ``plugin`` is unregistered."""
    if not Name.REMOVE_WORKER_PLUGIN.exists(scheduler):
        return nullcontext()
    original = scheduler.handlers[Name.REMOVE_WORKER_PLUGIN.handler]

    async def unregister(comm: object, name: str) -> object:
        if name == plugin:
            hook()
        return await original(comm, name=name)

    return handling(scheduler.handlers, Name.REMOVE_WORKER_PLUGIN.handler, unregister)


def offer_worker_plugin(scheduler: Scheduler, name: str, plugin: bytes | None) -> dict[str, Any]:
    """Give future workers a pickled plugin, or with None stop doing so.

    Return the message that does the same for a present worker. Dask's own method does both in one
    coroutine, which fails or hangs if a single worker does.
    """
    if plugin is None:
        scheduler.worker_plugins.pop(name, None)
        return {"op": "plugin-remove", "name": name}
    scheduler.worker_plugins[name] = plugin
    return {"op": "plugin-add", "plugin": plugin, "name": name}
