"""Reports and checkpoints, on one shared cluster."""

import asyncio
import errno
import os
import threading

import numpy as np
import pytest
from cases import slow
from clusters import module_client, until, with_async_client
from distributed import Client, Event, Queue
from pages import fetch

from dask_gang import CheckpointError, GangError, reserve, status, submit_gang

client = module_client(3)


def count_up(rank, steps, fail_at=None, giver=0):
    """Checkpoints after every third step, and fails once before ``fail_at``."""
    for step in range(rank.checkpoint or 0, steps):
        rank.barrier()
        if step == fail_at and rank.attempt == 0:
            raise FloatingPointError("diverged")
        due = rank.index == giver and step % 3 == 2
        rank.report({"step": step, "attempt": rank.attempt}, checkpoint=step + 1 if due else None)
    return rank.attempt


def steps(future):
    return [(report["step"], report["attempt"]) for report in future.reports]


def test_reports_arrive_while_the_run_goes_on(client):
    def work(rank):
        rank.report({"loss": np.float32(0.5) + rank.index, "<b>": "\x1b[2J", "grid": np.eye(2)})
        Event("seen").wait()

    seen = []
    future = submit_gang(work, size=2, name="fit", on_report=seen.append)
    until(lambda: seen)
    assert future.reports[0]["loss"] == seen[0]["loss"] == 0.5
    assert type(seen[0]["loss"]) is float
    (run,) = (now := status()).runs
    assert run.metrics == {"loss": 0.5, "<b>": r"\x1b[2J", "grid": "<ndarray>"}
    assert (run.name, run.reports, run.checkpoint_age) == ("fit", 1, None)
    assert 0 <= run.age < 60
    for text in (repr(now), future._view().text()):
        assert "0.5" in text
        assert "\x1b" not in text
    for html in (now._repr_html_(), future._repr_html_(), fetch(client, "/gang")[1]):
        assert "&lt;b&gt;" in html
    assert "<polyline" in future._repr_html_()
    Event("seen").set()
    future.result()
    assert (len(future.reports), len(seen), future.checkpoint) == (1, 1, None)
    assert status().runs == []


@pytest.mark.parametrize("giver", [0, 1])
def test_replayed_reports_replace_the_earlier_ones(client, giver):
    future = submit_gang(count_up, 10, 5, giver, size=2, retries=1)
    assert future.result() == [1, 1]
    assert steps(future) == [(step, int(step >= 3)) for step in range(10)]
    assert future.checkpoint == 9


def test_a_failed_run_keeps_what_it_has_reported(client):
    future = submit_gang(count_up, 10, 5, size=1)
    assert isinstance(future.exception(), FloatingPointError)
    assert (steps(future), future.checkpoint) == ([(step, 0) for step in range(5)], 3)
    assert "failed with FloatingPointError" in future._view().text()


@pytest.mark.parametrize("direct", [True, False])
@pytest.mark.parametrize("isolation", ["thread", slow("process")])
def test_a_checkpoint_is_a_snapshot(client, tmp_path, direct, isolation):
    def work(rank):
        if rank.attempt:
            return rank.checkpoint["weights"].sum()
        state = {"weights": np.ones(2**20), "list": [1]}
        if rank.index == 0:
            assert rank.checkpoint is None
            rank.report({}, checkpoint=state)
            state["weights"][:], state["list"][0] = 0, 2
            assert rank.checkpoint["list"] == [1]
            raise KeyError

    address = client.scheduler.address
    with Client(address, direct_to_workers=direct, set_as_default=False) as owner:
        options = {"isolation": isolation, "path": tmp_path, "client": owner}
        future = submit_gang(work, size=2, retries=1, **options)
        assert future.result() == [2**20] * 2
    future.checkpoint["list"].clear()
    assert future.checkpoint["list"] == [1]


def test_every_rank_starts_from_the_same_checkpoint(client):
    def work(rank):
        if rank.index == 0:
            rank.report({}, checkpoint=rank.attempt + 1)
        rank.barrier()
        assert rank.attempt
        return rank.checkpoint

    assert submit_gang(work, size=2, retries=1).result() == [2, 1]


def test_a_blocked_or_failing_callback_holds_nothing_up(client, logged_errors):
    release, seen = threading.Event(), []

    def on_report(report):
        assert release.wait(60)
        seen.append(report["n"])
        raise KeyError("in the callback")

    def work(rank):
        for n in range(3000):  # This is more than fits in the window of a rank.
            rank.report({"n": n, "text": "x" * 1000})
        rank.report({"n": 3000}, checkpoint="end")
        Event("reported").set()

    future = submit_gang(work, size=1, on_report=on_report)
    assert Event("reported").wait(60)
    release.set()
    future.result()
    until(lambda: seen == list(range(3001)))
    assert len(logged_errors) == 1
    logged_errors.clear()


