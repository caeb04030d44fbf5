"""Ranks and actors in child processes: what works there, and what lasts."""

import logging
import os
import re
import signal
import sys
from pathlib import Path

import dask
import distributed
import numpy as np
import pytest
from clusters import addresses, module_client, until
from distributed import Event, as_completed, get_client, get_worker, wait
from leases import is_empty
from processes import hold_gil, is_gone

from dask_gang import (
    GangError,
    MultiLock,
    RankExitError,
    gather,
    reserve,
    spawn,
    status,
    submit_gang,
    task,
)
from dask_gang._hosting.actor import Actor
from dask_gang._hosting.call import pack
from dask_gang._hosting.processes.launcher import Launcher

client = module_client(2)


def count_runs(rank):
    rank.state["runs"] = rank.state.get("runs", 0) + 1
    return rank.state["runs"]


@pytest.mark.parametrize("isolation", ["thread", "process"])
def test_state_lasts_as_long_as_the_gang(client, isolation):
    for _ in range(2):
        with reserve(2, isolation=isolation) as gang:
            assert [gang.run(count_runs) for _ in range(2)] == [[1, 1], [2, 2]]


def test_a_gang_keeps_its_processes_and_the_next_gets_clean_ones(client):
    def look(rank):
        seen = os.getpid(), os.environ.get("COLOUR"), getattr(sys, "mark", None)
        sys.mark = "left"
        return seen

    with reserve(2, isolation="process", env={"COLOUR": 7}) as gang:
        first, second = gang.run(look), gang.run(look)
    pids = [pid for pid, *_ in first]
    assert len({os.getpid(), *pids}) == 3
    assert first == [(pid, "7", None) for pid in pids]
    assert second == [(pid, "7", "left") for pid in pids]
    until(lambda: all(map(is_gone, pids)))
    later = submit_gang(look, size=2, isolation="process").result()
    assert [rest for _, *rest in later] == [[None, None]] * 2


