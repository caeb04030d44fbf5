"""How the time of `distribute` grows with the rows, and what it adds to loading them."""

import os
import tempfile
from functools import partial

import dask.dataframe as dd
import numpy as np
import pandas as pd
from common import cluster_client, median_seconds, report
from distributed import wait

from dask_gang import reserve

ROWS = 200_000
FEATURES = list("abcdefgh")
CASES = {
    "in order": lambda frame: {},
    "`shuffle=True`": lambda frame: {"shuffle": True},
    "`groups=`, scattered": lambda frame: {"groups": frame.qid},
}


def write(folder, rows, files):
    draw = np.random.default_rng(0)
    table = pd.DataFrame(draw.random((rows, 9)), columns=[*FEATURES, "y"])
    table["qid"] = draw.integers(0, rows // 20, rows)
    os.mkdir(folder)
    for index, start in enumerate(range(0, rows, rows // files)):
        table[start : start + rows // files].to_parquet(f"{folder}/{index:02}.parquet")
    return dd.read_parquet(folder)


def spread(gang, frame, options):
    gang.distribute(frame[FEATURES], frame.y, **options(frame))
    # The gang lets go of the rows, so that the next round reads anew.
    gang.distribute(np.arange(2))


def main():
    with tempfile.TemporaryDirectory() as folder, cluster_client(2), reserve(2) as gang:
        small, large = write(f"{folder}/s", ROWS, 4), write(f"{folder}/l", 10 * ROWS, 40)
        for title, options in CASES.items():
            few, many, stock = median_seconds(
                partial(spread, gang, small, options),
                partial(spread, gang, large, options),
                lambda: wait([large[FEATURES].persist(), large.y.persist()]),
                repeats=3,
            )
            measured = f"{many / few:.1f}x ({many:.2f} against {few:.2f} s); "
            measured += f"{many / stock:.1f}x a plain `persist`"
            report(f"Ten times the rows, {title}", measured, "about 10x", many / few < 12)


if __name__ == "__main__":
    main()
