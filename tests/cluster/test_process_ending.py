"""How a child ends: as a script does after a good run, and at once after a bad one."""

import atexit
import ctypes
import gzip
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import dask
import psutil
import pytest
from clusters import module_client, python, start_cluster, until
from distributed import Client, get_client
from leases import is_empty
from processes import is_gone

from dask_gang import Pool, RankExitError, reserve, status, submit_gang

client = module_client(1)


@pytest.fixture(autouse=True)
def leaves_nothing(client):
    yield
    until(lambda: is_empty() and not status().processes)


def saver(folder):
    """What leaves an exit function, and a thread that saves when the test says "go"."""

    def save():
        while not (folder / "go").exists():
            time.sleep(0.01)
        (folder / "model").write_text("saved")

    def start(*_):
        threading.Thread(target=save).start()
        atexit.register(lambda: print("at exit:", (folder / "model").exists()))
        return os.getpid()

    return start


def is_draining():
    return any("the exit of" in repr(entry) for entry in status().draining)


def test_a_released_gang_drains_until_its_threads_have_ended(tmp_path, capsys):
    with reserve(1, isolation="process") as gang:
        [pid] = gang.run(saver(tmp_path))
    later = submit_gang(lambda rank: ((tmp_path / "model").read_text(), is_gone(pid)), size=1)
    until(lambda: is_draining() and status().waiters)
    (tmp_path / "go").touch()
    assert later.result() == [("saved", True)]
    assert capsys.readouterr().out == "[rank 0] at exit: True\n"


def leave_a_saver(gang, folder, where):
    """Returns its process id, and what has to stay alive until the gang's end."""
    if where == "rank":
        return gang.run(saver(folder))[0], None
    pool = Pool(type("Saver", (), {"start": saver(folder)}))
    return pool.submit("start").result(), pool


@pytest.mark.parametrize("where", ["rank", "open pool"])
def test_closing_the_client_waits_for_a_gangs_processes(tmp_path, threads, where):
    with Client(get_client().scheduler.address) as own:
        with reserve(1, isolation="process") as gang:
            pid, _pool = leave_a_saver(gang, tmp_path, where)
        until(is_draining)
        threads.submit(lambda: (until(lambda: own.status == "closing"), (tmp_path / "go").touch()))
    assert is_gone(pid)
    assert (tmp_path / "model").read_text() == "saved"


@pytest.mark.slow
def test_so_does_the_end_of_a_script_with_a_cluster_of_its_own(tmp_path):
    source = """
        import pathlib, sys, clusters, dask_gang, distributed, test_process_ending
        client = distributed.Client(clusters.start_cluster(1))
        with dask_gang.reserve(1, isolation="process") as gang:
            gang.run(test_process_ending.saver(pathlib.Path(sys.argv[1])))
        print("released")
    """
    with python(source, tmp_path) as script:
        assert script.stdout.readline() == "released\n"
        with pytest.raises(subprocess.TimeoutExpired):
            script.wait(1.5)
        (tmp_path / "go").touch()
        assert script.wait() == 0
    assert (tmp_path / "model").read_text() == "saved"


def test_a_release_does_not_wait_for_a_run_that_outlasts_the_gang(tmp_path, threads):
    def work(rank):
        (tmp_path / "started").touch()
        while not (tmp_path / "go").exists():
            time.sleep(0.01)
        return "done"

    with reserve(1, isolation="process") as gang:
        running = threads.submit(gang.run, work)
        until((tmp_path / "started").exists)
    (tmp_path / "go").touch()
    assert running.result() == ["done"]


def test_a_job_is_not_done_before_its_processes_have_ended(tmp_path):
    job = submit_gang(saver(tmp_path), size=1, isolation="process", ranks_per_worker=2)
    until(is_draining)
    assert not job.done()
    (tmp_path / "go").touch()
    assert all(map(is_gone, job.result()))
    assert (tmp_path / "model").read_text() == "saved"


def test_cancelling_a_job_does_not_wait_for_them(tmp_path):
    job = submit_gang(saver(tmp_path), size=1, isolation="process")
    until(is_draining)
    assert job.cancel()
    until(is_empty)
    assert not (tmp_path / "model").exists()


def test_closing_a_pool_waits_for_the_threads_of_its_actors(tmp_path, threads):
    start = saver(tmp_path)
    pool = Pool(type("Saver", (), {"start": start}), isolation="process")
    pid = pool.submit("start").result()
    closing = threads.submit(pool.close)
    # The sockets of a child that ends as a script does stay open, and nothing else tells.
    time.sleep(1.2 * dask.utils.parse_timedelta(dask.config.get("gang.processes.grace")))
    assert not closing.done()
    (tmp_path / "go").touch()
    closing.result()
    assert is_gone(pid)
    assert (tmp_path / "model").read_text() == "saved"


