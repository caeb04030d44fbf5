"""The trial runner's overhead, growth, use of workers and reuse of actors."""

import time
import uuid

from common import cluster_client, median_seconds, report, seconds

from dask_gang.trials import Trainable, TrialRunner


def nothing(_):
    return None


class Empty(Trainable):
    def reset(self, config):
        return True

    def step(self):
        return {"loss": 0.0}


class Sleeps(Empty):
    def step(self):
        start = time.perf_counter()
        time.sleep(0.1)
        return {"loss": 0.0, "busy": time.perf_counter() - start}


class SlowSetup(Sleeps):
    def setup(self, config):
        time.sleep(1)
        self.setup_id = uuid.uuid4().hex

    def step(self):
        return {**super().step(), "setup": self.setup_id}


def tune(trainable, trials, steps):
    """Run the trials, and return all their results."""
    search = ({"number": number} for number in range(trials))
    runner = TrialRunner(trainable, metric="loss", max_steps=steps, search=search)
    runner.run(progress=False)
    results = [result for trial in runner.trials for result in trial.results]
    assert len(results) == trials * steps
    return results


def overhead(client):
    def stock():
        client.gather(client.map(nothing, range(1000), pure=False))

    def timed_alone(work):
        # Dask forgets the tasks after gather returns, which neither side should pay for.
        while client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)):
            time.sleep(0.05)
        return seconds(work)

    rounds = [(timed_alone(lambda: tune(Empty, 200, 5)), timed_alone(stock)) for _ in range(6)]
    ours, theirs = (sorted(times)[2] for times in zip(*rounds[1:], strict=True))
    report(
        "200 trials of 5 empty steps on 4 workers, against `client.map` of 1,000 empty tasks",
        f"{ours / theirs:.2f}x ({ours:.2f} s against {theirs:.2f} s)",
        "at most 0.4x",
        ours / theirs <= 0.4,
    )


def growth():
    (small,) = median_seconds(lambda: tune(Empty, 1000, 5), repeats=3)
    large = seconds(lambda: tune(Empty, 10_000, 5))
    report(
        "10,000 trials of 5 empty steps against 1,000",
        f"{large / small:.1f}x ({large:.1f} s against {small:.2f} s)",
        "at most 12x",
        large / small <= 12,
    )


def utilisation():
    start = time.perf_counter()
    results = tune(Sleeps, 24, 5)
    share = sum(result["busy"] for result in results) / (4 * (time.perf_counter() - start))
    report("Steps of 100 ms, 4 workers", f"busy {share:.1%}", "at least 90%", share >= 0.9)


def reuse():
    setups = len({result["setup"] for result in tune(SlowSetup, 12, 2)})
    report("12 trials on 3 workers with a slow `setup`", f"{setups} set-ups", "3", setups == 3)


def main():
    with cluster_client(4) as client:
        overhead(client)
        growth()
        utilisation()
    with cluster_client(3):
        reuse()


if __name__ == "__main__":
    main()
