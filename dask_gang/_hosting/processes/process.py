"""One child, as its worker sees it. Everything here runs on the worker's loop."""

from __future__ import annotations

import asyncio
import os
import signal
import socket
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import psutil

from dask_gang._channel.messages import to_problem
from dask_gang._errors import GangError
from dask_gang._hosting import stacks
from dask_gang._hosting.processes.environment import Environment
from dask_gang._hosting.processes.launcher import Launcher
from dask_gang._hosting.processes.monitor import Descriptors
from dask_gang._hosting.processes.output import Output
from dask_gang._hosting.processes.pipe import Pipe
from dask_gang._runtime.loops import start_task

_ENDED = to_problem(GangError("the process has ended"))


class Process:
    """Starts a child. Messages can be sent at once, and wait in the socket until it has started."""

    def __init__(
        self,
        launcher: Launcher,
        env: Environment,
        receive: Callable[[Any], object],
        printed: Callable[[list[str], bool], None],
    ) -> None:
        self.pid: int | None = None
        #: The return code stays None if the child never started, or its monitor was killed.
        self.returncode: int | None = None
        #: Whether the worker has begun to end the child. If not, an exit is reported as a failure.
        self.ending = False
        #: Why the worker has killed the child, if its host was not asked to stop.
        self.killed_for = ""
        #: The bytes that the child and its descendants used when they were last measured.
        self.memory = 0
        self._loop = asyncio.get_running_loop()
        self._timers: list[asyncio.TimerHandle] = []
        self._dumping = asyncio.Lock()
        with ExitStack() as theirs, ExitStack() as ours:
            kinds = socket.SOCK_STREAM, socket.SOCK_STREAM, socket.SOCK_DGRAM
            near, far = [], []
            for kind in kinds:
                one, other = socket.socketpair(type=kind)
                near.append(ours.enter_context(one))
                far.append(theirs.enter_context(other).fileno())
            pipes = []
            for _ in ("stdout", "stderr"):
                reader, writer = os.pipe()
                ours.callback(os.close, reader)
                theirs.callback(os.close, writer)
                pipes.append(reader)
                far.append(writer)
            self._stacks = ours.enter_context(tempfile.TemporaryFile(buffering=0))
            launcher.launch(env, Descriptors(*far, self._stacks.fileno()))  # type: ignore[call-arg]
            ours.pop_all()
        self._control = near[0]
        self._control.setblocking(False)
        self.pipe = Pipe(near[1], near[2], receive)
        #: Done when the child has closed its pipe, which also happens when it becomes a program.
        self.hung_up = start_task(self._loop, self.pipe.serve(_ENDED))
        self._serving, self._receive = self.hung_up, receive
        self.output = Output(pipes[0], pipes[1], printed)
        #: Done when the child and all that it has started are gone.
        self.gone = start_task(self._loop, self._watch())

    def attach(self, messages: socket.socket, parcels: socket.socket) -> None:
        """From now on, talk on these sockets, to the program that has replaced the child."""
        self.pipe.close(_ENDED)
        self.pipe.parcels.close()
        self.pipe = Pipe(messages, parcels, self._receive)
        self._serving = start_task(self._loop, self.pipe.serve(_ENDED))

    def interrupt(self) -> None:
        self.ending = True
        self._signal(signal.SIGINT)

    def signal_group(self, number: int) -> None:
        """Signal a program as a terminal would, which also reaches what a shell has started."""
        if self.pid is not None and not self.gone.done():
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, number)

    def interpreter(self) -> int | None:
        """The process id of a launched program if it is Python, or else of its first Python."""
        with suppress(psutil.Error):
            for one in [psutil.Process(self.pid), *self.descendants()] if self.pid else []:
                if "python" in os.path.basename(one.exe()).lower():
                    return one.pid
        return None

    def kill(self) -> None:
        """Have the monitor kill the child and all that the child has started."""
        with suppress(OSError):
            # If there is no monitor yet, stop listening too, so that `gone` does not wait. The
            # monitor will find the socket shut down, and kill the child then.
            self._control.shutdown(socket.SHUT_RDWR if self.pid is None else socket.SHUT_WR)

    def close(self, grace: float) -> None:
        """Have an idle child exit at once, and kill it if that takes too long."""
        self.ending = True
        self.pipe.close(_ENDED)
        self._timers.append(self._loop.call_later(grace, self.kill))

    def descendants(self) -> list[psutil.Process]:
        """The processes that the child has started, including those whose parents have ended."""
        with suppress(psutil.Error):
            if self.pid is not None and (monitor := psutil.Process(self.pid).parent()):
                return [one for one in monitor.children(recursive=True) if one.pid != self.pid]
        return []

    async def stack(self, pid: int | None = None) -> str:
        """The stacks of the child, or of its descendant ``pid``, which writes to the same file."""
        async with self._dumping:
            if self.pid is None or self.gone.done():
                return "  Its process is starting.\n" if self.pid is None else stacks.NOT_RUNNING
            self._stacks.seek(0)  # The child's descriptor shares this file position.
            self._stacks.truncate()
            size = 0
            for step in range(80):
                if not size and step in (0, 30):  # See `sitecustomize.answer_with_stacks`.
                    self._signal(signal.SIGURG if step else signal.SIGWINCH, pid)
                await asyncio.sleep(0.02)
                if self.gone.done():
                    return stacks.NOT_RUNNING
                if size == (size := self._stacks.tell()) > 0:
                    break
            dump = os.pread(self._stacks.fileno(), size, 0).decode(errors="replace")
        return stacks.of_dump(dump)

    def describe_end(self) -> str:
        """How the child ended, in words that follow "The process", and then its last output."""
        if self.pid is None:
            why = f", because {self.killed_for}." if self.killed_for else ""
            return "could not be started" + (why or ". The worker's log may say why.")
        if self.killed_for:
            how = f"was killed by SIGKILL, because {self.killed_for}"
        else:
            how = describe_exit(self.returncode)
        last = self.output.last_lines()
        return f"{how}. Its last output:\n{last}" if last else f"{how}."

    def _signal(self, number: int, pid: int | None = None) -> None:
        if self.pid is not None and not self.gone.done():
            with suppress(ProcessLookupError):
                os.kill(pid or self.pid, number)

    async def _watch(self) -> None:
        said = b""
        try:
            with suppress(OSError):
                while said.count(b"\n") < 2 and (more := await self._hear()):
                    said += more
                    self.pid = int(said.split()[0])
            if said.count(b"\n") == 2:
                self.returncode = int(said.split()[1])
            elif self.pid is not None:  # The monitor was killed, and maybe the template too.
                with suppress(ProcessLookupError):
                    os.killpg(self.pid, signal.SIGKILL)
            if self.pid is not None:
                # Read the pipe to its end: the child may have replied just before its exit.
                await asyncio.wait([self._serving], timeout=0.2)
        finally:
            for timer in self._timers:
                timer.cancel()
            self.kill()
            self.pipe.close(_ENDED)
            self._serving.cancel()
            for resource in (self.output, self.pipe.parcels, self._control, self._stacks):
                resource.close()

    async def _hear(self) -> bytes:
        return await self._loop.sock_recv(self._control, 64)


def describe_exit(returncode: int | None) -> str:
    if returncode is None:
        return "was killed together with its monitor"
    if returncode >= 0:
        return f"exited with code {returncode}"
    names = {number.value: number.name for number in signal.Signals}
    text = f"was killed by {names.get(-returncode, 'a signal')} (signal {-returncode})"
    if returncode == -signal.SIGKILL:
        text += ", which often means that its machine ran out of memory"
    return text
