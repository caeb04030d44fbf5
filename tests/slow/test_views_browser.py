"""The live page in a real browser, also behind a real proxy."""

import os
import re
import shutil
import signal
import subprocess
import threading
from contextlib import contextmanager
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from clusters import PATIENCE, addresses, start_cluster, until
from distributed import Client, Event, Queue, Security
from distributed.utils import open_port
from leases import queue_up
from pages import url

from dask_gang import GangError, reserve, status, submit_gang

sync_api = pytest.importorskip("playwright.sync_api")
expect = sync_api.expect
expect.set_options(timeout=PATIENCE * 1000 / 2)

ZONE = "Asia/Kathmandu"


@pytest.fixture
def page():
    if (chromium := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        pytest.skip("Chromium is not on PATH")
    # No name resolves, so that the browser cannot leave this machine.
    flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
    with sync_api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=flags)
        page = browser.new_page(timezone_id=ZONE, ignore_https_errors=True)
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        browser.close()
    assert not errors


def refreshes(page, count=2):
    """The second answer comes only after the first has been put into the page."""
    for _ in range(count):
        page.wait_for_event("requestfinished")


def table(page, title):
    return page.locator(f'.gang-table[data-key="{title}"]')


def test_it_follows_the_cluster_and_says_when_it_is_stale(page, client, threads):
    nasty = "<img src=x onerror=alert(1)>"
    earlier = reserve(4, name="earlier").acquire()
    queue_up(threads, reserve(2, name=nasty).acquire)
    page.goto(status().page)
    expect(page.locator(".gang-heading")).to_have_text("4 workers, 1 holder, 1 waiter")
    earlier.release()
    expect(page.locator(".gang-heading")).to_have_text("4 workers, 1 holder, 0 waiters")
    expect(table(page, "Holders")).to_contain_text(nasty)
    expect(page.locator("#state")).to_have_text("live")
    assert page.locator("img").count() == 0 and page.locator("svg path title").count() == 2
    client.unregister_scheduler_plugin("dask-gang")
    expect(page.locator("#state")).to_contain_text("the plugin is not registered; this is from")


def test_looking_back(page, client):
    def now():
        return f"{datetime.now(ZoneInfo(ZONE)):%H:%M:%S}"

    before = now()
    for number in range(300):
        with reserve(2, name=f"job-{number}", priority=int(number == 217)) as gang:
            if number == 217:
                gang.run(lambda rank: None)
    after = now()
    page.goto(url(client, "/gang"))
    past = table(page, "Past gangs")
    expect(past).to_contain_text("200 not shown")
    past.get_by_text("Show more").click()
    expect(past.locator("tbody tr")).to_have_count(300)
    expect(past.locator("tbody tr").nth(99)).to_be_in_viewport()

    page.get_by_role("searchbox").fill("no such thing")
    expect(page.locator("main")).to_contain_text("No gang, lock or request has “no such thing”")
    page.get_by_role("searchbox").fill("JOB-217")
    expect(past.locator("tbody tr")).to_have_count(1)
    expect(page.locator("svg path[data-key]")).to_have_count(2)
    row = past.locator("tbody tr").inner_text()
    start, end = re.findall(r"\d\d:\d\d:\d\d", row)
    assert before <= start <= end <= after or after < before
    assert client.id[:15] in row and "released" in row
    report = page.request.get(page.locator("#json").evaluate("a => a.href")).json()
    assert [span["name"] for span in report["past"]] == ["job-217"]

    past.get_by_role("link").click()
    expect(page.locator(".gang-heading")).to_have_text("job-217")
    expect(page.locator("main")).to_contain_text("priority 1")
    expect(table(page, "Ended in it")).to_contain_text("run-")


def test_a_refresh_on_a_phone_keeps_focus_selection_and_tooltip(page, client, threads):
    names = [f"{'a-long-name-' * 6}{end}" for end in ("first", "second")]
    writing = "👩‍🔬 می‌خواهم\u3000x\u00a0y"
    reserve(4, name=names[0]).acquire()
    for name in (names[1], f"{writing}\u202e"):
        queue_up(threads, reserve(2, name=name).acquire)
    page.set_viewport_size({"width": 400, "height": 420})
    page.goto(url(client, "/gang"))
    refreshes(page)
    assert page.evaluate("document.documentElement.scrollWidth") <= 400
    heights = page.locator("svg text").evaluate_all(
        "all => all.map(t => t.getBoundingClientRect().height)"
    )
    assert min(heights) >= 12
    cells = page.locator("td.gang-name")
    first, second, third = (cell.text_content() for cell in cells.all())
    assert first.endswith("first") and second.endswith("second") and third == f"{writing}\\u202e"
    assert cells.first.get_attribute("title") == names[0]

    bar, waiters = page.locator("svg path[data-key]"), table(page, "Waiters")
    link = waiters.get_by_role("link").first
    link.evaluate("a => a.focus({preventScroll: true})")
    box = bar.bounding_box()
    page.mouse.move(box["x"] + box["width"] - 5, box["y"] + 5)
    tooltip, element = bar.locator("title").text_content(), bar.element_handle()
    shown = waiters.inner_text()
    refreshes(page, 3)
    assert waiters.inner_text() != shown
    assert element.evaluate("path => path.isConnected && path.textContent") == tooltip
    expect(link).to_be_focused()

    cells.first.select_text()
    refreshes(page)
    assert page.evaluate("String(getSelection())").strip() == first
    page.evaluate("scrollTo(0, 1000)")
    assert page.evaluate("scrollY") > 0
    expect(page.locator("#state")).to_be_in_viewport()


