"""XGBoost takes ``distributed.MultiLock`` on its workers, which inside a gang is a turn."""

from __future__ import annotations


def own_message(error: BaseException) -> str | None:
    """The message of an error from XGBoost, without the native stack trace that follows it."""
    return (
        str(error).partition("Stack trace")[0] if type(error).__name__ == "XGBoostError" else None
    )
