"""`CallHost`, which runs users' code on a worker without taking one of Dask's threads.

A host has a thread of its own on the worker, or else the main thread of a child process: see
`processes`.
"""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import itertools
import threading
from collections import deque
from collections.abc import Callable, Coroutine, Mapping, Sequence
from functools import partial
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from dask.typing import Key

from dask_gang._channel.messages import Problem, to_error, to_problem
from dask_gang._channel.worker import Agent
from dask_gang._errors import GangError
from dask_gang._hosting import call
from dask_gang._hosting.inputs import fetch_inputs
from dask_gang._hosting.isolation import explain_missing_module, explain_thread_limit
from dask_gang._hosting.messages import HostStopped, Replies, Reply, RunCall
from dask_gang._hosting.waking import Waker
from dask_gang._runtime.future import Future, Work
from dask_gang._runtime.loops import Batcher, Callback, run_logged
from dask_gang._runtime.scope import Block, Scope
from dask_gang._runtime.waiting import block_thread, this_thread
from dask_gang._values import payload, pickling, pieces
from dask_gang._values.memory import Block as Bytes
from dask_gang._values.pickling import Frames
from dask_gang._values.pieces import Reference
from dask_gang._values.worker import Pieces

T = TypeVar("T")
Fetch = Callable[[Sequence[Key], dict[Key, Any]], Coroutine[Any, Any, bytes | None]]

#: The seconds for which a reply may wait for others, if it is tiny.
_GATHERING = 0.003
_CANCELLED = "the call was cancelled"
#: `_execute` returns this if the call goes on in the background, and replies itself when it ends.
LATER = object()
#: The host whose call is running.
current_host: contextvars.ContextVar[CallHost] = contextvars.ContextVar("dask_gang.host")


class Host(Generic[T]):
    """A thread that works through an inbox. None in the inbox asks it to end."""

    def __init__(self, name: str) -> None:
        self.inbox: SimpleQueue[T | None] = SimpleQueue()
        self.thread = threading.Thread(target=self._serve, name=name, daemon=True)

    def start(self) -> None:
        # Where threads inherit a context, this one must not keep that of its first caller.
        contextvars.Context().run(self.thread.start)

    def run_here(self) -> None:
        """Work on the calling thread, in place of `start`."""
        self.thread = threading.current_thread()
        contextvars.Context().run(self._serve)

    def _serve(self) -> None:
        raise NotImplementedError


