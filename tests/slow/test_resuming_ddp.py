"""Real DDP over gloo, which has to end with the same weights whatever happens on the way."""

import signal
import time

import pytest
from clusters import module_client, other_client, until
from ddp import EPOCHS, train
from distributed import Event
from leases import is_empty, kill

from dask_gang import StalledError, status, submit_gang

shared = module_client(3, processes=True)


@pytest.fixture
def client(shared):
    until(is_empty)
    shared.wait_for_workers(3)
    return shared


@pytest.fixture(scope="module")
def undisturbed(shared):
    future = submit_gang(train, size=3)
    weights = future.result()
    assert weights == [weights[0]] * 3
    assert len(future.reports) == EPOCHS
    assert future.reports[-1]["loss"] < future.reports[0]["loss"] / 2
    return weights, future.reports


@pytest.mark.parametrize("isolation", ["thread", "process"])
def test_a_worker_is_killed_in_the_middle_of_an_epoch(client, undisturbed, isolation):
    future = submit_gang(train, isolation, size=3, retries=1, isolation=isolation)
    assert Event(f"{isolation} reached").wait(120)
    kill(client, status().holders[0].names[1])
    assert (future.result(), future.reports) == undisturbed
    assert future.checkpoint["attempts"] == [0, 0, 0, 1, 1, 1]


def test_the_client_is_killed_and_started_again(client, undisturbed, tmp_path):
    program = f"""
        import dask_gang, ddp
        options = dict(size=3, path={str(tmp_path)!r}, isolation="process")
        dask_gang.submit_gang(ddp.train, "client", **options).result()
    """
    with other_client(client, program) as first:
        assert Event("client reached").wait(120)
        first.send_signal(signal.SIGKILL)
        first.wait()
    seen = []
    future = submit_gang(train, size=3, path=tmp_path, resume=True, on_report=seen.append)
    assert (future.result(), future.reports) == undisturbed
    assert [report["epoch"] for report in seen] == [3, 4, 5]


@pytest.mark.parametrize("isolation", ["thread", "process"])
def test_a_stall_names_the_rank_that_the_others_wait_for_in_torch(client, isolation):
    def hang_here(rank):
        while not rank.cancelled:
            time.sleep(0.01)

    def work(rank):
        import torch

        with rank.torch_group():
            for _ in range(30):  # For longer than the limit, there are only torch's collectives.
                torch.distributed.all_reduce(torch.ones(1))
                time.sleep(0.15)
            if rank.index == 2:
                rank.report({})
                hang_here(rank)
                return
            torch.distributed.all_reduce(torch.ones(1))

    with pytest.raises(StalledError, match="hang_here") as caught:
        submit_gang(work, size=3, stall_timeout=3, isolation=isolation).result()
    assert caught.value.ranks == [2]
    assert "all_reduce" in caught.value.stacks[0]
