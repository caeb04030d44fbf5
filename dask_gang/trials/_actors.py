"""The actors that run trainables of both kinds. Everything here runs on a worker."""

from __future__ import annotations

import pickle
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from dask_gang._gangs.client.gang import Gang
from dask_gang._hosting.messages import Reply
from dask_gang._runtime import payload
from dask_gang.trials._function import FunctionCall
from dask_gang.trials._trainable import Trainable, defines, name_of

#: A round trip costs more than a step that takes less than this many seconds.
_QUICK = 0.001
#: After so many quick steps in a row, an actor takes more in one call, for up to so many seconds.
_MANY, _LONGEST_BURST = 20, 0.005


class Step(NamedTuple):
    #: It is None if a function has returned None.
    result: dict[str, Any] | None
    #: The checkpoint that a function gave with the result.
    state: bytes | None = None
    #: Whether the function has returned.
    returned: bool = False


class Progress(NamedTuple):
    """The answer to a call. ``state`` and ``returned`` are those of its last step."""

    #: Each result is pickled at once, since the next step may change it. An error comes last.
    replies: list[Reply]
    state: bytes | None
    returned: bool
    #: What the user should hear, by topic.
    notices: dict[str, str]


class TrialActor:
    """Runs one trial after another."""

    def __init__(self) -> None:
        self._notices: dict[str, str] = {}
        self._quick_steps = 0

    def begin(self, id: int, config: dict[str, Any], state: bytes | None, most: int) -> Progress:
        """Get ready for a trial's next step. If steps are quick, take up to ``most`` of them."""
        self._begin(id, config, state)
        return self.step(most if self._quick_steps >= _MANY else 0)

    def step(self, most: int, preempted: bool = False) -> Progress:
        """Take a step, or up to ``most`` if they are quick."""
        replies: list[Reply] = []
        step, began = Step(None), time.monotonic()
        for _ in range(most):
            start = time.monotonic()
            try:
                step = self._step(preempted)
                if step.result is None:
                    break
                # A "done" that has no truth value must fail its trial here, not the runner later.
                is_done = bool(step.result.get("done"))
                replies.append((payload.dump(step.result, "the result"), ""))
            except BaseException as error:
                if not replies:
                    raise
                replies.append((payload.dump_error(error), payload.describe_error(error)))
                step = Step(None)
                break
            now = time.monotonic()
            self._quick_steps = self._quick_steps + 1 if now - start < _QUICK else 0
            is_slow = self._quick_steps < _MANY or now - began > _LONGEST_BURST
            if is_slow or is_done or step.returned or step.state is not None:
                break
        notices, self._notices = self._notices, {}
        return Progress(replies, step.state, step.returned, notices)

    def close(self) -> dict[str, str]:
        self._drop()
        return self._notices

    def _begin(self, id: int, config: dict[str, Any], state: bytes | None) -> None:
        raise NotImplementedError

    def _step(self, preempted: bool) -> Step:
        raise NotImplementedError

    def _drop(self) -> None:
        raise NotImplementedError


class ClassActor(TrialActor):
    """It keeps one instance of the trainable for as long as it can."""

    def __init__(self, trainable: type[Trainable], gang: Gang, reuse: bool) -> None:
        super().__init__()
        self._class = trainable
        self._gang = gang
        self._reuse = reuse
        self._instance: Trainable | None = None

    def save(self) -> bytes:
        assert self._instance is not None
        return payload.dump(self._instance.save(), f"what {self._class.__name__}.save() returned")

    def _begin(self, id: int, config: dict[str, Any], state: bytes | None) -> None:
        if self._instance is None or not (self._reuse and self._reset(self._instance, id, config)):
            self._drop()
            instance = self._class()
            instance.config, instance.gang = config, self._gang
            _set_trial_id(instance, id)
            self._instance = instance
            instance.setup(config)
        if state is not None:
            self._instance.load(pickle.loads(state))

    def _step(self, preempted: bool) -> Step:
        assert self._instance is not None
        result = self._instance.step()
        if not isinstance(result, Mapping):
            raise TypeError(
                f"{self._class.__name__}.step() must return a dict of metrics, "
                f"not {type(result).__name__}"
            )
        return Step(dict(result))

    def _reset(self, instance: Trainable, id: int, config: dict[str, Any]) -> bool:
        previous, instance.config = instance.config, config
        previous_id = _set_trial_id(instance, id)
        try:
            answer = instance.reset(config)
        except Exception as error:
            why = f"raised {payload.describe_error(error)}"
        else:
            if answer is None or answer:
                return True
            why = "returned False" if defines(self._class, "reset") else "is not defined"
        instance.config = previous
        _set_trial_id(instance, previous_id)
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


def _set_trial_id(instance: Trainable, id: int) -> int:
    """Return the previous one."""
    previous, instance._dask_gang_trial_id = instance._dask_gang_trial_id, id
    return previous


class FunctionActor(TrialActor):
    """It calls the function once for each trial, and lets it run from one report to the next."""

    def __init__(self, function: Callable[..., Any], gang: Gang, metric: str) -> None:
        super().__init__()
        self._function = function
        self._gang = gang
        self._metric = metric
        self._call: FunctionCall | None = None

    def _begin(self, id: int, config: dict[str, Any], state: bytes | None) -> None:
        self._drop()
        self._call = FunctionCall(self._function, id, config, state, self._gang, self._metric)

    def _step(self, preempted: bool) -> Step:
        assert self._call is not None
        self._call.is_preempted = preempted
        return Step(*self._call.advance())

    def _drop(self) -> None:
        call, self._call = self._call, None
        if call is not None and (error := call.stop()) is not None:
            self._notices["cleanup"] = (
                f"{name_of(self._function)} raised {payload.describe_error(error)} "
                "while its trial was being stopped or paused"
            )
