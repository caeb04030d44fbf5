"""Pickling into frames, shared memory, and the rule of who passes a piece on."""

import os
import pickle
import resource
import socket
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dask_gang._hosting.processes.parcels import Parcels
from dask_gang._values import memory, pickling, pieces, segments
from dask_gang._values.holders import Holders
from dask_gang._values.memory import Block, SharedBlock
from dask_gang._values.segments import Segment

needs_proc = pytest.mark.skipif(memory.host() is None, reason="only Linux shares memory")
GRID = np.arange(2**19, dtype="i4").reshape(2**9, -1)
ARRAYS = {
    "plain": GRID,
    "fortran": GRID.T,
    "strided": GRID[::2, ::3],
    "backwards": GRID[::-1],
    "repeated": np.broadcast_to(GRID[0], GRID.shape),
    "dates": GRID.astype("M8[s]")[:, ::2],
    "plain dates": GRID.astype("M8[s]"),
    "fortran durations": GRID.astype("m8[ns]").T,
    "records": np.rec.fromarrays([GRID, GRID / 2]).view(np.ndarray)[::2],
    "text": GRID.astype("U3")[::4],
    "objects": GRID[::8].astype(object)[:, ::2],
    "small and strided": GRID[:20, ::2],
}


@needs_proc
@pytest.mark.parametrize("name", ARRAYS)
@pytest.mark.parametrize("snapshot", [False, True])
def test_an_array_comes_through_shared_memory_equal(name, snapshot):
    array = ARRAYS[name]
    data = pickling.split([array, array], "it")
    if not isinstance(data, bytes):
        bulk = pieces.name(data, snapshot)
        shared = memory.shared_copies([piece.block for piece in bulk.pieces])
        sizes = [block.size for block in shared]
        data = bulk.reference.frames(memory.borrow(memory.places_of(shared), sizes))
    first, second = pickling.unsplit(data)
    np.testing.assert_array_equal(first, array, strict=True)
    assert first is second and first.flags.aligned and first.flags.writeable


def test_frames_are_the_array_s_own_memory_and_a_stored_pickle_is_an_ordinary_one():
    (buffer,) = pickling.split(GRID, "it").buffers
    assert np.shares_memory(buffer, GRID)
    stored = pickling.dumps(GRID[::2], "it")
    assert b"dask_gang" not in stored and np.array_equal(pickle.loads(stored), GRID[::2])


@needs_proc
def test_a_change_to_shared_bytes_is_seen_by_nobody_else():
    (block,) = memory.shared_copies([Block(memoryview(bytes(2**20)))])
    one, other = block.own(), block.own()
    one[5] = 1
    assert (one[5], other[5], block.read(5, 6)[0]) == (1, 0, 0)


@needs_proc
def test_a_descriptor_that_has_gone_to_another_file_is_not_opened():
    segment = Segment.create(10)
    path, name = segment.whereabouts()
    reading, writing = os.pipe()
    os.dup2(reading, segment.descriptor)
    os.close(reading), os.close(writing)
    with pytest.raises(FileNotFoundError, match="another file"):
        Segment.open(path, name)


@needs_proc
def test_any_number_of_arrays_takes_a_few_descriptors_and_none_stays():
    before = len(os.listdir("/proc/self/fd"))
    blocks = memory.allocate([2**14, 2**19] * 1000)
    assert len({block.segment for block in blocks}) <= 10
    views = [block.view() for block in blocks[:4]]
    del blocks
    assert len(os.listdir("/proc/self/fd")) <= before and views[1][0] == 0


@needs_proc
def test_segments_leave_most_descriptors_to_others(monkeypatch):
    monkeypatch.setattr(os, "sysconf", lambda name: 8 * (len(segments._descriptors) // 8 * 8 + 16))
    blocks = [memory.allocate([2**18])[0] for _ in range(4)]
    monkeypatch.setattr(os, "sysconf", lambda name: 8 * len(segments._descriptors))
    assert {type(block) for block in blocks} == {SharedBlock}
    assert type(memory.allocate([2**18])[0]) is Block


@needs_proc
def test_a_limit_on_the_size_of_files_fails_nothing():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**27, limits[1]))
    try:
        assert type(memory.allocate([2**28])[0]) is Block
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


WORKERS = [host + str(n) for host in "abc" for n in range(3)]


@pytest.mark.parametrize("may_cross", [False, True])
@given(st.permutations(WORKERS))
@settings(derandomize=True, max_examples=30)
def test_a_piece_crosses_to_each_host_once(may_cross, order):
    holders = Holders()
    sources = {one: holders.source_for(one, one[0], (), may_cross) for one in order}
    crossings = [one[0] for one, source in sources.items() if source is None or source[0] != one[0]]
    assert sorted(crossings) == ["a", "b", "c"]
    assert list(sources.values()).count(None) == (1 if may_cross else 3)


@given(st.lists(st.tuples(st.sampled_from(WORKERS), st.sets(st.sampled_from(WORKERS)))))
@settings(derandomize=True, max_examples=300)
def test_no_worker_waits_for_itself_or_for_one_that_has_failed_it(requests):
    holders, waits = Holders(), {}
    for worker, failed in requests:
        source = waits[worker] = holders.source_for(worker, worker[0], failed, may_cross=True)
        assert source not in failed
        for _ in WORKERS:
            source = waits.get(source)
        assert source is None


def test_dates_stay_out_of_the_pickle():
    dates = GRID.astype("M8[s]")
    (buffer,) = pickling.split(dates, "it").buffers
    assert np.shares_memory(buffer, dates)


@needs_proc
def test_a_child_with_many_calls_waiting_keeps_few_descriptors(monkeypatch):
    worker, child = map(Parcels, socket.socketpair(type=socket.SOCK_DGRAM))
    limit = len(segments._descriptors) + 4
    monkeypatch.setattr(os, "sysconf", lambda name: 8 * limit)
    with closing(worker), closing(child):
        values = [memoryview(bytes([n]) * 2**18) for n in range(20)]
        waiting = [child.receive(worker.ship([Block(value)]))[0] for value in values]
    assert len(segments._descriptors) <= limit
    assert [bytes(block.own()) for block in waiting] == values
