"""Replaces a child with a program, which is then stopped, watched and heard as the child was."""

from __future__ import annotations

import os
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

#: The file to which this child writes its stacks.
stacks_descriptor = -1


def become(command: Sequence[str], variables: Mapping[str, str]) -> NoReturn:
    env = {"PYTHONUNBUFFERED": "1", **os.environ, **variables}
    path = [str(Path(__file__).with_name("startup")), env.get("PYTHONPATH")]
    env["PYTHONPATH"] = os.pathsep.join(filter(None, path))
    inode = os.fstat(stacks_descriptor).st_ino
    env["_DASK_GANG_STACKS"] = f"{stacks_descriptor} {inode}"
    os.set_inheritable(stacks_descriptor, True)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and that is inherited.
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    try:
        os.execvpe(command[0], list(command), env)
    except OSError as error:
        raise OSError(error.errno, error.strerror, command[0]) from None
