"""These fail when Dask moves a name that ``dask_gang._dask.http`` uses."""

import dask.config
import pytest
from clusters import start_cluster
from distributed import Client
from pages import fetch
from tornado import web

from dask_gang._dask import http


@pytest.mark.parametrize(
    "module", ["health", "statics", "scheduler.prometheus", "scheduler.json", "scheduler.info"]
)
def test_each_route_module_gives_the_prefix_away(module):
    with (
        dask.config.set({"distributed.scheduler.http.routes": [f"distributed.http.{module}"]}),
        start_cluster(0, scheduler_kwargs={"http_prefix": "/a/b/"}) as cluster,
    ):
        assert http.url_prefix(cluster.scheduler) == "/a/b"


def test_routes_can_be_added_and_removed():
    class Hello(web.RequestHandler):
        def get(self):
            self.write("hello")

    with start_cluster(0) as cluster, Client(cluster) as client:
        with http.serving(cluster.scheduler, [("hello", Hello, {})]):
            assert fetch(client, "/hello") == (200, "hello")
        assert fetch(client, "/hello")[0] == 404


def test_the_scraped_scheduler_is_known():
    pytest.importorskip("prometheus_client")
    with start_cluster(0) as cluster, Client(cluster) as client:
        assert not http.is_scraped(cluster.scheduler)
        assert "dask_scheduler_workers" in fetch(client, "/metrics")[1]
        assert http.is_scraped(cluster.scheduler)
    assert http.metric_name("x") == "dask_gang_x"
