"""A worker's children, and the relay between each of their hosts and the scheduler."""

from __future__ import annotations

import asyncio
import logging
import os
import pickle
import signal
import sys
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import cloudpickle
import dask.config
from dask.typing import Key
from dask.utils import format_bytes

from dask_gang._channel.messages import Message, Problem, Question, handles
from dask_gang._channel.stream import Stream
from dask_gang._channel.worker import Agent, WorkerService
from dask_gang._dask import children as internals
from dask_gang._dask import resources
from dask_gang._errors import LeaseLostError
from dask_gang._hosting.inputs import fetch_inputs
from dask_gang._hosting.messages import GetStack, HostStopped, Replies, RunCall, StopHost
from dask_gang._hosting.processes import messages, shares, surroundings
from dask_gang._hosting.processes.launcher import Launcher, check_system
from dask_gang._hosting.processes.messages import Isolate
from dask_gang._hosting.processes.parcels import Parcel
from dask_gang._hosting.processes.process import Process
from dask_gang._leases.share import received
from dask_gang._runtime import payload
from dask_gang._text import printable

logger = logging.getLogger("dask_gang")

#: The seconds between two looks at the children's memory.
_MEMORY_INTERVAL = 0.2
#: The part of the grace in which a host may end by itself, before it is interrupted.
_UNDISTURBED = 1 / 3


class Child:
    """A process and the hosts in it. Only the latest runs, but an earlier one may be ending."""

    def __init__(self, service: ProcessService, first: Isolate) -> None:
        self.hosts: dict[str, RemoteHost] = {}
        self.latest = first
        #: The gang that keeps it between runs. Without one it ends with its host.
        self.gang = first.gang
        #: For each input that it has kept, what tells whether the worker's value is still that one.
        self.versions: dict[Key, object] = {}
        self._service = service
        self._agent = service.agent
        self._plugins = -1
        self._uploads = set(internals.uploads(service.worker))
        share = received(first.share)
        limits = shares.environment(share, resources.declared(service.worker))
        env = {**os.environ, **limits, **first.env}
        config = dask.config.merge(dask.config.config, dask.config.collect_env(first.env))
        stand_in = internals.StandIn(service.worker, share.threads if share else None)
        data = cloudpickle.dumps((config, stand_in, service.shared))
        set_up = messages.SetUp(env, os.getcwd(), data)  # If this fails, nothing has started.
        self.process = Process(service.launcher, env, self._receive, self._printed)
        self.process.pipe.send(set_up)
        surroundings.provide(service.agent, self.process, first, self._printed)

    @property
    def idle(self) -> bool:
        return all(host.returned for host in self.hosts.values())

    def share_imports(self) -> None:
        """Let it import what the worker can. Each ``upload_file`` adds a plugin to the worker."""
        worker = self._agent.worker
        if self._plugins != (count := len(worker.plugins)):
            self._plugins, uploads = count, internals.uploads(worker)
            new = [file for name, file in uploads.items() if name not in self._uploads]
            self._uploads.update(uploads)
            self.process.pipe.send(messages.SetImports(list(map(str, sys.path)), new))

    def retire(self) -> None:
        """End it as soon as it is idle."""
        self.gang = None
        if self.idle:
            self.process.close(self.latest.grace)

    def _receive(self, message: Message) -> object:
        if isinstance(message, messages.ForWorker):
            return self._agent.route_here(message, self)
        if isinstance(message, Replies | HostStopped):
            self.process.output.flush()
            self.hosts[message.id].heard(message)
            return None
        return _pass_on(message, self._agent.stream)

    def _printed(self, lines: list[str], stderr: bool) -> None:
        latest = self.latest
        if not latest.is_shown:
            return
        # On the link they arrive before the reply of the call that has printed them.
        stream = self._agent.stream_for(latest.listener)
        stream.send(messages.Printed(latest.listener, latest.mark, lines, stderr))


