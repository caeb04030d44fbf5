"""The arguments of ``gang.launch``, checked and packed."""

from __future__ import annotations

import os
import shlex
from collections.abc import Sequence
from numbers import Real

from dask_gang._arguments import shown
from dask_gang._gangs.worker.launch import launch
from dask_gang._hosting.call import Call, pack
from dask_gang._spec import GangSpec, variables


def pack_launch(command: object, cwd: object, spec: GangSpec) -> Call:
    return pack(launch, launch_arguments(command, cwd, spec), None, "command")


def launch_arguments(
    command: object, cwd: object, spec: GangSpec
) -> tuple[list[str], str, bool, bool]:
    """Check the command, and return the arguments that `launch` takes after the rank."""
    if isinstance(command, str):
        raise TypeError(f"command must be a list of words, such as {shlex.split(command)!r}")
    if not isinstance(command, Sequence) or isinstance(command, bytes):
        raise TypeError(f"command must be a list of words, not {shown(command)}")
    if not command:
        raise ValueError("command is empty")
    words = [_word(word, "each word of command") for word in command]
    here = "." if spec["working_dir"] else os.getcwd()
    directory = here if cwd is None else _word(cwd, "cwd")
    return words, directory, cwd is not None, "PATH" not in variables(spec)


def _word(value: object, what: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | os.PathLike | Real):
        raise TypeError(f"{what} must be a string, a number or a path, not {shown(value)}")
    word = os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)
    if "\0" in word:
        raise ValueError(f"{shown(word)} contains a null character")
    return word
