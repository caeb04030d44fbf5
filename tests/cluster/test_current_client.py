"""A task's calls go to its own cluster, whichever client was current where it was started."""

from clusters import start_cluster, until
from distributed import Client, Event, get_client, secede
from leases import where

from dask_gang import GangPlugin, submit_gang


def test_a_task_does_not_inherit_the_client_of_the_task_that_made_room_for_it():
    def make_room(address):
        go, done = Event("go", get_client()), Event("done", get_client())
        with Client(address, set_as_default=False) as foreign, foreign.as_current():
            go.wait()
            secede()
            done.wait()

    with start_cluster(1) as other, start_cluster(1) as cluster, Client(cluster) as client:
        client.register_plugin(GangPlugin())
        (worker,) = cluster.workers.values()
        first = client.submit(make_room, other.scheduler_address)
        until(lambda: worker.state.executing)
        second = client.submit(lambda: submit_gang(where, size=1).result())
        until(lambda: worker.state.ready)
        Event("go", client).set()
        members = second.result()
        Event("done", client).set()
        first.result()
        assert members == [worker.address]
