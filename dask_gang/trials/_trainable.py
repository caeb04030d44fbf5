"""What users write: a subclass of `Trainable`, or a function."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, overload

from dask_gang._gangs.client.gang import Gang
from dask_gang._values import pickling


class _TrialId:
    """The descriptor of ``trial_id``. Unlike a property, it lets a subclass assign to that name."""

    @overload
    def __get__(self, instance: None, owner: type) -> _TrialId: ...
    @overload
    def __get__(self, instance: Trainable, owner: type) -> int: ...
    def __get__(self, instance: Trainable | None, owner: type) -> _TrialId | int:
        return self if instance is None else instance._dask_gang_trial_id


class Trainable:
    """A model that trains in steps. Subclass it, and write at least `step`.

    An instance lives on the first of its trial's workers, where one thread calls its methods.

    Attributes
    ----------
    config : dict
        The configuration of the current trial.
    gang : Gang
        The trial's workers. Whatever a method submits to Dask runs on them.
    trial_id : int
        The current trial's place in ``runner.trials``.
    """

    config: dict[str, Any]
    gang: Gang
    trial_id = _TrialId()
    _dask_gang_trial_id = -1

    def setup(self, config: dict[str, Any]) -> None:
        """Get ready for a first trial, such as by loading data and making the model."""

    def step(self) -> dict[str, Any]:
        """Train a little and return the metrics. ``{"done": True, ...}`` ends the trial."""
        raise NotImplementedError

    def save(self) -> Any:
        """Return the state, as anything that pickles. Pauses and the best model need it."""
        raise NotImplementedError

    def load(self, state: Any) -> None:
        """Go on from what `save` returned. This is called after `setup` or `reset`."""
        raise NotImplementedError

    def reset(self, config: dict[str, Any]) -> bool | None:
        """Get ready for another trial, in place of `setup`. Return False to decline.

        If ``reset`` is missing, declines or raises, the trial gets a new instance, and one notice
        is logged.
        """
        return False

    def cleanup(self) -> None:
        """Release what `setup` acquired. This is called once, when the instance is dropped.

        The call is left out if the gang is lost or a step is abandoned.
        """


def swap_trial_id(instance: Trainable, id: int) -> int:
    """Set the instance's trial id, and return the previous id."""
    previous, instance._dask_gang_trial_id = instance._dask_gang_trial_id, id
    return previous


#: A subclass of `Trainable`, or a function of a configuration and perhaps a `TrialHandle`.
Objective = type[Trainable] | Callable[..., Any]


def defines(trainable: Objective, method: str) -> bool:
    """Whether ``trainable`` is a class that overrides this method of `Trainable`."""
    is_class = isinstance(trainable, type)
    return is_class and getattr(trainable, method) is not getattr(Trainable, method)


def name_of(trainable: Objective) -> str:
    while isinstance(trainable, partial):
        trainable = trainable.func
    return str(getattr(trainable, "__name__", type(trainable).__name__))


def takes_trial(function: Callable[..., Any]) -> bool:
    """Whether the function takes a `TrialHandle` as its second argument.

    A second parameter that has a default counts only if it is named ``trial``.
    """
    signature = inspect.signature(function)
    try:
        second = list(signature.bind("config", "trial").arguments)[-1]
    except TypeError:
        signature.bind("config")
        return False
    return second == "trial" or signature.parameters[second].default is inspect.Parameter.empty


def check_trainable(trainable: Any) -> None:
    if isinstance(trainable, type) and issubclass(trainable, Trainable):
        if not defines(trainable, "step"):
            raise TypeError(f"{trainable.__name__} must define step()")
        pickling.check(trainable, f"the class {trainable.__name__}")
        return
    if isinstance(trainable, type | Trainable) or not callable(trainable):
        raise TypeError(
            f"the trainable must be a function or a subclass of Trainable, not {trainable!r}"
        )
    name = name_of(trainable)
    kinds = inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction
    if any(is_kind(trainable) for is_kind in kinds):
        raise TypeError(
            f"{name} must be a plain function, which calls trial.report() for each step"
        )
    try:
        takes_trial(trainable)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must take (config, trial) or (config): {error}") from None
    pickling.check(trainable, f"the function {name}")


def lacks_checkpoints(trainable: Objective) -> str | None:
    """Why the trainable cannot be paused, in words for an error, or None if it can."""
    if not isinstance(trainable, type):
        return None if takes_trial(trainable) else f"{name_of(trainable)} takes no trial"
    missing = [f"{method}()" for method in ("save", "load") if not defines(trainable, method)]
    return f"{trainable.__name__} does not define {' and '.join(missing)}" if missing else None
