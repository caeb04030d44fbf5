"""A gang's ``rank.state`` is never lost without an error that says so."""

import os
import signal
import time

import pytest
from clusters import module_client, until
from distributed import Event
from processes import is_gone

from dask_gang import GangError, RankExitError, reserve

client = module_client(2)


def step(rank):
    rank.state["steps"] = rank.state.get("steps", 0) + 1
    return rank.state["steps"]


def kill_rank(gang, index):
    """Kill a rank's process between runs, and wait until all the gang's processes have gone."""
    pids = gang.run(lambda rank: os.getpid())
    os.kill(pids[index], signal.SIGKILL)
    until(lambda: all(map(is_gone, pids)))


def test_a_death_between_runs_fails_the_next_run_once(client, tmp_path):
    with reserve(2, isolation="process") as gang:
        for _ in range(2):
            assert [gang.run(step), gang.run(step)] == [[1, 1], [2, 2]]
            kill_rank(gang, 1)
            with pytest.raises(GangError, match=r"rank\.state was lost.*rank 1 .*SIGKILL"):
                gang.run(lambda rank: (tmp_path / "started").touch())
    assert not (tmp_path / "started").exists()


def test_a_run_that_races_with_a_death_fails_too(client):
    with reserve(2, isolation="process") as gang:
        gang.run(step)
        os.kill(gang.run(lambda rank: os.getpid())[1], signal.SIGKILL)
        with pytest.raises(GangError, match=r"rank\.state (was|is) lost"):
            gang.run(step)
        assert gang.run(step) == [1, 1]


def test_the_death_of_a_rank_without_a_state_loses_that_of_its_peer(client):
    with reserve(2, isolation="process") as gang:
        gang.run(lambda rank: rank.index == 0 and step(rank))
        kill_rank(gang, 1)
        with pytest.raises(GangError, match=r"rank\.state was lost"):
            gang.run(lambda rank: rank.barrier())


def test_a_gang_with_empty_states_goes_on_after_a_death(client):
    with reserve(2, isolation="process") as gang:
        gang.run(step)
        gang.run(lambda rank: rank.state.clear())
        kill_rank(gang, 0)
        assert gang.run(step) == [1, 1]


@pytest.mark.slow
@pytest.mark.parametrize("had_state", [True, False])
def test_a_death_within_a_run_is_told_by_that_run_alone(client, had_state):
    def crash(rank):
        step(rank)
        rank.barrier()
        if rank.index == 1:
            os._exit(3)
        rank.barrier()

    with reserve(2, isolation="process") as gang:
        if had_state:
            gang.run(step)
        with pytest.raises(RankExitError, match="code 3") as caught:
            gang.run(crash)
        assert "rank.state is lost" in str(caught.value) or not had_state
        assert gang.run(step) == [1, 1]


@pytest.mark.slow
def test_the_run_after_a_failed_one_can_build_the_states_anew(client):
    def fail(rank):
        if rank.index == 0:
            Event("busy").wait()
            raise ValueError("bad batch")
        Event("busy").set()
        time.sleep(300)

    with reserve(2, isolation="process") as gang:
        gang.run(step)
        with pytest.raises(ValueError, match="bad batch") as caught:
            gang.run(fail)
        assert "rank.state is lost" in caught.value.__notes__[-1]
        assert gang.run(step) == [1, 1]
        kill_rank(gang, 0)
        with pytest.raises(GangError, match=r"rank\.state was lost"):
            gang.run(step)


def test_errors_programs_and_inner_runs_lose_no_state(client):
    with reserve(1, isolation="process") as gang:
        gang.run(step)
        with pytest.raises(ZeroDivisionError):
            gang.run(lambda rank: 1 / 0)
        with pytest.raises(RankExitError) as caught:
            gang.launch(["sh", "-c", "exit 3"])
        assert "rank.state" not in str(caught.value)
        assert gang.run(lambda rank: gang.run(lambda inner: inner.index)) == [[0]]
        assert gang.run(step) == [2]
