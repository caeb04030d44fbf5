"""Dask's scratch folders. Making one also removes those whose process was killed."""

from __future__ import annotations

import os
import tempfile

from distributed.diskutils import WorkDir, WorkSpace


def new_workdir(parent: str | None, name: str) -> WorkDir:
    """A new folder in ``parent/name``, which is deleted with the returned object."""
    # Each user needs a folder of their own, as they cannot write to each other's.
    if parent is None:
        parent, name = tempfile.gettempdir(), f"{name}-{getattr(os, 'getuid', int)()}"
    base = os.path.join(parent, name)
    workdir: WorkDir = WorkSpace(base).new_work_dir(prefix="part-")
    # Do not delete at exit: the code that uses the folder is yet to remove its own files.
    workdir._finalizer.atexit = False
    return workdir
