"""Two workers in network namespaces of their own, between which only Dask's port is open.

The scheduler's namespace routes between them, and none has a way out.
"""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack

import pytest
from clusters import TESTS

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or os.geteuid() != 0 or not shutil.which("ip"),
    reason="network namespaces need Linux, root and iproute2",
)

ENVIRONMENT = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, [TESTS.parent, TESTS]))}
NETWORKS = {"a": "192.0.2", "b": "198.51.100"}
SCHEDULER = "tcp://192.0.2.1:8786"

CLIENT = """
import os, sys, threading, time
import dask.array as da, xgboost.dask
import clusters
from distributed import Client
from dask_gang import reserve, status, submit_gang

client = Client(sys.argv[1])
client.wait_for_workers(2)
X, y = da.ones((40, 2), chunks=(20, 2)), da.ones(40, chunks=20)

def train(X, y):
    xgboost.dask.train(client, {}, xgboost.dask.DaskDMatrix(client, X, y))

def stock():
    parts = [(X.blocks[n].persist(workers=w), y.blocks[n].persist(workers=w))
             for n, w in enumerate("ab")]
    train(*map(da.concatenate, zip(*parts)))

def turn():
    with reserve(2) as gang:
        train(*gang.distribute(X, y))

def ranks():
    def meet(rank):
        with rank.xgboost_group():
            pass
    submit_gang(meet, size=2).result()

def reasons():
    time.sleep(0.5)
    return [e.reason for e in status().holders if "ports" in (e.reason or "")]

threading.Thread(target=globals()[sys.argv[2]], daemon=True).start()
clusters.PATIENCE = 100
print(clusters.until(reasons))
sys.stdout.flush()
os._exit(0)
"""


@pytest.fixture
def on_scheduler():
    """Runs Python with some arguments on the host of a running cluster's scheduler."""
    names = {host: f"dask-gang-{os.getpid()}-ports-{host}" for host in ("scheduler", *NETWORKS)}

    def ip(host, command):
        subprocess.run(["ip", "-n", names[host], *command.split()], check=True)

    def python(host, *arguments):
        return ["ip", "netns", "exec", names[host], sys.executable, *arguments]

    def run(*arguments):
        command = python("scheduler", *arguments)
        return subprocess.run(command, env=ENVIRONMENT, stdout=subprocess.PIPE, text=True)

    with ExitStack() as stack:
        for host, name in names.items():
            subprocess.run(["ip", "netns", "add", name], check=True)
            stack.callback(subprocess.run, ["ip", "netns", "delete", name], check=True)
            ip(host, "link set lo up")
        assert not run("-c", "open('/proc/sys/net/ipv4/ip_forward', 'w').write('1')").returncode
        commands = [("scheduler", "scheduler --no-dashboard --host 192.0.2.1")]
        for host, network in NETWORKS.items():
            ip("scheduler", f"link add to-{host} type veth peer name gateway netns {names[host]}")
            for end, device, number in (("scheduler", f"to-{host}", 1), (host, "gateway", 2)):
                ip(end, f"address add {network}.{number}/24 dev {device}")
                ip(end, f"link set dev {device} up")
            ip(host, f"route add default via {network}.1")
            ip("scheduler", f"rule add priority 20 iif to-{host} blackhole")
            place = f"--name {host} --host {network}.2 --worker-port 9000"
            commands.append((host, f"worker {SCHEDULER} {place} --no-nanny --no-dashboard"))
        for end in ("sport", "dport"):
            ip("scheduler", f"rule add priority 10 ipproto tcp {end} 9000 lookup main")
        for host, command in commands:
            process = subprocess.Popen(
                python(host, "-m", "dask", *command.split()), env=ENVIRONMENT
            )
            stack.callback(stack.enter_context(process).kill)
        run("-c", f"import distributed; distributed.Client({SCHEDULER!r}).wait_for_workers(2)")
        yield run


@pytest.mark.parametrize("kind", ["stock", "turn", "ranks"])
def test_a_training_says_which_ports_it_waits_for(on_scheduler, kind):
    reasons = on_scheduler("-c", CLIENT, SCHEDULER, kind).stdout
    assert "worker a (tcp://192.0.2.2:9000) cannot reach worker b" in reasons
    assert ("its framework needs" if kind == "ranks" else "XGBoost needs") in reasons


def test_check_finds_the_closed_ports(on_scheduler):
    done = on_scheduler("-m", "dask", "gang", "check", SCHEDULER)
    (fault,) = [line for line in done.stdout.splitlines() if not line.startswith("ok")]
    assert done.returncode == 1 and "other ports" in fault and "2 of 2 connections" in fault
