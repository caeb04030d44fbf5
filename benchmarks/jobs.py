"""What detached jobs cost the scheduler: many that wait, and large ones."""

import logging
import os
import tempfile
import warnings
from pathlib import Path

import numpy as np
from common import report, seconds, separate_client
from training import watched

from dask_gang import get_job, jobs, reserve, submit_gang

JOBS, MB = 10_000, 1_000_000


def nothing(rank):
    pass


def echo(rank, array):
    return array


def chatter(rank):
    for _ in range(2_000_000):
        print("x" * 100)


def checkpoint(rank):
    rank.report({}, checkpoint=np.ones(400 * MB, "u1"))


def many(client):
    def submit(count):
        return seconds(lambda: [submit_gang(nothing, size=1, detach=True).id for _ in range(count)])

    with reserve(2):
        first = submit(JOBS // 10)
        rest, added, pause, _ = watched(client, lambda: submit(JOBS - JOBS // 10))
        each = rest / (JOBS - JOBS // 10)
        measured = f"{each * 1000:.1f} ms each, {each / first * (JOBS // 10):.2f}x the first 1,000"
        measured += f"; {added / 0.9 * MB / JOBS / 1000:.1f} kB each, a pause of {pause:.0f} ms"
        report("Submitting 10,000 jobs that wait", measured, "under 100 ms", pause < 100)
        listed, _, pause, _ = watched(client, lambda: seconds(jobs))
        report(
            "Listing them",
            f"{listed:.2f} s, a pause of {pause:.0f} ms",
            "under 100 ms",
            pause < 100,
        )
        waiting = jobs()
    took = seconds(waiting[499].result)
    report("Running the first 500", f"{took / 500 * 1000:.0f} ms each", "", True)


def large(client, code):
    (code / "weights").write_bytes(os.urandom(400 * MB))
    array, options = np.ones(400 * MB, "u1"), {"size": 1, "detach": True}

    def read_checkpoint():
        (job := submit_gang(checkpoint, **options)).result()
        assert len(job.checkpoint) == len(array)

    def read_log():
        submit_gang(chatter, isolation="process", name="chatter", **options).result()
        assert "were dropped here" in get_job("chatter").logs()

    for what, work in {
        "400 MB as an argument, and back as the result": submit(echo, array, **options),
        "A checkpoint of 400 MB, and back to the client": read_checkpoint,
        "A `working_dir` of 400 MB": submit(nothing, working_dir=code, **options),
        "2,000,000 lines of 100 characters, and reading the log": read_log,
    }.items():
        took, added, pause, _ = watched(client, lambda: seconds(work))  # noqa: B023
        measured = f"{took:.1f} s; {added:.0f} MB more, a pause of {pause:.0f} ms"
        report(what, measured, "under 50 MB and 100 ms", added < 50 and pause < 100)


def submit(*args, **options):
    return lambda: submit_gang(*args, **options).result()


def main():
    warnings.filterwarnings("ignore", ".*waits for")
    logging.getLogger("dask_gang").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as code:
        os.environ.update(DASK_GANG__JOBS__FOLDER=folder, DASK_TEMPORARY_DIRECTORY=code + "/.env")
        with separate_client(2) as client:
            submit_gang(nothing, size=2, detach=True, isolation="process").result()
            large(client, Path(code))
            many(client)


if __name__ == "__main__":
    import cloudpickle
    import training

    cloudpickle.register_pickle_by_value(training)  # The scheduler cannot import it.
    main()
