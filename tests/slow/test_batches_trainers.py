"""`Batches` with the real PyTorch, Lightning and XGBoost, on gangs that shrink and grow."""

import gc
import itertools
import time
from contextlib import nullcontext
from pathlib import Path

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from clusters import python, start_cluster, until
from distributed import Client, Event, get_worker
from frameworks import flat, network
from leases import is_empty, kill

from dask_gang import Batches, GangError, current_rank, status, submit_gang

FEATURES = list("abcd")
EPOCHS = 3
WORKER = """
    import asyncio, sys, distributed

    sys.path.append(sys.argv[2])  # It has this module.

    async def main():
        options = dict(host="127.0.0.1", nthreads=1, dashboard_address="127.0.0.1:0")
        async with distributed.Worker(sys.argv[1], **options) as worker:
            await worker.finished()

    asyncio.run(main())
"""


@pytest.fixture(scope="module")
def shared():
    with start_cluster(3, processes=True) as cluster, Client(cluster) as client:
        yield client


@pytest.fixture
def client(shared):
    until(is_empty)
    shared.wait_for_workers(3)
    return shared


@pytest.fixture
def batches(tmp_path):
    """Neither 2 nor 3 ranks get equal parts of its steps, and the last is shorter."""
    table = pd.DataFrame(np.random.default_rng(0).random((260, 4)), columns=FEATURES)
    dd.from_pandas(table.assign(y=table.sum(axis=1)), npartitions=7).to_parquet(tmp_path / "rows")
    frame = dd.read_parquet(tmp_path / "rows")
    frame = frame[frame.a > 0.05]
    return Batches(frame[FEATURES], frame[["y"]], batch_size=25, shuffle=True)


def wait_to_be_killed(rank, name):
    Event(name).set()
    while not rank.cancelled:
        time.sleep(0.01)
    rank.barrier()  # It raises.


def reach(job, name):
    while not Event(name).wait(1):
        assert not job.done(), job.result()


def ddp(rank, batches):
    import torch

    model, at, sizes = network().double(), (0, 0), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    if rank and (saved := rank.checkpoint):
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        at, sizes = saved["at"], saved["sizes"]
    with rank.torch_group() if rank else nullcontext():
        forward = torch.nn.parallel.DistributedDataParallel(model) if rank else model
        for epoch in range(at[0], EPOCHS):
            start = at[1] if epoch == at[0] else 0
            tensors = batches.of(rank, epoch, start).torch(torch.float64)
            for step, (X, y) in enumerate(tensors, start):
                optimizer.zero_grad()
                loss = torch.nn.functional.mse_loss(forward(X), y)
                (loss * batches.weight(rank, step)).backward()
                optimizer.step()
                if rank is None:
                    continue
                if (rank.attempt, epoch, step) == (0, 0, 5):
                    wait_to_be_killed(rank, "ddp")
                sizes.append(rank.size)
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                state |= {"at": (epoch, step + 1), "sizes": sizes}
                if step % 2:
                    rank.report({}, checkpoint=None if rank.index else state)
                while (rank.size, epoch, step) == (2, 1, 3):  # A job grows at a checkpoint.
                    Event("shrunk").set()
                    time.sleep(0.1)
                    rank.report({}, checkpoint=None if rank.index else state)
    return flat(model), sizes


def test_ddp_goes_from_3_ranks_to_2_and_back_to_3_in_mid_epoch(batches):
    with start_cluster(2, processes=True) as cluster, Client(cluster) as client:
        arguments = client.scheduler.address, str(Path(__file__).parent)
        with python(WORKER, *arguments) as third:
            client.wait_for_workers(3)
            submit_gang(lambda rank: None, size=3).result()  # Now all three can be members.
            until(is_empty)
            with dask.config.set({"gang.grow-after": "100ms"}):
                job = submit_gang(ddp, batches, size=3, min_size=2, retries=1)
            reach(job, "ddp")
            third.kill()
        reach(job, "shrunk")
        with python(WORKER, *arguments):
            results = job.result()
        assert [len(attempt.workers) for attempt in job.attempts] == [3, 2, 3]
    steps = len(batches)
    assert results[0][1] == [3] * 4 + [2] * steps + [3] * (2 * steps - 4)
    for weights, _ in results:
        np.testing.assert_allclose(weights, ddp(None, batches)[0], rtol=0, atol=1e-12)


