"""Each framework trains the model of one process on a gang, also after a SIGKILL."""

import functools
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from datetime import timedelta
from unittest import mock

import frameworks
import numpy as np
import psutil
import pytest
from clusters import TESTS, module_client, start_cluster, until
from distributed import Client
from filelock import FileLock

from dask_gang import GangError, reserve, submit_gang
from dask_gang.trials import ASHA, TrialRunner

PATH = f"{TESTS}{os.pathsep}{TESTS.parent}"
REPORTS = {"lightning": 3, "transformers": 5, "accelerate": 3, "fsdp": 3, "jax": 3}


client = module_client(2)


@functools.cache
def alone(name):
    return getattr(frameworks, name)()


def check(name, results, reports):
    for weights in results:
        np.testing.assert_allclose(weights, alone(name), atol=1e-5)
    assert len(reports) == REPORTS[name]
    assert reports[-1]["loss"] < reports[0]["loss"]


def test_undisturbed_and_one_after_another_in_the_same_processes(client):
    def in_group(rank, name):
        with rank.torch_group():
            return getattr(frameworks, name)(rank)

    with reserve(2, isolation="process") as gang:
        for name in ("lightning", "transformers", "accelerate"):
            check(name, gang.run(in_group, name), gang.reports)
        for name in ("fsdp", "jax", "jax"):
            check(name, gang.run(getattr(frameworks, name)), gang.reports)
        with pytest.raises(RuntimeError, match=r"separate model.* each rank"):
            gang.run(frameworks.lightning, plain=True)
        with pytest.raises(RuntimeError, match=r"Fabric .*separate model"):
            gang.run(lambda rank: __import__("lightning").Fabric().setup(frameworks.network()))


def test_lightning_takes_ddp_in_any_form_and_refuses_a_lone_fabric(client):
    def train(rank):
        import lightning
        import lightning_fabric
        from lightning.pytorch.strategies import DDPStrategy

        from dask_gang.lightning import Trainer

        for library in (lightning, lightning_fabric):
            with pytest.raises(RuntimeError, match=r"Fabric .*separate model"):
                library.Fabric().setup_module(frameworks.network())
        with mock.patch.dict(os.environ, LOCAL_WORLD_SIZE="1"):  # As if hosts were unequal.
            strategy = Trainer(strategy=DDPStrategy(), logger=False).strategy
            strategy.cluster_environment.validate_settings(num_devices=1, num_nodes=1)
            assert strategy.distributed_sampler_kwargs["num_replicas"] == 2
        return frameworks.lightning(strategy="ddp_spawn")

    with reserve(2, isolation="process") as gang:
        check("lightning", gang.run(train), gang.reports)


def test_a_language_model_is_that_of_one_process_and_spares_a_folder_in_use(client, tmp_path):
    expected = frameworks.language_model(None, tmp_path / "alone")
    with reserve(2, isolation="process") as gang:
        for name in ("free", "taken"):
            with FileLock(tmp_path / "taken" / ".dask-gang-lock"):
                results = gang.run(frameworks.language_model, tmp_path / name)
            np.testing.assert_allclose(results, [expected] * 2, atol=1e-5)
            assert (gang.checkpoint / "model.safetensors").exists()
    assert (tmp_path / "free" / "checkpoint-2").exists()
    assert not (tmp_path / "taken" / "checkpoint-2").exists()
    assert len(list(tmp_path.glob("taken/run-*/checkpoint-2"))) == 1


def test_the_trainer_does_not_resume_without_its_optimiser(client, tmp_path):
    def train(rank):
        frameworks.language_model(rank, tmp_path, save_only_model=True)
        raise OSError("once")

    with pytest.raises(GangError, match="save_only_model"):
        submit_gang(train, size=1, retries=1, isolation="process").result()


@pytest.mark.parametrize("name", ["transformers", "accelerate", "jax"])
def test_a_function_resumes_after_a_sigkill(client, name):
    function = getattr(frameworks, name)
    job = submit_gang(function, os.getpid, size=2, retries=1, isolation="process")
    check(name, job.result(), job.reports)
    assert len(job.attempts) == 2


@pytest.mark.parametrize("name", ["lightning", "transformers"])
def test_a_preempted_function_gives_way_at_a_checkpoint(client, name):
    options = {"size": 2, "isolation": "process", "preemptible": True, "priority": -1}
    job = submit_gang(getattr(frameworks, name), "wait", **options)
    until(lambda: job.reports)
    with Client(client.scheduler.address, set_as_default=False) as urgent:
        with reserve(2, priority=5, client=urgent, timeout=20):  # It is less than the grace.
            pass
    check(name, job.result(), job.reports)
    assert len(job.attempts) == 2


def test_a_lightning_script_resumes_after_a_sigkill(client, tmp_path):
    source = (
        "import os, numpy, frameworks\n"
        "numpy.save(os.environ['RANK'], frameworks.lightning(victim=os.getpid))"
    )
    options = {"cwd": tmp_path, "env": {"PYTHONPATH": PATH}}
    job = submit_gang(["python", "-c", source], size=2, retries=1, **options)
    job.result()
    check("lightning", [np.load(tmp_path / f"{rank}.npy") for rank in range(2)], job.reports)
    assert len(job.attempts) == 2


