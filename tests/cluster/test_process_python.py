"""A child is an ordinary Python: Dask works there, and so do its environment and the script."""

import logging
import os
import pickle
import resource
import sys
import threading
from contextlib import ExitStack

import distributed
import numpy as np
import psutil
import pytest
from cases import every
from clusters import module_client, until
from distributed import Client, get_client

from dask_gang import Pool, submit_gang
from dask_gang._hosting.processes import environment

client = module_client(1, threads_per_worker=2)


def in_child(function, *args, **options):
    [result] = submit_gang(function, *args, size=1, isolation="process", **options).result()
    return result


def tools():
    """Dask's client-side tools by name. Each returns True. They are pickled by value."""

    class Counter:
        count = 0

        def add(self):
            self.count += 1
            return self.count

    def futures():
        mapped = get_client().map(abs, [-1, -2])
        distributed.wait(mapped)
        distributed.fire_and_forget(mapped)
        completed = sorted(one.result() for one in distributed.as_completed(mapped))
        return completed == get_client().gather(mapped) == [1, 2]

    def scatter():
        one, many = get_client().scatter(7, broadcast=True), get_client().scatter([8, 9])
        return get_client().submit(sum, [one, *many]).result() == 24

    def collections():
        import dask.array
        import dask.bag

        total = dask.array.ones(4, chunks=2).persist().sum()
        bag = dask.bag.from_sequence([1, 2], npartitions=2).sum()
        where = dask.delayed(lambda: isinstance(distributed.get_worker(), distributed.Worker))()
        return dask.compute(total, bag, where) == (4, 3, True)

    def actors():
        counter = get_client().submit(Counter, actor=True).result()
        return counter.add().result() == counter.count == 1

    def locks():
        with distributed.Lock("lock"), distributed.MultiLock(["a", "b"]):
            return not distributed.Lock("lock").acquire(timeout=0.01)

    def semaphores():
        with (semaphore := pickle.loads(pickle.dumps(distributed.Semaphore(2)))):
            return semaphore.get_value() == 1

    def events():
        event = distributed.Event()
        get_client().submit(distributed.Event.set, event).result()
        return event.wait()

    def queues():
        (queue := distributed.Queue()).put(get_client().submit(int, "5"))
        return queue.get().result() == 5

    def variables():
        (variable := distributed.Variable()).set(get_client().scatter(6))
        return variable.get().result() == 6

    def datasets():
        get_client().publish_dataset(five=5, override=True)
        return get_client().get_dataset("five") == 5

    def executor():
        return get_client().get_executor().submit(abs, -3).result() == 3

    def run():
        return list(get_client().run(int).values()) == [0]

    def worker_client():
        with distributed.worker_client() as own:
            return own.submit(abs, -4).result() == 4

    def joblib_backend():
        import joblib

        large = np.ones(2000)  # The backend scatters it.
        with joblib.parallel_config(backend="dask"):
            return joblib.Parallel()(joblib.delayed(np.sum)(large) for _ in range(3)) == [2000] * 3

    found = {name: tool for name, tool in locals().items() if name != "Counter"}
    return {name: found[name] for name in sorted(found)}


@pytest.mark.parametrize("isolation", ["thread", "process"])
@pytest.mark.parametrize("name", every(3, tools()))
def test_dasks_tools(client, name, isolation):
    tool = tools()[name]
    assert submit_gang(lambda rank: tool(), size=1, isolation=isolation).result(30) == [True]


def test_threads_and_a_client_of_ones_own_reach_the_cluster(client):
    def work(rank):
        found = []
        thread = threading.Thread(target=lambda: found.append(get_client().submit(int).result()))
        thread.start()
        thread.join()
        with Client(distributed.get_worker().scheduler.address) as own:
            found.append(get_client() is own)
        return [*found, get_client().status]

    assert in_child(work) == [0, True, "running"]


@pytest.mark.slow
def test_the_environment_is_that_of_a_fresh_interpreter(client, tmp_path, monkeypatch):
    def work(rank):
        import pyarrow
        import version

        return version.OWNER, pyarrow.COLOUR, os.getpid() == pyarrow.PID

    for owner in ("worker", "user"):
        (tmp_path / owner).mkdir()
        (tmp_path / owner / "version.py").write_text(f"OWNER = {owner!r}")
    library = "import os; COLOUR, PID = os.environ['COLOUR'], os.getpid()"
    (tmp_path / "user/pyarrow.py").write_text(library)
    monkeypatch.syspath_prepend(tmp_path / "worker")
    env = {"PYTHONPATH": str(tmp_path / "user"), "COLOUR": "red"}
    assert in_child(work, env=env)[:2] == ("user", "red")
    assert in_child(work, env=env) == ("user", "red", False)
    assert in_child(work, env={**env, "COLOUR": "blue"})[:2] == ("user", "blue")


