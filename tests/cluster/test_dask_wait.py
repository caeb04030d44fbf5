"""``distributed.wait`` with the futures that dask-gang returns."""

import asyncio
import concurrent.futures
import subprocess
import sys

import distributed
import pytest
from clusters import PATIENCE, module_client, with_async_client
from distributed import Event, wait
from waitables import gated

from dask_gang import Pool, on_done, schedule, spawn, submit_gang, task


class Waiter:
    def run(self, name):
        return gated(1, name)


shared = module_client(2)


STARTS = {
    "gang": lambda client, name: submit_gang(lambda rank: gated(1, name), size=1),
    "pool": lambda client, name: Pool(Waiter, size=1).submit("run", name),
    "schedule": lambda client, name: schedule([lambda c: c.submit(gated, 1, name)], [client])[0],
    "callback": lambda client, name: on_done(client.submit(gated, 1, name), id),
}


@pytest.mark.parametrize("kind", STARTS)
def test_it_waits_for_each_kind(shared, kind):
    future, quick = STARTS[kind](shared, kind), shared.submit(int)
    for nest in (future, [quick, {"a": future}], {"a": future}.values()):
        with pytest.raises(distributed.TimeoutError):
            wait(nest, timeout="20ms")
    assert wait([future, quick], return_when="FIRST_COMPLETED") == ({quick}, {future})
    Event(kind).set()
    assert wait([future, quick]) == ({future, quick}, set())
    never = shared.submit(int, resources={"none": 1}, pure=False)
    assert wait([future, never], return_when="FIRST_COMPLETED") == ({future}, {never})
    assert wait([future], timeout=0).done == {future}
    with pytest.raises(distributed.TimeoutError):
        wait([future, never], timeout=0.02)


def test_a_failure_is_done_and_dasks_own_errors_stay(shared):
    failed = submit_gang(lambda rank: 1 / 0, size=1)
    assert wait([failed]).done == {failed}
    with pytest.raises(NotImplementedError):
        wait([failed], return_when="FIRST_EXCEPTION")
    with pytest.raises(TypeError, match="non-numeric"):
        wait(failed, failed)
    (cancelled := shared.submit(int, resources={"none": 1}, pure=False)).cancel()
    with pytest.raises(concurrent.futures.CancelledError):
        wait([failed, cancelled])


def test_inside_a_task_beside_handles(shared):
    @task
    def parent():
        gang = submit_gang(lambda rank: gated(1, "inner"), size=1)
        with pytest.raises(distributed.TimeoutError):
            wait([spawn(int), gang], timeout=0.05)
        Event("inner").set()
        return wait(gang).done == {gang} and gang.done()

    assert shared.submit(parent).result(PATIENCE)


@with_async_client(1)
async def test_with_an_asynchronous_client(client):
    future = submit_gang(lambda rank: gated(1, "async"), size=1)
    with pytest.raises(asyncio.TimeoutError):
        await wait([future], timeout=0.02)
    await Event("async").set()
    assert await wait([future]) == ({future}, set())


def test_dask_keeps_its_own_function_until_the_first_of_our_futures():
    source = """
import distributed.client, dask_gang
dask_gang.Pool, dask_gang.submit_gang, dask_gang.schedule
assert not hasattr(distributed.client._wait, "__wrapped__")
"""
    source += """
import concurrent.futures
dask_gang.on_done(concurrent.futures.Future(), id)
assert hasattr(distributed.client._wait, "__wrapped__")
"""
    subprocess.run([sys.executable, "-c", source], check=True)
