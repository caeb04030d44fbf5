"""The private names of Dask and cloudpickle that child processes rely on."""

import pickletools
import sys

import cloudpickle
import distributed
from clusters import with_async_client

from dask_gang._dask import children


def test_we_know_each_module_that_asks_for_the_worker():
    """A child hides its stand-in from the shortcuts. The others want only its client or its log."""
    asking = {
        name.removeprefix("distributed.")
        for name, module in list(sys.modules.items())
        if name.startswith("distributed.")
        and name.count(".") == 1
        and vars(module).get("get_worker") is distributed.get_worker
    }
    hidden = {module.__name__.removeprefix("distributed.") for module in children.SHORTCUTS}
    assert hidden <= asking <= hidden | {"multi_lock", "worker", "worker_client"}


def test_cloudpickle_names_the_functions_that_complete_a_definition():
    class Local:
        def method(self):
            pass

    words = {argument for _, argument, _ in pickletools.genops(cloudpickle.dumps(Local))}
    assert {"cloudpickle.cloudpickle", "_class_setstate", "_function_setstate"} <= words


@with_async_client(1, memory_limit="100GB")
async def test_sizes_and_spilling(client):
    [worker] = client.cluster.workers.values()
    await (future := client.submit(bytes, 1000))
    size, unknown = children.sizes_of(client.cluster.scheduler, [future.key, "unknown"])
    assert size >= 1000
    assert unknown == 0
    assert children.spilled_size(worker, future.key) == 0
    assert children.spill_one(worker)
    assert children.spilled_size(worker, future.key) == size
    assert not children.spill_one(worker)
