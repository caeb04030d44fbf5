"""The callbacks of ``set_callbacks``, which scikit-learn has from version 1.9.

The search's own tasks call their hooks on the client, so a callback sees them all. Only a callback
that is propagated into the estimator runs on the workers, as a copy.
"""

from __future__ import annotations

import pickle
import socket
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from dask_gang._errors import GangError
from dask_gang._values import payload

_EVALUATION, _REFIT = "candidate-split-evaluation", "refit-with-best-params"


def callbacks_of(search: Any) -> list[Any]:
    return list(getattr(search, "_skl_callbacks", ()))


def managing(search: Any) -> AbstractContextManager[None]:
    """A context manager that tears the search's callbacks down at the end of its block."""
    if not callbacks_of(search):
        return nullcontext()
    from sklearn.callback._callback_support import callback_management_context

    manager: AbstractContextManager[None] = callback_management_context(search)
    return manager


class Propagation:
    """Passes scikit-learn's auto-propagated callbacks on to the models that workers fit.

    ``parent`` is the callback context of the search's task, or None if nothing is propagated.
    """

    def __init__(self, parent: Any = None, task_name: str = "") -> None:
        self._parent = None if parent is None else payload.dump(parent, "a callback")
        self._task_name = task_name
        self._host = socket.gethostname()

    @contextmanager
    def to(self, model: Any, task_id: int | None) -> Iterator[None]:
        if self._parent is None or not hasattr(model, "set_callbacks"):
            yield
            return
        from sklearn.callback import ProgressBar

        # Use a fresh copy of the context: it takes each subtask only once, and a fold may be
        # replayed.
        context = pickle.loads(self._parent).subcontext(self._task_name, task_id)
        with context.propagate_callback_context(model):
            has_bar = any(isinstance(one, ProgressBar) for one in callbacks_of(model))
            if has_bar and socket.gethostname() != self._host:
                # The bar's own error would count as a failed fit, for only those candidates that
                # run on other machines.
                raise GangError(
                    "scikit-learn's ProgressBar cannot follow a fit on another machine. "
                    "Use ProgressBar(max_propagation_depth=0), or progress=True."
                )
            yield


class Hooks:
    """Calls the callbacks' hooks during one ``fit``, for the same tasks as ``GridSearchCV``."""

    def __init__(self, search: Any, X: Any, y: Any, sample_weight: Any) -> None:
        self.exist = bool(callbacks_of(search))
        self._search = search
        self._data = {"estimator": search, "X": X, "y": y, "metadata": metadata(sample_weight)}
        self._evaluated: set[int] = set()
        if self.exist:
            self._root = search._init_callback_context(max_subtasks=1 + bool(search.refit))
            self._root.call_on_fit_task_begin(**self._data)

    @contextmanager
    def searching(self, fits: int | None) -> Iterator[Propagation]:
        if not self.exist:
            yield Propagation()
            return
        self._searching = self._root.subcontext("search", None, fits, sequential_subtasks=False)
        self._searching.call_on_fit_task_begin(estimator=self._search)
        yield self._propagation(self._searching, _EVALUATION)
        self._searching.call_on_fit_task_end(estimator=self._search)

    def evaluated(self, task_id: int, model: Any, **data: Callable[[], Any]) -> None:
        """Call both hooks for a fold whose result has come, unless it has come before."""
        if task_id not in self._evaluated:
            self._evaluated.add(task_id)
            context = self._searching.subcontext(_EVALUATION, task_id)
            with context.propagate_callback_context(model):
                context.call_on_fit_task_begin(estimator=self._search, **data)
            context.call_on_fit_task_end(estimator=self._search, **data)

    @contextmanager
    def refitting(self, model: Any) -> Iterator[Propagation]:
        if not self.exist:
            yield Propagation()
            return
        propagation = self._propagation(self._root, _REFIT)
        context = self._root.subcontext(_REFIT)
        with context.propagate_callback_context(model):
            context.call_on_fit_task_begin(**self._data)
        yield propagation
        context.call_on_fit_task_end(**self._data)

    def end(self) -> None:
        if self.exist:
            self._root.call_on_fit_task_end(**self._data)

    def _propagation(self, parent: Any, task_name: str) -> Propagation:
        from sklearn.callback import AutoPropagatedCallback

        propagated = (isinstance(c, AutoPropagatedCallback) for c in callbacks_of(self._search))
        return Propagation(parent, task_name) if any(propagated) else Propagation()


def metadata(sample_weight: Any) -> dict[str, Any] | None:
    return None if sample_weight is None else {"sample_weight": sample_weight}
