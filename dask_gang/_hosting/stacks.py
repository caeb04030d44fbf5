"""Where a host's code is, as text. It looks the same for a thread and for a process."""

from __future__ import annotations

import re
import sys
import traceback
from pathlib import Path

from dask_gang._text import printable

NOT_RUNNING = "  It runs no code at present.\n"

_PACKAGE = str(Path(__file__).parents[1])
#: A thread with one of these functions on its stack is ours, not the user's, and is not shown.
_OURS = {"_run_dask_gang_loop", "_dask_gang_stacks"}
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
#: The file, line and function of each call, the outermost first.
Frames = list[tuple[str, int, str]]

#: Maps the ident of a host's thread that only waits to the ident of the thread that runs its code.
DELEGATES: dict[int, int] = {}


def of_thread(ident: int | None) -> str:
    frame = sys._current_frames().get(DELEGATES.get(ident or 0, ident or 0))
    if frame is None:
        return NOT_RUNNING
    calls = traceback.extract_stack(frame)
    return _format([(call.filename, call.lineno or 0, call.name) for call in calls])


def of_dump(dump: str) -> str:
    """Format a dump of `faulthandler`, which lists the newest thread and call first."""
    threads = [
        [(file, int(line), name) for file, line, name in _FRAME.findall(block)[::-1]]
        for block in dump.split("\n\n")[::-1]
    ]
    return "Another thread:\n".join(_format(calls) for calls in threads if _is_of_interest(calls))


def _is_of_interest(calls: Frames) -> bool:
    if not calls or any(name in _OURS for _, _, name in calls):
        return False
    file, _, name = calls[-1]
    return not (name == "_worker" and file.endswith("thread.py"))  # An executor's idle thread.


def _format(calls: Frames) -> str:
    """Format a stack like a traceback, without our own calls that lead to the user's code."""
    for depth, (file, _, function) in enumerate(calls):
        if function == "_execute" and file.startswith(_PACKAGE):
            calls = calls[depth + 1 :] or calls
            break
    text = "".join(traceback.format_list([traceback.FrameSummary(*call) for call in calls]))
    return "\n".join(map(printable, text.split("\n")))
