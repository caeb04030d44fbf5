"""Opens a worker's hosts, and passes the scheduler's messages on to them."""

from __future__ import annotations

from collections.abc import Callable

from dask_gang._channel.messages import Problem, handles
from dask_gang._channel.worker import Agent, WorkerService
from dask_gang._hosting import messages, stacks
from dask_gang._hosting.actor_host import ActorHost, ConcurrentActorHost
from dask_gang._hosting.host import CallHost
from dask_gang._hosting.waking import WAKING
from dask_gang._values import payload


class HostService(WorkerService):
    in_children = True

    def __init__(self, agent: Agent) -> None:
        super().__init__(agent)
        self.hosts: dict[str, CallHost] = {}
        #: Starts a host. A child process replaces this function, to run hosts on its main thread.
        self.start: Callable[[CallHost], None] = CallHost.start
        agent.teardown.enter_context(WAKING)

    def open(self, host: CallHost) -> None:
        self.hosts[host.id] = host
        host.on_stop = lambda: self.hosts.pop(host.id)
        try:
            self.start(host)
        except RuntimeError as error:  # The process cannot start another thread.
            del self.hosts[host.id]
            reply = payload.dump_error(error), payload.describe_error(error)
            host.stream.send(messages.Replies(host.id, [reply]))
            host.stream.send(messages.HostStopped(host.id))

    @handles(messages.OpenActor)
    def _open_actor(self, message: messages.OpenActor) -> None:
        kind = (
            ConcurrentActorHost if messages.Manner(*message.manner).concurrency > 1 else ActorHost
        )
        self.open(kind(self.agent, message))

    @handles(messages.RunCall)
    def _run(self, message: messages.RunCall) -> None:
        if host := self.hosts.get(message.id):
            host.put(message)

    @handles(messages.SkipCall)
    def _skip(self, message: messages.SkipCall) -> None:
        if host := self.hosts.get(message.id):
            host.skip(message.number)

    @handles(messages.StopHost)
    def _stop(self, message: messages.StopHost) -> None:
        if host := self.hosts.get(message.id):
            host.stop(message.problem)

    @handles(messages.GetStack)
    def _stack(self, message: messages.GetStack) -> str:
        host = self.hosts.get(message.id)
        return stacks.of_thread(host.thread.ident if host else None)

    def disconnected(self, problem: Problem) -> None:
        for host in list(self.hosts.values()):
            host.stop(problem)

    def busy(self) -> bool:
        return any(host.block.gang for host in list(self.hosts.values()))
