"""The verdict on pairing, from the steps of two collections and their indexes."""

import pandas as pd
import pytest

from dask_gang._data.lineage import Effect
from dask_gang._data.measures import measure
from dask_gang._data.pairing import Evidence, check_partitions, doubt

CLEAN = f"{Effect.FUNCTION} clean"
IDS = [7, 3, 9, 4]


def collection(name, *effects, index=None, cuts=(2,), source="read", shared=(), **known):
    """It is read from ``source`` with the ``shared`` effects, and has a step of its own."""
    rows = pd.Series(range(4), index=index)
    parts = [rows.iloc[a:b] for a, b in zip((0, *cuts), (*cuts, None), strict=True)]
    measures = [measure(part if index is not None else part.to_numpy(), True) for part in parts]
    lineage = {(source, 0): [Effect.FRAME, *shared], (name, 0): effects}
    return Evidence(name, lineage, measures, **known)


def verdict(*effects, **both):
    return doubt(collection("x", *effects, **both), collection("y", *effects, **both))


VARYING = [Effect.SORT, Effect.MERGE, Effect.SAMPLE, Effect.DEDUPLICATION, Effect.SHUFFLE, CLEAN]


@pytest.mark.parametrize("effect", VARYING)
def test_a_step_may_run_once_for_both_and_not_for_each(effect):
    assert verdict(shared=[effect]) is None
    assert f"{effect} for each" in verdict(effect)


@pytest.mark.parametrize("effect", VARYING)
def test_an_index_that_tells_rows_apart_is_proof_wherever_it_is_cut(effect):
    x = collection("x", effect, index=IDS)
    assert doubt(x, collection("y", effect, index=IDS, cuts=(0, 3))) is None
    assert doubt(x, collection("y", effect, index=IDS[::-1]))
    assert doubt(x, collection("y", effect))
    assert verdict(effect, Effect.NEW_INDEX, index=IDS)


@pytest.mark.parametrize("effect", VARYING)
@pytest.mark.parametrize("cuts", [(), (2,)])
@pytest.mark.parametrize(
    "index", [[0, 1, 2, 3], [0, 1, 0, 1], [5, 6, 7, 8], [0, 2, 4, 6], list("aabb")]
)
def test_an_index_that_counts_or_has_ties_proves_nothing(effect, index, cuts):
    assert verdict(effect, index=index, cuts=cuts)


def test_ids_that_count_are_proof_unless_a_function_may_have_made_them():
    ids = pd.Index(range(4), name="id")
    assert verdict(Effect.SORT, index=ids) is None
    assert verdict(CLEAN, index=ids)


def test_what_the_user_does_to_one_collection_or_to_each_is_as_in_pandas():
    assert doubt(collection("x", CLEAN), collection("y")) is None
    assert doubt(collection("x", index=IDS), collection("y", index=[1, 2, 5, 8])) is None
    x, y = (collection(name, CLEAN, planned={name}) for name in "xy")
    assert doubt(x, y) is None
    assert doubt(x, collection("y", CLEAN))


def test_dasks_own_reordering_of_one_collection_is_refused():
    assert "only one of them" in doubt(collection("x", Effect.MERGE), collection("y"))


def test_the_same_labels_in_another_order_are_refused():
    x, y = collection("x", index=IDS), collection("y", index=IDS[::-1])
    assert "different orders" in doubt(x, y)


def test_other_sources_pair_as_they_come_if_they_are_known_to_be_others():
    def two(**known):
        return [collection(name, Effect.SORT, source=f"read {name}", **known) for name in "xy"]

    x, y = two(origins=frozenset())
    assert doubt(x, y) is None
    assert doubt(*two(origins=frozenset({"files"})))
    assert doubt(*two())


def test_an_inner_merge_repeats_its_order_on_the_same_partitions():
    assert verdict(Effect.LOOKUP) is None
    assert doubt(collection("x", Effect.LOOKUP), collection("y", Effect.LOOKUP, cuts=(1,)))


def test_partitions_that_stay_as_they_are_must_be_cut_alike():
    check_partitions([collection("x"), collection("y")])
    with pytest.raises(ValueError, match=r"x and y .* different lengths"):
        check_partitions([collection("x"), collection("y", cuts=(1,))])
