"""`task` and `spawn`, for callers in a job, in other code on a worker, or outside any worker.

A user's function that is pickled by value, as in the record of a detached job, refers to `_call`,
`_call_async` and `Spawn` by this module's name. So those three must stay importable from here.
"""

from __future__ import annotations

import asyncio
import functools
import inspect
import uuid
from collections.abc import Callable, Coroutine, Iterable, Mapping
from typing import Any, TypeVar, overload

import dask
from dask.utils import funcname
from distributed import get_client

from dask_gang import _arguments
from dask_gang._errors import GangError
from dask_gang._runtime import clients, shield
from dask_gang._runtime.scope import current_block, current_scope
from dask_gang._tasks.arguments import SCALARS, Sharing, survey
from dask_gang._tasks.callers import (
    await_runtime,
    continue_in_job,
    find_parent,
    outside_worker,
    scope_with_runtime,
    worker_scope,
)
from dask_gang._tasks.handle import Handle
from dask_gang._tasks.inherited import Inherited
from dask_gang._tasks.job import Call, Job, current_job
from dask_gang._tasks.marks import MARK, Mark
from dask_gang._tasks.snapshots.kinds import LEAVES, is_fixed
from dask_gang._tasks.snapshots.snapshot import Snapshot
from dask_gang._tasks.trees import waits_for_inputs
from dask_gang._tasks.waiters import on_worker_loop
from dask_gang._tasks.waiting import RESOLVED
from dask_gang._values.pickling import GeneratorsOf

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")


@overload
def task(fn: F, /, *, keep_resources: bool = False) -> F: ...
@overload
def task(*, keep_resources: bool = False) -> Callable[[F], F]: ...
def task(fn: Any = None, /, *, keep_resources: bool = False) -> Any:
    """Make a function, plain or ``async def``, a task that holds no thread while it waits.

    Submit it like any other function. Inside it, `gather`, ``future.result()``, ``.compute()``
    and Dask's other waits suspend the task, and its worker does other work meanwhile. Called
    directly outside a worker, it and its children run in the calling process.

    Parameters
    ----------
    keep_resources
        Keep the task's Dask resources while it waits. By default it lends them out, and takes
        them back before it continues.

    Notes
    -----
    **Calling.** The first use registers the plugin. Inside another ``@task``, ``f(x)`` is an
    ordinary call. Outside a worker, the children share one helper thread, which Dask's waits and
    locks block, and options other than ``priority`` are ignored. If an undecorated task calls it or
    is fused with it, the caller secedes and keeps its thread. An ``async def`` gives a coroutine
    there, so keep Dask from fusing it. The decorator keeps the function's signature for type
    checkers.

    **Parking.** Every blocking method of a client parks, as do ``wait``, ``as_completed``, actor
    calls, and Dask's events, queues and locks. ``distributed.wait`` also takes handles, but
    ``client.gather`` and ``distributed.as_completed`` do not. After ``secede()`` or inside
    ``worker_client()``, other blocking code gives up its slot within 0.2 s, until ``rejoin()``.
    That is how ``joblib.Parallel`` on the Dask backend waits.

    A task resumes on the same thread, with its own context variables, annotations, spans,
    ``get_worker()`` and ``get_client()``. Each task and child starts with the defaults of PyTorch's
    grad, inference and autocast modes, and of scikit-learn's and joblib's configuration. A body
    that keeps ready tasks from resuming for ``gang.tasks.blocked-warning`` is logged with its
    stack, once for each function and worker.

    **Coroutines.** An ``async def`` task is parked whenever its loop is idle. The client stays
    synchronous there: its methods and ``.compute()`` park the whole task and return values, unless
    you pass ``asynchronous=True``. asyncio objects belong to one task's loop, so do not share them
    with children. Open sockets are polled, at most 20 ms apart.

    **Slots.** A worker runs at most ``nthreads`` bodies at once, on ``nthreads + 1`` threads beside
    Dask's own, and one more thread pickles the children that move. These bodies share the slots
    with ordinary tasks, and each kind waits for the other for at most ``gang.tasks.patience``.
    Ranks, actors and tasks that hold a lock or gang take no slot.

    A child that may be slow starts on the thread with the fewest parked tasks. A wait with a
    timeout, or for the first of several children, keeps its thread clear, for which a worker has up
    to ``nthreads + 3`` threads. Beyond that, and in a tree that is deeper than there are threads, a
    slow child can delay a task that is parked beneath it.

    **Ending.** A task's failure or cancellation cancels all its descendants. A running body gets
    ``asyncio.CancelledError`` at its next wait or `spawn`, and its ``finally`` blocks may wait
    again. If the root's worker dies, Dask runs the root again. A worker with parked tasks is not
    scaled away, and retiring it waits until its trees finish or only wait, for
    ``gang.tasks.retire-timeout`` at most. Unregistering the plugin ends its tasks with a
    `GangError`.

    Examples
    --------
    >>> @task
    ... def fib(n):
    ...     return n if n < 2 else sum(gather([spawn(fib, n - 1), spawn(fib, n - 2)]))
    >>> client.submit(fib, 20).result()  # doctest: +SKIP
    6765
    """
    keep_resources = _arguments.flag(keep_resources, "keep_resources")
    if fn is None:
        return functools.partial(task, keep_resources=keep_resources)
    _arguments.function(fn, "the argument of @task")
    if inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
        raise TypeError(f"@task cannot wrap the generator {funcname(fn)}: return a list")
    # `_apply` below is decorated at import, and importing the package must not patch Dask.
    if getattr(fn, "__module__", None) != __name__:
        shield.take_precautions()
    call = _call_async if inspect.iscoroutinefunction(fn) else _call

    # The wrapper is never an ``async def``, because Dask would run that on the worker's loop.
    @functools.wraps(fn)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return call(fn, args, kwargs, keep_resources)

    vars(wrapper).update({MARK: Mark.TASK, "_dask_gang_generators": GeneratorsOf(fn)})
    return wrapper


