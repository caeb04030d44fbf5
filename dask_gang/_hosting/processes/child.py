"""The program of a child. Hosts run on its main thread, and its agent on a loop beside that."""

from __future__ import annotations

import asyncio
import atexit
import faulthandler
import gc
import importlib
import io
import logging
import os
import pickle
import signal
import socket
import stat
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, cast

import cloudpickle
import dask.config
from dask.typing import Key
from distributed.utils import import_file

from dask_gang._channel.messages import handles, to_problem
from dask_gang._channel.worker import Agent, WorkerService
from dask_gang._dask.children import StandIn
from dask_gang._errors import GangError
from dask_gang._hosting.host import CallHost
from dask_gang._hosting.processes import entering, messages, program
from dask_gang._hosting.processes.monitor import Descriptors
from dask_gang._hosting.processes.parcels import unpack
from dask_gang._hosting.processes.pieces import ChildPieces
from dask_gang._hosting.processes.pipe import Pipe
from dask_gang._hosting.processes.startup.sitecustomize import answer_with_stacks
from dask_gang._hosting.worker import HostService
from dask_gang._runtime.future import Future


def main(descriptors: Descriptors) -> None:
    _forget_template()
    faulthandler.enable(all_threads=False)
    answer_with_stacks(descriptors.stacks)
    program.stacks_descriptor = descriptors.stacks
    signal.signal(signal.SIGINT, _interrupt)
    if logging.lastResort is not None:  # A logger that was given a level needs no handler too.
        logging.lastResort.setLevel(logging.NOTSET)
    child = _Child()
    threading.Thread(target=_run_dask_gang_loop, args=(child, descriptors), daemon=True).start()
    own = os.getpid()
    with suppress(KeyboardInterrupt):
        while (host := child.hosts.get()) is not None:
            host.run_here()
            del host
    if os.getpid() == own:
        child.end()


def _run_dask_gang_loop(child: _Child, descriptors: Descriptors) -> None:
    # The signal has to reach the main thread, or it would not wake that from a system call.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        asyncio.run(child.serve(descriptors))
    finally:
        child.hosts.put(None)


def _forget_template() -> None:
    """Without this, all the children of a template would draw the same random numbers."""
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()
    atexit._clear()  # What the template has made is not this child's to remove.


def _flush_files() -> None:
    """A script that leaves a file open loses nothing that it has written, and nor may a rank."""
    for one in gc.get_objects():
        if issubclass(type(one), (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)):
            with suppress(Exception):  # It is closed, or cannot be written.
                if stat.S_ISREG(os.fstat(one.fileno()).st_mode):  # A pipe might block.
                    one.flush()


def _interrupt(number: int, frame: object) -> None:
    """The child is about to be killed. Code that has a handler for SIGTERM expects it now."""
    if callable(signal.getsignal(signal.SIGTERM)):
        signal.raise_signal(signal.SIGTERM)
    else:
        raise KeyboardInterrupt


class _Child:
    def __init__(self) -> None:
        #: The work of the main thread. None ends it.
        self.hosts: SimpleQueue[CallHost | None] = SimpleQueue()
        self._agent: Agent | None = None

    async def serve(self, descriptors: Descriptors) -> None:
        sockets = [socket.socket(fileno=fd) for fd in (descriptors.messages, descriptors.parcels)]
        self._pipe = Pipe(sockets[0], sockets[1], self._receive)
        await self._pipe.serve(to_problem(GangError("the worker has gone")))
        for service in self._agent.services if self._agent else ():
            service.disconnected(self._pipe.problem or ("GangError", ""))

    def end(self) -> None:
        """Do what matters of an interpreter's exit. All of it takes long with torch imported."""
        atexit._run_exitfuncs()
        logging.shutdown()
        _flush_files()
        if self._agent is not None:
            self._agent.teardown.close()
            cast(StandIn, self._agent.worker).close_client()

    def _exit(self, request: SystemExit) -> None:
        """Do what ``sys.exit`` does in a script. The worker tells the owner of the exit."""
        code = request.code
        try:
            if code is not None and not isinstance(code, int):
                print(code, file=sys.stderr)
            self.end()
        finally:
            os._exit(code & 255 if isinstance(code, int) else int(code is not None))

    def _receive(self, message: Any) -> object:
        if self._agent is not None:
            return self._agent.route(message)
        try:
            self._set_up(message)
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
        return None

    def _set_up(self, message: messages.SetUp) -> None:
        os.environ.clear()
        os.environ.update(message.env)
        os.chdir(message.directory)
        config, worker, services = pickle.loads(message.data)
        if config.get("scheduler") == "dask.distributed":
            del config["scheduler"]  # The worker's client has set it, and a child has none yet.
        dask.config.update(dask.config.config, config)
        worker.start(lambda *event: self._pipe.send(messages.LogEvent(cloudpickle.dumps(event))))
        agent = self._agent = Agent(worker)
        agent.attach(self._pipe, [*services, _ChildService, ChildPieces])
        agent.service(HostService).start = partial(self._start, agent.service(_ChildService))

    def _start(self, service: _ChildService, host: CallHost) -> None:
        host.fetch = partial(service.fetch, host)
        host.exit = self._exit
        service.entered._when_done(partial(self.hosts.put, host))


class _ChildService(WorkerService):
    """Gets from the worker what hosts would find there."""

    def __init__(self, agent: Agent) -> None:
        super().__init__(agent)
        #: The inputs of the last run, since the next one is likely to have the same partitions.
        self._kept: dict[Key, Any] = {}
        #: It gets the child's copy of a ``working_dir``, or None.
        self.entered: Future[str | None] = Future()

    async def fetch(
        self, host: CallHost, keys: Sequence[Key], values: dict[Key, Any]
    ) -> bytes | None:
        assert isinstance(host.stream, Pipe)
        kept, self._kept = {key: self._kept[key] for key in keys if key in self._kept}, {}
        question = messages.GetInputs(host.id, keys, list(kept))
        failure, buffers = await host.stream.ask_parcel(question)
        if failure is None:
            # Unpickling may import a library, for which the loop cannot wait.
            values.update(kept)
            values.update(await asyncio.to_thread(unpack, buffers))
            if host.keeps_inputs:
                self._kept = dict(values)
        return failure  # type: ignore[no-any-return]

    @handles(messages.Enter)
    def _enter(self, message: messages.Enter) -> None:
        entering.enter(message)
        self.entered._settle(message.folder)

    @handles(messages.SetImports)
    def _set_imports(self, message: messages.SetImports) -> None:
        # A working_dir stays first, and nothing that is uploaded later replaces its modules.
        has_own = self.entered.done() and self.entered.result() is not None
        sys.path[has_own:has_own] = [entry for entry in message.path if entry not in sys.path]
        importlib.invalidate_caches()
        for file in () if has_own else message.uploads:
            if Path(file).suffix != ".py" or Path(file).stem in sys.modules:
                import_file(file)
