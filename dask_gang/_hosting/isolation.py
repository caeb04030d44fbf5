"""Tells users when their code has failed because of where it ran."""

from __future__ import annotations

from dask_gang._errors import add_note

NEEDS_PROCESS = 'This code ran on a thread of its worker, and needs isolation="process".'
NEEDS_CODE = (
    "The worker does not have this module. If it is your own, pass the folder that has it as "
    "working_dir, and see that .gitignore does not list it. Otherwise install it on the workers."
)


def explain_missing_module(error: BaseException) -> None:
    if isinstance(error, ModuleNotFoundError) and NEEDS_CODE not in getattr(error, "__notes__", ()):
        add_note(error, NEEDS_CODE)


def explain_thread_limit(error: BaseException) -> None:
    """If only a process can do what has raised ``error``, say so in its message."""
    if isinstance(error, SystemExit):
        add_note(error, NEEDS_PROCESS)  # The argument is the exit code, so it must not change.
        return
    limits = ("only works in main thread", "daemonic processes are not allowed to have children")
    text = error.args[0] if len(error.args) == 1 else None
    if isinstance(text, str) and any(limit in text for limit in limits):
        error.args = (f"{text.removesuffix(f'. {NEEDS_PROCESS}')}. {NEEDS_PROCESS}",)
