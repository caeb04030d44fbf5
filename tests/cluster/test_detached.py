"""Jobs that outlive their client, and their handles on any other."""

import asyncio
import concurrent.futures
import errno
import gc
import os
import threading
import traceback
import types

import dask
import numpy as np
import pytest
from clusters import (
    add_worker,
    other_client,
    remove_worker,
    start_cluster,
    until,
    with_async_client,
)
from distributed import Client, Event
from leases import is_empty, where

from dask_gang import (
    CheckpointError,
    Folder,
    GangError,
    StalledError,
    gather,
    get_job,
    jobs,
    reserve,
    status,
    submit_gang,
)
from dask_gang._channel.bootstrap import PLUGIN_NAME
from dask_gang._jobs.clerk import ClerkService
from dask_gang._jobs.disk import Disk
from dask_gang._jobs.scheduler import JobService


@pytest.fixture
def stranger(client):
    with Client(client.scheduler.address, set_as_default=False) as stranger:
        yield stranger


def service(client):
    return client.cluster.scheduler.plugins[PLUGIN_NAME].service(JobService)


def count(rank, steps, fails_at=None):
    for step in range(rank.checkpoint or 0, steps):
        if step == fails_at and not rank.attempt:
            rank.report({"step": "replayed"})
            raise OSError("once")
        rank.report({"step": step, "loss": abs(step - 1)}, checkpoint=step + 1)
        rank.barrier()
    return rank.attempt


def held(rank):
    Event("go").wait()


def test_it_outlives_a_killed_client_with_its_large_arguments_and_futures(client):
    source = """
        import numpy, dask_gang
        def add(rank, array, number):
            return array + number + rank.index
        job = dask_gang.submit_gang(
            add, numpy.arange(3_000_000), client.submit(abs, -5), size=2, detach=True, name="sum"
        )
        print(job.id)
        input()
    """
    with reserve(4), other_client(client, source) as process:
        id = process.stdout.readline().strip()
        process.kill()
        until(lambda: len(service(client).hub.clients) == 1)
        assert [(one.id, one.state) for one in jobs()] == [(id, "waiting")]
    job = get_job("sum")
    assert [int((one - np.arange(3_000_000)).max()) for one in job.result()] == [5, 6]
    assert (job.id, job.state, job.detached) == (id, "done", True) and get_job(id) is job
    until(lambda: not client.cluster.scheduler.tasks and is_empty())


@pytest.mark.parametrize("has_path", [False, True])
def test_it_resumes_and_any_client_has_its_reports_and_checkpoints(
    client, stranger, tmp_path, has_path
):
    path = tmp_path / "run" if has_path else None
    job = submit_gang(count, 4, 2, size=2, retries=1, detach=True, metric="loss", path=path)
    assert job.result() == [1, 1]
    for handle in (job, get_job(job.id, client=stranger)):
        assert [report["step"] for report in handle.reports] == [0, 1, 2, 3]
        assert (handle.checkpoint, handle.best_checkpoint, handle.checkpoints) == (4, 2, [4, 4])
        first, second = handle.attempts
        assert "OSError: once" in first.reason and second.reason is None and second.end


def test_a_path_is_continued_by_the_same_run_only_and_by_one_at_a_time(client, tmp_path):
    submit_gang(count, 2, size=1, path=tmp_path).result()
    with pytest.raises(CheckpointError, match="different run"):
        submit_gang(count, 3, size=1, path=tmp_path, detach=True)
    with reserve(4):
        job = submit_gang(count, 3, size=1, path=tmp_path, detach=True, resume=True)
        with pytest.raises(CheckpointError, match=job.id):
            submit_gang(count, 2, size=1, path=tmp_path, detach=True)
        with pytest.raises(CheckpointError, match=job.id):
            submit_gang(count, 2, size=1, path=tmp_path).result()
    job.result()
    assert [report["step"] for report in job.reports] == [0, 1, 2]
    assert len(jobs()) == 2


