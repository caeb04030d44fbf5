"""A worker's children: their start, their memory, and their end."""

from __future__ import annotations

import asyncio
import logging
import os
import pickle
import socket
import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import cloudpickle
import dask.config
from dask.typing import Key
from dask.utils import format_bytes
from distributed import Worker

from dask_gang._channel.messages import Message, Problem, handles
from dask_gang._channel.worker import Agent, WorkerService
from dask_gang._dask import children as internals
from dask_gang._dask import resources
from dask_gang._hosting.inputs import fetch_inputs
from dask_gang._hosting.messages import HostStopped, Replies, StopHost
from dask_gang._hosting.processes import door, environment, memory, messages, shares, surroundings
from dask_gang._hosting.processes.launcher import Launcher, check_system
from dask_gang._hosting.processes.messages import Isolate
from dask_gang._hosting.processes.parcels import Parcel
from dask_gang._hosting.processes.process import Process
from dask_gang._hosting.processes.relay import RemoteHost, pass_on
from dask_gang._leases.share import SentShare, received
from dask_gang._runtime import settings
from dask_gang._values import payload

logger = logging.getLogger("dask_gang")

#: The least seconds between two looks at the children's memory.
_MEMORY_INTERVAL = 0.2
#: After this many seconds the owner is told what a child that is ending waits for.
_SLOW_EXIT = 10


def _environment(
    worker: Worker, share: SentShare | None, given: Mapping[str, str]
) -> environment.Environment:
    limits = shares.environment(received(share), resources.declared(worker))
    return environment.for_child(limits, given)


