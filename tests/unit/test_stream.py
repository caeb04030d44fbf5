"""Two streams, joined by queues instead of sockets."""

import asyncio
import functools
import threading

import pytest
from distributed.comm import CommClosedError

from dask_gang import GangError, LeaseLostError
from dask_gang._channel import messages
from dask_gang._channel.messages import Message, Question, Receiver, Router, handles, to_problem
from dask_gang._channel.stream import Stream

BROKEN = to_problem(LeaseLostError("the wire broke"))


class Note(Message):
    value: object


class Echo(Question[object]):
    value: object
    wait: bool = False


class Fail(Question[None]):
    expected: bool


class Unhandled(Question[None]):
    pass


class Wire:
    def __init__(self):
        self.arrived = asyncio.Queue()
        self.writes = 0

    async def write(self, data):
        self.writes += 1
        self.other.arrived.put_nowait(data)

    async def read(self):
        if (data := await self.arrived.get()) is None:
            raise CommClosedError
        return data

    def abort(self):
        self.arrived.put_nowait(None)
        self.other.arrived.put_nowait(None)

    async def close(self):
        self.abort()


class Pair(Receiver):
    """``near`` talks to ``far``, whose messages this object handles."""

    def __init__(self):
        self.notes, self.go = [], asyncio.Event()
        self.wire, other = Wire(), Wire()
        self.wire.other, other.other = other, self.wire
        router = Router()
        router.add(self)
        self.near, self.far = Stream(self.wire, router.route), Stream(other, router.route)
        self.serving = asyncio.gather(self.near.serve(BROKEN), self.far.serve(BROKEN))

    @handles(Note)
    def note(self, message):
        self.notes.append(message.value)

    @handles(Echo)
    def echo(self, message):
        async def later():
            await self.go.wait()
            return message.value

        return later() if message.wait else message.value

    @handles(Fail)
    def fail(self, message):
        raise LeaseLostError("taken") if message.expected else KeyError("bug")


def with_pair(test):
    def run(logged_errors):
        async def main():
            pair = Pair()
            pair.errors = logged_errors
            await test(pair)
            pair.wire.abort()
            await pair.serving

        asyncio.run(main())

    functools.update_wrapper(run, test)
    del run.__wrapped__
    return run


@with_pair
async def test_one_turn_of_the_loop_is_one_write_in_order(pair):
    for number in range(1000):
        pair.near.send(Note(number))
    assert await pair.near.ask(Echo("last")) == "last"
    assert pair.notes == list(range(1000))
    assert pair.wire.writes == 1


@with_pair
async def test_values_arrive_equal_with_lists_as_tuples(pair):
    value = {("key", 1): (b"\xff", 2**63, 0.5, None), "\udc80": "not UTF-8"}
    assert await pair.near.ask(Echo(value)) == value
    assert await pair.near.ask(Echo([1, [2]])) == (1, (2,))


@with_pair
async def test_a_slow_answer_holds_up_no_other(pair):
    slow = pair.near.ask(Echo("slow", wait=True))
    assert await pair.near.ask(Echo("quick")) == "quick"
    assert not slow.done()
    pair.go.set()
    assert await slow == "slow"


@with_pair
async def test_other_threads_may_send(pair):
    def send(name):
        for number in range(200):
            pair.near.send(Note((name, number)))

    threads = [threading.Thread(target=send, args=(name,)) for name in "ab"]
    for thread in threads:
        thread.start()
    for thread in threads:
        await asyncio.to_thread(thread.join)
    await pair.near.ask(Echo(None))
    for name in "ab":
        assert [number for who, number in pair.notes if who == name] == list(range(200))


@with_pair
async def test_our_errors_keep_their_class_and_only_bugs_are_logged(pair):
    with pytest.raises(LeaseLostError, match="taken"):
        await pair.near.ask(Fail(expected=True))
    assert not pair.errors
    with pytest.raises(GangError, match="KeyError: 'bug'"):
        await pair.near.ask(Fail(expected=False))
    assert "'Fail'" in pair.errors.pop()


@with_pair
async def test_an_unknown_message_is_an_error_that_names_it(pair):
    with pytest.raises(GangError, match="takes the message 'Unhandled'"):
        await pair.near.ask(Unhandled())

    class FromTheFuture(Question[None]):
        pass

    del messages._KINDS["FromTheFuture"]
    with pytest.raises(GangError, match="unknown message 'FromTheFuture'"):
        await pair.near.ask(FromTheFuture())
    pair.near.send(FromTheFuture())
    assert await pair.near.ask(Echo(1)) == 1
    assert "unknown message 'FromTheFuture'" in pair.errors.pop()


@with_pair
async def test_what_cannot_be_packed_fails_in_the_sender_alone(pair):
    with pytest.raises(TypeError):
        pair.near.send(Note(object()))
    assert await pair.near.ask(Echo(1)) == 1


@with_pair
async def test_closing_gives_its_reason_to_open_and_later_questions(pair):
    waiting = pair.near.ask(Echo(1, wait=True))
    await pair.near.ask(Echo(2))
    pair.far.close(to_problem(LeaseLostError("the scheduler closed")))
    with pytest.raises(LeaseLostError, match="the scheduler closed"):
        await waiting
    with pytest.raises(LeaseLostError, match="the scheduler closed"):
        await pair.near.ask(Echo(3))


@with_pair
async def test_a_broken_wire_fails_open_questions(pair):
    waiting = pair.near.ask(Echo(1, wait=True))
    pair.wire.abort()
    with pytest.raises(LeaseLostError, match="the wire broke"):
        await waiting


def test_two_messages_cannot_share_a_name():
    with pytest.raises(TypeError, match="two messages with the name Note"):
        type("Note", (Message,), {})