def test_a_job_does_not_end_while_its_folder_is_still_being_claimed(client, tmp_path, monkeypatch):
    claim, begun, go = ClerkService._progress, threading.Event(), threading.Event()
    monkeypatch.setattr(
        ClerkService, "_progress", lambda *args: begun.set() or (go.wait(60) and claim(*args))
    )
    job = submit_gang(count, 1, size=1, path=tmp_path, detach=True)
    assert begun.wait(60)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        cancelling = pool.submit(job.cancel)
        assert concurrent.futures.wait([cancelling], 0.3).not_done
        go.set()
        assert cancelling.result() and os.listdir(tmp_path / "commits")


def test_workers_that_see_another_folder_fail_it_at_its_start(client, tmp_path):
    with reserve(4):
        job = submit_gang(count, 1, size=2, retries=5, path=tmp_path, detach=True)
        (tmp_path / "id").write_text("another")
    with pytest.raises(CheckpointError, match=r"not see .*folder"):
        job.result()
    assert not job.attempts


def test_large_shards_and_folders_go_to_the_schedulers_disk(client, tmp_path):
    def train(rank):
        if rank.attempt:
            shard = rank.checkpoint
            (own := tmp_path / str(rank.index)).mkdir()
            (own / f"{rank.index}.txt").write_text("part")
            rank.report({}, checkpoint=Folder(own))
            return len(shard), int(shard[0])
        rank.report({}, checkpoint=np.full(400_000, rank.index))
        rank.barrier()
        raise OSError

    job = submit_gang(train, size=2, retries=1, detach=True)
    assert job.result() == [(400_000, 0), (400_000, 1)]
    assert sorted(os.listdir(job.checkpoint)) == ["0.txt", "1.txt"]


@pytest.mark.slow
def test_reports_need_no_module_on_the_worker_that_commits_them(client, tmp_path, monkeypatch):
    (code := tmp_path / "code").mkdir()
    (code / "only_here.py").write_text("class Note:\n    text = 'whole'\n")

    def train(rank):
        import only_here

        if not rank.checkpoint:
            rank.report({"loss": 1, "note": only_here.Note()}, checkpoint="best")
            raise OSError
        rank.report({"loss": 2}, checkpoint="last")

    options = {"size": 1, "metric": "loss", "path": tmp_path / "run", "working_dir": code}
    job = submit_gang(train, retries=1, detach=True, **options)
    job.result()
    assert job.best_checkpoint == "best"
    with pytest.raises(GangError, match=r"cannot be unpickled.*only_here"):
        _ = job.reports
    monkeypatch.syspath_prepend(code)
    assert job.reports[0]["note"].text == "whole"
    with reserve(4):
        again = submit_gang(train, **options)
        assert again.reports[0]["note"].text == "whole" and again.cancel()


def test_the_error_comes_with_its_class_and_traceback(client, stranger):
    def divide_on_one(rank):
        return 1 / (rank.index - 1)

    id = submit_gang(divide_on_one, size=2, detach=True).id
    error = get_job(id, client=stranger).exception()
    assert isinstance(error, ZeroDivisionError) and "rank 1" in error.__notes__[0]
    assert "divide_on_one" in "".join(traceback.format_tb(error.__traceback__))
    assert "in divide_on_one" in get_job(id).logs()
    stalled = submit_gang(held, size=1, stall_timeout=0.2, detach=True).exception()
    Event("go").set()
    assert isinstance(stalled, StalledError) and stalled.ranks == [0]


def test_a_result_that_cannot_be_unpickled_is_named_and_the_job_stays_done(client):
    class Breaks:
        def __reduce__(self):
            return int, ("no number",)

    job = submit_gang(lambda rank: Breaks(), size=1, detach=True)
    with pytest.raises(GangError, match=r"cannot be unpickled here.*no number"):
        job.result()
    assert job.state == "done"