def lightning(rank, batches, dies_at=None, through="argument"):
    import lightning as L
    import torch

    from dask_gang.lightning import Trainer

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.validated = network(), 0

        def training_step(self, batch, index):
            if (self.current_epoch, index) == dies_at and current_rank().attempt == 0:
                current_rank().barrier()
                raise RuntimeError("this attempt ends here")
            return torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])

        def validation_step(self, batch, index):
            self.validated += 1

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.05, momentum=0.5)

    class Data(L.LightningDataModule):
        def train_dataloader(self):
            return batches.of(rank).torch()

    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    options = {"max_epochs": 2, "accelerator": "cpu", **dict.fromkeys(quiet, False)}
    trainer = Trainer(checkpoint_every=2, num_sanity_val_steps=0, **options)
    model = Module()
    if through == "argument":
        trainer.fit(model, batches, batches)
        assert model.validated and model.validated % len(batches) == 0
    else:
        trainer.fit(model, Data())
    return flat(model)


@pytest.mark.parametrize(("dies_at", "through"), [((0, 5), "argument"), ((1, 3), "module")])
def test_lightning_goes_on_in_mid_epoch_on_a_gang_of_another_size(
    client, batches, tmp_path, dies_at, through
):
    options = {"path": tmp_path / "run", "resume": True, "isolation": "process"}
    with pytest.raises(RuntimeError, match="ends here"):
        submit_gang(lightning, batches, dies_at, through, size=2, **options).result()
    seen = []
    job = submit_gang(lightning, batches, None, through, size=3, on_report=seen.append, **options)
    for weights in job.result():
        np.testing.assert_allclose(weights, lightning(None, batches), atol=1e-6)
    assert seen[0]["step"] == dies_at[0] * len(batches) + dies_at[1] + 1


def steps_of_lightning(rank, loader, validates, options):
    import lightning as L
    import torch

    from dask_gang.lightning import Trainer

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.seen = torch.nn.Linear(1, 1), []

        def training_step(self, batch, index):
            if rank and (rank.attempt, self.current_epoch) == (0, 1):
                raise RuntimeError("this attempt ends here")
            rate = self.optimizers().param_groups[0]["lr"]
            self.seen.append((self.current_epoch, self.global_step, rate, batch.tolist()))
            return self.net(batch).mean()

        def validation_step(self, batch, index):
            pass

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.05)
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    trainer = Trainer(max_epochs=4, accelerator="cpu", **dict.fromkeys(quiet, False), **options)
    if not isinstance(loader, Batches):
        loader = torch.utils.data.DataLoader(loader.astype("f4"), batch_size=10)
    trainer.fit(model := Module(), loader, loader if validates else None)
    return model.seen


@pytest.mark.parametrize(
    ("is_batches", "validates", "options"),
    [
        (True, False, {}),
        (True, False, {"max_steps": 7}),
        (False, False, {"max_steps": 7}),
        (True, True, {"max_steps": 7, "limit_train_batches": 2}),
    ],
)
def test_lightning_goes_on_after_the_end_of_an_epoch(client, is_batches, validates, options):
    rows = np.arange(30.0)[:, None]
    call = Batches(rows, batch_size=10, shuffle=True) if is_batches else rows, validates, options
    job = submit_gang(steps_of_lightning, *call, size=1, retries=1)
    assert job.result()[0] == [step for step in steps_of_lightning(None, *call) if step[0] > 0]
    assert [report["epoch"] for report in job.reports].count(0) == 1


def test_lightning_checkpoints_within_an_epoch_only_with_batches(client):
    def train(rank):
        import torch

        lightning(rank, torch.utils.data.DataLoader([(torch.ones(4), torch.ones(1))]))

    with pytest.raises(ValueError, match="checkpoint_every needs"):
        submit_gang(train, size=1).result()


def test_tensors():
    import torch

    table = pd.DataFrame(
        {
            "n": pd.array([1, None], "Int64"),
            "c": pd.Categorical(["v", "u"]),
            "flag": [True, False],
            "lists": [np.ones(2), np.zeros(2)],
        }
    )
    sparse = scipy.sparse.eye(2)
    batches = Batches(table, table.c, [1, 2], sparse, torch.ones(2, 3).double(), readers=1)
    ((X, codes, whole, dense, tensor),) = batches.of(None).torch()
    np.testing.assert_array_equal(X, [[1, 1, 1, 1, 1], [np.nan, 0, 0, 0, 0]])
    assert X.dtype == dense.dtype == tensor.dtype == torch.float32
    assert codes.dtype == whole.dtype == torch.int64
    assert dense.tolist() == [[1, 0], [0, 1]]
    with pytest.raises(TypeError, match="column 'word'"):
        list(Batches(pd.DataFrame({"word": ["a"]})).of(None).torch())