def test_fsdp_resumes_on_fewer_ranks_after_the_loss_of_a_worker():
    with start_cluster(1) as cluster, Client(cluster) as client:
        words = (
            f"dask worker {cluster.scheduler_address} --host 127.0.0.1 --no-nanny --no-dashboard"
        )
        env = {**os.environ, "PYTHONPATH": PATH}
        with subprocess.Popen([sys.executable, "-m", *words.split()], env=env) as worker:
            try:
                client.wait_for_workers(2)
                options = {"size": 2, "min_size": 1, "retries": 1, "isolation": "process"}
                job = submit_gang(frameworks.fsdp, functools.partial(int, worker.pid), **options)
                check("fsdp", job.result(), job.reports)
            finally:
                worker.kill()
    assert [len(attempt.workers) for attempt in job.attempts] == [2, 1]


@pytest.mark.parametrize(("name", "workers"), [("lightning", 2), ("transformers", 1)])
def test_asha_stops_the_worse_trial(client, name, workers):
    def function(config, trial):
        train = getattr(frameworks, name)
        trial.run(train, **config) if workers > 1 else train(trial, **config)

    runner = TrialRunner(
        function,
        metric="loss",
        search=[{"rate": 0.05}, {"rate": 0}],
        policy=ASHA(min_steps=2, reduction_factor=2),
        workers_per_trial=workers,
        workers=None if workers > 1 else [0],
        isolation="process",
    )
    runner.run()
    assert [len(trial.results) for trial in runner.trials] == [REPORTS[name], 2]
    assert (runner.best.checkpoint / "dask-gang-fit").exists()


def test_on_threads_the_glue_says_what_it_needs(client):
    with reserve(2) as gang:
        for function in (frameworks.lightning, frameworks.jax):
            with pytest.raises(GangError, match='isolation="process"'):
                gang.run(function)


def test_a_thread_has_the_variables_within_torch_group():
    def seen(rank):
        with rank.torch_group():
            inside = os.environ["RANK"], os.environ["WORLD_SIZE"]
        return *inside, os.environ.get("RANK")

    with start_cluster(2, processes=True) as cluster, Client(cluster), reserve(2) as gang:
        assert gang.run(seen) == [("0", "2", None), ("1", "2", None)]


def test_stores_listen_on_the_workers_address_and_have_their_timeout(client):
    def own_group(rank):
        import torch.distributed as dist

        dist.init_process_group("gloo")
        found = psutil.Process().net_connections()
        dist.barrier()
        dist.destroy_process_group()
        return {one.laddr.ip for one in found if one.status == "LISTEN"}

    def timeout(rank):
        import torch.distributed as dist

        with rank.torch_group(timeout=timedelta(hours=2)):
            return dist.distributed_c10d._get_default_store().timeout

    with reserve(2, isolation="process") as gang:
        for _ in range(2):
            assert gang.run(own_group) == [{"127.0.0.1"}] * 2
        assert gang.run(timeout) == [timedelta(hours=2)] * 2


ACROSS_HOSTS = """
import sys, frameworks, numpy
from distributed import Client
from dask_gang import reserve

with Client("tcp://192.0.2.1:8786") as client:
    client.wait_for_workers(3, timeout=60)
    with reserve(3, isolation="process") as gang:
        results = {name: gang.run(getattr(frameworks, name)) for name in ("jax", "lightning")}
numpy.savez(sys.argv[1], **results)
"""


@pytest.mark.skipif(
    sys.platform != "linux" or os.geteuid() != 0 or not shutil.which("ip"),
    reason="network namespaces need Linux, root and iproute2",
)
def test_hosts_with_unequal_ranks_and_a_name_that_is_loopback(tmp_path):
    """The namespaces have no way out, and in neither does the host's name lead to the other."""
    one, two = (f"dask-gang-{os.getpid()}-{name}" for name in ("one", "two"))
    env = {**os.environ, "PYTHONPATH": PATH}
    del env["GLOO_SOCKET_IFNAME"]

    def ip(command):
        subprocess.run(["ip", *command.split()], check=True)

    def python(host, *words):
        return ["ip", "netns", "exec", host, sys.executable, *words]

    with ExitStack() as stack:
        for host in (one, two):
            ip(f"netns add {host}")
            stack.callback(ip, f"netns delete {host}")
        ip(f"-n {one} link add wire type veth peer name wire netns {two}")
        for number, host in enumerate((one, two), 1):
            ip(f"-n {host} address add 192.0.2.{number}/24 dev wire")
            ip(f"-n {host} link set dev wire up")
            ip(f"-n {host} link set dev lo up")
        worker = "worker tcp://192.0.2.1:8786 --no-nanny --no-dashboard --memory-limit 0 --host"
        commands = [
            (one, "scheduler --no-dashboard --host 192.0.2.1"),
            (two, f"{worker} 192.0.2.2"),
        ]
        for host, command in [*commands, *[(one, f"{worker} 192.0.2.1")] * 2]:
            process = subprocess.Popen(python(host, "-m", "dask", *command.split()), env=env)
            stack.callback(stack.enter_context(process).kill)
        program = python(one, "-c", ACROSS_HOSTS, tmp_path / "weights")
        subprocess.run(program, env=env, check=True, timeout=200)
    with np.load(tmp_path / "weights.npz") as results:
        for name in ("jax", "lightning"):
            np.testing.assert_allclose(results[name], [alone(name)] * 3, atol=1e-5)