class Child:
    """A child process and its hosts. Only the latest runs, but an earlier one may be ending."""

    def __init__(self, service: ProcessService, first: Isolate) -> None:
        self.hosts: dict[str, RemoteHost] = {}
        self.first = self.latest = first
        #: The gang that keeps the child between runs. Without one, the child ends with its host.
        self.gang = first.gang
        #: The worker's version of each input that the child has kept, to tell if it is still valid.
        self.versions: dict[Key, object] = {}
        #: Once the child has begun to end as a script does: the task that waits for its exit.
        self.finishing: asyncio.Task[messages.FailedExit | None] | None = None
        self._service = service
        self._agent = service.agent
        self._is_orderly = True
        self._libraries: Sequence[str] | None = None
        self._asking: asyncio.Future[Sequence[str]] | None = None
        self._plugins = -1
        self._uploads = set(internals.uploads(service.worker))
        self._env = env = _environment(service.worker, first.share, first.env)
        config = dask.config.merge(dask.config.config, dask.config.collect_env(first.env))
        share = received(first.share)
        threads = share.threads if share else None
        # A driver makes a client of its own, and is on no worker as far as its code can tell.
        stand_in = internals.StandIn(service.worker, threads, is_ambient=first.mark != "driver")
        data = cloudpickle.dumps((config, stand_in, service.shared))
        variables, directory = dict(env.variables), os.getcwd()
        with ExitStack() as stack:  # If this fails, nothing has started.
            if first.program and first.mark != "driver":
                entrance = door.Door(partial(self._admit, data))
                stack.callback(entrance.close)
                variables[door.VARIABLE] = entrance.path
            self.process = Process(service.launcher, env, self._receive, self._printed)
            after_exit = stack.pop_all()
        self.process.gone.add_done_callback(lambda _: after_exit.close())
        self.process.pipe.send(messages.SetUp(variables, env.path, directory, data))
        #: Done when the process is gone, and its ``working_dir`` has been dealt with.
        self.ended = surroundings.provide(service.agent, self.process, first, self._printed)

    @property
    def idle(self) -> bool:
        return all(host.returned for host in self.hosts.values())

    def _admit(self, data: bytes, *sockets: socket.socket) -> None:
        """Connect a program that has called ``current_rank``. Its variables and directory stay."""
        self.process.attach(*sockets)
        self.process.pipe.send(messages.SetUp({}, (), os.curdir, data))
        self.process.pipe.send(messages.Enter(None, None))
        self.hosts[self.first.id].reopen()

    def share_imports(self) -> None:
        """Let the child import what the worker can.

        Each ``upload_file`` adds a plugin to the worker, so the number of plugins shows a change.
        """
        worker = self._agent.worker
        if self._plugins != (count := len(worker.plugins)):
            self._plugins, uploads = count, internals.uploads(worker)
            new = [file for name, file in uploads.items() if name not in self._uploads]
            self._uploads.update(uploads)
            self.process.pipe.send(messages.SetImports(list(map(str, sys.path)), new))

    def retire(self, is_orderly: bool) -> None:
        """End the child once it is idle: as a script ends, unless any caller was not orderly."""
        self.gang = None
        self._is_orderly &= is_orderly
        if self.idle and self._is_orderly:
            self.finish()
        elif self.idle:
            self.process.close(self.latest.grace)

    def finish(self) -> None:
        if not self.process.ending:
            self.process.ending = True
            self.note_libraries()
            self.process.pipe.send(messages.Finish())
            self.finishing = self._agent.background.start(self._await_exit())

    def note_libraries(self) -> None:
        """Have the template import the vetted modules that this child uses, for later children."""

        def note(answer: asyncio.Future[Sequence[str]]) -> None:
            if answer.cancelled() or answer.exception() or answer.result() == self._libraries:
                return
            self._libraries = libraries = answer.result()
            self._agent.stream.send(messages.LibrariesUsed(self.first.env, libraries))
            with suppress(OSError):  # The template has just died.
                self._service.launcher.preload(self._env, libraries)

        if self._asking is None or self._asking.done():
            # Ask one at a time, since native code may keep the child from answering.
            self._asking = self.process.pipe.ask(messages.GetLibraries())
            self._asking.add_done_callback(note)

    def warn(self, text: str) -> str:
        """Tell the worker's log, the owner and its job's log. ``text`` follows "the process"."""
        text = f"the process of {self.latest.label} on worker {self._agent.worker.address} {text}"
        logger.warning("After its run, %s", text)
        self._printed(f"After its run, {text}".splitlines(), True)
        if (log := self.process.output.log) is not None:
            log.write(f"After its run, {text}\n", True)
            log.end()
        return text

    async def _await_exit(self) -> messages.FailedExit | None:
        process, limit = self.process, settings.PROCESSES_EXIT_TIMEOUT.get()
        waited = 0
        if limit is None or limit > _SLOW_EXIT:
            await asyncio.wait([process.gone], timeout=(waited := _SLOW_EXIT))
            stack = await process.stack()
            if not process.gone.done():
                self.warn(f"waits for its threads and exit functions:\n{stack.rstrip()}")
        await asyncio.wait([process.gone], timeout=None if limit is None else limit - waited)
        if not process.gone.done():
            process.killed_for = (
                f"its threads and exit functions had not ended after {limit:g} s "
                "(gang.processes.exit-timeout)"
            )
            process.kill()
        await asyncio.wait([self.ended])
        if process.returncode == 0 or not self._is_orderly:
            return None
        return self.latest.rank or 0, process.returncode, self.warn(process.describe_end())

    def _receive(self, message: Message) -> object:
        if isinstance(message, messages.ForWorker):
            return self._agent.route_here(message, self)
        if isinstance(message, Replies | HostStopped):
            self.process.output.flush()
            self.hosts[message.id].heard(message)
            return None
        return pass_on(message, self._agent.stream)

    def _printed(self, lines: list[str], stderr: bool) -> None:
        latest = self.latest
        if not latest.is_shown:
            return
        # Between runs only the gang listens. On a link, lines arrive before their call's reply.
        listener = latest.listener if self.hosts else self.first.gang or latest.listener
        stream = self._agent.stream_for(listener)
        stream.send(messages.Printed(listener, latest.mark, lines, stderr))


