"""On whose behalf the calling code runs: in which task, rank or actor, and in which block.

A `Scope` is the task, rank or actor, and cleans up when that ends. A `Block` is the ``with``
statements of locks and gangs around the code. Both are kept in context variables.
"""

from __future__ import annotations

from collections.abc import Callable, Container
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from dask.typing import Key
from distributed import Client, Worker

from dask_gang._dask import worker as internals
from dask_gang._dask.client import cluster_of, loop_of
from dask_gang._dask.patches import Feature, Name, SharedPatches, patched, require
from dask_gang._runtime.loops import post, run_logged

#: The task annotation that holds the id of the gang that a task belongs to.
GANG_ANNOTATION = "gang"

SECEDING = SharedPatches(internals.stay_seceded)


@dataclass(frozen=True)
class Block:
    """The ``with`` blocks around the calling code, as the ids of their leases."""

    #: The innermost lock or gang: the parent of requests made here.
    lease: str | None = None
    #: The innermost gang: work submitted here belongs to it.
    gang: str | None = None
    #: The turn: the lease that the trainer which is running here has taken within `gang`.
    turn: str | None = None
    outer: Block | None = field(default=None, repr=False)
    #: The cluster of the innermost block's lease. None stands for the cluster that runs this code.
    cluster: str | None = field(default=None, repr=False)

    def on(self, cluster: str, home: str | None) -> Block:
        """These blocks without those of other clusters. ``home`` is the worker's own cluster."""
        outer = self.outer and self.outer.on(cluster, home)
        if (self.cluster or home) not in (None, cluster):
            return outer or NO_BLOCK
        if outer is None or self.outer is None or outer is self.outer:
            return self
        if self.gang != self.outer.gang:
            return replace(self, outer=outer)
        turn = self.turn if self.turn == self.lease else outer.turn
        return replace(self, gang=outer.gang, turn=turn, outer=outer)

    def gang_only(self) -> Block:
        """The block of the innermost gang, without any locks or outer gangs."""
        if self.outer is not None and self.outer.gang == self.gang:
            return self.outer.gang_only()
        return Block(self.gang, self.gang, cluster=self.cluster)

    def gangs(self) -> list[str | None]:
        return [self.gang, *(self.outer.gangs() if self.outer else ())]

    def parent_within(self, gang: str) -> str:
        """The parent of a request that is made here, for ``gang``."""
        return self.lease if self.lease is not None and gang in self.gangs() else gang


NO_BLOCK = Block()
current_block: ContextVar[Block] = ContextVar("dask_gang.block", default=NO_BLOCK)


def block_for(client: Client) -> Block:
    """The blocks around the calling code that count on the cluster of ``client``."""
    block = current_block.get()
    if block.lease is None or (cluster := cluster_of(client)) is None:
        return block
    worker = internals.current_worker()
    return block.on(cluster, None if worker is None else worker.extensions.get(internals.CLUSTER))


def enter_block(
    lease: str, *, gang: str | None = None, turn: bool = False, client: Client | None = None
) -> None:
    outer, cluster = current_block.get(), None if client is None else cluster_of(client)
    if gang is not None:
        current_block.set(Block(lease, gang, None, outer, cluster))
    else:
        current_block.set(Block(lease, outer.gang, lease if turn else outer.turn, outer, cluster))


def leave_block(leases: Container[str]) -> str | None:
    """Leave the innermost block that belongs to one of ``leases``. Return its lease, or None.

    Blocks inside it stay, since a generator or an ExitStack can leave them out of order.
    """
    block = current_block.get()
    inner: list[Block] = []
    while block.outer is not None:
        if block.lease in leases:
            rest = block.outer
            for kept in reversed(inner):
                rest = replace(kept, outer=rest)
            current_block.set(rest)
            return block.lease
        inner.append(block)
        block = block.outer
    return None


