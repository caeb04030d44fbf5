"""Cuts printed text into the lines that a terminal would end up showing."""

from __future__ import annotations

import re

#: A line that has no end after this many characters is given one.
_WIDTH = 2**16
#: Colours, moves of the cursor and backspaces, with which progress bars draw themselves.
_DRAWING = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x08+")
#: tqdm draws an inner bar by going down with line ends, and then up again with these.
_INNER_BAR = re.compile(r"(?<!\n)\n+\r[^\r\n]*?(?:\x1b\[A)+")
#: Newlines after a bar are held back, since they may turn out to start an inner bar. Both patterns
#: can start only once in each line, or a fast bar would cost the worker's loop seconds.
_LAST_BAR = re.compile(r"^[^\r\n]*(\r[^\n]*\n+(?:\r[^\n]*)?)\Z", re.MULTILINE)


class Lines:
    def __init__(self) -> None:
        self._rest = ""

    @property
    def unfinished(self) -> str:
        return _last_state(self._rest)

    def feed(self, text: str) -> list[str]:
        """Return the lines that ``text`` ends. Of a progress bar, only the last state counts."""
        text = self._rest + text
        if "\x1b[A" in text:
            text = _INNER_BAR.sub("", text)
        held = _LAST_BAR.search(text[-_WIDTH:]) if "\r" in text else None
        cut = len(text) - len(held[1]) if held and not held[1].startswith("\r\n") else len(text)
        *lines, rest = text[:cut].split("\n")
        rest += text[cut:]
        if "\n" not in rest:
            rest = rest[max(rest.rstrip("\r").rfind("\r"), 0) :]
        while len(rest) > _WIDTH:
            lines.append(rest[:_WIDTH])
            rest = rest[_WIDTH:]
        self._rest = rest
        return [_last_state(line) for line in lines] if "\r" in text or "\x1b" in text else lines

    def end(self) -> list[str]:
        lines, self._rest = map(_last_state, self._rest.split("\n")), ""
        return list(filter(None, lines))


def _last_state(line: str) -> str:
    states = _DRAWING.sub("", line).replace("\n", "\r").split("\r")
    return next((state for state in reversed(states) if state.strip()), states[-1])
