"""Two streams, joined by each kind of wire."""

import asyncio
import random
import threading

import pytest
from distributed.comm import connect, listen

from dask_gang import GangError, LeaseLostError
from dask_gang._channel import messages
from dask_gang._channel.messages import Message, Question, Receiver, Router, handles, to_problem
from dask_gang._channel.stream import Stream, greet, welcome
from dask_gang._channel.wire import SocketWire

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


class Pair(Receiver):
    """``near`` talks to ``far``, whose messages this object handles."""

    async def start(self, plain_tcp):
        self.notes, self.go = [], asyncio.Event()
        router, accepted = Router(), asyncio.get_running_loop().create_future()
        router.add(self)

        async def accept(comm):
            await comm.read()
            self.far_comm, self.far = comm, Stream(await welcome(comm, plain_tcp), router.route)
            # The other side reads this ahead, together with the answer to its greeting.
            self.far.send(Note("early"))
            accepted.set_result(None)
            await self.far.serve(BROKEN)

        async with listen("tcp://127.0.0.1:0", accept) as listener:
            self.comm = await connect(listener.contact_address)
            wire = await greet(self.comm, "client", "id", "label")
        await accepted
        assert isinstance(wire, SocketWire) is plain_tcp
        self.near = Stream(wire, router.route)
        self.serving = asyncio.ensure_future(self.near.serve(BROKEN))
        await self.near.ask(Echo(None))
        assert self.notes.pop() == "early"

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
    @pytest.mark.parametrize("plain_tcp", [True, False])
    def run(logged_errors, plain_tcp):
        async def main():
            pair = Pair()
            pair.errors = logged_errors
            await pair.start(plain_tcp)
            await test(pair)
            pair.comm.abort()
            await pair.serving

        asyncio.run(main())

    run.__name__ = test.__name__
    return run


@with_pair
async def test_a_burst_leaves_in_few_batches_and_in_order(pair):
    wire, batches = pair.near._wire, []
    wire._next_batch = lambda: batches.append(type(wire)._next_batch(wire)) or batches[-1]
    for number in range(1000):
        pair.near.send(Note(number))
    assert await pair.near.ask(Echo("last")) == "last"
    assert pair.notes == list(range(1000))
    assert len(batches) <= 1000 / 30


@with_pair
async def test_a_question_whose_work_is_cancelled_is_refused(pair):
    work = asyncio.get_running_loop().create_future()
    pair.go.wait = lambda: work
    work.cancel()
    with pytest.raises(GangError, match=r"'Echo' .*cancelled"):
        await pair.near.ask(Echo(1, wait=True))
    assert await pair.near.ask(Echo(2)) == 2


@with_pair
async def test_messages_of_any_size_arrive_whole_and_in_order(pair):
    rng = random.Random(0)
    sizes = [*range(2**15 - 60, 2**15), *(int(2 ** rng.uniform(0, 18)) for _ in range(300)), 2**25]
    rng.shuffle(sizes)
    values = [rng.randbytes(size) for size in sizes]
    for value in values:
        pair.near.send(Note(value))
        # Each flush makes a batch, and several of them arrive before the other side reads.
        if isinstance(pair.near._wire, SocketWire) and rng.random() < 0.8:
            pair.near._wire._flush()
        if rng.random() < 0.1:
            await asyncio.sleep(0)
    await pair.near.ask(Echo(None))
    assert pair.notes == values


@with_pair
async def test_what_is_sent_before_closing_arrives(pair):
    pair.far.send(Note(large := bytes(2**24)))
    pair.far.close(closed := to_problem(LeaseLostError("the scheduler closed")))
    await pair.serving
    assert (pair.notes, pair.near.problem) == ([large], closed)


@with_pair
async def test_a_server_can_still_close_its_comm(pair):
    await pair.far_comm.close()
    await pair.serving
    assert pair.near.problem == BROKEN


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
    pair.comm.abort()
    with pytest.raises(LeaseLostError, match="the wire broke"):
        await waiting


def test_a_module_of_messages_can_be_imported_again_after_an_interrupt(tmp_path, monkeypatch):
    source = f"from {Message.__module__} import Message\nclass Halfway(Message): ...\n"
    (tmp_path / "cut_short.py").write_text(source + "raise KeyboardInterrupt")
    monkeypatch.syspath_prepend(tmp_path)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            __import__("cut_short")


def test_two_messages_cannot_share_a_name():
    with pytest.raises(TypeError, match=r"two messages .*Note"):
        type("Note", (Message,), {})
