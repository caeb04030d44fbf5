"""The main code of a child. Hosts run on its main thread, and its `Agent` on another thread."""

from __future__ import annotations

import asyncio
import atexit
import faulthandler
import gc
import importlib
import os
import pickle
import signal
import socket
import sys
import threading
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NoReturn

import cloudpickle
import dask.config
from dask.typing import Key
from distributed.utils import import_file

from dask_gang._channel.messages import handles, to_error, to_problem
from dask_gang._channel.worker import Agent, WorkerService
from dask_gang._errors import GangError
from dask_gang._hosting.host import CallHost
from dask_gang._hosting.processes import ending, entering, messages, program, script
from dask_gang._hosting.processes.monitor import Descriptors
from dask_gang._hosting.processes.parcels import unpack
from dask_gang._hosting.processes.pieces import ChildPieces
from dask_gang._hosting.processes.pipe import Pipe
from dask_gang._hosting.processes.startup.sitecustomize import answer_with_stacks
from dask_gang._hosting.processes.template import VETTED
from dask_gang._hosting.worker import HostService
from dask_gang._runtime.future import Future
from dask_gang._runtime.loops import post

_CLOSED = to_problem(GangError("the worker has gone"))


def main(descriptors: Descriptors) -> None:
    """Run hosts until the child is to end. This returns only if it is to end as a script does."""
    ending.prepare()
    script.move_in()
    _reseed()
    for descriptor in (descriptors.messages, descriptors.parcels, descriptors.stacks):
        os.set_inheritable(descriptor, False)
    faulthandler.enable(all_threads=False)
    answer_with_stacks(descriptors.stacks)
    program.stacks_descriptor = descriptors.stacks
    child, own = _Child(descriptors.messages, descriptors.parcels), os.getpid()
    try:
        signal.signal(signal.SIGINT, _interrupt)
        while isinstance(work := child.work.get(), CallHost):
            work.run_here()
            del work
            if os.getpid() != own:  # The user's code has forked, and returned in the fork.
                os._exit(0)
        if work is None:
            ending.at_once(0)
        child.is_finishing = True
        ending.as_a_script()
    except KeyboardInterrupt:
        ending.at_once(128 + signal.SIGINT)
    except SystemExit as request:  # A signal's handler has asked for it.
        _exit(request)


def attach(messages: int, parcels: int) -> CallHost:
    """In a launched program: serve a new pipe to the worker, and return the host opened on it."""
    if not isinstance(host := _Child(messages, parcels).work.get(), CallHost):
        raise to_error(_CLOSED)
    return host


def _exit(request: SystemExit) -> NoReturn:
    """End the process with the request's exit code. The worker tells the owner of that."""
    ending.at_once(ending.exit_code(request))


def _reseed() -> None:
    """Seed NumPy and PyTorch anew, or all children of a template would draw the same numbers."""
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()


def _interrupt(number: int, frame: object) -> None:
    """Handle the SIGINT that comes before a kill. Code that handles SIGTERM gets that instead."""
    if callable(signal.getsignal(signal.SIGTERM)):
        signal.raise_signal(signal.SIGTERM)
    else:
        raise KeyboardInterrupt


