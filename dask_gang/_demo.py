"""``dask gang demo``: trainings that share a cluster, and a job that outlives its client."""

from __future__ import annotations

import io
import logging
import os
import sys
import threading
import time
import warnings
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Final

from distributed import Client, LocalCluster, get_worker
from distributed.comm import get_address_host

import dask_gang
from dask_gang._display.report import Column, Table
from dask_gang._text import listing, plural, printable

_NEEDS = ("xgboost", "lightgbm", "sklearn", "pandas", "pyarrow")
_ROUNDS = 12
#: The detached job gives a checkpoint after every so many rounds, and crashes once in this round.
_CHECKPOINT_EVERY, _CRASH_ROUND = 4, 7
_HAS_PROCESSES = os.name == "posix"
_ISOLATION: Final = "process" if _HAS_PROCESSES else "thread"


@dataclass
class _Training:
    name: str
    library: str
    depth: int
    workers: list[str]
    rounds: int = _ROUNDS
    start: float = 0
    end: float = 0
    score: float = 0


def _check_installed(where: str) -> None:
    if missing := [module for module in _NEEDS if find_spec(module) is None]:
        raise ImportError(
            f"the demo needs {listing(missing)} {where}. "
            "Install the 'demo' extra there: pip install '.[demo]' in a clone of dask-gang."
        )


def run(client: Client | None) -> None:
    """Run the demo on the client's cluster or, with None, on a local one."""
    _check_installed("here")
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module="lightgbm|sklearn")
        if client is None:
            print("Starting a local cluster of 4 workers.", flush=True)
            # The ranks have processes of their own, so the workers can share this one's imports.
            cluster = LocalCluster(
                n_workers=4,
                threads_per_worker=1,
                processes=not _HAS_PROCESSES,
                protocol="tcp://",
                host="127.0.0.1",
                dashboard_address="127.0.0.1:0",
                memory_limit=0,
                silence_logs=logging.CRITICAL,
            )
            client = stack.enter_context(Client(stack.enter_context(cluster)))
        _Demo(client).run()


def _import_trainers(where: str) -> None:
    """Import the trainers ahead of time, because that takes longer than a training here."""
    _check_installed(where)
    import_module("lightgbm.dask")
    import_module("xgboost.dask")


def _boost(rank: dask_gang.Rank, x: Any, y: Any, crash_round: int | None) -> Any:
    """The detached job's ranks. In the first attempt, the last rank crashes in ``crash_round``."""
    import xgboost

    from dask_gang.xgboost import ReportCallback, communicator

    class Crash(xgboost.callback.TrainingCallback):  # type: ignore[misc]
        def after_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
            if epoch + 1 == crash_round and rank.attempt == 0 and rank.index == rank.size - 1:
                raise RuntimeError(f"a crash on purpose, in round {crash_round}")
            return False

    callback = ReportCallback(rank, checkpoint_every=_CHECKPOINT_EVERY)
    first, mine = callback.rounds, slice(rank.index, None, rank.size)
    with communicator(rank):
        booster = xgboost.train(
            {"objective": "multi:softprob", "num_class": 10, "max_depth": 3, "nthread": 1},
            xgboost.DMatrix(x[mine], y[mine]),
            num_boost_round=_ROUNDS - first,
            xgb_model=callback.checkpoint,
            callbacks=[callback, Crash()],
        )
    return first, booster