class Scope:
    """A piece of users' code on a worker, which gives back what it holds when it ends.

    This base class is for code on a thread of its own. Whoever runs the code calls `enter` in the
    code's context, and `end` when it has stopped.
    """

    #: Whether our calls return awaitables here, whatever the client.
    asynchronous = False

    def __init__(self, worker: Worker, label: str) -> None:
        self.worker = worker
        self._label = label
        self._callbacks: dict[Callable[[], object], None] | None = {}

    @property
    def label(self) -> str:
        """Names the code in messages, such as "rank 2 of 'fit'"."""
        return self._label

    @property
    def ended(self) -> bool:
        return self._callbacks is None

    def enter(self, block: Block) -> None:
        internals.set_current_worker(self.worker)
        _scope.set(self)
        current_block.set(block)

    def end(self) -> None:
        callbacks, self._callbacks = self._callbacks, None
        while callbacks:
            run_logged(callbacks.popitem()[0])

    def on_end(self, callback: Callable[[], object]) -> None:
        """Call ``callback``, on any thread and at least once, when the code has stopped."""
        callbacks = self._callbacks
        if callbacks is not None:
            callbacks[callback] = None
        if self._callbacks is None:
            callback()

    def forget(self, callback: Callable[[], None]) -> None:
        """Undo `on_end`."""
        if callbacks := self._callbacks:
            callbacks.pop(callback, None)

    def step_aside(self) -> None:
        """Give up the code's task slot, if it has one, because it waits or holds a lease."""


def task_label(key: Key) -> str:
    return f"task {key!r}"


class TaskScope(Scope):
    """The scope of an ordinary Dask task."""

    _has_slot = True

    def __init__(self, worker: Worker, key: Key) -> None:
        super().__init__(worker, "")
        self.key = key

    @property
    def label(self) -> str:
        return task_label(self.key)

    def step_aside(self) -> None:
        if self._callbacks is None:
            return
        if self._has_slot:
            require(Feature.SECEDING)
            self._has_slot = False
        internals.leave_thread_pool(self.key)
        post(loop_of(self.worker), partial(internals.free_slot, self.worker, self.key))


_scope: ContextVar[Scope | None] = ContextVar("dask_gang.scope", default=None)


def scoping_tasks(worker: Worker) -> AbstractContextManager[None]:
    """Within the block, give each task of the worker a scope, and the block of its own gang.

    Otherwise a task would inherit both, and the current client, from the task whose seceding let
    it start.
    """

    async def execute(original: Callable[..., Any], key: Key, **kwargs: object) -> Any:
        scope = TaskScope(worker, key)
        gang = internals.annotations_of(worker, key).get(GANG_ANNOTATION)
        _scope.set(scope)
        internals.forget_current_client()
        current_block.set(Block(gang, gang) if isinstance(gang, str) else NO_BLOCK)
        try:
            return await original(key, **kwargs)
        finally:
            scope.end()

    return patched(None, {Name.EXECUTE: execute} if Name.EXECUTE.exists() else {}, on=worker)


def step_aside() -> None:
    """Inside a task, give up its slot."""
    if (scope := current_scope()) is not None:
        scope.step_aside()


def entered_scope() -> Scope | None:
    """Like `current_scope`, but never make a scope for a task that has none yet."""
    return _scope.get()


def current_scope() -> Scope | None:
    """The scope of the calling code, or None outside workers."""
    if (scope := _scope.get()) is not None:
        return scope
    if (worker := internals.current_worker()) is None:
        return None
    key = internals.current_key(worker)
    if internals.in_dask_actor():
        # A Dask actor's scope is never ended: it lasts as long as the worker.
        return Scope(worker, f"actor {key!r}")
    return None if key is None else _adopt(worker, key)


def _adopt(worker: Worker, key: Key) -> Scope:
    """Make the scope of a task that started before the plugin was registered."""
    scope = TaskScope(worker, key)
    _scope.set(scope)

    def watch() -> None:
        execution = internals.execution(worker, key)
        if execution is None:
            scope.end()
        else:
            execution.add_done_callback(lambda _: scope.end())

    post(loop_of(worker), watch)
    return scope
