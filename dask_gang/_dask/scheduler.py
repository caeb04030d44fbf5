"""Private names of ``distributed.Scheduler`` that the hub needs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

from dask.typing import Key
from distributed import Scheduler

from dask_gang._dask.wrapping import handling, wrapped


class Submission(NamedTuple):
    """What Dask's ``update_graph`` hook does not say of a graph."""

    #: The key of the task that submitted it.
    submitter: Key | None = None
    #: Those of the whole graph. Dask gives them only to the tasks that are new to it.
    annotations: Mapping[str, Any] = {}


def on_submission(
    scheduler: Scheduler, hook: Callable[[Submission], None]
) -> AbstractContextManager[None]:
    """Call ``hook`` just before the plugins hear of each graph."""

    def create(original: Callable[..., Any], **graph: Any) -> Any:
        hook(Submission(graph["submitting_task"], graph["global_annotations"] or {}))
        return original(**graph)

    return wrapped(scheduler, "_create_taskstate_from_graph", create)


def reset_idle_clock(scheduler: Scheduler) -> None:
    scheduler.idle_since = None


@contextmanager
def raising_adaptive_target(scheduler: Scheduler, demand: Callable[[], int]) -> Iterator[None]:
    """Keep the number of workers that an adaptive cluster aims for at ``demand()`` or more."""

    def target(original: Callable[..., int], *args: Any, **kwargs: Any) -> int:
        return max(original(*args, **kwargs), demand())

    with (
        wrapped(scheduler, "adaptive_target", target),
        handling(scheduler.handlers, "adaptive_target", scheduler.adaptive_target),
    ):
        yield


def on_surplus(scheduler: Scheduler, hook: Callable[[str], None]) -> AbstractContextManager[None]:
    """Call ``hook`` with each worker that an adaptive cluster is told it may retire."""

    def workers_to_close(**options: Any) -> list[str]:
        workers = scheduler.workers_to_close(**options)
        for worker in workers:
            hook(scheduler.aliases.get(worker, worker))
        return workers

    return handling(scheduler.handlers, "workers_to_close", workers_to_close)


def on_unregister(
    scheduler: Scheduler, plugin: str, hook: Callable[[], None]
) -> AbstractContextManager[None]:
    """Call ``hook`` when ``plugin`` is unregistered, which Dask does not tell the plugin."""

    def remove_plugin(original: Callable[..., None], name: str | None = None) -> None:
        original(name)
        if name == plugin:
            hook()

    return wrapped(scheduler, "remove_plugin", remove_plugin)


def offer_worker_plugin(scheduler: Scheduler, name: str, plugin: bytes | None) -> dict[str, Any]:
    """Give future workers a pickled plugin, or stop with None. Return the present ones' message.

    Dask's own method does both in one coroutine, which fails or hangs with a single worker.
    """
    if plugin is None:
        scheduler.worker_plugins.pop(name, None)
        return {"op": "plugin-remove", "name": name}
    scheduler.worker_plugins[name] = plugin
    return {"op": "plugin-add", "plugin": plugin, "name": name}
