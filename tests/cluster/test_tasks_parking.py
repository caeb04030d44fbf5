"""What a parked task holds, and what it finds when it resumes."""

import asyncio
import contextvars
import threading
import time

import dask
import distributed
import pytest
from clusters import start_cluster, until, until_async
from distributed import (
    Client,
    Event,
    as_completed,
    get_client,
    get_worker,
    rejoin,
    secede,
    span,
    wait,
    worker_client,
)
from distributed.utils import SyncMethodMixin, thread_state

from dask_gang import GangError, GangPlugin, gather, spawn, task

# In-process workers import this module, so its globals are shared with the tasks.
variable = contextvars.ContextVar("variable", default="unset")
flags = {}
log = []


@pytest.fixture(autouse=True)
def _fresh_state():
    flags.clear()
    log.clear()
    yield
    for event in list(flags.values()):
        event.set()


def flag(name):
    return flags.setdefault(name, threading.Event())


def note(entry):
    log.append(entry)


def block(name):
    flag(f"{name} started").set()
    assert flag(name).wait(60)


def inc(x):
    return x + 1


def parked(client):
    return sum(client.cluster.scheduler.plugins["dask-gang"].report()["parked"].values())


@pytest.fixture
def start():
    """Starts a cluster of one worker with the plugin, and returns its client."""
    stack = []

    def start(settings=None, **options):
        with dask.config.set(settings or {}):
            stack.append(start_cluster(1, **options))
            stack.append(Client(stack[-1]))
            stack[-1].register_plugin(GangPlugin())
        return stack[-1]

    yield start
    for event in list(flags.values()):
        event.set()
    while stack:
        stack.pop().close()


@task
def wait_for(name):
    Event(name).wait()
    note(f"{name} resumed")


def in_worker_client():
    with worker_client() as client:
        return client.submit(inc, 1, pure=False).result()


def seceding():
    secede()
    result = get_client().submit(inc, 1, pure=False).result()
    rejoin()
    return result


class Two:
    def get(self):
        return 2


WAITS = [
    lambda: get_client().submit(inc, 1, pure=False).result(),
    lambda: get_client().gather([get_client().submit(inc, 1, pure=False)])[0],
    lambda: len(wait(get_client().map(inc, [1, 2], pure=False)).done),
    lambda: len(list(as_completed(get_client().map(inc, [1, 2], pure=False)))),
    lambda: dask.delayed(inc)(1).compute(),
    lambda: get_client().submit(Two, actor=True).result().get().result(),
    lambda: spawn(inc, get_client().submit(inc, 0, pure=False)).result(),
    in_worker_client,
    seceding,
]


def use_wait(index):
    return WAITS[index]()


@task
def plain_waits():
    return [(use_wait(i), spawn(use_wait, i).result()) for i in range(len(WAITS))]


@task
async def async_waits():
    client = get_client()
    futures = client.map(inc, [1, 1, 1, 1], pure=False)
    awaited = [
        await futures[0],
        *await asyncio.gather(futures[1], spawn(inc, 1)),
        *await gather([futures[2], spawn(inc, 1)]),
        await client.gather(futures[3], asynchronous=True),
        await (await client.submit(Two, actor=True)).get(),
        len([future async for future in as_completed(client.map(inc, [1, 2], pure=False))]),
    ]
    return plain_waits() + [(value, value) for value in awaited]


@pytest.mark.parametrize("function", [plain_waits, async_waits])
def test_existing_code_parks(start, function):
    # With no limit on patience, a wait that kept the only slot would never end.
    client = start({"gang.tasks.patience": None})
    assert set(client.submit(function).result(60)) == {(2, 2)}
    assert len(client.cluster.workers[0].executor._threads) == 1


def test_timeouts_and_errors_of_dask_calls(start):
    @task
    def body():
        client = get_client()
        never = client.submit(inc, 1, resources={"none": 1})
        for call in (lambda: never.result(0.01), lambda: next(as_completed([never], timeout=0.01))):
            with pytest.raises(distributed.TimeoutError):
                call()
        with pytest.raises(TypeError):
            client.submit(inc, None).result()
        return "checked"

    assert start().submit(body).result() == "checked"


def is_for_tasks(thread):
    return "dask-gang" in thread.name or "Dask-Default" in thread.name


@pytest.mark.slow
def test_parked_tasks_hold_no_thread_and_leave_the_worker_free(start):
    client = start()
    futures = [client.submit(wait_for, "go", pure=False) for _ in range(10)]
    until(lambda: parked(client) == 10)
    client.submit(inc, 1).result()
    threads = set(threading.enumerate())

    @task
    def many():
        gate = spawn(wait_for, "go")
        return len(gather([spawn(lambda: gate.result()) for _ in range(10_000)]))

    futures += [client.submit(wait_for, "go", pure=False) for _ in range(90)]
    more = client.submit(many)
    until(lambda: parked(client) == 10_102)
    assert [t.name for t in set(threading.enumerate()) - threads if is_for_tasks(t)] == []
    scheduler = client.cluster.scheduler
    until(lambda: scheduler.total_occupancy == 0)
    assert client.submit(inc, 2).result() == 3
    assert client.cluster.scheduler.workers_to_close(n=1) == []
    Event("go").set()
    assert more.result() == 10_000
    client.gather(futures)
    until(lambda: parked(client) == 0 and scheduler.workers_to_close(n=1))