def test_a_late_report_from_an_earlier_attempt_is_refused(client):
    def late(rank):
        Event("second attempt").wait()
        for checkpoint in (None, "stale"):
            with pytest.raises(GangError) as refusal:
                rank.report({"stale": True}, checkpoint=checkpoint)
        Queue("refusals").put(str(refusal.value))

    def work(rank):
        if rank.attempt == 0:
            threading.Thread(target=late, args=[rank]).start()
            raise KeyError
        rank.report({"stale": False}, checkpoint="fresh")
        Event("second attempt").set()
        return Queue("refusals").get(timeout=60)

    future = submit_gang(work, size=1, retries=1)
    assert "failed with KeyError" in future.result()[0]
    assert (future.reports, future.checkpoint) == ([{"stale": False}], "fresh")


def test_each_run_of_a_gang_starts_afresh(client):
    seen = []
    with reserve(2, on_report=seen.append) as gang:
        for _ in range(2):
            gang.run(count_up, 4)
            assert (len(gang.reports), gang.checkpoint) == (4, 3)
    assert [report["step"] for report in seen] == [0, 1, 2, 3] * 2


def test_bad_reports_raise_in_the_rank_and_change_nothing(client):
    def work(rank):
        rank.report({"n": 1}, checkpoint="good")
        with pytest.raises(TypeError, match=r"metrics .*dict"):
            rank.report(0.5)
        with pytest.raises(TypeError, match=r"metrics .*pickled"):
            rank.report({"lock": threading.Lock()})
        with pytest.raises(TypeError, match=r"checkpoint .*pickled"):
            rank.report({"n": 2}, checkpoint=threading.Lock())

    future = submit_gang(work, size=1)
    future.result()
    assert (future.reports, future.checkpoint) == ([{"n": 1}], "good")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"on_report": 1}, "on_report must be callable"),
        ({"path": 1}, "path must be"),
        ({"path": "nostore://bucket/run"}, "nostore"),
        ({"keep": 2}, "needs a metric"),
        ({"metric": "loss", "mode": "best"}, "mode must be"),
        ({"path": None, "resume": True}, "needs the path"),
        ({"progress": "yes"}, "progress must be"),
        ({"stall_timeout": 0}, "stall_timeout .*above zero"),
        ({"stall_timeout": "soon"}, "stall_timeout must be"),
        ({"min_size": 0}, "min_size .*at least 1"),
        ({"min_size": 3, "size": 2}, "min_size .*3.* size .*2"),
        ({"min_size": 2, "workers": ["a"]}, "min_size .*2.* workers .*1"),
    ],
)
def test_bad_options_raise_in_the_caller(client, tmp_path, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        submit_gang(count_up, 1, **{"path": tmp_path / "run", **options})
    assert not list(tmp_path.iterdir())


def test_a_later_run_resumes_from_the_path(client, tmp_path):
    assert submit_gang(count_up, 10, 8, size=2, path=tmp_path).exception()
    future = submit_gang(count_up, 10, size=3, path=str(tmp_path), resume=True)
    assert future.checkpoint in (6, 9)
    future.result()
    assert [step for step, _ in steps(future)] == list(range(10))
    assert len(list((tmp_path / "checkpoints").iterdir())) == 1


def test_two_runs_cannot_use_one_path(client, tmp_path):
    first = submit_gang(lambda rank: Event("path").wait(), size=1, path=tmp_path)
    with pytest.raises(CheckpointError, match="another run is using"):
        submit_gang(count_up, 3, size=1, path=tmp_path / "." / "x" / "..")
    first.cancel()
    submit_gang(count_up, 3, size=1, path=tmp_path).result()
    Event("path").set()


def test_a_full_disk_keeps_the_previous_checkpoint(client, tmp_path, monkeypatch):
    def work(rank):
        rank.report({"n": 0}, checkpoint="first")
        Event("disk is full").wait()
        rank.report({"n": 1}, checkpoint="second")

    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    future = submit_gang(work, size=1, path=tmp_path)
    until(lambda: future.checkpoint)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        Event("disk is full").set()
        with pytest.raises(CheckpointError, match=r"No space left.*previous one is kept") as caught:
            future.result()
    assert (caught.value.errno, future.checkpoint) == (errno.ENOSPC, "first")
    later = submit_gang(lambda rank: rank.checkpoint, size=1, path=tmp_path, resume=True)
    assert later.result() == ["first"]


def test_progress_is_drawn_only_on_request(client, capsys):
    submit_gang(count_up, 4, size=1).result()
    assert capsys.readouterr().err == ""
    submit_gang(count_up, 4, size=1, name="fit", progress=True).result()
    assert "Gang 'fit' has finished, 4 reports, checkpoint at report 3" in capsys.readouterr().err


def test_from_inside_a_task(client):
    def parent():
        future = submit_gang(count_up, 7, 4, size=2, retries=1)
        return future.result(), len(future.reports), future.checkpoint

    assert client.submit(parent).result() == ([1, 1], 7, 6)


@with_async_client(2)
async def test_asynchronous_client_and_callback(client):
    seen = asyncio.Queue()

    async def work(rank):
        rank.report({"n": rank.index}, checkpoint="state")

    future = submit_gang(work, on_report=seen.put)
    await future
    assert (seen.get_nowait(), future.checkpoint) == ({"n": 0}, "state")
