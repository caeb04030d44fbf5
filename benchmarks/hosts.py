"""Several hosts on one machine, as network namespaces that have no way out. It needs root.

The workers' hosts share a switch. The scheduler's host is the only way between them and the
client's, and it either forwards packets or drops them in silence, as a gateway does.
"""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager

SCHEDULER = "tcp://192.0.2.1:8786"


def are_possible():
    return sys.platform == "linux" and os.geteuid() == 0 and shutil.which("ip") is not None


@contextmanager
def cluster(workers_by_host, forwards=True, env=None):
    """Start a scheduler and workers. Yields the prefix of a command on the client's host."""
    hosts = [f"host{number}" for number in range(len(workers_by_host))]
    names = {host: f"dask-gang-{os.getpid()}-{host}" for host in ("client", "scheduler", *hosts)}

    def on(host):
        return ["ip", "netns", "exec", names[host]]

    def ip(host, command):
        subprocess.run(["ip", "-n", names[host], *command.split()], check=True)

    def start(host, command):
        arguments = [*on(host), sys.executable, "-m", "dask", *command.split()]
        process = subprocess.Popen(arguments, env=env, stderr=subprocess.DEVNULL)
        stack.callback(stack.enter_context(process).kill)

    def plug(host, address, gateway):
        ip("scheduler", f"link add {host} up type veth peer name cable netns {names[host]}")
        ip(host, f"address add {address}/24 dev cable")
        ip(host, "link set dev cable up")
        ip(host, f"route add default via {gateway}")

    with ExitStack() as stack:
        for host, name in names.items():
            subprocess.run(["ip", "netns", "add", name], check=True)
            stack.callback(subprocess.run, ["ip", "netns", "delete", name], check=True)
            ip(host, "link set lo up")
        plug("client", "192.0.2.2", "192.0.2.1")
        ip("scheduler", "address add 192.0.2.1/24 dev client")
        ip("scheduler", "link add switch up type bridge")
        ip("scheduler", "address add 198.51.100.1/24 dev switch")
        setting = f"echo {int(forwards)} > /proc/sys/net/ipv4/ip_forward"
        subprocess.run([*on("scheduler"), "sh", "-c", setting], check=True)
        start("scheduler", "scheduler --no-dashboard")
        for number, (host, count) in enumerate(zip(hosts, workers_by_host, strict=True), 2):
            plug(host, address := f"198.51.100.{number}", "198.51.100.1")
            ip("scheduler", f"link set dev {host} master switch")
            options = f"--host {address} --nthreads 1 --no-nanny --memory-limit 0"
            for _ in range(count):
                start(host, f"worker tcp://198.51.100.1:8786 {options}")
        yield on("client")