class _Child:
    def __init__(self, *descriptors: int) -> None:
        #: The main thread's queue: a host to run, `Finish`, or None to end the child at once.
        self.work: SimpleQueue[CallHost | messages.Finish | None] = SimpleQueue()
        self.is_finishing = False
        self._agent: Agent | None = None
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(
            target=self._run_dask_gang_loop, args=[descriptors], daemon=True
        )
        # Registered first, so it runs after the user's exit functions.
        atexit.register(self._close)
        self._thread.start()

    def _run_dask_gang_loop(self, descriptors: Sequence[int]) -> None:
        # SIGINT has to reach the main thread, or it would not wake that thread from a system call.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        asyncio.set_event_loop(self._loop)
        try:
            self._loop.run_until_complete(self._serve(descriptors))
        finally:
            self.work.put(None)

    async def _serve(self, descriptors: Sequence[int]) -> None:
        sockets = [socket.socket(fileno=fd) for fd in descriptors]
        self._pipe = Pipe(sockets[0], sockets[1], self._receive)
        await self._pipe.serve(_CLOSED)
        for service in self._agent.services if self._agent else ():
            service.disconnected(self._pipe.problem or _CLOSED)

    def _close(self) -> None:
        """Close the pipe, so that the services release users' objects such as ``rank.state``."""
        if self.is_finishing:
            # The garbage collector may close a raw file before its buffer is written. So open files
            # are flushed first. The hosts are collected next, while the services still hold the
            # user's objects: those would otherwise be collected along with the hosts.
            ending.flush_files()
            gc.collect()
            post(self._loop, partial(self._pipe.close, _CLOSED))
            self._thread.join()

    def _receive(self, message: Any) -> object:
        if isinstance(message, messages.Finish):
            self.work.put(message)
            return None
        if self._agent is not None:
            return self._agent.route(message)
        try:
            self._set_up(message)
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
        return None

    def _set_up(self, message: messages.SetUp) -> None:
        os.environ.update(message.env)
        os.chdir(message.directory)
        config, worker, services = pickle.loads(message.data)
        if config.get("scheduler") == "dask.distributed":
            # A client on the worker has set this, but a child has no client yet.
            del config["scheduler"]
        dask.config.update(dask.config.config, config)
        worker.start(self._log_event)
        agent = self._agent = Agent(worker)
        agent.attach(self._pipe, [*services, _ChildService, ChildPieces])
        agent.service(_ChildService).own_path = list(message.path)
        agent.service(HostService).start = partial(self._start, agent.service(_ChildService))

    def _log_event(self, topic: str, event: object) -> None:
        self._pipe.send(messages.LogEvent(cloudpickle.dumps((topic, event))))
        self._pipe.wait_for_room()

    def _start(self, service: _ChildService, host: CallHost) -> None:
        host.fetch = partial(service.fetch, host)
        host.exit = _exit
        service.entered._when_done(partial(self.work.put, host))


class _ChildService(WorkerService):
    """Gets from the worker what hosts on its threads have at hand: inputs and importable code."""

    def __init__(self, agent: Agent) -> None:
        super().__init__(agent)
        #: The inputs of the last run, since the next one is likely to have the same partitions.
        self._kept: dict[Key, Any] = {}
        #: Done once `Enter` has come. Its result is the child's copy of a ``working_dir``, or None.
        self.entered: Future[str | None] = Future()
        #: The entries of ``sys.path`` that stay before the worker's.
        self.own_path: list[str] = []

    async def fetch(
        self, host: CallHost, keys: Sequence[Key], values: dict[Key, Any]
    ) -> bytes | None:
        assert isinstance(host.stream, Pipe)
        kept, self._kept = {key: self._kept[key] for key in keys if key in self._kept}, {}
        question = messages.GetInputs(host.id, keys, list(kept))
        failure, parcel = await host.stream.ask_parcel(question)
        if failure is None:
            # Unpickle on a thread, since that may import a library and so block the event loop.
            values.update(kept)
            values.update(await asyncio.to_thread(unpack, parcel))
            if host.keeps_inputs:
                self._kept = dict(values)
        return failure  # type: ignore[no-any-return]

    @handles(messages.Enter)
    def _enter(self, message: messages.Enter) -> None:
        self.own_path += entering.enter(message)
        self.entered._settle(message.folder)

    @handles(messages.GetLibraries)
    def _get_libraries(self, message: messages.GetLibraries) -> list[str]:
        return [name for name in VETTED if name in sys.modules]

    @handles(messages.SetImports)
    def _set_imports(self, message: messages.SetImports) -> None:
        own = [index for index, entry in enumerate(sys.path) if entry in self.own_path]
        place = max(own, default=-1) + 1
        sys.path[place:place] = [entry for entry in message.path if entry not in sys.path]
        # Nothing that is uploaded later replaces the modules of a working_dir.
        has_own = self.entered.done() and self.entered.result() is not None
        importlib.invalidate_caches()
        for file in () if has_own else message.uploads:
            if Path(file).suffix != ".py" or Path(file).stem in sys.modules:
                import_file(file)
