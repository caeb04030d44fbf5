"""``sys._current_frames()`` collects no garbage, which on Python 3.11 could freeze the process."""

import gc
import sys
import threading

from clusters import python

import dask_gang._runtime  # noqa: F401

#: A collection inside the call hands the GIL to a thread that starts threads.
RACE = """
    import faulthandler, gc, sys, threading, time
    {prelude}
    faulthandler.dump_traceback_later(20, exit=True)

    def start_threads():
        while True:
            (thread := threading.Thread(target=time.sleep, args=[0])).start()
            thread.join()

    threading.Thread(target=start_threads, daemon=True).start()
    gc.callbacks.append(lambda *_: time.sleep(0.0005))
    gc.set_threshold(1, 10**6, 10**6)
    kept = []
    for number in range(200):
        kept += [[] for _ in range(number % 3)]
        kept.append((lambda: sys._current_frames())())
    print("done")
"""


def test_sampling_while_threads_start():
    with python(RACE.format(prelude="import dask_gang._runtime")) as process:
        assert process.stdout.readline() == "done\n"


def test_the_answer_and_the_collector_are_as_before():
    assert sys._current_frames()[threading.get_ident()] is sys._getframe()
    assert gc.isenabled()
    gc.disable()
    try:
        sys._current_frames()
        assert not gc.isenabled()
    finally:
        gc.enable()
