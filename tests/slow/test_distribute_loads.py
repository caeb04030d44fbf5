"""Whatever the load, every row arrives once with its own label, or the call refuses.

``LOADS=0:1000`` in the environment chooses other seeds.
"""

import os
import random

import numpy as np
import pytest
from clusters import start_cluster
from distributed import Client
from loads import FEATURES, IN_ORDER, KINDS, draw_load, label_of

from dask_gang import reserve
from dask_gang._data._dask.frames import divisions_unlocked

SEEDS = range(*map(int, os.environ.get("LOADS", "0:40").split(":")))


@pytest.fixture(scope="module")
def client():
    # The loads that are converted or persisted are planned here, and not by distribute.
    with start_cluster(4) as cluster, Client(cluster) as client, divisions_unlocked():
        yield client


def as_arrays(rank):
    return [[np.asarray(piece) for piece in part] for part in rank.parts]


def may_refuse(steps, kinds):
    """Only if a collection no longer shows its frame, after a step whose result can vary."""
    hidden = any("persisted" in kind for kind in kinds)
    return hidden and (set(steps) - IN_ORDER.keys() or "clean" in steps)


@pytest.mark.parametrize("seed", SEEDS)
def test_every_row_arrives_once_with_its_label(client, tmp_path, seed):
    drawn, frame, expected = draw_load(seed, tmp_path)
    print(drawn)
    _, steps, kinds = drawn
    selections = [frame[FEATURES], frame["y"], frame["day"]]
    collections = [KINDS[kind](part) for kind, part in zip(kinds, selections, strict=False)]
    draw = random.Random(-seed)
    options = {"shuffle": draw.random() < 0.3, "seed": seed}
    if len(kinds) == 3 and draw.random() < 0.7:
        options["groups"] = collections[2]

    with reserve(draw.randint(1, 4)) as gang:
        try:
            gang.distribute(*collections, **options)
        except ValueError as error:
            assert "frame.persist()" in str(error)
            assert may_refuse(steps, kinds), error
            print("refused")
            frame = frame.persist()
            selections = [frame[FEATURES], frame["y"], frame["day"]]
            collections = [KINDS[kind](part) for kind, part in zip(kinds, selections, strict=False)]
            if "groups" in options:
                options["groups"] = collections[2]
            gang.distribute(*collections, **options)
        shares = gang.run(as_arrays)

    assert len({len(share) for share in shares}) == 1
    parts = [part for share in shares for part in share]
    assert all(len({len(piece) for piece in part}) == 1 for part in parts)
    x, y, *days = (np.concatenate(pieces) for pieces in zip(*parts, strict=True))
    ids = x[:, 0].astype(int)
    assert sorted(ids) == sorted(expected["id"])
    np.testing.assert_array_equal(y, label_of(ids))
    if days:
        np.testing.assert_array_equal(days[0], expected.set_index("id")["day"][ids])
    if "groups" in options:
        assert sum(np.count_nonzero(np.diff(part[2])) + 1 for part in parts) == len(set(days[0]))
    elif not options["shuffle"] and set(steps) <= IN_ORDER.keys():
        assert list(ids) == list(expected["id"])
