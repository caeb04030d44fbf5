"""Population based training (Jaderberg et al., 2017)."""

from __future__ import annotations

import inspect
import math
import random
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from numbers import Integral, Real
from typing import Any

from dask_gang._arguments import finite_number, whole_number
from dask_gang.trials._policies import Decision, Inherit, Rungs
from dask_gang.trials._snapshots import snapshot
from dask_gang.trials._trial import Trial, TrialState

#: The chance that a value is drawn anew, and the factors by which a number is scaled otherwise.
_RESAMPLING, _FACTORS = 0.25, (0.8, 1.2)


class PBT(Rungs):
    """Population based training: the weakest trials take over from the strongest.

    All trials pause every ``interval`` steps. Each of the weakest then gets the checkpoint and a
    perturbed configuration of one of the strongest, and all go on. It needs checkpoints and a
    search that ends. Each result gets the key ``"config"``, and ``Trial.lineage`` lists takeovers.

    Parameters
    ----------
    interval : int
        The number of steps between two selections.
    mutations : dict
        For each key of the configuration that may change: a list of choices, a ``(low, high)``
        tuple, a function that draws a value, or a function from the old value to a new one.
        The last kind gets a copy of the old value, which it may change.
    quantile : float
        The share of the trials that count as weakest, and as strongest. At most 0.5.
    seed : int, optional
        Makes the policy's own choices repeatable, whatever the timing, and across a restore.

    Notes
    -----
    The population may be larger than the cluster. The heir's value is a neighbour of the parent's
    in a list. For a range or a function without arguments it is the parent's times 0.8 or 1.2,
    within the range, and an integer if both ends are. In these three cases a value is drawn anew
    one time in four, and whenever scaling would not change it. A positive range that spans a factor
    of 100 is drawn on a log scale.

    A function should give a checkpoint at every ``interval``. Otherwise an heir replays the steps
    since the last one with its new configuration, and a crash during a selection can change the
    outcome despite a ``seed``.
    """

    def __init__(
        self,
        interval: int,
        mutations: Mapping[str, Any],
        quantile: float = 0.25,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        self.interval = whole_number(interval, "interval", minimum=1)
        if not isinstance(mutations, Mapping):
            raise TypeError(
                f"mutations must be a dict, such as {{'lr': (1e-4, 0.1)}}, not {mutations!r}"
            )
        self.mutations = dict(mutations)
        for name, given in mutations.items():
            _mutator(name, given)
        self.quantile = finite_number(quantile, "quantile")
        if not 0 < self.quantile <= 0.5:
            raise ValueError(f"quantile must be above 0 and at most 0.5, not {quantile!r}")
        self.seed = None if seed is None else whole_number(seed, "seed", minimum=0)

    def __repr__(self) -> str:
        return f"PBT(interval={self.interval}, mutations of {list(self.mutations)})"

    def on_result(self, trial: Trial, result: dict[str, Any]) -> Decision:
        if missing := [name for name in self.mutations if name not in trial.config]:
            raise ValueError(
                f"mutations names {missing[0]!r}, which the configuration of trial {trial.id} lacks"
            )
        result["config"] = snapshot(trial.config)
        if len(trial.results) % self.interval:
            return Decision.CONTINUE
        self._record(trial, result)
        return Decision.PAUSE

    def choose(self, paused: Sequence[Trial]) -> Mapping[Trial, Decision | Inherit]:
        # Trials that are ahead, as after a restore, wait for the others to catch up.
        step = min(len(trial.results) for trial in paused)
        here = {trial.id: trial for trial in paused if len(trial.results) == step}
        rung = self._rung_of(next(iter(here.values())))
        scored = [id for _, id in rung.ranking]
        order = scored + sorted(rung.costs.keys() - set(scored))
        count = min(math.ceil(len(order) * self.quantile), len(order) // 2)
        parents = [here[id] for id in scored[:count] if id in here]
        decisions: dict[Trial, Decision | Inherit] = dict.fromkeys(here.values(), Decision.CONTINUE)
        for id in order[len(order) - count :] if parents else ():
            # After an interruption in the middle of a selection, a trial may have inherited
            # already.
            if id in here and all(entry.step != step for entry in here[id].lineage):
                decisions[here[id]] = self._inherit(here[id], parents)
        return decisions

    def _inherit(self, trial: Trial, parents: list[Trial]) -> Inherit:
        seed = None if self.seed is None else f"{self.seed} {trial.id} {len(trial.results)}"
        chance = random.Random(seed)
        parent = chance.choice(parents)
        if TrialState.of(parent).checkpoint is None:
            raise TypeError(
                f"PBT copies checkpoints, and trial {parent.id} has given none. "
                "Use trial.report(metrics, checkpoint=state)."
            )
        changes = {
            name: _mutator(name, given)(parent.config[name], chance)
            for name, given in self.mutations.items()
        }
        return Inherit(parent, snapshot({**parent.config, **changes}))


Mutator = Callable[[Any, random.Random], Any]


def _mutator(name: str, given: Any) -> Mutator:
    what = f"mutations[{name!r}]"
    if callable(given):

        def call(*old: Any) -> Any:
            # The function may change its argument, and may keep and change what it returns.
            return snapshot(given(*snapshot(old, objects=True, large=True)), objects=True)

        if _needs_an_argument(given):
            return lambda old, chance: call(old)
        return lambda old, chance: _scaled(old, chance, call, -math.inf, math.inf)
    if isinstance(given, tuple) and len(given) == 2 and all(map(_is_number, given)):
        low, high = given
        if not finite_number(low, what) < finite_number(high, what):
            raise ValueError(f"{what} must be (low, high), not {given!r}. For choices, use a list.")
        return lambda old, chance: _scaled(old, chance, lambda: _draw(low, high, chance), low, high)
    is_collection = isinstance(given, Iterable) and isinstance(given, Sized)
    if not is_collection or isinstance(given, str | bytes | Mapping):
        raise TypeError(
            f"{what} must be a list of choices, a (low, high) tuple or a function, not {given!r}"
        )
    if not (choices := list(given)):
        raise ValueError(f"{what} has no choices")
    return lambda old, chance: _neighbour(old, chance, choices)


def _needs_an_argument(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return True
    except ValueError:  # Some built-in functions, such as random.random, have no signature.
        pass
    return False


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _draw(low: Any, high: Any, chance: random.Random) -> float:
    if isinstance(low, Integral) and isinstance(high, Integral):
        return chance.randint(int(low), int(high))
    if low > 0 and high / low >= 100:  # A range such as that of a learning rate.
        return float(min(max(low * (high / low) ** chance.random(), low), high))
    return chance.uniform(low, high)


def _scaled(
    old: Any, chance: random.Random, draw: Callable[[], Any], low: float, high: float
) -> Any:
    """Scale a number, or call ``draw``: at random, or if scaling changes nothing, as with zero."""
    if not _is_number(old) or chance.random() < _RESAMPLING:
        return draw()
    new = old * chance.choice(_FACTORS)
    # A whole number stays whole, unless its range says that it need not.
    is_whole = isinstance(low, Integral) and isinstance(high, Integral)
    if is_whole or (isinstance(old, Integral) and math.isinf(low)):
        new = round(new)
    new = min(max(new, low), high)
    return draw() if new == old else new


def _neighbour(old: Any, chance: random.Random, choices: list[Any]) -> Any:
    if old not in choices or len(choices) == 1 or chance.random() < _RESAMPLING:
        return chance.choice(choices)
    at = choices.index(old)
    return choices[chance.choice([n for n in (at - 1, at + 1) if 0 <= n < len(choices)])]
