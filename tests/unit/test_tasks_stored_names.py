"""The names that a pickle of a user's `task` has, which a detached job's record may store."""

import io
import pickle

import cloudpickle

from dask_gang import gather, spawn, task


class NotingUnpickler(pickle.Unpickler):
    def __init__(self, data):
        super().__init__(io.BytesIO(data))
        self.names = set()

    def find_class(self, module, name):
        self.names.add((module, name))
        return super().find_class(module, name)


def test_a_task_that_is_pickled_by_value_has_the_released_names():
    @task
    def plain():
        return gather([spawn(abs, -1)])

    @task
    async def coroutine():
        return await spawn(abs, -2)

    unpickler = NotingUnpickler(cloudpickle.dumps((plain, coroutine)))
    loaded, _ = unpickler.load()
    assert loaded() == [1]
    assert {name for name in unpickler.names if name[0].startswith("dask_gang._tasks")} == {
        ("dask_gang._tasks.api", "_call"),
        ("dask_gang._tasks.api", "_call_async"),
        ("dask_gang._tasks.api", "Spawn"),
        ("dask_gang._tasks.marks", "Mark"),
        ("dask_gang._tasks.waiting", "gather"),
    }
