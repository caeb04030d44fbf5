"""The worker's end of a host that runs in a child."""

from __future__ import annotations

import asyncio
import pickle
import signal
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Protocol

from dask_gang._channel.messages import Message, Problem, Question
from dask_gang._channel.stream import Stream
from dask_gang._channel.worker import Agent
from dask_gang._errors import LeaseLostError
from dask_gang._hosting.messages import GetStack, HostStopped, Replies, RunCall, StopHost
from dask_gang._hosting.processes import messages
from dask_gang._hosting.processes.messages import Isolate
from dask_gang._hosting.processes.process import Process
from dask_gang._leases.messages import Preempting
from dask_gang._text import printable

#: The fraction of the grace in which a host may end by itself, before it is interrupted.
_UNDISTURBED = 1 / 3


class Home(Protocol):
    """What a host needs of the `worker.Child` that it is in."""

    process: Process
    hosts: dict[str, RemoteHost]
    gang: str | None

    def share_imports(self) -> None: ...
    def retire(self, is_orderly: bool) -> None: ...
    def finish(self) -> None: ...


class RemoteHost:
    """The worker's end of a host in a child. ``report`` gets its replies, and news of its end."""

    def __init__(
        self, agent: Agent, child: Home, spec: Isolate, report: Callable[[Message], None]
    ) -> None:
        self.id = spec.id
        self.child = child
        #: Whether the host is a rank that has its result, and so is about to end by itself.
        self.returned = False
        self._agent = agent
        self._spec = spec
        self._report = report
        self._timers: list[asyncio.TimerHandle] = []
        #: For each running call with a timeout, the task that kills the process at that time.
        self._limits: dict[int, asyncio.Task[None]] = {}
        self._overdue: tuple[int, str] | None = None
        self._unanswered = 0
        #: Whether the host is an actor whose process is to end as a script does.
        self._may_finish = False
        #: For a program: the message that opened the host, the latest `Preempting`, and whether the
        #: program has connected through its `door` and so has a host again.
        self._opening: Message | None = None
        self._notice = Preempting(self.id, False)
        self._is_attached = False
        child.hosts[self.id] = self
        agent.relays[self.id] = self.relay

    def relay(self, message: Message) -> object:
        """Take a message from the scheduler."""
        if isinstance(message, StopHost):
            return self._confirm(self.stop(message.problem))
        if isinstance(message, GetStack):
            return self.stack()
        if isinstance(message, messages.LetFinish):
            self._may_finish = not self._unanswered
            return None
        if isinstance(message, messages.PassSignal):
            self._once_started(partial(self.child.process.signal_group, message.number))
            return None
        if self._spec.program:
            self._opening = self._opening or message
            if isinstance(message, Preempting):
                self._notice = message
                self._once_started(self._warn)
        if isinstance(message, RunCall):
            self._unanswered += 1
            self.child.share_imports()
        return pass_on(message, self.child.process.pipe)

    def reopen(self) -> None:
        """Open the host again in a program that has connected through its `door`."""
        assert self._opening is not None
        self._is_attached = True
        self.child.process.pipe.send(self._opening)
        self.child.process.pipe.send(self._notice)

    def _once_started(self, action: Callable[[], None]) -> None:
        """Run ``action`` once the child has become the program, so no signal hits the child."""
        self.child.process.hung_up.add_done_callback(lambda _: action())

    def _warn(self) -> None:
        """Send a preempted program SIGTERM, unless it has a host: then it signals itself."""
        is_running = self.id in self.child.hosts and not self._timers
        if self._notice.preempted and is_running and not self._is_attached:
            self._report(messages.Warned(self.id))
            self.child.process.signal_group(signal.SIGTERM)

    def stop(self, problem: Problem | None) -> asyncio.Future[None]:
        """Ask the host to stop, then interrupt it, then kill it. Returns the child's answer."""
        process, grace, loop = self.child.process, self._spec.grace, self._agent.loop
        if self._timers and self._may_finish:  # The actor's gang has failed since the first stop.
            self._may_finish = False
            self.child.retire(is_orderly=False)
            process.close(grace)
        elif not self._timers and not self.returned:
            self._timers = [loop.call_later(grace, process.kill)]
            if self._spec.program and process.hung_up.done():
                process.ending = True
                # As torchrun does, send SIGINT for a Ctrl-C (which shows as a lost lease), and
                # otherwise SIGTERM.
                interrupted = problem is not None and problem[0] == LeaseLostError.__name__
                process.signal_group(signal.SIGINT if interrupted else signal.SIGTERM)
            else:
                self._timers.append(loop.call_later(grace * _UNDISTURBED, process.interrupt))
        answer = process.pipe.ask(StopHost(self.id, problem))
        answer.add_done_callback(lambda done: done.cancelled() or done.exception())
        return answer

    def limit(self, call: messages.LimitCall) -> Awaitable[object] | None:
        """Start the clock of a call. If the process is being killed, the call never starts."""
        if self._overdue is not None:
            return asyncio.shield(self.child.process.gone)
        self._limits[call.number] = self._agent.background.start(self._enforce(call))
        return None

    def stop_clock(self, number: int) -> None:
        if self._overdue is None and number in self._limits:
            self._limits.pop(number).cancel()

    async def _enforce(self, call: messages.LimitCall) -> None:
        await asyncio.sleep(call.seconds)
        where = f"{self._spec.label} on worker {self._agent.worker.address}"
        text = (
            f"{printable(call.method or 'close')}() of {where} timed out after {call.seconds:g} s, "
            "so its process was killed"
        )
        if self._overdue is None:
            # Set `_overdue` before asking for the stack, so that replies are ignored: the signal
            # that asks may end a system call early, and with it the call.
            self._overdue = call.number, text
            self._overdue = call.number, f"{text}. It was here:\n{await self.stack()}"
            self.child.process.kill()

    def heard(self, message: Replies | HostStopped) -> None:
        child, process = self.child, self.child.process
        if isinstance(message, Replies):
            if self._overdue is not None:
                return
            for number in message.numbers if self._limits else ():
                self.stop_clock(number)
            self._unanswered -= len(message.numbers)
            is_rank = self._spec.rank is not None
            self.returned = is_rank and not self._timers and not message.replies[0][1]
            self._report(message)
        elif not self.returned and not self._timers:
            # Only a signal ends a host unasked. Tell the owner now, so that it sends no more calls
            # while the process exits.
            self._report(messages.HostExited(self.id, None, f"{self._title()} was interrupted"))
            process.close(self._spec.grace)
        elif self.returned or (child.gang and not process.ending and not process.descendants()):
            self._end()
            if child.gang is None:
                child.retire(is_orderly=True)
        elif self._may_finish and not process.ending:
            for timer in self._timers:
                timer.cancel()
            self._report(messages.Finishing(self.id))
            child.finish()
        else:
            # The host occupies its worker until the process is gone.
            process.close(self._spec.grace)

    def _title(self) -> str:
        return f"the process of {self._spec.label} on worker {self._agent.worker.address}"

    def process_gone(self) -> None:
        process = self.child.process
        if self._spec.program and process.returncode == 0 and not self._timers:
            self._report(Replies(self.id, [(pickle.dumps(None), "")], [0]))
        elif not process.ending and not self.returned:
            text = f"{self._title()} {process.describe_end()}"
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
        """Delay the answer to `StopHost` briefly, in case the child has just died.

        Another rank's error may be a mere consequence of that death, which has to be reported
        first.
        """
        await asyncio.wait([answer], timeout=0.4)
        if answer.done() and answer.exception():
            await asyncio.wait([self.child.process.gone], timeout=0.55)

    async def stack(self) -> str:
        process = self.child.process
        pid = process.interpreter() if self._spec.program else process.pid
        if pid is None and process.pid is not None:
            return "  Its program is not Python.\n"
        return await process.stack(pid) or "  Its process does not answer.\n"


def pass_on(message: Message, stream: Stream) -> object:
    if isinstance(message, Question):
        return stream.ask(message)
    stream.send(message)
    return None
