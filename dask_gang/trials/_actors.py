"""The actors that run `Trainable` classes and functions. Everything here runs on a worker.

A step's result and checkpoint go to the runner through a `Sender`, as a rank's do. If steps follow
each other quickly, they go in the call's return value instead. The runner's next call says whether
to take another step, to save, or to begin another trial.

A *notice* is a warning for the user, which the runner logs once for each topic.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping
from typing import Any

from dask_gang._gangs.client.gang import Gang
from dask_gang._hosting.host import current_host
from dask_gang._reports.transfer import HostCourier
from dask_gang._storage.store import CheckpointStore
from dask_gang._values import payload
from dask_gang.trials._function import FunctionCall, Offered, Step, report_step
from dask_gang.trials._sending import Enclosed, Start, TrialSender, open_store
from dask_gang.trials._trainable import Trainable, defines, name_of, swap_trial_id

#: A step of fewer seconds than this is *quick*: it costs less than a round trip to the runner.
_QUICK = 0.001
#: After `_MANY` quick steps in a row, one call takes steps for up to `_LONGEST_BURST` seconds.
_MANY, _LONGEST_BURST = 20, 0.005
#: A report or checkpoint goes through the scheduler, so that `status` shows it, only if none of its
#: kind has done so within this many seconds.
_FRESH = 0.1

#: What an actor's call returns: whether the trial's function has returned, what it offers, the
#: notices by topic, and the reports that have not been sent yet.
Answer = tuple[bool, Offered, dict[str, str], Enclosed]


class TrialActor:
    """Runs one trial after another."""

    _reports: TrialSender

    def __init__(self) -> None:
        self._courier = HostCourier(current_host.get())
        self._notices: dict[str, str] = {}
        self._quick_steps = 0
        #: When the scheduler last saw each kind of `TrialSender.news`.
        self._posted: dict[str, float] = {}
        self._store: CheckpointStore | None = None

    def begin(self, most: int, *start: Any) -> Answer:
        """Get ready for a trial's next step. If steps are quick, take up to ``most`` of them.

        The fields of `Start` come one by one, so that futures in the configuration are found.
        """
        trial = Start(*start)
        if self._store is None and trial.store is not None:
            self._store = open_store(trial.store)
        self._reports = TrialSender(self._courier, trial, self._store)
        try:
            self._begin(trial)
        finally:
            self._reports.raise_trouble()
        return self.step(most if self._quick_steps >= _MANY else 0)

    def step(self, most: int, preempted: bool = False) -> Answer:
        """Take a step, or up to ``most`` if they are quick."""
        step, began = Step.PLAIN, time.monotonic()
        try:
            for _ in range(most):
                start = time.monotonic()
                step = self._step(preempted)
                now = time.monotonic()
                self._quick_steps = self._quick_steps + 1 if now - start < _QUICK else 0
                is_slow = self._quick_steps < _MANY or now - began > _LONGEST_BURST
                if is_slow or step is not Step.PLAIN:
                    break
        except BaseException:
            self._reports.post()  # The earlier steps of this call still count.
            raise
        finally:
            self._reports.raise_trouble()
        return self._answer(step is Step.RETURNED)

    def save(self) -> Answer:
        try:
            self._save()
        finally:
            self._reports.raise_trouble()
        return self._answer(False)

    def close(self) -> dict[str, str]:
        self._drop()
        return self._notices

    def _answer(self, returned: bool) -> Answer:
        news, now = self._reports.news, time.monotonic()
        if news is not None and now - self._posted.get(news, -math.inf) > _FRESH:
            self._posted[news] = now
            self._reports.post()
        notices, self._notices = self._notices, {}
        return returned, self._offered(), notices, self._reports.enclose()

    def _offered(self) -> Offered:
        return None

    def _begin(self, trial: Start) -> None:
        raise NotImplementedError

    def _step(self, preempted: bool) -> Step:
        raise NotImplementedError

    def _save(self) -> None:
        raise NotImplementedError

    def _drop(self) -> None:
        raise NotImplementedError


class ClassActor(TrialActor):
    """Runs a `Trainable`, and reuses one instance for as long as its ``reset`` agrees."""

    def __init__(self, trainable: type[Trainable], gang: Gang) -> None:
        super().__init__()
        self._class = trainable
        self._gang = gang
        self._instance: Trainable | None = None

    def _save(self) -> None:
        assert self._instance is not None
        self._reports.save(self._instance.save(), f"what {self._class.__name__}.save() returned")

    def _begin(self, trial: Start) -> None:
        if self._instance is None or not self._reset(self._instance, trial.id, trial.config):
            self._drop()
            instance = self._class()
            instance.config, instance.gang = trial.config, self._gang
            swap_trial_id(instance, trial.id)
            self._instance = instance
            instance.setup(trial.config)
        if trial.steps:
            self._instance.load(self._reports.fetch_checkpoint())

    def _step(self, preempted: bool) -> Step:
        assert self._instance is not None
        result = self._instance.step()
        if not isinstance(result, Mapping):
            raise TypeError(
                f"{self._class.__name__}.step() must return a dict of metrics, "
                f"not {type(result).__name__}"
            )
        return report_step(self._reports, result)

    def _reset(self, instance: Trainable, id: int, config: dict[str, Any]) -> bool:
        """Try to reuse the instance for another trial, and return whether that has worked."""
        previous, instance.config = instance.config, config
        previous_id = swap_trial_id(instance, id)
        try:
            answer = instance.reset(config)
        except Exception as error:
            why = f"raised {payload.describe_error(error)}"
        else:
            if answer is None or answer:
                return True
            why = "returned False" if defines(self._class, "reset") else "is not defined"
        instance.config = previous
        swap_trial_id(instance, previous_id)
        self._notices["reset"] = (
            f"{self._class.__name__}.reset() {why}, so the trial gets a fresh actor and a new "
            "setup(). If that is what you want, pass reuse_actors=False."
        )
        return False

    def _drop(self) -> None:
        instance, self._instance = self._instance, None
        if instance is not None:
            try:
                instance.cleanup()
            except Exception as error:
                self._notices["cleanup"] = (
                    f"{self._class.__name__}.cleanup() raised {payload.describe_error(error)}"
                )


class FunctionActor(TrialActor):
    """Calls a function once for each trial. A step runs it from one report to the next."""

    def __init__(self, function: Callable[..., Any], gang: Gang, metric: str) -> None:
        super().__init__()
        self._function = function
        self._gang = gang
        self._metric = metric
        self._call: FunctionCall | None = None

    def _begin(self, trial: Start) -> None:
        self._drop()
        self._call = FunctionCall(
            self._function, trial.id, trial.config, self._reports, self._gang, self._metric
        )

    def _step(self, preempted: bool) -> Step:
        assert self._call is not None
        self._call.is_preempted = preempted
        step = self._call.advance()
        if step is Step.RETURNED and self._call.offer is not None:
            try:
                self._call.save()
            except Exception as error:  # The user did not ask for this save, so it fails no trial.
                text = payload.describe_error(error)
                self._notices[f"save {text}"] = f"A trial's last state could not be kept: {text}"
        return step

    def _offered(self) -> Offered:
        return None if self._call is None else self._call.offered

    def _save(self) -> None:
        assert self._call is not None
        self._call.save()

    def _drop(self) -> None:
        call, self._call = self._call, None
        if call is not None and (error := call.stop()) is not None:
            self._notices["cleanup"] = (
                f"{name_of(self._function)} raised {payload.describe_error(error)} "
                "while its trial was being stopped or paused"
            )