class RemoteHost:
    """The worker's end of a host in a child. ``report`` gets its replies, and news of its end."""

    def __init__(
        self, agent: Agent, child: Child, spec: Isolate, report: Callable[[Message], None]
    ) -> None:
        self.id = spec.id
        self.child = child
        #: Whether it is a rank that has its result, and so is about to end by itself.
        self.returned = False
        self._agent = agent
        self._spec = spec
        self._report = report
        self._timers: list[asyncio.TimerHandle] = []
        #: For each running call with a timeout, what kills the process when that has passed.
        self._limits: dict[int, asyncio.Task[None]] = {}
        self._overdue: tuple[int, str] | None = None
        child.hosts[self.id] = self
        agent.relays[self.id] = self.relay

    def relay(self, message: Message) -> object:
        """Take a message from the scheduler."""
        if isinstance(message, StopHost):
            return self._confirm(self.stop(message.problem))
        if isinstance(message, GetStack):
            return self.stack()
        if isinstance(message, RunCall):
            self.child.share_imports()
        return _pass_on(message, self.child.process.pipe)

    def stop(self, problem: Problem | None) -> asyncio.Future[None]:
        """Ask it to stop, then interrupt it, and then kill it. Returns the child's answer."""
        process, grace, loop = self.child.process, self._spec.grace, self._agent.loop
        if not self._timers and not self.returned:
            self._timers = [loop.call_later(grace, process.kill)]
            if self._spec.program and process.pipe.problem:
                # As torchrun does, pass on Ctrl-C, which ends the lease, and else terminate.
                interrupted = problem is not None and problem[0] == LeaseLostError.__name__
                process.signal_group(signal.SIGINT if interrupted else signal.SIGTERM)
            else:
                self._timers.append(loop.call_later(grace * _UNDISTURBED, process.interrupt))
        answer = process.pipe.ask(StopHost(self.id, problem))
        answer.add_done_callback(lambda done: done.cancelled() or done.exception())
        return answer

    def limit(self, call: messages.LimitCall) -> Awaitable[object] | None:
        """Start the clock of a call. In a process that is being killed, it never starts."""
        if self._overdue is not None:
            return asyncio.shield(self.child.process.gone)
        self._limits[call.number] = self._agent.background.start(self._enforce(call))
        return None

    async def _enforce(self, call: messages.LimitCall) -> None:
        await asyncio.sleep(call.seconds)
        where = f"{self._spec.label} on worker {self._agent.worker.address}"
        text = (
            f"{printable(call.method or 'close')}() of {where} timed out after {call.seconds:g} s, "
            "so its process was killed"
        )
        if self._overdue is None:
            # The signal that asks for the stack may end a system call early, and with it the call.
            self._overdue = call.number, text
            self._overdue = call.number, f"{text}. It was here:\n{await self.stack()}"
            self.child.process.kill()

    def heard(self, message: Replies | HostStopped) -> None:
        child, process = self.child, self.child.process
        if isinstance(message, Replies):
            if self._overdue is not None:
                return
            for number in self._limits.keys() & message.numbers:
                self._limits.pop(number).cancel()
            is_rank = self._spec.rank is not None
            self.returned = is_rank and not self._timers and not message.replies[0][1]
            self._report(message)
        elif self.returned or (child.gang and not process.ending and not process.descendants()):
            self._end()
            if child.gang is None:
                child.retire()
        else:
            process.close(self._spec.grace)  # It keeps its worker until the process is gone.

    def process_gone(self) -> None:
        process = self.child.process
        if self._spec.program and process.returncode == 0 and not self._timers:
            self._report(Replies(self.id, [(pickle.dumps(None), "")], [0]))
        elif not process.ending and not self.returned:
            where = f"{self._spec.label} on worker {self._agent.worker.address}"
            text = f"the process of {where} {process.describe_end()}"
            overdue, text = self._overdue or (None, text)
            self._report(messages.HostExited(self.id, process.returncode, text, overdue))
        self._end()

    def _end(self) -> None:
        for limit in self._limits.values():
            limit.cancel()
        for timer in self._timers:
            timer.cancel()
        del self.child.hosts[self.id], self._agent.relays[self.id]
        self._report(HostStopped(self.id))

    async def _confirm(self, answer: asyncio.Future[None]) -> None:
        """A peer's error may be the echo of this child's death, which has to be reported first."""
        await asyncio.wait([answer], timeout=0.4)
        if answer.done() and answer.exception():
            await asyncio.wait([self.child.process.gone], timeout=0.55)

    async def stack(self) -> str:
        process = self.child.process
        pid = process.interpreter() if self._spec.program else process.pid
        if pid is None and process.pid is not None:
            return "  Its program is not Python.\n"
        return await process.stack(pid) or "  Its process does not answer.\n"


def _pass_on(message: Message, stream: Stream) -> object:
    if isinstance(message, Question):
        return stream.ask(message)
    stream.send(message)
    return None


class ProcessService(WorkerService):
    """It costs nothing until the first child is needed."""

    def __init__(self, agent: Agent) -> None:
        super().__init__(agent)
        #: The services that a child has too. They come before this one.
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
            self.agent.stream.send(messages.ProcessLost(child.gang))
            if not child.hosts and not child.process.ending:
                end = child.process.describe_end()
                logger.warning("After its run, the process of %s %s", child.latest.label, end)
        self._list()
        for host in list(child.hosts.values()):
            host.process_gone()

    async def _watch_memory(self) -> None:
        """A nanny sees only the worker's own memory, so each child is held to its limit here."""
        while self._children:
            await asyncio.sleep(_MEMORY_INTERVAL)
            limit = internals.memory_limit(self.worker)
            for child in self._children:
                if limit and (used := child.process.memory()) > limit:
                    child.process.killed_for = (
                        f"it used {format_bytes(used)} of memory, and the worker's memory_limit "
                        f"allows {format_bytes(limit)}"
                    )
                    child.process.kill()
            self._list()

    def _list(self) -> None:
        processes = [(child.latest.label, child.process) for child in self._children]
        rows = [(label, one.pid, one.memory()) for label, one in processes if one.pid]
        if rows != self._listed:
            self._listed = rows
            self.agent.stream.send(messages.ProcessList(rows))

    def _close(self) -> None:
        for child in self._children:
            child.process.ending = True
            child.process.kill()
        self.launcher.close()

    # From the scheduler

    @handles(Isolate)
    def _isolate(self, message: Isolate) -> None:
        try:
            self.open(message, self._tell_scheduler)
        except Exception as error:
            where = f"{message.label} on worker {self.worker.address}"
            text = f"cannot start a process for {where}: {payload.describe_error(error)}"
            self._tell_scheduler(messages.HostExited(message.id, None, text))
            # What is on its way to the host must not open it on a thread.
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
        """Whoever has had a reply from a process finds it in `status`."""
        if len(self._listed) != len(self._children):
            self._list()

    @handles(messages.EndProcesses)
    def _end_processes(self, message: messages.EndProcesses) -> None:
        for child in self._children:
            if child.gang == message.gang:
                child.retire()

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

    @handles(messages.LogEvent)
    def _log_event(self, message: messages.LogEvent, child: Child) -> None:
        self.worker.log_event(*pickle.loads(message.data))

    # Hooks

    def disconnected(self, problem: Problem) -> None:
        self._listed = []
        for child in self._children:
            child.retire()
            for host in child.hosts.values():
                host.stop(problem)

    def busy(self) -> bool:
        return bool(self._children)
