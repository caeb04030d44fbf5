"""`Batches` in gangs, jobs, tasks and trials."""

import gc
import weakref

import dask.array as da
import dask.dataframe as dd
import pytest
from batching import has_each_once, ids, joined, parquet, table
from cases import every
from clusters import remove_worker, start_cluster, until, with_async_client
from distributed import Client, Event, wait

from dask_gang import Batches, GangError, get_job, reserve, submit_gang
from dask_gang._data.batches import partitions
from dask_gang.trials import TrialRunner


@pytest.fixture(scope="module")
def shared():
    with start_cluster(3) as cluster, Client(cluster) as client:
        yield client


def lazy():
    return dd.from_pandas(table(), npartitions=7)


def columns(frame):
    return frame[["id", "a"]], frame.y


def rechunked():
    X = da.from_array(table()[["id", "a"]].values, (300, 1))
    return X.rechunk((50, 2), method="p2p"), table().y


KINDS = {
    "lazy": lambda: columns(lazy()),
    "persisted": lambda: columns(lazy().persist()),
    "persisted apart": lambda: [each.persist() for each in columns(lazy())],
    "persisted arrays": lambda: [each.values.persist() for each in columns(lazy())],
    "sorted": lambda: columns(lazy().sort_values("tie")),
    "shuffled by tasks": lambda: columns(lazy().shuffle("id", shuffle_method="tasks")),
    "merged": lambda: columns(lazy()[["id", "a"]].merge(lazy()[["id", "y"]], on="id")),
    "rechunked": rechunked,
}


@pytest.mark.parametrize("kind", every(3, KINDS))
def test_the_same_batches_on_gangs_of_two_sizes(shared, kind):
    batches = Batches(*KINDS[kind](), batch_size=32, shuffle=True)
    gc.collect()
    with reserve(3) as gang:
        steps = joined(gang.run(ids, batches))
    assert has_each_once(steps) and len(steps) == len(batches)
    assert joined(submit_gang(ids, batches, 0, 4, size=2).result()) == steps[4:]


@pytest.mark.slow
def test_arrays_with_further_steps_after_a_sort(shared):
    frame = lazy().sort_values("tie")
    batches = Batches(frame[["id", "a"]].values.astype("f4"), frame.y.values)
    assert has_each_once(joined(submit_gang(ids, batches, size=2).result()))


def test_lazy_data_is_not_held_and_held_data_goes_with_the_batches(client, tmp_path):
    def tasks():
        return len(client.cluster.scheduler.tasks)

    batches = Batches(*columns(parquet(tmp_path).map_partitions(lambda part: part + 0)))
    until(lambda: not tasks())
    batches = Batches(*KINDS["sorted"]())
    assert tasks()
    del batches
    until(lambda: not tasks())


def test_a_rank_drops_persisted_partitions_and_keeps_what_they_share(shared, monkeypatch):
    def fetch(keys, closed, fetch=partitions.fetch):
        values = fetch(keys, closed)
        copies = {key: value.copy() for key, value in values.items() if value.ndim == 2}
        frames.extend(map(weakref.ref, copies.values()))
        means.extend(values.keys() - copies.keys())
        return values | copies

    frame, frames, means = dd.from_pandas(table(), npartitions=12).persist(), [], []
    batches = Batches(frame[["id", "a"]] - frame.a.mean(), frame.y, batch_size=25)
    monkeypatch.setattr(partitions, "fetch", fetch)
    reader = partitions.Partitions(batches._recipe, batches._survey, 12)
    for index in range(12):
        reader.read(index)
    gc.collect()
    assert len(frames) == 12 and not any(frame() is not None for frame in frames)
    assert len(means) == 1


def test_collections_that_were_sorted_apart_are_refused(shared):
    X, y = (each.values.persist() for each in columns(lazy().sort_values("tie")))
    with pytest.raises(ValueError, match="belong together"):
        Batches(X, y)


def test_ranks_need_no_thread_of_dask_and_the_scheduler_gathers_no_rows(shared, monkeypatch):
    both = [Batches(*KINDS[kind](), batch_size=32) for kind in ("lazy", "persisted")]
    monkeypatch.delitem(shared.cluster.scheduler.handlers, "gather")
    busy = shared.map(lambda _: Event("free").wait(), range(3))
    until(lambda: all(worker.state.executing for worker in shared.cluster.workers.values()))
    try:
        with reserve(3) as gang:
            assert all(has_each_once(joined(gang.run(ids, batches))) for batches in both)
    finally:
        Event("free").set()
        wait(busy)


