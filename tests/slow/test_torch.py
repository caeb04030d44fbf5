import gc
import threading
import time
import weakref
from contextlib import suppress
from datetime import timedelta

import pytest
from clusters import PATIENCE, module_client, start_cluster, until
from distributed import Client, Event
from leases import is_empty, kill

from dask_gang import GangError, WorkerLostError, reserve, submit_gang

client = module_client(4, processes=True)


def train(seed, rank=None, each_step=lambda step: None):
    import torch

    torch.manual_seed(seed)
    model = torch.nn.Linear(3, 1).double()
    x = torch.randn(40, 3).double()
    y = x.sum(1, keepdim=True)
    forward = model
    if rank is not None:
        x, y = x[rank.index :: rank.size], y[rank.index :: rank.size]
        forward = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(10):
        each_step(step)
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(forward(x), y).backward()
        optimizer.step()
    return model.weight.flatten().tolist()


def work(rank, seed, each_step=lambda rank, step: None):
    with rank.torch_group():
        return train(seed, rank, lambda step: each_step(rank, step))


def test_two_trainings_at_once_match_single_processes(client):
    def meeting(seed):
        def each_step(rank, step):
            Event(f"step-{seed}-{step}").set()
            assert Event(f"step-{1 - seed}-{step}").wait(timeout=200)

        return each_step

    futures = [submit_gang(work, seed, meeting(seed), size=2) for seed in (0, 1)]
    for seed, future in enumerate(futures):
        assert future.result() == [pytest.approx(train(seed))] * 2


def test_error_wakes_the_peers_in_gloo_and_the_workers_serve_again(client):
    def fail(rank, step):
        if (rank.index, step) == (1, 3):
            raise FloatingPointError("the cause")

    with reserve(2) as gang:
        with pytest.raises(FloatingPointError, match="the cause"):
            gang.run(work, 0, fail)
        assert gang.run(work, 0) == [pytest.approx(train(0))] * 2


def test_rank_that_leaves_early_is_named(process_client):
    """The workers are new, since only their first DDP model imports further parts of torch."""

    def uneven(rank):
        import torch

        with rank.torch_group():
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
            for _ in range(4 - rank.index):
                model(torch.ones(1)).backward()

    with pytest.raises(RuntimeError) as caught:
        submit_gang(uneven, size=2).result()
    assert "rank 1 on" in caught.value.__notes__[-1]


def test_death_is_reported_instead_of_gloos_error(client):
    def wait_for_death(rank, step):
        if (rank.index, step) == (0, 3):
            Event("doomed").set()
            Event("never").wait()

    gang = reserve(2).acquire()
    with gang.use():
        future = submit_gang(work, 0, wait_for_death)
    Event("doomed").wait()
    kill(client, gang.workers[0])
    with pytest.raises(WorkerLostError, match=gang.workers[0]):
        future.result()
    until(is_empty)
    assert gang.workers[1] in client.nthreads(), "the survivor stopped without a restart"


def test_ranks_that_share_a_process():
    with start_cluster(2) as cluster, Client(cluster):
        with pytest.raises(GangError, match="process of its own"):
            submit_gang(work, 0).result()
        until(is_empty)
        assert submit_gang(work, 0, size=1).result() == [pytest.approx(train(0))]


def test_a_failed_start_on_one_rank_leaves_its_peers_and_its_worker_usable(client):
    def start(rank, culprit):
        with rank.torch_group("no-such-backend" if rank.index == culprit else "gloo"):
            pass

    client.wait_for_workers(4)
    workers = sorted(client.nthreads())[:2]
    for culprit in (0, 1):
        with pytest.raises(Exception, match=r"(?i)backend"):
            submit_gang(start, culprit, workers=workers).result()
        until(is_empty)
    # Its keys are named by a count that a failed start raises. This has raised it on one worker.
    with pytest.raises(RuntimeError, match="NCCL"):
        submit_gang(lambda rank: rank.torch_group("nccl").__enter__(), workers=workers[0]).result()
    assert submit_gang(work, 0, workers=workers).result() == [pytest.approx(train(0))] * 2


def outlive_the_group(rank, ending):
    """Free a DDP model after its block, just when one of gloo's threads needs the GIL."""
    import torch
    import torch.distributed as dist

    def on_gloos_thread(_):
        is_freed.wait()
        time.sleep(0.5)  # Freeing the model's tensors lets go of the GIL before the group's turn.

    is_freed = threading.Event()
    with suppress(ZeroDivisionError), rank.torch_group():
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        gc.collect()  # The first model's imports leave garbage that refers to it.
        weakref.finalize(model, is_freed.set)
        if rank.index == 0:
            summing = dist.all_reduce(torch.ones(1), async_op=True)
            summing.get_future().then(on_gloos_thread)
            del summing
        rank.barrier()
        if rank.index == 1:
            dist.all_reduce(torch.ones(1))
        rank.barrier()
        if ending in ("cycle", "error"):
            model.__dict__["itself"] = model
            del model
        if ending == "error":
            raise ZeroDivisionError
    if ending in ("another block", "error"):
        with rank.torch_group():
            model = None
    return rank.index


@pytest.mark.parametrize("ending", ["return", "cycle", "another block", "error"])
def test_a_model_that_outlives_its_group_does_not_freeze_the_process(client, ending):
    with reserve(2, isolation="process") as gang:
        assert gang.run(outlive_the_group, ending) == [0, 1]
        assert gang.run(lambda rank: (gc.collect(), rank.index)[1]) == [0, 1]


def test_a_rank_that_leaves_early_with_a_model_wakes_its_peers_before_it_returns(client):
    def fit(rank):
        import torch

        with rank.torch_group(timeout=timedelta(seconds=PATIENCE)):
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
            gc.collect()
            for _ in range(4 - rank.index):
                model(torch.ones(1)).backward()

    with reserve(2) as gang, pytest.raises(RuntimeError, match="gloo") as caught:
        gang.run(lambda rank: rank.allgather(fit(rank)))
    assert "Timed out" not in str(caught.value)