def test_what_comes_and_goes_disturbs_nothing_else(page, client, threads):
    reserve(1, name="past").acquire().release()
    holder = reserve(4).acquire()
    waiter = queue_up(threads, reserve(2, name="waiter").acquire)
    page.set_viewport_size({"width": 400, "height": 800})
    page.goto(url(client, "/gang"))
    refreshes(page)
    past = table(page, "Past gangs").element_handle()
    id = status().waiters[0].id
    page.get_by_role("link", name=id).focus()
    # A bar that is taken out and put back has lost its tooltip.
    page.locator("svg").evaluate(
        """svg => {
            window.removed = [];
            const note = (changes) => removed.push(...changes.flatMap((c) => [...c.removedNodes]));
            new MutationObserver(note).observe(svg, { childList: true });
        }"""
    )
    holder.release()
    waiter.result(PATIENCE)
    expect(table(page, "Waiters")).to_have_count(0)
    assert past.evaluate("table => table.isConnected")
    expect(table(page, "Holders").get_by_role("link", name=id)).to_be_focused()
    page.set_viewport_size({"width": 280, "height": 800})  # The axis loses some of its lines.
    expect(page.locator("svg")).to_have_attribute("width", "280")
    assert not page.evaluate("removed.some((node) => node.dataset?.key)")


def test_a_paused_page_catches_up_with_a_search_that_failed(page, client):
    for name in ("first", "second"):
        reserve(1, name=name).acquire()
    page.goto(url(client, "/gang"))
    page.click("#pause")
    page.route("**/gang?*", lambda route: route.abort())
    with page.expect_event("requestfailed", lambda request: "find=second" in request.url):
        page.get_by_role("searchbox").fill("second")
    expect(page.locator("#state")).to_contain_text("does not answer")
    page.unroute("**/gang?*")
    expect(page.locator("td.gang-name")).to_have_text(["second"])
    expect(page.locator("#state")).to_have_text("paused")


@pytest.mark.parametrize("still", ["paused", "selecting"])
def test_a_hung_scheduler_shows_while_the_page_stands_still(page, client, still):
    status()
    page.goto(url(client, "/gang"))
    refreshes(page, 1)
    page.click("#pause") if still == "paused" else page.locator(".gang-heading").select_text()
    label = "paused" if still == "paused" else "paused while text is selected"
    expect(page.locator("#state")).to_have_text(label)
    client.cluster.scheduler.loop.add_callback((thaw := threading.Event()).wait, PATIENCE)
    try:
        expect(page.locator("#state")).to_contain_text("does not answer", timeout=8000)
    finally:
        thaw.set()
    expect(page.locator("#state")).to_have_text(label)


def test_a_killed_worker_is_told_from_its_peer(page, process_client):
    victim, _ = addresses(process_client)
    pid = process_client.run(os.getpid)[victim]
    with pytest.raises(GangError), reserve(2, name="doomed"):
        os.kill(pid, signal.SIGKILL)
        until(lambda: victim not in status().workers)
    page.goto(url(process_client, "/gang"))
    expect(table(page, "Past gangs")).to_contain_text("lost: ")
    refreshes(page)
    bar, mark, gone = (
        page.locator(f"svg path[data-key{match}]").first.bounding_box()
        for match in ('^="gang-"', '$=" lost"', '$=" was gone"')
    )
    assert mark["height"] < bar["height"] / 2 and gone["y"] == mark["y"] and gone["width"] > 5