class CallHost(Host[RunCall]):
    """Runs calls one at a time and replies to each. A subclass says what a call's target means.

    `put`, `skip` and `stop` are for the worker's loop, and the rest is for the host's own threads.
    """

    #: What an error calls a result that cannot be pickled.
    _result_name = "the result"
    #: Whether a child process keeps this host's inputs, as its next host likely has the same ones.
    keeps_inputs = False

    def __init__(self, agent: Agent, id: str, label: str, block: Block) -> None:
        super().__init__(f"dask-gang: {label}")
        self.id = id
        self.block = block
        self.worker = agent.worker
        self.stream = agent.stream
        self.scope = Scope(agent.worker, label)
        #: Why the host has been stopped. None until then.
        self.problem: Problem | None = None
        #: Callbacks that run, last first, once the host has stopped and its errors are reported.
        self.cleanups: list[Callback] = []
        #: A callback that runs on the host's thread, just before `HostStopped` is sent.
        self.on_stop: Callback = lambda: None
        #: Gets a call's inputs, on the event loop. A child process replaces it, to ask its worker.
        self.fetch: Fetch = partial(fetch_inputs, agent, id)
        #: Handles a ``SystemExit`` of the hosted code. A child process replaces it, to exit.
        self.exit: Callable[[SystemExit], None] = lambda request: None
        self.agent = agent
        self._waker = Waker()
        self._replies = _ReplyBuffer(agent, id)
        self._pieces = agent.service(Pieces)
        #: The large arguments of the calls in the inbox, which travel while earlier calls run.
        self._arrivals: deque[Future[list[Bytes]]] = deque()
        self._number = -1
        self._skipped: set[int] = set()
        #: The futures that the hosted code waits for. Each has the number of the call whose
        #: skipping cancels it, or None.
        self._waits: dict[Future[Any], int | None] = {}
        self._loop: asyncio.AbstractEventLoop | None = None

    def put(self, message: RunCall) -> None:
        if not isinstance(message.data, bytes) and self.problem is None:
            receive = partial(self._pieces.receive_pieces, self.id, Reference(*message.data))
            self._arrivals.append(self.agent.background.submit(receive))
        if not self.inbox.empty():
            self._replies.gather()
        self.inbox.put(message)

    def skip(self, number: int) -> None:
        if number >= self._number:
            self._skipped.add(number)
            for future, waiter in list(self._waits.items()):
                if waiter == number:
                    future.cancel()

    def stop(self, problem: Problem | None) -> None:
        self.problem = self.problem or problem or to_problem(GangError(_CANCELLED))
        self.inbox.put(None)
        self._waker.stop(self.problem)
        for future in (*self._waits, *self._arrivals):
            future.cancel()

    def check(self) -> None:
        """Raise if the running call has been told not to go on."""
        if self.problem is not None:
            raise to_error(self.problem)
        if self._number in self._skipped:
            raise GangError(_CANCELLED)

    def wait(self, future: Future[T], skippable: bool = True) -> T:
        """The result of ``future``, unless the running call is told not to go on first."""
        self._waits[future] = self._number if skippable else None
        try:
            if skippable or self.problem is not None:
                self.check()
            self._block(future)
        finally:
            del self._waits[future]
            future.cancel()
        if future.cancelled():
            self.check()
        return future.result()

    def run_on_loop(self, work: Work[T]) -> T:
        """Run ``work`` on the worker's loop, outside the host's scope, and `wait` for it."""
        return self.wait(contextvars.Context().run(self.agent.background.submit, work))

    def clean_up(self) -> None:
        while self.cleanups:
            run_logged(self.cleanups.pop())

    def _execute(self, message: RunCall) -> Any:
        """Run one call, and return its result."""
        raise NotImplementedError

    def _next_call(self) -> RunCall | None:
        return self.inbox.get()

    def _block(self, future: Future[Any]) -> None:
        block_thread(future._when_done)

    def _unpack(self, message: RunCall, keys: Sequence[Key]) -> tuple[Any, Mapping[Key, Any]]:
        """The call with its inputs in place, and the values of ``keys``, which include those."""
        data: bytes | Frames
        if isinstance(message.data, bytes):
            data = message.data
        else:
            data = Reference(*message.data).frames(self.wait(self._arrivals.popleft()))
        values: dict[Key, Any] = {}
        if keys:
            self._replies.flush()  # The inputs may be waiting for what the owner does with those.
            if (failure := self.run_on_loop(lambda: self.fetch(keys, values))) is not None:
                raise payload.load_error(failure)
        self.check()
        return call.load(data, values), values

    def _finish(self, result: Any) -> Any:
        """If ``result`` comes from an ``async def``, run it on the host's own loop."""
        if not inspect.iscoroutine(result):
            return result
        self.scope.asynchronous = True
        try:
            return self._own_loop().run_until_complete(result)
        finally:
            self.scope.asynchronous = False

    def _own_loop(self) -> asyncio.AbstractEventLoop:
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            asyncio.set_event_loop(self._loop)
        return self._loop

    def _wind_down(self) -> None:
        """Give back all that the hosted code has taken. Repeating it does nothing."""
        loop, self._loop = self._loop, None
        if loop is not None:
            self.cleanups.append(lambda: _close(loop))
        self.clean_up()
        self.scope.end()

    def _serve(self) -> None:
        self.scope.enter(self.block)
        current_host.set(self)
        this_thread.blocker, this_thread.awaiter = self._waker.block, self._waker.until
        try:
            for self._number in itertools.count():
                message = self._next_call()
                if message is None or self.problem is not None:
                    break
                self._answer(message)
                del message  # An idle host must not keep the arguments of its last call.
        finally:
            self._arrivals.clear()
            run_logged(self._wind_down)
            this_thread.blocker = this_thread.awaiter = None
            self.on_stop()
            self.stream.send(HostStopped(self.id))

    def _answer(self, message: RunCall) -> None:
        try:
            if (result := self._execute(message)) is LATER:
                return
            reply = self._pack_result(result)
            del result  # Whoever gets the reply may count on its being released here.
        except BaseException as error:
            reply = self._pack_error(error)
        self._reply(self._number, reply, more=not self.inbox.empty())

    def _pack_result(self, result: object) -> Reply:
        """The reply for a result. A large one is not copied, so wait until the owner has it."""
        data = pickling.split(result, self._result_name)
        if isinstance(data, bytes):
            return data, ""
        self.check()
        # The owner keeps what it has collected until a reply brings the ticket.
        return self.wait(self._deliver(data, self._number), skippable=False), ""

    def _deliver(self, result: Frames, number: int) -> Future[str]:
        self._replies.flush()
        deliver = partial(self._pieces.deliver, self.id, pieces.name(result))
        return contextvars.Context().run(self.agent.background.submit, deliver)

    def _pack_error(self, error: BaseException) -> Reply:
        if isinstance(error, SystemExit):
            self.exit(error)
        explain_missing_module(error)
        if not self.agent.in_child:
            explain_thread_limit(error)
        return payload.dump_error(error), payload.describe_error(error)[:1000]

    def _reply(self, number: int, reply: Reply, more: bool) -> None:
        self._skipped.discard(number)
        self._replies.add(number, reply, more)


def _close(loop: asyncio.AbstractEventLoop) -> None:
    """End what is left on a loop, as ``asyncio.run`` does, but without waiting for ever."""
    if tasks := asyncio.all_tasks(loop):
        for task in tasks:
            task.cancel()
        loop.run_until_complete(asyncio.wait(tasks, timeout=1))
    loop.run_until_complete(loop.shutdown_asyncgens())
    loop.close()


class _ReplyBuffer:
    """Sends a host's replies. Those to a burst of quick calls leave together.

    A write costs far more than a quick call. So for a moment after calls pile up, a reply may wait
    for the next reply. A timer on the event loop sends it anyway, in case the next call is slow.
    """

    def __init__(self, agent: Agent, id: str) -> None:
        self._agent = agent
        self._id = id
        self._lock = threading.Lock()
        self._held: dict[int, Reply] = {}
        self._batcher = Batcher(agent.loop, self.flush, _GATHERING, linger=_GATHERING)

    def gather(self) -> None:
        self._batcher.poke()

    def add(self, number: int, reply: Reply, more: bool) -> None:
        with self._lock:
            self._held[number] = reply
        if not (more and self._batcher.is_active() and len(reply[0]) < pickling.TINY):
            self.flush()

    def flush(self) -> bool:
        with self._lock:
            held, self._held = self._held, {}
            if held:
                replies = Replies(self._id, list(held.values()), list(held))
                self._agent.stream_for(self._id).send(replies)
            return bool(held)
