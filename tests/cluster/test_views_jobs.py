"""Jobs and drivers on the page and in its JSON, over plain HTTP."""

import json
import re
import time
from html import unescape

import dask
import pytest
from clusters import start_cluster, until
from distributed import Client, Event
from pages import ESCAPED, NASTY, Parsed, fetch, get, url

from dask_gang import reserve, status, submit_driver, submit_gang, timeline


def page(client, query=""):
    code, html = fetch(client, f"/gang?{query}")
    assert code == 200
    return html.partition("<main")[2].partition("</main>")[0]


def words(html):
    """What a reader sees without hovering."""
    return " ".join(Parsed(re.sub("<title>.*?</title>", "", html)).texts)


def rows(html, title):
    """The class and the words of each row of a table."""
    table = html.partition(f'data-key="{title}"><table>')[2].partition("</table>")[0]
    found = re.findall("<tr(.*?)>(.*?)</tr>", table.partition("<tbody>")[2], re.S)
    return [("".join(re.findall('class="gang-(.*?)"', tag)), words(cells)) for tag, cells in found]


def leads_to(client, id):
    with get(client, f"/gang?id={id}&zone=60") as response:
        return response.url


def until_cancelled(rank):
    while not rank.cancelled:
        time.sleep(0.01)


def train(rank, steps):
    for step in range(rank.checkpoint or 0, steps):
        saves = step == 9 and rank.index == 0
        rank.report({"step": step, "loss": 1 / (step + 1)}, checkpoint=step + 1 if saves else None)
        if step == 9 and rank.attempt == 0:
            rank.barrier()
            if rank.index == 1:
                raise MemoryError("the first trouble")
            until_cancelled(rank)
    if rank.index == 0:
        print("<b>last words</b>")
        raise ValueError("the second trouble")


@pytest.mark.parametrize("detach", [False, True])
def test_one_view_has_all_attempts_also_after_the_end(client, detach):
    job = submit_gang(train, 2000, size=2, retries=1, name="fit", detach=detach)
    assert isinstance(job.exception(), ValueError)
    html = page(client, f"id={job.id}")
    assert f'href="{url(client, "/gang")}?id={job.id}"' in job._repr_html_()
    assert '"badge gang-failed">failed<' in html and "b" not in Parsed(html).tags
    for text in (
        "step=1999, loss=0.0005",
        "1 of 1 used",
        "The latest traceback, from rank 0",
        'raise ValueError("the second trouble")',
        "[rank 0] <b>last words</b>",
    ):
        assert text in words(html)

    (latest, second), (earlier, first) = rows(html, "Attempts")
    assert (latest, earlier) == ("failed", "retried")
    for attempt, text in zip(job.attempts, (first, second), strict=True):
        assert attempt.reason in text
        assert "workers " + ", ".join(status().workers[a] for a in attempt.workers) in text

    (points,) = re.findall('<polyline.*? points="(.*?)"', html)  # The step gets no curve.
    assert 10 < len(points.split()) <= 256 and html.count("resumed from a checkpoint") == 1
    assert leads_to(client, f"{job.id}.0") == url(client, f"/gang?id={job.id}&zone=60")

    report = json.loads(fetch(client, f"/gang.json?id={job.id}")[1])["job"]
    assert (report["state"], report["failed_rank"], report["reports"]) == ("failed", 0, 2000)
    assert [attempt["reason"] for attempt in report["attempts"]] == [a.reason for a in job.attempts]


def test_trouble_stands_out_in_the_list_and_the_timeline(client):
    submit_gang(lambda rank: None, size=1, name="good").result()
    submit_gang(lambda rank: 1 / 0, size=1, name="bad").exception()
    submit_gang(until_cancelled, size=1, name="hung", stall_timeout=0.1).exception()
    dropped = submit_gang(until_cancelled, size=1, name="dropped")
    until(lambda: dropped.state == "running")
    dropped.cancel()
    again = submit_gang(lambda r: until_cancelled(r) if r.attempt else 1 / 0, size=4, retries=1)
    until(lambda: len(again.attempts) == 2)

    html = page(client)
    past = rows(html, "Past jobs")
    assert [trouble for trouble, _ in past] == ["cancelled", "stalled", "failed", ""]
    assert "made no report" in past[1][1] and "division by zero" in past[2][1]
    ((trouble, text),) = rows(html, "Holders")
    assert trouble == "retried" and "attempt 0 has ended" in text and "division by zero" in text
    assert not rows(html, "Past gangs")
    fills = {name: fill for fill, name in re.findall(r'fill="(\S+)"><title>(\w+) \S+ held', html)}
    assert fills["bad"] == fills["hung"] and len({*fills.values()}) == 3
    assert "failed or stalled" in words(html)
    assert "Rank 0 is at:" in words(page(client, f"id={past[1][1].split()[0]}"))
    listed = json.loads(fetch(client, "/gang.json?limit=2")[1])["past_jobs"]
    assert [job["name"] for job in listed] == ["dropped", "hung"]


@pytest.mark.filterwarnings("ignore:This request waits for the gang")
def test_a_waiting_job_says_why_and_long_names_are_cut_inside_reasons(client):
    name = "ada's " + "sweep " * 500 + "seed-17"
    reserve(4, name=name).acquire()
    job = submit_gang(print, size=1)
    until(lambda: status().waiters)
    for html in (page(client), page(client, f"id={job.id}")):
        tooltip, reason = re.search('title="([^"]*)">([^<]*needs 1 of[^<]*)', html).groups()
        assert re.search(r"held by 'ada's sweep .{20,40} seed-17' for \d", unescape(reason))
        assert len(tooltip) > 900 and tooltip.endswith("seed-17")
    assert "is number 1 in the queue" in reason


