"""What a clinical cell means, apart from how it is scaled, and what its owner is told."""

from datetime import date

import numpy as np
import pytest

from secure_fed import InputError
from secure_fed.data import cells, dates
from secure_fed.data.read import read
from secure_fed.data.tables import read_records
from secure_fed.study.keys.data_keys import Column, Data
from tests.data.tables import write

LAB = Data(
    kind="table",
    label="y",
    classes=["0", "1"],
    columns={
        "crp": Column(range=[0, 100], missing=[999, "<1"]),
        "ward": Column(categories=["east", "west"]),
    },
)


def lab(tmp_path, crp, ward="east", name="a.csv"):
    ward = [ward] * len(crp) if isinstance(ward, str) else ward
    return write(tmp_path / name, {"crp": crp, "ward": ward, "y": [0] * len(crp)})


@pytest.mark.parametrize(
    ("side", "texts"),
    [
        (-1, ["<5", "< 5", "<=5.0", "≤5", "＜5", "<5,0", "Less than 5", "5 or less"]),
        (1, [">5", "> 5", ">=5", "≥ 5", "5+", "5 +", "5 or older", "over 5"]),
        (0, ["5", "+5", " 5.0 ", "5e0"]),
    ],
)
def test_a_censored_number_is_its_limit_and_a_side(side, texts):
    assert {cells.amount(text) for text in texts} == {(5, side)}


@pytest.mark.parametrize("text", ["<", "+", "5-10", "<5>", "5++", "<NA>", "<5 mg", "<1e999"])
def test_what_is_no_amount(text):
    assert cells.amount(text) is None


@pytest.mark.parametrize(
    "text", ["27feb2020", "27FEB2020:09:30:00", "27feb2020 09:30:00.000", "20200227"]
)
def test_statas_and_sass_dates(text):
    assert dates.readings(text) == {"": date(2020, 2, 27).toordinal()}


def test_a_cell_keeps_its_own_units_until_it_is_a_feature(tmp_path):
    path = lab(tmp_path, ["25", "<5", "90+", "250", "999.0", "", "<1", "-4"])
    crp = next(read_records(path, LAB, "required")).columns["crp"]
    np.testing.assert_array_equal(crp.values, [25, 5, 90, 250, np.nan, np.nan, np.nan, -4])
    assert crp.censored.tolist() == [0, -1, 1, 0, 0, 0, 0, 0]
    assert crp.out_of_range.nonzero()[0].tolist() == [3, 7]
    features = read(path, LAB, "required").x[:, 0].tolist()
    assert features == pytest.approx([-0.5, -0.9, 0.8, 1, 0, 0, 0, -1])


@pytest.mark.parametrize(
    ("crp", "word"),
    [(["2,5", "1.250"], "point"), (["2.5", "1,250"], "comma"), (["<1,250"], "comma")],
)
def test_grouped_thousands_are_not_taken_for_decimals(tmp_path, crp, word):
    with pytest.raises(InputError, match=f"decimal {word} or a thousands"):
        read(lab(tmp_path, crp), LAB, "required")


def test_three_decimals_are_read_where_nothing_speaks_against_them(tmp_path):
    path = write(tmp_path / "a.csv", {"crp": ["1.020"], "ward": ["1,2"], "y": [0]})
    assert next(read_records(path, LAB, "required")).columns["crp"].values.tolist() == [1.02]


def test_the_tally_counts_each_column_and_warns_of_a_misfit(tmp_path, caplog):
    crp, wards = ["1", "<2", "-9999", "", "150"], ["east", "", "", "NA", "south"]
    tally = read(lab(tmp_path, crp, wards), LAB, "required").tally
    assert tally.rows == 5
    assert list(tally.lines()) == [
        ("'crp': 20% missing, 0% unknown, 40% out of range, 20% censored", True),
        ("'ward': 60% missing, 20% unknown, 0% out of range", True),
    ]
    assert "'crp' holds -9999, far out of its range" in caplog.text
    caplog.clear()
    read(lab(tmp_path, ["1", "150"]), LAB, "required")
    assert "50% of 'crp' is out of its range" in caplog.text
    caplog.clear()
    read(lab(tmp_path, ["1", "99"]), LAB, "required")
    assert not caplog.text


@pytest.mark.parametrize("crp", ["6,942.6", "6.942,6", "1\u00a0250"])
def test_grouped_digits_are_named_as_the_cause(tmp_path, crp):
    with pytest.raises(InputError, match=r"line 2, column 'crp'.*has grouped digits"):
        read(lab(tmp_path, [crp]), LAB, "required")


def test_a_word_processors_punctuation_is_the_same_category(tmp_path):
    data = LAB.model_copy(update={"columns": {"ward": Column(categories=["St Anne's", "40–60"])}})
    rows = read(lab(tmp_path, [1, 2], ["St Anne’s", "40-60"]), data, "required")
    assert rows.x.tolist() == [[1, 0], [0, 1]]
