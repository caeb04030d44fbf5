"""The messages that a stream holds back while its peer is not reading. There is no I/O here.

Most messages cannot pile up, because their senders wait for an answer before they send much more.
The others are of two kinds. Of `Latest` messages, only the last one on each subject is kept.
`Expendable` output beyond a budget is left out, and one message says how much. The order never
changes.
"""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator

from dask_gang._channel.messages import Expendable, Latest, Message

#: At most about this many bytes of `Expendable` messages are kept for one peer.
OUTPUT_BYTES = 2**22


class Backlog:
    def __init__(self, pack: Callable[[Message], bytes]) -> None:
        #: The bytes of all messages that are held back.
        self.size = 0
        self._pack = pack
        self._held: OrderedDict[Hashable, bytes] = OrderedDict()
        self._numbers = itertools.count()
        self._output_size = 0
        #: By subject, the message that stands for the output which has been left out.
        self._gaps: dict[Hashable, Message] = {}

    def add(self, packed: bytes, message: Message | None = None) -> None:
        """Hold ``packed`` back. ``message`` is its source, or None for a question or an answer."""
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
