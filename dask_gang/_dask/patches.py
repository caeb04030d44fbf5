"""The table of the names in Dask that we wrap or rely on, and the only code that wraps them.

Names are looked up when a feature is installed or used, never on import. So if a release of Dask
drops one, only the features in its row stop: `patched` leaves them uninstalled with a warning, and
`require`, which they call on use, raises an error that names the release.
"""

from __future__ import annotations

import functools
import logging
import pkgutil
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from enum import Enum
from typing import Any

import distributed

from dask_gang._errors import GangError

logger = logging.getLogger("dask_gang")

#: A wrapper gets the original function first: ``wrapper(original, *args, **kwargs)``.
Wrapper = Callable[..., Any]
_resolve = functools.cache(pkgutil.resolve_name)


class Feature(Enum):
    """A feature that can fail by itself. Its value begins the sentence "... does not work"."""

    CLIENT = "Calling the scheduler"
    SECEDING = "Waiting inside an ordinary task"
    GANGS = "Reserving a gang"
    EXCLUSIVE = "Reserving an exclusive gang"
    SHARES = "Using a part of a worker's resources"
    TASKS = "Running a @task on a worker"
    FUTURES = "Watching a Dask future"
    WAITING = "Giving our futures to distributed.wait"
    ACTOR_FUTURES = "Watching the future of a Dask actor"
    STOCK_LOCKS = "Sharing names with distributed.MultiLock"
    ADAPTIVE = "Asking an adaptive cluster for workers"
    PLANNED_ENDS = "Giving jobs and trials notice before a worker is retired"
    ACTIVITY = "Counting ranks and actors as the scheduler's activity"
    RESOURCES = "Noticing resources that a running worker declares"
    DASK_ACTORS = "Keeping a Dask actor's tasks in its gang"
    SHIELDING = "Keeping a @task from a worker that cannot load it"
    UNREGISTERING = "Cleaning up when the plugin is unregistered"


_F = Feature
_EXTENSION = "distributed.multi_lock:MultiLockExtension"
_SHUFFLES = "distributed.shuffle._scheduler_plugin:ShuffleSchedulerPlugin"
# Older releases misspell the name of this method.
_RETAIN = "_retain_locks"
if not hasattr(distributed.multi_lock.MultiLockExtension, _RETAIN):
    _RETAIN = "_refain_locks"


