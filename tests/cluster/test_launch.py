"""``gang.launch``, ``gang.stacks`` and their commands."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from clusters import addresses, module_client, until
from leases import is_empty
from processes import hold_gil, is_gone

from dask_gang import LeaseLostError, RankExitError, force_release, reserve, status

WAITS = """
import os, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
def waits_for_ever():
    print("started", os.getpid())
    open(f"up-{os.environ['RANK']}", "w").close()
    if os.environ["RANK"] == os.environ.get("FAILS"):
        while not os.path.exists("up-0"):
            time.sleep(0.01)
        sys.exit(7)
    time.sleep(600)
try:
    waits_for_ever()
except KeyboardInterrupt:
    print("cleaning up")
    time.sleep(600)
"""


client = module_client(2)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("waits.py").write_text(WAITS)


def command(client, name, *words):
    program = "from dask_gang._cli import gang; gang()"
    return subprocess.Popen(
        [sys.executable, "-c", program, name, client.scheduler.address, *words],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def test_a_program_gets_the_variables_of_torchrun(client, capsys):
    source = "import json, os, sys; json.dump([dict(os.environ), sys.argv[1:]], open(os.environ['RANK'], 'w'))"  # noqa: E501
    with reserve(2, isolation="process", ranks_per_worker=2, env={"A": "b"}) as gang:
        gang.run(lambda rank: rank.state.update(kept=True))
        assert gang.launch(["python", "-c", source + "; print('done')", 3, Path("x")]) is None
        assert gang.run(lambda rank: rank.state) == [{"kept": True}] * 4
    seen, arguments = zip(*(json.loads(Path(str(i)).read_text()) for i in range(4)), strict=True)
    assert arguments == (["3", "x"],) * 4
    assert [env["LOCAL_RANK"] for env in seen] == list("0123")
    names = "A", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR"
    assert {tuple(env[name] for name in names) for env in seen} == {("b", "4", "4", "127.0.0.1")}
    assert len({int(env["MASTER_PORT"]) for env in seen}) == 1
    assert "startup" not in seen[0].get("PYTHONPATH", "")
    assert sorted(capsys.readouterr().out.splitlines()) == [f"[rank {i}] done" for i in range(4)]


def test_a_gang_on_threads_launches_too_and_names_what_is_wrong(client):
    with reserve(2) as gang:
        with pytest.raises(RankExitError, match=r"(?s)code 4.*oh no") as caught:
            gang.launch(["sh", "-c", "[ $RANK = 0 ] && sleep 600; echo oh no; exit 4"])
        assert (caught.value.rank, caught.value.returncode) == (1, 4)
        with pytest.raises(FileNotFoundError, match="no-such-program"):
            gang.launch(["no-such-program"])
        with pytest.raises(FileNotFoundError, match="nowhere"):
            gang.launch(["true"], cwd="nowhere")
        with pytest.raises(TypeError, match=r"\['python', 'a b.py'\]"):
            gang.launch("python 'a b.py'")
        with pytest.raises(ValueError, match="empty"):
            gang.launch([])
        gang.launch(["true"])


@pytest.mark.slow
def test_the_command_passes_on_the_first_failing_code(client):
    with command(client, "run", "--env", "FAILS=1", "--", "python", "waits.py") as process:
        errors = process.communicate()[1]
    assert process.returncode == 7
    assert "[rank 0] terminated" in errors
    assert "Error: the process of rank 1" in errors


@pytest.mark.slow
def test_the_commands_show_stacks_and_pass_on_ctrl_c(client):
    words = "--size", "2", "--name", "job", "--", "sh", "-c", "python waits.py; true"
    with command(client, "run", *words) as process:
        try:
            pids = [int(process.stdout.readline().split()[-1]) for _ in range(2)]
            with command(client, "stacks", "job") as asking:
                assert asking.communicate()[0].count("in waits_for_ever") == 2
        finally:
            process.send_signal(signal.SIGINT)
        assert process.communicate()[0].count("cleaning up") == 2
    assert process.returncode == 130
    assert all(map(is_gone, pids))
    until(is_empty)


@pytest.mark.slow
@pytest.mark.parametrize("isolation", ["thread", "process"])
def test_stacks_show_where_each_rank_is(client, threads, isolation):
    def work(rank):
        if rank.index == 0:
            rank.barrier()
        elif isolation == "process":
            hold_gil()
        while not rank.cancelled:
            pass

    workers = addresses(client)
    with pytest.raises(LeaseLostError), reserve(2, isolation=isolation) as gang:
        assert all("no code" in stack for stack in gang.stacks())
        running = threads.submit(gang.run, work)
        inner = "in hold_gil" if isolation == "process" else "in work"
        until(lambda: "in barrier" in (s := gang.stacks())[0] and inner in s[1])
        assert gang.stacks()[1].startswith(f"Rank 1 on worker {workers[1]}:\n")
        force_release(next(lease.id for lease in status().holders if lease.kind == "gang"))
        running.result()
    until(is_empty)