@pytest.mark.slow
def test_in_processes(shared, tmp_path):
    with reserve(2, isolation="process") as gang:
        for frame in (parquet(tmp_path), lazy().persist()):
            batches = Batches(*columns(frame), batch_size=32, shuffle=True)
            assert joined(gang.run(ids, batches)) == ids(None, batches)


def test_a_job_keeps_persisted_data_and_a_detached_one_outlives_its_client(shared):
    blocker = submit_gang(lambda rank: Event("go").wait(), size=3)
    with Client(shared.scheduler.address, set_as_default=False) as other:
        batches = Batches(*columns(other.persist(lazy())), client=other)
        id = submit_gang(ids, batches, size=2, detach=True, client=other).id
    attached = submit_gang(ids, Batches(*KINDS["sorted"]()), size=2)
    gc.collect()
    Event("go").set()
    blocker.result()
    assert has_each_once(joined(attached.result()))
    assert has_each_once(joined(get_job(id).result()))


def test_made_in_a_rank(shared):
    def work(rank):
        return ids(rank, Batches(*columns(lazy()), batch_size=32, shuffle=True))

    assert has_each_once(joined(submit_gang(work, size=2, exclusive=True).result()))


def test_a_loop_that_outlasts_its_run_says_where_to_go_on(shared):
    def begin(rank, batches):
        next(rank.state.setdefault("loop", batches.of(rank)))

    with reserve(1) as gang:
        gang.run(begin, Batches(*KINDS["lazy"](), batch_size=50))
        with pytest.raises(GangError, match="epoch=0, start=1"):
            gang.run(lambda rank: list(rank.state["loop"]))


def test_in_a_trial(shared):
    def trainable(config, trial):
        steps = joined(trial.gang.run(ids, config["batches"]))
        trial.report({"same": int(steps == ids(trial, config["batches"]) and has_each_once(steps))})

    runner = TrialRunner(
        trainable,
        search=[{"batches": Batches(*KINDS["persisted"](), batch_size=32)}],
        metric="same",
        workers_per_trial=2,
    )
    runner.run()
    assert runner.best.score == 1


def test_made_in_a_task_that_has_the_only_thread():
    def work():
        return submit_gang(ids, Batches(*KINDS["persisted"]()), size=1).result()

    with start_cluster(1) as cluster, Client(cluster) as client:
        assert has_each_once(joined(client.submit(work).result()))


def test_lost_partitions_are_computed_again_in_an_exclusive_gang(client):
    batches = Batches(*KINDS["persisted"]())
    name = next(name for name, worker in client.cluster.workers.items() if worker.data)
    others = [worker.address for n, worker in client.cluster.workers.items() if n != name]
    with reserve(workers=others, exclusive=True) as gang:
        remove_worker(client, name)
        assert has_each_once(joined(gang.run(ids, batches)))


def test_a_wait_for_lost_partitions_is_logged(client, monkeypatch, caplog):
    def slow(part):
        if Event("lost").is_set():
            Event("again").wait()
        return part

    monkeypatch.setattr(partitions, "_QUIET", 0)
    batches = Batches(*columns(lazy().map_partitions(slow, meta=table(0)).persist()))
    Event("lost").set()
    remove_worker(client, next(n for n, worker in client.cluster.workers.items() if worker.data))
    job = submit_gang(ids, batches, size=1)
    try:
        until(lambda: "Batches waits for Dask to compute" in caplog.text)
    finally:
        Event("again").set()
    assert has_each_once(joined(job.result()))


@pytest.mark.slow
def test_a_cancelled_rank_does_not_wait_for_its_reading(client):
    def slow(part):
        if Event("hang").is_set():
            Event("hangs").set()
            Event("end").wait()
        return part

    batches = Batches(*columns(lazy().map_partitions(slow, meta=table(0))))
    Event("hang").set()
    job = submit_gang(ids, batches, size=4)
    Event("hangs").wait()
    job.cancel()
    try:
        assert submit_gang(lambda rank: 1, size=4, timeout=10).result() == [1] * 4
    finally:
        Event("end").set()


@pytest.mark.slow
@with_async_client(2)
async def test_an_asynchronous_client(client):
    for make in (KINDS["lazy"], lambda: columns(client.persist(lazy()))):
        async with reserve(2) as gang:
            assert has_each_once(joined(await gang.run(ids, Batches(*make()))))
        assert has_each_once(joined(await submit_gang(ids, Batches(*make()), size=2, detach=True)))
    batches = Batches(*columns(lazy()), batch_size=30)
    with pytest.raises(TypeError, match="await"):
        len(batches)
    assert len(await batches) == 10
    with pytest.raises(ValueError, match="same number of rows"):
        await submit_gang(ids, Batches(lazy(), range(5)), size=2)
