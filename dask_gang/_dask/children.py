"""Private names of Dask for running code in a worker's child processes, and loading its data."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor, Future
from contextlib import suppress
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any, NoReturn

import dask.config
import distributed.actor
import distributed.client
import distributed.semaphore
import distributed.worker
from dask.typing import Key
from distributed import Client, Scheduler, Worker
from distributed.diagnostics.plugin import UploadFile
from distributed.spill import SpillBuffer
from tornado.ioloop import IOLoop

from dask_gang._dask.client import cluster_of
from dask_gang._dask.worker import CLUSTER
from dask_gang._errors import GangError

#: These modules use a worker's data and connections, and not a client's, if ``get_worker()`` works.
SHORTCUTS = (distributed.actor, distributed.client, distributed.semaphore)


def _no_worker() -> NoReturn:
    raise ValueError("No worker found")


class StandIn:
    """What ``get_worker()`` returns in a child: facts for users' code and the trainers.

    Dask's own tools do not see the stand-in. To them the child is an ordinary client, which
    connects when ``get_client()`` is first called.
    """

    def __init__(self, worker: Worker, threads: int | None, is_ambient: bool) -> None:
        """With ``is_ambient``, every thread of the child finds the stand-in, not only a host's."""
        self._is_ambient = is_ambient
        self.address = worker.address
        self.contact_address = worker.contact_address
        self.name = worker.name
        self.id = worker.id
        self.ip = worker.ip
        self.local_directory = worker.local_directory
        self.security = worker.security
        self.scheduler = SimpleNamespace(address=worker.scheduler.address)
        resources = dict(worker.state.total_resources)
        threads = threads or worker.state.nthreads
        self.state = SimpleNamespace(nthreads=threads, total_resources=resources)
        self.extensions: dict[str, Any] = {CLUSTER: worker.extensions.get(CLUSTER)}
        self._client: Client | None = None

    def start(self, log_event: Callable[[str, Any], None]) -> None:
        """Install the stand-in in the child. Call this on the child's event loop."""
        self.loop = IOLoop.current()
        self.log_event = log_event
        self._connecting = threading.Lock()
        for module in SHORTCUTS:
            vars(module)["get_worker"] = _no_worker
        if self._is_ambient:  # So the user's threads and exit functions find the client too.
            vars(distributed.worker)["_worker_cvar"] = ContextVar("_worker_cvar", default=self)

    @property
    def client(self) -> Client:
        return self._get_client()

    def _get_client(self, timeout: float | None = None) -> Client:
        address = self.scheduler.address
        with suppress(ValueError):  # The user's code may have made its own, as a script would.
            own: Client = Client.current()
            if own.status == "running" and cluster_of(own) == self.extensions[CLUSTER]:
                return own
        if address.startswith("inproc://"):
            raise GangError(
                f"a process cannot reach the scheduler at {address}, which listens only within "
                'its own process. Start the cluster with protocol="tcp://", or processes=True.'
            )
        with self._connecting:
            if self._client is None or self._client.status == "closed":
                timeout = timeout or dask.config.get("distributed.comm.timeouts.connect")
                self._client = Client(
                    address,
                    security=self.security,
                    name="worker",
                    direct_to_workers=True,
                    timeout=timeout,
                )
        return self._client

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f'with isolation="process", get_worker() is not the worker itself and has no {name!r}'
        )

    def __repr__(self) -> str:
        return f"<Process {os.getpid()} of worker {self.address}>"


def uploads(worker: Worker) -> dict[str, str]:
    """The path of each file that ``upload_file`` has loaded, by the name of its plugin."""
    return {
        name: os.path.join(worker.local_directory, plugin.filename)
        for name, plugin in worker.plugins.items()
        if isinstance(plugin, UploadFile) and plugin.load
    }


def version_of(worker: Worker, key: Key) -> object:
    """A token that stays equal while the worker keeps the same value for ``key``, or None."""
    task = worker.state.tasks.get(key)
    return None if task is None or task.state != "memory" else (weakref.ref(task), task.run_id)


def memory_limit(worker: Worker) -> int:
    """The bytes at which a nanny would end the worker, or 0 if none would."""
    fraction = dask.config.get("distributed.worker.memory.terminate") if worker.nanny else 0
    return int((worker.memory_manager.memory_limit or 0) * (fraction or 0))


def sizes_of(scheduler: Scheduler, keys: Iterable[Key]) -> list[int]:
    """The bytes of each key's value, or 0 if they are not known."""
    return [0 if task is None else max(task.nbytes, 0) for task in map(scheduler.tasks.get, keys)]


def spilled_size(worker: Worker, key: Key) -> int:
    """The bytes that reading this value of the worker would bring into its memory."""
    if not isinstance(worker.data, SpillBuffer) or key in worker.data.fast:
        return 0
    task = worker.state.tasks.get(key)
    return 0 if task is None else task.nbytes or 0


def spill_one(worker: Worker) -> bool:
    """Have the worker write one value to its disk. False if it cannot."""
    data = worker.data
    return isinstance(data, SpillBuffer) and bool(data.fast) and data.evict() != -1


class WrappingExecutor(Executor):
    """An executor for a worker that has its tasks run elsewhere.

    ``start(key, task, inputs)`` is called on the loop, and returns a function that waits for the
    task's result.
    """

    def __init__(self, start: Callable[[Key, Any, Mapping[Key, Any]], Callable[[], Any]]) -> None:
        self._start = start

    def submit(self, fn: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Start the task elsewhere, and run ``fn`` on a thread that waits for its result.

        ``fn`` is Dask's function that calls a task with its inputs and records the outcome.
        """
        task, inputs = args[:2]
        result = self._start(task.key, task, inputs)
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()

        def work() -> None:
            try:
                future.set_result(fn(lambda _: result(), *args[1:], **kwargs))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=work, name=f"dask-gang: {task.key}", daemon=True).start()
        return future
