"""Detached jobs outlive a scheduler that has ``gang.jobs.folder``."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import dask
import numpy as np
import pytest
from click.testing import CliRunner
from clusters import TESTS, start_cluster, until
from distributed import Client, Worker
from leases import where

from dask_gang import GangError, get_job, jobs, reserve, submit_gang
from dask_gang._cli import gang
from dask_gang._jobs.disk import Disk


def train(rank, array, gate):
    for step in range(rank.checkpoint or 0, 4):
        print("step", step)
        rank.report({"step": step}, checkpoint=step + 1)
        while step == 1 and not os.path.exists(gate) and not rank.cancelled:
            time.sleep(0.01)
    return int(array.sum())


@contextmanager
def scheduler_process(folder, file, port=0):
    command = [
        sys.executable,
        "-m",
        "dask",
        "scheduler",
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    command += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0", "--scheduler-file", file]
    env = {**os.environ, "PYTHONPATH": str(TESTS.parent), "DASK_GANG__JOBS__FOLDER": str(folder)}
    file.unlink(missing_ok=True)
    with subprocess.Popen([*command, "--preload", "dask_gang"], env=env) as process:
        try:
            until(lambda: file.exists() and file.read_text().endswith("}"))
            yield json.loads(file.read_text())["address"]
        finally:
            process.kill()


def start_worker(client, stack):
    async def start():
        options = {"nthreads": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
        return await Worker(client.scheduler.address, memory_limit=0, **options)

    stack.callback(client.sync, client.sync(start).close)


@contextmanager
def cluster_on(folder, workers=1, **options):
    with (
        dask.config.set({"gang.jobs.folder": folder}),
        start_cluster(workers, **options) as cluster,
        Client(cluster) as client,
    ):
        yield client


def test_after_kill_9_they_go_on_in_their_order_and_keep_all_that_they_had(tmp_path):
    folder, file, gate = tmp_path / "jobs", tmp_path / "scheduler.json", tmp_path / "gate"
    with ExitStack() as stack:
        with scheduler_process(folder, file) as address:
            client = stack.enter_context(Client(address))
            start_worker(client, stack)
            done = submit_gang(lambda rank: np.ones(10**6), detach=True, name="done")
            done.result()
            seen = []
            running = submit_gang(train, np.ones(10**6), gate, detach=True, on_report=seen.append)
            until(lambda: running.checkpoint == len(seen) == 2 and "step 1" in running.logs())
            queued = [submit_gang(where, detach=True) for _ in range(3)]
            orphan = submit_gang(where, client.scatter(1), detach=True)
            (cancelled := submit_gang(where, detach=True)).cancel()
            submit_gang(where, name="attached").submitted()
        until(lambda: client.status != "running")
        gate.touch()
        with scheduler_process(folder, file, address.rpartition(":")[2]):
            with Client(address, set_as_default=False) as fresh:
                expected = [done, running, *queued, orphan, cancelled]
                assert [job.id for job in jobs(client=fresh)] == [job.id for job in expected]
                assert get_job("done", client=fresh).result()[0].sum() == 10**6
            until(lambda: client.status == "running")
            assert len(running.reports) == 2
            start_worker(client, stack)
            assert running.result() == [10**6] and all(job.result() for job in queued)
            assert [report["step"] for report in running.reports] == [0, 1, 2, 3]
            assert seen == running.reports
            assert [running.logs().count(f"step {n}") for n in range(4)] == [1] * 4
            assert "scheduler was restarted" in running.attempts[0].reason
            starts = [job.attempts[-1].start for job in (running, *queued)]
            assert starts == sorted(starts)
            with pytest.raises(GangError, match=r"futures.*restarted"):
                orphan.result()
            stack.close()
    assert all(not path.stat().st_mode & 0o077 for path in [folder, *folder.rglob("*")])


@pytest.mark.slow
def test_they_go_on_after_client_restart_at_no_cost(tmp_path):
    with cluster_on(None, processes=True) as client:
        job = submit_gang(train, np.ones(3), tmp_path / "gate", detach=True)
        until(lambda: job.checkpoint == 2)
        client.restart()
        (tmp_path / "gate").touch()
        assert job.result() == [3] and len(job.reports) == 4 and len(job.attempts) == 2


def test_two_schedulers_cannot_use_one_folder(tmp_path):
    with cluster_on(tmp_path):
        with reserve(1):
            id = submit_gang(where, size=2, detach=True).id
        with cluster_on(tmp_path), pytest.raises(GangError, match="another scheduler"):
            jobs()
    with cluster_on(tmp_path, workers=2):
        assert len(get_job(id).result()) == 2


def test_an_end_that_the_full_database_did_not_take_still_counts(
    tmp_path, monkeypatch, logged_errors
):
    def full(self, statement, *values):
        return (
            sql(self, "no room") if statement.startswith("UPD") else sql(self, statement, *values)
        )

    sql = Disk.sql
    with cluster_on(tmp_path), monkeypatch.context() as patch:
        patch.setattr(Disk, "sql", full)
        (result,) = submit_gang(where, detach=True, name="done").result()
        assert submit_gang(where, size=2, detach=True).cancel()
    with cluster_on(tmp_path, workers=2):
        assert [job.state for job in jobs()] == ["done", "cancelled"]
        assert get_job("done").result() == [result]
    assert all("cannot be recorded" in logged_errors.pop() for _ in range(2))


def test_a_folder_with_files_of_the_user_where_ours_go_is_refused(tmp_path):
    (tmp_path / "code").mkdir()
    with pytest.raises(GangError, match="has a folder 'code'"):
        Disk(str(tmp_path))


def test_the_sample_of_version_1_opens_and_a_newer_one_is_refused(tmp_path):
    folder = Path(shutil.copytree(TESTS / "samples/jobs-v1", tmp_path / "jobs"))
    with cluster_on(folder, workers=2):
        done = get_job("done")
        assert (done.result(), done.checkpoint, done.reports) == ([5], "state", [{"loss": 0.5}])
        assert "[rank 0] hello" in done.logs()
        assert get_job("failed").exception().returncode == 1
        waiting = get_job("waiting")
        assert waiting.result() == [None, None] and waiting.logs().count("from the sample") == 2
    with closing(sqlite3.connect(folder / "jobs.sqlite")) as database:
        database.execute("PRAGMA user_version = 2")
    with cluster_on(folder), pytest.raises(GangError, match=r"version 2.*upgrade"):
        jobs()


@pytest.mark.slow
def test_the_commands(client, tmp_path, monkeypatch):
    for module in ("launching", "job_commands"):  # Or Dask would stay silent in later tests.
        monkeypatch.setattr(f"dask_gang._cli.{module}.silence_dask", lambda: None)

    def run(name, *words):
        return CliRunner().invoke(gang, [name, client.scheduler.address, *map(str, words)])

    (tmp_path / "train.py").write_text(
        "import os, sys\nprint('attempt', os.environ['TORCHELASTIC_RESTART_COUNT'])\nsys.exit(9)"
    )
    flags = "--size", 1, "--retries", 1, "--name", "<b>\x1b", "--working-dir", tmp_path
    id = run("run", *flags, "--detach", "--", "python", "train.py").output.strip()
    assert "attempt 1" in run("logs", id, "--follow").output
    assert (run("wait", id).exit_code, run("cancel", id).exit_code) == (9, 1)
    driver = run("run", "--driver", "--name", "nap", "--", "sleep", 1000).output.strip()
    assert (run("cancel", "nap").exit_code, run("wait", driver).exit_code) == (0, 130)
    listed = [(job["id"], job["state"]) for job in json.loads(run("jobs", "--json").output)]
    assert listed == [(id, "failed"), (driver, "cancelled")]
    assert "<b>\\x1b" in (table := run("jobs").output) and "exited with code 9" in table
    assert (unknown := run("logs", "x")).exit_code == 1 and "dask gang jobs" in unknown.output
    assert "--size" in run("run", "--driver", "--size", 2, "--", "true").output
