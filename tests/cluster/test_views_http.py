"""The page, its JSON twin, the metrics and the events."""

import json
import re
import sys
from importlib.util import find_spec

import dask.config
import pytest
from clusters import start_cluster, until
from distributed import Client
from leases import queue_up
from pages import ESCAPED, NASTY, Parsed, fetch

from dask_gang import GangError, GangPlugin, MultiLock, force_release, reserve, status


def test_the_page_comes_and_goes_with_the_plugin(client):
    paths = ["/gang", "/gang/", "/gang.json"]
    for _ in range(2):
        assert [fetch(client, path)[0] for path in paths] == [404] * 3
        client.register_plugin(GangPlugin())
        assert [fetch(client, path)[0] for path in paths] == [200] * 3
        assert "/gang" in json.loads(fetch(client, "/sitemap.json")[1])["paths"]
        assert [fetch(client, path)[0] for path in ("/health", "/nothing")] == [200, 404]
        client.unregister_scheduler_plugin("dask-gang")
    assert fetch(client, "/gang")[0] == 404


@pytest.mark.slow
@pytest.mark.parametrize("dashboard", [False, True])
@pytest.mark.parametrize("prefix", ["/", "team/dask"])
def test_preload_and_prefix(prefix, dashboard):
    if dashboard and not find_spec("bokeh"):
        pytest.skip("bokeh is not installed")
    options = {"http_prefix": prefix, "preload": ["dask_gang"], "dashboard": dashboard}
    with start_cluster(0, scheduler_kwargs=options) as cluster, Client(cluster) as client:
        base = f"/{prefix}".rstrip("/")
        assert "0 workers" in fetch(client, f"{base}/gang")[1]
        assert [fetch(client, base + path)[0] for path in ("/gang/", "/gang.json")] == [200, 200]
        assert fetch(client, "/gang")[0] == (404 if base else 200)
        if dashboard:
            assert "bokeh.min.js" in fetch(client, f"{base}/status")[1]


def test_the_page_can_be_turned_off(client):
    with dask.config.set({"gang.inspection.page": False}):
        status()
    assert fetch(client, "/gang")[0] == 404


@pytest.mark.parametrize(
    ("routes", "setting", "code"),
    [
        ([], {}, 404),
        (["distributed.http.health", "distributed.http.scheduler.prometheus"], {}, 404),
        (["distributed.http.scheduler.info"], {}, 200),
        ([], {"gang.inspection.page": True}, 200),
    ],
)
def test_the_page_is_closed_with_those_of_dask(routes, setting, code):
    with dask.config.set({"distributed.scheduler.http.routes": routes}):
        cluster = start_cluster(1)
    with dask.config.set(setting), cluster, Client(cluster) as client, reserve(1):
        paths = ["/gang", "/gang/", "/gang.json", f"/gang.txt?id={status().holders[0].id}"]
        assert [fetch(client, path)[0] for path in paths] == [code] * 4
        assert (status().page is None) == (code == 404)


def test_the_page_and_its_twin(client, threads):
    reserve(4, name=NASTY).acquire()
    MultiLock([b"bytes", ("a", 1), float("inf")]).acquire()
    for name in ("alpha", "beta", "gamma"):
        queue_up(threads, reserve(1, name=name).acquire)

    html = fetch(client, "/gang?find=%22%3E%3Cscript%3E")[1] + fetch(client, "/gang")[1]
    assert html.count("<script") == 2  # The page's own.
    assert any(text.startswith(ESCAPED[:30]) for text in Parsed(html).texts)
    targets = {link.partition("?")[0] for link in re.findall(r'(?:src|href)="(.*?)"', html)}
    assert targets == {"data:,", "gang", "gang.json"}
    assert "url(" not in html

    text = fetch(client, "/gang.json")[1]
    assert text.isprintable() and "<" not in text
    report = json.loads(text)
    assert [entry["name"] for entry in report["holders"]] == [NASTY, None]
    assert report["holders"][1]["names"] == ["b'bytes'", ["a", 1], "inf"]
    assert [entry["id"] for entry in report["waiters"]] == [w.id for w in status().waiters]
    assert [span["name"] for span in report["timeline"]["spans"]] == [NASTY]

    def waiters(query):
        report = json.loads(fetch(client, f"/gang.json?{query}")[1])
        assert report["totals"]["waiters"] == 3
        return [(entry["position"], entry["name"]) for entry in report["waiters"]]

    assert waiters("limit=1") == [(1, "alpha")]
    assert waiters("limit=1&find=GAMMA") == [(3, "gamma")]
    assert "2 not shown" in fetch(client, "/gang?limit=1&last=5m")[1]


