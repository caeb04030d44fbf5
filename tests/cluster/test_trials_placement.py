"""The executor and the placement manager: reuse, requests, sharing, and trials on gangs."""

from concurrent.futures import ThreadPoolExecutor

import dask
import pytest
import trainables
from clusters import start_cluster, until
from distributed import Client, get_client, get_worker
from trainables import Bare, Located, Walk, is_free, notices, seeds, step_until, walk

import dask_gang
from dask_gang import reserve
from dask_gang._hosting.actor import Actor
from dask_gang.trials import Trainable, TrialRunner, _engine

lab = trainables.lab


@pytest.fixture
def client(shared_client):
    return shared_client


def test_reset_replaces_setup(client, lab, caplog):
    runner = TrialRunner(Walk, metric="loss", max_steps=2, search=seeds(30))
    runner.run()
    assert lab.count("setup") == lab.count("cleanup") <= 4
    assert lab.count("setup") + lab.count("reset") == 30
    assert [trial.results for trial in runner.trials] == [walk(seed, 2) for seed in range(30)]
    assert not notices(caplog)


class Declines(Bare):
    def reset(self, config):
        return False


class Raises(Bare):
    def reset(self, config):
        self.random = None
        raise RuntimeError("half reset")


@pytest.mark.parametrize(
    ("trainable", "reuse", "notice"),
    [
        (Bare, True, "Bare.reset() is not defined"),
        (Declines, True, "Declines.reset() returned False"),
        (Raises, True, "Raises.reset() raised RuntimeError: half reset"),
        (Walk, False, None),
    ],
)
def test_without_a_reset_each_trial_gets_a_fresh_actor(
    client, lab, caplog, trainable, reuse, notice
):
    runner = TrialRunner(trainable, metric="loss", max_steps=2, search=seeds(9), reuse_actors=reuse)
    runner.run()
    assert (lab.count("setup"), lab.count("cleanup"), lab.count("reset")) == (9, 9, 0)
    assert [trial.results for trial in runner.trials] == [walk(seed, 2) for seed in range(9)]
    assert [text.split(",")[0] for text in notices(caplog)] == ([notice] if notice else [])


def test_a_failing_cleanup_is_only_a_notice(client, lab, caplog):
    lab.faults["cleanup",].append(OSError("busy"))
    runner = TrialRunner(Walk, metric="loss", max_steps=1, search=seeds(1))
    runner.run()
    assert notices(caplog) == ["Walk.cleanup() raised OSError: busy"]
    assert runner.trials[0].status == "TERMINATED" and is_free(client)


def test_requests_follow_the_trials_that_wait(client, lab):
    def waiting():
        return len(dask_gang.status(client).waiters)

    blocker = reserve().acquire()
    runner = TrialRunner(Walk, metric="loss", max_steps=1, max_resource_requests=3, client=client)
    trials = [runner.add_trial(config) for config in seeds(5)]
    with ThreadPoolExecutor() as threads:
        running = threads.submit(runner.run)
        until(lambda: waiting() == 3)
        assert dask_gang.status(client).waiters[0].name.startswith("Walk trials")
        for trial, expected in zip(trials, [3, 3, 2, 1, 0], strict=True):
            runner.stop_trial(trial)
            until(lambda n=expected: waiting() == n)
        running.result()
    blocker.release()
    assert not lab.visits and is_free(client)


def test_a_search_is_drawn_only_as_far_as_needed(client, lab):
    endless = ({"seed": seed} for seed in range(10**9))
    with TrialRunner(Walk, metric="loss", search=endless, max_resource_requests=2) as runner:
        step_until(runner, lambda: sum(len(trial.results) for trial in runner.trials) > 100)
        assert len(runner.trials) <= 4 + 2


def test_a_gang_is_given_back_when_no_trial_of_its_shape_remains(client, lab):
    runner = TrialRunner(Walk, metric="loss", max_steps=2)
    gate = lab.gates["step", 0, 2]
    runner.add_trial({"seed": 0})
    wide = runner.add_trial({"seed": 1}, workers=3)
    step_until(runner, lambda: wide.status == "TERMINATED" and runner.trials[0].results)
    until(lambda: [len(holder.names) for holder in dask_gang.status(client).holders] == [1])
    gate.open()
    runner.run()


def test_other_users_are_not_starved(client, lab):
    endless = ({"seed": seed} for seed in range(10**9))
    runner = TrialRunner(Walk, metric="loss", max_steps=1, search=endless, client=client)
    with ThreadPoolExecutor() as threads:
        running = threads.submit(runner.run)
        try:
            until(lambda: lab.count("setup") == 4)
            with reserve(4, timeout=60):
                steps = lab.count("step")
            until(lambda: lab.count("step") > steps)
        finally:
            runner.close()
        with pytest.raises(dask_gang.GangError, match="closed"):
            running.result()


def test_a_runner_that_is_not_stepped_gives_up_its_cached_gangs(client, lab):
    runner = TrialRunner(Walk, metric="loss", max_steps=1, workers_per_trial=4)
    first, second = (runner.add_trial(config) for config in seeds(2))
    step_until(runner, lambda: first.status == "TERMINATED")
    with reserve(1, timeout=60):
        assert second.status == "PENDING"
    runner.run()
    assert second.results == walk(1, 1)


