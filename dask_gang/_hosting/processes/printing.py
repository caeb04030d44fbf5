"""Shows what children print to their owner."""

from __future__ import annotations

import contextvars
import sys
from contextlib import suppress
from typing import Any

from distributed import Client

from dask_gang._channel.messages import Addressed, handles
from dask_gang._hosting.processes.messages import Printed, Printing
from dask_gang._hosting.processes.output import as_text
from dask_gang._leases.client import ClientLease
from dask_gang._text import plural


class Printer:
    """Shows a child's lines to its owner. Make it in the caller's context.

    That context is how a notebook knows which cell the lines belong to.
    """

    def __init__(self) -> None:
        self._context = contextvars.copy_context()

    def show(self, message: Printed) -> None:
        lines = list(message.lines)
        if message.dropped:
            why = "this client or the scheduler was frozen, or too slow for it"
            lines.append(f"... dropped {plural(message.dropped, 'line')} of output: {why}")
        text = "".join(f"[{message.mark}] {as_text(line)}\n" for line in lines)
        stream: Any = sys.stderr if message.stderr else sys.stdout
        encoding = getattr(stream, "encoding", None) or "utf-8"
        with suppress(OSError, ValueError):  # The stream is closed, which must not end the run.
            text = text.encode(encoding, "backslashreplace").decode(encoding)
            self._context.run(print, text, end="", file=stream)
            if stream in (sys.__stdout__, sys.__stderr__):  # A notebook's flush waits for a reply.
                stream.flush()


class PrintingLease(ClientLease):
    """A lease under which ranks may run in children.

    What the children print while they are being stopped is shown too, although the lease has ended
    on the client.
    """

    def __init__(self, client: Client, kind: str) -> None:
        super().__init__(client, kind)
        self._printer = Printer()
        #: Under how many leases children may print. A job's earlier attempts may still be stopping.
        self._printing = 0

    def finish(self) -> None:
        super().finish()
        if self._printing and not self.channel.problem:
            self.channel.listeners[self.id] = self._hear_rest

    def _hear_rest(self, message: Addressed) -> None:
        if isinstance(message, Printed | Printing):
            self.receive(message)

    @handles(Printed)
    def _on_printed(self, message: Printed) -> None:
        self._printer.show(message)

    @handles(Printing)
    def _on_printing(self, message: Printing) -> None:
        self._printing += 1 if message.on else -1
        if not self._printing and self.channel.listeners.get(self.id) == self._hear_rest:
            del self.channel.listeners[self.id]
