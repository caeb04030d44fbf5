"""What a job prints is kept whole, whatever its owner is shown."""

import contextvars
import logging
import os
import re
import signal
import sys
import threading

import dask
import pytest
from cases import slow
from clusters import start_cluster, until
from distributed import Client, Event, get_worker

from dask_gang import submit_gang
from dask_gang._logs import book


def texts(job, mark="rank 0"):
    return re.findall(rf"^\d{{4}}-\S+Z \[{mark}\] (.*)$", job.logs(), re.M)


@pytest.mark.parametrize("isolation", ["thread", slow("process")])
def test_every_line_of_every_attempt_is_kept_and_a_bar_is_one_line(client, isolation):
    def chatter(rank):
        for number in range(20_000):
            print(rank.attempt, number)
        for percent in range(101):
            print(f"\r{percent}%", end="", file=sys.stderr, flush=True)
        if not rank.attempt:
            raise OSError("the cause")

    stdout = sys.stdout
    job = submit_gang(chatter, size=1, retries=1, isolation=isolation)
    job.result()
    lines = texts(job)
    numbered = [f"{attempt} {number}" for attempt in range(2) for number in range(20_000)]
    assert [line for line in lines if re.fullmatch(r"\d \d+", line)] == numbered
    assert [line for line in lines if line.endswith("%")] == ["100%", "100%"]
    assert "OSError: the cause" in lines and "Attempt 0 has ended" in texts(job, "dask-gang")[0]
    assert sys.stdout is stdout


def test_following_yields_lines_as_they_come_and_ends_with_the_job(client):
    def talk(rank):
        print("first <b>\x1b[31mred\x07")
        Event("go").wait()
        print("last")

    lines = submit_gang(talk, size=1, detach=True).logs(follow=True)
    assert next(lines).endswith("[rank 0] first <b>red\\x07")
    client.submit(print, "a task's line").result()
    Event("go").set()
    assert [line.partition("] ")[2] for line in lines] == ["last"]


def test_an_unfinished_bar_is_shown_and_outlasts_a_killed_process(client):
    def crash(rank):
        print("\r1/9\r2/9", end="", flush=True)
        Event("go").wait()
        os.kill(os.getpid(), signal.SIGKILL)

    job = submit_gang(crash, size=1, isolation="process", detach=True)
    until(lambda: texts(job) == ["2/9"])
    Event("go").set()
    assert job.exception().returncode == -signal.SIGKILL and texts(job) == ["2/9"]


def test_beyond_its_limit_the_beginning_and_the_end_are_kept():
    with (
        dask.config.set({"gang.jobs.max-log-size": "100 kB"}),
        start_cluster(1) as cluster,
        Client(cluster),
    ):
        job = submit_gang(lambda rank: [print(n) for n in range(30_000)] and None)
        job.result()
        lines, text = texts(job), job.logs()
    assert lines[:2] == ["0", "1"] and lines[-2:] == ["29998", "29999"]
    assert 70_000 < len(text) < 101_000 and text.count("were dropped here") == 1


def test_a_thread_logs_through_an_older_handler_even_if_the_workers_loop_wants_that_too(
    client, monkeypatch
):
    handler = logging.StreamHandler(sys.stderr)
    monkeypatch.setattr(logging.getLogger("older"), "handlers", [handler])

    def talk(rank):
        logger, is_blocked = logging.getLogger("older"), threading.Event()
        with logger.handlers[0].lock:
            # In the rank's context, the loop's line would be the job's too.
            contextvars.Context().run(
                get_worker().loop.add_callback, lambda: is_blocked.set() or logger.warning("loop")
            )
            is_blocked.wait()
            logger.warning("line\n" * 10_000 + "last")

    job = submit_gang(talk, size=1)
    job.result(60)
    assert texts(job) == ["line"] * 10_000 + ["last"] and handler.stream is sys.stderr


def test_the_log_of_a_job_that_keeps_printing_has_an_end(client, monkeypatch):
    def read_while_it_prints(folder, offset, most):
        book.append(folder, b"more\n", 10**6)
        return read(folder, offset, most)

    (job := submit_gang(print, size=1)).result()
    read = book.read
    monkeypatch.setattr(book, "read", read_while_it_prints)
    assert job.logs().count("more") == 1


def test_a_failure_before_any_attempt_is_in_the_log(client):
    job = submit_gang(print, client.submit(int, "x"), size=1, detach=True)
    assert str(job.exception()) in texts(job, "dask-gang")[0]
