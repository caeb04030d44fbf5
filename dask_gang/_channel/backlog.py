"""What a stream holds back while its peer takes nothing in. It does no I/O.

Most messages are bounded by their senders, who wait for an answer before they send much more.
Those that nobody waits for are of two kinds. Of a `Latest`, only the last is kept. Of `Expendable`
output, what exceeds a budget is left out, and one message says how much. The order never changes.
"""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator

from dask_gang._channel.messages import Expendable, Latest, Message

#: So many bytes of `Expendable` messages are kept for one peer.
OUTPUT_BYTES = 2**22


class Backlog:
    def __init__(self, pack: Callable[[Message], bytes]) -> None:
        #: How many bytes it holds.
        self.size = 0
        self._pack = pack
        self._held: OrderedDict[Hashable, bytes] = OrderedDict()
        self._numbers = itertools.count()
        self._output_size = 0
        #: By subject, the message that stands for the output which has been left out.
        self._gaps: dict[Hashable, Message] = {}

    def add(self, packed: bytes, message: Message | None = None) -> None:
        """``message`` is what has been packed, unless that is a question or an answer."""
        key: Hashable = next(self._numbers)
        if isinstance(message, Latest) and (subject := message.subject()) is not None:
            key = type(message), subject
        elif isinstance(message, Expendable) and self._output_size < OUTPUT_BYTES:
            self._output_size += len(packed)
        elif isinstance(message, Expendable):
            key = type(message), message.subject()
            self._gaps[key] = gap = message.left_out(self._gaps.get(key))
            packed = self._pack(gap)
        self.size += len(packed) - len(self._held.pop(key, b""))
        self._held[key] = packed

    def drain(self) -> Iterator[bytes]:
        while self._held:
            yield self._held.popitem(last=False)[1]
        self.size = self._output_size = 0
        self._gaps.clear()