def _call(fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any], keep: bool) -> Any:
    job = current_job()
    if job is None:
        scope = scope_with_runtime()
        if scope is None:
            with outside_worker(awaits=False):
                return fn(*args, **kwargs)
        if on_worker_loop(scope):
            name = funcname(fn)
            raise TypeError(f"{name} would block the worker's loop: use 'await spawn({name}, ...)'")
        return continue_in_job(scope, fn, (args, kwargs), keep).result()
    # The loop of a calling coroutine is hidden, so that this function's waits return values.
    loop = asyncio._get_running_loop()
    asyncio._set_running_loop(None)
    job.keeping += keep
    try:
        return fn(*args, **kwargs)
    finally:
        job.keeping -= keep
        asyncio._set_running_loop(loop)


def _call_async(fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any], keep: bool) -> Any:
    if current_job() is None:
        # This may raise Reschedule, which has to happen before the Dask task returns the coroutine.
        scope_with_runtime()
    elif not keep:
        return fn(*args, **kwargs)
    return _await(fn, args, kwargs, keep)


async def _await(fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any], keep: bool) -> Any:
    if (job := current_job()) is not None:
        job.keeping += keep
        try:
            return await fn(*args, **kwargs)
        finally:
            job.keeping -= keep
    if (scope := worker_scope()) is None:
        with outside_worker(awaits=True):
            return await fn(*args, **kwargs)
    await await_runtime(scope.worker)
    handle = continue_in_job(scope, fn, (args, kwargs), keep)
    try:
        return await handle
    finally:
        handle.cancel()


