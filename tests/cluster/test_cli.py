"""``dask gang``, in processes of its own where it talks to a scheduler.

Dask finds the command by its entry point, so the package must be installed.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import types
from contextlib import contextmanager

import pytest
from cases import slow
from click.testing import CliRunner
from clusters import TESTS, start_cluster, until
from distributed import Client, Security
from distributed import MultiLock as StockLock
from leases import queue_up

from dask_gang import LeaseLostError, reserve, status
from dask_gang._cli import gang

COMMAND = [sys.executable, "-m", "dask", "gang"]
PATHS = filter(None, [str(TESTS.parent), os.environ.get("PYTHONPATH")])
ENV = {**os.environ, "PYTHONPATH": os.pathsep.join(PATHS)}
#: The default timeout is too short for a loaded machine. A later --timeout overrides this.
PATIENT = ["--timeout", "60s"]


def dask_gang(name, *args, **env):
    command = [*COMMAND, name, *PATIENT, *map(str, args)]
    done = subprocess.run(command, env={**ENV, **env}, capture_output=True, text=True, timeout=100)
    assert "Traceback" not in done.stderr
    return done


@contextmanager
def watching(*args, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
    command = [*COMMAND, "status", "--watch", "--interval", "50ms", *PATIENT, *args]
    # A test runner in the background passes on that SIGINT is ignored; a handler is reset.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        process = subprocess.Popen(command, env=ENV, **options)
    finally:
        signal.signal(signal.SIGINT, previous)
    with process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.slow
def test_status_needs_nothing_before_it_and_release_clears_a_stock_lock(client, tmp_path):
    StockLock(["table"]).acquire()
    assert "dask-gang" not in client.cluster.scheduler.plugins
    client.write_scheduler_file(tmp_path / "s.json")
    done = dask_gang("status", "--scheduler-file", tmp_path / "s.json", "--json")
    (holder,) = json.loads(done.stdout)["holders"]
    assert (holder["names"], holder["owner"], done.returncode) == (["table"], None, 0)

    done = dask_gang("release", holder["id"], DASK_SCHEDULER_ADDRESS=client.scheduler.address)
    assert (done.returncode, done.stdout) == (0, f"Released {holder['id']}.\n")
    assert not status().holders


@pytest.mark.slow
def test_status_and_release(client, threads):
    address = client.scheduler.address
    held = reserve(4, name="\x1b[2J\né").acquire()
    waiter = queue_up(threads, reserve(1, name="next").acquire)
    done = dask_gang("status", address, PYTHONIOENCODING="ascii")
    (line,) = [line for line in done.stdout.splitlines() if "next" in line]
    assert "held by '\\x1b[2J\\n\\xe9'" in line and "\x1b" not in done.stdout

    done = dask_gang("release", address, "gang-0")
    assert done.returncode == 1 and "id 'gang-0'" in done.stderr
    assert dask_gang("release", address, status().holders[0].id).returncode == 0
    assert waiter.result().workers
    with pytest.raises(LeaseLostError, match="force_release by Client-dask-gang"):
        held.release()


@pytest.mark.slow
def test_watch_follows_the_cluster_until_the_scheduler_goes(client):
    with watching(client.scheduler.address, "--json", "--timeout", "20s") as process:
        assert json.loads(process.stdout.readline())["holders"] == []
        with reserve(1):
            until(lambda: json.loads(process.stdout.readline())["holders"])
        client.shutdown()
        errors = process.communicate(timeout=60)[1]
    assert process.returncode == 3 and errors.startswith("Error: ") and errors.count("\n") == 1


def test_watch_reports_a_client_that_closed_between_two_rounds(client, monkeypatch):
    from dask_gang._cli import commands

    clients = []

    def connect(*args, **options):
        clients.append(Client(*args, **options))
        return clients[0]

    monkeypatch.setattr(commands, "Client", connect)
    monkeypatch.setattr(commands, "silence_dask", lambda: None)
    monkeypatch.setattr(commands.live, "write", lambda stream, text: clients[0].close())
    args = ["status", client.scheduler.address, "--watch", "--interval", "1ms", *PATIENT]
    result = CliRunner().invoke(gang, args)
    assert result.exit_code == 3 and "lost the scheduler" in result.output


@pytest.mark.slow
def test_watch_redraws_a_terminal_until_ctrl_c(client):
    ours, theirs = pytest.importorskip("pty").openpty()
    with (
        open(ours, "rb", 0) as screen,
        watching(client.scheduler.address, stdout=theirs) as process,
    ):
        os.close(theirs)
        seen = b""
        while seen.count(b"\x1b[H\x1b[J") < 2:
            seen += screen.read(1000)
        assert b"4 workers, 0 holders" in seen
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0 and process.stderr.read() == ""


@pytest.mark.parametrize("listens", [False, slow(True)])
def test_no_scheduler(listens):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if listens:
            silent.listen()
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        done = dask_gang("status", address, "--timeout", "1s")
    assert done.returncode == 3 and f"cannot reach a scheduler at {address}" in done.stderr
    assert ("scheduler's own port" if listens else "refused") in done.stderr


@pytest.mark.slow
def test_tls(tmp_path):
    pytest.importorskip("cryptography")

    def options(security, name):
        cert, key = tmp_path / f"{name}.pem", tmp_path / f"{name}.key"
        cert.write_text(security.tls_client_cert)
        key.write_text(security.tls_client_key)
        return ["--tls-ca-file", cert, "--tls-cert", cert, "--tls-key", key]

    security = Security.temporary()
    with start_cluster(1, protocol="tls://", security=security) as cluster:
        address = cluster.scheduler_address
        done = dask_gang("status", address.removeprefix("tls://"), *options(security, "right"))
        assert done.stdout.startswith("1 worker,")
        done = dask_gang("status", address, *options(Security.temporary(), "wrong"))
        assert done.returncode == 3 and "TLS failed" in done.stderr
        done = dask_gang("status", address.replace("tls", "tcp"), "--timeout", "1s")
        assert done.returncode == 3 and "If it uses TLS" in done.stderr


def test_demo_gets_a_client_or_none(monkeypatch):
    seen = []

    def run(client):
        seen.append(client and client.nthreads())
        raise ImportError("install the 'demo' extra")

    monkeypatch.setitem(sys.modules, "dask_gang._demo", types.SimpleNamespace(run=run))
    with start_cluster(1) as cluster, Client(cluster) as client:
        for args in ([], ["--address", cluster.scheduler_address]):
            result = CliRunner().invoke(gang, ["demo", *PATIENT, *args])
            assert (result.exit_code, result.output) == (1, "Error: install the 'demo' extra\n")
        assert seen == [None, client.nthreads()]
