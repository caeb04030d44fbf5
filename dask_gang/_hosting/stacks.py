"""Where a host's code is, as text. It looks the same for a thread and for a process."""

from __future__ import annotations

import re
import signal
import sys
import traceback
from collections.abc import Iterable

#: On this signal `faulthandler` writes a process's stacks, even while native code holds the GIL.
#: A process that has no handler for it ignores it. Windows has no such signal.
DUMP_SIGNAL = getattr(signal, "SIGURG", 0)
NOT_RUNNING = "  It runs no code at present.\n"

_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
#: The file, line and function of each call, the outermost first.
Frames = list[tuple[str, int, str]]


def of_thread(ident: int | None) -> str:
    frame = sys._current_frames().get(ident or 0)
    if frame is None:
        return NOT_RUNNING
    calls = traceback.extract_stack(frame)
    return _format((call.filename, call.lineno or 0, call.name) for call in calls)


def threads_in(dump: str) -> list[Frames]:
    """Read what `faulthandler` has written. It lists the newest thread and call first."""
    threads = [_FRAME.findall(block)[::-1] for block in dump.split("\n\n")[::-1]]
    return [[(file, int(line), name) for file, line, name in calls] for calls in threads if calls]


def of_threads(threads: list[Frames]) -> str:
    return "Another thread:\n".join(map(_format, threads))


def _format(calls: Iterable[tuple[str, int, str]]) -> str:
    return "".join(traceback.format_list([traceback.FrameSummary(*call) for call in calls]))
