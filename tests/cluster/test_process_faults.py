"""Ranks in processes are stopped for real, and their workers and data stay."""

import os
import signal
import subprocess
import sys
import time
from multiprocessing import shared_memory
from pathlib import Path

import psutil
import pytest
from cases import slow
from clusters import addresses, other_client, start_cluster, until
from distributed import Client, wait
from leases import is_empty, kill
from processes import hold_gil, is_gone

from dask_gang import (
    GangError,
    LeaseLostError,
    RankExitError,
    StalledError,
    WorkerLostError,
    force_release,
    reserve,
    status,
    submit_gang,
)


@pytest.fixture(scope="module")
def cluster():
    with start_cluster(2, processes=True, memory_limit="600MiB") as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with Client(cluster) as client:
        client.wait_for_workers(2)
        yield client


@pytest.fixture
def workers_stay(client):
    workers = addresses(client)
    data = client.scatter([1, 2], hash=False)
    yield
    until(is_empty)
    assert addresses(client) == workers
    assert client.gather(data) == [1, 2]


def stubborn(rank, folder):
    """Leaves a process in another session and some shared memory, and never gives up the GIL."""
    orphan = subprocess.Popen(["sleep", "600"], start_new_session=True)
    memory = shared_memory.SharedMemory(create=True, size=4096)
    (note := Path(folder, f"note-{rank.index}")).write_text(
        f"{os.getpid()} {orphan.pid} {memory.name}"
    )
    note.rename(Path(folder, f"rank-{rank.index}"))
    hold_gil()


def traces(folder, ranks=(0, 1)):
    """Wait until the ranks are stubborn, and return a function that says whether they are gone."""
    files = [folder / f"rank-{index}" for index in ranks]
    until(lambda: all(file.exists() for file in files))
    notes = [file.read_text().split() for file in files]
    return lambda: all(
        is_gone(int(pid)) and is_gone(int(orphan)) and not Path("/dev/shm", memory).exists()
        for pid, orphan, memory in notes
    )


