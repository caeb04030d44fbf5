"""Private names of Dask that are needed to keep a task from a process that cannot load it.

A worker unpickles its tasks as part of its stream from the scheduler. If that raises, the stream
ends, and the worker and its nanny close for good.
"""

from __future__ import annotations

import functools
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import distributed.protocol.pickle
from dask._task_spec import DataNode, Task, _execute_subgraph
from dask.typing import Key
from distributed import Client, Scheduler
from distributed.protocol.serialize import ToPickle
from distributed.scheduler import TaskState

from dask_gang._dask.patches import Feature, Name, patched

# This travels as source text, which needs neither the package nor the scheduler's Python.
_LOAD = """
import pickle
try:
    spec = pickle.loads(data, buffers=buffers)
except Exception as error:
    exec(fail)
"""
_FAIL = """
from dask._task_spec import Task
problem = ImportError(f"{type(error).__name__}: {str(error).rstrip('.')}, so {refusal}. {advice}")
def cannot_be_loaded():
    raise problem
spec = Task(key, cannot_be_loaded)
"""


def _python_behind(comm: Any) -> str | None:
    """The peer's minor version of Python, from Dask's handshake, or None if it is ours."""
    version = tuple(getattr(comm, "remote_info", {}).get("python", sys.version_info)[:2])
    return None if version == sys.version_info[:2] else "{}.{}".format(*version)


def other_python_of(scheduler: Scheduler, address: str) -> str | None:
    """A worker's minor version of Python, if it is not the scheduler's."""
    return _python_behind(getattr(scheduler.stream_comms.get(address), "comm", None))


def other_python_for(client: Client) -> str | None:
    """The scheduler's minor version of Python, if it is not the client's."""
    return _python_behind(getattr(getattr(client, "scheduler_comm", None), "comm", None))


class _Shielded:
    """An object that unpickles as the task or, failing that, as a task that raises the cause."""

    def __init__(self, key: Key, spec: object, refusal: str, advice: str) -> None:
        self._spec = spec
        self._names = {"key": key, "refusal": refusal, "advice": advice, "fail": _FAIL}

    def __reduce__(self) -> tuple[object, ...]:
        buffers: list[pickle.PickleBuffer] = []
        data = distributed.protocol.pickle.dumps(self._spec, buffer_callback=buffers.append)
        names = {**self._names, "load": _LOAD, "data": data, "buffers": buffers}
        return eval, ("exec(load) or spec", names)


def shielding(
    advise: Callable[[Scheduler, TaskState, str], str | None], on: Scheduler | None = None
) -> AbstractContextManager[None]:
    """Make a task that its worker cannot unpickle fail, if ``advise`` has advice for that case.

    ``advise`` gets each task that is sent, and the address of its worker.
    """

    def to_message(
        original: Callable[[TaskState], Any], scheduler: Scheduler, task: TaskState, *args: Any
    ) -> Any:
        message, worker = original(task, *args), task.processing_on
        # Nothing is pickled for a worker with an "inproc" address.
        if worker is None or worker.address.startswith("inproc:"):
            return message
        if advice := advise(scheduler, task, worker.address):
            refusal = f"worker {worker.address} cannot load the task {task.key!r}"
            message["run_spec"] = ToPickle(_Shielded(task.key, task.run_spec, refusal, advice))
        return message

    def of_any(original: Callable[..., Any], scheduler: Scheduler, *args: Any) -> Any:
        return to_message(functools.partial(original, scheduler), scheduler, *args)

    def of_one(original: Callable[..., Any], *args: Any) -> Any:
        assert on is not None
        return to_message(original, on, *args)

    return patched(Feature.SHIELDING, {Name.TASK_MESSAGE: of_any if on is None else of_one}, on)


def functions_in(spec: object) -> Iterator[object]:
    """What a task calls or is given to call, also where Dask has fused or nested tasks."""
    pending = [spec]
    while pending:
        if isinstance(item := pending.pop(), Task):
            pending += item.func, *item.args, *item.kwargs.values()
            if item.func is _execute_subgraph:
                pending += item.args[0].values()
        elif isinstance(item, functools.partial):
            pending += item.func, *item.args
        elif isinstance(item, DataNode):
            pending.append(item.value)
        elif callable(item):
            yield item


@contextmanager
def submitting_to_other_pythons(
    surround: Callable[[str], AbstractContextManager[None]],
) -> Iterator[None]:
    """A client whose scheduler has another Python pickles its graphs inside ``surround(version)``.

    Other clients, present and future, are left as they are.
    """
    attribute = Name.SUBMIT_GRAPH.attribute

    def consider(client: Client) -> None:
        version = other_python_for(client)

        def submit(*args: Any, **kwargs: Any) -> Any:
            assert version is not None
            with surround(version):
                return getattr(type(client), attribute)(client, *args, **kwargs)

        if version is not None:
            vars(client)[attribute] = submit

    async def connect(original: Callable[..., Any], client: Client, *args: Any, **kw: Any) -> None:
        await original(client, *args, **kw)
        consider(client)

    with patched(Feature.SHIELDING, {Name.CLIENT_CONNECT: connect}):
        for client in list(Client._instances):
            consider(client)
        yield
