"""A resumed job gives what an undisturbed one would, from memory, a path or a URL."""

import os
import signal
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
from cases import slow
from clusters import addresses, module_client, until
from distributed import Event, wait

from dask_gang import CheckpointError, Folder, StalledError, reserve, status, submit_gang
from dask_gang._storage.store import CheckpointStore
from dask_gang.trials import TrialRunner

client = module_client(3)


@pytest.fixture(params=["memory", "path", "url"])
def path(request, tmp_path):
    return {"memory": None, "path": tmp_path, "url": f"file://{tmp_path}"}[request.param]


def count_shard(rank, length, wait=True):
    step, shard = rank.checkpoint or (0, np.full(length, 100 * rank.index))
    while step < 6:
        rank.barrier()
        assert (step, rank.attempt) != (3, 0)
        step += 1
        shard += 1
        rank.report({"step": step}, checkpoint=(step, shard), wait=wait)
    return int(shard[-1])


@pytest.mark.parametrize(("length", "waits"), [(1, True), (2**17, True), (2**17, False)])
def test_each_rank_gets_its_own_state_back(client, path, length, waits):
    job = submit_gang(count_shard, length, waits, size=3, retries=1, path=path)
    assert job.result() == [6, 106, 206]
    assert [report["step"] for report in job.reports] == [1, 2, 3, 4, 5, 6]
    assert [int(shard[0]) for _, shard in job.checkpoints] == [6, 106, 206]
    assert job.checkpoint[1][0] == 6


@pytest.mark.slow
def test_ranks_in_processes_write_to_a_url(client, tmp_path):
    options = {"isolation": "process", "path": f"file://{tmp_path}"}
    assert submit_gang(count_shard, 1, size=2, retries=1, **options).result() == [6, 106]
    assert len(list(tmp_path.glob("checkpoints/*"))) == 2


@pytest.mark.parametrize("step", [slow(0), 1])
def test_a_step_that_only_one_rank_has_stored_is_not_resumed_from(client, path, step):
    given = Event()

    def work(rank):
        if rank.attempt:
            return rank.checkpoint
        for n in range(step):
            rank.report({}, checkpoint=(n, rank.index))
        if rank.index == 0:
            rank.report({}, checkpoint=(step, 0))
            given.set()
        else:
            given.wait()
            raise KeyError

    job = submit_gang(work, size=2, retries=1, path=path)
    assert job.result() == ([(0, 0), (0, 1)] if step else [None, None])


def test_ranks_that_never_report_resume_from_the_one_that_does(client):
    def work(rank):
        if rank.attempt:
            return rank.checkpoint
        while rank.index and not rank.cancelled:
            time.sleep(0.01)
        for step in range(3):
            rank.report({}, checkpoint=step)
        raise KeyError

    assert submit_gang(work, size=2, retries=1).result() == [2, 2]


def test_another_size_has_to_reshard_unless_all_gave_the_same(client, tmp_path):
    def work(rank, read):
        if not rank.checkpoints:
            return rank.report({}, checkpoint="same" if read == "same" else [rank.index])
        return rank.checkpoints if read == "all" else rank.checkpoint

    def run(read, size, path):
        return submit_gang(work, read, size=size, path=tmp_path / path, resume=True).result()

    run("own", 3, "a"), run("same", 3, "b")
    with pytest.raises(CheckpointError, match=r"3 ranks .* has 2.*rank\.checkpoints"):
        run("own", 2, "a")
    assert run("all", 2, "a") == [[[0], [1], [2]]] * 2
    assert run("own", 2, "b") == ["same"] * 2


def listing(folder):
    return {str(f.relative_to(folder)): f.stat().st_size for f in Path(folder).rglob("*.bin")}


@pytest.mark.parametrize("waits", [True, False])
def test_the_folders_of_all_ranks_make_one(client, path, waits):
    def work(rank):
        if rank.attempt:
            return listing(rank.checkpoint), os.fspath(rank.checkpoint)
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "shards").mkdir()
            Path(folder, f"shards/{rank.index}.bin").write_bytes(bytes(rank.index * (2**24 + 1)))
            Path(folder, "config.bin").write_text("same")
            rank.report({}, checkpoint=Folder(folder), wait=waits)
        rank.checkpoint, rank.barrier()
        raise KeyError

    job = submit_gang(work, size=2, retries=1, path=path)
    expected = {"config.bin": 4, "shards/0.bin": 0, "shards/1.bin": 2**24 + 1}
    for found, copy in job.result():
        assert found == expected
        until(lambda copy=copy: not os.path.exists(copy))
    assert listing(Path(job.checkpoint)) == expected


