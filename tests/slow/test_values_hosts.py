"""Bulk data between hosts: a client, a scheduler and workers, each in a network namespace.

The scheduler's host is the only way between the others, and it either forwards packets or drops
them in silence, as a gateway does. The namespaces have no way out.
"""

import json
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

CLIENT = """
    import json, sys, numpy as np
    from distributed import Client
    from dask_gang import Pool, reserve

    class Echo:
        def echo(self, value):
            return value

    def peak():
        return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024

    with Client("tcp://192.0.2.1:8786", direct_to_workers=json.loads(sys.argv[1])) as client:
        client.wait_for_workers(2, timeout=60)
        size = int(sys.argv[2])
        with reserve(2) as gang:
            def count(dask_scheduler):
                relay, dask_scheduler.relayed = dask_scheduler.handlers["gang_bulk"], 0
                def counting(address, request):
                    for frame in request.get("frames", ()):
                        dask_scheduler.relayed += sum(map(len, frame.frames))
                    return relay(address, request)
                dask_scheduler.handlers["gang_bulk"] = counting
            client.run_on_scheduler(count)
            before = client.run_on_scheduler(peak)
            array = np.resize(np.arange(251, dtype="u1"), size)
            first, second = gang.run(lambda rank, x: int(x[-1]) if rank.index else x, array)
            assert np.array_equal(first, array) and second == array[-1]
        with Pool(Echo) as pool:
            items = [np.full(2**20, n, "u1") for n in range(8)]
            assert np.array_equal(pool.map("echo", items), items)
        relayed = client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.relayed)
        print(json.dumps({"relayed": relayed, "grown": client.run_on_scheduler(peak) - before}))
"""


@pytest.fixture
def hosts():
    """The command prefix of each host."""
    names = {host: f"dask-gang-{os.getpid()}-{host}" for host in ("client", "scheduler", "workers")}

    def ip(host, command):
        subprocess.run(["ip", "-n", names[host], *command.split()], check=True)

    with ExitStack() as stack:
        for host, name in names.items():
            subprocess.run(["ip", "netns", "add", name], check=True)
            stack.callback(subprocess.run, ["ip", "netns", "delete", name], check=True)
            ip(host, "link set lo up")
        for host, network in (("client", "192.0.2"), ("workers", "198.51.100")):
            ip("scheduler", f"link add {host} type veth peer name gateway netns {names[host]}")
            for end, device, number in (("scheduler", host, 1), (host, "gateway", 2)):
                ip(end, f"address add {network}.{number}/24 dev {device}")
                ip(end, f"link set dev {device} up")
            ip(host, f"route add default via {network}.1")
        yield {host: ["ip", "netns", "exec", name] for host, name in names.items()}


@pytest.mark.parametrize(("forwards", "direct"), [(True, True), (False, None)])
def test_more_than_a_gibibyte_passes_and_the_scheduler_stays_small(hosts, forwards, direct):
    size = 2**30 + 2**20
    environment = {**os.environ, "PYTHONPATH": str(TESTS.parent)}
    setting = f"echo {int(forwards)} > /proc/sys/net/ipv4/ip_forward"
    subprocess.run([*hosts["scheduler"], "sh", "-c", setting], check=True)
    worker = "worker tcp://198.51.100.1:8786 --host 198.51.100.2 --no-nanny --memory-limit 0"
    commands = [("scheduler", "scheduler --no-dashboard"), ("workers", worker), ("workers", worker)]
    with ExitStack() as stack:
        for host, command in commands:
            arguments = [*hosts[host], sys.executable, "-m", "dask", *command.split()]
            stack.callback(stack.enter_context(subprocess.Popen(arguments, env=environment)).kill)
        program = [sys.executable, "-c", "if True:" + CLIENT, json.dumps(direct), str(size)]
        output = subprocess.check_output([*hosts["client"], *program], env=environment, timeout=100)
    measured = json.loads(output)
    assert measured["relayed"] // size == (0 if forwards else 1)
    assert measured["grown"] < 100e6
