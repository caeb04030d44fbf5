"""The ways to the live page, and what it says of things that it cannot show or name."""

import json
import re

import dask
import distributed
import pytest
from clusters import addresses, start_cluster, until
from distributed import Client
from leases import queue_up
from pages import fetch, url

from dask_gang import MultiLock, reserve, status, timeline
from dask_gang._views.scheduler import routes


@pytest.mark.slow
def test_the_dashboard_the_status_and_a_long_wait_lead_to_it(caplog, threads):
    link = '<a href="gang">Gang</a>'
    with (
        dask.config.set({"gang.log-after": "10ms"}),
        start_cluster(1, scheduler_kwargs={"dashboard": True}) as cluster,
        Client(cluster) as client,
    ):
        gang, page = reserve(1).acquire(), url(client, "/gang")
        assert link in fetch(client, "/status")[1]
        assert f'href="{page}"' in status()._repr_html_()
        assert f'href="{page}?id={status().holders[0].id}"' in gang._repr_html_()
        queue_up(threads, reserve(1).acquire)
        until(lambda: f". See {page}" in caplog.text)
        client.unregister_scheduler_plugin("dask-gang")
        assert link not in fetch(client, "/status")[1]


def test_nothing_links_to_a_page_that_is_turned_off():
    with dask.config.set({"gang.inspection.page": "off"}), start_cluster(1) as c, Client(c):
        assert status().page is None and "href" not in reserve(1).acquire()._repr_html_()


def test_it_says_what_it_leaves_out(monkeypatch):
    monkeypatch.setattr(routes, "_SPANS", 3)
    with (
        dask.config.set({"gang.inspection.history": 5}),
        start_cluster(1) as c,
        Client(c) as client,
    ):
        for number in range(9):
            reserve(1, name=f"job-{number}").acquire().release()
        html = fetch(client, "/gang")[1]
        assert "leaves out 2 older bars" in html and "has forgotten what ended by" in html
        assert "has forgotten" in fetch(client, "/gang?last=1h")[1]
        assert "has forgotten" not in fetch(client, "/gang?last=0")[1]
        assert "<title>job-4 " not in html
        assert "<title>job-4 " in fetch(client, "/gang?find=job-4")[1]
        assert "knows no gang" in fetch(client, "/gang?id=gang-0")[1]
        assert fetch(client, "/gang.txt?id=gang-0")[0] == 404
        for query in ("width=wide", "zone=5000"):
            assert fetch(client, f"/gang?{query}")[0] == 400
        with reserve(1) as gang:
            for _ in range(6):
                gang.run(lambda rank: None)
            until(lambda: len(status().holders) == 1)
            html = fetch(client, f"/gang?id={status().holders[0].id}")[1]
        assert "leaves out the first 2 " in html and "has forgotten what ended by" in html


def test_a_search_counts_and_draws_only_what_it_finds(client):
    for name in ("fit-1", "fit-2", "other"):
        reserve(1, name=name).acquire()
    html = fetch(client, "/gang?find=fit")[1]
    assert "3 holders" in html and "Holders <span>2<" in html and "not shown" not in html
    assert "(1 not shown)" in fetch(client, "/gang?find=fit&limit=1")[1]
    html = fetch(client, "/gang?find=nothing")[1]
    assert "No gang, lock or request has" in html and "<table" not in html
    report = json.loads(fetch(client, "/gang.json?find=other")[1])
    assert [span["name"] for span in report["timeline"]["spans"]] == ["other"]


def test_the_name_of_a_lock_keeps_its_joiners_and_spaces(client, threads):
    writing = "👩‍🔬\u00a0x"
    with MultiLock([f"{writing}\u202e"]):
        queue_up(threads, MultiLock([f"{writing}\u202e"]).acquire)
        # The holder and the waiter list it, and so does the waiter's reason.
        assert fetch(client, "/gang")[1].count(f"{writing}\\u202e") == 3


def test_a_stock_lock_is_named_after_the_training_that_it_is_for(client):
    def train():
        pass

    train.__module__ = "xgboost.dask"
    status()
    first, second, *_ = addresses(client)
    # This is the request of a client that has never loaded dask-gang.
    request = {"locks": [first], "id": "plain", "timeout": None, "num_locks": 1}
    assert client.sync(client.scheduler.multi_lock_acquire, **request)
    assert "a distributed.MultiLock" in status()._repr_html_() and status().holders[0].name is None
    distributed.wait(client.submit(train, workers=[second], pure=False))
    distributed.wait(client.submit(abs, 1, workers=[first], pure=False))
    assert status().holders[0].name is None
    distributed.wait(client.submit(train, workers=[first], pure=False))
    for seen in (status().holders[0], timeline().spans[0]):
        assert (seen.name, seen.owner) == ("XGBoost training", client.id)


def test_gangs_that_share_a_worker_are_drawn_side_by_side():
    share = {"uses": {"threads": 1}}
    with start_cluster(1, threads_per_worker=2) as cluster, Client(cluster):
        for _ in range(2):
            reserve(1, **share).acquire()
        boxes = re.findall(r'data-key="gang-\w+" d="M\S+ (\S+)h\S+v(\S+)H', timeline().to_svg())
    (top, height), (next_top, _) = ((float(y), float(h)) for y, h in boxes)
    assert top + height == next_top