def test_any_client_cancels_any_job_once(client, stranger):
    detached, attached = (submit_gang(held, size=1, detach=flag) for flag in (True, False))
    until(lambda: detached.state == attached.state == "running")
    assert all(one.cancel() and one.state == "cancelled" for one in jobs(client=stranger))
    Event("go").set()
    assert not concurrent.futures.wait([detached, attached], 60).not_done
    assert detached.cancelled() and attached.cancelled()
    assert "cancelled by" in detached.attempts[0].reason
    done = submit_gang(where, size=1, detach=True)
    assert done.result() and not done.cancel() and done.state == "done"


def test_only_its_own_client_has_the_result_of_an_attached_job(client, stranger):
    (job := submit_gang(where, size=1, name="own")).result()
    assert get_job("own") is job
    seen = get_job("own", client=stranger)
    assert (seen.state, seen.attempts) == ("done", job.attempts)
    with pytest.raises(GangError, match="not detached"):
        seen.result()
    with pytest.raises(ValueError, match=r"no job.*'other'"):
        get_job("other")


def test_it_is_in_no_gang_and_survives_a_lost_first_member(client):
    add_worker(client, "doomed")

    def train(rank):
        rank.report({}, checkpoint=rank.checkpoint or where())
        rank.attempt or Event("go").wait()

    with reserve(workers=[0, 1, 2, 3]):
        job = submit_gang(train, size=1, retries=1, detach=True)
        doomed = until(lambda: job.checkpoint)
        remove_worker(client, "doomed")
        until(lambda: job.state == "waiting")
    Event("go").set()
    job.result()
    assert job.checkpoint == doomed and doomed in job.attempts[0].reason


def test_a_dropped_handle_still_calls_back_and_a_closed_client_says_how_to_go_on(client):
    results, seen = concurrent.futures.Future(), []
    with reserve(4):
        job = submit_gang(count, 2, size=1, detach=True, on_report=seen.append)
        job.add_done_callback(lambda job: results.set_result(job.result()))
        del job
        gc.collect()
        with Client(client.scheduler.address, set_as_default=False) as brief:
            left = submit_gang(where, size=1, detach=True, client=brief)
    assert results.result(60) == [0] and [one["step"] for one in seen] == [0, 1]
    with pytest.raises(GangError, match=rf"get_job\('{left.id}'\)"):
        left.result()
    assert get_job(left.id).result()


def test_a_done_callback_sees_all_reports(client):
    seen = concurrent.futures.Future()
    with reserve(4):
        job = submit_gang(count, 2, size=1, detach=True)
        job.add_done_callback(lambda job: seen.set_result(job.reports))
    assert [report["step"] for report in seen.result(60)] == [0, 1]


def test_a_full_disk_is_named_and_leaves_nothing(client, monkeypatch):
    def full(self, path, *args):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with reserve(4):
        queued = submit_gang(held, size=1, detach=True)
    until(lambda: queued.state == "running")
    monkeypatch.setattr(Disk, "write", full)
    with pytest.raises(GangError, match=r"jobs folder.*No space left"):
        submit_gang(where, np.ones(10**6), client.submit(abs, 1), size=1, detach=True)
    Event("go").set()
    with pytest.raises(GangError, match=r"results .*No space left"):
        queued.result()
    assert [job.state for job in jobs()] == ["failed"]
    gc.collect()
    until(lambda: not client.cluster.scheduler.tasks)


def test_a_job_whose_last_reports_were_lost_is_not_done(client, monkeypatch):
    def full(path, flags):
        until(lambda: not service(client).jobs)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("dask_gang._jobs.keeper.private", full)
    with pytest.raises(GangError, match=r"reports .*No space left"):
        submit_gang(lambda rank: rank.report({"loss": 1}), size=1, detach=True).result()