def test_two_runners_share_a_cluster(client, lab):
    runners = [
        TrialRunner(Walk, metric="loss", max_steps=2, search=seeds(10), workers_per_trial=size)
        for size in (1, 3)
    ]
    with ThreadPoolExecutor() as threads:
        list(threads.map(TrialRunner.run, runners))
    for runner in runners:
        assert [trial.results for trial in runner.trials] == [walk(s, 2) for s in range(10)]


def test_a_trial_may_have_its_own_workers_and_resources(lab):
    with start_cluster(3) as cluster, Client(cluster) as client:
        special = cluster.workers[2]
        client.sync(special.set_resources, GPU=1)
        runner = TrialRunner(Located, metric="loss", max_steps=1, search=seeds(6))
        wide = runner.add_trial({"seed": 0}, workers=3)
        gpu = runner.add_trial({"seed": 0}, resources={"GPU": 1})
        runner.run()
        assert len(wide.results[0]["gang"]) == 3
        assert gpu.results[0]["gang"] == [special.address]
        assert {len(trial.results[0]["gang"]) for trial in runner.trials[2:]} == {1}


def here(_):
    return get_worker().address


class OnAGang(Walk):
    def step(self):
        client = get_client()
        return {
            "loss": 0,
            "members": list(self.gang.workers),
            "ranks": self.gang.run(lambda rank: (get_worker().address, rank.allreduce(1))),
            "tasks": client.gather(client.map(here, range(8), pure=False)),
        }


def test_a_step_works_on_its_own_gang(client, lab):
    runner = TrialRunner(OnAGang, metric="loss", max_steps=2, search=seeds(6), workers_per_trial=2)
    runner.run()
    assert lab.count("setup") <= 2
    for trial in runner.trials:
        assert trial.error is None
        for result in trial.results:
            assert result["ranks"] == [(address, 2) for address in result["members"]]
            assert set(result["tasks"]) <= set(result["members"])


class Spawns(Trainable):
    def step(self):
        children = dask_gang.gather([dask_gang.spawn(here, n) for n in range(8)])
        return {"loss": 0, "members": list(self.gang.workers), "children": children}


def test_a_step_spawns_on_its_own_gang(client):
    runner = TrialRunner(Spawns, metric="loss", max_steps=1, search=[{}] * 4, workers_per_trial=2)
    runner.run()
    for trial in runner.trials:
        assert trial.error is None
        assert set(trial.results[0]["children"]) <= set(trial.results[0]["members"])


class Sums(Trainable):
    def step(self):
        return {"loss": sum(self.config["data"])}


def test_futures_in_a_configuration_arrive_as_values(client, tmp_path):
    config = {"data": client.submit(list, range(5))}
    runner = TrialRunner(Sums, metric="loss", max_steps=1, search=[config])
    runner.run()
    assert runner.best.score == 10
    with pytest.raises(TypeError, match=r"cannot keep .*Dask futures"):
        TrialRunner(Sums, metric="loss", path=tmp_path).add_trial(config)


def test_a_gang_is_kept_if_the_other_user_was_served_meanwhile(client, lab):
    gate = lab.gates["step", 0, 1]
    runner = TrialRunner(Walk, metric="loss", max_steps=1, workers_per_trial=4)
    first, _ = (runner.add_trial(config) for config in seeds(2))
    runner.start_trial(first)
    with pytest.raises(TimeoutError):
        reserve(1, timeout="50ms").acquire()
    gate.open()
    runner.run()
    assert lab.count("setup") == 1


def test_a_cleanup_that_hangs_does_not_keep_a_closed_runner_s_workers(
    fresh_client, lab, monkeypatch, caplog
):
    gate = lab.gates["cleanup",]
    runner = TrialRunner(Walk, metric="loss", search=seeds(1))
    step_until(runner, lambda: runner.best)
    runner.stop_trial(runner.best)
    gate.wait()
    monkeypatch.setattr(_engine, "_SHORT_WAIT", 0)
    with dask.config.set({"gang.drain.grace": "10ms"}):
        runner.close()
    assert not caplog.text.count("cleanup() raised")  # As it would if the gate had timed out.
    gate.open()
    until(lambda: is_free(fresh_client))


@pytest.mark.parametrize(("losses", "status"), [(2, "TERMINATED"), (99, "ERROR")])
def test_workers_lost_before_a_trial_began_are_not_its_failure(
    fresh_client, lab, monkeypatch, losses, status
):
    create, left = Actor.create, list(range(losses))

    async def create_on_a_lost_worker(fresh_client, address, *args, **kwargs):
        if left:
            left.pop()
            address = "a worker that has left"
        return await create(fresh_client, address, *args, **kwargs)

    monkeypatch.setattr(Actor, "create", create_on_a_lost_worker)
    runner = TrialRunner(Walk, metric="loss", max_steps=1, search=seeds(1))
    runner.run()
    assert runner.trials[0].status == status