def test_it_only_reads_and_refuses_bad_options(client):
    reserve(1).acquire()
    for path in ("/gang", "/gang.json"):
        assert {fetch(client, path, verb)[0] for verb in ("POST", "PUT", "DELETE")} == {405}
        for query in ("limit=-1", "limit=many", "last=soon", "last=-3", "last=nan"):
            code, text = fetch(client, f"{path}?{query}")
            assert code == 400 and text.startswith(query.partition("=")[0])
        for query in ("limit=0", "last=0", "last=7e22", "last=1e300"):
            assert fetch(client, f"{path}?{query}")[0] == 200


def metrics(client):
    parser = pytest.importorskip("prometheus_client.parser")
    samples = [
        (" ".join([sample.name.removeprefix("dask_gang_"), *sample.labels.values()]), sample.value)
        for family in parser.text_string_to_metric_families(fetch(client, "/metrics")[1])
        for sample in family.samples
        if sample.name.startswith("dask_gang_")
    ]
    assert len(dict(samples)) == len(samples)
    return dict(samples)


def test_metrics(client, threads):
    with MultiLock([NASTY]):
        assert not MultiLock([NASTY]).acquire(blocking=False)
    reserve(3, name=NASTY).acquire()
    queue_up(threads, reserve(2).acquire)
    now = metrics(client)
    assert now["leases gang held"] == now["leases gang waiting"] == 1
    assert (now["workers held"], now["workers free"], now["workers quarantined"]) == (3, 1, 0)
    assert now["ended_total lock released"] == now["wait_seconds_count lock"] == 1
    assert now["longest_wait_seconds"] > 0 and now["parked_tasks"] == now["pool_backlog"] == 0
    assert "script" not in " ".join(now)

    force_release(status().holders[0].id)
    later = metrics(client)
    assert later["ended_total gang lost"] == 1 and later["wait_seconds_bucket gang +Inf"] == 2
    assert later["wait_seconds_sum gang"] >= now["longest_wait_seconds"]

    with start_cluster(1) as cluster, Client(cluster) as other:
        status(other)
        assert metrics(other)["workers free"] == 1 and metrics(client)["workers free"] == 2
    client.unregister_scheduler_plugin("dask-gang")
    assert not metrics(client)


def test_without_prometheus(client, monkeypatch):
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    with reserve(1):
        assert "1 holder" in fetch(client, "/gang")[1]


def events(client):
    return [event for _, event in client.get_events("gang")]


def test_events(client):
    gang = reserve(4, name="all").acquire()
    with pytest.raises(GangError):
        reserve(1, name="late", timeout=0).acquire()
    gang.release()
    _, granted, _, failed, released = seen = events(client)
    assert [(event["action"], event["name"]) for event in seen] == [
        ("requested", "all"),
        ("granted", "all"),
        ("requested", "late"),
        ("failed", "late"),
        ("released", "all"),
    ]
    assert (list(granted["names"]), granted["token"]) == (gang.workers, gang.token)
    assert failed["error"] == "WaitTimeoutError" and "held by 'all'" in failed["reason"]
    assert released["id"] == granted["id"] and released["seconds"] > 0


def test_a_flood_of_locks_is_counted_and_hides_no_gang(client):
    with dask.config.set({"gang.inspection.events-per-second": 3}):
        status()
    for _ in range(100):
        with MultiLock(["a"]):
            pass
    with reserve(1):
        pass
    until(lambda: sum(event["count"] for event in events(client)) == 303)
    assert [event.get("kind") for event in events(client)].count("gang") == 3
    assert any(event["action"] == "skipped" for event in events(client))
