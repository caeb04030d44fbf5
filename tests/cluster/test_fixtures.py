"""A test's cluster leaves nothing behind that could fail a later test."""

from clusters import start_cluster
from distributed import Client, get_client


def test_a_cluster_beside_another_closes_the_clients_of_its_workers():
    with start_cluster(1) as shared, Client(shared) as outer:
        outer.submit(lambda: get_client().id).result()
        with start_cluster(1) as cluster, Client(cluster, set_as_default=False) as inner:
            inner.submit(lambda: get_client().id).result()
            of_worker = cluster.workers[0].client
        assert of_worker is not inner and of_worker.status == "closed"