def test_finding_a_job_fetches_neither_its_reports_nor_its_result(client, stranger):
    submit_gang(count, 2, size=1, detach=True, name="large").result()
    (job,) = jobs(client=stranger)
    assert get_job("large", client=stranger) is job
    assert job._fetched is None and not job._progress.reports
    assert job.result() == [0] and len(job.reports) == 2


def test_waiting_for_the_first_exception_asks_nothing_of_the_clients_loop(client, stranger):
    submit_gang(lambda rank: 1 / 0, size=1, detach=True).exception()
    (failed,), released = jobs(client=stranger), concurrent.futures.Future()
    # The loop is held like this by any other of the jobs that ends during that call.
    stranger.loop.add_callback(released.result, 20)
    assert concurrent.futures.wait([failed], return_when="FIRST_EXCEPTION").done
    assert failed._fetched is None
    released.set_result(None)
    assert isinstance(failed.exception(), ZeroDivisionError)


def test_a_refused_submission_that_nobody_awaits_is_logged(tmp_path, logged_errors):
    @with_async_client(1)
    async def submit_twice(client):
        for _ in range(2):
            submit_gang(where, size=2, path=tmp_path, detach=True)

    submit_twice()
    assert "was not submitted: another run" in logged_errors.pop()


def test_ended_jobs_are_forgotten_with_their_files(tmp_path):
    with (
        dask.config.set({"gang.jobs": {"folder": tmp_path, "retention": "500 ms"}}),
        start_cluster(1) as cluster,
        Client(cluster),
    ):
        for detach in (True, False):
            submit_gang(print, detach=detach).result()
        until(lambda: not jobs() and not os.listdir(tmp_path / "jobs"))


def test_secrets_are_in_no_status_record_or_event(client, tmp_path):
    options = {"env": {"TOKEN": "s3cr3t"}, "isolation": "process", "size": 1}
    with reserve(4):
        path = f"file://{tmp_path}"
        job = submit_gang(where, detach=True, path=path, storage_options={"k": "s3cr3t"}, **options)
        shown = [status(), client.get_events(), service(client).dossiers[job.id].record]
        assert job.cancel()
    assert "s3cr3t" not in repr([vars(shown[0]), *shown[1:]])


@with_async_client(2)
async def test_an_asynchronous_client(client):
    async with Client(client.scheduler.address, asynchronous=True, set_as_default=False) as brief:
        id = submit_gang(count, 3, size=2, detach=True, client=brief).id  # Closing waits for it.
    job = await get_job(id)
    assert await job == [0, 0] and len(job.reports) == 3 and await job.checkpoint == 3
    waiting = submit_gang(lambda rank: print("hi") or Event("never").wait(), size=3, detach=True)
    await waiting.submitted()
    with pytest.raises(asyncio.TimeoutError):
        await asyncio.wait_for(waiting, 0.01)
    assert [one.state for one in await jobs()] == ["done", "waiting"]
    assert waiting.cancel() and [line async for line in waiting.logs(follow=True)] == []
    assert await waiting.logs() == ""


@with_async_client(1)
async def test_gather_fetches_the_outcomes_of_listed_jobs(client):
    for divisor in (1, 0):
        job = submit_gang(lambda rank, n: 1 / n, divisor, detach=True)
        await gather(job, return_exceptions=True)
    async with Client(client.scheduler.address, asynchronous=True, set_as_default=False) as other:
        result, error = await gather(await jobs(client=other), return_exceptions=True)
    assert result == [1] and isinstance(error, ZeroDivisionError)


def test_from_inside_a_task(client):
    def submit():
        return submit_gang(where, size=1, detach=True).id

    assert get_job(client.submit(submit).result()).result()


def test_bad_arguments_change_nothing(client):
    for arguments, error in [
        ({"detach": "no"}, TypeError),
        ({"cwd": "."}, TypeError),
        ({"working_dir": "/no/such/folder"}, ValueError),
        ({"working_dir": types}, TypeError),
    ]:
        with pytest.raises(error):
            submit_gang(where, **arguments)
    assert jobs() == []
