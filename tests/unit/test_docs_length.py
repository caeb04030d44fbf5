"""The manual stays short enough to read."""

from clusters import TESTS

MOST_WORDS = 25_000


def test_the_manual_is_within_its_limit():
    """Words count as in ``wc -w``. The reference is generated, so it is left out."""
    pages = [page for page in (TESTS.parent / "docs").rglob("*.md") if page.name != "api.md"]
    words = {page.name: len(page.read_text().split()) for page in pages}
    assert 0 < sum(words.values()) <= MOST_WORDS, f"move details into docstrings: {words}"
