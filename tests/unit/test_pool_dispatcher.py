"""The pool's dispatcher, with actors that the tests answer by hand."""

import weakref

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dask_gang import GangError, WorkerLostError
from dask_gang._pool.dispatcher import Dispatcher, Item


class FakeActor:
    error = None

    def __init__(self):
        self.unanswered, self.skipped, self.sent = [], [], 0

    @property
    def calls(self):
        return [call for call, _ in self.unanswered]

    def send(self, call, reply):
        self.unanswered.append((call, reply))
        self.sent += 1
        return self.sent - 1

    def skip(self, number):
        self.skipped.append(number)

    def answer(self, error=None):
        call, reply = self.unanswered.pop(0)
        reply(None if error else call, error)


class Bench:
    """A dispatcher whose calls are numbers, which its actors give back as the results."""

    def __init__(self, actors, buffer=2, retries=2):
        self.outcomes, self.items, self.changes = [], [], []
        self.dispatcher = Dispatcher(buffer, retries, lambda: self.changes.append(None))
        self.actors = []
        for _ in range(actors):
            self.join()

    def join(self):
        self.actors.append(actor := FakeActor())
        self.dispatcher.balancer.add(actor)
        self.dispatcher.dispatch()
        return actor

    def submit(self, count):
        for n in range(len(self.items), len(self.items) + count):
            self.items.append(Item(n, lambda v, e, n=n: self.outcomes.append((n, e or v))))
            self.dispatcher.add(self.items[-1:])
        self.dispatcher.dispatch()

    def withdraw(self, n):
        self.items[n].drop()
        self.dispatcher.withdraw([self.items[n]])
        self.dispatcher.dispatch()

    def lose(self, actor, delivered):
        """Like a real actor, it reports the loss first and then fails its calls."""
        error = WorkerLostError("worker w died")
        self.actors.remove(actor)
        self.dispatcher.remove_actor(actor, error, delivered)
        self.dispatcher.dispatch()
        while actor.unanswered:
            actor.answer(error)

    @property
    def backlog(self):
        return [item.call for item in self.dispatcher.backlog]


def test_actors_take_turns_up_to_their_buffers_and_an_answer_makes_room():
    bench = Bench(2)
    first, second = bench.actors
    bench.submit(6)
    assert (first.calls, second.calls, bench.backlog) == ([0, 2], [1, 3], [4, 5])
    bench.changes.clear()
    second.answer()
    assert second.calls == [3, 4] and bench.outcomes == [(1, 1)]
    assert bench.dispatcher.in_flight == 4 and bench.changes


def test_items_wait_for_an_actor_that_is_not_suspended():
    bench = Bench(1)
    (suspended,) = bench.actors
    bench.dispatcher.balancer.suspend(suspended, True)
    bench.submit(3)
    assert bench.backlog == [0, 1, 2]
    assert bench.join().calls == [0, 1]
    bench.dispatcher.balancer.suspend(suspended, False)
    bench.dispatcher.dispatch()
    assert suspended.calls == [2]


def test_an_item_that_raises_is_not_retried():
    bench, error = Bench(1), WorkerLostError("raised by the method")
    bench.submit(1)
    bench.actors[0].answer(error)
    assert bench.outcomes == [(0, error)] and not bench.actors[0].calls


def test_a_withdrawn_item_is_skipped_and_keeps_its_place_until_it_is_answered():
    bench = Bench(1)
    (actor,) = bench.actors
    bench.submit(4)
    bench.withdraw(1)
    bench.withdraw(2)
    assert (actor.skipped, actor.calls, bench.backlog) == ([1], [0, 1], [3])
    assert bench.dispatcher.in_flight == 1
    for _ in range(3):
        actor.answer()
    assert bench.outcomes == [(0, 0), (3, 3)]


def test_the_items_of_a_lost_actor_go_first_and_those_that_reached_it_run_alone():
    bench = Bench(1, buffer=3)
    bench.submit(4)
    bench.lose(bench.actors[0], delivered=1)
    assert bench.backlog == [0, 1, 2, 3] and not bench.outcomes
    actor = bench.join()
    assert actor.calls == [0]
    actor.answer()
    assert actor.calls == [1, 2, 3]


@pytest.mark.parametrize("retries", [0, 1, 3])
def test_an_item_fails_when_its_retries_are_used_up(retries):
    bench = Bench(0, retries=retries)
    bench.submit(2)
    for _ in range(retries + 1):
        assert not bench.outcomes
        bench.lose(bench.join(), delivered=1)
    ((n, error),) = bench.outcomes
    assert n == 0 and isinstance(error, WorkerLostError) and bench.backlog == [1]
    assert "worker w died" in str(error) and f"retries={retries}" in str(error)


def test_a_withdrawn_item_counts_among_the_delivered_ones():
    bench = Bench(1, retries=0)
    bench.submit(2)
    bench.withdraw(0)
    bench.lose(bench.actors[0], delivered=1)
    assert bench.backlog == [1] and not bench.outcomes


def test_the_late_failure_of_a_lost_actor_does_not_end_an_item_that_has_moved():
    bench = Bench(2)
    first, second = bench.actors
    bench.submit(1)
    bench.lose(first, delivered=1)
    second.answer()
    assert bench.outcomes == [(0, 0)]


def test_clearing_fails_every_item_once():
    bench, error = Bench(1), GangError("closed")
    bench.submit(3)
    bench.dispatcher.clear(error)
    bench.actors[0].answer()
    assert bench.outcomes == [(n, error) for n in range(3)]
    assert not bench.dispatcher.in_flight and not bench.dispatcher.balancer


def test_a_finished_item_lets_go_of_its_call():
    item = Item(call := {"arguments"}, lambda value, error: None)
    reference = weakref.ref(call)
    del call
    item.finish(None, None)
    assert reference() is None


STEPS = st.tuples(
    st.sampled_from(["submit", "answer", "withdraw", "join", "lose"]), st.integers(0, 9)
)


@given(st.integers(1, 3), st.integers(0, 2), st.lists(STEPS, max_size=60))
def test_every_wanted_item_ends_exactly_once(buffer, retries, steps):
    bench, withdrawn = Bench(1, buffer, retries), set()
    for step, n in steps:
        actor = bench.actors[n % len(bench.actors)] if bench.actors else None
        if step == "submit":
            bench.submit(n)
        elif step == "join":
            bench.join()
        elif step == "withdraw" and n < len(bench.items) and n not in dict(bench.outcomes):
            bench.withdraw(n)
            withdrawn.add(n)
        elif step == "answer" and actor and actor.calls:
            actor.answer()
        elif step == "lose" and actor:
            bench.lose(actor, delivered=n // 3)
        assert all(len(actor.calls) <= buffer for actor in bench.actors)
        assert not bench.backlog or all(actor.calls for actor in bench.actors)
    bench.join()
    while busy := [actor for actor in bench.actors if actor.calls]:
        busy[0].answer()
    assert sorted(n for n, _ in bench.outcomes) == sorted({*range(len(bench.items))} - withdrawn)
    assert all(got == n or isinstance(got, WorkerLostError) for n, got in bench.outcomes)


def test_a_slow_actor_keeps_room_for_all_its_concurrent_calls():
    balancer = Dispatcher(2, 0, lambda: None, concurrency=5).balancer
    balancer.add("slow")
    balancer.add("fast")
    assert balancer.take() == "slow"
    for _ in range(10):
        balancer.give_back_paced(balancer.take(), 1, 0)
    balancer.give_back_paced("slow", 1, 0)
    assert list(iter(balancer.take, None)).count("slow") == 5
