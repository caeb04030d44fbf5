"""A category has the same code on every member."""

import dask
import dask.dataframe as dd
import pandas as pd
import pytest
from clusters import module_client

from dask_gang import reserve, submit_gang

client = module_client(2)


@pytest.fixture
def gang(client):
    with reserve(2) as gang:
        yield gang


def read(folder, *files):
    """Each file has one row for each letter of its word, and a missing value for a dash."""
    folder.mkdir(exist_ok=True)
    for number, word in enumerate(files):
        lines = [f"{letter.strip('-')},{ord(letter)}\n" for letter in word]
        (folder / f"{number}.csv").write_text("".join(["kind,code\n", *lines]))
    return dd.read_csv(f"{folder}/*.csv", dtype={"kind": "category", "code": "int64"})


def categories_of(pieces):
    return {"".join(getattr(piece, "kind", piece).cat.categories) for piece in pieces}


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"groups": [0, 1] * 6}])
def test_frames_and_series_get_the_categories_of_a_local_compute(gang, tmp_path, options):
    frame = read(tmp_path, "bcbc", "dab", "", "--", "eae")
    x, y = gang.distribute(frame, frame.kind, **options)
    parts = [part for share in gang.run(lambda rank: rank.parts) for part in share]
    assert categories_of([x.kind, y, *(piece for part in parts for piece in part)]) == {"bcade"}
    for table, labels in parts:
        letters = [chr(code) for code in table.code]
        assert list(table.kind.astype(object).fillna("-")) == letters
        assert list(labels.cat.codes) == ["bcade".find(letter) for letter in letters]


def test_a_named_dataset_continues_the_codes_of_the_others(gang, tmp_path):
    gang.distribute(read(tmp_path / "train", "bc", "dc"))
    valid = gang.distribute(read(tmp_path / "valid", "da", "da"), name="valid")
    assert list(valid.kind.cat.categories) == list("bcda")
    codes = gang.run(lambda rank: list(rank.datasets["valid"][0].kind.cat.codes))
    assert codes == [[2, 3], [2, 3]]

    declared = pd.DataFrame({"kind": pd.Categorical(["z", "b"], categories=["z", "b"])})
    assert list(gang.distribute(declared, name="test").kind.cat.categories) == ["z", "b"]


def test_data_that_is_replaced_leaves_no_categories(gang, tmp_path):
    gang.distribute(read(tmp_path / "one", "bc", "dc"))
    other = gang.distribute(read(tmp_path / "other", "x", "y"))
    assert list(other.kind.cat.categories) == ["x", "y"]


def test_ordered_categories_keep_their_order(gang, tmp_path):
    kinds = gang.distribute(read(tmp_path, "bd", "ac").kind.cat.as_ordered())
    assert list(kinds.compute().sort_values()) == list("abcd")
    assert kinds.cat.ordered


def test_data_with_different_categories_is_refused(client, tmp_path):
    frame = read(tmp_path, "bc", "dc")
    with pytest.raises(ValueError, match=r"data\[0\] have different categories.*categorize"):
        reserve(data=dask.persist(frame[["kind"]], frame.code)).acquire()
    frame = frame.categorize()
    with reserve(data=dask.persist(frame[["kind"]], frame.code)) as gang:
        shares = gang.run(lambda rank: [x for x, _ in rank.parts])
    assert len(categories_of(piece for share in shares for piece in share)) == 1


def test_one_frame_with_different_categories_is_refused(client, tmp_path):
    frame = read(tmp_path, "bc", "dc").persist()
    with pytest.raises(ValueError, match="different categories"):
        reserve(data=frame).acquire()
    with pytest.raises(ValueError, match="different categories"):
        submit_gang(lambda rank: None, data=frame).result()
    shares = submit_gang(lambda rank: rank.parts, data=frame.categorize().persist()).result()
    assert len(categories_of(piece for share in shares for piece in share)) == 1