def test_collectives_and_parts_with_several_ranks_on_a_worker(client):
    def work(rank):
        total = rank.allreduce(np.full(100_000, rank.index + 1.0))
        told = rank.broadcast(np.arange(50_000) if rank.index == 3 else None, root=3)
        return rank.local_index, get_worker().address, total.sum(), told.sum(), rank.parts

    workers = addresses(client)
    parts = [client.submit(int, i, workers=[workers[i // 3]], pure=False) for i in range(6)]
    with reserve(data=parts, isolation="process", ranks_per_worker=2) as gang:
        local, where, totals, told, own = zip(*gang.run(work), strict=True)
    assert local == (0, 1, 2, 3)
    assert where == (workers[0], workers[0], workers[1], workers[1])
    assert set(totals) == {1e6}
    assert set(told) == {sum(range(50_000))}
    assert own == ([0, 1], [2], [3, 4], [5])


def test_a_rank_that_exits_is_named_with_its_last_output(client, capsys):
    def work(rank):
        if rank.index == 1:
            print("about to \x1b[2Jgo")
            os._exit(3)
        rank.barrier()

    with reserve(2, isolation="process") as gang:
        gang.run(count_runs)
        with pytest.raises(RankExitError, match=r"(?s)rank 1 .* code 3.*about to") as caught:
            gang.run(work)
        assert (caught.value.rank, caught.value.returncode) == (1, 3)
        assert gang.run(count_runs) == [1, 1]
    assert capsys.readouterr().out == "[rank 1] about to \\x1b[2Jgo\n"


def test_closing_an_actor_kills_it_and_its_death_is_reported(client):
    class Model:
        def pid(self):
            return os.getpid()

        def spin(self):
            sum(range(10**15))

        def die(self):
            os._exit(5)

    async def create():
        return await Actor.create(client, address, Model, label="a model", isolation="process")

    async def stop(actor):
        actor.send(pack("spin", (), None, "nothing"), lambda *_: None)
        await actor.close()

    address = addresses(client)[0]
    actor = client.sync(create)
    pid = client.sync(actor.call, "pid")
    assert pid != os.getpid()
    client.sync(stop, actor)
    until(lambda: is_gone(pid))
    with pytest.raises(RankExitError, match=r"a model .* code 5") as caught:
        client.sync(client.sync(create).call, "die")
    assert caught.value.returncode == 5


def test_a_result_that_cannot_be_unpickled_names_its_rank(client):
    class Broken:
        def __reduce__(self):
            return int, ("no number",)

    with reserve(2) as gang, pytest.raises(GangError, match=r"result of rank 1 on .* cannot"):
        gang.run(lambda rank: Broken() if rank.index else None)


def test_dask_and_our_own_calls_work_in_a_child(client, tmp_path):
    cluster_pid = os.getpid()

    @task
    def total(n):
        return n + gather(spawn(total, n - 1)) if n else 0

    def work(rank):
        import uploaded

        assert dask.delayed(os.getpid)().compute() == cluster_pid
        with MultiLock(["shared"]):
            holders = [entry.owner for entry in status().holders if entry.kind == "lock"]
        futures = get_client().map(lambda _: get_worker().address, range(8), pure=False)
        [where] = set(gather(futures))
        return uploaded.VALUE, holders[0][:6], where, gather(spawn(total, 3)), total(2)

    with reserve(1, isolation="process") as gang:
        for value in (1, 22):
            (tmp_path / "uploaded.py").write_text(f"VALUE = {value}")
            client.upload_file(str(tmp_path / "uploaded.py"))
            assert gang.run(work) == [(value, "rank 0", gang.workers[0], 6, 3)]


def test_large_results_of_runs_and_of_a_trainers_tasks_arrive(client):
    def large(*_):
        return os.getpid(), np.ones(2**21)

    with reserve(1, isolation="process") as gang:
        [(child, of_run)] = gang.run(large)
        with distributed.MultiLock(gang.workers):
            pid, of_task = client.submit(large, workers=gang.workers).result()
    assert pid == child != os.getpid()
    assert of_run.sum() == of_task.sum() == 2**21


def test_signals_and_exit_work_in_a_child_and_threads_name_the_option(client):
    def handle(rank):
        signal.signal(signal.SIGUSR1, lambda *_: rank.state.update(heard=True))
        signal.raise_signal(signal.SIGUSR1)
        return rank.state

    with reserve(1, isolation="process") as gang:
        assert gang.run(handle) == [{"heard": True}]
        assert gang.run(lambda rank: sys.exit(0)) == [None]
        with pytest.raises(RankExitError, match=r"(?s)code 1.*no such file"):
            gang.run(lambda rank: sys.exit("no such file"))
    with reserve(1) as gang:
        for function in (handle, lambda rank: sys.exit(0)):
            with pytest.raises(Exception, match='isolation="process"'):
                gang.run(function)


def test_output_is_marked_and_bounded(client, capsys):
    def chatter(rank):
        logging.getLogger("model").warning("logged")
        os.write(1, b"native \xff\rbar\n")
        print("\n".join(map(str, range(50_000))))

    with reserve(1, isolation="process") as gang:
        gang.run(chatter)
    out, err = (text.splitlines() for text in capsys.readouterr())
    assert out[:3] == ["[rank 0] native \\xff", "[rank 0] bar", "[rank 0] 0"]
    assert "[rank 0] logged" in err
    dropped = sum(int(n) for n in re.findall(r"dropped (\d+) line", "\n".join(err)))
    assert len(out) + dropped == 50_002
    assert dropped > 40_000


def test_status_shows_the_memory_of_children(client):
    with reserve(1, isolation="process", name="big") as gang:
        [pid] = gang.run(lambda rank: rank.state.update(x=np.ones(2**25)) or os.getpid())
        until(lambda: any(p.pid == pid and p.memory > 2**28 for p in status().processes))
        assert re.search(rf"{pid} +[\d.]+ MiB +rank 0 of 'big'", repr(status()))
    until(lambda: not status().processes)


def test_partitions_are_mapped_and_not_copied_again(client):
    def private_bytes(rank):
        total = sum(part.sum() for part in rank.parts)
        return total, int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    with reserve(1, isolation="process") as gang:
        [(_, empty)] = gang.run(private_bytes)
    part = client.submit(np.ones, 2**24)
    with reserve(data=[part], isolation="process") as gang:
        [(total, full)] = gang.run(private_bytes)
    assert total == 2**24
    assert (full - empty) * 1024 < 2**27 / 4


def test_data_on_a_gpu_is_refused(client):
    class DeviceArray:
        __cuda_array_interface__ = None

    with reserve(data=[client.submit(DeviceArray)], isolation="process") as gang:
        with pytest.raises(GangError, match=r"DeviceArray.* GPU"):
            gang.run(lambda rank: None)


@pytest.mark.slow
def test_without_fork_each_child_is_a_new_interpreter(client):
    def work(rank):
        is_new = "numpy" not in Path(f"/proc/{os.getppid()}/maps").read_text()
        return rank.allreduce(np.ones(10_000)).sum(), os.environ["A"], is_new

    with dask.config.set({"gang.processes.fork": "off", "gang.isolation": "process"}):
        with reserve(2, env={"A": "b"}) as gang:
            assert gang.run(work) == [(20_000, "b", True)] * 2
            with pytest.raises(RankExitError, match="SIGABRT"):
                gang.run(lambda rank: os.abort() if rank.index else hold_gil())
        until(is_empty)


@pytest.mark.parametrize(
    "blocked",
    [
        lambda future: future.result(),
        lambda future: wait([future]),
        lambda future: next(as_completed([future])),
        lambda future: gather([future]),
        lambda future: MultiLock(["taken"]).acquire(),
    ],
    ids=["result", "wait", "as_completed", "gather", "lock"],
)
def test_a_rank_on_a_thread_wakes_from_its_wait_when_its_run_fails(client, threads, blocked):
    def work(rank):
        if rank.index == 0:
            return blocked(get_client().get_dataset("never"))
        Event("fail").wait()
        raise ArithmeticError

    client.publish_dataset(never=client.submit(int, resources={"nobody has it": 1}), override=True)
    (lock := MultiLock(["taken"])).acquire()
    with reserve(2) as gang:
        running = threads.submit(gang.run, work)
        until(lambda: re.search(r"in <lambda>(?s:.*)waking.py", gang.stacks()[0]))
        Event("fail").set()
        assert isinstance(running.exception(), ArithmeticError)
        Event("fail").clear()
    until(lambda: len(status().holders) == 1)
    lock.release()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"isolation": "fork"}, '"thread" or "process"'),
        ({"env": {"A": "b"}}, 'env needs isolation="process"'),
        ({"ranks_per_worker": 2}, 'needs isolation="process"'),
        ({"isolation": "process", "ranks_per_worker": 0}, "ranks_per_worker"),
        ({"isolation": "process", "env": {"A": None}}, "must be a string"),
        ({"isolation": "process", "env": {"A=": "b"}}, "cannot be the name"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        reserve(1, **options)


def test_files_that_a_rank_leaves_open_are_flushed(client, tmp_path):
    def work(rank):
        rank.state["log"] = (tmp_path / "log").open("w")
        rank.state["log"].write("loss 0.5")

    with reserve(1, isolation="process") as gang:
        gang.run(work)
    until(lambda: (tmp_path / "log").read_text() == "loss 0.5")


def test_a_worker_whose_directory_is_gone_leaves_no_process(client, tmp_path, monkeypatch):
    launched = []
    with monkeypatch.context() as patch:
        patch.setattr(Launcher, "launch", lambda *args: launched.append(args))
        (gone := tmp_path / "gone").mkdir()
        patch.chdir(gone)
        gone.rmdir()
        error = submit_gang(count_runs, size=1, isolation="process").exception()
    assert "cannot start a process" in str(error)
    assert not launched
