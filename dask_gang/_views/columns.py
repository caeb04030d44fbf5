"""The columns in which users' text is cut short, with a tooltip for what is left out."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from dask_gang._display.report import Column
from dask_gang._text import clip, clip_name, clip_quoted, listing

#: The most characters of a name, and of a sentence or a tooltip.
_NAME, _SENTENCE = 50, 1000
#: The part of a client's id that a table leaves out. The first eight digits tell clients apart.
_CLIENT_ID_TAIL = re.compile(r"(?<=-[0-9a-f]{8})(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def name_column(title: str, names: Sequence[str]) -> Column:
    cells = [clip_name(name, _NAME) for name in names]
    return Column(title, cells, "name", wholes=[clip_name(name, _SENTENCE) for name in names])


def sentence_column(title: str, sentences: Sequence[str]) -> Column:
    """A column of sentences, with long quoted names cut short and shown whole in the tooltip.

    The tooltip leaves out the rest, such as times, because a browser closes one whose text changes.
    """
    cut = [clip_quoted(sentence, _NAME) for sentence in sentences]
    wholes = ["\n".join(clip_name(name, _SENTENCE) for name in names[:10]) for _, names in cut]
    return Column(title, [clip(text, _SENTENCE) for text, _ in cut], "sentence", wholes=wholes)


def workers_column(members: Sequence[Sequence[str]], names: Mapping[str, str], most: int) -> Column:
    """A column with the names of each row's first ``most`` workers. The tooltip has addresses."""
    named = [[clip_name(names.get(address, address), 40) for address in row] for row in members]
    cells = [f"worker{'s' * (len(row) > 1)} {listing(row, most)}" if row else "" for row in named]
    return Column("WORKERS", cells, "list", wholes=[listing(row, 32) for row in members])


def short_owner(owner: str | None) -> str:
    return "unknown" if owner is None else clip(_CLIENT_ID_TAIL.sub("", owner), 80)
