"""`Batches` on Parquet: memory, reading, speed, mixing, and XGBoost on more than fits.

``--small`` runs all of it on less data, to try it.
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import psutil
import pyarrow.parquet as pq
from common import cluster_client, median_seconds, report

from dask_gang import Batches, reserve, submit_gang

BATCH = 1024


def rows_of(seed, rows, columns):
    """Their label follows from some of the features, with noise."""
    random = np.random.default_rng(seed)
    X = random.random((columns, rows)).T
    X[:, 20:] = (X[:, 20:] * 4).round()  # Finding the bins of so many columns would take minutes.
    y = X[:, :4].sum(axis=1) + X[:, 4] * X[:, 5] + 0.3 * random.normal(size=rows)
    return pd.DataFrame(X, copy=False).add_prefix("f").assign(y=y)


def write(folder, files, rows, columns=20):
    folder.mkdir()
    for index in range(files):
        path = folder / f"{index:04}.parquet"
        rows_of(index, rows, columns).to_parquet(path, index=False, use_dictionary=columns > 20)
    return sorted(folder.iterdir())


def batches_of(files, **options):
    frame = dd.read_parquet(files)
    return Batches(frame.drop(columns="y"), frame.y, **{"batch_size": BATCH, **options})


def epoch(rank, batches):
    return sum(len(X) for X, _ in batches.of(rank))


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def memory(files):
    def peak(rank, batches):
        process, most = psutil.Process(), 0
        for step, _ in enumerate(batches.of(rank)):
            most = most if step % 8 else max(most, process.memory_info().rss)
        return most

    few, many = (
        max(submit_gang(peak, batches_of(some, shuffle=True), size=2, isolation="process").result())
        for some in (files[: len(files) // 10], files)
    )
    measured = f"{many / few - 1:+.0%} ({many / 1e6:.0f} against {few / 1e6:.0f} MB)"
    report("A rank's memory, with ten times the data", measured, "10%", many / few <= 1.1)


def reading(files):
    def bytes_read(rank, batches, warm_up):
        epoch(None, warm_up)  # Imports read files too.
        before = psutil.Process().io_counters().read_chars
        epoch(rank, batches)
        return psutil.Process().io_counters().read_chars - before

    both, total = (
        (batches_of(files, shuffle=True), batches_of(files[:1])),
        sum(f.stat().st_size for f in files),
    )
    ratios = [sum(submit_gang(bytes_read, *both, size=n).result()) / total for n in range(1, 5)]
    measured = ", ".join(f"{ratio:.2f}x" for ratio in ratios)
    work = f"Bytes that 1, 2, 3 and 4 ranks read of {len(files)} files"
    report(work, measured, "1.5x", max(ratios) <= 1.5)


def by_batch(rank, files):
    for file in files[rank.index :: rank.size]:
        for batch in pq.ParquetFile(file).iter_batches(BATCH // rank.size):
            X = batch.to_pandas()
            X.pop("y")


def by_file(rank, files):
    for file in files[rank.index :: rank.size]:
        X, step = pq.read_table(file).to_pandas(), BATCH // rank.size
        y = X.pop("y")
        for start in range(0, len(X), step):
            X.iloc[start : start + step], y.iloc[start : start + step]


def speed(files):
    in_order, shuffled = batches_of(files), batches_of(files, shuffle=True)
    works = (epoch, in_order), (epoch, shuffled), (by_batch, files), (by_file, files)
    with reserve(1) as gang:
        times = median_seconds(*(lambda work=work: gang.run(*work) for work in works), repeats=3)
    for title, plain in zip(("`iter_batches`", "`read_table`"), times[2:], strict=True):
        measured = f"{plain / times[0]:.0%} in order, {plain / times[1]:.0%} shuffled"
        work = f"Rows per second, against a loop over pyarrow's {title}"
        report(work, measured, "80%", plain / times[0] >= 0.8)


def waiting(files):
    def train(rank, batches, step):
        start, working = time.perf_counter(), 0.0
        for _ in batches.of(rank):
            before = time.perf_counter()
            time.sleep(step)
            working += time.perf_counter() - before
        return 1 - working / (time.perf_counter() - start)

    batches = batches_of(files, shuffle=True, batch_size=8 * BATCH)
    with reserve(2) as gang:
        (alone,) = median_seconds(lambda: gang.run(epoch, batches), repeats=1)
        share = max(gang.run(train, batches, 2 * alone / len(batches)))
    work = "Time spent waiting, with the start, by a step twice as slow as the reading"
    report(work, f"{share:.1%}", "5%", share < 0.05)


def mixing(folder):
    from sklearn.linear_model import SGDClassifier

    def accuracy(X, y, seed):
        model = SGDClassifier("log_loss", learning_rate="constant", eta0=0.005, random_state=0)
        for rows, labels in Batches(X, y, batch_size=512, shuffle=True, seed=seed).of(None):
            model.partial_fit(rows, labels, classes=range(classes))
        return model.score(table.drop(columns="y"), table.y)

    for classes in (2, 10):
        random, y = np.random.default_rng(0), np.repeat(np.arange(classes), 24_000 // classes)
        X = random.normal(size=(classes, 16))[y] + 2 * random.normal(size=(len(y), 16))
        table = pd.DataFrame(X).add_prefix("f").assign(y=y)
        dd.from_pandas(table, npartitions=50).to_parquet(path := folder / f"sorted-{classes}")
        streamed, full = (
            np.mean([accuracy(rows.drop(columns="y"), rows.y, seed) for seed in range(3)])
            for rows in (dd.read_parquet(path), table)
        )
        work = f"Accuracy on 50 files that are sorted by {classes} labels, and fully shuffled"
        report(work, f"{streamed:.1%} and {full:.1%}", "2 points", streamed > full - 0.02)


def boost(rank, batches, on_disk):
    import xgboost

    from dask_gang.xgboost import communicator, matrix

    with communicator(rank):
        rows = matrix(rank, batches, on_disk=on_disk, max_bin=64)
        model = xgboost.train({"max_depth": 4, "max_bin": 64, "eta": 0.5}, rows, 8)
    valid = rows_of(10**6, 20_000, model.num_features())
    labels = valid.pop("y")
    return float(np.sqrt(np.mean((model.inplace_predict(valid) - labels) ** 2))), peak_bytes()


def beyond_memory(folder, small):
    limit, columns, rows = 500e6, 100, 10_000
    count = 24 if small else int(3 * limit / (8 * columns * rows)) + 1
    files, results = write(folder / "wide", count, rows, columns), []
    for on_disk in (True, False):
        with cluster_client(1, memory_limit=limit if on_disk else 0):
            results.append(submit_gang(boost, batches_of(files), on_disk, size=1).result())
    (error, _), (in_memory, _) = results[0][0], results[1][0]
    times, peak = count * rows * columns * 8 / limit, max(each for _, each in results[0])
    measured = f"{error:.4f} against {in_memory:.4f} in memory; it took {peak / 1e6:.0f} MB"
    work = f"XGBoost's error on {times:.1f}x the memory of a worker of {limit / 1e6:.0f} MB"
    report(work, measured, "1%, on 3x", abs(error / in_memory - 1) < 0.01 and times >= 3)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true")
    small = parser.parse_args().small
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        files = write(folder / "rows", 120 if small else 240, 20_000 if small else 30_000)
        with cluster_client(4):
            memory(files)
            reading(files[:10])
            speed(files[:24])
            waiting(files)
        mixing(folder)
        beyond_memory(folder, small)


if __name__ == "__main__":
    main()
