"""The live page in a real browser."""

import os
import shutil
import subprocess

import pytest
from clusters import start_cluster
from distributed import Client
from leases import queue_up
from pages import Parsed, url

from dask_gang import reserve, status


@pytest.fixture
def browse(tmp_path):
    """Returns the text of a page's DOM after its script has run for some virtual seconds."""
    names = ("chromium", "chromium-browser", "google-chrome")
    chromium = next(filter(None, map(shutil.which, names)), None)
    if chromium is None:
        pytest.skip("Chromium is not on PATH")
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        f"--user-data-dir={tmp_path}",
        "--virtual-time-budget=3000",
        "--dump-dom",
        *["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0),
    ]
    return lambda address: subprocess.check_output(
        [chromium, *flags, address], stderr=subprocess.DEVNULL, text=True, timeout=100
    )


def after_the_first_page(monkeypatch, change):
    """Call ``change`` on the scheduler between the page's load and its first refresh."""
    from dask_gang._views.scheduler.routes import _Page

    changes = [change]
    monkeypatch.setattr(_Page, "on_finish", lambda self: changes and changes.pop()())


def test_in_a_browser_it_follows_the_cluster(browse, threads, monkeypatch):
    from dask_gang._leases.scheduler import LeaseService

    with (
        start_cluster(2, scheduler_kwargs={"http_prefix": "team"}) as cluster,
        Client(cluster) as client,
    ):
        reserve(2, name="earlier").acquire()
        queue_up(threads, reserve(2, name="<img src=x onerror=alert(1)>").acquire)
        leases = cluster.scheduler.plugins["dask-gang"].service(LeaseService)
        holder = leases.leases[status().holders[0].id]
        after_the_first_page(monkeypatch, lambda: leases.release(holder))
        dom = Parsed(browse(url(client, "/team/gang")))
    assert "live" in dom.texts and "2 workers, 1 holder, 0 waiters" in dom.texts
    assert "<img src=x onerror=alert(1)>" in dom.texts and "img" not in dom.tags
    assert {"svg", "path", "table"} <= dom.tags


def test_in_a_browser_it_says_when_it_is_stale(browse, client, monkeypatch):
    status()
    after_the_first_page(monkeypatch, lambda: client.cluster.scheduler.remove_plugin("dask-gang"))
    texts = Parsed(browse(url(client, "/gang"))).texts
    assert any(text.startswith("the plugin is not registered; this is from") for text in texts)
