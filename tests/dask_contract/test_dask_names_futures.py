"""Each test fails when Dask moves a private name that dask_gang/_dask/futures.py uses."""

import asyncio
import traceback

import dask.array as da
import dask.dataframe as dd
import pandas as pd
import pytest
from clusters import with_async_client
from distributed import futures_of
from distributed.actor import EagerActorFuture

from dask_gang._dask import futures as internals


class Divider:
    def divide(self, by):
        return 6 / by


@with_async_client(1)
async def test_a_future_is_done_by_a_call_of_its_events_set_on_its_loop(client):
    actor = await client.submit(Divider, actor=True)
    for make in (lambda: client.submit(abs, 1), lambda: actor.divide(2)):
        future, calls = make(), []
        assert internals.loop_of_future(future) is asyncio.get_running_loop()
        event = internals.event_of(future)
        assert type(event) is asyncio.Event and not future.done()
        event.set = lambda event=event, calls=calls: calls.append(asyncio.Event.set(event))
        await future
        assert calls and future.done()


@with_async_client(1)
async def test_outcomes_can_be_read_without_the_loop(client):
    actor = await client.submit(Divider, actor=True)
    good, bad = actor.divide(2), actor.divide(0)
    failed = client.submit(Divider().divide, 0)
    cancelled = client.submit(abs, 1, workers=["nobody"])
    await cancelled.cancel()
    await asyncio.gather(*map(asyncio.ensure_future, (good, bad, failed)), return_exceptions=True)
    assert internals.actor_result(good) == internals.actor_result(EagerActorFuture(3)) == 3
    with pytest.raises(ZeroDivisionError):
        internals.actor_result(bad)
    error = internals.failure_of(failed)
    assert isinstance(error, ZeroDivisionError)
    assert "divide" in "".join(traceback.format_tb(error.__traceback__))
    assert cancelled.key in str(internals.failure_of(cancelled))


@with_async_client(1)
async def test_an_actor_future_can_be_failed_and_its_clients_found(client):
    assert client in internals.clients_on(asyncio.get_running_loop())
    future = (await client.submit(Divider, actor=True)).divide(1)
    await asyncio.sleep(0)
    assert list(internals.actor_futures_of(client)) == [future]
    assert not list(internals.actor_futures_of(object()))
    internals.fail_actor_future(future, KeyError())
    with pytest.raises(KeyError):
        await future


def test_the_graph_of_a_persisted_collection_leads_to_its_futures(client):
    frame = dd.from_pandas(pd.DataFrame({"a": range(4)}), npartitions=2)
    for lazy in (frame, frame.a, da.ones((2, 2), chunks=(1, 2))):
        assert internals.persisted_futures(lazy) is None
        persisted = client.persist(lazy)
        found = internals.persisted_futures(persisted)
        assert len(found) == 2 and {f.key for f in found} == {f.key for f in futures_of(persisted)}


def test_a_lazy_frame_is_recognised_without_building_its_graph(monkeypatch):
    frame = dd.from_pandas(pd.DataFrame({"a": range(4)}), npartitions=2).set_index("a")
    monkeypatch.setattr(type(frame), "__dask_graph__", lambda self: pytest.fail("it may compute"))
    assert internals.persisted_futures(frame) is None
