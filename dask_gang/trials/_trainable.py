"""The class that users write, and the actor that runs it. Everything here runs on a worker."""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from typing import Any

from dask_gang._gangs.client.gang import Gang
from dask_gang._runtime import payload


class Trainable:
    """A model that trains in steps. Subclass it, and write at least `step`.

    An instance lives on the first of its trial's workers, where one thread calls its methods.

    Attributes
    ----------
    config : dict
        The configuration of the current trial.
    gang : Gang
        The trial's workers. Whatever a method submits to Dask runs on them.
    """

    config: dict[str, Any]
    gang: Gang

    def setup(self, config: dict[str, Any]) -> None:
        """Get ready for a first trial, such as by loading data and making the model."""

    def step(self) -> dict[str, Any]:
        """Train a little and return the metrics. ``{"done": True, ...}`` ends the trial."""
        raise NotImplementedError

    def save(self) -> Any:
        """Return the state, as anything that pickles. Pauses and checkpoints need it."""
        raise NotImplementedError

    def load(self, state: Any) -> None:
        """Go on from what `save` returned. It is called after `setup` or `reset`."""
        raise NotImplementedError

    def reset(self, config: dict[str, Any]) -> bool | None:
        """Get ready for another trial, in place of `setup`. Return False to decline."""
        return False

    def cleanup(self) -> None:
        """Let go of what `setup` took. It is called once, when the instance is dropped."""


def defines(trainable: type[Trainable], method: str) -> bool:
    return getattr(trainable, method) is not getattr(Trainable, method)


def check_trainable(trainable: object) -> None:
    if not (isinstance(trainable, type) and issubclass(trainable, Trainable)):
        raise TypeError(f"the trainable must be a subclass of Trainable, not {trainable!r}")
    if not defines(trainable, "step"):
        raise TypeError(f"{trainable.__name__} must define step()")
    payload.dump(trainable, f"the class {trainable.__name__}")


def lacks_checkpoints(trainable: type[Trainable]) -> str | None:
    """What keeps the trainable from being paused, if anything."""
    missing = [f"{method}()" for method in ("save", "load") if not defines(trainable, method)]
    return f"{trainable.__name__} does not define {' and '.join(missing)}" if missing else None


class TrainableActor:
    """Runs one trial after another, on one instance of the trainable where it can."""

    def __init__(self, trainable: type[Trainable], gang: Gang, reuse: bool) -> None:
        self._class = trainable
        self._gang = gang
        self._reuse = reuse
        self._instance: Trainable | None = None
        self._notices: dict[str, str] = {}

    def begin(self, config: dict[str, Any], state: bytes | None) -> dict[str, str]:
        """Get ready for a trial's next step. Return what the user should hear, by topic."""
        if self._instance is None or not (self._reuse and self._reset(self._instance, config)):
            self._drop()
            instance = self._class()
            instance.config, instance.gang = config, self._gang
            self._instance = instance
            instance.setup(config)
        if state is not None:
            self._instance.load(pickle.loads(state))
        notices, self._notices = self._notices, {}
        return notices

    def step(self) -> dict[str, Any]:
        assert self._instance is not None
        result = self._instance.step()
        if not isinstance(result, Mapping):
            raise TypeError(
                f"{self._class.__name__}.step() must return a dict of metrics, "
                f"not {type(result).__name__}"
            )
        # A "done" that has no truth value must fail its trial here, not the runner later.
        bool(result.get("done"))
        return dict(result)

    def save(self) -> bytes:
        assert self._instance is not None
        return payload.dump(self._instance.save(), f"what {self._class.__name__}.save() returned")

    def close(self) -> dict[str, str]:
        self._drop()
        return self._notices

    def _reset(self, instance: Trainable, config: dict[str, Any]) -> bool:
        previous, instance.config = instance.config, config
        try:
            answer = instance.reset(config)
        except Exception as error:
            why = f"raised {payload.describe_error(error)}"
        else:
            if answer is None or answer:
                return True
            why = "returned False" if defines(self._class, "reset") else "is not defined"
        instance.config = previous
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