class ProcessService(WorkerService):
    """Starts and ends a worker's children. It costs nothing until the first child is needed."""

    def __init__(self, agent: Agent) -> None:
        super().__init__(agent)
        #: The services that a child has too. `_plugin` has to list them before this service.
        self.shared = [type(service) for service in agent.services if service.in_children]
        self.launcher = Launcher([service.__module__ for service in self.shared])
        self._children: list[Child] = []
        self._watching: asyncio.Task[None] | None = None
        self._listed: list[tuple[str, int, int]] = []
        agent.teardown.callback(self._close)

    def open(self, spec: Isolate, report: Callable[[Message], None]) -> RemoteHost:
        """Find a rank's process from its gang's last run, or start one."""
        kept = [c for c in self._children if c.gang and c.gang == spec.gang]
        child = next((c for c in kept if c.latest.rank == spec.rank), None)
        if child is None or not child.idle or child.process.ending:
            taken, child = child is not None, self._start(spec)
            if taken:  # A rank has started a run of its own, and waits for it.
                child.gang = None
        child.process.output.start_over()
        child.latest = spec
        child.share_imports()
        return RemoteHost(self.agent, child, spec, report)

    def host(self, id: str) -> RemoteHost | None:
        return next((child.hosts[id] for child in self._children if id in child.hosts), None)

    def _start(self, spec: Isolate) -> Child:
        check_system(self.worker.address)
        child = Child(self, spec)
        self._children.append(child)
        child.process.gone.add_done_callback(partial(self._gone, child))
        if self._watching is None or self._watching.done():
            self._watching = self.agent.background.start(self._watch_memory())
        return child

    def _gone(self, child: Child, _: object) -> None:
        self._children.remove(child)
        self.launcher.reap()
        if child.gang is not None:
            how = "had to be stopped." if child.process.ending else child.process.describe_end()
            cause = f"the process of {child.latest.label} on worker {self.worker.address} {how}"
            self.agent.stream.send(messages.ProcessLost(child.gang, cause))
            if not child.hosts and not child.process.ending:
                child.warn(child.process.describe_end())
        self._list()
        # After exit code 0, wait for `ended`, so that the owner gets all output and warnings before
        # the news of the host's end.
        last = child.ended if child.process.returncode == 0 else child.process.gone
        for host in list(child.hosts.values()):
            if (step := child.finishing or last).done():
                host.process_gone()
            else:
                step.add_done_callback(lambda _, host=host: host.process_gone())  # type: ignore[misc]

    async def _watch_memory(self) -> None:
        """A nanny sees only the worker's own memory, so each child is held to its limit here."""
        clock, pause = self.agent.loop.time, _MEMORY_INTERVAL
        while self._children:
            await asyncio.sleep(pause)
            limit, started = internals.memory_limit(self.worker), clock()
            processes = {one.process.pid: one.process for one in self._children if one.process.pid}
            measured = await asyncio.to_thread(memory.of_families, processes, limit)
            for pid, used in measured.items():
                processes[pid].memory = used
                if 0 < limit < used:
                    processes[pid].killed_for = (
                        f"it used {format_bytes(used)} of memory, with all that it had started, "
                        f"and the worker's memory_limit allows {format_bytes(limit)}"
                    )
                    processes[pid].kill()
            pause = min(max(_MEMORY_INTERVAL, 10 * (clock() - started)), 1)
            self._list()
            for child in self._children:
                child.note_libraries()

    def _list(self) -> None:
        processes = [(child.latest.label, child.process) for child in self._children]
        rows = [
            (label, one.pid, one.memory or memory.of_one(one.pid))
            for label, one in processes
            if one.pid
        ]
        if rows != self._listed:
            self._listed = rows
            self.agent.stream.send(messages.ProcessList(rows))

    def _close(self) -> None:
        for child in self._children:
            if child.finishing:
                child.warn("is killed as its worker closes, before its threads have ended")
            child.process.ending = True
            child.process.kill()
        self.launcher.close()

    # From the scheduler

    @handles(messages.WarmUp)
    def _warm_up(self, message: messages.WarmUp) -> None:
        with suppress(OSError):  # The start of a child meets the same error, and reports it.
            env = _environment(self.worker, message.share, message.env)
            self.launcher.warm_up(env, message.libraries)

    @handles(Isolate)
    def _isolate(self, message: Isolate) -> None:
        try:
            self.open(message, self._tell_scheduler)
        except Exception as error:
            where = f"{message.label} on worker {self.worker.address}"
            text = f"cannot start a process for {where}: {payload.describe_error(error)}"
            self._tell_scheduler(messages.HostExited(message.id, None, text))
            # Drop the host's later messages, which would otherwise open it on a thread.
            self.agent.relays[message.id] = self._drop_until_stopped

    def _drop_until_stopped(self, message: Message) -> None:
        if isinstance(message, StopHost):
            del self.agent.relays[message.id]
            self._tell_scheduler(HostStopped(message.id))

    def _tell_scheduler(self, message: Message) -> None:
        if isinstance(message, Replies):
            self._list_new()
            self.agent.stream_for(message.id).send(message)
        else:
            self.agent.stream.send(message)

    def _list_new(self) -> None:
        """List a new child before its first reply, so that the receiver finds it in `status`."""
        if len(self._listed) != len(self._children):
            self._list()

    @handles(messages.EndProcesses)
    def _end_processes(
        self, message: messages.EndProcesses
    ) -> Awaitable[messages.FailedExit | None]:
        children = [child for child in self._children if child.first.gang == message.gang]
        for child in children:
            child.retire(message.is_orderly)
        return _first_failure(children)

    # From children

    @handles(messages.GetInputs)
    def _get_inputs(
        self, message: messages.GetInputs, child: Child
    ) -> Awaitable[tuple[bytes | None, Parcel]] | tuple[None, Parcel]:
        versions = {key: internals.version_of(self.worker, key) for key in message.keys}
        same = {k for k in message.kept if versions[k] and versions[k] == child.versions.get(k)}
        child.versions = versions
        if needed := [key for key in message.keys if key not in same]:
            return self._pack_inputs(message.id, needed, child)
        return None, pickle.dumps({})

    async def _pack_inputs(
        self, id: str, keys: list[Key], child: Child
    ) -> tuple[bytes | None, Parcel]:
        values: dict[Key, Any] = {}
        try:
            if (failure := await fetch_inputs(self.agent, id, keys, values)) is not None:
                return failure, b""
            return None, await child.process.pipe.pack(values, f"the data of {child.latest.label}")
        except Exception as error:
            return payload.dump_error(error), b""

    @handles(messages.LimitCall)
    def _limit(self, message: messages.LimitCall, child: Child) -> object:
        return child.hosts[message.id].limit(message)

    @handles(messages.StopClock)
    def _stop_clock(self, message: messages.StopClock, child: Child) -> None:
        child.hosts[message.id].stop_clock(message.number)

    @handles(messages.LogEvent)
    def _log_event(self, message: messages.LogEvent, child: Child) -> None:
        self.worker.log_event(*pickle.loads(message.data))

    # Hooks

    def disconnected(self, problem: Problem) -> None:
        self._listed = []
        for child in self._children:
            child.retire(is_orderly=False)
            for host in child.hosts.values():
                host.stop(problem)

    def busy(self) -> bool:
        return bool(self._children)


async def _first_failure(children: Sequence[Child]) -> messages.FailedExit | None:
    failures = []
    for child in children:
        await asyncio.wait([child.ended])
        if child.finishing is not None:
            failures.append(await asyncio.shield(child.finishing))
    return next(filter(None, failures), None)
