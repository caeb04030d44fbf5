"""Programs as full jobs, and the variables that they share with functions."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from cases import slow
from clusters import module_client, start_cluster, until
from distributed import Client

from dask_gang import CheckpointError, StalledError, current_rank, reserve, submit_gang
from dask_gang._hosting.processes.environment import for_child
from dask_gang.trials import TrialRunner

COUNTS = """
import os, sys, dask_gang
rank = dask_gang.current_rank()
assert rank is dask_gang.current_rank()
for step in range(rank.checkpoint or 0, 3):
    restarts = os.environ["TORCHELASTIC_RESTART_COUNT"] + os.environ["TORCHELASTIC_MAX_RESTARTS"]
    metrics = {"step": step, "sum": rank.allreduce(rank.index + 1), "restarts": restarts}
    rank.report(metrics, checkpoint=step + 1, wait=step < 2)
    if rank.attempt == 0 and step == 0:
        rank.barrier()
        os._exit(3)
"""
SAVES = """
import os, pathlib, signal, sys, time
def save(number, frame):
    time.sleep(float(sys.argv[1]) * int(os.environ["RANK"]))
    pathlib.Path("saved-" + os.environ["RANK"]).write_text(signal.Signals(number).name)
    sys.exit(0)
signal.signal(signal.SIGTERM, save)
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    pathlib.Path("up-" + os.environ["RANK"]).touch()
    time.sleep(600)
"""


client = module_client(2)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def contents(pattern):
    return [file.read_text() for file in Path().glob(pattern)]


def test_a_function_has_the_variables_and_a_new_port_in_each_run(client):
    def seen(rank):
        assert current_rank() is rank
        names = "RANK", "LOCAL_RANK", "WORLD_SIZE", "NCCL_SOCKET_IFNAME", "MASTER_PORT"
        return [os.environ[name] for name in names]

    with reserve(2, isolation="process") as gang:
        first, second = gang.run(seen), gang.run(seen)
    port = first[0][-1]
    assert first == [["0", "0", "2", "lo", port], ["1", "1", "2", "lo", port]]
    assert second[0][-1] == second[1][-1] != port
    with reserve(2) as gang:
        assert gang.run(lambda rank: current_rank() is rank) == [True, True]
    assert current_rank() is None and "RANK" not in os.environ


def test_no_port_comes_twice_in_a_row_and_few_are_held(client):
    def port(rank):
        return int(os.environ["MASTER_PORT"])

    def is_held(port):
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                return True
        return False

    with reserve(1, isolation="process") as gang:
        ports = []
        for _ in range(50):
            ports += gang.run(port)
            assert ports[-1] not in ports[-3:-1] and is_held(ports[-1])
        assert sum(map(is_held, set(ports))) < 25


@pytest.mark.slow
def test_a_threads_variables_reach_no_child_and_end_with_an_error(client):
    pytest.importorskip("torch")

    def fail(rank):
        with suppress(ZeroDivisionError), rank.torch_group():
            inside = os.environ["RANK"], for_child({}, {}).variables.get("RANK")
            raise ZeroDivisionError
        return *inside, os.environ.get("RANK")

    with reserve(1) as gang:
        assert gang.run(fail) == [("0", None, None)]


@pytest.mark.slow
def test_ranks_with_a_gpu_each_can_select_it(monkeypatch):
    def device(rank):
        return os.environ["CUDA_VISIBLE_DEVICES"].split(",")[rank.local_index]

    with start_cluster(1, threads_per_worker=3, resources={"GPU": 3}) as cluster, Client(cluster):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")
        with reserve(1, uses={"GPU": 1}) as first:
            assert first.run(device) == ["4"]
        taken = reserve(1, uses={"GPU": 1}).acquire()
        for options, own in [({}, ["5"]), ({"isolation": "process", "ranks_per_worker": 2}, "56")]:
            with reserve(1, uses={"GPU": len(own)}, **options) as gang:
                assert gang.run(device) == list(own)
        taken.release()


@pytest.mark.parametrize("detach", [False, slow(True)])
def test_a_program_reports_and_resumes(client, detach):
    words = ["python", "-c", COUNTS]
    job = submit_gang(words, size=2, retries=1, path="run", detach=detach)
    job.result()
    assert job.reports == [
        {"step": step, "sum": 3, "restarts": "11" if step else "01"} for step in range(3)
    ]
    assert job.checkpoint == 3
    with pytest.raises(CheckpointError, match="the command differs"):
        submit_gang([*words, "other"], size=2, path="run", detach=detach).result()


def test_a_program_that_has_a_rank_can_stall(client):
    source = "import dask_gang, time; dask_gang.current_rank(); time.sleep(600)"
    with pytest.raises(StalledError):
        submit_gang(["python", "-c", source], size=1, stall_timeout=0.3).result()


def test_a_preempted_program_saves_and_starts_again_without_a_retry(client):
    job = submit_gang(["python", "-c", SAVES, 0.2], size=2, preemptible=True, priority=-1)
    until(lambda: len(contents("up-*")) == 2)
    with Client(client.scheduler.address, set_as_default=False) as urgent:
        with reserve(2, priority=5, client=urgent):
            assert contents("saved-*") == ["SIGTERM"] * 2
    job.result()
    assert [attempt.reason and "preempted" in attempt.reason for attempt in job.attempts] == [
        True,
        None,
    ]


@pytest.mark.slow
def test_the_command_passes_sigterm_on_and_waits(client):
    words = "run", client.scheduler.address, "--retries", "1", "--", "python", "-c", SAVES, "1.3"
    with subprocess.Popen([sys.executable, "-m", "dask", "gang", *words]) as process:
        try:
            until(lambda: len(contents("up-*")) == 2)
        finally:
            process.terminate()
    assert process.returncode == 128 + signal.SIGTERM
    assert contents("saved-*") == ["SIGTERM"] * 2


def test_the_reports_of_ranks_are_steps_of_a_trial(client):
    def count(rank):
        for step in range(rank.checkpoint or 0, 100):
            rank.report({"aside": 0})
            rank.report({"loss": rank.allreduce(step)}, checkpoint=None if rank.index else step + 1)
            if step == 1 and rank.index == 0:
                raise OSError("once")

    def function(config, trial):
        trial.run(count)

    runner = TrialRunner(function, metric="loss", max_steps=4, max_failures=1, workers_per_trial=2)
    trial = runner.add_trial({})
    runner.run()
    assert [result["loss"] for result in trial.results] == [0, 2, 4, 6]
    assert trial.checkpoint == 4