class _Demo:
    def __init__(self, client: Client) -> None:
        from sklearn.datasets import load_digits
        from sklearn.model_selection import train_test_split

        self.client = client
        x, y = load_digits(return_X_y=True)
        self.x, self.x_test, self.y, self.y_test = train_test_split(x, y, random_state=0)
        self.zero = time.monotonic()
        self.names: dict[str, str] = {}
        self._printing = threading.Lock()
        self._out = sys.stdout

    def run(self) -> None:
        if not self.client.nthreads():
            print("Waiting for a worker to join the cluster.", flush=True)
            self.client.wait_for_workers(1)
        workers = list(self.client.nthreads())[:4]
        # Reserving the workers once raises a clear error if one of them lacks dask-gang.
        with dask_gang.reserve(workers=workers, name="check", client=self.client) as gang:
            names = gang.run(lambda rank: printable(get_worker().name))
        self.names = dict(zip(workers, names, strict=True))
        print("Importing the trainers.", flush=True)
        imports = [
            self.client.submit(_import_trainers, f"on worker {worker}", workers=[worker])
            for worker in workers
        ]
        _import_trainers("here")
        self.client.gather(imports)
        # The processes of later gangs start with what this gang's ranks have imported.
        with self.reserve(workers, "imports") as gang:
            gang.run(lambda rank: _import_trainers("in a rank"))
        workers.sort(key=self.names.__getitem__)
        half = max(len(workers) // 2, 1)
        left, right = workers[:half], workers[half:] or workers
        first = _Training("xgb-1", "XGBoost", 3, left)
        runaway = _Training("runaway", "LightGBM", 12, right, rounds=10**6)
        later = [
            _Training("next", "LightGBM", 3, right),
            _Training("wide", "XGBoost", 4, workers),
            _Training("lgbm-2", "LightGBM", 6, left),
            _Training("xgb-2", "XGBoost", 6, right),
        ]
        print(
            f"Trainings on scikit-learn's digits data ({len(self.x)} rows, {len(self.x_test)} held "
            f"out) share {plural(len(workers), 'worker')}.\n"
            "Each gets all of its workers at once, or waits its turn and holds none.\n",
            flush=True,
        )
        self.zero = time.monotonic()
        threads = ThreadPoolExecutor(2 + len(later))
        try:
            # The trainers' native code prints as it connects, and ranks' output is shown here.
            with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
                running = [self.start(threads, first)]
                stopped = self.start(threads, runaway) if _HAS_PROCESSES else None
                running.append(self.start(threads, later[0]))
                running[0].result()
                if stopped is not None:
                    self.interrupt(runaway, stopped)
                running += [self.start(threads, training) for training in later[1:]]
                for future in running:
                    future.result()
        finally:
            threads.shutdown(wait=False)
        self.report([first, *later])
        self.detach(left)

    def start(self, threads: ThreadPoolExecutor, training: _Training) -> Future[None]:
        """Return once the training is in the queue, so that the trainings keep their order."""
        future = threads.submit(self.train, training)
        while not (future.done() or self.entry(training)):
            time.sleep(0.01)
        return future

    def entry(self, training: _Training) -> str | None:
        now = dask_gang.status(self.client)
        ours = (e for e in (*now.holders, *now.waiters) if self.client.id in (e.owner or ""))
        return next((e.id for e in ours if e.kind == "gang" and e.name == training.name), None)

    def interrupt(self, training: _Training, future: Future[None]) -> None:
        """End the training from outside. Its ranks are stopped just as after Ctrl-C."""
        while not (training.start or future.done()):
            time.sleep(0.01)
        if id := self.entry(training):
            story = f"would run for {training.rounds:,} rounds, and is interrupted"
            self.say(training, f"{story}; its workers drain until it stops")
            dask_gang.force_release(id, self.client)
        with suppress(dask_gang.LeaseLostError):
            future.result()

    def reserve(self, workers: list[str], name: str) -> dask_gang.Gang:
        return dask_gang.reserve(
            workers=workers, name=name, isolation=_ISOLATION, client=self.client
        )

    def train(self, training: _Training) -> None:
        self.say(training, f"asks for {self.show(training.workers)}")
        with self.reserve(training.workers, training.name) as gang:
            training.start = self.say(training, "has its workers, and trains")
            model = self.model(training, distributed=True).fit(*gang.distribute(self.x, self.y))
            training.end = self.say(training, "is done")
        training.score = self.accuracy(training, model)

    def model(self, training: _Training, *, distributed: bool) -> Any:
        import lightgbm
        import xgboost.dask
        from xgboost.collective import Config

        options: dict[str, Any] = {"n_estimators": training.rounds, "max_depth": training.depth}
        if training.library == "LightGBM":
            options.update(learning_rate=0.3, verbose=-1)
            if distributed:
                return lightgbm.DaskLGBMClassifier(client=self.client, **options)
            return lightgbm.LGBMClassifier(n_jobs=1, **options)
        if not distributed:
            return xgboost.XGBClassifier(n_jobs=1, **options)
        # If the cluster listens only on loopback, XGBoost's tracker must do so too.
        host = get_address_host(training.workers[0])
        tracker = Config(tracker_host_ip=host if host.startswith("127.") else None)
        model = xgboost.dask.DaskXGBClassifier(coll_cfg=tracker, **options)
        model.client = self.client
        return model

    def accuracy(self, training: _Training, model: Any) -> float:
        if training.library == "LightGBM":
            chances = model.booster_.predict(self.x_test)
        else:
            chances = model.get_booster().inplace_predict(self.x_test)
        return float((chances.argmax(axis=1) == self.y_test).mean())

    def say(self, training: _Training, text: str) -> float:
        with self._printing:
            now = time.monotonic() - self.zero
            print(f"{now:6.1f} s  {training.name:<9}{text}", file=self._out, flush=True)
        return now

    def show(self, workers: list[str]) -> str:
        return "workers " + ", ".join(self.names[worker] for worker in workers)

    def report(self, trainings: list[_Training]) -> None:
        timeline = dask_gang.timeline(self.client, last=time.monotonic() - self.zero)
        print(f"\nWho trained where and when\n\n{timeline}\n")
        rows = sorted(trainings, key=lambda training: training.start)
        local_models = [self.model(t, distributed=False).fit(self.x, self.y) for t in rows]
        alone = map(self.accuracy, rows, local_models)
        columns = [
            Column("", [t.name for t in rows]),
            Column("from", [f"{t.start:.1f} s" for t in rows], "number"),
            Column("to", [f"{t.end:.1f} s" for t in rows], "number"),
            Column("accuracy", [f"{t.score:.3f}" for t in rows], "number"),
            Column("one process", [f"{score:.3f}" for score in alone], "number"),
            Column("where", [self.show(t.workers) for t in rows]),
        ]
        print(*Table(columns).lines(), sep="\n")

    def detach(self, workers: list[str]) -> None:
        """Show a job that runs after its client has closed, crashes, and resumes."""

        def submit(client: Client, name: str, crash_round: int | None) -> dask_gang.Job[Any]:
            return dask_gang.submit_gang(
                _boost,
                self.x,
                self.y,
                crash_round,
                workers=workers,
                name=name,
                retries=1,
                isolation=_ISOLATION,
                detach=True,
                client=client,
            )

        print("\nA job that outlives its client\n", flush=True)
        assert self.client.scheduler is not None
        address, security = self.client.scheduler.address, self.client.security
        # The job is so short that it could end before its client does, unless its workers are held.
        with self.reserve(workers, "in-the-way"):
            with Client(address, security=security, set_as_default=False) as laptop:
                id = submit(laptop, "overnight", _CRASH_ROUND).id
            job = dask_gang.get_job(id, client=self.client)
            print(f"A second client has submitted {id} and closed. The job is {job.state}.")
        print("The first client finds it by that id, and waits for its result.", flush=True)
        first, booster = job.result()[0]
        for number, attempt in enumerate(job.attempts):
            story = (
                f"went on from round {first}'s checkpoint, and ended with round {len(job.reports)}"
            )
            print(f"  attempt {number}: {printable(attempt.reason or story)}")
        _, undisturbed = submit(self.client, "undisturbed", None).result()[0]
        chances = [model.inplace_predict(self.x_test) for model in (booster, undisturbed)]
        print(
            f"Its predictions differ from an undisturbed job's by at most "
            f"{abs(chances[0] - chances[1]).max():.6f}."
        )
