"""Tune two-worker XGBoost trainings on four workers, two at a time, with Optuna and ASHA.

    pip install ".[xgboost,optuna,plot]"
    python examples/tune_xgboost.py --path tuning --plot curves.png

With --path, the same command continues the experiment after Ctrl-C or a crash.
"""

import argparse
from pathlib import Path

import dask.array as da
import optuna
import xgboost.dask
from distributed import Client, LocalCluster, get_client
from xgboost.collective import Config

from dask_gang.trials import ASHA, OptunaSearch, Trainable, TrialRunner

ROUNDS_PER_STEP = 5


def make_data(rows, seed):
    random = da.random.default_rng(seed)
    X = random.normal(size=(rows, 10), chunks=(rows // 4, 10))
    noise = random.normal(scale=0.3, size=rows, chunks=rows // 4)
    return X, X[:, 0] * X[:, 1] + da.sin(3 * X[:, 2]) + abs(X[:, 3]) + noise


class Boosting(Trainable):
    def setup(self, config):
        # Once for each gang: the trials that follow on these workers find the data in place.
        self.client = get_client()
        self.train, self.valid = (
            xgboost.dask.DaskDMatrix(self.client, *self.gang.distribute(*make_data(rows, seed)))
            for rows, seed in [(8000, 0), (2000, 1)]
        )
        self.booster = None

    def reset(self, config):
        self.booster = None
        return True

    def step(self):
        output = xgboost.dask.train(
            self.client,
            self.config,
            self.train,
            num_boost_round=ROUNDS_PER_STEP,
            evals=[(self.valid, "valid")],
            xgb_model=self.booster,
            verbose_eval=False,
            coll_cfg=Config(tracker_host_ip="127.0.0.1"),  # Leave this out on a real cluster.
        )
        self.booster = output["booster"]
        return {"rmse": output["history"]["valid"]["rmse"][-1]}

    def save(self):
        return self.booster

    def load(self, state):
        self.booster = state


def space(trial):
    return {
        "learning_rate": trial.suggest_float("learning_rate", 0.02, 0.6, log=True),
        "max_depth": trial.suggest_int("max_depth", 2, 9),
        "min_child_weight": trial.suggest_float("min_child_weight", 1, 100, log=True),
    }


def tune(num_trials, max_steps, path):
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(n_startup_trials=5))
    options = {"policy": ASHA(reduction_factor=2), "search": OptunaSearch(study, space)}
    if path is not None and (path / "journal.msgpack").exists():
        runner = TrialRunner.restore(path, Boosting, **options)
    else:
        runner = TrialRunner(
            Boosting,
            metric="rmse",
            max_steps=max_steps,
            num_trials=num_trials,
            workers_per_trial=2,
            checkpoint_every=2,
            max_failures=1,
            best_of="finished",
            path=path,
            **options,
        )
    runner.run()
    return runner


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=12, help="how many configurations to try")
    parser.add_argument("--steps", type=int, default=8, help="the most steps of one trial")
    parser.add_argument("--path", type=Path, help="a folder for the journal")
    parser.add_argument("--plot", type=Path, help="a file for the learning curves")
    arguments = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    with (
        LocalCluster(
            n_workers=4, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
        ) as cluster,
        Client(cluster),
    ):
        runner = tune(arguments.trials, arguments.steps, arguments.path)
    print(runner.to_dataframe().drop(columns="error").to_string())
    if runner.best is None:
        raise SystemExit("No trial gave a result.")
    print(f"Best: rmse {runner.best.score:.3f} with {runner.best.config}")
    print(f"Its booster has {runner.best.checkpoint.num_boosted_rounds()} rounds.")
    if arguments.plot:
        runner.plot().figure.savefig(arguments.plot, dpi=150)


if __name__ == "__main__":
    main()