def test_the_owner_hears_when_the_limit_has_passed(tmp_path, capsys):
    with dask.config.set({"gang.processes.exit-timeout": "0.2s"}):
        with pytest.raises(RankExitError, match=r"rank 0 .* after 0.2 s .*exit-timeout"):
            submit_gang(saver(tmp_path), size=1, isolation="process").result()
        capsys.readouterr()
        with reserve(1, isolation="process") as gang:
            gang.run(saver(tmp_path))
        until(lambda: "exit-timeout" in capsys.readouterr().err)


def test_after_an_error_exit_functions_run_and_threads_are_not_waited_for(tmp_path, capsys):
    with pytest.raises(ArithmeticError), reserve(1, isolation="process") as gang:
        [pid] = gang.run(saver(tmp_path))
        raise ArithmeticError
    until(lambda: is_gone(pid))
    assert "Traceback" not in capsys.readouterr().err


def test_a_closing_worker_says_that_it_cuts_an_exit_short(tmp_path, caplog):
    with start_cluster(1) as cluster, Client(cluster) as client:
        with reserve(1, isolation="process") as gang:
            [pid] = gang.run(saver(tmp_path))
        until(is_draining)
        client.sync(cluster.workers[0].close)
    assert "is killed as its worker closes" in caplog.text
    until(lambda: is_gone(pid))


def test_what_a_rank_leaves_behind_is_finalized(tmp_path):
    def work(rank):
        places = [rank.state, vars(sys), vars(sys.modules["__main__"])]
        for index, place in enumerate(places):
            place["log"] = gzip.open(tmp_path / f"{index}.gz", "wt")  # noqa: SIM115
            place["log"].write("loss 0.5")
        libc = ctypes.CDLL(None)
        libc.fopen.restype = ctypes.c_void_p
        libc.fputs(b"native", ctypes.c_void_p(libc.fopen(bytes(tmp_path / "c"), b"w")))
        tempfile.cache = tempfile.TemporaryDirectory(dir=tmp_path)
        return tempfile.cache.name

    [cache] = submit_gang(work, size=1, isolation="process").result()
    texts = [gzip.decompress((tmp_path / f"{index}.gz").read_bytes()) for index in range(3)]
    assert texts == [b"loss 0.5"] * 3
    assert (tmp_path / "c").read_text() == "native"
    assert not Path(cache).exists()


def test_a_cancelled_rank_that_stops_by_itself_is_not_interrupted_in_its_exit(tmp_path, capsys):
    def work(rank):
        atexit.register(lambda: time.sleep(0.5) or (tmp_path / "whole").touch())
        (tmp_path / "started").touch()
        while not rank.cancelled:
            time.sleep(0.01)

    job = submit_gang(work, size=1, isolation="process")
    until((tmp_path / "started").exists)
    job.cancel()
    until(is_empty)
    assert "KeyboardInterrupt" not in capsys.readouterr().err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_an_idle_actor_costs_only_that_actor(number):
    class Model:
        def __init__(self):
            atexit.register(time.sleep, 0.2)
            if number == signal.SIGTERM:
                signal.signal(number, lambda *_: sys.exit(0))

        def pid(self):
            return os.getpid()

    with Pool(Model, isolation="process") as pool:
        pid = pool.submit("pid").result()
        os.kill(pid, number)
        until(lambda: is_gone(pid))
        assert pool.submit("pid").result() != pid


@pytest.mark.parametrize("fork", [True, False])
def test_what_a_rank_has_started_dies_with_its_monitor(tmp_path, fork):
    def work(rank):
        helper = subprocess.Popen(["sleep", "600"], start_new_session=True)
        (tmp_path / "pids").symlink_to(f"{os.getppid()} {helper.pid}")
        time.sleep(600)

    class Bystander:
        def pid(self):
            return os.getpid()

    with Pool(Bystander, isolation="process") as pool:
        bystander = pool.submit("pid").result()
        with dask.config.set({"gang.processes.fork": fork}):
            job = submit_gang(work, size=1, isolation="process")
            until((tmp_path / "pids").is_symlink)
        monitor, helper = map(int, os.readlink(tmp_path / "pids").split())
        psutil.Process(monitor).kill()
        assert "together with its monitor" in str(job.exception())
        assert is_gone(helper)
        assert pool.submit("pid").result() == bystander
