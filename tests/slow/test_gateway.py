"""A real Dask Gateway with its local backend, on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
from clusters import PATIENCE, addresses, until, with_async_client
from dask_gateway import BasicAuth, Gateway
from dask_gateway.scheduler_preload import GatewaySchedulerService

import dask_gang
from dask_gang import reserve, submit_driver, submit_gang

pytestmark = pytest.mark.filterwarnings("ignore:.*waits for workers to join")

BIN = Path(sys.executable).parent
CONFIG = """
from dask_gateway_server.options import Float, Options

c.DaskGateway.address = "127.0.0.1:0"
c.DaskGateway.backend_class = "dask_gateway_server.backends.local.UnsafeLocalBackend"
c.Proxy.address = "127.0.0.1:{port}"
c.SimpleAuthenticator.password = "secret"
c.Backend.cluster_options = Options(Float("idle_timeout", 0))
c.LocalBackend.clusters_directory = "{folder}"
c.ClusterConfig.adaptive_period = 0.5
c.ClusterConfig.worker_cmd = ["dask", "worker", "--host", "127.0.0.1"]
c.ClusterConfig.scheduler_cmd = ["dask", "scheduler"]
"""


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gateway")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (config := folder / "config.py").write_text(CONFIG.format(port=port, folder=folder))
    env = {**os.environ, "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    command = [BIN / "dask-gateway-server", "-f", config]
    with subprocess.Popen(command, env=env, cwd=folder) as server:

        def answers():
            assert server.poll() is None
            with suppress(Exception):
                return gateway.get_versions()

        try:
            with Gateway(f"http://127.0.0.1:{port}", auth=BasicAuth("ada", "secret")) as gateway:
                until(answers)
                yield gateway
        finally:
            server.send_signal(signal.SIGINT)


def command(gateway, *arguments, password="secret"):
    env = {
        **os.environ,
        "DASK_GATEWAY__ADDRESS": gateway.address,
        "DASK_GATEWAY__AUTH__KWARGS": repr({"username": "ada", "password": password}),
    }
    words = [sys.executable, "-m", "dask", "gang", *arguments]
    return subprocess.run(words, env=env, capture_output=True, text=True, timeout=2 * PATIENCE)


def test_a_training_keeps_the_cluster_from_its_idle_timeout(gateway):
    def train(rank):
        time.sleep(25)
        return "done"

    with gateway.new_cluster(idle_timeout=15) as cluster, cluster.get_client():
        cluster.adapt(maximum=1)
        assert submit_gang(train, size=1).result(2 * PATIENCE) == ["done"]
        until(lambda: not gateway.list_clusters())


def test_commands_reach_a_cluster_with_gateways_credentials(gateway):
    with gateway.new_cluster() as cluster, cluster.get_client() as client:
        cluster.scale(1)
        address = cluster.scheduler_address
        done = command(gateway, "run", address, "--size", "1", "--", "python", "-c", "print(6 * 7)")
        assert done.returncode == 0 and "42" in done.stdout, done.stderr
        (job,) = json.loads(command(gateway, "jobs", address, "--json").stdout)
        assert job["state"] == "done"
        assert submit_driver(lambda: len(dask_gang.jobs())).result(PATIENCE) == 2
        (worker,) = addresses(client)
        assert command(gateway, "drain", address, worker, "--wait").returncode == 0
        assert worker not in addresses(client)

        refused = command(gateway, "status", address, password="wrong")
        assert refused.returncode == 3 and "401" in refused.stderr
        unknown = command(gateway, "status", f"{address}-not")
        assert unknown.returncode == 3 and "not found" in unknown.stderr


@with_async_client(2)
async def test_a_gang_that_is_granted_during_a_heartbeat_keeps_its_workers(client):
    gangs = []

    class Server:
        token = "unused"

        async def heartbeat(self, message):
            assert len(message["closing_workers"]) == 1
            if not gangs:
                gangs.append(await reserve(2).acquire())

    await submit_gang(lambda rank: None, size=2)
    scheduler = client.cluster.scheduler
    service = GatewaySchedulerService(scheduler, gateway=Server())
    service.api_address, service.count = "unused", 2
    for address in scheduler.workers:
        service.worker_added(address)
    service.count = 1
    await service.heartbeat()
    assert await gangs[0].run(lambda rank: rank.allreduce(1)) == [2, 2]
    await gangs[0].release()
    await service.heartbeat()
    assert len(scheduler.workers) == 1
