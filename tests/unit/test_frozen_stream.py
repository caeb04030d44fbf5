"""A stream to a process that has been stopped, on each kind of wire."""

import asyncio
import signal
import ssl

import psutil
import pytest
from clusters import python, until_async
from distributed import Security
from distributed.comm import listen

from dask_gang import GangError
from dask_gang._channel import stream as streams
from dask_gang._channel import wire as wires
from dask_gang._channel.messages import to_problem
from dask_gang._channel.stream import Stream, welcome
from dask_gang._hosting.messages import GetStack, Replies
from dask_gang._hosting.processes.messages import Printed

BROKEN = to_problem(GangError("the wire broke"))

#: For each address that it reads, it serves one stream. It answers with the lines that it has got.
PEER = """
    import asyncio, ssl, sys
    from distributed.comm import connect
    from dask_gang._channel.stream import Stream, greet
    from dask_gang._hosting.messages import GetStack
    from dask_gang._hosting.processes.messages import Printed

    async def main(address):
        context = ssl.create_default_context()
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        options = {"ssl_context": context} if address.startswith("tls") else {}
        counts = [0, 0]

        def receive(message):
            if isinstance(message, Printed):
                counts[:] = counts[0] + len(message.lines), counts[1] + message.dropped
            return counts

        wire = await greet(await connect(address, **options), "client", "id", "label")
        await Stream(wire, receive).serve(("GangError", "it broke"))

    for line in sys.stdin:
        asyncio.run(main(line.strip()))
"""


@pytest.fixture(scope="module")
def peer():
    with python(PEER) as process:
        yield process


def with_frozen_peer(test):
    """Run ``test(stream, thaw, is_open)``. The last tells whether this end's socket is open."""

    async def main(peer, protocol, monkeypatch):
        accepted, options = asyncio.get_running_loop().create_future(), {}
        if protocol == "tls":
            pytest.importorskip("cryptography")
            options = Security.temporary().get_listen_args("scheduler")
            options["ssl_context"].verify_mode = ssl.CERT_NONE

        async def accept(comm):
            stream = Stream(await welcome(comm, (await comm.read())["plain_tcp"]), print)
            accepted.set_result(stream)
            await stream.serve(BROKEN)

        def is_open():
            own = psutil.Process().net_connections()
            return any(one.laddr.port == port and one.status != "LISTEN" for one in own)

        async with listen(f"{protocol}://127.0.0.1:0", accept, **options) as listener:
            port = listener.get_host_port()[1]
            print(listener.contact_address, file=peer.stdin, flush=True)
            stream = await accepted
            assert await stream.answers_within(60)
            peer.send_signal(signal.SIGSTOP)
            try:
                await until_async(lambda: psutil.Process(peer.pid).status() == "stopped")
                await test(stream, lambda: peer.send_signal(signal.SIGCONT), is_open, monkeypatch)
            finally:
                peer.send_signal(signal.SIGCONT)
                stream.close(BROKEN)
                await until_async(lambda: not is_open())

    @pytest.mark.parametrize("protocol", ["tcp", "tls", "ws"])
    def run(peer, protocol, monkeypatch):
        asyncio.run(main(peer, protocol, monkeypatch))

    run.__name__ = test.__name__
    return run


async def flood(stream, message):
    for _ in range(500):
        stream.send(message)
        await asyncio.sleep(0)


@with_frozen_peer
async def test_output_does_not_pile_up_and_what_is_dropped_is_counted(stream, thaw, *_):
    await flood(stream, Printed("id", "rank 0", ["x" * 2**16] * 2, False))
    assert stream._wire._unsent() + sum(map(len, stream._wire._outbox)) < 2**23
    assert stream._backlog.size < 2**23
    assert not await stream.answers_within(0.05)
    thaw()
    shown, dropped = await stream.ask(GetStack("id"))
    assert shown + dropped == 1000
    assert shown and dropped


@with_frozen_peer
async def test_a_thread_that_waits_for_room_goes_on_after_the_thaw(stream, thaw, *_):
    await flood(stream, Replies("id", [(bytes(2**16), "")]))
    waiting = asyncio.ensure_future(asyncio.to_thread(stream.wait_for_room))
    await until_async(lambda: stream._room is not None)
    assert not waiting.done()
    thaw()
    await waiting


@pytest.fixture(autouse=True)
def short_linger(monkeypatch):
    monkeypatch.setattr(wires, "_LINGER", 0.1)


@with_frozen_peer
async def test_closing_closes_the_socket_though_much_is_unsent(stream, thaw, is_open, _):
    await flood(stream, Replies("id", [(bytes(2**16), "")]))
    assert is_open()
    stream.close(BROKEN)
    await until_async(lambda: not is_open())


@with_frozen_peer
async def test_a_peer_for_which_too_much_waits_is_given_up(stream, thaw, is_open, monkeypatch):
    monkeypatch.setattr(streams, "_STUCK_BYTES", 2**20)
    await flood(stream, reply := Replies("id", [(bytes(2**16), "")]))
    assert not stream.problem
    monkeypatch.setattr(streams, "_STUCK_SECONDS", 0)
    stream.send(reply)
    await until_async(lambda: not is_open())
    assert "has taken in nothing" in stream.problem[1]