def test_different_files_of_one_name_are_refused(client, tmp_path):
    def work(rank):
        (folder := tmp_path / str(rank.index)).mkdir()
        (folder / "model.pt").write_text(str(rank.index))
        rank.report({}, checkpoint=Folder(folder))

    with pytest.raises(CheckpointError, match=r"different files.*'model.pt'"):
        submit_gang(work, size=2).result()


def test_a_trial_can_give_a_folder_inside_its_checkpoint(client):
    def train(config, trial):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "model.bin").write_text("abc")
            trial.report(1, checkpoint={"files": Folder(folder)})

    runner = TrialRunner(train, metric="loss", search=[{}])
    runner.run()
    assert listing(runner.best.checkpoint["files"]) == {"model.bin": 3}


def descend(rank, rate):
    epoch, weight = rank.checkpoint or (0, 1.0)
    for epoch in range(epoch + 1, 5):  # noqa: B020
        weight *= 1 - rate
        rank.report({"loss": abs(epoch - 2)}, checkpoint=(epoch, weight))
    return weight


def test_a_folder_knows_its_run(client, tmp_path, caplog):
    first = submit_gang(descend, 0.5, size=1, path=tmp_path).result()
    with pytest.raises(CheckpointError, match=r"rate .*0.5.*0.1.*resume=True"):
        submit_gang(descend, 0.1, size=1, path=tmp_path)
    assert "Resuming" not in caplog.text
    assert submit_gang(descend, kwargs={"rate": 0.5}, size=2, path=tmp_path).result() == first * 2
    assert submit_gang(descend, 0.1, size=1, path=tmp_path, resume=True).result() == first
    assert caplog.text.count(f"Resuming from the checkpoint of report 4 in {tmp_path}") == 2


def test_the_best_checkpoint(client, path):
    job = submit_gang(descend, 0.5, size=1, path=path, metric="loss", keep=2)
    job.result()
    assert (job.best_checkpoint, job.checkpoint) == ((2, 0.25), (4, 0.0625))


@pytest.mark.parametrize("goes_on", [True, False])
def test_a_failure_in_the_background_is_raised(client, tmp_path, monkeypatch, goes_on):
    returned = Event()

    def full(store, name, frames, check=None):
        assert returned.wait(60)
        raise CheckpointError("no space left")

    def work(rank):
        rank.report({}, checkpoint="state", wait=False)
        returned.set()
        while goes_on:
            rank.report({})

    monkeypatch.setattr(CheckpointStore, "write", full)
    with pytest.raises(CheckpointError, match="no space left"):
        submit_gang(work, size=1, path=f"file://{tmp_path}").result()


@pytest.mark.parametrize("waits", [True, False])
@pytest.mark.parametrize("full", [1, 2])
def test_a_step_that_one_rank_could_not_write_is_dropped(
    client, tmp_path, monkeypatch, waits, full
):
    write = CheckpointStore.write

    def fail_once(store, name, *args):
        if f"report-{full}-rank-1" in name:
            raise CheckpointError("no space left")
        return write(store, name, *args)

    def work(rank):
        seen = []
        for step in (1, 2, 3):
            rank.barrier()
            with suppress(CheckpointError):
                rank.report({}, checkpoint=(step, rank.index), wait=waits)
            rank.barrier()
            if waits:
                seen.append(rank.checkpoint)
        return seen

    monkeypatch.setattr(CheckpointStore, "write", fail_once)
    job = submit_gang(work, size=2, path=f"file://{tmp_path}")
    for index, seen in enumerate(job.result()):
        assert set(seen) <= {None, *((step, index) for step in {1, 2, 3} - {full})}
    assert job.checkpoints == [(3, 0), (3, 1)]


def test_checkpoints_that_make_no_step_are_named_and_do_not_pile_up(client, tmp_path, caplog):
    def work(rank):
        for step in range(1 if rank.index else 5):
            rank.report({}, checkpoint=step)
        until(lambda: rank.index or len(list(tmp_path.glob("checkpoints/*"))) == 2)

    submit_gang(work, size=2, path=f"file://{tmp_path}").result()
    assert caplog.text.count("is dropped") == 1


