"""What a fault does to a two-worker training, on stock Dask and in gangs of each isolation.

Each cell has a process and a cluster of its own, with default settings. It shows what the caller
gets and how long after the fault, and then when a healthy training has finished. Arguments choose
among the trainers, faults and columns, as in ``faults.py XGBoost process``.
"""

import logging
import os
import resource
import signal
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import dask.array as da
import numpy as np
from common import cluster_client, seconds
from distributed import get_worker, wait

import dask_gang

TRAINERS = ["XGBoost", "LightGBM", "PyTorch"]
FAULTS = [
    "a rank raises",
    "a rank crashes",
    "a worker dies",
    "a worker dies before the rendezvous",
    "Ctrl-C",
]
COLUMNS = {"stock": "Stock Dask", "thread": "A gang on threads", "process": "A gang in processes"}
LIMIT = 45


class Hang(BaseException):
    pass


def strike(fault, folder, caller, worker):
    """Runs on the victim, inside the training."""
    marker = Path(folder, "struck")
    if not marker.exists():
        marker.write_text(str(time.time()))
        if fault == "a rank raises":
            raise ArithmeticError("on purpose")
        if fault == "a rank crashes":
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            signal.raise_signal(signal.SIGSEGV)
        if fault != "Ctrl-C":
            os.kill(worker, signal.SIGKILL)
            threading.Event().wait()
        os.kill(caller, signal.SIGINT)


def strike_at_start(dask_worker, *args):
    """Kills the victim as its rank is about to start, be that a Dask task or a gang's."""
    execute = dask_worker.execute

    def execute_or_die(key, **kwargs):
        if str(key).startswith(("fn-", "_train_part")):
            strike(*args)
        return execute(key, **kwargs)

    dask_worker.execute = execute_or_die


def boost(trainer, x, y, each_round, rounds):
    def objective(y, prediction):
        each_round()
        return prediction - y, np.ones_like(y)

    if trainer == "XGBoost":
        from xgboost.collective import Config
        from xgboost.dask import DaskXGBRegressor as Model

        options = {"coll_cfg": Config(tracker_host_ip="127.0.0.1")}
    else:
        from lightgbm import DaskLGBMRegressor as Model

        options = {"verbose": -1, "learning_rate": 1e-4}
    Model(n_estimators=rounds, objective=objective, **options).fit(x, y)


def descend(each_round, rounds):
    import torch

    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    for _ in range(rounds):
        each_round()
        model(torch.ones(8, 4)).sum().backward()


def torch_rank(rank, before, *args):
    before()
    with rank.torch_group():
        descend(*args)


def torch_task(index, store, before, *args):
    import torch.distributed as dist

    before()
    dist.init_process_group("gloo", f"file://{store}", rank=index, world_size=2)
    try:
        descend(*args)
    finally:
        dist.destroy_process_group()


def train(client, trainer, isolation, folder, rounds=5, before=int, each_round=int):
    x = np.random.default_rng(0).random((400, 4))
    if isolation != "stock":
        with dask_gang.reserve(2, isolation=isolation) as gang:
            if trainer == "PyTorch":
                return gang.run(torch_rank, before, each_round, rounds)
            return boost(trainer, *gang.distribute(x, x.sum(axis=1)), each_round, rounds)
    client.wait_for_workers(2)
    workers = sorted(client.nthreads())
    if trainer == "PyTorch":
        args = (Path(folder, uuid.uuid4().hex), before, each_round, rounds)
        tasks = [client.submit(torch_task, i, *args, workers=[w]) for i, w in enumerate(workers)]
        return client.gather(tasks)

    def halves(array):
        pieces = zip(np.split(array, 2), workers, strict=True)
        futures = [client.submit(np.copy, a, workers=[w], pure=False) for a, w in pieces]
        wait(futures)
        shape = (200, *array.shape[1:])
        return da.concatenate([da.from_delayed(f, shape, dtype=float) for f in futures]).persist()

    return boost(trainer, halves(x), halves(x.sum(axis=1)), each_round, rounds)


@contextmanager
def limited():
    def ring(*args):
        raise Hang

    signal.signal(signal.SIGALRM, ring)
    signal.alarm(LIMIT)
    try:
        yield
    finally:
        signal.alarm(0)


def cell(trainer, fault, isolation, folder):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    logging.disable(logging.CRITICAL)
    with cluster_client(2) as client:
        train(client, trainer, isolation, folder)
        healthy = seconds(lambda: train(client, trainer, isolation, folder))
        victim = max(client.nthreads())
        args = fault, folder, os.getpid(), client.run(os.getpid)[victim]
        early = "before" in fault

        def on_victim():
            if get_worker().address == victim:
                strike(*args)

        def each_round():
            time.sleep(0.1)
            on_victim()

        def attempt(**options):
            try:
                with limited():
                    train(client, trainer, isolation, folder, **options)
                outcome = "finishes"
            except Hang:
                return f"**hangs** ({LIMIT} s)"
            except BaseException as error:
                outcome = type(error).__name__
            return f"{outcome} at {time.time() - float(Path(folder, 'struck').read_text()):.1f} s"

        if early:
            client.run(lambda dask_worker: strike_at_start(dask_worker, *args), workers=[victim])
        first = attempt(
            rounds=3000, **({"before": on_victim} if early else {"each_round": each_round})
        )
        print(f"\ncell: {first}; next: {attempt()} (alone {healthy:.1f} s)", flush=True)
        threading.Event().wait()  # A cluster with stuck ranks closes slowly: wait to be killed.


def measure(trainer, fault, isolation):
    with tempfile.TemporaryDirectory() as folder:
        process = subprocess.Popen(
            [sys.executable, __file__, "--cell", trainer, fault, isolation, folder],
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            start_new_session=True,
            env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "DASK_TEMPORARY_DIRECTORY": folder},
        )
        with process:
            try:
                cells = (line[6:].strip() for line in process.stdout if line.startswith("cell: "))
                return next(cells, "the measurement failed")
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def main(chosen):
    columns = [column for column in COLUMNS if column in chosen] or list(COLUMNS)
    print(f"| Trainer | Fault | {' | '.join(COLUMNS[column] for column in columns)} |")
    print("|---" * (len(columns) + 2) + "|")
    for trainer in [trainer for trainer in TRAINERS if trainer in chosen] or TRAINERS:
        for fault in [fault for fault in FAULTS if fault in chosen] or FAULTS:
            cells = " | ".join(measure(trainer, fault, column) for column in columns)
            print(f"| {trainer} | {fault} | {cells} |", flush=True)


if __name__ == "__main__":
    cell(*sys.argv[2:]) if sys.argv[1:2] == ["--cell"] else main(sys.argv[1:])