class Meter:
    lock = threading.Lock()
    now = peak = 0

    @classmethod
    def work(cls):
        with cls.lock:
            cls.now += 1
            cls.peak = max(cls.peak, cls.now)
        time.sleep(0.002)
        with cls.lock:
            cls.now -= 1


def metered_leaf():
    Meter.work()


@task
def metered(depth):
    Meter.work()
    if depth:
        gather([spawn(metered, depth - 1), spawn(async_metered, depth - 1)])
        with worker_client() as client:
            Meter.work()
            client.submit(metered_leaf, pure=False).result()
        Meter.work()


@task
async def async_metered(depth):
    await asyncio.sleep(0.001)
    metered(depth)


@pytest.mark.parametrize("nthreads", [1, 3])
def test_no_more_bodies_than_threads(start, nthreads):
    client = start({"gang.tasks.patience": None}, threads_per_worker=nthreads)
    Meter.peak = 0
    client.gather(client.map(metered, [4] * 5, pure=False))
    assert Meter.peak == nthreads


def test_a_resuming_task_waits_for_an_ordinary_one(start):
    client = start({"gang.tasks.patience": None})
    waiter = client.submit(wait_for, "go")
    until(lambda: parked(client) == 1)
    ordinary = client.submit(block, "ordinary")
    assert flag("ordinary started").wait(60)
    Event("go").set()
    with pytest.raises(distributed.TimeoutError):
        waiter.result(0.5)
    assert log == []
    flag("ordinary").set()
    client.gather([waiter, ordinary])


def test_but_not_for_one_that_is_blocked_on_it(start):
    client = start({"gang.tasks.patience": "100ms"})
    waiter = client.submit(wait_for, "go")
    until(lambda: parked(client) == 1)
    ordinary = client.submit(block, "ordinary")
    assert flag("ordinary started").wait(60)
    Event("go").set()
    waiter.result(30)
    assert not ordinary.done()


def test_an_ordinary_task_gets_past_a_body_that_is_blocked_on_it(start):
    client = start({"gang.tasks.patience": "100ms"})
    parent = client.submit(task(lambda: spawn(block, "child").result()))
    assert flag("child started").wait(60)
    client.submit(lambda: flag("child").set()).result(30)
    parent.result()


def surroundings():
    worker = get_worker()
    annotations = dask.get_annotations()
    return (
        variable.get(),
        annotations.get("colour"),
        annotations["span"]["name"],
        thread_state.key,
        worker.get_current_task(),
        worker.address,
        get_client().id,
    )


def look_around(name):
    variable.set(name)
    with dask.annotate(colour=name), span(name):
        before = surroundings()
        Event("go").wait()
        return before, surroundings(), spawn(surroundings).result()


@task
async def async_look_around(name):
    await asyncio.sleep(0.01)
    return look_around(name)


def test_context_is_right_after_a_resume(start):
    client = start()
    with span("outer"):
        futures = {
            name: client.submit(function, name, key=name)
            for name, function in zip(
                "abcd", [task(look_around), async_look_around] * 2, strict=True
            )
        }
    until(lambda: parked(client) == 4)
    Event("go").set()
    for name, (before, after, child) in client.gather(futures).items():
        assert before == after
        assert after[:5] == (name, name, ("outer", name), name, name)
        assert child[:3] == ("unset", name, ("outer", name))
    until(lambda: not client.cluster.workers[0].active_threads)


def gpus(client):
    return client.cluster.workers[0].state.available_resources["GPU"]


@pytest.mark.parametrize("nested", [False, True])
def test_a_parked_parent_lends_its_resources(start, nested):
    client = start(resources={"GPU": 1}, validate=True)

    @task
    def parent():
        free = []
        for _ in range(2):
            spawn.options(resources={"GPU": 1})(inc, 1).result()
            free.append(get_worker().state.available_resources["GPU"])
        return free

    function = (lambda: parent()) if nested else parent
    assert client.submit(function, resources={"GPU": 1}).result() == [0, 0]
    assert gpus(client) == 1
    client.cluster.workers[0].validate_state()


