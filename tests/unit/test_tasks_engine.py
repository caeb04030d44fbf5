"""The task engine's rules for slots, order and cancellation, on real carriers without a cluster."""

import asyncio
import queue
import threading

import pytest
from clusters import until

from dask_gang._errors import GangError
from dask_gang._runtime.waiting import block
from dask_gang._tasks.carrier import FiberState
from dask_gang._tasks.engine import Engine
from dask_gang._tasks.handle import Handle
from dask_gang._tasks.job import Job, current_job
from dask_gang._tasks.trees import DirectTree


class Bench:
    """An engine, and a parent for the jobs of one test."""

    def __init__(self, slots=1, patience=float("inf")):
        self.engine = Engine(slots, carriers=slots + 1, patience=patience)
        self.tree = DirectTree(self.engine)
        self.top = Job(self.tree)
        self.log = []
        self.gates = []

    def job(self, fn=object, *args, parent=None):
        """A job that is not queued. If it never is, it serves as an event for others."""
        job = Job(self.tree, parent or self.top, fn, (args, {}))
        job.parent.adopt(job)
        return job

    def child(self, fn, *args, parent=None, priority=0):
        job = self.job(fn, *args, parent=parent)
        job.priority = priority
        self.tree.start(job)
        return job

    def root(self, name, urgent=False):
        job = self.job(self.log.append, name)
        job.on_stop = lambda: None
        self.engine.add_root(job, urgent=urgent)
        return job

    def gate(self):
        self.gates.append(threading.Event())
        return self.gates[-1]

    def occupy(self):
        """Keep one slot and its carrier busy until the returned function is called."""
        gate = self.gate()
        assert self.child(gate.wait, 30).state is FiberState.RUNNING
        return gate.set

    def parked(self, fn, *args, parent=None):
        job = self.child(fn, *args, parent=parent)
        until(lambda: job.state is FiberState.PARKED)
        return job

    def drain(self):
        until(lambda: not self.engine.is_active())
        assert self.engine.running == self.engine.load() == 0
        return self.log


@pytest.fixture
def bench(request):
    bench = Bench(**getattr(request, "param", {}))
    yield bench
    threads = [carrier.thread for carrier in bench.engine.carriers]
    for gate in bench.gates:
        gate.set()
    bench.top.finish()
    bench.engine.close()
    until(lambda: not any(thread.is_alive() for thread in threads))


def engine_with(**options):
    return pytest.mark.parametrize("bench", [options], indirect=True)


def result(job):
    return Handle(job).result(30)


@engine_with(slots=2)
def test_no_more_jobs_run_than_there_are_slots(bench):
    release, _ = bench.occupy(), bench.occupy()
    third = bench.child(int, "3")
    assert third.state is FiberState.QUEUED
    assert bench.engine.load() == 2
    release()
    assert result(third) == 3


def test_parked_jobs_hold_no_slot_and_resume_on_their_own_threads(bench):
    event = bench.job()

    def body():
        thread = threading.get_ident()
        return result(event), thread == threading.get_ident()

    jobs = [bench.child(body) for _ in range(200)]
    until(lambda: all(job.state is FiberState.PARKED for job in jobs))
    assert (bench.engine.started, bench.engine.running, len(bench.engine.carriers)) == (200, 0, 2)
    event.finish("go")
    assert {result(job) for job in jobs} == {("go", True)}


def test_the_order_in_which_a_free_slot_is_given(bench):
    event = bench.job()
    bench.parked(lambda: bench.log.append(result(event)))
    release = bench.occupy()
    bench.root("root")
    bench.child(bench.log.append, "shallow")
    bench.child(bench.log.append, "shallow, but important", priority=1)
    bench.child(bench.log.append, "deep", parent=bench.job())
    event.finish("resumed")
    bench.root("urgent root", urgent=True)
    assert not bench.engine.enter("ordinary")
    bench.engine.enter_later("ordinary", lambda: bench.log.append("ordinary"))
    release()
    until(lambda: bench.log)
    assert bench.engine.running == 0
    bench.engine.leave("ordinary")
    first = ["ordinary", "urgent root", "resumed", "deep", "shallow, but important", "shallow"]
    assert bench.drain() == [*first, "root"]