class Spawn:
    """Start ``fn(*args, **kwargs)`` as a child: ``spawn(fn, *args, **kwargs)``.

    The child runs in place while the cluster is busy, and moves to another worker when a thread
    there is idle. ``fn`` is any function, plain or ``async def``, and may wait in turn. Handles
    and Dask futures among the arguments, also in lists, tuples and dicts, arrive as their results.

    The child sees its arguments and its closure as they were at this call, except for values of
    64 kB or more, which are not copied.

    As with any Dask task, a child may run more than once and must not change its arguments. A
    child that has not finished when its parent ends is cancelled.

    Returns
    -------
    Handle or distributed.Future
        A handle inside a task, and a future on a client. Type checkers take both for a handle.

    Notes
    -----
    `spawn` also works in undecorated tasks, ranks and actors. An undecorated task secedes, and
    keeps its thread and resources while it waits; a worker warns once when ten of those pile up. A
    type checker does not check the arguments, since a handle may stand in for any of them.
    ``examples/typed.py`` passes ``mypy --strict``.

    **Where a child runs.** Children run depth first, so memory follows the depth of the tree, and
    Python's recursion limit does not bound it. A child that takes other children's results runs as
    soon as it has them, so ``[spawn(reduce, spawn(load, i)) for i in ...]`` holds only a few loaded
    parts at a time. If such a ``load`` moves, its ``reduce`` goes along and cancelling that cancels
    both. For this the handle of ``load`` must be kept nowhere else, and neither child may have
    options.

    An idle worker takes a busy one's oldest children in batches of up to 0.25 s of work, and the
    results of short ones come back up to 0.3 s late. Children that keep waiting ask an adaptive
    cluster for more workers. One that has been lost twice with a worker becomes a Dask task, and so
    fails with ``KilledWorker`` if it goes on killing workers. A child runs in place, if need be for
    a second time, if its function, arguments, result or exception cannot be pickled, or its result
    contains Dask futures.

    Children of a task in a gang stay on its members. Those that are spawned in a `reserve` block
    which the parent itself entered are Dask tasks from the start, as are those with ``resources``
    or ``workers``, and these fail if they cannot be pickled.

    **What is copied.** The arguments, the function's closure and defaults, a ``partial``'s
    arguments and a bound method's object are copied, and each child holds its copy until it ends. A
    flat dict or a small array takes about 10 µs, and other objects are pickled and loaded again.
    These stay the parent's own objects, even inside a container that is copied:

    - A value of 64 kB or more, a collection of 8,192 items or more, and a part of such a value in
      the same call. It is pickled once and reaches each worker once, for all the children that a
      task spawns between two of its waits and their descendants. It is freed when the last of them
      ends. The same goes for the value of a Dask future. A container of more than 256 items is
      searched for handles and futures when the first of those children starts.
    - What cannot be pickled, such as a lock or a generator, and any other object that holds one.
    - Handles, futures, clients, locks, open files, classes, global variables, and objects with a
      ``__del__`` and no pickling of their own, since each stands for one thing.
    - A *memo*: a dict or list in a closure or object through which tasks share handles. It must
      hold a handle when the child starts, nothing that it had at the `spawn` may have been removed
      or replaced by anything but a handle, and only parts with handles may have grown. Among the
      arguments, it is copied like any other.

    After ``from random import random``, or NumPy's equivalent, children draw their own numbers on
    each worker. A generator of your own is copied in the same state for each child, so give each a
    seed. The generator behind ``random`` is copied too if that function is an argument of
    ``client.submit``, because Dask pickles it.

    **What is inherited.** A child takes over Dask's annotations and span, and the lock and gang
    blocks around its `spawn`. Other context variables start from their defaults.
    ``dask.annotate(retries=2)`` acts as `options` does, but the child's own children do not inherit
    its retries. Before a retry, the failed attempt's children are cancelled and its locks released.
    """

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = options

    def options(
        self,
        *,
        resources: Mapping[str, float] | None = None,
        priority: float | None = None,
        workers: str | int | Iterable[str | int] | None = None,
        allow_other_workers: bool = False,
        retries: int | None = None,
    ) -> Spawn:
        """Return a `spawn` with these options, which mean what they do in ``Client.submit``.

        A child with ``resources`` or ``workers`` is a Dask task from the start. ``priority`` also
        orders siblings that run in place. A child that raises is called up to ``retries`` more
        times.
        """
        options = dict(self._options)
        if amounts := _arguments.resource_amounts(resources):
            options["resources"] = amounts
        if priority is not None:
            options["priority"] = _arguments.finite_number(priority, "priority")
        if workers is not None:
            options["workers"] = _worker_names(workers)
        if allow_other_workers:
            if "workers" not in options:
                raise ValueError("allow_other_workers needs workers")
            options["allow_other_workers"] = True
        if retries is not None:
            options["retries"] = _retries(retries)
        return Spawn(options)

    # The arguments are not checked, because a handle or a future may stand in for any of them.
    @overload
    def __call__(
        self, fn: Callable[..., Coroutine[Any, Any, T]], /, *args: object, **kwargs: object
    ) -> Handle[T]: ...
    @overload
    def __call__(self, fn: Callable[..., T], /, *args: object, **kwargs: object) -> Handle[T]: ...
    def __call__(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not callable(fn):
            _arguments.function(fn, "the first argument of spawn")
        parent = current_job() or find_parent()
        if parent is None:
            return self._submit(fn, args, kwargs)
        job = Job(parent.tree, parent, fn, (args, kwargs))
        job.counted = True
        block, annotations = current_block.get(), dask.get_annotations()
        inherited = parent.passed_on or parent.inherited
        if not inherited.matches(block, annotations):
            inherited = parent.passed_on = Inherited(block, annotations)
        job.inherited = inherited
        if self._options or inherited.options:
            job.options = options = {**inherited.options, **self._options}
            job.priority = options.get("priority", 0)
            job.retries = _retries(options.get("retries") or 0, job)
        job.noted_in = sharing = parent.sharing()
        futures = None
        if kwargs or not SCALARS.issuperset(map(type, args)) or not is_fixed(fn):
            futures = _take_arguments(job, (fn, (args, kwargs)), sharing)
        parent.adopt(job)
        if not (futures and waits_for_inputs(job, futures)):
            job.tree.start(job)
        return Handle(job)

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in self._options.items())
        return f"dask_gang.spawn.options({options})" if options else "dask_gang.spawn"

    def _submit(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            client = clients.find_client(None) if current_scope() else get_client()
        except ValueError:
            raise GangError(
                "spawn needs a Client, or a function with @dask_gang.task around it"
            ) from None
        shield.take_precautions()
        key = f"{funcname(fn)}-{uuid.uuid4().hex}"
        generators = GeneratorsOf([*filter(callable, (fn, *args, *kwargs.values()))])
        return client.submit(_apply, fn, list(args), kwargs, generators, key=key, **self._options)


def _take_arguments(job: Job, call: Call, sharing: Sharing) -> list[Any]:
    """Give ``job`` its own copy of the call, and return the futures that `survey` finds in it."""
    fn, (args, kwargs) = call
    values = (*args, *kwargs.values())
    if is_fixed(fn) and all(type(x) in LEAVES or sharing.uncopied(x) for x in values):
        futures, job.shared = survey(values, RESOLVED, sharing.share)
        return futures
    snapshot = Snapshot(sharing)
    job.fn, job.arguments = _, (args, kwargs) = snapshot.take(call)
    if snapshot.variables:
        job.with_memos = snapshot.with_memos
    futures, shared = survey((*args, *kwargs.values()), RESOLVED, sharing.share)
    hidden = [x for x in snapshot.uncopied.values() if x not in shared]
    job.shared = shared + [sharing.share(x.value) for x in hidden]
    return futures


@task
def _apply(fn: Callable[..., Any], args: list[Any], kwargs: dict[str, Any], _: GeneratorsOf) -> Any:
    return fn(*args, **kwargs)


def _retries(retries: object, job: Job | None = None) -> int:
    if job is not None and callable(retries):
        retries = retries(job.name)  # An annotation may be a function of the task's key.
    return _arguments.whole_number(retries, "retries", minimum=0)


def _worker_names(workers: str | int | Iterable[str | int]) -> list[str | int]:
    names = (
        [workers] if isinstance(workers, str) or not isinstance(workers, Iterable) else [*workers]
    )
    if not all(isinstance(name, str | int) for name in names):
        raise TypeError(f"workers must be addresses or names of workers, not {workers!r}")
    if not names:
        raise ValueError("workers must name at least one worker")
    for name in names:
        if not isinstance(name, str):
            _arguments.whole_number(name, "a name in workers", minimum=-(2**63))
    return names


spawn = Spawn({})
