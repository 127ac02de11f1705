"""Each task's keys, and its labels as they are read."""

import math

import numpy as np
import pytest

from secure_fed.data.fingerprint import Fingerprint
from secure_fed.data.read import read
from secure_fed.errors import InputError
from secure_fed.study.keys.data_keys import Data, data_conflicts

TABLE = {"kind": "table", "columns": {"age": {"range": [0, 100]}}}
REGRESSION = {"task": "regression", "label": "a", "label_range": [0, 10]}
SURVIVAL = {"task": "survival", "time": "a", "label": "b", "classes": [0, 1, 2], "time_bins": [5]}
COMPETING = SURVIVAL | {"positive": [1], "competing": [2]}
MULTILABEL = {"task": "multilabel", "labels": ["a", "b"], "classes": ["no", "yes"]}


def rows_of(tmp_path, keys, cells, labels="required"):
    path = tmp_path / "site.csv"
    path.write_text("age,a,b\n" + "".join(f"50,{line}\n" for line in cells))
    data = Data(**TABLE | keys)
    assert not list(data_conflicts(data))
    return read(path, data, labels)


@pytest.mark.parametrize(
    ("keys", "cells", "y"),
    [
        (REGRESSION, ["123456789.125,", "-3,"], [123456789.125, -3]),
        (SURVIVAL, ["0,0", "7.1,1", "9000,2"], [[0, 0], [7.1, 0], [9000, 1]]),
        (SURVIVAL | {"positive": [1, 2]}, ["1,0", "2,1.0", "3,2"], [[1, 0], [2, 1], [3, 1]]),
        (COMPETING, ["1,0", "2,1", "3,2"], [[1, 0], [2, 1], [3, 0]]),
        (COMPETING | {"scaled": False}, ["1,0", "2,1", "3,2"], [[1, 0], [2, 1], [3, 2]]),
        (SURVIVAL | {"label_missing": {"B": [9]}}, ["9,0", "1,9", "2,2"], [[9, 0], [2, 1]]),
        (MULTILABEL, ["Yes,no", "NA,yes"], [[1, 0], [math.nan, 1]]),
    ],
)
def test_labels_are_read_exactly_and_never_held_to_a_range(tmp_path, keys, cells, y):
    rows = rows_of(tmp_path, keys, cells)
    wanted = np.array(y, np.float64)
    np.testing.assert_array_equal(rows.y, wanted, strict=True)
    assert Fingerprint.of([rows]) == Fingerprint.of([rows_of(tmp_path, keys, cells)])


@pytest.mark.parametrize(
    ("keys", "cells", "message"),
    [
        (SURVIVAL, ["1,0", "-2,1"], "line 3, column 'a'.*negative time"),
        (SURVIVAL, [",0", "1,"], "column 'b' has no outcome in any row"),
        (SURVIVAL, ["1,2", "3,"] * 20, "column 'b' has one value, and is blank in 20 rows"),
        (REGRESSION, ["high,"], "not a number.*data.label_missing.a"),
        (SURVIVAL, ["1,dead"], "column 'b'.*not one of the classes"),
        (REGRESSION, ["<5,"], "not an exact number"),
        (REGRESSION, ["1e200,"], "too large"),
    ],
)
def test_a_bad_label_is_named(tmp_path, keys, cells, message):
    with pytest.raises(InputError, match=message):
        rows_of(tmp_path, keys, cells)


@pytest.mark.parametrize(
    ("keys", "cells"),
    [(REGRESSION, ["-1,", ","]), (SURVIVAL, ["1,0", "3,"]), (MULTILABEL, ["no,", ","])],
)
def test_a_row_with_no_outcome_is_counted_and_not_trained_on(tmp_path, keys, cells):
    rows = rows_of(tmp_path, keys, cells)
    assert (len(rows), rows.tally.rows, rows.tally.unlabelled) == (1, 1, 1)
    assert ("1 more rows have no outcome, and are left out", True) in rows.account()
    assert len(rows_of(tmp_path, keys, cells, "optional").labelled()) == 1
    assert len(rows_of(tmp_path, keys, cells, "ignored").labelled()) == 0


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"label": "a"}, "data.classes is missing"),
        (REGRESSION | {"label_range": None}, "data.label_range is missing"),
        (REGRESSION | {"time": "b"}, "data.time is not for the task regression"),
        (SURVIVAL | {"time": None}, "data.time is missing"),
        (SURVIVAL | {"time": "age"}, "data.columns holds the label 'age'"),
        (SURVIVAL | {"time_bins": [5, 5]}, "data.time_bins is not in order"),
        (SURVIVAL | {"positive": [3]}, "data.positive"),
        (SURVIVAL | {"competing": [2]}, "data.competing"),
        (SURVIVAL | {"label_missing": {"c": [9]}}, "data.label_missing names 'c'"),
    ],
)
def test_a_tasks_keys_must_fit_it(keys, message):
    (problem,) = data_conflicts(Data(**TABLE | keys))
    assert message in problem


def test_rows_with_no_outcome_are_counted_whichever_piece_they_fill(tmp_path, monkeypatch):
    monkeypatch.setattr("secure_fed.data.formats.grid.CELLS_AT_A_TIME", 6)
    rows = rows_of(tmp_path, REGRESSION, [",", ",", "1,", ",", "2,", "3,", "NA,", ",", ","])
    assert (rows.y.tolist(), rows.tally.unlabelled) == ([1, 2, 3], 6)