def test_a_gangs_view_has_its_reports_output_and_stacks(page, client, threads):
    def train(rank):
        print("epoch <b>1</b>", flush=True)
        rank.report({"loss": 0.25})
        Event("end").wait()

    options = {"uses": {"threads": 1}, "preemptible": True, "isolation": "process"}
    with reserve(1, name="fit", **options) as gang:
        running = threads.submit(gang.run, train)
        page.goto(re.search('href="(.*?)"', gang._repr_html_())[1])
        for text in ("loss=0.25", "[rank 0] epoch <b>1</b>", "uses threads=1, preemptible"):
            expect(page.locator("main")).to_contain_text(text)
        page.get_by_text("Where are its ranks now?").click()
        expect(page.locator("body")).to_contain_text("in train")
        Event("end").set()
        running.result(PATIENCE)


def test_a_tab_follows_a_job_over_its_attempts_on_a_phone(page, client):
    def train(rank):
        while (word := Queue("words").get()) != "fail":
            rank.report({"loss": 1 / len(word)})
            print(*(f"{word} {number}" for number in range(150)), sep="\n", flush=True)
        raise ValueError("x" * 200)

    def is_at_end():
        return output.evaluate("o => o.scrollHeight - o.scrollTop - o.clientHeight < 4")

    def overflows():
        boxes = page.locator("html, .gang-table, pre")
        return boxes.evaluate_all("all => all.some((box) => box.scrollWidth > box.clientWidth)")

    words, output = Queue("words"), page.locator("#output")
    job = submit_gang(train, size=1, retries=1, name="a_long_name_" * 10, detach=True)
    page.set_viewport_size({"width": 390, "height": 700})
    page.goto(url(client, "/gang"))
    table(page, "Holders").get_by_role("link").click()
    for word in ("first", "fail", "second"):
        words.put(word)
    expect(output).to_contain_text("second 149")
    expect(table(page, "Attempts").locator("tbody tr")).to_have_count(2)
    expect(page.locator("polyline")).to_have_count(1)
    assert is_at_end() and output.evaluate("o => o.scrollTop") > 0

    output.evaluate("o => o.scrollTop = 40")
    shown = output.text_content()
    for word in ("third", "fail"):
        words.put(word)
    expect(page).to_have_title(f"failed: {job.name}")
    assert output.text_content() == shown and output.evaluate("o => o.scrollTop") == 40
    output.evaluate("o => o.scrollTop = o.scrollHeight")
    expect(output).to_contain_text("Attempt 1 has ended")
    assert is_at_end() and not overflows()

    page.get_by_text("Gangs and locks").click()
    expect(table(page, "Past jobs")).to_contain_text("ValueError")
    for width in (390, 1110):
        page.set_viewport_size({"width": width, "height": 700})
        assert not overflows()


@contextmanager
def nginx(folder, upstream):
    """Serves ``upstream`` over HTTPS under /user/ada/proxy/, a prefix that it does not know."""
    if (program := shutil.which("nginx")) is None:
        pytest.skip("nginx is not on PATH")
    security = Security.temporary()
    (folder / "cert.pem").write_text(security.tls_client_cert + security.tls_client_key)
    temporary = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    port = open_port("127.0.0.1")
    (folder / "nginx.conf").write_text(
        f"""daemon off; master_process off; pid nginx.pid; events {{}}
        http {{
            access_log off; {" ".join(f"{kind}_temp_path {kind};" for kind in temporary)}
            server {{
                listen 127.0.0.1:{port} ssl;
                ssl_certificate cert.pem; ssl_certificate_key cert.pem;
                location /user/ada/proxy/ {{ proxy_pass {upstream}/; }}
            }}
        }}"""
    )
    with subprocess.Popen(
        [program, "-p", folder, "-c", "nginx.conf", "-e", "error.log"]
    ) as process:
        try:
            until((folder / "nginx.pid").exists)  # It writes this once it listens.
            yield f"https://127.0.0.1:{port}/user/ada/proxy"
        finally:
            process.kill()


def test_behind_a_proxy_with_a_prefix_and_https(page, tmp_path):
    with (
        start_cluster(2, scheduler_kwargs={"http_prefix": "team"}) as cluster,
        Client(cluster) as client,
        nginx(tmp_path, url(client, "")) as outside,
    ):
        assert status().page == url(client, "/team/gang")
        page.goto(f"{outside}/team/gang/")
        with reserve(1, name="later"):
            table(page, "Holders").get_by_role("link").click()
        expect(page.locator("main")).to_contain_text("released")
        assert page.url.startswith(f"{outside}/team/gang?id=")
        page.click("#json")
        expect(page.locator("body")).to_contain_text('"later"')
        page.go_back()
        page.get_by_text("Gangs and locks").click()
        expect(table(page, "Past gangs")).to_contain_text("later")
        client.close()
        cluster.close()
        expect(page.locator("#state")).to_contain_text("the scheduler does not answer")
