"""Stores and rebuilds the trials of a study, and knows when a sampler has run out.

Optuna's private names are all here: a study's storage and ids, and a ``GridSampler``'s grid.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from dask_gang.trials._extras import require
from dask_gang.trials._snapshots import snapshot
from dask_gang.trials._storage import values
from dask_gang.trials._trial import Origin

if TYPE_CHECKING:
    import optuna

Space = Mapping[str, Any] | Callable[["optuna.Trial"], Mapping[str, Any] | None]

_JSON_TYPES = (type(None), bool, int, float, str)
#: The ``grid_id`` of a point that the grid no longer has. Without any id, Optuna would assign one.
_OFF_GRID = -1


class Study:
    """An Optuna study and its search space. ``is_ours`` picks out this experiment's trials."""

    def __init__(
        self, study: optuna.Study, space: Space, is_ours: Callable[[optuna.trial.FrozenTrial], bool]
    ) -> None:
        self._optuna = require("optuna", "OptunaSearch")
        self._states = self._optuna.trial.TrialState
        self._study = study
        self._space = space
        self._is_ours = is_ours
        sampler = study.sampler
        self._grid: Any = (
            sampler if isinstance(sampler, self._optuna.samplers.GridSampler) else None
        )
        self._was_stopped = False

    def ask(self) -> optuna.Trial | None:
        """The next trial, or None if the sampler has nothing new."""
        if self._study.get_trials(deepcopy=False, states=[self._states.WAITING]):
            return self._study.ask()
        if self._grid is not None:
            return self._ask_grid()
        if isinstance(self._study.sampler, self._optuna.samplers.BruteForceSampler):
            # This sampler says that it has run out only in `after_trial`, and repeats points until
            # then. So call that hook before asking.
            for last in self._study.get_trials(deepcopy=False)[-1:]:
                with self._hearing_stop():
                    self._study.sampler.after_trial(self._study, last, self._states.FAIL, None)
        return None if self._was_stopped else self._study.ask()

    def suggest(self, asked: optuna.Trial) -> Mapping[str, Any]:
        """A trial's configuration, copied so that changing it affects neither space nor study."""
        config: Mapping[str, Any] | None
        if isinstance(self._space, Mapping):
            # This is what Study.ask does with distributions, but it suits a reopened trial as well.
            config = {
                name: asked._suggest(name, entry) if self._is_distribution(entry) else entry
                for name, entry in self._space.items()
            }
            return snapshot(config)
        if (config := self._space(asked)) is None:
            return asked.params
        # The function may change an object for its next trial, so copy objects too. Categorical
        # choices are not copied, since they may equal only themselves.
        return snapshot(config, objects=True, keep=self.frozen(asked).params.values())

    def tell(self, asked: optuna.Trial, value: float | None, state: Any) -> None:
        with self._hearing_stop():
            self._study.tell(asked, value, state, skip_if_finished=True)

    def reopen(self, known: optuna.trial.FrozenTrial) -> optuna.Trial:
        asked: optuna.Trial = self._optuna.Trial(self._study, known._trial_id)
        return asked

    def frozen(self, asked: optuna.Trial) -> optuna.trial.FrozenTrial:
        return self._study._storage.get_trial(asked._trial_id)

    def origin(self, key: str, asked: optuna.Trial) -> Origin:
        """What `add` needs to rebuild a trial. Choices that JSON would change become indices."""
        known = self.frozen(asked)
        params: dict[str, Any] = {}
        distributions: dict[str, str | None] = {}
        for name, distribution in known.distributions.items():
            if _has_objects(distribution):
                params[name] = int(distribution.to_internal_repr(known.params[name]))
                distributions[name] = None
            else:
                params[name] = known.params[name]
                distributions[name] = self._optuna.distributions.distribution_to_json(distribution)
        system_attrs = {k: v for k, v in known.system_attrs.items() if k != "search_space"}
        return {
            "key": key,
            "params": params,
            "distributions": distributions,
            "user_attrs": _storable(known.user_attrs),
            "system_attrs": _storable(system_attrs),
            "feasible": is_feasible(known),
        }

    def add(self, origin: Origin, user_attrs: dict[str, Any], number: int) -> None:
        """Add a running trial to a study that lacks it. ``number`` is its place in the search."""
        from_json = self._optuna.distributions.json_to_distribution
        params, stored = dict(origin["params"]), origin["distributions"]
        distributions: dict[str, Any] = {
            name: text and from_json(text) for name, text in stored.items()
        }
        if lacking := [name for name, d in distributions.items() if not d or _has_objects(d)]:
            indexed = {name for name in lacking if stored[name] is None}
            live = self._live_distributions(params, indexed, number)
            distributions.update({name: live[name] for name in lacking})
        system_attrs = dict(origin.get("system_attrs", {}))
        if self._grid is not None:
            # Journals of version 1 lack these, and `GridSampler` takes points by trial number.
            if "system_attrs" not in origin:
                system_attrs["grid_id"] = number
            ids = self._grid_ids(params)  # The grid may have changed, and its ids with it.
            if system_attrs.get("grid_id") not in ids:
                system_attrs["grid_id"] = ids[0] if ids else _OFF_GRID
            system_attrs["search_space"] = self._grid._search_space
        # Study.add_trial would copy the choices, and most objects equal only themselves.
        storage = self._study._storage
        id = storage.create_new_trial(self._study._study_id)
        for name, distribution in distributions.items():
            storage.set_trial_param(
                id, name, distribution.to_internal_repr(params[name]), distribution
            )
        for name, value in system_attrs.items():
            storage.set_trial_system_attr(id, name, value)
        for name, value in {**origin.get("user_attrs", {}), **user_attrs}.items():
            storage.set_trial_user_attr(id, name, value)

    def _live_distributions(
        self, params: dict[str, Any], indexed: set[str], number: int
    ) -> Mapping[str, Any]:
        """Return the space's own distributions. Replace the indices in ``params`` by choices."""
        if isinstance(self._space, Mapping):
            params.update({name: self._space[name].choices[params[name]] for name in indexed})
            return self._space

        class Replay(self._optuna.trial.FixedTrial):  # type: ignore[misc,name-defined]
            def suggest_categorical(self, name: str, choices: Sequence[Any]) -> Any:
                if name in indexed:
                    indexed.remove(name)
                    params[name] = choices[params[name]]
                return super().suggest_categorical(name, choices)

        self._space(replay := Replay(params, number))
        return dict(replay.distributions)

    def _ask_grid(self) -> optuna.Trial | None:
        taken = set()
        for known in self._study.get_trials(deepcopy=False):
            if known.system_attrs.get("grid_id", _OFF_GRID) == _OFF_GRID:
                continue
            if self._grid._same_search_space(known.system_attrs["search_space"]):
                taken.add(known.system_attrs["grid_id"])
            elif known.params and self._is_ours(known):  # The grid has changed since.
                taken.update(self._grid_ids(known.params)[:1])
        while len(taken) < math.prod(map(len, self._grid._search_space.values())):
            asked = self._study.ask()
            if self.frozen(asked).system_attrs.get("grid_id") not in taken:
                return asked
            # The sampler has repeated a point. It picks by trial number, and a rebuilt study may
            # number its trials differently.
            self.tell(asked, None, self._states.FAIL)
        return None

    def _grid_ids(self, params: Mapping[str, Any]) -> list[int]:
        """The ids of the grid's points that have these values."""
        names, equal = self._grid._param_names, self._grid._grid_value_equal
        return [
            id
            for id, point in enumerate(self._grid._all_grids)
            if all(equal(params.get(n, one), one) for n, one in zip(names, point, strict=True))
        ]

    def _is_distribution(self, entry: object) -> bool:
        return isinstance(entry, self._optuna.distributions.BaseDistribution)

    @contextmanager
    def _hearing_stop(self) -> Iterator[None]:
        """Note when a sampler runs out and calls Study.stop, which raises outside optimize."""
        try:
            yield
        except RuntimeError as error:
            if "Study.stop" not in str(error):
                raise
            self._was_stopped = True


def is_feasible(known: optuna.trial.FrozenTrial) -> bool:
    if hasattr(known, "constraints"):  # Optuna 4 has only those of a sampler's constraints_func.
        return all(value <= 0 for value in known.constraints.values())
    return all(value <= 0 for value in known.system_attrs.get("constraints") or ())


def _has_objects(distribution: object) -> bool:
    return any(type(choice) not in _JSON_TYPES for choice in getattr(distribution, "choices", ()))


def _storable(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes that a journal can keep.

    A study in memory accepts any value, and one that cannot be stored must not end the search.
    """
    kept = {}
    for name, value in attributes.items():
        with suppress(values.UnstorableValue):
            values.pack([[[value]]])  # The lists add the depth that it has in its record.
            kept[name] = value
    return kept
