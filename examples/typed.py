"""Tasks keep your types. Check this file with ``mypy --strict``, or run it: it needs no cluster."""

import asyncio

from typing_extensions import assert_type

from dask_gang import Handle, gather, spawn, task


def count_words(text: str) -> int:
    return len(text.split())


async def shout(text: str) -> str:
    return text.upper()


@task
def summarise(texts: list[str]) -> tuple[int, str]:
    counts = [spawn(count_words, text) for text in texts]
    assert_type(counts, list[Handle[int]])
    assert_type(counts[0].result(), int)
    assert_type(gather(counts)[0], int)
    assert_type(gather({"first": counts[0]})["first"], int)

    # The handle of an ``async def`` gives its result, and a handle may stand in for an argument.
    loud = spawn.options(priority=1)(shout, texts[0])
    assert_type(gather(loud), str)
    assert_type(spawn(count_words, loud), Handle[int])

    most, title = gather((spawn(lambda: max(gather(counts))), loud))
    return assert_type(most, int), assert_type(title, str)


@task(keep_resources=True)
async def total(texts: list[str]) -> int:
    assert_type(await spawn(shout, texts[0]), str)
    counts = await gather([spawn(count_words, text) for text in texts])
    return sum(assert_type(counts, list[int]))


if __name__ == "__main__":
    texts = ["one core", "under all features"]
    print(assert_type(summarise(texts), tuple[int, str]))
    print(assert_type(asyncio.run(total(texts)), int))
