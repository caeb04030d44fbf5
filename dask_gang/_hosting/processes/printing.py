"""Shows what children print to their owner."""

from __future__ import annotations

import contextvars
import sys
from contextlib import suppress
from typing import Any

from distributed import Client

from dask_gang._channel.messages import handles
from dask_gang._hosting.processes.messages import Printed
from dask_gang._hosting.processes.output import as_text
from dask_gang._leases.client import ClientLease


class Printer:
    """Shows a child's lines to its owner. Make it in the caller's context.

    That context is how a notebook knows which cell the lines belong to.
    """

    def __init__(self) -> None:
        self._context = contextvars.copy_context()

    def show(self, message: Printed) -> None:
        text = "".join(f"[{message.mark}] {as_text(line)}\n" for line in message.lines)
        stream: Any = sys.stderr if message.stderr else sys.stdout
        encoding = getattr(stream, "encoding", None) or "utf-8"
        with suppress(OSError, ValueError):  # The stream is closed, which must not end the run.
            text = text.encode(encoding, "backslashreplace").decode(encoding)
            self._context.run(print, text, end="", file=stream)
            if stream in (sys.__stdout__, sys.__stderr__):  # A notebook's flush waits for a reply.
                stream.flush()


class PrintingLease(ClientLease):
    """A lease under which ranks may run in children."""

    def __init__(self, client: Client, kind: str) -> None:
        super().__init__(client, kind)
        self._printer = Printer()

    @handles(Printed)
    def _on_printed(self, message: Printed) -> None:
        self._printer.show(message)