def test_a_task_takes_its_resources_back_before_it_resumes(start):
    client = start(resources={"GPU": 1}, threads_per_worker=2)
    waiter = client.submit(wait_for, "go", resources={"GPU": 1})
    until(lambda: parked(client) == 1)
    borrower = client.submit(block, "borrower", resources={"GPU": 1})
    assert flag("borrower started").wait(60)
    later = client.submit(note, "later", resources={"GPU": 1})
    Event("go").set()
    runtime = client.cluster.workers[0].extensions["dask-gang"].services
    until(lambda: any(getattr(service, "loans", None) and service.loans.due for service in runtime))
    assert log == []
    flag("borrower").set()
    client.gather([waiter, borrower, later])
    assert log == ["go resumed", "later"]
    assert gpus(client) == 1


def test_cancelling_a_task_whose_resources_are_lent(start):
    client = start(resources={"GPU": 1}, threads_per_worker=2)
    waiter = client.submit(wait_for, "go", resources={"GPU": 1})
    until(lambda: parked(client) == 1)
    borrower = client.submit(block, "borrower", resources={"GPU": 1})
    assert flag("borrower started").wait(60)
    waiter.cancel()
    until(lambda: waiter.key not in client.cluster.workers[0].state.tasks)
    assert gpus(client) == 0
    flag("borrower").set()
    borrower.result()
    assert gpus(client) == 1


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_two_calls_in_one_undecorated_task_share_its_resources(start, order):
    @task
    async def call(name):
        flag(name).set()
        # Neither lends before both have started.
        assert all(flag(other).wait(60) for other in "ab")
        Event(name).wait()
        note((name, get_worker().state.available_resources["GPU"]))

    async def both():
        await asyncio.gather(call("a"), call("b"))

    client = start(resources={"GPU": 1}, threads_per_worker=3)
    future = client.submit(both, resources={"GPU": 1})
    until(lambda: parked(client) == 2 and gpus(client) == 1)
    Event(order[0]).set()
    until(lambda: log)
    Event(order[1]).set()
    future.result()
    assert log == [(name, 0) for name in order]
    assert gpus(client) == 1


@pytest.mark.parametrize("kind", ["def", "async"])
def test_keep_resources(start, kind):
    async def async_wait(name):
        Event(name).wait()

    client = start(resources={"GPU": 1})
    function = task(keep_resources=True)(wait_for if kind == "def" else async_wait)
    waiter = client.submit(function, "go", resources={"GPU": 1})
    until(lambda: parked(client) == 1 and client.cluster.workers[0].state.long_running)
    assert gpus(client) == 0
    Event("go").set()
    waiter.result()
    assert gpus(client) == 1


@pytest.mark.parametrize("related", [True, False])
def test_a_blocked_carrier_is_logged_with_its_stack(start, caplog, related):
    client = start({"gang.tasks.blocked-warning": "100ms"})

    @task
    def parent():
        return gather([spawn(wait_for, "go"), spawn(block, "child")])

    futures = [client.submit(parent) if related else client.submit(wait_for, "go")]
    if not related:
        until(lambda: parked(client) == 1)
        futures.append(client.submit(task(block), "child"))
    assert flag("child started").wait(60)
    Event("go").set()
    until(lambda: "block has blocked its carrier" in caplog.text)
    assert "flag(name).wait(60)" in caplog.text
    flag("child").set()
    client.gather(futures)
    assert caplog.text.count("has blocked its carrier") == 1


def test_unregistering_ends_tasks_and_undoes_everything(start):
    def wrapped_names():
        future = distributed.Future
        return SyncMethodMixin.sync, future.__await__, as_completed.__next__, distributed.actor.sync

    before, threads = wrapped_names(), set(threading.enumerate())
    client = start()
    assert all(hasattr(function, "__wrapped__") for function in wrapped_names())
    waiter = client.submit(wait_for, "go")
    until(lambda: parked(client) == 1)
    client.unregister_scheduler_plugin("dask-gang")
    with pytest.raises(GangError, match="unregistered"):
        waiter.result()
    assert wrapped_names() == before
    until(lambda: not any("dask-gang" in t.name for t in set(threading.enumerate()) - threads))


def test_unregistering_tells_an_undecorated_waiter_and_the_next_use_registers_again(start):
    client = start()
    waiter = client.submit(lambda: gather(spawn(wait_for, "go")))
    until(lambda: parked(client) == 1)
    client.unregister_scheduler_plugin("dask-gang")
    with pytest.raises(GangError, match="unregistered"):
        waiter.result()
    assert client.submit(task(lambda: spawn(inc, 1).result())).result() == 2


def test_a_task_that_starts_as_the_plugin_leaves_waits_for_the_next_one(start):
    client = start()
    worker = client.cluster.workers[0]
    execute = worker.execute

    async def leave_first(key, **kwargs):
        worker.execute = execute
        execution = execute(key, **kwargs)
        client.cluster.scheduler.remove_plugin("dask-gang")
        await until_async(lambda: "dask-gang" not in worker.extensions)
        return await execution

    worker.execute = leave_first
    parent = task(lambda: spawn.options(workers=0)(inc, 1).result())
    assert client.submit(parent).result(60) == 2
