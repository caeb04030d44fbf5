"""LightGBM gets its turn in a gang whenever and wherever it is imported."""

from clusters import python

SOURCE = """
    import sys
    import dask.array as da, distributed, dask_gang
    from clusters import start_cluster

    def fit(client):
        assert "lightgbm" not in sys.modules
        import lightgbm

        # One machine, named, so that LightGBM opens no port.
        options = dict(n_estimators=1, verbose=-1, machines="127.0.0.1:12400")
        lightgbm.DaskLGBMRegressor(client=client, **options).fit(da.ones((50, 2)), da.ones(50))

    def fit_in_task():
        with distributed.worker_client() as client:
            fit(client)

    def turns():
        return sum(span.kind == "turn" for span in dask_gang.timeline().spans)

    with start_cluster(1, processes=True) as cluster, distributed.Client(cluster) as client:
        with dask_gang.reserve(1):
            fit(client)
        print(turns())
        client.restart_workers(list(client.nthreads()))
        with dask_gang.reserve(1):
            client.submit(fit_in_task).result()
        print(turns())
"""


def test_first_import_in_the_block_and_in_a_task():
    with python(SOURCE) as process:
        assert [line for line in process.stdout.read().splitlines() if line.isdigit()] == ["1", "2"]
