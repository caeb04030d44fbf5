"""A trial's exception in the journal: as text that always opens, and as a pickle that may."""

from __future__ import annotations

import pickle
import traceback
from typing import Any

from dask_gang._channel import payload
from dask_gang._errors import GangError, add_note


def describe(error: BaseException) -> dict[str, Any]:
    try:
        pickled = payload.dump(error, "the exception")
    except (TypeError, ValueError):
        pickled = None
    return {
        "text": payload.describe_error(error),
        "traceback": "".join(traceback.format_exception(error)),
        "pickle": pickled,
    }


def revive(description: dict[str, Any]) -> BaseException:
    try:
        error: BaseException = pickle.loads(description["pickle"])
    except Exception:
        error = GangError(description["text"])
    add_note(error, f"As the journal has it:\n{description['traceback']}")
    return error
