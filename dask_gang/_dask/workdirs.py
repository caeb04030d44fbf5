"""Dask's scratch folders, of which a new one removes those whose process was killed."""

from __future__ import annotations

import os
import tempfile

from distributed.diskutils import WorkDir, WorkSpace


def new_workdir(parent: str | None, name: str) -> WorkDir:
    """It is within the folder ``name`` of ``parent``, and goes with the returned object."""
    if parent is None:  # Other users of the machine could not write to this one's folder.
        parent, name = tempfile.gettempdir(), f"{name}-{getattr(os, 'getuid', int)()}"
    base = os.path.join(parent, name)
    workdir: WorkDir = WorkSpace(base).new_work_dir(prefix="part-")
    # At exit, the folder's user is still alive, and is yet to remove its own files.
    workdir._finalizer.atexit = False
    return workdir