def test_a_driver_holds_nothing_and_all_in_it_leads_to_it(client):
    def drive():
        with reserve(1, name="inner") as gang:
            gang.run(lambda rank: None)
            Event("go").wait()

    job = submit_driver(drive, name="boss")
    until(lambda: [span for span in timeline().spans if span.kind == "run" and span.end])
    until(lambda: len(status().holders) == 2)
    assert repr(status()).startswith("4 workers, 1 holder, 0 waiters, 1 driver\n")
    assert "boss" not in repr(timeline())
    assert 'dask_gang_workers{state="held"} 1.0' in fetch(client, "/metrics")[1]
    html = page(client)
    assert ["boss" in text for _, text in rows(html, "Holders") + rows(html, "Drivers")] == [0, 1]
    assert float(re.search(rf'<path data-key="{job.id}" d="\S+ \S+v(\S+)H', html)[1]) <= 3

    inside = [span.id for span in timeline().spans if span.job == job.id]
    assert len(inside) == 2
    for id in inside:
        assert f"?id={job.id}&" in leads_to(client, id)
    html = page(client, f"id={job.id}")
    assert len(rows(html, "Holders")) == len(rows(html, "Ended in it")) == 1
    links = re.findall('href="(gang.txt.*?)"', html)
    assert [fetch(client, f"/{link}")[0] for link in links] == [200, 200]
    Event("go").set()
    job.result()
    assert f"?id={job.id}&" in leads_to(client, inside[0])


def test_a_plain_gang_has_the_error_of_its_run_once(client):
    def fail(rank):
        if rank.index == 1:
            raise KeyError("no" + "where")
        until_cancelled(rank)

    with pytest.raises(KeyError), reserve(2) as gang:
        id = status().holders[0].id
        gang.run(fail)
    until(lambda: not status().holders)
    html = page(client, f"id={id}")
    assert words(html).count("nowhere") == 1 and len(rows(html, "Ended in it")) == 1
    assert "rank 1" in words(html) and "in fail" in words(html)


def test_a_search_that_the_time_filter_empties_says_so(client):
    submit_gang(lambda rank: None, size=1, name="fit-1").result()
    reserve(1, name="fit-2").acquire().release()
    assert "hides 2 older matches for “fit”" in page(client, "find=fit&last=0")
    assert "hides" not in page(client, "find=fit&last=1h")
    assert "No gang, lock or request has" in page(client, "find=other&last=0")


def test_a_table_stops_growing_and_the_json_does_not(client, monkeypatch):
    monkeypatch.setattr("dask_gang._views.page._MOST_ROWS", 2)
    monkeypatch.setattr("dask_gang._views.scheduler.turns._AT_ONCE", 2)
    ids = []
    for _ in range(5):
        (job := submit_gang(lambda rank: None, size=1)).result()
        ids.insert(0, job.id)
    assert "Show more" in page(client, "limit=1")
    html = page(client, "limit=5")
    assert "(3 not shown)" in html and "Show more" not in html
    assert [job["id"] for job in json.loads(fetch(client, "/gang.json")[1])["past_jobs"]] == ids


def test_the_next_scheduler_shows_the_jobs_of_its_folder(tmp_path):
    with dask.config.set({"gang.jobs.folder": str(tmp_path)}):
        with start_cluster(2) as cluster, Client(cluster):
            job = submit_gang(train, 20, size=2, retries=1, name="night", detach=True)
            job.exception()
            attempts = job.attempts
        with start_cluster(0) as cluster, Client(cluster) as client:
            status()
            ((trouble, text),) = rows(page(client, "find=NIGHT"), "Past jobs")
            assert trouble == "failed" and "the second trouble" in text
            html = page(client, f"id={job.id}")
            assert "<polyline" in html and "loss=0.05" in html and "last words" in html
            assert attempts[0].workers[0] in rows(html, "Attempts")[1][1]

            (tmp_path / "jobs" / job.id / "course").write_bytes(b"\x01")
            html = page(client, f"id={job.id}")
            assert "cannot be read" in html and "the second trouble" in html


def test_names_stay_text_and_secrets_stay_out(client, tmp_path):
    def leak(rank):
        rank.report({"<img>": 0.5, "text": "<img>", "nan": float("nan")}, checkpoint=1)
        print("<img>\x1b[31m")
        raise ValueError("<img>")

    secrets = {"env": {"TOKEN": "hunter2"}, "storage_options": {"password": "hunter2"}}
    options = {"name": NASTY[:-1], "isolation": "process", "path": tmp_path.as_uri(), **secrets}
    with reserve(4):
        job = submit_gang(leak, size=1, detach=True, **options)
        paths = [f"/gang{end}?id={id}" for end in ("", ".json") for id in ("", job.id)]
        texts = [fetch(client, path)[1] for path in paths]
    assert isinstance(job.exception(), ValueError)
    texts += [fetch(client, path)[1] for path in paths]
    assert "hunter2" not in repr([texts, client.get_events("gang")])
    for text in texts:
        assert "<img" not in text and "\x1b" not in text and text.count("<script") <= 1
    assert ESCAPED[:30] in words(texts[5]) and "[rank 0] <img>" in words(texts[5])
    assert json.loads(texts[7])["job"]["metrics"]["text"] == "<img>"
