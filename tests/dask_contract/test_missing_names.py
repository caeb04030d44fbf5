"""When Dask loses one of the names in our table, only the features that need it stop."""

import asyncio
import logging
import re

import distributed
import pytest
from cases import every, slow
from clusters import python, until_async, with_async_client

import dask_gang
from dask_gang import GangError, MultiLock, gather, reserve, spawn, task
from dask_gang._dask.patches import Feature, Name
from dask_gang._runtime import dask_wait
from dask_gang._runtime.future import Future

TRAINERS = "jax lightgbm lightning sklearn torch transformers xgboost"
NAMES = [name for name in Name if name.features]


def test_this_dask_has_every_name():
    assert [name.title for name in NAMES if not name.exists()] == []


@pytest.mark.parametrize("absent", [TRAINERS, slow("")], ids=["bare", "all"])
def test_importing_needs_none_of_them(absent):
    source = """
        import importlib, pkgutil, sys, distributed, dask_gang
        sys.modules.update(dict.fromkeys(sys.argv[1].split()))  # These take seconds to import.
        from dask_gang._dask.patches import Name
        for name in Name:
            if name.features and not name.handler:
                holder = pkgutil.resolve_name(name.holder)
                bases = getattr(holder, "__mro__", [holder])
                delattr(next(b for b in bases if name.attribute in vars(b)), name.attribute)
        for module in pkgutil.walk_packages(dask_gang.__path__, "dask_gang."):
            try:
                importlib.import_module(module.name)
            except ImportError as error:  # Some modules need one of our extras.
                # A trainer's own files are imported only after the trainer has been.
                library = str(error.name).partition(".")[0]
                is_own = module.name.startswith(f"dask_gang._trainers.{library}_")
                assert is_own or "pip install 'dask-gang[" in str(error), error
        print("imported")
    """
    with python(source, absent) as process:
        assert process.stdout.read() == "imported\n"


def lock_in_task():
    with MultiLock("inner"):
        return True


@task
def parent():
    return gather([spawn(int)]) == [0]


class Counter:
    def one(self):
        return 1


async def use_lock(client):
    async with MultiLock("a") as lock:
        return lock.locked()


async def use_gang(client, **options):
    async with reserve(1, **options) as gang:
        return await gang.run(lambda rank: rank.size) == [1]


async def use_future(client):
    future = client.submit(abs, -2, pure=False)  # It stays pending until this coroutine waits.
    return (await dask_gang.ready(future)).done()


async def use_actor_future(client):
    future = (await client.submit(Counter, actor=True)).one()
    await dask_gang.ready(future)
    return future.done()


#: How each feature is used, and the other features that this use depends on.
USES = {
    Feature.CLIENT: (use_lock, ()),
    Feature.SECEDING: (lambda client: client.submit(lock_in_task), (Feature.CLIENT,)),
    Feature.GANGS: (use_gang, (Feature.CLIENT,)),
    Feature.EXCLUSIVE: (lambda c: use_gang(c, exclusive=True), (Feature.CLIENT, Feature.GANGS)),
    Feature.SHARES: (lambda c: use_gang(c, uses={"GPU": 1}), (Feature.CLIENT, Feature.GANGS)),
    Feature.TASKS: (lambda client: client.submit(parent), ()),
    Feature.FUTURES: (use_future, ()),
    Feature.ACTOR_FUTURES: (use_actor_future, ()),
}


@pytest.mark.parametrize("name", every(8, NAMES), ids=lambda name: name.name)
def test_only_the_features_that_need_a_name_refuse(name, monkeypatch, caplog):
    # Deleting the name would break Dask itself. After a rename, Dask works and we cannot find it.
    monkeypatch.setattr(name, "handler" if name.handler else "attribute", "renamed")
    refusal = f"distributed {distributed.__version__}, which has no {name.title}"
    monkeypatch.setattr(logging.getLogger("dask_gang"), "propagate", True)

    @with_async_client(1, resources={"GPU": 1})
    async def use_all(client):
        await client.register_plugin(dask_gang.GangPlugin())
        await until_async(lambda: client.cluster.scheduler.plugins["dask-gang"].workers)
        for feature, (use, others) in USES.items():
            if {feature, *others}.isdisjoint(name.features):
                assert await asyncio.wait_for(use(client), 20), feature
            else:
                with pytest.raises(GangError, match=re.escape(refusal)):
                    await asyncio.wait_for(use(client), 20)
        async with distributed.MultiLock(["stock"]):
            assert await client.submit(abs, -1) == 1

    use_all()
    if name is Name.WAIT:  # A process tries this patch only once, for its first future.
        dask_wait.teach.__wrapped__(Future)
    # Nobody calls the other features, so they can only say in the log that they are off.
    for feature in set(name.features) - set(USES):
        assert f"{feature.value} does not work with {refusal}" in caplog.text
