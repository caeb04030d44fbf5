"""Large values between hosts, which are network namespaces."""

import json
import os
import subprocess
import sys

import pytest
from clusters import TESTS

from benchmarks import hosts

pytestmark = pytest.mark.skipif(
    not hosts.are_possible(), reason="network namespaces need Linux, root and iproute2"
)

CLIENT = """
    import json, sys, time, numpy as np, psutil
    from distributed import Client, get_worker
    from dask_gang import Pool, gather, reserve, spawn, submit_gang, task

    class Ends:
        def __init__(self, table):
            self.table = table

        def last(self, more):
            return int(self.table[-1]), more

    def peak():
        return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024

    def received():
        return psutil.net_io_counters(pernic=True)["cable"].bytes_recv

    def crossings(size, work):
        "How often so many bytes have come to each of the workers' hosts during the work."
        before = client.run(received)
        work()
        by_host = {a.split(":")[1]: n - before[a] for a, n in client.run(received).items()}
        return sorted(round(count / size) for count in by_host.values())

    def pattern(size):
        return np.resize(np.arange(251, dtype="u1"), size)

    def leaf(table, n):
        time.sleep(0.1)
        return int(table[-1]), get_worker().address

    @task
    def tree():
        table = pattern(10**8)
        lasts, seen = zip(*gather([spawn(leaf, table, n) for n in range(100)]))
        assert set(lasts) == {table[-1]} and len(set(seen)) == 4

    with Client(sys.argv[1], direct_to_workers=json.loads(sys.argv[2])) as client:
        client.wait_for_workers(4, timeout=100)
        size, found = 2**31 + 2**20, {}
        with reserve(4, isolation="process") as gang:
            before, array, small = client.run_on_scheduler(peak), pattern(size), pattern(10**8)

            def echo():
                first, *rest = gang.run(lambda rank, x: int(x[-1]) if rank.index else x, array)
                assert np.array_equal(first[::4099], array[::4099]) and rest == [array[-1]] * 3

            def broadcast(rank):
                return int(rank.broadcast(None if rank.index else pattern(10**8))[-1])

            def allgather(rank):
                return [int(one[-1]) for one in rank.allgather(pattern(10**8 + rank.index))]

            def allreduce(rank):
                return np.array_equal(rank.allreduce(pattern(10**7) * 1.0), 4.0 * pattern(10**7))

            def check(function, expected):
                assert gang.run(function) == [expected] * 4

            found["argument"] = crossings(size, echo)
            found["broadcast"] = crossings(10**8, lambda: check(broadcast, small[-1]))
            lasts = [(10**8 + index - 1) % 251 for index in range(4)]
            found["allgather"] = crossings(10**8, lambda: check(allgather, lasts))
            check(allreduce, True)

        def in_a_pool():
            with Pool(Ends, small) as pool:
                items = [np.full(2**20, n, "u1") for n in range(8)]
                lasts, echoed = zip(*pool.map("last", items))
                assert set(lasts) == {small[-1]} and np.array_equal(echoed, items)

        def detached():
            job = submit_gang(lambda rank, x: int(x[-1]), small, size=4, detach=True)
            assert job.result() == [small[-1]] * 4

        found["pool"] = crossings(10**8, in_a_pool)
        found["detached"] = crossings(10**8, detached)
        found["tasks"] = crossings(10**8, lambda: client.submit(tree).result())
        sent = psutil.net_io_counters(pernic=True)["cable"].bytes_sent // size
        print(json.dumps([found, sent, client.run_on_scheduler(peak) - before]))
"""


@pytest.mark.parametrize(("forwards", "direct"), [(True, True), (False, None)])
def test_a_value_crosses_to_each_host_once_and_the_scheduler_stays_small(forwards, direct):
    environment = {**os.environ, "PYTHONPATH": str(TESTS.parent)}
    with hosts.cluster([2, 2], forwards, environment) as on_client:
        program = [sys.executable, "-c", "if True:" + CLIENT, hosts.SCHEDULER, json.dumps(direct)]
        output = subprocess.check_output([*on_client, *program], env=environment, timeout=280)
    crossings, sent, grown = json.loads(output)
    assert crossings == {
        "argument": [1, 1],
        "broadcast": [0, 1],
        "allgather": [2, 2],
        "pool": [1, 1],
        "detached": [1, 1],
        "tasks": [0, 1],
    }
    assert sent == (2 if forwards else 1) and grown < 100e6