def test_data_that_is_sorted_by_label_trains_as_after_a_full_shuffle():
    from sklearn.linear_model import SGDClassifier

    random = np.random.default_rng(0)
    y = np.repeat(np.arange(10), 1200)
    X = random.normal(size=(10, 16))[y] + 1.5 * random.normal(size=(len(y), 16))

    def accuracy(chunks):
        rows = da.from_array(X, (chunks, 16)), da.from_array(y, chunks)
        model = SGDClassifier("log_loss", learning_rate="constant", eta0=0.005, random_state=0)
        for batch in Batches(*rows, batch_size=240, shuffle=True).of(None):
            model.partial_fit(*batch, classes=range(10))
        return model.score(X, y)

    assert accuracy(200) > accuracy(len(y)) - 0.02 > 0.7


def boost(rank, batches, on_disk, dies_at=None):
    import xgboost

    from dask_gang.xgboost import ReportCallback, communicator, matrix

    class Dying(xgboost.callback.TrainingCallback):
        def before_iteration(self, model, epoch, evals_log):
            if (rank.attempt, epoch) == (0, dies_at):
                wait_to_be_killed(rank, "boost")

    callback = ReportCallback(rank, checkpoint_every=2)
    with communicator(rank):
        rows = matrix(rank, batches, on_disk=on_disk)
        valid = matrix(rank, batches, on_disk=on_disk, ref=rows)
        model = xgboost.train(
            {"nthread": 1, "max_depth": 3},
            rows,
            8 - callback.rounds,
            evals=[(valid, "valid")],
            xgb_model=callback.checkpoint,
            callbacks=[Dying(), callback],
            verbose_eval=False,
        )
    folder, count = Path(get_worker().local_directory), rows.num_row()
    assert any(folder.glob("dask-gang-xgboost/*/pages*")) == on_disk
    del rows, valid
    gc.collect()
    assert not any(folder.glob("dask-gang-xgboost/part-*"))
    return model, count


@pytest.mark.parametrize(("on_disk", "dies_at"), [(False, None), (True, 5)])
def test_xgboost_with_weights_and_categories_that_differ_by_partition(client, on_disk, dies_at):
    import xgboost

    random = np.random.default_rng(0)
    kind = np.sort(random.integers(0, 6, 900))
    table = pd.DataFrame({"a": random.integers(0, 20, 900), "kind": np.array([*"uvwxyz"])[kind]})
    table = table.assign(y=table.a / 9 + kind % 3 + random.random(900), w=random.random(900) ** 4)
    frame = dd.from_pandas(table, npartitions=5).astype({"kind": "category"})
    batches = Batches(frame[["a", "kind"]], frame.y, frame.w)
    job = submit_gang(boost, batches, on_disk, dies_at, size=3, min_size=2, retries=1)
    if dies_at:
        reach(job, "boost")
        kill(client, status().holders[0].names[1])
    models, counts = zip(*job.result(), strict=True)
    assert sum(counts) == 900 and len(job.attempts) >= 1 + bool(dies_at)
    X = table[["a", "kind"]].astype({"kind": "category"})
    whole = xgboost.QuantileDMatrix(X, table.y, weight=table.w, enable_categorical=True)
    expected = xgboost.train({"max_depth": 3}, whole, 8).inplace_predict(X)
    np.testing.assert_allclose(models[0].inplace_predict(X), expected, atol=1e-4)


def test_a_matrix_of_sparse_rows_and_what_is_refused(client):
    from dask_gang.xgboost import matrix

    X = da.from_array(np.eye(30), (7, 30)).map_blocks(scipy.sparse.csr_matrix)
    rows = matrix(None, Batches(X, range(30)))
    assert rows.num_nonmissing() == 30 and rows.get_label().tolist() == [*range(30)]
    with pytest.raises(GangError, match="communicator"):
        submit_gang(matrix, Batches(X), size=2).result()
    with pytest.raises(ValueError, match="not 4 collections"):
        matrix(None, Batches(X, X, X, X))


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("good_pages", [0, 1, 3])
def test_a_matrix_whose_reading_is_interrupted_raises(on_disk, error, good_pages):
    from dask_gang._trainers.xgboost_matrix import build

    count = itertools.count()

    def pages():
        for _ in range(2):
            if next(count) == good_pages:
                raise error("here")
            yield [np.eye(3), np.ones(3)]

    with pytest.raises(error, match="here"):
        build(pages, on_disk, None, {})