class Name(Enum):
    """Where a name lives, and the features that need it. Brackets mark a server's handler."""

    CLIENT_CLOSE = "distributed:Client._close", _F.CLIENT, _F.ACTOR_FUTURES
    EXECUTE = "distributed:Worker.execute", _F.SECEDING, _F.GANGS, _F.TASKS
    SECEDE_EVENT = "distributed.worker_state_machine:SecedeEvent", _F.SECEDING, _F.TASKS
    WORKER_SECEDE = "distributed.worker:tpe_secede", _F.SECEDING
    WORKER_CLIENT_SECEDE = "distributed.worker_client:secede", _F.SECEDING
    WORKER_CLIENT_REJOIN = "distributed.worker_client:rejoin", _F.SECEDING
    CLIENT_REJOIN = "distributed.client:rejoin", _F.SECEDING

    SUBMIT_GRAPH = "distributed:Client._graph_to_futures", _F.GANGS
    TAKE_GRAPH = "distributed:Scheduler._create_taskstate_from_graph", _F.GANGS
    LOCK_ACQUIRE = "distributed:MultiLock.acquire", _F.GANGS
    LOCK_RELEASE = "distributed:MultiLock.release", _F.GANGS
    LOCK_LOCKED = "distributed:MultiLock.locked", _F.GANGS
    LOCK_ENTER = "distributed:MultiLock.__enter__", _F.GANGS
    LOCK_EXIT = "distributed:MultiLock.__exit__", _F.GANGS
    LOCK_AENTER = "distributed:MultiLock.__aenter__", _F.GANGS
    LOCK_AEXIT = "distributed:MultiLock.__aexit__", _F.GANGS

    CHECK_IDLE = "distributed:Scheduler.check_idle_saturated", _F.EXCLUSIVE
    DECIDE = "distributed:Scheduler.decide_worker_non_rootish", _F.EXCLUSIVE, _F.SHARES
    DECIDE_ROOT = "distributed:Scheduler.decide_worker_rootish_queuing_disabled", _F.EXCLUSIVE
    IS_ROOTISH = "distributed:Scheduler.is_rootish", _F.EXCLUSIVE
    TIME_OUT_TASKS = "distributed:Scheduler._check_unrunnable_task_timeouts", _F.EXCLUSIVE
    SHUFFLE_OUTPUTS = f"{_SHUFFLES}._calculate_worker_for", _F.EXCLUSIVE
    WAIT_FOR_FUTURE = "distributed.client:FutureState.wait", _F.EXCLUSIVE

    VALID_WORKERS = "distributed:Scheduler.valid_workers", _F.SHARES
    RESCHEDULE = "distributed:Scheduler._reschedule", _F.SHARES
    NEXT_TASK = "distributed.worker_state_machine:WorkerState._next_ready_task", _F.SHARES

    TASK_MESSAGE = "distributed:Scheduler._task_to_msg", _F.SHIELDING
    CLIENT_CONNECT = "distributed:Client._ensure_connected", _F.SHIELDING

    CALL_ACTOR = "distributed:Worker.actor_execute", _F.DASK_ACTORS
    TO_THREAD = "distributed.threadpoolexecutor:ThreadPoolExecutor.submit", _F.DASK_ACTORS

    SYNC_METHOD = "distributed.utils:SyncMethodMixin.sync", _F.TASKS
    ACTOR_SYNC = "distributed.actor:sync", _F.TASKS
    AWAIT_FUTURE = "distributed:Future.__await__", _F.TASKS
    AWAIT_ACTOR_FUTURE = "distributed.actor:ActorFuture.__await__", _F.TASKS
    NEXT_COMPLETED = "distributed:as_completed.__next__", _F.TASKS
    ANEXT_COMPLETED = "distributed:as_completed.__anext__", _F.TASKS
    FREE_KEYS = "distributed:Worker.stream_handlers[free-keys]", _F.TASKS
    RESCHEDULE_EVENT = "distributed.worker_state_machine:RescheduleEvent", _F.TASKS
    UNPAUSE_EVENT = "distributed.worker_state_machine:UnpauseEvent", _F.TASKS, _F.SHARES

    #: ``distributed.wait`` looks this name up on each call, however the caller has imported
    #: ``wait``.
    WAIT = "distributed.client:_wait", _F.WAITING
    FUTURE_EVENT = "distributed.client:FutureState._get_event", _F.FUTURES
    ACTOR_ERROR = "distributed.actor:_Error", _F.ACTOR_FUTURES

    STOCK_ACQUIRE = "distributed:Scheduler.handlers[multi_lock_acquire]", _F.STOCK_LOCKS
    STOCK_RELEASE = "distributed:Scheduler.handlers[multi_lock_release]", _F.STOCK_LOCKS
    STOCK_REQUEST = f"{_EXTENSION}._request_locks", _F.STOCK_LOCKS
    STOCK_GIVE_UP = f"{_EXTENSION}.{_RETAIN}", _F.STOCK_LOCKS
    ADAPTIVE_TARGET = "distributed:Scheduler.adaptive_target", _F.ADAPTIVE
    WORKERS_TO_CLOSE = "distributed:Scheduler.workers_to_close", _F.ADAPTIVE
    IDLE_SINCE = "distributed:Scheduler.check_idle", _F.ACTIVITY
    TRANSITION = "distributed.scheduler:Transition", _F.ACTIVITY
    RETIRE_WORKERS = "distributed:Scheduler.retire_workers", _F.PLANNED_ENDS
    RESTART_WORKERS = "distributed:Scheduler.restart_workers", _F.PLANNED_ENDS
    ADD_RESOURCES = "distributed:Scheduler.add_resources", _F.RESOURCES
    REMOVE_PLUGIN = "distributed:Scheduler.remove_plugin", _F.UNREGISTERING
    REMOVE_WORKER_PLUGIN = (
        "distributed:Scheduler.handlers[unregister_worker_plugin]",
        _F.UNREGISTERING,
    )

    #: Looking these up imports pandas, so only the code that wraps them does.
    KNOWN_CATEGORIES = ("dask.dataframe.dask_expr._categorical:CategoricalAccessor.as_known",)
    COMPUTE_DIVISIONS = ("dask.dataframe.dask_expr._shuffle:_calculate_divisions",)

    #: These names belong to the trainers, and `_trainers.patches` checks for them.
    LIGHTGBM_TRAIN = ("lightgbm.dask:_train",)
    LIGHTGBM_RANK = ("lightgbm.dask:_train_part",)
    LIGHTGBM_TAKE_PORT = ("lightgbm.dask:_acquire_port",)
    LIGHTGBM_PORT = ("lightgbm.dask:_RemoteSocket",)
    LIGHTGBM_CLASSIFY = ("lightgbm.dask:DaskLGBMClassifier.fit",)
    LIGHTGBM_REGRESS = ("lightgbm.dask:DaskLGBMRegressor.fit",)
    LIGHTGBM_RANK_QUERIES = ("lightgbm.dask:DaskLGBMRanker.fit",)
    XGBOOST_TRAIN = ("xgboost.dask:_train_async",)
    XGBOOST_MATRIX = ("xgboost.dask:DaskDMatrix._map_local_data",)
    XGBOOST_RANKS = ("xgboost.dask:map_worker_partitions",)
    XGBOOST_NEW_MATRIX = ("xgboost.dask:DaskDMatrix.__init__",)
    XGBOOST_PUBLIC_TRAIN = ("xgboost.dask:train",)

    def __init__(self, path: str, *features: Feature) -> None:
        self.features = features
        self.title = path.replace(":", ".")
        location, _, self.handler = path.rstrip("]").partition("[")
        self.attribute = location.replace(":", ".").rpartition(".")[2]
        self.holder = location.removesuffix(self.attribute).rstrip(".")

    def exists(self, server: object = None) -> bool:
        """Whether Dask has this name. A handler is checked only if its ``server`` is given."""
        try:
            owner = _resolve(self.holder)
        except (AttributeError, ImportError):
            return False
        if self.handler:
            return not isinstance(server, owner) or self.handler in getattr(server, self.attribute)
        return hasattr(owner, self.attribute)