def test_which_variables_need_another_template(monkeypatch):
    monkeypatch.setenv("MKL_NUM_THREADS", "1")
    plain = environment.for_child({}, {})
    monkeypatch.setenv("KMP_INIT_AT_FORK", "FALSE")
    assert environment.for_child({"CUDA_VISIBLE_DEVICES": "3"}, {}).key == plain.key
    assert environment.for_child({}, {"KMP_INIT_AT_FORK": "TRUE"}).key != plain.key
    for given, threads in [({}, "2"), ({"MKL_NUM_THREADS": "3"}, "3")]:
        env = environment.for_child({}, {"OMP_NUM_THREADS": "2", **given})
        assert env.variables["MKL_NUM_THREADS"] == threads
    monkeypatch.setenv("ANYTHING", "else")
    assert environment.for_child({}, {}).key != plain.key


@pytest.mark.slow
def test_a_template_imports_only_vetted_modules_and_is_not_forked_with_cuda(client, tmp_path):
    def load(rank, name):
        before = sorted(one for one in sys.modules if one.partition(".")[0] in ("torch", "scipy"))
        __import__(name)
        return before

    for file in ("scipy/__init__", "scipy/sparse", "scipy/unvetted", "torch/cuda"):
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / f"{file}.py").write_text("is_initialized = lambda: True")
    (tmp_path / "torch/__init__.py").write_text("import torch.cuda")
    names = ["scipy.unvetted", "scipy.sparse", "torch", "os"]
    seen = [in_child(load, name, env={"PYTHONPATH": str(tmp_path)}) for name in names]
    assert seen == [[], [], ["scipy", "scipy.sparse"], []]


def test_the_standard_pickler_finds_the_scripts_classes_and_functions(client):
    script = {"__name__": "__main__"}
    exec("def relu(x): pass\nclass Model:\n    def __init__(self): self.f = relu", script)
    model = script["Model"]

    def work(rank):
        copy = pickle.loads(pickle.dumps(model()))
        return type(copy) is model, copy.f.__name__

    assert in_child(work) == (True, "relu")


def test_the_callers_log_levels_hold(client, capsys, caplog):
    def work(_):
        for name in ("loud", "plain", "quiet"):
            logging.getLogger(name).debug("%s debug", name)
            logging.getLogger(name).info("%s info", name)

    caplog.set_level(logging.INFO)
    caplog.set_level(logging.DEBUG, "loud")
    caplog.set_level(logging.ERROR, "quiet")
    in_child(work)
    with Pool(type("Model", (), {"work": work}), isolation="process") as pool:
        pool.submit("work").result()
    lines = [line.partition("] ")[2] for line in capsys.readouterr().err.splitlines()]
    assert [line for line in lines if line.startswith(("loud", "plain", "quiet"))] == [
        *["loud debug", "loud info", "plain info"] * 2
    ]


def test_a_worker_with_many_descriptors_starts_children(client):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
        for _ in range(1100):
            stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        assert in_child(lambda rank: os.environ["NEW"], env={"NEW": "template"}) == "template"


@pytest.mark.parametrize("length", [1000, 2**18])
def test_an_actor_keeps_no_descriptor_and_no_mapping_for_its_arrays(client, length):
    class Buffer:
        rows = ()

        def keep(self, *rows):
            self.rows = (*self.rows, *rows) if rows else ()
            for row in rows:
                row += 1
            own = psutil.Process()
            mappings = sum(
                "dask-gang" in one.path
                for one in own.memory_maps(grouped=False)
                if "memfd" in one.path
            )
            return own.num_fds(), sum(row[-1] for row in self.rows), mappings

    with Pool(Buffer, isolation="process") as pool:
        rows = client.scatter([np.full(length, n) for n in range(5)])
        seen = [pool.submit("keep", row).result() for row in rows]
        assert seen[-1][:2] == (seen[0][0], 15)
        until(lambda: pool.submit("keep").result()[2] == 0)
