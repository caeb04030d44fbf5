"""Random calls, faults and interruptions, after which every trial must still have its results."""

import random

import pytest
import trainables
from cases import slow
from journals import kept
from trainables import Walk, is_free, walk

from dask_gang.trials import Decision, TrialRunner

lab = trainables.lab
STEPS = 12


class Whimsical:
    def on_result(self, trial, result):
        return Decision.PAUSE if (trial.id + result["n"]) % 5 == 0 else Decision.CONTINUE


@pytest.mark.parametrize("seed", [0, *map(slow, (1, 2, 3))])
def test_no_order_of_calls_corrupts_a_trial(client, lab, tmp_path, seed):
    choice = random.Random(seed)
    options = {"max_steps": STEPS, "checkpoint_every": 3, "max_failures": 99, "path": tmp_path}
    runner = TrialRunner(Walk, metric="loss", policy=Whimsical(), **options)
    stopped = {}
    for _ in range(500):
        live = [trial for trial in runner.trials if trial.status != "TERMINATED"]
        if len(live) < 5:
            number = len(runner.trials)
            for method in ("step", "save"):
                lab.faults[method, number, choice.randint(1, 30)].append(OSError("flaky"))
            runner.add_trial({"seed": number}, workers=choice.choice([1, 1, 2]))
            continue
        trial, luck = choice.choice(live), choice.random()
        if luck < 0.1 and trial.status == "RUNNING":
            runner.pause_trial(trial)
        elif luck < 0.4 and trial.status in ("PENDING", "PAUSED"):
            runner.start_trial(trial)
        elif luck > 0.985:
            runner.stop_trial(trial)
            stopped[trial.id] = len(trial.results)
        elif luck > 0.97:
            runner.close()
            before = [(t.status, t.results, t.failures) for t in runner.trials]
            runner = TrialRunner.restore(tmp_path, Walk, policy=Whimsical())
            assert [(t.status, t.results, t.failures) for t in runner.trials] == before
        else:
            runner.step()
    runner.run()
    for trial in runner.trials:
        if trial.status == "PAUSED":
            runner.start_trial(trial)
    runner.run()
    for trial in runner.trials:
        assert trial.status == "TERMINATED"
        assert trial.results == walk(trial.id, stopped.get(trial.id, STEPS))
    assert is_free(client) and len(kept(tmp_path)) == 1
