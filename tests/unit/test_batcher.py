"""The one way to send what piles up in timed batches."""

import asyncio

from dask_gang._runtime.loops import Batcher


class Loop:
    """It runs its callbacks and timers one at a time, when the test says so."""

    def __init__(self):
        self.due = []

    def is_closed(self):
        return False

    def call_soon_threadsafe(self, callback, context):
        self.due.append((0, callback))

    def call_later(self, delay, callback, *args):
        self.due.append((delay, lambda: callback(*args)))

    def step(self):
        ((delay, callback),), self.due = self.due, []
        callback()
        return delay


def outbox(**options):
    loop, waiting, batches = Loop(), [], []

    def flush():
        if found := bool(waiting):
            batches.append(waiting.copy())
            waiting.clear()
        return found

    def add(*items):
        for item in items:
            waiting.append(item)
            batcher.poke()

    batcher = Batcher(loop, flush, 5, **options)
    return loop, batcher, add, batches


def test_the_first_leaves_at_once_and_the_next_ones_together():
    loop, batcher, add, batches = outbox()
    add(1)
    assert loop.step() == 0
    add(2, 3)
    assert (loop.step(), loop.step()) == (5, 5)
    assert batches == [[1], [2, 3]] and not loop.due and not batcher.is_active()
    add(4)
    assert loop.step() == 0 and batches[-1] == [4]


def test_it_lingers_until_it_is_told_to_stop():
    loop, batcher, add, _ = outbox(linger=1000, idle_interval=7)
    add(1)
    assert [loop.step() for _ in range(4)] == [0, 5, 7, 7]
    batcher.stop_lingering()
    loop.step()
    assert not loop.due


def test_what_is_added_during_the_last_look_is_not_stranded():
    async def main():
        waiting, sent = [], asyncio.Event()

        def flush():
            if waiting:
                sent.set()
            elif not sent.is_set():  # Another thread adds just after this has found nothing.
                waiting.append(1)
                batcher.poke()
            return False

        batcher = Batcher(asyncio.get_running_loop(), flush, 1000)
        batcher.poke()
        await asyncio.wait_for(sent.wait(), 30)

    asyncio.run(main())