@engine_with(patience=0)
def test_a_root_that_has_run_out_of_patience_goes_before_children(bench):
    release = bench.occupy()
    bench.child(bench.log.append, "child")
    bench.root("root")
    release()
    assert bench.drain() == ["root", "child"]


def test_the_child_that_is_waited_for_runs_before_its_siblings(bench):
    def parent():
        children = [bench.child(bench.log.append, i, parent=current_job()) for i in range(3)]
        Handle(children[2]).result()

    bench.child(parent)
    assert bench.drain() == [2]


def test_the_shallowest_children_are_offered_for_moving(bench):
    bench.occupy()
    first, _ = bench.child(int), bench.child(int)
    deep = bench.child(int, parent=bench.job())
    known = bench.engine.backlog.added
    bench.child(int, parent=bench.job())
    assert list(bench.engine.backlog.oldest(known)) == [first, deep]


def test_an_ordinary_task_holds_jobs_up_until_it_secedes(bench):
    assert bench.engine.enter("ordinary")
    job = bench.child(int, "1")
    for _ in range(3):
        bench.engine.review(with_slots={"ordinary"})
    assert job.state is FiberState.QUEUED
    bench.engine.review(with_slots=())
    assert result(job) == 1


@engine_with(patience=0)
def test_or_until_their_patience_is_over(bench):
    assert bench.engine.enter("ordinary")
    job = bench.child(int, "1")
    bench.engine.review(with_slots={"ordinary"})
    assert job.state is FiberState.QUEUED
    bench.engine.review(with_slots={"ordinary"})
    assert result(job) == 1


def test_a_driver_resumes_while_every_slot_is_taken(bench):
    event = bench.job()

    def driver():
        bench.engine.make_driver(current_job(), lambda: True)
        return result(event)

    job = bench.parked(driver)
    bench.occupy()
    event.finish("resumed")
    assert result(job) == "resumed"
    assert bench.engine.running == 1


def test_a_wake_up_that_comes_before_the_job_parks_is_not_lost(bench):
    def body():
        bench.engine.wake(current_job())
        current_job().park(None)
        return "resumed"

    assert result(bench.child(body)) == "resumed"


def test_cancelling_reaches_all_descendants_and_lets_them_clean_up(bench):
    def body():
        try:
            result(bench.job())
        except asyncio.CancelledError:
            bench.log.append(result(bench.child(str, "cleaned up")))

    parent = bench.job()
    parked = bench.parked(body, parent=bench.job(parent=parent))
    release = bench.occupy()
    queued = bench.child(bench.log.append, "must not run", parent=parent)
    assert parent.cancel()
    assert parked.cancelled
    assert queued.cancelled
    release()
    assert bench.drain() == ["cleaned up"]


def test_a_root_that_is_cancelled_before_it_starts_reports_its_stop(bench):
    release, stops = bench.occupy(), queue.SimpleQueue()
    root = bench.root("must not run")
    root.on_stop = lambda: stops.put("stopped")
    root.cancel()
    assert stops.get_nowait() == "stopped"
    release()
    assert bench.drain() == []
    assert stops.empty()


def test_closing_admits_ordinary_tasks_and_tells_waiters_why(bench):
    bench.occupy()
    queued = bench.child(int)
    bench.engine.enter_later("ordinary", lambda: bench.log.append("admitted"))
    bench.engine.close("the plugin has gone")
    queued.cancel()
    assert bench.log == ["admitted"]
    with pytest.raises(GangError, match="the plugin has gone"):
        result(queued)


@pytest.mark.slow
def test_a_parked_job_wakes_however_little_of_its_timeout_is_left(bench):
    """The race is within one call into C, so it takes many tries and cannot be forced."""

    def wait_briefly():
        for step in range(100_000):
            block(lambda wake: int, step % 400 * 1e-7, for_children=True)
        return "woke"

    job = bench.child(wait_briefly)
    bench.drain()
    assert Handle(job).result(0) == "woke"