def test_a_damaged_file_at_a_url_is_named(client, tmp_path):
    submit_gang(descend, 0.5, size=1, path=f"file://{tmp_path}").result()
    (file,) = tmp_path.glob("checkpoints/*")
    file.write_bytes(file.read_bytes()[::-1])
    with pytest.raises(CheckpointError, match=f"{file.name} is damaged"):
        submit_gang(descend, 0.5, size=1, path=f"file://{tmp_path}").result()


def test_a_preempted_job_keeps_the_report_of_its_slowest_rank(client):
    given, notice = Event(), Event()

    def work(rank):
        for step in range(rank.checkpoint or 0, 3):
            if (step, rank.attempt) == (1, 0):
                notice.set()
                until(lambda: rank.preempted)
                assert rank.index or given.wait(60)
            rank.report({"step": step}, checkpoint=step + 1)
            if step == 1:
                given.set()
            rank.barrier()

    job = submit_gang(work, size=2, preemptible=True)
    notice.wait()
    with reserve(priority=1):
        assert job.checkpoint == 2
    job.result()
    assert [report["step"] for report in job.reports] == [0, 1, 2]


def test_shards_that_are_given_only_for_a_preemption_stay_together(client):
    looked = Event()

    def work(rank):
        step, shard = rank.checkpoint or (0, rank.index)
        while step < 3:
            rank.barrier()
            if (step := step + 1) == 1 and rank.index == 0:
                until(lambda: rank.preempted)
            rank.report({}, checkpoint=(step, shard) if rank.preempted else None)
            if rank.index == 1:
                looked.set()
        return shard

    job = submit_gang(work, size=2, preemptible=True)
    looked.wait()
    with reserve(priority=1):
        pass
    assert job.result() == [0, 1]


def test_any_error_of_a_commit_is_named(client, tmp_path, monkeypatch):
    def fail(*args):
        raise MemoryError("too large")

    monkeypatch.setattr(CheckpointStore, "write", fail)
    with pytest.raises(CheckpointError, match="MemoryError: too large"):
        submit_gang(descend, 0.5, size=1, path=tmp_path).result()


def test_a_rank_gets_the_same_partitions_wherever_they_lie(client):
    def parts(home):
        x = da.arange(8, chunks=1).map_blocks(abs, name=f"on-{home}")
        wait(x := x.persist(workers=[addresses(client)[home]]))
        return submit_gang(lambda rank: [int(p[0]) for p in rank.parts], data=x, size=3).result()

    assert parts(0) == parts(2) == [[0, 3, 6], [1, 4, 7], [2, 5]]


@pytest.mark.slow
def test_a_slow_store_is_seen_and_is_no_stall(client, tmp_path, monkeypatch):
    write, go = CheckpointStore.write, threading.Event()
    monkeypatch.setattr(CheckpointStore, "write", lambda *a: go.wait(60) and write(*a))
    job = submit_gang(descend, 0.5, size=1, stall_timeout=1, path=f"file://{tmp_path}")
    until(lambda: any("its checkpoint" in (e.reason or "") and e.age > 2 for e in status().holders))
    go.set()
    assert job.result() == [0.0625]


@pytest.mark.slow
@pytest.mark.parametrize("url", [True, False])
def test_a_worker_that_freezes_in_mid_checkpoint_is_a_stall(process_client, tmp_path, url):
    def freeze(dask_worker):
        def stop(*args, **kwargs):
            time.sleep(0.5)
            os.kill(os.getpid(), signal.SIGSTOP)

        dask_worker.handlers["gang_bulk"] = CheckpointStore.write = stop
        return os.getpid()

    def work(rank):
        rank.report({}, checkpoint=bytes(2**22))

    options = {"workers": addresses(process_client)[:1], "client": process_client}
    submit_gang(id, **options).result()
    (pid,) = process_client.run(freeze, workers=options["workers"]).values()
    job = submit_gang(work, stall_timeout=1, path=f"file://{tmp_path}" if url else None, **options)
    try:
        assert isinstance(job.exception(60), StalledError)
    finally:
        os.kill(pid, signal.SIGKILL)