@pytest.mark.usefixtures("workers_stay")
class TestStopping:
    @pytest.mark.parametrize("how", ["cancel", slow("force_release")])
    def test_the_next_gang_starts_after_the_ranks_are_gone(self, client, tmp_path, how):
        future = submit_gang(stubborn, tmp_path, size=2, isolation="process")
        are_gone = traces(tmp_path)
        if how == "cancel":
            future.cancel()
        else:
            force_release(next(entry.id for entry in status().holders if entry.kind == "gang"))
            assert isinstance(future.exception(), LeaseLostError)
        with reserve(2):
            assert are_gone()

    @pytest.mark.slow
    @pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
    def test_the_owner_is_interrupted_or_dies(self, client, tmp_path, number):
        source = f"""
            from dask_gang import reserve
            from test_process_faults import stubborn
            gang = reserve(2, isolation="process").acquire()
            try:
                gang.run(stubborn, {str(tmp_path)!r})
            finally:
                sys.stdin.read()
        """
        with other_client(client, source) as owner:
            are_gone = traces(tmp_path)
            owner.send_signal(number)
            until(are_gone)

    def test_a_segfault_is_the_cause_and_ends_the_peers(self, client, tmp_path):
        def work(rank):
            if rank.index == 0:
                stubborn(rank, tmp_path)
            until((tmp_path / "rank-0").exists)
            print("last words")
            signal.raise_signal(signal.SIGSEGV)

        error = submit_gang(work, size=2, isolation="process").exception()
        assert (type(error), error.rank, error.returncode) == (RankExitError, 1, -signal.SIGSEGV)
        assert all(text in str(error) for text in ("SIGSEGV", "last words", "in work"))
        until(traces(tmp_path, [0]))

    def test_a_rank_may_clean_up_and_is_heard(self, client, tmp_path, capsys):
        def work(rank):
            try:
                (tmp_path / "started").touch()
                time.sleep(600)
            finally:
                print("saved")

        future = submit_gang(work, size=1, isolation="process")
        until((tmp_path / "started").exists)
        future.cancel()
        until(lambda: "[rank 0] saved" in capsys.readouterr().out)

    def test_too_much_memory_costs_only_the_rank(self, client):
        def work(rank):
            rank.state["kept"] = b"x" * 2**30
            time.sleep(600)

        with pytest.raises(RankExitError, match=r"SIGKILL, because it used .* memory_limit"):
            submit_gang(work, size=1, isolation="process").result()

    @pytest.mark.slow
    def test_the_limit_counts_descendants_and_their_shared_pages_once(self, client):
        def share(rank):
            rank.state["kept"] = b"x" * 2**28
            for _ in range(3):
                if os.fork() == 0:
                    time.sleep(600)

        hungry = f"{sys.executable} -c 'import time; a = b\"x\" * 2**30; time.sleep(600)'; true"
        with reserve(1, isolation="process") as gang:
            gang.run(share)
            until(lambda: any(2**28 < one.memory < 2**29 for one in status().processes))
            with pytest.raises(RankExitError, match=r"because it used .* memory_limit"):
                gang.launch(["sh", "-c", hungry])
            assert gang.run(lambda rank: list(rank.state)) == [["kept"]]

    @pytest.mark.slow
    def test_parts_that_do_not_fit_cost_no_worker(self, client):
        here, there = addresses(client)
        parts = client.map(lambda n: bytes([n]) * 2**25, range(19), workers=[here])
        wait(parts)
        for isolation, worker in [("process", here), ("thread", here), ("process", there)]:
            with reserve(workers=[worker], isolation=isolation) as gang:
                with pytest.raises(GangError, match=r"not fit .* memory_limit"):
                    gang.run(lambda rank, values: None, parts)
                assert gang.run(lambda rank, value: value[0], parts[3]) == [3]

    @pytest.mark.slow
    def test_a_worker_keeps_its_heartbeat_while_its_rank_holds_the_gil(self, client, tmp_path):
        future = submit_gang(stubborn, tmp_path, size=2, isolation="process")
        traces(tmp_path)
        since, workers = time.time(), client.cluster.scheduler.workers.values()
        until(lambda: all(worker.last_seen > since + 0.5 for worker in workers))
        future.cancel()


def test_nothing_outlives_a_killed_worker(client, tmp_path):
    with pytest.raises(WorkerLostError), reserve(2, isolation="process") as gang:
        future = submit_gang(stubborn, tmp_path, size=2, isolation="process")
        are_gone = traces(tmp_path)
        victim = client.cluster.scheduler.workers[gang.workers[0]].pid
        family = [process.pid for process in psutil.Process(victim).children(recursive=True)]
        kill(client, gang.workers[0])
        future.result()
    assert len(family) >= 4
    until(lambda: are_gone() and all(map(is_gone, family)))


@pytest.mark.slow
def test_a_rank_that_freezes_while_it_waits_in_a_collective_is_a_stall(
    client, workers_stay, tmp_path
):
    def work(rank):
        pids = rank.allgather(os.getpid())
        while rank.index == 0 and not (tmp_path / "frozen").exists():
            rank.report({"peer": pids[1]})
            time.sleep(0.05)
        rank.barrier()
        rank.barrier()

    future = submit_gang(work, size=2, isolation="process", stall_timeout=2)
    until(lambda: any("in barrier()" in (holder.reason or "") for holder in status().holders))
    os.kill(pid := until(lambda: future.reports)[0]["peer"], signal.SIGSTOP)
    (tmp_path / "frozen").touch()
    try:
        with pytest.raises(StalledError, match=r"^rank 1 on ") as caught:
            future.result(15)
    finally:
        future.cancel()
    assert caught.value.ranks == [1]
    until(lambda: is_gone(pid))