_NEEDS = {feature: [name for name in Name if feature in name.features] for feature in Feature}


def require(feature: Feature, server: object = None) -> None:
    """Raise GangError unless this Dask has every name that ``feature`` needs."""
    for name in _NEEDS[feature]:
        if not name.exists(server):
            raise GangError(
                f"{feature.value} does not work with distributed {distributed.__version__}, "
                f"which has no {name.title}. Upgrade dask-gang, or use an earlier Dask."
            )


def is_available(feature: Feature, server: object = None) -> bool:
    """Like `require`, but log a warning and return False."""
    try:
        require(feature, server)
    except GangError as error:
        logger.warning("%s", error)
        return False
    return True


@contextmanager
def patched(
    feature: Feature | None, wrappers: Mapping[Name, Wrapper], on: object = None
) -> Iterator[None]:
    """Wrap all of these names within the block, or none if ``feature`` is not available.

    With ``on``, only that object's methods are wrapped. Otherwise the class or module is patched.
    """
    with ExitStack() as stack:
        if feature is None or is_available(feature, on):
            for name, wrapper in wrappers.items():
                target = _resolve(name.holder) if on is None else on
                stack.enter_context(_wrapped(target, name.attribute, wrapper))
        yield


@contextmanager
def patched_handler(
    feature: Feature, name: Name, wrapper: Wrapper, server: Any, op: str | None = None
) -> Iterator[None]:
    """Like `patched`, for a method that ``server`` also has as the handler ``op``.

    By default the handler has the method's name.
    """
    with ExitStack() as stack:
        if is_available(feature, server):
            stack.enter_context(_wrapped(server, name.attribute, wrapper))
            method = getattr(server, name.attribute)
            stack.enter_context(handling(server.handlers, op or name.attribute, method))
        yield


#: Set on a wrapper that is no longer active. It holds that wrapper, and what it had replaced.
_UNDONE = "_dask_gang_undone"


@contextmanager
def _wrapped(target: object, name: str, wrapper: Wrapper) -> Iterator[None]:
    original = getattr(target, name)
    own = vars(target).get(name)
    active = True

    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs) if active else original(*args, **kwargs)

    setattr(target, name, replacement)
    try:
        yield
    finally:
        # If somebody has wrapped the name again, their wrapper must stay, so ours just forwards
        # calls.
        active = False
        vars(replacement)[_UNDONE] = replacement, own
        if vars(target).get(name) is replacement:
            # Also remove inactive wrappers of ours, which had to stay while this one covered them.
            while (undone := getattr(own, _UNDONE, None)) and undone[0] is own:
                own = undone[1]
            if own is None:
                delattr(target, name)
            else:
                setattr(target, name, own)


@contextmanager
def handling(handlers: dict[str, Any], op: str, handler: Callable[..., Any]) -> Iterator[None]:
    """Add or replace one of a server's ``handlers`` or ``stream_handlers`` within the block."""
    previous = handlers.get(op)
    handlers[op] = handler
    try:
        yield
    finally:
        if previous is None:
            handlers.pop(op, None)
        else:
            handlers[op] = previous


class SharedPatches:
    """Patches of classes or modules, which stay while anybody in the process has entered them."""

    def __init__(self, *installers: Callable[[], AbstractContextManager[object]]) -> None:
        self._installers = installers
        self._lock = threading.Lock()
        self._stack = ExitStack()
        self._users = 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                for install in self._installers:
                    self._stack.enter_context(install())
            self._users += 1

    def __exit__(self, *exc_info: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._stack.close()

    def add(self, install: Callable[[], AbstractContextManager[object]]) -> None:
        """Install one more patch until the last user leaves. Do nothing if there is no user."""
        with self._lock:
            if self._users:
                self._stack.enter_context(install())
