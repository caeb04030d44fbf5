"""Distributed XGBoost in trials, as the example does it."""

import runpy
import time

import pytest
from clusters import TESTS, start_cluster
from distributed import Client
from trainables import is_free


def test_two_xgboost_trials_at_a_time_on_their_own_workers(tmp_path):
    pytest.importorskip("xgboost")
    pytest.importorskip("optuna")
    example = runpy.run_path(str(TESTS.parent / "examples" / "tune_xgboost.py"))

    class Watched(example["Boosting"]):
        def step(self):
            start = time.time()
            result = super().step()
            rounds = self.booster.num_boosted_rounds()
            return {
                **result,
                "span": (start, time.time()),
                "on": set(self.gang.workers),
                "n": rounds,
            }

    example["tune"].__globals__["Boosting"] = Watched
    with start_cluster(4, processes=True) as cluster, Client(cluster) as client:
        runner = example["tune"](6, 3, tmp_path)
        assert is_free(client)
    assert [(trial.status, trial.failures) for trial in runner.trials] == [("TERMINATED", 0)] * 6
    # Not runner.best: a trial that overfits at its end can lose to one that was stopped early.
    whole = [trial.results for trial in runner.trials if len(trial.results) == 3]
    assert {tuple(result["n"] for result in results) for results in whole} == {(5, 10, 15)}
    assert runner.best.score < max(trial.results[0]["rmse"] for trial in runner.trials)
    results = [result for trial in runner.trials for result in trial.results]
    together = [
        (a, b) for a in results for b in results if a["span"][0] < b["span"][0] < a["span"][1]
    ]
    assert together and all(len(a["on"] | b["on"]) == 4 for a, b in together)
